"""Finds the parts of a graph that hang on one value and end at one node."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lipcheck import budget
from lipcheck.graph import Graph, Node, Op
from lipcheck.ops import Activation, Affine, Copying, Diagonal, Extremum, Linear, MaxPool, Reshape, Weighted


class Subgraphs:
    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers
        self._places = {node: place for place, node in enumerate(graph.nodes)}

    def _growing(self, last: Node, allowed: Callable[[Op], bool]) -> Iterator[Graph]:
        """Ever larger parts, for as long as the nodes before are allowed."""
        members, sources = [last], set(last.inputs)
        while len(members) < budget.BLOCK_NODES:
            if len(sources) == 1:
                yield Graph(tuple(sources), tuple(reversed(members)), (last.output,))
            inner = [node for value in sources if (node := self._producers.get(value))]
            latest = max(inner, key=self._places.__getitem__, default=None)
            if latest is None or not allowed(latest.op):
                return
            members.append(latest)
            sources = (sources - {latest.output}) | set(latest.inputs)

    def joined_at(self, last: Node) -> Graph | None:
        """From where the branches that meet at this node parted, if they are linear but for kinks."""
        if len(last.inputs) < 2 or not _is_piecewise(last.op):
            return None
        return next(self._growing(last, _is_piecewise), None)

    def copies_before(self, last: Node) -> Iterator[Graph]:
        def copies(op: Op) -> bool:
            return isinstance(op, Copying) or (isinstance(op, Affine) and op.scale is None)

        return (part for part in self._growing(last, copies) if len(part.nodes) > 1)

    def two_layers_ending_at(self, last: Node) -> Graph | None:
        """A layer, an activation with any scales around it, and this layer."""
        parts = self._growing(last, lambda op: isinstance(op, Weighted | Diagonal | Activation | Reshape))
        return next(
            (part for part in parts if part.nodes[1:] and isinstance(part.nodes[0].op, Weighted)), None
        )


def _is_piecewise(op: Op) -> bool:
    return isinstance(op, Linear | Activation | Extremum | MaxPool)
