"""The Jacobian, and its norm, on the cells of a region.

Along a segment, the derivative is almost everywhere the Jacobian of some leaf: where a neuron stays on a
threshold its own derivative is 0, and either side's slope will do. The region is convex, so the largest bound
of a leaf is a Lipschitz constant.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import NoBound
from lipcheck.proof.engine.derivatives import adjoint, tangent
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.tensors import FLOOR, Interval
from lipcheck.proof.engine.tree import Cells, Question
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cells import SplitSpace, whole_program
from lipcheck.proof.questions.cuts import is_refuted, narrowed
from lipcheck.proof.questions.semidefinite import DenseLayers
from lipcheck.proof.ranges import Ranges, neuron_ranges


class JacobianQuestion(Question):
    """Takes some directions through the tangent program, or `by_rows` the adjoint one. Raises NoBound."""

    quantities: int
    of_empty_cells: float
    layers: DenseLayers | None = None
    """For LipSDP, where that applies."""

    def __init__(
        self, problem: Problem, ranges: Ranges, program: Program, by_rows: bool, directions: int
    ) -> None:
        self.program, self.direction_count = program, directions
        width = program.width + program.sizes[program.output]
        symbols = sum(min(program.sizes[i], budget.DERIVATIVE_SYMBOLS) for i in program.neurons)
        entries = (directions + symbols) * max(program.sizes) + directions * width
        if entries > 4 * budget.FORM_ENTRIES:
            raise NoBound("unsupported", "one cell of this model would not fit in memory")
        self.space = SplitSpace(problem, program, self._neuron_ranges(problem, ranges), for_slopes=True)
        self.derivative, self.roots = (adjoint if by_rows else tangent)(program), self.space.roots
        self.multipliers = dict.fromkeys(("refutation", "lipsdp"), len(self.space.lo)) | {"backward": 1}
        entries += (program.sizes[0] + 2 * budget.VALUE_SYMBOLS) * width * self.space.follows_values
        fewest = 16 if entries < budget.CELL_ENTRIES // 2 else 1
        self.batch = max(fewest, min(budget.MOST_CELLS, budget.CELL_ENTRIES // entries))

    def _neuron_ranges(self, problem: Problem, ranges: Ranges) -> list[Interval]:
        return neuron_ranges(problem, ranges, self.program, budget.DEFAULT_WORK)

    def bound(self, cells: Cells) -> Tensor:
        space, refutations, lipsdp = self.space, cells.multipliers["refutation"], cells.multipliers["lipsdp"]
        found = space.enclose(cells.lo, cells.hi, cells.multipliers["backward"] != 0)
        lo, hi = narrowed(space, found)
        is_empty, lo = found.is_empty | (lo > hi).any(1), lo.minimum(hi)
        if found.values and refutations.any():
            is_empty |= is_refuted(space, found, refutations)
        bounds = lo.new_full((len(lo), self.quantities), self.of_empty_cells)
        is_tuned = torch.zeros_like(is_empty)
        if lipsdp.any() and self.layers and (is_tuned := ~is_empty & lipsdp.any(1)).any():
            multipliers = [lipsdp[is_tuned, span] for span in space.layers]
            bounds[is_tuned] = self.layers.bound(space.slopes(lo[is_tuned], hi[is_tuned]), multipliers)
        if (rows := ~is_empty & ~is_tuned).any():
            bounds[rows] = self.measure(space.slopes(lo[rows], hi[rows]), int(rows.sum()))[0]
        return self._refined(bounds, cells, lo, hi)

    def _refined(self, bounds: Tensor, cells: Cells, lo: Tensor, hi: Tensor) -> Tensor:
        return bounds

    def directions(self, cells: int) -> Tensor:
        return self.derivative.program.units(cells)

    def at_middle(self, slopes: list[Interval], cells: int) -> Tensor:
        """A line of the Jacobian for each direction, at the middle slopes. Rounding is not allowed for."""
        program = self.derivative.with_slopes(slopes)
        return program.run(self.directions(cells))[program.output].nan_to_num(0.0, 0.0, 0.0)

    def measure(self, slopes: list[Interval], cells: int) -> tuple[Tensor, Propagation]:
        """The quantities, over all slopes in those intervals, and the derivatives that gave them."""
        raise NotImplementedError


class JacobianSize(JacobianQuestion):
    quantities, of_empty_cells = 1, 0.0

    def __init__(self, problem: Problem, ranges: Ranges, norm: Norm, device: str) -> None:
        program, self.norm = whole_program(problem, device), norm
        inputs, outputs = program.sizes[0], program.sizes[program.output]
        # l1 is a largest column sum and l-infinity a largest row sum. In l2 the narrower end is cheaper.
        by_rows = outputs < inputs if norm is L2 else norm is LINF
        super().__init__(problem, ranges, program, by_rows, outputs if by_rows else inputs)

    @cached_property
    def layers(self) -> DenseLayers | None:  # type: ignore[override]
        return DenseLayers.of(self.derivative) if self.norm is L2 else None

    def measure(self, slopes: list[Interval], cells: int) -> tuple[Tensor, Propagation]:
        program = self.derivative.with_slopes(slopes)
        if self.norm is L2:
            near, far = _singular_vectors(self.at_middle(slopes, cells))
            found = derivatives_along(program, near.mT)
            bounds = _spectral(found, near, far)
        else:
            found = derivatives_along(program, self.directions(cells))
            bounds = _longest_row(found)
        return (bounds * (1 + 4 * program.error)).nan_to_num(torch.inf, torch.inf), found


def _singular_vectors(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Those of a null space come from a fixed pattern. Left to rounding, they would make a replay differ."""
    near, values, far = torch.linalg.svd(matrices, full_matrices=False)
    is_kept = values > 1e-8 * values[:, :1]
    if (rows := ~is_kept.all(1)).any():
        left, right = (near * is_kept[:, None])[rows], (far * is_kept[..., None])[rows]
        pattern = torch.arange(matrices[0].numel()).to(matrices).square().cos().view_as(matrices[0])
        pattern = pattern - left @ (left.mT @ pattern)
        filling = 1e-4 * values[rows, :1, None] * (pattern - pattern @ right.mT @ right) / matrices.shape[2]
        near[rows], _, far[rows] = torch.linalg.svd(matrices[rows] + filling, full_matrices=False)
    return near, far


def derivatives_along(program: Program, directions: Tensor) -> Propagation:
    allowed = Budget(symbols=budget.DERIVATIVE_SYMBOLS)
    return Propagation(
        program, Regions.points(directions.flatten(0, 1)), allowed, groups=len(directions)
    ).advance()


def far_end(found: Propagation) -> Zonotope:
    assert found.forward
    return found.forward.forms[found.program.output]


def support(found: Propagation, rows: Tensor) -> Tensor:
    """At least row . y, for rows (cells, count, any, entries) and each cell's first `count` directions."""

    def first(each: Tensor) -> Tensor:
        return each.unflatten(0, (len(rows), -1))[:, : rows.shape[1]].flatten(0, 1)

    ranges = {i: (first(lo), first(hi)) for i, (lo, hi) in found.ranges.items()}
    relaxation = Relaxation(found.program, Regions.points(first(found.regions.centre)), ranges)
    return -relaxation.lower(Objective(found.program.output, None, -rows.flatten(0, 1))).view(rows.shape[:3])


def _longest_row(found: Propagation) -> Tensor:
    """For any s, |y| - s y is convex and so largest at an end; and the sum of s y keeps its signs."""
    y, error = far_end(found), found.error
    reach, signs = y.reach + error * y.magnitude, (y.centre / y.reach).clamp(-1, 1)
    lo, hi = y.centre - reach, y.centre + reach
    rest = torch.maximum(lo.abs() - signs * lo, hi.abs() - signs * hi) + 4 * error * y.magnitude
    along = (signs * y.centre + signs.abs() * y.slack).sum(2) + (
        y.radii * (signs @ y.generators.mT).abs()
    ).sum(2)
    along = along.fmin(support(found, signs[:, :, None])[..., 0])
    return (rest.sum(2) + along).amax(1, keepdim=True)


def _spectral(found: Propagation, near: Tensor, far: Tensor) -> Tensor:
    """|J| <= | |V J F| |, entry by entry, for a rotation V and a frame F that keeps lengths.

    In the singular vectors of the middle Jacobian, only the first entry's radius counts in the first order.
    F is [A', I - A'A] for orthonormal rows A. How far V and A are from orthonormal is measured.
    """
    y, error = far_end(found), found.error

    def framed(rows: Tensor) -> Tensor:
        along = rows @ far.mT
        return torch.cat([along, rows - along @ far], 2)

    entries = framed(y.centre).abs() + y.radii @ framed(y.generators).abs()
    both_ways = torch.cat([far[:, None, :1], -far[:, None, :1]], 2)
    entries[:, 0, 0] = entries[:, 0, 0].fmin(support(found, both_ways).amax((1, 2)))
    slack = (y.slack + 4 * error * far.shape[1] * y.magnitude).norm(dim=(1, 2))
    kept = 1 - _defect(near, error) - _defect(far, error)
    return ((_perron(entries + FLOOR) + slack + FLOOR) / kept.clamp(min=0))[:, None]


def _defect(rows: Tensor, error: float) -> Tensor:
    gram = rows @ rows.mT - torch.eye(rows.shape[1]).to(rows)
    return gram.abs().sum((1, 2)) + error * rows.shape[1]


def _perron(entries: Tensor) -> Tensor:
    """Collatz-Wielandt: for G = E E' >= 0 and any x > 0, no eigenvalue exceeds the largest (G x)_i / x_i."""
    scale = entries.amax((1, 2), keepdim=True)
    gram = (entries / scale) @ (entries / scale).mT + FLOOR
    x = gram.sum(2, keepdim=True)
    for _ in range(budget.PERRON_STEPS):
        x = gram @ x
    return ((gram @ (x + FLOOR)) / (x + FLOOR)).amax((1, 2)).sqrt() * scale[:, 0, 0]
