"""Straight segments around the graph of a function of one variable, measured from a point on that graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.rules import Rule
from lipcheck.proof.engine.tensors import Interval, length, magnitude
from lipcheck.rounding import error_of


@dataclass(frozen=True, eq=False)
class Segment:
    """slope d + offset, for d from `start` to `end`. Each tensor is (regions, entries)."""

    start: Tensor
    end: Tensor
    slope: Tensor
    offset: Tensor

    def map(self, fn: Callable[[Tensor], Tensor]) -> Segment:
        return Segment(*map(fn, vars(self).values()))


@dataclass(frozen=True, eq=False)
class Segments:
    """At each d, f(centre + d) - f(centre) lies between two segments' values, but for an error."""

    segments: list[Segment]
    kinks: list[Tensor]
    steepest: Tensor
    """(regions, 1), like `error`."""
    error: Tensor
    """The l2 length of that error over the entries."""

    @staticmethod
    def around(rule: Rule, centre: Tensor, reach: Tensor) -> Segments:
        """Each piece gets its least and its most slope, from its end nearest the centre. Raises NoBound.

        A ball moves most entries by a small share of their reach, so a smooth curve is cut finest there.
        """
        reach = reach + error_of(2) * (reach + centre.abs())
        lo, hi = centre - reach, centre + reach
        shares = () if rule.is_piecewise_linear else budget.SEGMENT_SHARES
        inner = [*(kink.clamp(lo, hi) for kink in rule.kinks), *(centre + share * reach for share in shares)]
        edges = [lo, *(torch.stack(inner).sort(0).values if len(inner) > 1 else inner), hi]
        at_centre, unknown = _value(rule, centre)
        segments, steepest, furthest = [], torch.zeros_like(centre[:, :1]), torch.zeros_like(centre)
        for start, end in pairwise(edges):
            base, slopes = centre.clamp(start, end), rule.slopes(start, end)
            value, width = _value(rule, base)
            furthest = furthest.maximum(width)
            steepest = steepest.maximum(magnitude(*slopes).amax(1, keepdim=True))
            for slope in slopes[: 1 if torch.equal(*slopes) else 2]:
                offset = value - at_centre - slope * (base - centre)
                segments.append(Segment(start - centre, end - centre, slope, offset))
        sizes = at_centre.abs() + steepest * (reach + centre.abs())
        error = length(unknown + furthest + error_of(8) * sizes)[:, None]
        return Segments(segments, [kink - centre for kink in rule.kinks], steepest, error)

    def map(self, fn: Callable[[Tensor], Tensor]) -> Segments:
        return Segments(
            [each.map(fn) for each in self.segments],
            list(map(fn, self.kinks)),
            fn(self.steepest),
            fn(self.error),
        )

    @torch.no_grad()
    def lowest(
        self, c: Tensor, g: Tensor, before: Tensor, after: Tensor, limits: Interval | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The d and e on a segment with the least c e - g d + (before d^2 - after e^2) / 2, and that.

        With before > after slope^2 it is a parabola on each. Its vertex, clamped, is the lowest point.
        """
        best: list[Tensor] = []
        for segment in self.segments:
            start, end, slope, offset = vars(segment).values()
            if limits:
                start, end = start.maximum(limits[0]), end.minimum(limits[1])
            d = torch.addcmul(g, torch.addcmul(c, after, offset, value=-1), slope, value=-1)
            d = d.div_(torch.addcmul(before, after * slope, slope, value=-1)).clamp_(start, end)
            e = torch.addcmul(offset, slope, d)
            value = (
                torch.addcmul(c, after, e, value=-0.5)
                .mul_(e)
                .addcmul_(torch.addcmul(g, before, d, value=-0.5), d, value=-1)
            )
            if limits:
                value.masked_fill_(start > end, torch.inf)
            if best:
                keeps = best[2] <= value
                d, e, value = best[0].where(keeps, d), best[1].where(keeps, e), best[2].minimum(value)
            best = [d, e, value]
        return best[0], best[1], best[2]


def _value(rule: Rule, x: Tensor) -> Interval:
    low, high = rule.values(x, x)
    return low, high - low
