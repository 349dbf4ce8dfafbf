"""The one proof behind every l2 bound: t I - G has a Cholesky factor, so no eigenvalue of G exceeds t."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph.choices import Choices, Unproved, entry
from lipcheck.rounding import error_of

CHUNK_ENTRIES = 2**20
"""Batches are worked on in pieces of about this many numbers."""

_TINY = 2.0**-900  # more than underflow can lose


@dataclass(frozen=True)
class Family:
    """Hermitian matrices in double precision, formed only when needed.

    `members(indices)` stacks some of them (an index may stand for several), each taking `entries` numbers.
    No eigenvalue at index i exceeds `ceilings[i]`.
    """

    ceilings: Tensor
    members: Callable[[Tensor], Tensor]
    entries: int


@dataclass(frozen=True, eq=False)
class Level:
    """Asks for a `level` above the eigenvalues of `matrix`, which is the family's member at `index`."""

    matrix: Tensor
    index: int
    tried: float
    """The last level, which this matrix failed. The next must be higher."""
    attempts: int
    """How many levels were proposed for this matrix already."""


def eigenvalue_limit(family: Family, choices: Choices, level: float = -math.inf) -> float:
    """A level, `level` or higher, that no eigenvalue in the family exceeds. Raises Unproved.

    A certificate gives the final level at once. A search raises it for each member that fails.
    """
    batch, pending = family.ceilings.argmax()[None], None
    while len(batch):
        level = _cover(family.members(batch), batch, level, choices)
        if pending is None:
            pending = (~(family.ceilings <= level)).index_fill(0, batch, False).nonzero()[:, 0]
            pending = pending[family.ceilings[pending].argsort(descending=True, stable=True)]
        count = max(1, min(4 * len(batch), CHUNK_ENTRIES // family.entries))
        batch, pending = pending[:count], pending[count:]
        batch = batch[~(family.ceilings[batch] <= level)]
    return level


def _cover(members: Tensor, indices: Tensor, level: float, choices: Choices) -> float:
    matrices = members.reshape(-1, *members.shape[-2:])
    indices, attempts = indices.repeat_interleave(len(matrices) // len(indices)), 0
    while True:
        if level > -math.inf:
            failed = _factor(matrices, level)[1]
            if not failed.any():
                return level
            if not failed.all():
                matrices, indices = matrices[failed], indices[failed]
        likeliest = int(squared_norms(matrices).argmax()) if len(matrices) > 1 else 0
        while True:
            question = Level(matrices[likeliest], int(indices[likeliest]), level, attempts)
            proposed = entry(choices.ask(question), "level", ()).item()
            if not level < proposed < math.inf:
                raise Unproved
            level, attempts = proposed, attempts + 1
            if not _factor(matrices[likeliest, None], level)[1]:
                break
        if len(matrices) == 1:
            return level
        attempts = 0


def margin(matrices: Tensor, level: float) -> Tensor:
    """How far rounding can carry the factorization of A = level I - G.

    If floating-point Cholesky completes on A, then A + E is positive semidefinite with |E| <= g tr(A),
    where g is the error of n + 1 operations. Twice that covers complex numbers and forming the diagonal.
    """
    trace = (level - matrices.diagonal(0, -2, -1).real).abs().sum(-1, keepdim=True)
    return error_of(2 * matrices.shape[-1] + 4) * trace + _TINY


def factor_below(matrices: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Cholesky factors of (level - margin) I - G, and which failed. The rest have no eigenvalue above it."""
    upper, failed = _factor(matrices, level)
    return upper.triu_().mH, failed


def _factor(matrices: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """The factors' adjoints, of which only the upper triangle is written, and which failed.

    A large one goes by blocks of rows, as in LAPACK, but with more of the work in the faster general product.
    """
    lowered, order = level - margin(matrices, level), matrices.shape[-1]
    lowered = lowered.nextafter(lowered.new_tensor(-math.inf))
    upper, height = torch.empty_like(matrices), 256 if order < 256 else 64 * max(1, order // 1024)
    failures = matrices.new_empty(-(-order // height), len(matrices), dtype=torch.int32)
    for top, failure in zip(range(0, order, height), failures, strict=True):
        rows, above = upper[:, top : top + height, top:], upper[:, :top, top:]
        torch.neg(matrices[:, top : top + height, top:], out=rows).diagonal(0, -2, -1).add_(lowered)
        if top:
            rows.baddbmm_(above[..., :height].mH, above, alpha=-1)
        corner, rest = rows[..., :height], rows[..., height:].mT
        # The transpose is the conjugate, and LAPACK can factor it where it lies.
        torch.linalg.cholesky_ex(corner.mT, out=(corner.mT, failure))
        if rest.numel():
            rest.copy_(torch.linalg.solve_triangular(corner.conj(), rest, upper=True, left=False))
    pivots = upper.diagonal(0, -2, -1).real
    return upper, failures.any(0) | ~((pivots > 0) & pivots.isfinite()).all(-1)


def squared_norms(matrices: Tensor) -> Tensor:
    """The squared Frobenius norm of each matrix, in double precision and rounded up."""
    parts = torch.view_as_real(matrices.resolve_conj()) if matrices.is_complex() else matrices[..., None]
    norms = torch.linalg.vector_norm(parts, dim=(-3, -2, -1))
    return norms.square() * (1 + error_of(math.prod(parts.shape[-3:]) + 4))
