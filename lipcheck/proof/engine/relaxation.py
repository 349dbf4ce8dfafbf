"""Lower bounds on linear functions of a program's variables (CROWN, Zhang et al. 2018).

A bound is taken backwards through the steps. At each, c . y >= g . x + h on the variables' ranges, and
the region bounds what is left at the input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph.box import TINY
from lipcheck.graph.linear import IDENTITY
from lipcheck.graph.patches import ReceptiveField
from lipcheck.proof.engine.patches import Patches
from lipcheck.proof.engine.polygons import Polygon
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, sources_of
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.rules import Line, Rule
from lipcheck.proof.engine.tensors import FLOOR, Interval, beside, dot, length, magnitude, places, take

Slopes = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor | None]]
"""From a step, and c and the default g on its columns, gives any g and any multiplier of its ellipse."""


@dataclass(frozen=True, eq=False)
class Objective:
    """One function for each region and row: the sum over k of weights[k] * variable[index[k]]."""

    variable: int
    index: Tensor | None
    """Like `weights`, (regions, rows, k). None for all the entries."""
    weights: Tensor

    def rows(self, chosen: Tensor | slice) -> Objective:
        return Objective(
            self.variable, None if self.index is None else self.index[:, chosen], self.weights[:, chosen]
        )


@dataclass(frozen=True, eq=False)
class Ellipse:
    """Some columns (regions, k) of a step's source x. If they have weights, |weights (x - centre)|_2 <= 1."""

    columns: Tensor
    centre: Tensor
    weights: Tensor | None


@dataclass(frozen=True, eq=False)
class Envelope:
    """What stands in for an elementwise step."""

    rule: Rule
    lo: Tensor
    hi: Tensor
    known: Ellipse | None

    @cached_property
    def lines(self) -> tuple[Line, Line]:
        return self.rule.lines(self.lo, self.hi)

    @cached_property
    def size(self) -> Tensor:
        """At least |y|, and the terms of its lines."""
        (lower, below), (upper, above) = self.lines
        return (lower.abs() + upper.abs()) * magnitude(self.lo, self.hi) + below.abs() + above.abs()

    @cached_property
    def ellipse(self) -> Ellipse:
        """Among its columns is every entry that is not linear on its range."""
        return self.known or Ellipse(places(self.rule.varies(self.lo, self.hi)), self.lo[:, :0], None)

    @cached_property
    def columns(self) -> Tensor:
        columns = self.ellipse.columns
        return columns.repeat_interleave(len(self.lo) // len(columns), 0)

    @cached_property
    def polygon(self) -> Polygon:
        """Of the columns."""
        return self.rule.polygon(self.lo, self.hi).at(self.columns)


@dataclass(eq=False)
class Relaxation:
    program: Program
    regions: Regions
    ranges: Mapping[int, Interval]
    """At least of the elementwise steps' sources, and of `ends`."""
    ends: set[int] = field(default_factory=set)
    """Variables that are not followed further back than their ranges."""
    ellipses: dict[int, Ellipse] = field(default_factory=dict)
    slips: dict[int, Tensor] = field(default_factory=dict)
    """(regions, entries): a variable is its step's result plus d with |d| <= slip, which costs |c| . slip."""

    def __post_init__(self) -> None:
        self._envelopes: dict[int, Envelope] = {}
        sizes = self.regions.centre.abs() + self.regions.reach
        self._sizes, self._allowances = {0: sizes}, {0: self._allowance(sizes, [sizes])}

    def envelope(self, variable: int) -> Envelope:
        if variable not in self._envelopes:
            step = self.program.neurons[variable]
            self._envelopes[variable] = Envelope(
                step.rule, *self.ranges[step.source], self.ellipses.get(variable)
            )
        return self._envelopes[variable]

    def envelopes(self, variable: int) -> dict[int, Envelope]:
        """Those with something to tune, on which the variable depends."""
        steps = [i for i in (*self.program.behind(variable), variable) if i in self.program.neurons]
        return {i: each for i in steps if i not in self.ends and (each := self.envelope(i)).columns.shape[1]}

    def end_at(self, variable: int) -> None:
        self.ends.add(variable)
        self._allowances.pop(variable, None)

    def batches(self, objective: Objective, *, patches: bool = False) -> list[slice]:
        """As many rows at a time as fit a cache."""
        width = self.program.row_cost(objective.variable, patches=patches)[1]
        rows = max(1, budget.BATCH_ENTRIES // (len(self.regions.centre) * width))
        return [slice(first, first + rows) for first in range(0, objective.weights.shape[1], rows)]

    def lower(self, objective: Objective, slopes: Slopes | None = None) -> Tensor:
        """(regions, rows). Never NaN."""
        is_single = objective.index is not None and objective.index.shape[2] == 1 and slopes is None
        windows = self.program.windows(objective.variable) if is_single else {}
        at_centre, c, index = self._line(objective, slopes, windows)
        return (at_centre - self.regions.rise(-c, index)).nan_to_num(-math.inf, -math.inf, -math.inf)

    def line(self, objective: Objective, seen: dict[int, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """h and c such that, in the region, the objective is at least h + c . (x - centre).

        `seen` is given the coefficients on each elementwise step.
        """
        return self._line(objective, None, {}, seen)[:2]

    def _line(
        self,
        objective: Objective,
        slopes: Slopes | None,
        windows: Mapping[int, ReceptiveField],
        seen: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        self._allow_for_rounding(objective.variable)
        patches = Patches(windows, objective.index)
        bound = self.regions.centre.new_zeros(len(self.regions.centre), objective.weights.shape[1])
        if windows:
            pending = {objective.variable: patches.first(objective.variable, objective.weights)}
        else:
            variable, c, bound = self._opening(objective, bound)
            pending = {variable: c}
        while (variable := max(pending, default=0)) > 0:
            c, step, index = pending.pop(variable), self.program.steps[variable], patches.index(variable)
            bound = bound - self._lost(variable, c, index)
            if variable in self.ends:
                lo, hi = self.ranges[variable]
                pulled, offset = [], dot(c.clamp(min=0), lo, index) + dot(c.clamp(max=0), hi, index)
            elif isinstance(step, AffineStep):
                pulled = [
                    (source, patches.pulled(operator, c, variable, source)) for operator, source in step.terms
                ]
                offset = dot(c, step.bias[0], index) if step.bias else bound.new_zeros(())
            else:
                assert isinstance(step, ElementwiseStep)
                g, offset = self._through(variable, c, index, slopes)
                if seen is not None:
                    seen[variable] = c
                pulled = [(step.source, patches.pulled(IDENTITY, g, variable, step.source))]
            bound = bound + offset
            for source, g in pulled:
                pending[source] = pending[source] + g if source in pending else g
        if not pending:
            return bound - TINY, bound.new_zeros(1, bound.shape[1], self.program.sizes[0]), None
        c, index = pending[0], patches.index(0)
        return bound + dot(c, self.regions.centre, index) - self._lost(0, c, index) - TINY, c, index

    def _lost(self, variable: int, c: Tensor, index: Tensor | None) -> Tensor:
        lost = length(c.detach()) * self._allowances[variable]
        return lost + dot(c.detach().abs(), self.slips[variable], index) if variable in self.slips else lost

    def _allowance(self, sizes: Tensor, source_sizes: list[Tensor]) -> Tensor:
        """(regions, 1): rounding at a step costs a bound at most this times the length of its coefficients.

        `sizes` bounds the terms behind each entry. What underflow loses is multiplied by the sources.
        """
        return (self.program.error * length(sizes) + FLOOR * sum(map(length, source_sizes), 1))[:, None]

    def _size(self, variable: int) -> Tensor:
        return magnitude(*self.ranges[variable]) if variable in self.ranges else self._sizes[variable]

    def _allow_for_rounding(self, last: int) -> None:
        for variable in (*self.program.behind(last), last):
            if variable in self._allowances:
                continue
            step, of_bias = self.program.steps[variable], self.regions.centre.new_zeros(1)
            sources = [] if variable in self.ends else [self._size(source) for source in sources_of(step)]
            if variable in self.ends:
                sizes = self._size(variable)
            elif isinstance(step, AffineStep):
                sizes = self.regions.centre.new_zeros(1, self.program.sizes[variable])
                for (operator, _), size in zip(step.terms, sources, strict=True):
                    sizes = sizes + operator.abs.apply(size + TINY)
                if step.bias:
                    sizes, of_bias = sizes + step.bias[0].abs() + step.bias[1], 2 * length(step.bias[1])
            else:
                sizes = self.envelope(variable).size
            if variable not in self.ranges:
                self._sizes[variable] = sizes
            self._allowances[variable] = self._allowance(sizes, sources) + of_bias

    def _opening(self, objective: Objective, bound: Tensor) -> tuple[int, Tensor, Tensor]:
        """Looks rows up in a stored matrix, so that a row never has an entry for each of many classes."""
        variable, index, weights = objective.variable, objective.index, objective.weights
        if index is None:
            return variable, weights, bound
        while isinstance(step := self.program.steps[variable], AffineStep) and variable not in self.ends:
            if step.matrix is None and [operator for operator, _ in step.terms] != [IDENTITY]:
                break
            bound = bound - weights.abs().sum(-1) * self._allowances[variable]
            if variable in self.slips:
                bound = bound - dot(weights.abs(), self.slips[variable], index)
            bound = bound + dot(weights, step.bias[0], index) if step.bias else bound
            variable = step.terms[0][1]
            if step.matrix is not None:
                pairs = zip(index.unbind(-1), weights.unbind(-1), strict=True)
                terms = (step.matrix[i] * w[..., None] for i, w in pairs)
                return variable, sum(terms, next(terms)), bound
        whole = weights.new_zeros(*index.shape[:2], self.program.sizes[variable])
        return variable, whole.scatter_add(2, index, weights), bound

    def _through(
        self, variable: int, c: Tensor, index: Tensor | None, slopes: Slopes | None
    ) -> tuple[Tensor, Tensor]:
        envelope = self.envelope(variable)
        if slopes is None or not envelope.columns.shape[1]:
            return _between_lines(envelope, c, index)
        c = c.expand(len(envelope.columns), -1, -1)
        columns, chosen = envelope.columns[:, None].expand(-1, c.shape[1], -1), take(c, envelope.columns)
        g, offset = _between_lines(envelope, c.scatter(2, columns, 0.0), None)
        lower, upper = (take(slope, envelope.columns)[:, None] for slope, _ in envelope.lines)
        tuned, multiplier = slopes(variable, chosen, chosen * lower.where(chosen > 0, upper))
        least = _least_difference(envelope, chosen, tuned, multiplier, self.program.error)
        return g.scatter(2, columns, tuned), offset + least


def _between_lines(envelope: Envelope, c: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
    """The lower line where c is positive, and the upper one elsewhere."""
    ((lower, below), (upper, above)), positive = envelope.lines, c.clamp(min=0)
    g = torch.addcmul(c * beside(upper, index), positive, beside(lower - upper, index))
    return g, dot(c, above, index) + dot(positive, below - above, index)


def _least_difference(
    envelope: Envelope, c: Tensor, g: Tensor, multiplier: Tensor | None, error: float
) -> Tensor:
    """At most c . y - g . x on the polygon.

    For m >= 0, adding m (|weights (x - centre)|^2 - 1) can only lower it, and still leaves one problem for
    each entry (SDP-CROWN, Chiu et al. 2025). On a segment it is a parabola, which lies above any tangent.
    """
    polygon, ellipse = envelope.polygon, envelope.ellipse
    values = polygon.least(c, g)
    terms = (g.detach().abs() * polygon.x.abs().amax(0)).sum(-1)
    if multiplier is None or ellipse.weights is None:
        return values.amin(0).sum(-1) - error * terms
    m = multiplier.clamp(min=0)
    steps = (polygon.x - ellipse.centre[:, None]) * ellipse.weights[:, None]
    rises, runs = values.diff(dim=0), steps.diff(dim=0)
    with torch.no_grad():
        tilt, curvature = rises + m[..., None] * (2 * steps[:-1] * runs), m[..., None] * (2 * runs.square())
        place = (-tilt / curvature).nan_to_num(0.0).clamp(0, 1)
        tilt = tilt + curvature * place
        fall, squares = (tilt * place).maximum(tilt * (place - 1)), (steps[:-1] + runs * place).square()
    least = (values[:-1] + rises * place + m[..., None] * squares - fall).amin(0).sum(-1) - m
    return least - error * (terms + m.detach() * (1 + 16 * steps.square().amax(0).sum(-1)))
