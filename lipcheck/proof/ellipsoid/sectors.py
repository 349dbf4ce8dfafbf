"""A graph rewritten in the terms that ellipsoids understand: linear nodes, slope intervals, and the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from lipcheck.graph import Choices, Const, Graph, Node, Value
from lipcheck.ops import Activation, Add, Affine, Box, Extremum, Mul, Op
from lipcheck.ops.implicit import with_explicit_layers
from lipcheck.proof.ellipsoid.loops import proved_scattering, with_loops_scattered
from lipcheck.proof.layerwise import Layerwise


@dataclass(frozen=True, eq=False)
class UncertainSlope(Op):
    """dy = slope * dx in each entry, for some slope in a box."""

    slopes: Box


class SectorGraph:
    """Its differences include all of the graph's. It is never run."""

    def __init__(self, layerwise: Layerwise, choices: Choices) -> None:
        graph = with_explicit_layers(layerwise.graph)
        graph = with_loops_scattered(graph, choices.at("loops"), proved_scattering)
        self.layerwise = layerwise.extended_to(graph, choices)
        nodes = [new for node in graph.nodes for new in self._rewritten(node)]
        self.graph: Graph = replace(graph, nodes=tuple(nodes))

    def gains(self, node: Node) -> Sequence[Decimal]:
        """The nodes added here that can need a scalar rule are sums and plain copies."""
        return self.layerwise.gains(node) if node in self.layerwise.l2 else [Decimal(1)] * len(node.inputs)

    def _rewritten(self, node: Node) -> Iterator[Node]:
        op, site = node.op, self.layerwise.site(node)
        first, second = (Value(node.name, node.output.shape) for _ in range(2))
        if isinstance(op, Activation):
            yield _sloped(op.slopes(site), node.inputs[0], node.output)
        elif isinstance(op, Mul) and all(box.is_finite for box in site.boxes):
            # a b - a' b' = b (a - a') + a' (b - b')
            yield _sloped(site.boxes[1], node.inputs[0], first)
            yield _sloped(site.boxes[0], node.inputs[1], second)
            yield Node(node.name, Add(), (first, second), node.output)
        elif isinstance(op, Extremum):
            # max(a, b) = b + max(a - b, 0), and likewise for min
            yield Node(node.name, Add(subtract=True), node.inputs, first)
            yield _sloped(Box.of(0.0, 1.0), first, second)
            yield Node(node.name, Add(), (node.inputs[1], second), node.output)
        else:
            yield node


def _sloped(slopes: Box, x: Value, y: Value) -> Node:
    op = Affine(scale=Const(slopes.lo)) if slopes.lo.equal(slopes.hi) else UncertainSlope(slopes)
    return Node(y.name, op, (x,), y)
