"""Lower bounds on linear functions of a network's variables (CROWN, Zhang et al. 2018).

A bound is taken backwards through the steps. At each, c . y >= g . x + h on the variables' ranges, and
the region bounds what is left at the input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lipcheck.graph.box import TINY
from lipcheck.proof.linear.matrices import IDENTITY, dot, length, take
from lipcheck.proof.linear.network import Map, Network, Nonlinearity
from lipcheck.proof.linear.outlines import Outline
from lipcheck.proof.linear.regions import Regions

Steer = Callable[[int, Tensor], tuple[Tensor, Tensor | None]]
"""From a step and c on its columns, gives g there and a multiplier of its ellipsoid. Any numbers will do."""


@dataclass(frozen=True, eq=False)
class Objective:
    """One function for each region and row: the sum over k of weights[k] * variable[index[k]]."""

    variable: int
    index: Tensor
    weights: Tensor
    """Like `index`, (regions, rows, k). One region stands for all."""

    def rows(self, chosen: Tensor | slice) -> Objective:
        return Objective(self.variable, self.index[:, chosen], self.weights[:, chosen])


@dataclass(frozen=True, eq=False)
class Envelope:
    """What stands in for a nonlinearity: slopes[0] x + offsets[0] <= y <= slopes[1] x + offsets[1]."""

    slopes: tuple[Tensor, Tensor]
    offsets: tuple[Tensor, Tensor]
    columns: Tensor
    """(regions, k), among them every entry that is not linear on its range."""
    outline: Outline
    """Of the columns."""
    centre: Tensor
    weights: Tensor | None
    """On the columns, |weights (x - centre)|_2 <= 1."""


@dataclass(eq=False)
class Relaxation:
    network: Network
    regions: Regions
    envelopes: dict[int, Envelope] = field(default_factory=dict)
    boxes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """A variable with a box here is not followed further back."""
    doubts: dict[int, Tensor] = field(default_factory=dict)
    """(regions, 1): rounding at a step costs a bound at most this times the length of its coefficients."""
    slips: dict[int, Tensor] = field(default_factory=dict)
    """(regions, entries): a variable is its step's result plus d with |d| <= slip, which costs |c| . slip."""

    def lower(self, objective: Objective, steer: Steer | None = None) -> Tensor:
        """(regions, rows). Never NaN."""
        at_centre, c = self.line(objective, steer)
        return (at_centre - self.regions.rise(-c)).nan_to_num(-math.inf, -math.inf, -math.inf)

    def line(self, objective: Objective, steer: Steer | None = None) -> tuple[Tensor, Tensor]:
        """h and c such that, in the region, the objective is at least h + c . (x - centre)."""
        variable, c, bound = self._opening(objective)
        pending = {variable: c}
        while (variable := max(pending, default=0)) > 0:
            c, step = pending.pop(variable), self.network.steps[variable]
            bound = bound - length(c.detach()) * self.doubts[variable] - self._slipped(variable, c)
            if variable in self.boxes:
                lo, hi = self.boxes[variable]
                pulled, offset = [], dot(c.clamp(min=0), lo) + dot(c.clamp(max=0), hi)
            elif isinstance(step, Map):
                pulled, offset = (
                    [(source, matrix.pull(c)) for matrix, source in step.terms],
                    dot(c, step.bias),
                )
            else:
                assert isinstance(step, Nonlinearity)
                g, offset = self._through(variable, c, steer)
                pulled = [(step.source, g)]
            bound = bound + offset
            for source, g in pulled:
                pending[source] = pending[source] + g if source in pending else g
        c = pending[0] if pending else bound.new_zeros(1, bound.shape[1], self.network.sizes[0])
        bound = bound - self._slipped(0, c)
        return bound + dot(c, self.regions.centre) - length(c.detach()) * self.doubts[0] - TINY, c

    def _slipped(self, variable: int, c: Tensor) -> Tensor | float:
        return dot(c.detach().abs(), self.slips[variable]) if variable in self.slips else 0.0

    def _opening(self, objective: Objective) -> tuple[int, Tensor, Tensor]:
        """Looks rows up in a stored matrix, so that a row never has an entry for each of many classes."""
        variable, index, weights = objective.variable, objective.index, objective.weights
        bound = self.regions.centre.new_zeros(len(self.regions.centre), index.shape[1])
        while isinstance(step := self.network.steps[variable], Map) and variable not in self.boxes:
            if len(step.terms) != 1 or (
                step.terms[0][0].entries is None and step.terms[0][0] is not IDENTITY
            ):
                break
            bound = (
                bound
                + (step.bias[0, index] * weights).sum(-1)
                - weights.abs().sum(-1) * self.doubts[variable]
            )
            if variable in self.slips:
                slips = take(self.slips[variable], index.flatten(1).expand(len(bound), -1))
                bound = bound - (slips.reshape(*bound.shape, -1) * weights.abs()).sum(-1)
            ((matrix, variable),) = step.terms
            if matrix.entries is not None:
                terms = (
                    matrix.entries[i] * w[..., None]
                    for i, w in zip(index.unbind(-1), weights.unbind(-1), strict=True)
                )
                return variable, sum(terms, next(terms)), bound
        return (
            variable,
            weights.new_zeros(*index.shape[:2], self.network.sizes[variable]).scatter_add(2, index, weights),
            bound,
        )

    def _through(self, variable: int, c: Tensor, steer: Steer | None) -> tuple[Tensor, Tensor]:
        envelope = self.envelopes[variable]
        if steer is None or not envelope.columns.shape[1]:
            return _between_lines(envelope, c)
        c = c.expand(len(envelope.columns), -1, -1)
        columns, chosen = envelope.columns[:, None].expand(-1, c.shape[1], -1), take(c, envelope.columns)
        g, offset = _between_lines(envelope, c.scatter(2, columns, 0.0))
        steered, multiplier = steer(variable, chosen)
        least = _least_difference(envelope, chosen, steered, multiplier, self.network.error)
        return g.scatter(2, columns, steered), offset + least


def _between_lines(envelope: Envelope, c: Tensor) -> tuple[Tensor, Tensor]:
    """The lower line where c is positive, and the upper one elsewhere."""
    (lower, upper), (below, above), positive = envelope.slopes, envelope.offsets, c.clamp(min=0)
    g = torch.addcmul(c * upper[:, None], positive, (lower - upper)[:, None])
    return g, dot(c, above) + dot(positive, below - above)


def _least_difference(
    envelope: Envelope, c: Tensor, g: Tensor, multiplier: Tensor | None, error: float
) -> Tensor:
    """At most c . y - g . x on the outline.

    For m >= 0, adding m (|weights (x - centre)|^2 - 1) can only lower it, and still leaves one problem for
    each entry (SDP-CROWN, Chiu et al. 2025). On a segment it is a parabola, which lies above any tangent.
    """
    outline = envelope.outline
    values = outline.least(c, g)
    doubt = (g.detach().abs() * outline.x.abs().amax(0)).sum(-1)
    if multiplier is None or envelope.weights is None:
        return values.amin(0).sum(-1) - error * doubt
    m = multiplier.clamp(min=0)
    steps = (outline.x - envelope.centre[:, None]) * envelope.weights[:, None]
    rises, runs = values.diff(dim=0), steps.diff(dim=0)
    with torch.no_grad():
        tilt, curvature = rises + m[..., None] * (2 * steps[:-1] * runs), m[..., None] * (2 * runs.square())
        place = (-tilt / curvature).nan_to_num(0.0).clamp(0, 1)
        tilt = tilt + curvature * place
        fall, squares = (tilt * place).maximum(tilt * (place - 1)), (steps[:-1] + runs * place).square()
    least = (values[:-1] + rises * place + m[..., None] * squares - fall).amin(0).sum(-1) - m
    return least - error * (doubt + m.detach() * (1 + 16 * steps.square().amax(0).sum(-1)))
