"""Finds the runs of linear operators: parts of a graph with one way in and one way out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from lipcheck import budget
from lipcheck.graph import Const, Graph, Node
from lipcheck.ops import Activation, Affine, Copying, Diagonal, Linear, NoBound, Weighted
from lipcheck.proof.layerwise import Layerwise


def linearised(layerwise: Layerwise) -> Layerwise:
    """A graph with the same differences, in which an activation that has one slope is that slope."""

    def fixed(node: Node) -> Node:
        if not isinstance(node.op, Activation) or layerwise.boxes[node.inputs[0]].says_nothing:
            return node
        try:
            slopes = node.op.slopes(layerwise.site(node))
        except NoBound:
            return node
        return replace(node, op=Affine(Const(slopes.lo))) if torch.equal(slopes.lo, slopes.hi) else node

    gains = {fixed(node): layerwise.l2[node] for node in layerwise.graph.nodes}
    return replace(layerwise, graph=replace(layerwise.graph, nodes=tuple(gains)), l2=gains)


def _is_linear(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Linear)


def _as_graph(nodes: list[Node]) -> Graph:
    made = {node.output for node in nodes}
    entries = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    return Graph(tuple(entries), tuple(nodes), (nodes[-1].output,))


def region_ending_at(graph: Graph, last: Node, order: dict[Node, int]) -> Graph | None:
    """The largest run with joins, such as x + W x, whose inner values nothing else reads."""
    members, frontier, best = {last}, set(last.inputs), None
    while len(members) < budget.RUN_NODES:
        inner = [
            node
            for value in frontier
            if (node := graph.producers.get(value)) and _is_linear(node) and value not in graph.outputs
            if all(reader in members for reader in graph.consumers[value])
        ]
        if not inner:
            break
        node = max(inner, key=order.__getitem__)
        members.add(node)
        frontier = (frontier - {node.output}) | set(node.inputs)
        if len(frontier) == 1:
            best = sorted(members, key=order.__getitem__)
    return _as_graph(best) if best and any(len(node.inputs) > 1 for node in best) else None


def chain_ending_at(graph: Graph, last: Node) -> list[Node]:
    """The longest run without joins. Empty if `last` is itself a join."""
    chain: list[Node] = []
    node: Node | None = last
    while node is not None and _is_linear(node) and len(node.inputs) == 1 and len(chain) < budget.RUN_NODES:
        chain.append(node)
        (source,) = node.inputs
        shared = len(graph.consumers[source]) > 1 or source in graph.outputs
        node = None if shared else graph.producers.get(source)
    # A leading slice stays outside, where the analysis can see that it misses what its siblings take.
    while chain and isinstance(chain[-1].op, Copying) and chain[-1].output.size < chain[-1].inputs[0].size:
        chain.pop()
    return chain[::-1]


def candidate_runs(graph: Graph, last: Node, order: dict[Node, int]) -> Iterator[Graph]:
    """Runs that end at a node, largest first."""
    if not _is_linear(last):
        return
    if region := region_ending_at(graph, last, order):
        yield region
    chain = chain_ending_at(graph, last)
    follows_layer = False
    for start, node in enumerate(chain[:-1]):
        # A BatchNorm undoes the scales of the layer before it, so it gains most from staying with that one.
        follows_layer = isinstance(node.op, Weighted) or (follows_layer and isinstance(node.op, Diagonal))
        if isinstance(node.op, Weighted) or not follows_layer:
            yield _as_graph(chain[start:])
