"""An l2 ball around each variable's value at a sample, and how each ball follows from earlier ones.

A deviation is a variable less its exact value at the sample. The box around a ball forgets that the entries
cannot all move at once.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.graph import Box, NoBound, Node, Site
from lipcheck.graph.box import around
from lipcheck.graph.op import Expansion, Near
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, Stretch
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.segments import Segments
from lipcheck.proof.engine.tensors import FLOOR, length
from lipcheck.rounding import error_of

Route = list[tuple[int, Tensor]]
"""Earlier variables u and factors a, with |dv|^2 <= sum of a |du|^2."""


@dataclass(frozen=True, eq=False)
class _Known:
    centre: Tensor
    drift: Tensor
    """(regions, 1): how far `centre` is from the exact value, in l2."""
    reach: Tensor
    """Bounds each entry of the deviation."""


class Spheres:
    """For regions that lie in l2 balls of their radius. What has no bound gets an infinite radius."""

    def __init__(self, program: Program, regions: Regions) -> None:
        self.program, self.regions, self.error = program, regions, program.error
        self.radii = {0: regions.radius + FLOOR}
        self.routes: dict[int, Route] = {}
        self.shortcuts: set[int] = set()
        """Those whose route is not their own step's."""
        self.segments: dict[int, Segments] = {}
        self.expansions: dict[int, Expansion] = {}
        self.slips: dict[int, Tensor] = {}
        """How far, in l2, a deviation can be from what its segments or its expansion allow."""
        known = {0: _Known(regions.centre, 0 * regions.radius, regions.reach)}
        for variable, step in list(enumerate(program.steps))[1:]:
            if isinstance(step, AffineStep):
                own, found = self._affine(variable, step, known)
            elif step:
                own, found = self._elementwise(variable, step, known[step.source])
            else:
                own, found = self._opaque(variable, known)
            self._take_least(variable, own)
            known[variable] = _Known(found.centre, found.drift, found.reach.fmin(self.radii[variable]))

    def map(self, fn: Callable[[Tensor], Tensor]) -> Spheres:
        """With some of the regions, or in another dtype."""
        new = copy.copy(self)
        regions = self.regions
        centre, below, above, radius = map(fn, (regions.centre, regions.below, regions.above, regions.radius))
        new.regions = Regions(centre, below, above, radius, regions.norm)
        new.radii, new.slips = ({i: fn(each) for i, each in own.items()} for own in (self.radii, self.slips))
        new.routes = {i: [(source, fn(a)) for source, a in route] for i, route in self.routes.items()}
        new.segments = {i: each.map(fn) for i, each in self.segments.items()}
        new.expansions = {i: each.map(fn) for i, each in self.expansions.items()}
        return new

    def _route(self, stretch: Stretch) -> Route:
        """(sum of g x)^2 <= (sum of g R) (sum of g x^2 / R), by Cauchy and Schwarz."""
        spare, one = 1 + self.error, torch.ones_like(self.radii[0])
        if stretch.is_orthogonal or len(stretch.gains) == 1:
            return [(source, (one * gain * spare + FLOOR) ** 2) for source, gain in stretch.gains]
        total = sum(gain * self.radii[source] for source, gain in stretch.gains)
        return [
            (source, total * gain * spare / self.radii[source] + FLOOR**2) for source, gain in stretch.gains
        ]

    def _radius(self, route: Route) -> Tensor:
        squares = sum((a * self.radii[source].square() for source, a in route), 0 * self.radii[0])
        return (squares.sqrt() * (1 + self.error) + FLOOR).nan_to_num(math.inf, math.inf)

    def _take_least(self, variable: int, own: Stretch | None) -> None:
        stretches = [*([own] if own else []), *self.program.stretches.get(variable, ())]
        routes = [self._route(each) for each in stretches] or [[(0, self.radii[0] * math.inf)]]
        sizes = [self._radius(route).clamp(max=1e300).log().mean().item() for route in routes]
        # A step's own route keeps its neurons' share of the ball, so it wins a tie.
        place = min(range(len(routes)), key=lambda k: sizes[k] + 1e-4 * bool(k))
        self.routes[variable], self.radii[variable] = routes[place], self._radius(routes[place])
        if place or not own:
            self.shortcuts.add(variable)

    def _affine(
        self, variable: int, step: AffineStep, known: dict[int, _Known]
    ) -> tuple[Stretch | None, _Known]:
        """An entry moves by at most |T| times the reach, and by at most its row's length times the radius."""
        centre = reach = self.regions.centre.new_zeros(len(self.radii[0]), self.program.sizes[variable])
        drift = 0 * self.radii[0]
        if step.bias:
            centre = centre + step.bias[0]
            drift = drift + length(step.bias[1] + self.error * step.bias[0].abs())[:, None]
        for operator, source in step.terms:
            x, rows = known[source], operator.row_lengths
            centre = centre + operator.apply(x.centre)
            drift = drift + self.program.gains[operator] * x.drift + FLOOR
            drift = drift + self.error * self.program.abs_gains[operator] * length(x.centre)[:, None]
            moved = operator.abs.apply(x.reach + FLOOR)
            reach = reach + (moved if rows is None else moved.fmin(rows * self.radii[source]))
        own = Stretch([(source, self.program.gains[operator]) for operator, source in step.terms])
        return own, _Known(centre, drift * (1 + self.error), reach * (1 + self.error) + FLOOR)

    def _elementwise(self, variable: int, step: ElementwiseStep, x: _Known) -> tuple[Stretch | None, _Known]:
        """The drift moves each of f(centre + d) and f(centre) by at most the steepest slope times itself."""
        low, high = step.rule.values(x.centre, x.centre)
        try:
            found = Segments.around(step.rule, x.centre, x.reach + x.drift)
        except NoBound:
            return None, _Known(low, x.drift + math.inf, x.reach + math.inf)
        self.segments[variable] = found
        self.slips[variable] = (found.error + 2 * found.steepest * x.drift) * (1 + self.error)
        ends = [
            torch.addcmul(each.offset, each.slope, d).abs()
            for each in found.segments
            for d in (each.start, each.end)
        ]
        reach = (torch.stack(ends).amax(0) + self.slips[variable]) * (1 + self.error)
        drift = (found.steepest * x.drift + length(high - low)[:, None]) * (1 + self.error)
        return Stretch([(step.source, found.steepest)]), _Known(low, drift, reach)

    def _opaque(self, variable: int, known: dict[int, _Known]) -> tuple[Stretch | None, _Known]:
        node, sources = self.program.opaque[variable]
        inputs, expansion = [known[source] for source in sources], None
        if len(inputs) == 1:
            centre = inputs[0].centre.cpu().reshape(-1, *node.inputs[0].shape)
            radius = (self.radii[sources[0]] + inputs[0].drift).cpu() * (1 + self.error)
            expansion = node.op.expansion(
                Near(Box(centre, centre), radius.view(-1, *[1] * (centre.dim() - 1)))
            )
        if expansion is None:
            return None, _image(node, inputs)
        (x,) = inputs
        self.expansions[variable] = (expansion := expansion.map(lambda each: each.to(self.radii[0])))
        self.slips[variable] = (2 * expansion.gain * x.drift + expansion.error * self.radii[sources[0]]) * (
            1 + self.error
        )
        found = _image(node, [replace(x, drift=0 * x.drift)])
        drift = (found.drift + expansion.gain * x.drift) * (1 + self.error)
        return Stretch([(sources[0], expansion.gain)]), replace(found, drift=drift)


def _image(node: Node, inputs: Sequence[_Known]) -> _Known:
    """From the boxes that hold the exact centres."""
    shapes, like, ends = tuple(value.shape for value in node.inputs), inputs[0].drift, []
    for row in range(len(like)):
        boxes = (
            around(x.centre[row].cpu().view(shape), x.drift[row, 0].cpu())
            for x, shape in zip(inputs, shapes, strict=True)
        )
        box = node.op.image(Site(shapes, tuple(boxes), node.output.shape))
        ends.append(torch.stack(box.centred(node.output.shape)).reshape(2, -1))
    centre, spread = torch.stack(ends, 1).to(like)
    return _Known(
        centre, length(spread)[:, None] * (1 + error_of(centre.shape[1])), torch.full_like(centre, math.inf)
    )
