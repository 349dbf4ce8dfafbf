"""The spectral norm of a matrix, or of the largest in a batch."""

import math

import torch
from torch import Tensor

from lipcheck.graph import Choices
from lipcheck.rounding import error_of
from lipcheck.spectral.bound import Bound, Scale, largest_entry
from lipcheck.spectral.cholesky import CHUNK_ENTRIES, Family, eigenvalue_limit, squared_norms
from lipcheck.spectral.schur import is_monomial, sharpen

_UNSCALED = Scale(1.0)


def dense_norm(weight: Tensor, choices: Choices) -> Bound:
    """At least the largest singular value of `weight`, which is (out, in) or a batch (..., out, in)."""
    weight = real_weight(weight).to(choices.device)
    largest = largest_entry(weight)
    if not largest or is_monomial(matrices := weight.reshape(-1, *weight.shape[-2:])):
        return Bound(largest, "exact")
    scale = Scale.near(largest)
    family, error = gram_family(matrices, scale)
    upper = root_above(eigenvalue_limit(family, choices), error)
    return sharpen(Bound(scale.above(upper), "cholesky"), matrices[..., None])


def top_eigenvalue_bound(matrices: Tensor, choices: Choices) -> float:
    """A proved limit on the eigenvalues of a batch of Hermitian matrices; infinity if any is not finite.

    Of a matrix that rounding has left not quite Hermitian, this bounds the Hermitian part.
    """
    matrices = matrices.detach()
    if not matrices.isfinite().all():
        return math.inf
    largest = largest_entry(matrices.abs())
    if not largest:
        return 0.0
    scale = Scale.near(largest)
    scaled = scale.remove(matrices).reshape(-1, *matrices.shape[-2:])
    hermitian = (scaled + scaled.mH) / 2
    sizes = squared_norms(hermitian).sqrt()
    level = eigenvalue_limit(Family(sizes, hermitian.__getitem__, hermitian[0].numel()), choices)
    return scale.above(level + error_of(2) * float(sizes.max()))


def real_weight(weight: Tensor) -> Tensor:
    """A weight without its history, in a dtype that torch can reduce."""
    is_common = weight.is_floating_point() and weight.element_size() > 1
    return weight.detach() if is_common else weight.detach().double()


def slabs_of(matrices: Tensor) -> tuple[Tensor, ...]:
    """The batch, turned to be wide, in column slabs, so that a long table never exists whole in float64."""
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    return wide.split(max(512, 2 * CHUNK_ENTRIES // math.prod(wide.shape[:2])), 2)


def gram_family(matrices: Tensor, scale: Scale = _UNSCALED) -> tuple[Family, float]:
    """W W^H for each W of a real or complex batch over `scale`, and how far they may be off in norm.

    Each computed entry is a sum of m products, so that is g |W|_F^2, where g is the error of m operations.
    """
    slabs = slabs_of(matrices)
    masses = torch.stack([squared_norms(scale.remove(slab)) for slab in slabs]).sum(0)
    masses *= 1 + error_of(len(slabs))

    def grams(indices: Tensor) -> Tensor:
        chosen = (slab if len(matrices) == 1 else slab[indices] for slab in slabs)
        total = gram(scale.remove(next(chosen)))
        for slab in chosen:
            _add_lower_gram(total, scale.remove(slab))
        return _mirror(total) if len(slabs) > 1 else total

    terms = max(matrices.shape[1:]) * (3 if matrices.is_complex() else 1)
    return Family(masses, grams, matrices[0].numel()), error_of(terms) * float(masses.max())


def root_above(level: float, error: float) -> float:
    """From a limit on the eigenvalues of a Gram matrix that is off by `error`, one on singular values."""
    return math.sqrt(max(0.0, level + error)) * (1 + error_of(0))


def gram(matrices: Tensor) -> Tensor:
    """W W^H for each matrix in a batch, with little over half the work of a general product."""
    total = matrices.new_zeros(len(matrices), matrices.shape[1], matrices.shape[1])
    _add_lower_gram(total, matrices)
    return _mirror(total)


def _row_blocks(order: int) -> list[tuple[int, int]]:
    height = max(128, -(-order // 12))
    return [(top, min(top + height, order)) for top in range(0, order, height)]


def _add_lower_gram(total: Tensor, matrices: Tensor) -> None:
    for top, bottom in _row_blocks(matrices.shape[1]):
        block, rows, columns = total[:, top:bottom, :bottom], matrices[:, top:bottom], matrices[:, :bottom].mH
        if len(total) == 1:
            block[0].addmm_(rows[0], columns[0])
        else:
            block += rows @ columns


def _mirror(total: Tensor) -> Tensor:
    for top, bottom in _row_blocks(total.shape[1])[1:]:
        total[:, :top, top:bottom] = total[:, top:bottom, :top].mH
    return total
