"""The rule for every loop v = W w + u, w = act(v) whose slopes lie in [lo, hi], with lo <= 0 <= hi.

Each neuron has (dw - lo dv)(dw - hi dv) <= 0. Weighed by any positive diagonal L, the multiplier:

    dw' M dw <= 2 dw' N du + du' K du,

where M = P'LQ + Q'LP, N = P'L hi + Q'L lo and K = -2 lo hi L, for P = I - lo W and Q = I - hi W. For slopes
in [0, 1] that is M = L(I - W) + (I - W)'L and N = L (Revay, Wang and Manchester, 2020).

If M is positive definite, w - act(W w + u) moves at least in proportion to w. So it is one to one, and by
invariance of domain onto: there is exactly one solution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, matrix_norm, solve_triangular

from lipcheck import budget
from lipcheck.graph.choices import Choices, Unproved, entry
from lipcheck.ops.base import largest_along
from lipcheck.ops.implicit.loop import Loop
from lipcheck.ops.implicit.matrices import Matrix, acts_on_rows, written_out
from lipcheck.ops.implicit.torus import Symbols
from lipcheck.rounding import error_of, root, times, total
from lipcheck.spectral import dense_norm
from lipcheck.spectral.cholesky import CHUNK_ENTRIES, factor_below

_MODERATE = 1e200


@dataclass(frozen=True, eq=False)
class System:
    """A loop's W at `count` frequencies. It has a neuron for each entry along `axis`, or for every entry."""

    feedback: Callable[[Tensor], Tensor]
    count: int
    sizes: Tensor
    roundings: int
    """With `sizes`, as for a `Matrix`."""
    lo: Tensor
    hi: Tensor
    states: int
    """The first so many neurons are the loop's own. The rest are masks, which u does not reach."""
    axis: int | None
    spatial_axes: int = 0
    drive: Matrix | None = None
    """The U of du = U dx. Without one, the gain is from u."""
    proved: set[bytes] = field(default_factory=set)

    @property
    def inward(self) -> Matrix:
        identity = torch.eye(len(self.lo), self.states, dtype=torch.float64)
        return self.drive or Matrix(identity, identity)

    def chunks(self) -> Sequence[Tensor]:
        return torch.arange(self.count).split(max(1, CHUNK_ENTRIES // self.sizes.numel()))

    def sides(self, feedback: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
        """M, and B = N U."""
        return _sides(feedback, self.inward.values, self.lo, self.hi, multiplier)

    def size_sides(self, multiplier: Tensor) -> tuple[Tensor, Tensor]:
        margin, driven = _sides(self.sizes, self.inward.sizes, self.lo, -self.hi, multiplier)
        return margin, -driven

    def supply(self, driven: Tensor) -> Tensor:
        """I + BB', where masks do not count in I."""
        return driven @ driven.mH + (torch.arange(len(self.lo)) < self.states).double().diag()

    @property
    def error(self) -> float:
        """Of M and of the supply, entry by entry and relative to their sizes."""
        inward = self.inward
        return error_of(8 * (self.roundings + inward.roundings + sum(inward.sizes.shape)) + 64)


def _sides(
    feedback: Tensor, inward: Tensor, lo: Tensor, hi: Tensor, multiplier: Tensor
) -> tuple[Tensor, Tensor]:
    identity = torch.eye(len(lo), dtype=torch.float64)
    mixed, driven = (
        multiplier[:, None] * (identity - hi[:, None] * feedback),
        (multiplier * hi)[:, None] * inward,
    )
    if lo.any():
        turned = (identity - lo[:, None] * feedback).mH
        mixed, driven = (
            turned @ mixed,
            turned @ driven.to(mixed) + mixed.mH @ (lo[:, None] * inward).to(mixed),
        )
    return mixed + mixed.mH, driven


def _acts_on_rows(loop: Loop) -> bool:
    is_alike = all(math.prod(each.slopes.lo.shape[:-1]) == 1 for each in loop.neurons)
    return is_alike and acts_on_rows(loop.feedback)


def system_by_frequency(loop: Loop) -> System | None:
    """With one neuron for each channel. A small loop is better written out."""
    if _acts_on_rows(loop) or loop.size <= budget.LOOP_SMALL or not (symbols := Symbols.of(loop.feedback)):
        return None
    sizes, frequencies = symbols.at(None)[0].detach(), symbols.frequencies
    if len(frequencies) * len(sizes) ** 3 > budget.LOOP_MOST_WORK:
        return None
    lo, hi = _sector(loop, 1)
    masks = lo.new_ones(len(sizes) - len(lo))
    return System(
        lambda chosen: symbols.at(frequencies[chosen]),
        len(frequencies),
        sizes,
        symbols.roundings,
        torch.cat([lo, 0 * masks]),
        torch.cat([hi, masks]),
        states=len(lo),
        axis=1,
        spatial_axes=len(symbols.points),
    )


def dense_system(loop: Loop) -> System | None:
    """With one neuron for each entry, or for each along the last axis where all rows are treated alike."""
    by_rows = _acts_on_rows(loop)
    fits = by_rows or loop.size <= budget.LOOP_MOST_NEURONS
    if not (matrix := written_out(loop.feedback, by_rows=by_rows) if fits else None):
        return None
    count, axis, drive_by_rows = (
        len(matrix.values),
        -1 if by_rows else None,
        by_rows and acts_on_rows(loop.drive),
    )
    drive = written_out(loop.drive, by_rows=drive_by_rows) if drive_by_rows or loop.size == count else None
    feedback = matrix.values[None]
    ends = _sector(loop, axis)
    return System(lambda _: feedback, 1, matrix.sizes, matrix.roundings, *ends, count, axis, drive=drive)


def _sector(loop: Loop, axis: int | None) -> tuple[Tensor, Tensor]:
    def widest(ends: Sequence[Tensor]) -> Tensor:
        spread = [end.expand(state.shape) for end, state in zip(ends, loop.states, strict=True)]
        return torch.cat(
            [end.flatten() if axis is None else largest_along(end, end.dim(), axis) for end in spread]
        )

    return -widest([-each.slopes.lo for each in loop.neurons]), widest(
        [each.slopes.hi for each in loop.neurons]
    )


@dataclass(frozen=True, eq=False)
class LoopMultiplier:
    """Asks for the diagonal of L as `multiplier`, and for a `gain` g with I + BB' <= g M."""

    system: System


def checked_multiplier(system: System, choices: Choices) -> tuple[Tensor, float]:
    """Raises Unproved."""
    answer = choices.ask(LoopMultiplier(system))
    multiplier, gain = entry(answer, "multiplier", (len(system.lo),)), entry(answer, "gain", ()).item()
    if not holds(system, multiplier, gain):
        raise Unproved
    return multiplier, gain


def holds(system: System, multiplier: Tensor, gain: float) -> bool:
    """By a Cholesky factor of g M - I - BB' at each frequency, with its diagonal evened by powers of 2."""
    key = multiplier.numpy().tobytes() + gain.hex().encode()
    if key in system.proved:
        return True
    margin, driven = system.size_sides(multiplier)
    sizes, weights = system.supply(driven) + gain * margin, torch.cat([multiplier, gain * multiplier])
    if not ((weights > 1 / _MODERATE).all() and (sizes < _MODERATE).all()):
        return False
    scales = (-sizes.diagonal().log2() / 2).round().exp2()
    scales = scales[:, None] * scales
    error = system.error * matrix_norm(sizes * scales).item()
    for chosen in system.chunks():
        margin, driven = system.sides(system.feedback(chosen), multiplier)
        if factor_below((system.supply(driven) - gain * margin) * scales, -error)[1].any():
            return False
    system.proved.add(key)
    return True


def whitened(margin: Tensor, supply: Tensor) -> Tensor:
    """M^(-1/2) S M^(-1/2), up to a rotation. NaN where M is not positive definite."""
    lower, failed = cholesky_ex(margin)
    half = solve_triangular(lower, supply.to(lower), upper=False)
    return solve_triangular(lower, half.mH, upper=False).where(failed[:, None, None] == 0, math.nan)


def loop_gain(system: System, choices: Choices) -> Decimal:
    """|dw|^2 + |B'dw|^2 <= g (2 dw'B dx + du'K du), so |dw|^2 <= (g^2 + g |K^(1/2) U|^2) |dx|^2.

    Raises Unproved.
    """
    multiplier, gain = checked_multiplier(system, choices)
    if not (bends := -2 * system.lo * system.hi).any():
        return Decimal(gain)
    roots, inward = (bends * multiplier).sqrt()[:, None], system.inward
    rounding = system.error * matrix_norm(roots * inward.sizes).item()
    reach = total([dense_norm(roots * inward.values, choices.at("input")).upper, rounding])
    return root(times(gain, total([gain, times(reach, reach)])))


def from_drive_alone(system: System) -> System:
    return replace(system, drive=None, proved=set())


def absolute_reach(system: System) -> Tensor | None:
    """An R with |dw| <= R |dx| entry by entry, for a loop whose |slopes| |W| has a spectral radius below 1.

    R > 0 and R > |slopes| (|W| R + |U|) prove both that radius and the bound.
    """
    if system.drive is None:
        return None
    steepest = torch.maximum(-system.lo, system.hi)[:, None]
    recurrent, inward = steepest * system.sizes, steepest * system.drive.sizes
    error = error_of(system.roundings + system.drive.roundings + len(recurrent) + 4)
    if not system.sizes.any():
        return inward * (1 + error)
    identity = torch.eye(len(recurrent), dtype=torch.float64)
    reach = torch.linalg.solve_ex(identity - recurrent, inward + 1e-9 * inward.max())[0]
    return reach if ((reach > 0) & (reach > (recurrent @ reach + inward) * (1 + error))).all() else None
