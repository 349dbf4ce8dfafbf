"""Counts a model's parameters from its graph, so that every format is counted alike."""

import math
from collections.abc import Hashable, Iterator

from lipcheck.graph import Graph
from lipcheck.graph.constants import constants_of
from lipcheck.ops.implicit import FixedPointSolution, OdeSolution

_STATISTICS = ("mean", "var")
_WEIGHTED = ("linear", "recurrent", "implicit")


def count_parameters(graph: Graph) -> int:
    """The stored numbers that the outputs depend on, apart from running statistics. Tied ones count once."""
    return sum(dict(_sizes(graph)).values())


def _sizes(graph: Graph) -> Iterator[tuple[Hashable, int]]:
    for node in graph.nodes:
        for role, const in constants_of(node.op):
            if role not in _STATISTICS and (const.source or node.op.kind in _WEIGHTED):
                yield const.source or const, const.tensor.numel()
        if isinstance(node.op, OdeSolution | FixedPointSolution):
            yield node, count_parameters(node.op.f)
    for layer in graph.unplaced:
        yield layer.sources[0] if layer.sources else layer, math.prod(layer.shape)
