"""Turns a suspect input into a violation. It must show in the real function, and in the model as it runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.errors import ModelError
from lipcheck.graph import run_flat
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cases import Cases
from lipcheck.requirements import Violation
from lipcheck.search.lower.confirm import rounding_along
from lipcheck.search.lower.domain import Domain
from lipcheck.search.lower.work import pass_work

UNCONFIRMED = "it breaks the limit only by less than its own dtype can show, or only outside the region"


@dataclass(frozen=True, eq=False)
class Original:
    """The problem is in the model's own units."""

    problem: Problem
    rounded: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Points as the model's dtypes hold them, if possible between two ends."""
    run: Callable[[Tensor], Tensor]
    """The problem's outputs, by the model itself."""

    @cached_property
    def _domain(self) -> Domain:
        return Domain(self.problem, "cpu", 0)

    def _held(self, points: Tensor, lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
        """And which count as inside. An entry that is fixed at a decimal reaches the model rounded."""
        held = self.rounded(points.clamp(lo, hi), lo, hi)
        inside = held.clamp(lo, hi)
        is_near = ((held - inside).abs() <= torch.where(lo == hi, 2.0**-8, 2.0**-24) * inside.abs()).all(1)
        return held, is_near & held.isfinite().all(1) & self._domain.contains(inside)

    def _drawn_in(self, points: Tensor) -> Tensor:
        """Rounding can take a point on a sphere out of the ball."""
        if (ball := self.problem.region.ball) is None:
            return points
        return torch.cat([points.lerp(ball.centre, share) for share in (0.0, 1e-5, 1e-3, 3e-2)])

    @torch.no_grad()
    def in_case(self, points: Tensor, case: Cases, level: float, *, is_strict: bool) -> Violation | None:
        """At the first of the points at which the one case's conditions reach the level."""

        def meets(y: Tensor) -> Tensor:
            values = case[torch.zeros(len(y), dtype=torch.int64)].values(y)
            return (values > level).where(case.is_strict | is_strict, values >= level).all(1)

        held, counts = self._held(self._drawn_in(points), case.lo, case.hi)
        with suppress(ModelError):
            counts &= meets(run_flat(self.problem.graph, held.clamp(case.lo, case.hi)))
            for x in held[counts][: budget.CONFIRMED_AT_ONCE, None]:
                if meets(y := self.run(x)):
                    return _violation(x, y)
        return None

    @torch.no_grad()
    def on_slope(self, point: Tensor, output: int, axis: int, sign: int, limit: float) -> Violation | None:
        """Two points that differ on one axis, between which the output's slope times `sign` passes the limit.

        A short secant stays in a narrow dip, and a long one clear of rounding.
        """
        box, graph = self.problem.box, self.problem.graph
        lengths = 2.0 ** -torch.arange(0, 48, 1 if pass_work(graph) < 1e7 else 4, dtype=torch.float64)
        lengths = lengths * self._domain.widths_at(point[None])[0, axis]
        starts = torch.cat([-share * lengths for share in (0.0, 0.5, 1.0)])
        centres = self._drawn_in(point[None]).repeat_interleave(len(starts), 0)
        steps = torch.stack([starts, starts + lengths.repeat(3)]).repeat(1, len(centres) // len(starts))
        ends = centres.repeat(2, 1, 1)
        ends[..., axis] += steps
        held, counts = self._held(ends.flatten(0, 1), box.lo, box.hi)
        pairs = held.view_as(ends).transpose(0, 1)
        unit = torch.zeros(sum(v.size for v in graph.outputs)).to(point)
        runs = pairs[:, 1, axis] - pairs[:, 0, axis]
        counts = (
            counts.view(2, -1).all(0)
            & (runs > 0)
            & (pairs[..., axis].clamp(box.lo[axis], box.hi[axis]) == pairs[..., axis]).all(1)
        )
        pairs, runs, unit[output] = pairs[counts], runs[counts], 1.0

        def excess(y: Tensor, runs: Tensor) -> Tensor:
            rises = sign * y.view(len(runs), 2, -1)[..., output].diff()[:, 0]
            return (rises - limit * runs - 1e-14 * abs(limit) * runs).nan_to_num(0.0, 0.0, 0.0)

        with suppress(ModelError):
            real = (
                excess(run_flat(graph, pairs.flatten(0, 1).clamp(box.lo, box.hi)), runs)
                if len(runs)
                else runs
            )
            for k in real.argsort(descending=True)[
                : min(budget.CONFIRMED_AT_ONCE, int((real > 0).sum()))
            ].tolist():
                with torch.enable_grad():
                    lost = sum(rounding_along(self.problem, x, unit) for x in pairs[k])
                if real[k] > lost and excess(y := self.run(pairs[k]), runs[k, None]) > 0:
                    return _violation(pairs[k], y)
        return None


def _violation(x: Tensor, y: Tensor) -> Violation:
    return Violation(inputs=tuple(map(tuple, x.tolist())), outputs=tuple(map(tuple, y.tolist())))
