"""The l2 bound of LipSDP (Fazlyab et al. 2019) on a cell's slopes, for cells with many unstable neurons."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import TypeVar

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.derivatives import Derivative
from lipcheck.proof.engine.program import AffineStep, Program, sources_of
from lipcheck.proof.engine.tensors import FLOOR, Interval

Item = TypeVar("Item")
Blocks = dict[int, tuple[Tensor, Tensor]]
"""For each source j, a matrix W (from, to) and a matrix S >= |W|. The real W is within an error times S."""


class _QuadraticForm:
    """A quadratic form in the sources' derivatives h_j, for each cell, as its upper blocks."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[int, int], Tensor] = {}

    def add(self, i: int, j: int, block: Tensor) -> None:
        self.blocks[i, j] = self.blocks[i, j] + block if (i, j) in self.blocks else block

    def add_squares(self, rows: Mapping[int, Tensor], factors: Tensor | float) -> None:
        """The sum of factor_i u_i^2, for u = sum of h_j rows_j."""
        for i, j in combinations_with_replacement(sorted(rows), 2):
            self.add(i, j, (rows[i] * factors) @ rows[j].mT)

    def eliminate(self, k: int, diagonal: Tensor) -> Tensor:
        """A block step of Cholesky's method, on the last source. Returns where it succeeded."""
        factor, failure = torch.linalg.cholesky_ex(self.blocks.pop((k, k), 0.0) + diagonal.diag_embed())
        column = {i: self.blocks.pop((i, k)) for i in range(k) if (i, k) in self.blocks}
        rows = {
            i: torch.linalg.solve_triangular(factor.mT, b, upper=True, left=False) for i, b in column.items()
        }
        self.add_squares(rows, -1.0)
        return (failure == 0) & factor.diagonal(0, 1, 2).isfinite().all(1)


@dataclass(frozen=True, eq=False)
class DenseLayers:
    """A derivative as u_k = sum over j < k of h_j W_kj and h_k = slope_k u_k, where h_0 is its input.

    A Cholesky factor is dense whatever the steps are, so here alone they are written out.
    """

    weights: list[Blocks]
    error: float
    is_adjoint: bool

    @staticmethod
    def of(derivative: Derivative) -> DenseLayers | None:
        """None if the factors would cost too much: for each layer, the cube of the widths that it joins."""
        program = derivative.program
        reads: list[set[int]] = []
        for variable, step in enumerate(program.steps):
            is_affine = isinstance(step, AffineStep)
            reads.append(
                {j for source in sources_of(step) for j in reads[source]} if is_affine else {variable}
            )
        ends = [*(step.source for step in program.neurons.values()), program.output]
        work = sum((program.sizes[end] + sum(program.sizes[j] for j in reads[end])) ** 3 for end in ends[:-1])
        entries = sum(
            size * program.sizes[j] for size, each in zip(program.sizes, reads, strict=True) for j in each
        )
        if not (
            0 < work <= 2 * budget.CELL_WORK
            and entries <= 4 * budget.FORM_ENTRIES
            and all(reads[end] for end in ends)
        ):
            return None
        return DenseLayers(_written_out(program, ends), program.error, derivative.is_adjoint)

    def in_order(self, layers: Sequence[Item]) -> Sequence[Item]:
        """From the order of the original's steps to that of the derivative's, or back."""
        return layers[::-1] if self.is_adjoint else layers

    def bound(self, slopes: Sequence[Interval], multipliers: Sequence[Tensor]) -> Tensor:
        """A slope in [a, b] gives (h - a u)(h - b u) <= 0. So for any T >= 0, |J|^2 <= rho if

            rho |h_0|^2 - |y|^2 + sum of T_i (h_i - a_i u_i)(h_i - b_i u_i)

        has a Cholesky factor. With D the diagonal of that form in absolute values, forming and factoring it
        moves the entry ij by at most a few errors times sqrt(D_i D_j), which N times as much off the diagonal
        covers.
        """
        slopes, multipliers = self.in_order(slopes), self.in_order(multipliers)
        form, last = _QuadraticForm(), self.weights[-1]
        cells, inputs = len(multipliers[0]), len(self.weights[0][0][0])
        margin = 8 * self.error * (inputs + sum(each.shape[1] for each in multipliers))
        form.add_squares({j: weight for j, (weight, _) in last.items()}, -1.0)
        sizes = {j: size.square().sum(1) for j, (_, size) in last.items()}
        holds = torch.ones(cells, dtype=torch.bool, device=multipliers[0].device)
        for k in range(len(multipliers), 0, -1):
            (lo, hi), t = slopes[k - 1], multipliers[k - 1].clamp(min=0)
            form.add_squares(
                {j: weight for j, (weight, _) in self.weights[k - 1].items()}, (t * lo * hi)[:, None]
            )
            for j, (weight, size) in self.weights[k - 1].items():
                form.add(j, k, weight * (t * (lo + hi) / -2)[:, None])
                sizes[j] = sizes.get(j, 0.0) + (t * torch.maximum(-lo, hi).square()) @ size.square().T
            holds &= form.eliminate(k, t - margin * (t + sizes.get(k, 0.0)) - FLOOR)
        rest = (-form.blocks[0, 0]).expand(cells, inputs, inputs).nan_to_num(0.0, 0.0, 0.0)
        spare = margin * sizes[0] + FLOOR
        level = (torch.linalg.eigvalsh(rest)[:, -1:] + 2 * spare.amax(-1, keepdim=True)) * (1 + 4 * margin)
        holds &= form.eliminate(0, level * (1 - margin) - spare)
        return level.sqrt().where(holds[:, None], torch.inf).nan_to_num(torch.inf, torch.inf) * (
            1 + self.error
        )


def _written_out(program: Program, ends: Sequence[int]) -> list[Blocks]:
    blocks: list[Blocks] = []
    for variable, step in enumerate(program.steps):
        found: Blocks = {}
        if not isinstance(step, AffineStep):
            units = torch.eye(program.sizes[variable], dtype=torch.float64, device=program.device)
            found[list(program.spans).index(variable)] = units, units
        for operator, source in step.terms if isinstance(step, AffineStep) else ():
            for j, (weight, size) in blocks[source].items():
                earlier = found.get(j, (0.0, FLOOR))
                found[j] = operator.apply(weight) + earlier[0], operator.abs.apply(size) + earlier[1]
        blocks.append(found)
    return [blocks[end] for end in ends]
