"""Swaps each node for one whose rules hold at every size, or for the reason why there is none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from lipcheck.graph import EVERYTHING, Graph, NoBound, Node, Op
from lipcheck.graph.constants import constants_of
from lipcheck.ops import (
    Activation,
    Affine,
    Concat,
    Constant,
    Conv,
    Copying,
    Dense,
    Entrywise,
    Length,
    LogSumExp,
    MaxPool,
    Opaque,
    Resample,
    Softmax,
    Sort,
    Standardize,
    Sum,
    UnitLength,
)
from lipcheck.ops.base import with_rank
from lipcheck.ops.decisions import Comparison, Selection
from lipcheck.ops.pooling import Sparse
from lipcheck.ops.sizefree import AnyShift, Averaging, SizeFreeConv, StandIn
from lipcheck.ops.vector import AlongAxes
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import L2, Norm
from lipcheck.proof.problem import Problem
from lipcheck.proof.ranges import Ranges
from lipcheck.proof.sizes.columns import column_sum, copying, fixed_copying
from lipcheck.proof.sizes.readings import SizeReadings, alike, anywhere, grows, no_rule
from lipcheck.rounding import times

_LENGTH_FREE = (Softmax, Sort, Length, LogSumExp, Standardize, UnitLength)
"""Their l2 constants for all inputs do not depend on how long the vectors are."""


def size_free_ranges(problem: Problem) -> Ranges:
    """By intervals alone, on the graph of stand-ins. The region's boxes must be alike at every place."""
    graph = _size_free_graph(SizeReadings(problem.graph, problem.resized), problem.norm)
    boxes = {value: problem.region.boxes.get(value, EVERYTHING) for value in graph.inputs}
    for node in graph.nodes:
        boxes[node.output] = node.op.image(Ranges(graph, boxes).site(node))
    return Ranges(graph, boxes)


def _size_free_graph(readings: SizeReadings, norm: Norm) -> Graph:
    """Ranges and weights stay alike along every growing axis, so a rule that acts at one place may stay."""
    graph, twins = readings.graph, readings.twins
    if not graph.nodes and any(other.nodes for other in readings.others):
        x, y = graph.outputs[0], replace(graph.outputs[0])
        why = no_rule("the model runs other operators at another size")
        node = Node(x.name, Opaque("identity", why.status, why.reason, x.shape), (x,), y)
        return replace(graph, nodes=(node,), outputs=(y, *graph.outputs[1:]))
    parting = next((node for node in graph.nodes if node not in twins), None)

    def swapped(node: Node) -> Node:
        try:
            if node is parting:
                raise no_rule("from here on the model runs other operators at another size")
            return replace(node, op=_size_free(node, readings, norm)) if node in twins else node
        except NoBound as why:
            return replace(node, op=Opaque(node.op.label, why.status, why.reason, node.output.shape))

    return replace(graph, nodes=tuple(map(swapped, graph.nodes)))


def _size_free(node: Node, readings: SizeReadings, norm: Norm) -> Op:
    op, twins, axes = node.op, readings.twins[node], [readings.growing[value] for value in node.inputs]
    growing = frozenset().union(*axes, readings.growing[node.output])
    if isinstance(op, Comparison | Selection):  # A formula may go on to rely on its constants.
        is_alike = all(alike(op, replace(twin.op, shape=op.shape)) for twin in twins)  # type: ignore[type-var]
        if not is_alike or _differs_by_place(node, growing):
            raise NoBound(op.status, op.reason)
    if isinstance(op, Opaque):
        return op
    if isinstance(op, Copying):
        if not readings.others and any(axes) and not all(axes):
            raise no_rule("it joins a map to a tensor of a fixed size")
        return copying(node, twins, readings) if growing else fixed_copying(twins)
    if readings.others and _is_filled(twins, growing):
        # No difference depends on such a map. Its value is forgotten, as a few sizes cannot prove it.
        return AnyShift(shift=op.shift) if isinstance(op, Affine) else StandIn(op, ())
    if isinstance(op, Sparse):
        if not growing.isdisjoint(op.axes):
            raise no_rule("its indices or its grid fix the size")
    elif growing and isinstance(op, MaxPool | Resample):
        sums = [column_sum([getattr(t.op, "axes", {}).get(axis) for t in twins], op) for axis in op.axes]
        if any(getattr(twin.op, "axes", {}).keys() - op.axes.keys() for twin in twins):
            raise no_rule("it resizes to a fixed size")
        return Averaging.of(op, 1, times(*sums))
    if not all(alike(op, twin.op) for twin in twins[1:]):
        raise no_rule("its constants change with the size")
    if not growing or isinstance(op, Sparse):
        return op
    if isinstance(op, Conv):
        return SizeFreeConv(op.weight, op.bias, op.geometry)
    if isinstance(op, Dense):
        if any(axis >= len(node.output.shape) - len(op.weight.shape) + 1 for axis in axes[0]):
            raise no_rule("this dense layer's weight fixes the size")
        return op
    if isinstance(op, Entrywise):
        if _differs_by_place(node, growing):
            raise no_rule("its constants differ from place to place")
        if not all(axes):
            raise grows()  # Without other readings, this is how a broadcast over the map shows.
        return op
    if isinstance(op, Sum | AlongAxes | Standardize | UnitLength):
        return op if growing.isdisjoint(op.axes) else _along_the_map(node, norm)
    raise no_rule("it has a rule for one size only")


def _is_filled(twins: Sequence[Node], growing: frozenset[int]) -> bool:
    """Whether it gives or adds a finite map with one number at every place of a channel, as a noise level."""
    if not all(isinstance(t.op, Constant) or (isinstance(t.op, Affine) and not t.op.scale) for t in twins):
        return False
    maps = [with_rank(each, len(twin.output.shape)) for twin in twins for each in _tensors_of(twin.op)]
    spans = [(each, axis) for each in maps for axis in growing if each.shape[axis] > 1]
    return bool(spans) and all((each.diff(dim=axis) == 0).all() for each, axis in spans)


def _differs_by_place(node: Node, growing: frozenset[int]) -> bool:
    rank = len(node.output.shape)
    return any(with_rank(tensor, rank).shape[axis] > 1 for tensor in _tensors_of(node.op) for axis in growing)


def _tensors_of(op: Op) -> Iterator[Tensor]:
    yield from (const.tensor for _, const in constants_of(op))
    if isinstance(op, Comparison | Selection):
        parts = op.sides if isinstance(op, Selection) else (op.threshold,)
        yield from (part for part in parts if part is not None)
    if isinstance(op, Activation):
        facts = (*op.curve.knots, *op.curve.pieces, *op.curve.parameters.values())
        yield from (part for part in facts if isinstance(part, Tensor))


def _along_the_map(node: Node, norm: Norm) -> Op:
    """A mean over one entry is that entry."""
    if isinstance(node.op, Sum) and node.op.mean:
        return Averaging.of(node.op, 1, 1)
    if not isinstance(node.op, _LENGTH_FREE):
        raise grows()
    if norm is not L2:
        raise no_rule(f"its l{norm.name} rule counts the entries")
    return StandIn(node.op, tuple(node.op.gains(anywhere(node))))


def for_frequencies(layerwise: Layerwise, readings: SizeReadings) -> Layerwise:
    """Keeps what an ellipsoid can follow at every frequency. All else on a map is known by its gains."""

    def is_followed(node: Node) -> bool:
        op, values = node.op, (*node.inputs, node.output)
        if not any(readings.growing[value] for value in values):
            return True
        if isinstance(op, Conv):
            return max(op.geometry.stride) == 1
        on_channels = isinstance(op, Entrywise) or (isinstance(op, Concat) and op.axis == 1)
        return on_channels and all(map(readings.is_map, values))

    nodes = {
        node if is_followed(node) else replace(node, op=StandIn(node.op, ())): layerwise.l2[node]
        for node in layerwise.graph.nodes
    }
    return Layerwise(replace(layerwise.graph, nodes=tuple(nodes)), layerwise.boxes, nodes)
