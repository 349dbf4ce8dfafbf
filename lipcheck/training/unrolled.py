"""Brings the layers inside a loop into view, so that their steps are sized as those of any other layer."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from lipcheck.graph import Const, Graph, Node
from lipcheck.graph.constants import Constants, constants_in, every_constant, graph_with, op_with
from lipcheck.ops import Affine
from lipcheck.ops.implicit.loop import inlined, reached_from
from lipcheck.ops.implicit.looped import Looped


class Unrolled:
    """In `graph`, f is applied once more to the solution of each trained loop. That changes no value."""

    def __init__(self, graph: Graph, trained: Collection[Const]) -> None:
        nodes: list[Node] = []
        self._equations: list[tuple[Looped, Graph]] = []
        self.fed_back: set[str] = set()
        """The stored tensors that act on a state."""
        for node in graph.nodes:
            if not (isinstance(node.op, Looped) and any(c in trained for c in every_constant(node.op))):
                nodes.append(node)
                continue
            f, solution = node.op.equation(node.inputs[0].shape), replace(node.output)
            nodes.append(replace(node, output=solution))
            (image,) = inlined(f, [solution, *node.inputs], nodes)
            nodes.append(Node(node.name, Affine(), (image,), node.output))
            self._equations.append((node.op, f))
            moving = reached_from(f.nodes, f.inputs[:1])
            inner = (const for each in f.nodes if each.output in moving for const in every_constant(each.op))
            self.fed_back.update(const.source for const in inner if const.source)
        self.graph = replace(graph, nodes=tuple(nodes))

    def with_constants(self, constants: Constants) -> Graph:
        """An `Equilibrium` computes its W from one of them."""
        derived = dict(constants)
        for op, f in self._equations:
            now = op_with(op, constants).equation(f.inputs[1].shape)
            derived.update(zip(constants_in(f), constants_in(now), strict=True))
        return graph_with(self.graph, derived)
