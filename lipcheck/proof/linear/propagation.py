"""Finds the range of each variable in turn, and so builds the relaxation of a network."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.graph import Choices, NoBound
from lipcheck.graph.box import TINY
from lipcheck.proof.linear.ellipsoids import Ellipsoids, Form
from lipcheck.proof.linear.matrices import length, places, take
from lipcheck.proof.linear.network import Map, Network, Nonlinearity
from lipcheck.proof.linear.outlines import Function, Rule
from lipcheck.proof.linear.regions import Regions
from lipcheck.proof.linear.relaxation import Envelope, Objective, Relaxation
from lipcheck.proof.linear.tuned import tuned_lower
from lipcheck.proof.paths import LINF

BATCH_ENTRIES = 2**18
_MOST_FORM_ENTRIES = 2**24
_MOST_SLACK = 5e-4


@dataclass(frozen=True)
class Means:
    """The work that each region may take, beyond its intervals."""

    backward: float = 0.0
    ellipsoids: float = 0.0
    choices: Choices | None = None
    """Where to ask for the slopes of backward bounds."""


class Propagation:
    def __init__(self, network: Network, regions: Regions, means: Means) -> None:
        self.network, self.means, self.error = network, means, network.error
        self.relaxation = Relaxation(network, regions)
        self.backward_work = self.forward_work = self.questions = 0
        """For each region, so far."""
        centre, sizes = regions.centre, regions.centre.abs() + regions.reach
        self.ranges = [_outward(centre - regions.below, centre + regions.above, self.error * sizes)]
        self.centres = [centre]
        """Close to each variable's value at the region's centre."""
        self.relaxation.doubts[0] = self._doubt(sizes, [0])
        fits = network.sizes[0] * max(network.sizes) <= _MOST_FORM_ENTRIES
        self.ellipsoids = Ellipsoids(regions, self.error) if means.ellipsoids and fits else None
        self._slip(0)

    def advance(self, last: int | None = None) -> Propagation:
        """Through that variable, or to the end."""
        for variable in range(len(self.ranges), len(self.network.steps) if last is None else last + 1):
            step = self.network.steps[variable]
            self._afford_ellipsoids(variable)
            if isinstance(step, Map):
                self._map(variable, step)
            elif step:
                with suppress(NoBound):
                    self._bend(variable, step)
            if len(self.ranges) == variable:
                self._unknown(variable)
            self._slip(variable)
            if self.ellipsoids:
                for finished in self.network.released[variable]:
                    self.ellipsoids.forms.pop(finished, None)
        return self

    def confine(self, variable: int, lo: Tensor, hi: Tensor) -> None:
        """Take in another box that is known to hold the variable."""
        low, high = self.ranges[variable]
        self.ranges[variable] = low.fmax(lo), high.fmin(hi)
        if variable in self.relaxation.boxes or not self.relaxation.doubts[variable].isfinite().all():
            self.cut(variable)

    def cut(self, variable: int) -> None:
        """Keep nothing but the variable's box."""
        lo, hi = self.relaxation.boxes[variable] = self.ranges[variable]
        self.relaxation.doubts[variable] = self._doubt(self._magnitude(variable), [])
        self.centres[variable] = centre = (lo / 2 + hi / 2).nan_to_num(0.0, 0.0, 0.0)
        if self.ellipsoids:
            slack = (hi - centre).maximum(centre - lo) * (1 + self.error)
            self.ellipsoids.forms[variable] = Form(torch.zeros_like(centre[:1, None]), slack)

    def narrow(self, variable: int, rule: Rule | None = None) -> None:
        """Only where the rule is not yet linear on the range. The side that faces 0 often settles that."""
        if self.ellipsoids and (form := self.ellipsoids.forms.get(variable)):
            centre, (fall, rise) = self.centres[variable], self.ellipsoids.reach(form)
            self.confine(variable, *_outward(centre - fall, centre + rise, self.error * centre.abs()))
        if not variable or variable in self.relaxation.boxes or not self.means.backward:
            return
        if self.network.behind(variable) == [0] and self.network.is_looked_up(variable):
            self._narrow_first_layer(variable)
            return
        positive = self.centres[variable] >= 0
        for from_below in (positive, ~positive):
            lo, hi = self.ranges[variable]
            self._bound_sides(variable, from_below, rule.bends(lo, hi) if rule else lo < hi)

    def _narrow_first_layer(self, variable: int) -> None:
        """Its rows are the same in every region, and on a box its intervals are already exact."""
        regions, centre = self.relaxation.regions, self.centres[variable]
        if regions.norm is not LINF:
            index = torch.arange(centre.shape[1], device=centre.device)[None, :, None]
            lo, hi = (
                self.relaxation.lower(Objective(variable, index, centre.new_full(index.shape, sign)))
                for sign in (1, -1)
            )
            self.confine(variable, lo, -hi)

    def _bound_sides(self, variable: int, from_below: Tensor, wanted: Tensor) -> None:
        work = self.network.work_behind(variable)
        index = places(wanted)[:, : int((self.means.backward - self.backward_work) // work)]
        if not index.shape[1]:
            return
        self.backward_work += work * index.shape[1]
        from_below = take(from_below, index)
        objective = Objective(variable, index[..., None], from_below.double()[..., None] * 2 - 1)
        found = torch.cat([self._lower(objective.rows(rows)) for rows in self.batches(objective)], 1)
        nothing = torch.full_like(self.centres[variable], -math.inf)
        lo = nothing.scatter(1, index, found.where(from_below, -math.inf))
        hi = -nothing.scatter(1, index, found.where(~from_below, -math.inf))
        self.confine(variable, lo, hi)

    def batches(self, objective: Objective) -> list[slice]:
        """As many rows at a time as fit a cache."""
        rows = max(1, BATCH_ENTRIES // (len(self.centres[0]) * self.network.width_behind(objective.variable)))
        return [slice(first, first + rows) for first in range(0, objective.index.shape[1], rows)]

    def _lower(self, objective: Objective) -> Tensor:
        if self.means.choices is None:
            return self.relaxation.lower(objective)
        self.questions += 1
        return tuned_lower(self.relaxation, objective, self.means.choices.at(self.questions))

    def _magnitude(self, variable: int) -> Tensor:
        lo, hi = self.ranges[variable]
        return (-lo).maximum(hi)

    def _doubt(self, sizes: Tensor, sources: list[int]) -> Tensor:
        """`sizes` bounds the terms behind each entry. What underflow loses is multiplied by the sources."""
        floor = sum(1e-150 * length(self._magnitude(source)) for source in sources)
        return (self.error * length(sizes) + floor + 1e-150)[:, None]

    def _afford_ellipsoids(self, variable: int) -> None:
        if self.ellipsoids:
            symbols = self.ellipsoids.symbols + self.ellipsoids.slips
            self.forward_work += 2 * symbols * self.network.works[variable]
            if (
                self.forward_work > self.means.ellipsoids
                or symbols * self.network.sizes[variable] > _MOST_FORM_ENTRIES
            ):
                self.ellipsoids = None

    def _map(self, variable: int, step: Map) -> None:
        """T [m - r, m + r] + b lies within |T| r of T m + b."""
        zeros = step.bias.new_zeros(4, len(self.centres[0]), 1)
        values, sizes = zeros[:2] + step.bias, zeros[2:] + torch.stack([step.doubt, step.bias.abs()])
        for matrix, source in step.terms:
            (lo, hi), centre = self.ranges[source], self.centres[source]
            values = values + matrix.push(torch.stack([lo / 2 + hi / 2, centre]))
            sizes = sizes + matrix.push_abs(
                torch.stack([hi / 2 - lo / 2, self._magnitude(source) + centre.abs()]) + TINY
            )
        (middle, centre), (radius, size) = values, sizes
        self.ranges.append(_outward(middle - radius, middle + radius, self.error * (size + radius)))
        self.centres.append(centre)
        sources = [source for _, source in step.terms]
        self.relaxation.doubts[variable] = self._doubt(size, sources) + 2 * length(step.doubt)
        if self.ellipsoids:
            self.ellipsoids.forms[variable] = self.ellipsoids.mapped(step, step.doubt + self.error * size)

    def _bend(self, variable: int, step: Nonlinearity) -> None:
        """Raises NoBound, and then adds nothing."""
        rule, centre = step.rule, self.centres[step.source]
        self.narrow(step.source, rule)
        box = self.ranges[step.source]
        outline, columns = rule.outline(*box), places(rule.varies(*box))
        low, high = rule.values(centre, centre)
        lower, upper = rule.lines(outline)
        offsets = (outline.low - lower * outline.x).amin(0), (outline.high - upper * outline.x).amax(0)
        anchor, weights = centre, None
        if columns.shape[1] * self.network.sizes[variable] > 2 * _MOST_FORM_ENTRIES:
            self.ellipsoids = None  # Each column would add a generator.
        if self.ellipsoids:
            self._keep_signs(step.source)
            few, many = sorted((columns.shape[1], self.ellipsoids.symbols))
            self.forward_work += few**2 * (many + 3 * few)
            anchor, *secants = rule.secants(centre, outline.x)
            form, weights = self.ellipsoids.bent(
                self.ellipsoids.forms[step.source], centre, anchor, secants, box, columns
            )
            # A sector's centre is its middle slope times the old one, and a function's is only near f of it.
            doubt = (high - low) * isinstance(rule, Function) + self.error * (high.abs() + low.abs())
            self.ellipsoids.forms[variable] = replace(form, slack=form.slack + doubt)
        self.ranges.append(rule.values(*box))
        self.centres.append(low / 2 + high / 2)
        self.relaxation.envelopes[variable] = Envelope(
            (lower, upper), offsets, columns, outline.at(columns), take(anchor, columns), weights
        )
        height = (-outline.low).maximum(outline.high).amax(0)
        sizes = (lower.abs() + upper.abs()) * self._magnitude(step.source) + height
        self.relaxation.doubts[variable] = self._doubt(sizes, [step.source])

    def _slip(self, variable: int) -> None:
        """Lets the variable be anywhere within its roundoff of its step's result."""
        if variable not in self.network.roundoff or variable in self.relaxation.boxes:
            return
        slip = self.relaxation.slips[variable] = self.network.roundoff[variable](self.ranges)
        self.ranges[variable] = _outward(*self.ranges[variable], slip)
        if self.ellipsoids:
            form = self.ellipsoids.forms[variable]
            self.ellipsoids.forms[variable] = replace(form, slack=form.slack + slip)

    def _keep_signs(self, variable: int) -> None:
        """Slack grows as intervals do, so roundoff moves out of it before it counts beside the range."""
        assert self.ellipsoids
        form, (lo, hi) = self.ellipsoids.forms[variable], self.ranges[variable]
        fits = (self.ellipsoids.slips + lo.shape[1]) * lo.numel() <= _MOST_FORM_ENTRIES // 4
        if self.network.roundoff and fits and (length(form.slack) > _MOST_SLACK * length(hi - lo)).any():
            self.ellipsoids.forms[variable] = self.ellipsoids.with_slack_as_slips(form)

    def _unknown(self, variable: int) -> None:
        far = self.centres[0].new_full((len(self.centres[0]), self.network.sizes[variable]), math.inf)
        self.ranges.append((-far, far))
        self.centres.append(torch.zeros_like(far))
        self.cut(variable)


def _outward(lo: Tensor, hi: Tensor, doubt: Tensor) -> tuple[Tensor, Tensor]:
    """An end that is NaN, or that overflowed, says nothing."""
    low, high = lo - (doubt + TINY), hi + (doubt + TINY)
    return low.where(low < math.inf, -math.inf), high.where(high > -math.inf, math.inf)
