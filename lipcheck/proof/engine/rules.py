"""What is known of an elementwise step's result y, entry by entry, for x between `lo` and `hi`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Box, NoBound, Shape
from lipcheck.graph.box import TINY, exact
from lipcheck.ops import Curve, activations
from lipcheck.proof.engine.polygons import Polygon
from lipcheck.proof.engine.tensors import Interval, magnitude
from lipcheck.rounding import error_of

Line = tuple[Tensor, Tensor]
"""A slope and an offset."""


def relu_chord(lo: Tensor, hi: Tensor) -> Line:
    """A slope s in [0, 1] and a height: relu(x) - s x is convex, 0 or more, and so largest at an end."""
    below, above = -lo.clamp(max=0), hi.clamp(min=0)
    share = (above / (above + below)).nan_to_num(0.0)
    return share, torch.maximum(share * below, (1 - share) * above)


class Rule:
    """What needs slopes raises NoBound. The caller allows for the rounding of lines and bands."""

    def __call__(self, x: Tensor) -> Tensor:
        """One of the results, for (regions, rows, entries)."""
        raise NotImplementedError

    def values(self, lo: Tensor, hi: Tensor) -> Interval:
        raise NotImplementedError

    def slopes(self, lo: Tensor, hi: Tensor) -> Interval:
        raise NotImplementedError

    def polygon(self, lo: Tensor, hi: Tensor) -> Polygon:
        raise NotImplementedError

    def lines(self, lo: Tensor, hi: Tensor) -> tuple[Line, Line]:
        """One below y, and one above."""
        raise NotImplementedError

    def band(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """A slope, an offset and a radius with |y - slope x - offset| <= radius."""
        raise NotImplementedError

    def secants(self, centre: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """An anchor a, and an interval that holds (f(x) - f(a)) / (x - a)."""
        raise NotImplementedError

    def varies(self, lo: Tensor, hi: Tensor) -> Tensor:
        """Where y is not a linear function of x."""
        return self.bends(lo, hi)

    def bends(self, lo: Tensor, hi: Tensor) -> Tensor:
        """Where a narrower range would give closer lines."""
        try:
            least, most = self.slopes(lo, hi)
        except NoBound:
            return lo < hi
        return least < most

    @property
    def kinks(self) -> list[Tensor]:
        """Where the slope may jump, so that a split there settles it."""
        return []

    @property
    def is_piecewise_linear(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Function(Rule):
    """y = f(x), for a curve whose parameters broadcast to `shape`."""

    curve: Curve
    shape: Shape
    device: str

    def __call__(self, x: Tensor) -> Tensor:
        return self.curve.fn(x.reshape(*x.shape[:-1], *self.shape)).reshape(x.shape)

    def _box(self, lo: Tensor, hi: Tensor) -> Box:
        return Box.of(*(end.reshape(*end.shape[:-1], *self.shape) for end in (lo, hi)))

    def _flat(self, box: Box, like: Tensor) -> Interval:
        lo, hi = (end.expand(*like.shape[:-1], *self.shape).reshape(like.shape) for end in (box.lo, box.hi))
        return lo.to(like), hi.to(like)

    @cached_property
    def _knots(self) -> list[Tensor]:
        return [exact(knot).expand(self.shape).flatten().to(self.device) for knot in self.curve.knots]

    @property
    def kinks(self) -> list[Tensor]:
        return [] if all(map(callable, self.curve.pieces)) else self._knots

    @property
    def is_piecewise_linear(self) -> bool:
        return bool(self.curve.pieces) and not any(map(callable, self.curve.pieces))

    def values(self, lo: Tensor, hi: Tensor) -> Interval:
        return self._flat(self.curve.values(self._box(lo, hi)), lo)

    def slopes(self, lo: Tensor, hi: Tensor) -> Interval:
        return self._flat(self.curve.slopes(self._box(lo, hi)), lo)

    def _vertices(self, lo: Tensor, hi: Tensor) -> Tensor:
        inner, pieces = [knot.expand_as(lo) for knot in self._knots], budget.POLYGON_PIECES
        if not self.is_piecewise_linear:
            inner += [lo + (hi - lo) * (piece / pieces) for piece in range(1, pieces)]
        x = torch.stack([lo, *inner, hi]).fmax(lo).fmin(hi)
        return x.sort(0).values if len(inner) > 1 else x

    def polygon(self, lo: Tensor, hi: Tensor) -> Polygon:
        """With slopes in [p, q] on a piece of length h, f stays within (q - p) h / 4 of its chord."""
        x = self._vertices(lo, hi)
        low, high = self.values(x, x)
        try:
            least, most = self.slopes(x[:-1], x[1:])
        except NoBound:  # A piece that lies at infinity.
            return Polygon(x, low - math.inf, high + math.inf)
        sag = (most - least) * x.diff(dim=0) * (0.25 + error_of(4))
        sag = torch.cat([sag[:1], sag[1:].maximum(sag[:-1]), sag[-1:]]) + TINY
        return Polygon(x, low - sag, high + sag)

    def lines(self, lo: Tensor, hi: Tensor) -> tuple[Line, Line]:
        """The slopes of a tiny range are mostly rounding, unless they are clamped."""
        polygon, (least, most) = self.polygon(lo, hi), self.slopes(lo, hi)
        lower, upper = (slope.maximum(least).minimum(most) for slope in polygon.slopes())
        below, above = polygon.low - lower * polygon.x, polygon.high - upper * polygon.x
        return (lower, below.amin(0)), (upper, above.amax(0))

    def band(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """With slopes in [-q, p], f(x) - m x passes its ends' values by at most (hi - lo) p q / (p + q)."""
        (least, most), width, ends = self.slopes(lo, hi), hi - lo, torch.stack([lo, hi])
        low, high = self.values(ends, ends)
        slope = ((high[1] - high[0]) / width).nan_to_num(0.0).clamp(least, most)
        bulge = width / (1 / (most - slope).abs() + 1 / (slope - least).abs())
        bottom, top = (low - slope * ends).amin(0), (high - slope * ends).amax(0)
        return slope, (top + bottom) / 2, (top - bottom) / 2 + bulge

    def secants(self, centre: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """That is the mean slope between the two, which is extreme at a vertex."""
        leasts, mosts, vertices = [], [], self._vertices(lo, hi)
        for side in (vertices.maximum(centre), vertices.minimum(centre).flip(0)):
            side = torch.cat([centre[None], side])
            least, most = self.slopes(side[:-1].minimum(side[1:]), side[:-1].maximum(side[1:]))
            steps = side.diff(dim=0).abs()
            leasts.append(((least * steps).cumsum(0) / steps.cumsum(0)).where(steps > 0, math.inf))
            mosts.append(((most * steps).cumsum(0) / steps.cumsum(0)).where(steps > 0, -math.inf))
        least, most, point = torch.cat(leasts).amin(0), torch.cat(mosts).amax(0), (vertices == centre).all(0)
        return centre, least.where(~point, 0.0), most.where(~point, 0.0)


class Hinge(Function):
    """A homogeneous f is left x + (right - left) relu(x)."""

    @cached_property
    def _sides(self) -> Interval:
        ones = torch.ones(math.prod(self.shape), dtype=torch.float64, device=self.device)
        return -self(-ones), self(ones)

    def slopes(self, lo: Tensor, hi: Tensor) -> Interval:
        left, right = self._sides
        first, last = left.where(lo < 0, right), right.where((hi > 0) | (lo >= 0), left)
        return first.minimum(last), first.maximum(last)

    def band(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        (left, right), (share, height) = self._sides, relu_chord(lo, hi)
        offset = height * ((right - left) / 2)
        spare = (height > 0) * (hi - lo) * (error_of(8) * (left.abs() + right.abs()))
        return (1 - share) * left + share * right, offset, offset.abs() + spare


class Relu(Function):
    """The same rules, which for ReLU are exact and much quicker."""

    def values(self, lo: Tensor, hi: Tensor) -> Interval:
        return lo.relu(), hi.relu()

    def slopes(self, lo: Tensor, hi: Tensor) -> Interval:
        least = (lo >= 0).double()
        return least, least.maximum((hi > 0).double())

    def bends(self, lo: Tensor, hi: Tensor) -> Tensor:
        return (lo < 0) & (hi > 0)

    def polygon(self, lo: Tensor, hi: Tensor) -> Polygon:
        x = torch.stack([lo, lo.relu().minimum(hi), hi])
        return Polygon(x, *[x.relu()] * 2)

    def lines(self, lo: Tensor, hi: Tensor) -> tuple[Line, Line]:
        return ((hi > -lo).double(), torch.zeros_like(lo)), relu_chord(lo, hi)

    def band(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        share, height = relu_chord(lo, hi)
        return share, (half := height / 2), half

    def secants(self, centre: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ends = torch.stack([lo.minimum(centre), hi.maximum(centre)])
        slopes = ((ends.relu() - centre.relu()) / (ends - centre)).where(
            ends != centre, (centre > 0).double()
        )
        return centre, slopes.amin(0), slopes.amax(0)


def function(curve: Curve, shape: Shape, device: str) -> Function:
    return (Relu if curve is activations.RELU else Hinge if curve.homogeneous else Function)(
        curve, shape, device
    )


@dataclass(frozen=True, eq=False)
class Sector(Rule):
    """y = s x, for some s between `least` and `most`. A row of those may serve several regions in a run."""

    least: Tensor
    most: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x * ((self.least + self.most) / 2)[:, None]

    def values(self, lo: Tensor, hi: Tensor) -> Interval:
        corners = torch.stack([slope * end for slope in self.slopes(lo, hi) for end in (lo, hi)])
        spare = corners.abs().amax(0) * error_of(2) + TINY
        return corners.amin(0) - spare, corners.amax(0) + spare

    def slopes(self, lo: Tensor, hi: Tensor) -> Interval:
        if (copies := lo.shape[-2] // len(self.least)) == 1 or len(self.least) == 1:
            return self.least, self.most
        return self.least.repeat_interleave(copies, 0), self.most.repeat_interleave(copies, 0)

    def polygon(self, lo: Tensor, hi: Tensor) -> Polygon:
        x = torch.stack([lo, lo.clamp(min=0).minimum(hi), hi])
        return Polygon(x, *self.values(x, x))

    def lines(self, lo: Tensor, hi: Tensor) -> tuple[Line, Line]:
        """most x - gap relu(x) <= y <= least x + gap relu(x), with relu below its chord."""
        (least, most), (share, height) = self.slopes(lo, hi), relu_chord(lo, hi)
        gap = most - least
        return (most - gap * share, -gap * height), (torch.addcmul(least, gap, share), gap * height)

    def band(self, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        sizes = magnitude(lo, hi).unflatten(0, (len(self.least), -1))
        return (
            (self.least + self.most) / 2,
            None,
            (sizes * ((self.most - self.least) / 2)[:, None]).flatten(0, 1),
        )

    def secants(self, centre: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.zeros_like(centre), self.least, self.most

    def varies(self, lo: Tensor, hi: Tensor) -> Tensor:
        return self.least < self.most

    def bends(self, lo: Tensor, hi: Tensor) -> Tensor:
        least, most = self.slopes(lo, hi)
        return (least < most) & (lo < 0) & (hi > 0)
