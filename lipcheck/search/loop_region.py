"""A loop with the affine steps, activations and other loops around it, as one larger loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Graph, Node, Value
from lipcheck.ops import Activation, Linear
from lipcheck.ops.implicit.loop import Neurons, inlined, neurons_at
from lipcheck.ops.implicit.looped import Looped
from lipcheck.ops.implicit.matrices import written_out


@dataclass(frozen=True, eq=False)
class Region:
    """`opened` is affine, from each w and each input to each v and each output."""

    opened: Graph
    neurons: tuple[Neurons, ...]
    spans: dict[Node, slice]
    """The neurons of each loop."""
    matrix: Tensor

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.opened.inputs[len(self.neurons) :]

    @property
    def count(self) -> int:
        return sum(each.w.size for each in self.neurons)

    @property
    def sector(self) -> tuple[Tensor, Tensor]:
        lo, hi = (
            torch.cat([getattr(each.slopes, end).expand(each.w.shape).flatten() for each in self.neurons])
            for end in ("lo", "hi")
        )
        return lo, hi


def region_around(graph: Graph, centre: Node, most: int) -> Region | None:
    """The nearest nodes first, for as long as they have at most so many neurons."""
    members, count = list[Node](), 0
    pending, seen = [centre], {centre}
    for node in pending:
        if (more := _neuron_count(node)) is not None and count + more <= most:
            members.append(node)
            count += more
            near = [n for n in (*map(graph.producers.get, node.inputs), *graph.consumers[node.output]) if n]
            pending += [each for each in near if each not in seen]
            seen.update(near)
    return _opened(graph, set(members)) if members else None


def _neuron_count(node: Node) -> int | None:
    if any(value.size > budget.LOOP_WIDEST_NEIGHBOUR for value in (*node.inputs, node.output)):
        return None
    if isinstance(node.op, Looped) and (written := node.op.written(node.inputs[0].shape)):
        return written.loop.size
    if isinstance(node.op, Activation) and _alone(node):
        return node.output.size
    return 0 if isinstance(node.op, Linear) else None


def _alone(node: Node) -> Neurons | None:
    return neurons_at(node, Graph(node.inputs, (node,), (node.output,)))


def _opened(graph: Graph, members: set[Node]) -> Region | None:
    nodes, neurons, totals, states, spans = list[Node](), list[Neurons](), list[Value](), list[Value](), {}
    made: dict[Value, Value] = {}
    for node in (node for node in graph.nodes if node in members):
        inputs = tuple(made.get(value, value) for value in node.inputs)
        if isinstance(node.op, Looped) and (written := node.op.written(node.inputs[0].shape)):
            first, own = sum(value.size for value in states), list(map(replace, written.loop.states))
            *ends, made[node.output] = inlined(written.loop.opened, [*inputs, *own], nodes)
            neurons, totals, states = [*neurons, *written.loop.neurons], totals + ends, states + own
            spans[node] = slice(first, sum(value.size for value in states))
        elif isinstance(node.op, Activation) and (found := _alone(node)):
            neurons, totals, states = [*neurons, found], [*totals, *inputs], [*states, node.output]
        else:
            nodes.append(replace(node, inputs=inputs))
    # What is not affine in a loop's drive is left out, and its results become inputs.
    nodes = [node for node in nodes if isinstance(node.op, Linear) or not node.inputs]
    outputs = [made.get(value, value) for value in _leaving(graph, members)]
    known = {*states, *(node.output for node in nodes)}
    read = (*(value for node in nodes for value in node.inputs), *totals)
    opened = Graph(
        (*states, *dict.fromkeys(v for v in read if v not in known)), tuple(nodes), (*totals, *outputs)
    )
    matrix = written_out(opened)
    return Region(opened, tuple(neurons), spans, matrix.values) if matrix else None


def _leaving(graph: Graph, members: set[Node]) -> Iterator[Value]:
    for node in graph.nodes:
        if node in members and (
            node.output in graph.outputs or not members.issuperset(graph.consumers[node.output])
        ):
            yield node.output
