"""The product bound: each node's gains, multiplied along paths and combined at joins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from lipcheck import budget
from lipcheck.graph import Graph, Node, Value
from lipcheck.rounding import Number, hypot, times, total

Gains = Callable[[Node], Sequence[Decimal]]


@dataclass(frozen=True)
class Norm:
    name: str
    order: float
    join: Callable[[Iterable[Number]], Decimal]
    """The norm of a vector, from the norms of its parts."""
    dual: Callable[[Iterable[Number]], Decimal]
    """The largest sum of gain_i |x_i| over unit vectors with parts x_i."""

    def joins(self, node: Node) -> bool:
        """Whether the terms of the inputs combine as the parts of one vector do, and need not be added."""
        return node.op.selects if self is LINF else node.op.orthogonal

    def of_terms(self, node: Node, terms: Sequence[Decimal]) -> Decimal:
        """How far the output moves, from how far each input moves it."""
        return self.join(terms) if self.joins(node) and len(terms) > 1 else total(terms)

    def node_bound(self, node: Node, gains: Sequence[Decimal]) -> Decimal:
        """The constant of one node, with its inputs as one vector."""
        return _most(gains) if self.joins(node) or len(gains) == 1 else self.dual(gains)


def _most(terms: Iterable[Number]) -> Decimal:
    return max(map(Decimal, terms), default=Decimal(0))


L2 = Norm("2", 2.0, hypot, hypot)
L1 = Norm("1", 1.0, total, _most)
LINF = Norm("inf", float("inf"), _most, total)
NORMS = {norm.name: norm for norm in (L2, L1, LINF)}


def along_paths(graph: Graph, gains: Gains, norm: Norm, varying: Sequence[Value]) -> dict[Value, Decimal]:
    """For each value, a bound on its difference when the `varying` values differ by a unit vector."""
    bounds = {value: Decimal(value in varying) for value in graph.inputs}
    for node in graph.nodes:
        terms = [times(gain, bounds[value]) for gain, value in zip(gains(node), node.inputs, strict=True)]
        bounds[node.output] = norm.of_terms(node, terms)
        if node.output in varying:
            bounds[node.output] = total([bounds[node.output], 1])
    return bounds


def product_bound(graph: Graph, gains: Gains, norm: Norm, varying: Sequence[Value]) -> Decimal:
    """Moving one input at a time gives |dy| <= sum of L_i |dx_i|, which can beat moving all at once."""

    def bound(inputs: Sequence[Value]) -> Decimal:
        bounds = along_paths(graph, gains, norm, inputs)
        return norm.join(bounds[value] for value in graph.outputs)

    together = bound(varying)
    if not 1 < len(varying) <= budget.MOST_INPUTS_APART:
        return together
    return min(together, norm.dual(bound([value]) for value in varying))
