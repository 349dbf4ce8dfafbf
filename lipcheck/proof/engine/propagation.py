"""Finds the range of each variable in turn: by intervals, a zonotope, and bounds taken backward."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Choices, NoBound
from lipcheck.graph.box import TINY
from lipcheck.proof.engine.ellipsoids import Ellipsoids
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, sources_of
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.rules import Rule
from lipcheck.proof.engine.slopes import tuned_lower
from lipcheck.proof.engine.tensors import Interval, magnitude, outward, places, take
from lipcheck.proof.engine.zonotopes import Zonotopes
from lipcheck.proof.paths import LINF


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The work that each region may take, beyond its intervals."""

    backward: float = 0.0
    only: Tensor | None = None
    """(regions, 1): those that get backward bounds, if not all do."""
    ellipsoids: float = 0.0
    zonotopes: float = 0.0
    """For want of ellipsoids."""
    symbols: int | None = None
    """With this many for each step, zonotopes alone give the ranges, and only those of neurons."""
    choices: Choices | None = None
    """Where to ask for the slopes of backward bounds."""


class Propagation:
    """`limits` hold the sources of the elementwise steps to a cell. `groups` is as for `Zonotopes`."""

    def __init__(
        self,
        program: Program,
        regions: Regions,
        allowed: Budget,
        *,
        limits: Mapping[int, Interval] | None = None,
        groups: int | None = None,
    ) -> None:
        self.program, self.regions, self.allowed, self.limits = program, regions, allowed, limits
        self.backward_work = self.forward_work = 0.0
        """For each region, so far."""
        centre, self.error, self.done = regions.centre, program.error, 0
        spare = self.error * (centre.abs() + regions.reach)
        self.ranges = {0: outward(centre - regions.below, centre + regions.above, spare)}
        self.relaxation = Relaxation(program, regions, self.ranges)
        self.is_empty = torch.zeros_like(centre[:, 0], dtype=torch.bool)
        """Where the limits are seen to leave no point."""
        self.forward = self._forward(len(centre) if groups is None else groups)
        self._questions = Counter[int]()
        self._slip(0)

    def _forward(self, groups: int) -> Zonotopes | None:
        program, allowed = self.program, self.allowed
        inputs = 0 if self.regions.are_points else program.sizes[0]
        room = budget.FORM_ENTRIES // max(program.sizes)
        if allowed.symbols is not None:
            return Zonotopes(self.regions, self.error, groups, each_step=allowed.symbols, most=program.width)
        if allowed.ellipsoids and inputs <= room:
            return Ellipsoids(self.regions, self.error, groups)
        most = int(min(room // 4, allowed.zonotopes // (1 + sum(program.works))))
        if most <= inputs:
            return None
        return Zonotopes(self.regions, self.error, groups, each_step=most, most=most)

    def advance(self, last: int | None = None) -> Propagation:
        """Through that variable, or to the end."""
        for variable in range(self.done + 1, len(self.program.steps) if last is None else last + 1):
            step, self.done = self.program.steps[variable], variable
            self._afford_step(variable)
            if isinstance(step, AffineStep):
                self._affine(variable, step)
            elif step:
                self._elementwise(variable, step)
            else:
                far = self.regions.centre.new_full(
                    (len(self.is_empty), self.program.sizes[variable]), math.inf
                )
                self.ranges[variable] = -far, far
                self.end_at(variable)
            self._slip(variable)
            self._release(variable)
        return self

    def _release(self, variable: int) -> None:
        """The output stays, with its sources. So do a cell's neurons, whose limits bear on the others."""
        for finished in self.program.released[variable]:
            is_neuron = self.limits and finished in self.ranges
            if self.forward and not is_neuron and self.program.output not in (variable, finished):
                self.forward.forms.pop(finished, None)

    def confine(self, variable: int, lo: Tensor, hi: Tensor) -> None:
        """Take in another box that is known to hold the variable."""
        low, high = self.ranges.get(variable, (lo, hi))
        self.ranges[variable] = low.fmax(lo), high.fmin(hi)

    def learn(self, variable: int, lo: Tensor, hi: Tensor) -> None:
        """As `confine`, and where nothing else is known of the variable, go on from that box."""
        self.advance(variable).confine(variable, lo, hi)
        sizes = (magnitude(*self.ranges[source]) for source in sources_of(self.program.steps[variable]))
        is_lost = variable in self.relaxation.ends or not all(size.isfinite().all() for size in sizes)
        if is_lost and variable == self.done:
            self.end_at(variable)

    def end_at(self, variable: int) -> None:
        """Keep nothing but the variable's box."""
        self.relaxation.end_at(variable)
        if self.forward:
            self.forward.restart(variable, *self.ranges[variable])

    def narrow(self, variable: int, rule: Rule | None = None, *, backward: bool = True) -> None:
        """Only where the rule is not yet linear on the range. The side that faces 0 often settles that."""
        if self.forward and variable in self.forward.forms:
            self.confine(variable, *self.forward.interval(variable))
        if not variable or variable in self.relaxation.ends or not (backward and self.allowed.backward):
            return
        lo, hi = self.ranges[variable]
        step = self.program.steps[variable]
        if sources_of(step) == [0] and isinstance(step, AffineStep) and step.matrix is not None:
            # Its rows are the same in every region, and on a box its intervals are already exact.
            if self.regions.norm is not LINF:
                index = torch.arange(lo.shape[1], device=lo.device)[None, :, None]
                least, most = (
                    self.relaxation.lower(Objective(variable, index, lo.new_full(index.shape, sign)))
                    for sign in (1, -1)
                )
                self.confine(variable, least, -most)
            return
        positive = lo + hi >= 0
        for from_below in (positive, ~positive):
            lo, hi = self.ranges[variable]
            self._bound_sides(variable, from_below, rule.bends(lo, hi) if rule else lo < hi)

    def _bound_sides(self, variable: int, from_below: Tensor, wanted: Tensor) -> None:
        wanted = wanted if self.allowed.only is None else wanted & self.allowed.only
        work, index = self.program.row_cost(variable, patches=True)[0], places(wanted)
        overhead = budget.STEP_WORK * variable / len(wanted)
        affordable = max(0, self.allowed.backward - self.backward_work - overhead) / work
        index = index[:, : int(min(index.shape[1], affordable))]
        if not index.shape[1]:
            return
        self.backward_work += work * index.shape[1] + overhead
        from_below, choices = take(from_below, index), self.allowed.choices
        objective = Objective(variable, index[..., None], from_below.double()[..., None] * 2 - 1)
        self._questions[variable] += 1
        place = choices and choices.at(variable, self._questions[variable])
        found = tuned_lower(self.relaxation, objective, 2 * index + from_below, place)
        # Padding is left alone, so that a region's bound does not depend on its batch.
        found = found.where(take(wanted, index), -math.inf)
        nothing = torch.full_like(self.ranges[variable][0], -math.inf)
        lo = nothing.scatter(1, index, found.where(from_below, -math.inf))
        hi = -nothing.scatter(1, index, found.where(~from_below, -math.inf))
        self.confine(variable, lo, hi)

    def _afford_step(self, variable: int) -> None:
        if isinstance(forward := self.forward, Ellipsoids):
            work = 2 * forward.symbols * self.program.works[variable] * forward.groups / len(self.is_empty)
            self._afford(work, forward.symbols * self.program.sizes[variable])

    def _afford(self, work: float, entries: float) -> None:
        """Ellipsoids need a symbol for every neuron that varies, so they end where the work does."""
        self.forward_work += work
        if self.forward_work > self.allowed.ellipsoids or entries > budget.FORM_ENTRIES:
            self.forward = None

    def _affine(self, variable: int, step: AffineStep) -> None:
        """T [m - r, m + r] + b lies within |T| r of T m + b."""
        if self.forward:
            self.forward.affine(variable, step, self.program.sizes[variable])
        if self.allowed.symbols is not None:
            return
        middle = reach = self.regions.centre.new_zeros(len(self.is_empty), self.program.sizes[variable])
        if step.bias:
            middle, reach = middle + step.bias[0], reach + step.bias[1] + self.error * step.bias[0].abs()
        for operator, source in step.terms:
            lo, hi = self.ranges[source]
            middle = middle + operator.apply(lo / 2 + hi / 2)
            reach = reach + operator.abs.apply(hi / 2 - lo / 2 + self.error * magnitude(lo, hi) + TINY)
        lo, hi = outward(middle - reach, middle + reach, self.error * reach)
        self.ranges[variable] = lo, hi.clamp(max=self.program.ceilings.get(variable, math.inf))

    def _elementwise(self, variable: int, step: ElementwiseStep) -> None:
        rule, source = step.rule, step.source
        self.narrow(source, rule)
        if self.limits:
            (least, most), (lo, hi) = self.ranges[source], self.limits[variable]
            self.is_empty |= ((least > hi) | (most < lo)).any(1)
            lo = lo.fmax(least).minimum(hi)
            self.ranges[source] = lo, hi.fmin(most).maximum(lo)
        box = self.ranges[source]
        try:
            if self.allowed.symbols is None:
                self.ranges[variable] = rule.values(*box)
                rule.slopes(*box)
            self._carry_forward(variable, step, box)
        except NoBound:  # A pole or the end of a domain is within the range.
            self.ranges[variable] = rule.values(*box)
            self.end_at(variable)

    def _carry_forward(self, variable: int, step: ElementwiseStep, box: Interval) -> None:
        if isinstance(self.forward, Ellipsoids):
            if self.program.roundoff:
                self.forward.keep_signs(step.source, *box)
            few, many = sorted((int(step.rule.varies(*box).sum(1).max()), self.forward.symbols))
            self._afford(few**2 * (many + 3 * few), (few + many) * self.program.sizes[variable] / 2)
        if self.forward and (ellipse := self.forward.elementwise(variable, step.source, step.rule, *box)):
            self.relaxation.ellipses[variable] = ellipse

    def _slip(self, variable: int) -> None:
        """Lets the variable be anywhere within its roundoff of its step's result."""
        if variable not in self.program.roundoff:
            return
        slip = self.program.roundoff[variable](self.ranges)
        self.ranges[variable] = outward(*self.ranges[variable], slip)
        if variable not in self.relaxation.ends:
            self.relaxation.slips[variable] = slip
        if self.forward:
            self.forward.widen(variable, slip)
