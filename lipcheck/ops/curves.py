"""A function of one variable, described well enough to bound its values and slopes on any interval."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lipcheck.graph.box import Box, exact
from lipcheck.ops.base import NoBound

Function = Callable[[Tensor], Tensor]
Slope = float | Tensor | Box | Function
Interval = tuple[float, float]

REALS: Interval = (-math.inf, math.inf)

_LIBRARY_ERROR = 1e-12
"""Far above the relative error of torch's float64 functions, and of the short formulas made of them."""


@dataclass(frozen=True, eq=False)
class Curve:
    """A continuous f, cut at `knots` into pieces on each of which f' is constant or monotone.

    Then f' is extreme at the ends of the pieces, and f at the ends of an interval or at `turns`.
    """

    name: str
    fn: Function
    knots: tuple[float | Tensor, ...]
    pieces: tuple[Slope, ...]
    """f' on each piece: a constant, an interval, or a formula that is valid up to both ends."""
    turns: tuple[float, ...] = ()
    """Where f changes direction."""
    span: Interval = REALS
    slope_span: Interval = REALS
    """Known limits of f and f', which keep the allowance for rounding from showing."""
    domain: Interval = REALS
    pole: float | None = None
    noise: float = 1e-14
    """The absolute error that cancellation in the formulas can cause. At 0, `fn` does not round at all."""
    homogeneous: bool = False
    """Whether f(c x) = c f(x) for every c > 0."""
    parameters: dict[str, float | Tensor] = field(default_factory=dict)

    def is_defined(self, box: Box) -> Tensor:
        inside = (box.lo >= self.domain[0]) & (box.hi <= self.domain[1])
        if self.pole is not None:
            inside &= (box.lo > self.pole) | (box.hi < self.pole)
        return inside

    def cancellation(self, x: Tensor) -> Tensor:
        """The error of `fn` that does not shrink with f(x), as in x - tanh(x) or the tail of GELU."""
        return self.noise * x.abs()

    def values(self, box: Box) -> Box:
        if not self.is_defined(box).all():
            return Box.of(*self.span)
        return self.extremes(box).widened(_LIBRARY_ERROR, self.noise).within(*self.span)

    def extremes(self, box: Box) -> Box:
        """With no allowance for rounding."""
        points = [box.lo, box.hi, *(exact(turn).clamp(box.lo, box.hi) for turn in self.turns)]
        values = torch.stack([self.fn(point) for point in points])
        return Box.of(values.amin(0), values.amax(0))

    def slopes(self, box: Box) -> Box:
        """A box that holds every secant slope of f inside `box`."""
        if not self.is_defined(box).all():
            reason = "its input can reach a pole or leave its domain"
            raise NoBound("unbounded", reason, range_helps=True)
        lo, hi = exact(math.inf), exact(-math.inf)
        edges = [exact(edge) for edge in (-math.inf, *self.knots, math.inf)]
        for start, end, slope in zip(edges, edges[1:], self.pieces, strict=False):
            reached = (box.hi > start) & (box.lo < end)
            piece = self._on_piece(slope, box.lo.clamp(start, end), box.hi.clamp(start, end))
            lo, hi = lo.minimum(piece.lo).where(reached, lo), hi.maximum(piece.hi).where(reached, hi)
        # A box that is a single point on a knot reaches no piece, and has no secants.
        return Box.of(lo.where(lo <= hi, 0.0), hi.where(lo <= hi, 0.0)).within(*self.slope_span)

    def _on_piece(self, slope: Slope, start: Tensor, end: Tensor) -> Box:
        if isinstance(slope, Box):
            return slope
        if not callable(slope):
            return Box.of(slope, slope)
        first, last = slope(start), slope(end)
        slopes = Box.of(first.minimum(last), first.maximum(last))
        wide = slopes.widened(_LIBRARY_ERROR, self.noise)
        if any(self.turns):  # Those are only known roughly.
            return wide
        # Between turns f keeps its direction, which any slope that is clear of the noise shows.
        is_monotone = (start >= 0) | (end <= 0) | (not self.turns)
        rises, falls = is_monotone & (slopes.hi > 2 * self.noise), is_monotone & (slopes.lo < -2 * self.noise)
        return Box(
            wide.lo.where(~rises | falls, wide.lo.relu()), wide.hi.where(~falls | rises, wide.hi.clamp(max=0))
        )


@dataclass(frozen=True, eq=False)
class Wave(Curve):
    """sin(x + phase), whose slope is the same wave a quarter turn on."""

    phase: float = 0.0

    def values(self, box: Box) -> Box:
        return _sine_over(box, self.phase)

    def slopes(self, box: Box) -> Box:
        return _sine_over(box, self.phase + math.pi / 2)


def _sine_over(box: Box, phase: float) -> Box:
    angles = Box.of(box.lo + phase, box.hi + phase).widened(_LIBRARY_ERROR, _LIBRARY_ERROR)

    def passes(angle: float) -> Tensor:
        return ((angles.hi - angle) / math.tau).floor() >= ((angles.lo - angle) / math.tau).ceil()

    first, last = angles.lo.sin(), angles.hi.sin()
    lo = first.minimum(last).where(~passes(-math.pi / 2), -1.0)
    hi = first.maximum(last).where(~passes(math.pi / 2), 1.0)
    return Box.of(lo, hi).widened(absolute=_LIBRARY_ERROR).within(-1.0, 1.0)
