"""Compares readings of one model at several sizes, to see which axes grow and that nothing else changes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Const, ConvGeometry, Graph, NoBound, Node, Op, Shape, Site, Value
from lipcheck.ops import Conv, Copying, Curve, MaxPool, Opaque, Resample, Reshape, Sum

_SAMPLES = (-7.3, -1.3, -0.2, 0.0, 0.7, 2.9, 11.0)
_NOT_AT_EVERY_SIZE = "so no bound holds at every size. Leave out --any-size"
_WITH_WEIGHTS = (
    "linear",
    "conv",
    "rnn",
    "gru",
    "lstm",
    "equilibrium",
    "fixed_point",
    "neural_ode",
    "convex_qp",
)


@dataclass(frozen=True, eq=False)
class SizeReadings:
    """A file that fixes its size has no `others`. Then every axis counts as growing unless it cannot be."""

    graph: Graph
    others: Sequence[Graph]

    @cached_property
    def twins(self) -> Mapping[Node, list[Node]]:
        """Each node as it is in every reading, up to the first that they wire differently."""
        aligned = [_aligned(self.graph, other) for other in self.others]
        return {nodes[0]: list(nodes) for nodes in zip(self.graph.nodes, *aligned, strict=False)}

    @cached_property
    def growing(self) -> Mapping[Value, frozenset[int]]:
        """The axes of each value whose length follows the input's size."""
        axes = {value: _spatial(value) for value in self.graph.inputs}
        for node in self.graph.nodes:
            if self.others and node in self.twins:
                lengths = zip(*(twin.output.shape for twin in self.twins[node]), strict=True)
                axes[node.output] = frozenset(k for k, each in enumerate(lengths) if len(set(each)) > 1)
            else:
                axes[node.output] = _may_grow(node, [axes[value] for value in node.inputs])
        return axes

    def is_map(self, value: Value) -> bool:
        """Whether the value is (batch, channels, *size), with only the size growing."""
        return len(value.shape) > 2 and self.growing[value] <= _spatial(value)


def _aligned(graph: Graph, other: Graph) -> list[Node]:
    """The other's node for each of the graph's. A move that a reader dropped as idle is put back."""
    values = dict(zip(graph.inputs, other.inputs, strict=False))
    rest = deque(other.nodes)
    nodes = list[Node]()
    for node in graph.nodes:
        inputs = tuple(values.get(value, value) for value in node.inputs)
        is_short = len(nodes) + len(rest) < len(graph.nodes)
        if rest and type(rest[0].op) is type(node.op) and rest[0].inputs == inputs:
            twin = rest.popleft()
        elif is_short and isinstance(node.op, Copying) and len(inputs) == 1:
            twin = Node(node.name, Reshape(inputs[0].shape), inputs, inputs[0])
        else:
            return nodes
        if len(twin.output.shape) != len(node.output.shape):
            return nodes
        values[node.output] = twin.output
        nodes.append(twin)
    return nodes[:-1] if rest or tuple(map(values.get, graph.outputs)) != other.outputs else nodes


def is_abridged(small: Graph, graph: Graph) -> bool:
    """Whether a reading may be wired otherwise only because readers drop moves along axes of one entry."""
    twins = SizeReadings(graph, [small]).twins
    pairs = [
        *zip(graph.inputs, small.inputs, strict=False),
        *((a.output, b.output) for a, b in twins.values()),
    ]
    thinner = any(a > b == 1 for x, y in pairs for a, b in zip(x.shape, y.shape, strict=False))
    return thinner and len(twins) < len(graph.nodes) and len(small.nodes) <= len(graph.nodes)


def no_rule(reason: str) -> NoBound:
    return NoBound("unsupported", f"{reason}, {_NOT_AT_EVERY_SIZE}")


def hides_layers(op: Op) -> bool:
    """Whether it stands for weights that have no bound at every size, or for all that runs at another one."""
    if not isinstance(op, Opaque) or not op.reason.endswith(_NOT_AT_EVERY_SIZE):
        return False
    return "other operators" in op.reason or op.label.startswith(_WITH_WEIGHTS)


def grows() -> NoBound:
    return NoBound("unbounded", "its constant grows with the size. Leave out --any-size")


def anywhere(node: Node) -> Site:
    shapes = tuple(value.shape for value in node.inputs)
    return Site(shapes, (EVERYTHING,) * len(shapes), node.output.shape)


def _spatial(value: Value) -> frozenset[int]:
    return frozenset(range(2, len(value.shape)))


def _may_grow(node: Node, inputs: Sequence[frozenset[int]]) -> frozenset[int]:
    op, y, axes = node.op, node.output, frozenset().union(*inputs)
    if not axes or isinstance(op, Conv):
        return axes and _spatial(y)
    if isinstance(op, Sum):
        return axes - set(op.axes)
    if isinstance(op, Resample | MaxPool):
        return axes - {axis for axis, taps in op.axes.items() if taps.outputs == 1}
    rank = len(node.inputs[0].shape)
    size = node.inputs[0].shape[min(axes) :]
    same = len(y.shape) == rank and y.shape[min(axes) :] == size
    if same and (not isinstance(op, Copying) or _keeps_apart(node, op, axes)):
        return axes
    return frozenset(range(len(y.shape)))


def _keeps_apart(node: Node, op: Copying, axes: frozenset[int]) -> bool:
    """Whether no growing axis is moved onto another, which equal lengths would hide."""
    for axis in axes:
        counts = [_counting(value.shape, axis) for value in node.inputs]
        moved = op.run(*counts)
        fixed = [other for other in range(moved.dim()) if other not in axes]
        if not ((moved == 0) | (moved == moved.amax(fixed, keepdim=True))).all():
            return False
    return True


def _counting(shape: Shape, axis: int) -> Tensor:
    if axis >= len(shape):
        return torch.zeros(shape)
    return torch.arange(1.0, shape[axis] + 1).reshape(-1, *[1] * (len(shape) - axis - 1)).expand(shape)


def alike(a: object, b: object) -> bool:
    """Whether two operators, or parts, are the same. A strided layer's bound holds for any zero padding."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)
    if isinstance(a, Const) and isinstance(b, Const):
        return alike(a.tensor, b.tensor)
    if isinstance(a, ConvGeometry) and isinstance(b, ConvGeometry) and max(a.stride) > 1:
        return replace(a, padding=b.padding if a.padding_mode == "zeros" else a.padding) == b
    if isinstance(a, Curve) and isinstance(b, Curve):
        points = torch.tensor(_SAMPLES, dtype=torch.float64)
        if not all(alike(a.fn(x), b.fn(x)) for x in points):
            return False
    if is_dataclass(a):
        return all(
            alike(getattr(a, field.name), getattr(b, field.name)) for field in fields(a) if field.compare
        )
    if isinstance(a, dict) and isinstance(b, dict):
        return alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(alike, a, b))
    return callable(a) or a == b
