"""Carries the roundoff of every node forward to the output, on a ball around each sample.

A node that is given x + e for x returns f(x + e) + d, with d within its allowance. So its error is at most
|J| |e| + |d| entry by entry, and gain |e| + |d| in l2. Each of the two bounds also limits the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, reduce

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Box, Choices, Const, Graph, NoBound, Node, Unproved, Value, leading_to
from lipcheck.graph.arithmetic import Arithmetic
from lipcheck.graph.batch import run_batch
from lipcheck.graph.op import Near
from lipcheck.ops import Activation, Conv, Entrywise, Linear, MatMul, Reshape, Weighted, activations
from lipcheck.ops.normalization import Normalizing
from lipcheck.ops.vector import AlongAxes
from lipcheck.proof.engine.tensors import length
from lipcheck.proof.floats import solvers
from lipcheck.proof.floats.precision import assumption
from lipcheck.proof.floats.rules import Roundoff, Step, is_in_l2
from lipcheck.proof.fusion import fused_l2
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.parts import with_parts
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import bound_layers
from lipcheck.rounding import UNIT, float_above

_UP = 1 + 2.0**-20
"""Each bound here is a sum of terms that are not negative. This covers its own rounding."""


@dataclass(frozen=True)
class Spread:
    """Bounds a difference in each entry, (samples, *shape), and in l2, (samples,)."""

    entries: Tensor
    length: Tensor

    @staticmethod
    def of(entries: Tensor, whole: Tensor | None = None) -> Spread:
        entries = _or_infinite(entries)
        own = length(entries.reshape(len(entries), -1)) * _UP
        whole = own if whole is None else own.minimum(_or_infinite(whole))
        return Spread(entries.minimum(_along(whole, entries)), whole)

    def __add__(self, other: Spread) -> Spread:
        return Spread(self.entries + other.entries, self.length + other.length)


def _or_infinite(bound: Tensor) -> Tensor:
    return (bound * _UP).nan_to_num_(math.inf, math.inf)


def _along(each: Tensor, like: Tensor) -> Tensor:
    return each.reshape(-1, *[1] * (like.dim() - 1))


@dataclass(frozen=True)
class Enclosure:
    """The exact value is within `reach` of the centre, and the computed one within `slip` of that."""

    centre: Tensor
    reach: Spread
    slip: Spread
    limits: Box
    """Holds the exact value."""

    @cached_property
    def width(self) -> Tensor:
        """The centre is itself computed, so the slip counts twice."""
        return self.reach.entries.add(self.slip.entries, alpha=2).add_(self.centre.abs(), alpha=4 * UNIT)

    @cached_property
    def box(self) -> Box:
        """Holds both."""
        near = Box(self.centre - self.width, self.centre + self.width)
        if self.limits.says_nothing:
            return near
        limits = self.limits.widened(absolute=self.slip.entries)
        return Box(near.lo.fmax(limits.lo), near.hi.fmin(limits.hi))

    @property
    def near(self) -> Near:
        """Holds both, as the box does."""
        radius = (self.reach.length + 2 * self.slip.length + 4 * UNIT * length(self.centre.flatten(1))) * _UP
        return Near(Box(self.centre, self.centre), _along(radius, self.centre))

    @property
    def size(self) -> Tensor:
        return self.centre.abs() + self.width if self.limits.says_nothing else self.box.magnitude


Gains = Sequence[Tensor | float]
Passage = tuple[Enclosure, tuple[Gains, Tensor]]
"""A node's result, with its l2 gains and the length of its own roundoff."""


class Deviations:
    """With `by_parts`, an error crosses a part that is gentler than its nodes at that part's gain."""

    def __init__(
        self, layerwise: Layerwise, arithmetic: Arithmetic, choices: Choices, *, by_parts: bool = False
    ) -> None:
        self.layerwise, self.graph = layerwise, layerwise.graph
        self.roundoff, self.rules = Roundoff(self.graph, arithmetic), {}
        for place, node in enumerate(self.graph.nodes):
            with suppress(NoBound, Unproved):
                own = choices.at(place)
                self.rules[node] = solvers.rule_for(node, layerwise, arithmetic.tolerance, own, self._body)
        self.parts = _parts(layerwise, choices.at("parts")) if by_parts else {}
        self.rows = {node: _row_lengths(node) for node in self.graph.nodes}
        self.spelt_from = {value for each in arithmetic.spellings.values() for value in each.sources}

    @property
    def assumptions(self) -> Iterator[str]:
        yield assumption(self.roundoff.arithmetic)
        if any(node.op.kind == "implicit" for node in self.graph.nodes):
            yield solvers.ASSUMPTION

    def _body(self, graph: Graph, choices: Choices) -> Callable[[list[Box]], tuple[Box, Tensor]]:
        arithmetic, known = self.roundoff.arithmetic, {*graph.inputs, *graph.producers}
        spelt = (arithmetic.spellings[value] for value in graph.producers if value in arithmetic.spellings)
        if not all(known.issuperset(each.sources) for each in spelt):
            raise Unproved
        inner = Deviations(
            replace(bound_layers(Problem(graph), choices.at("body"), shared=False), graph=graph),
            arithmetic,
            choices.at("inner"),
        )

        def lost(boxes: list[Box]) -> tuple[Box, Tensor]:
            middles = [box.centred(box.lo.shape) for box in boxes]
            found = inner.carry(
                [Enclosure(c, Spread.of(r), Spread.of(0 * c), EVERYTHING) for c, r in middles]
            )[0]
            return found.box, found.slip.length

        return lost

    def on_balls(self, problem: Problem, x: Tensor, radius: Tensor) -> tuple[Enclosure, list[Node | None]]:
        """At the output, for flat samples. Also each sample's first node whose roundoff has no bound."""
        (value,), box = self.graph.inputs, problem.box
        entries = (x - box.lo).maximum(box.hi - x).minimum(radius[:, None]).reshape(-1, *value.shape)
        reach, x = Spread.of(entries, None if problem.norm.order > 2 else radius), x.reshape(entries.shape)
        # The rounding of a point grows with its size, so the ball's part of it is bounded in l2 as well.
        at_centre, whole = (Spread.of(self.roundoff.of_input(size)) for size in (x.abs(), x.abs() + entries))
        unit = self.roundoff.of_input(torch.ones((), dtype=torch.float64))
        slip = Spread.of(
            whole.entries, (at_centre.length + unit * reach.length).where(whole.length.isfinite(), math.inf)
        )
        return self.carry([Enclosure(x, reach, slip, self.layerwise.boxes[value])])

    def carry(self, inputs: Sequence[Enclosure]) -> tuple[Enclosure, list[Node | None]]:
        live, samples = dict(zip(self.graph.inputs, inputs, strict=True)), len(inputs[0].centre)
        lengths = {value: (each.reach.length, each.slip.length) for value, each in live.items()}
        steps: dict[Node, tuple[Gains, Tensor]] = {}
        blamed: list[Node | None] = [None] * samples
        for node in self.graph.nodes:
            found, steps[node] = self._plainly(node, live) or self._through(node, live, samples)
            if part := self.parts.get(node.output):
                (reach, slip), own = lengths[part.source], part.own_slip(steps)
                found = replace(
                    found,
                    reach=Spread.of(found.reach.entries, found.reach.length.fmin(part.gain * reach)),
                    slip=Spread.of(found.slip.entries, found.slip.length.fmin(part.gain * slip + own)),
                )
            live[node.output], lengths[node.output] = found, (found.reach.length, found.slip.length)
            for row in steps[node][1].isinf().nonzero()[:, 0].tolist():
                blamed[row] = blamed[row] or node
            for value in set(self.graph.released[node]) - self.spelt_from:
                del live[value]
        return live[self.graph.outputs[0]], blamed

    def _plainly(self, node: Node, live: Mapping[Value, Enclosure]) -> Passage | None:
        """A short cut for the commonest exact nodes. A ReLU that stays off passes nothing on."""
        is_relu = isinstance(node.op, Activation) and node.op.curve is activations.RELU
        if not ((is_relu or isinstance(node.op, Reshape)) and self.roundoff.is_exact(node)):
            return None
        x, shape = live[node.inputs[0]], (-1, *node.output.shape)
        if is_relu:
            is_off, centre = x.centre + x.width <= 0, x.centre.relu()
            reach, slip = (Spread.of(e.entries.masked_fill(is_off, 0), e.length) for e in (x.reach, x.slip))
        else:
            centre = x.centre.reshape(shape)
            reach, slip = (Spread(each.entries.reshape(shape), each.length) for each in (x.reach, x.slip))
        found = Enclosure(centre, reach, slip, self.layerwise.boxes[node.output])
        return found, ([1.0], torch.zeros_like(slip.length))

    def _through(self, node: Node, live: Mapping[Value, Enclosure], samples: int) -> Passage:
        def box_of(value: Value) -> Box:
            return live[value].box

        if inputs := [live[value] for value in node.inputs]:
            alone = Graph(tuple(dict.fromkeys(node.inputs)), (node,), (node.output,))
            (centre,) = run_batch(alone, [live[value].centre for value in alone.inputs])
        else:
            centre = node.op.run().double().expand(samples, *node.output.shape)
        near = inputs[0].near if isinstance(node.op, Normalizing) else None
        step, rows = self.roundoff.step(node, box_of, centre, near), self.rows[node]
        gains, none = self._gains(step), centre.new_zeros(samples)

        def pushed(spreads: Sequence[Spread], *, by_rows: bool = False) -> Spread:
            whole = sum((gain * each.length for gain, each in zip(gains, spreads, strict=True)), none)
            entries = None if rows is None else rows * _along(spreads[0].length, centre)
            if entries is None or not by_rows:
                found = step.push(*(each.entries for each in spreads))
                entries = found if entries is None else found.fmin(entries)
            return Spread.of(entries, whole)

        reach, slip = pushed([x.reach for x in inputs], by_rows=True), pushed([x.slip for x in inputs])
        rounded, limits = self.roundoff.of_casts(step), self.layerwise.boxes[node.output]
        cast = pushed([Spread.of(each) for each in rounded]) if rounded else None
        step = replace(step, result=Enclosure(centre, reach, slip + cast if cast else slip, limits).size)
        if rows is not None and not cast:
            moved = rows * _along(inputs[0].reach.length + 2 * inputs[0].slip.length, centre)
            step = replace(step, known_terms=step.push(inputs[0].centre.abs()) + moved)
        own = self._own(step, box_of) + cast if cast else self._own(step, box_of)
        return Enclosure(centre, reach, slip + own, limits), (gains, own.length)

    def _own(self, step: Step, box_of: Callable[[Value], Box]) -> Spread:
        if (rule := self.rules.get(step.node)) is None:
            lost = self.roundoff.of(step, box_of)
            is_whole = is_in_l2(step.node.op) and step.node.output not in self.graph.outputs
            return Spread.of(lost, lost.flatten(1).amax(1) if is_whole else None)
        whole, rest = rule(step), self.roundoff.of(step, box_of, lambda _: torch.zeros_like(step.result))
        return Spread.of(_along(whole, step.result).expand_as(step.result), whole) + Spread.of(rest)

    def _gains(self, step: Step) -> Gains:
        """In l2, on boxes that hold the computed values: those can leave the exact ones' range."""
        node = step.node
        if isinstance(node.op, Normalizing):  # A sample whose ball reaches 0 must not spoil the others.
            op, site = step.batched
            assert isinstance(op, Normalizing)
            return [_UP / op.least_divisor(site).expand_as(step.result).flatten(1).amin(1)]
        try:
            if isinstance(node.op, Entrywise | AlongAxes | MatMul):
                op, site = step.batched
                return list(map(float_above, op.gains(site)))
            if node.op.label == "root_of_squares":
                return list(map(float_above, node.op.gains(_anywhere(self.layerwise).site(node))))
            return list(map(float_above, self.layerwise.gains(node)))
        except NoBound:
            return [math.inf] * len(node.inputs)


def _row_lengths(node: Node) -> Tensor | None:
    """For a layer that reads no entry twice in a row: |row . e| <= |row| |e|."""
    op = node.op
    if not isinstance(op, Weighted) or (isinstance(op, Conv) and op.geometry.padding_mode != "zeros"):
        return None
    squares = replace(op, weight=Const(op.weight.tensor.double().square() + 1e-300), bias=None)
    return squares.run_linear(torch.ones(node.inputs[0].shape, dtype=torch.float64)).sqrt()


@dataclass(frozen=True)
class _SingleSourceRun:
    source: Value
    nodes: Sequence[Node]
    gain: float

    def own_slip(self, steps: Mapping[Node, tuple[Gains, Tensor]]) -> Tensor:
        """What the part's own nodes lose, by the product of their gains."""
        slips: dict[Value, Tensor] = {}
        for node in self.nodes:
            gains, own = steps[node]
            carried = [gain * slips[v] for gain, v in zip(gains, node.inputs, strict=True) if v in slips]
            slips[node.output] = reduce(torch.add, carried, own)
        return slips[self.nodes[-1].output]


def _anywhere(layerwise: Layerwise) -> Layerwise:
    return replace(layerwise, boxes=dict.fromkeys(layerwise.boxes, EVERYTHING), near={})


def _parts(layerwise: Layerwise, choices: Choices) -> dict[Value, _SingleSourceRun]:
    """By the value at which each ends. Their gains hold for all inputs."""
    graph, free, gains = layerwise.graph, _anywhere(layerwise), dict(layerwise.l2)
    try:
        for node in graph.nodes:
            if not isinstance(node.op, Linear) and node.op.kind not in ("implicit", "recurrent"):
                gains[node] = list(map(Decimal, node.op.gains(free.site(node))))
        free = replace(free, l2=gains)
        fused = fused_l2(free, choices.at("fused"), shared=False)
        whole = with_parts(free, fused, choices) or fused
    except NoBound:
        return {}
    parts = {}
    for node in whole.graph.nodes:
        if len(node.inputs) == 1 and node.output in graph.producers and node not in gains:
            (source,), gain = node.inputs, whole.l2[node]
            nodes = leading_to([each for each in graph.nodes if each.output is not source], [node.output])
            read = {value for each in nodes for value in each.inputs} - {each.output for each in nodes}
            if read == {source} and not isinstance(gain, NoBound):
                parts[node.output] = _SingleSourceRun(source, nodes, float_above(gain[0]))
    return parts
