"""An equation z = f(z, x), cut at its activations: v = W w + u(x), w = act(v), and z is affine in w."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from lipcheck.graph import EVERYTHING, Box, Const, Graph, NoBound, Node, Value, leading_to
from lipcheck.ops.base import Linear
from lipcheck.ops.entrywise import Activation, Add, Affine, Diagonal
from lipcheck.ops.moves import Copying
from lipcheck.ops.opaque import Constant


@dataclass(frozen=True, eq=False)
class Neurons:
    """An entrywise function from v to w."""

    graph: Graph
    slopes: Box
    """They hold every secant slope, and 0."""

    @property
    def v(self) -> Value:
        return self.graph.inputs[0]

    @property
    def w(self) -> Value:
        return self.graph.outputs[0]


def neurons_at(node: Node, graph: Graph) -> Neurons | None:
    """An activation, with the entrywise steps that follow it. Apart, their slopes would prove far less."""
    nodes, slopes, last = [node], _slopes(node, node.inputs[0], graph), node.output
    if slopes is None:
        return None
    while last not in graph.outputs and len(readers := graph.consumers[last]) == 1:
        if (more := _slopes(readers[0], last, graph)) is None:
            break
        nodes += [graph.producers[value] for value in readers[0].inputs if value is not last]
        nodes, slopes, last = [*nodes, readers[0]], slopes * more, readers[0].output
    slopes = Box(slopes.lo.clamp(max=0), slopes.hi.clamp(min=0))
    return Neurons(Graph(node.inputs, tuple(nodes), (last,)), slopes) if slopes.is_finite else None


def _slopes(node: Node, x: Value, graph: Graph) -> Box | None:
    op = node.op
    if isinstance(op, Diagonal):
        return op.slopes()
    if isinstance(op, Activation):
        try:
            return op.curve.slopes(EVERYTHING)
        except NoBound:
            return None
    others = [graph.producers.get(value) for value in node.inputs if value is not x]
    if (
        not isinstance(op, Copying)
        or node.output.shape != x.shape
        or not all(n and not n.inputs for n in others)
    ):
        return None
    start = sum(value.size for value in node.inputs[: node.inputs.index(x)])
    index = op.index(*(value.shape for value in node.inputs)) - start
    kept = (index >= 0) & (index < x.size)
    is_mask = (index == torch.arange(x.size).view(x.shape))[kept].all()
    return Box.of(kept.double(), kept.double()) if is_mask else None


@dataclass(frozen=True, eq=False)
class Loop:
    """Its solutions w correspond one to one with the equation's."""

    opened: Graph
    """From x and each w to each v and z. What depends on a w is affine."""
    neurons: tuple[Neurons, ...]
    entry: Graph
    """The differences of each v that a difference of z alone causes."""

    @staticmethod
    def of(f: Graph) -> Loop | None:
        """None unless all that depends on z is affine, or an activation with bounded slopes."""
        (z, x), (image,) = f.inputs, f.outputs
        moving, neurons, taken = reached_from(f.nodes, [z]), list[Neurons](), set[Node]()
        for node in f.nodes:
            if node.output not in moving or node in taken or isinstance(node.op, Linear):
                continue
            if not isinstance(node.op, Activation) or (found := neurons_at(node, f)) is None:
                return None
            neurons.append(found)
            taken.update(each for each in found.graph.nodes if each.inputs)
        if not all(value.size for value in moving):
            return None
        nodes = [node for node in f.nodes if node not in taken]
        entry = linear_part(nodes, [z], [*(each.v for each in neurons), image])
        if image in reached_from(nodes, [z]):
            # Part of z passes by every activation, so z itself is one more, of slope 1.
            through = Node(z.name, Affine(), (image,), z)
            neurons.append(Neurons(Graph((image,), (through,), (z,)), Box.of(0.0, 1.0)))
            image = z
        elif neurons:
            first = leading_to(nodes, [image])
            rest = [_reading(node, {z: image}) for node in nodes if node not in first]
            nodes = [*first, *rest]
        else:
            return None
        ends = (*(image if each.v is z else each.v for each in neurons), image)
        return Loop(
            Graph((x, *(each.w for each in neurons)), leading_to(nodes, ends), ends), tuple(neurons), entry
        )

    @property
    def states(self) -> tuple[Value, ...]:
        return self.opened.inputs[1:]

    @property
    def size(self) -> int:
        return sum(value.size for value in self.states)

    @cached_property
    def feedback(self) -> Graph:
        """W, from each w to each v."""
        return linear_part(self.opened.nodes, self.states, self.opened.outputs[:-1])

    @cached_property
    def drive(self) -> Graph:
        """u, from x to each v, up to constants."""
        nodes, x = self.opened.nodes, self.opened.inputs[:1]
        unfed = reached_from(nodes, self.states) - reached_from(nodes, x)
        return _without(nodes, unfed, x, self.opened.outputs[:-1])

    @cached_property
    def readout(self) -> Graph:
        """From x and each w to z."""
        return self.opened.ending_at(self.opened.outputs[-1:])


def reached_from(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node.output)
    return reached


def split_at_drive(f: Graph) -> tuple[Graph, Graph]:
    """f(z, x) as g(z, u(x)): gives u and g. u is x itself, unless z meets x in one affine function alone."""
    (z, x), moving = f.inputs, reached_from(f.nodes, f.inputs[:1])
    read = {*f.outputs, *(value for node in f.nodes if node.output in moving for value in node.inputs)}
    meeting = read & (reached_from(f.nodes, [x]) - moving)
    drive = leading_to(f.nodes, meeting)
    is_affine = all(isinstance(node.op, Linear) for node in drive if node.inputs)
    u, drive = (meeting.pop(), drive) if len(meeting) == 1 and is_affine else (x, ())
    rest = leading_to([node for node in f.nodes if node.output is not u], f.outputs)
    return Graph((x,), drive, (u,)), Graph((z, u), rest, f.outputs)


def _reading(node: Node, instead: Mapping[Value, Value]) -> Node:
    return replace(node, inputs=tuple(instead.get(value, value) for value in node.inputs))


def linear_part(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """How the outputs differ where only these inputs do. The nodes that they reach must be affine."""
    values = {*outputs, *(value for node in nodes for value in (*node.inputs, node.output))}
    return _without(nodes, values - reached_from(nodes, inputs), inputs, outputs)


def _without(
    nodes: Sequence[Node], absent: Collection[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Graph:
    """With 0 for each absent value. Only affine nodes may read one, so differences stay as they are."""
    kept, instead = list[Node](), dict[Value, Value]()

    def present(value: Value) -> Value:
        if value in absent and value not in instead:
            instead[value] = replace(value)
            kept.append(
                Node(value.name, Constant(Const(torch.zeros(()).expand(value.shape))), (), instead[value])
            )
        return instead.get(value, value)

    for node in (node for node in nodes if node.output not in absent):
        first, *others = node.inputs or (node.output,)
        if isinstance(node.op, Add) and others[0] in absent:
            instead[node.output] = present(first)
        elif isinstance(node.op, Add) and first in absent and not node.op.subtract:
            instead[node.output] = present(others[0])
        elif isinstance(node.op, Add) and first in absent:
            kept.append(
                Node(node.name, Affine(Const(torch.tensor(-1.0))), (present(others[0]),), node.output)
            )
        else:
            kept.append(replace(node, inputs=tuple(map(present, node.inputs))))
    ends = tuple(map(present, outputs))
    return Graph(tuple(inputs), leading_to(kept, ends), ends)


def inlined(graph: Graph, inputs: Sequence[Value], nodes: list[Node]) -> Iterator[Value]:
    """Adds a copy of the graph's nodes that reads these inputs, and gives its outputs."""
    instead = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        nodes.append(replace(_reading(node, instead), output=replace(node.output)))
        instead[node.output] = nodes[-1].output
    return map(instead.__getitem__, graph.outputs)
