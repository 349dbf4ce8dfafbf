"""Bounds, as one operator, the parts of a graph that are gentler as a whole than their nodes are apart.

The graph itself keeps its nodes. Each rule reads the weights, and holds whether or not they fit its pattern.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from lipcheck.graph import Choices, Graph, NoBound, Node, Op, Unproved
from lipcheck.ops import Activation, Conv, Copying, Linear, Weighted
from lipcheck.proof.fusion import fuse, fused_l2, is_small
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.parts.padding import with_its_padding
from lipcheck.proof.parts.parallel import as_one_layer
from lipcheck.proof.parts.potential import as_potential
from lipcheck.proof.parts.regions import Subgraphs
from lipcheck.proof.parts.sandwich import as_sandwich
from lipcheck.proof.paths import L2, product_bound
from lipcheck.proof.runs import linearised

Candidates = Iterator[tuple[Graph, Op | None]]
Finder = Callable[[Subgraphs, Node, Layerwise], Candidates]


def with_parts(layerwise: Layerwise, fused: Layerwise, choices: Choices) -> Layerwise | None:
    """A graph with the same differences and one node for each part, or None if it has no such part.

    Its linear runs are fused, with the gains of `fused` for those that it has too.
    """
    start = linearised(layerwise)
    whole = _replaced(_replaced(start, _padded, choices.at("padding")), _any_part, choices)
    return None if whole is start else fused_l2(whole, choices.at("fused"), shared=False, known=fused)


def with_blocks(layerwise: Layerwise) -> Layerwise | None:
    """For l1 and l-infinity, in which only the parts made of small blocks have a rule."""
    whole = _replaced(layerwise, _blocks, None)
    return None if whole is layerwise else fuse(whole, l2=False)[0]


def _replaced(layerwise: Layerwise, find: Finder, choices: Choices | None) -> Layerwise:
    """With `choices`, a part is taken only if that lowers its l2 gain."""
    graph, regions = layerwise.graph, Subgraphs(layerwise.graph)
    needed, gains, nodes = set(graph.outputs), dict(layerwise.l2), []
    for place, node in reversed(list(enumerate(graph.nodes))):
        if node.output not in needed:
            continue
        for attempt, (part, op) in enumerate(find(regions, node, layerwise)):
            if op is None:
                continue
            whole = Node(node.name, op, part.inputs, node.output)
            if choices is None:
                gains[whole] = NoBound("unsupported", "its l2 gain was not asked for")
            else:
                gain = apart = product_bound(part, layerwise.gains, L2, part.inputs)
                with suppress(OverflowError, Unproved):
                    gain = Decimal(op.gains(layerwise.site(whole, choices.at(place, attempt)))[0])
                if not gain < apart:
                    continue
                gains[whole] = [gain]
            node = whole
            break
        nodes.append(node)
        needed.update(node.inputs)
    if tuple(reversed(nodes)) == graph.nodes:
        return layerwise
    return replace(layerwise, graph=replace(graph, nodes=tuple(reversed(nodes))), l2=gains)


def _padded(regions: Subgraphs, node: Node, _: Layerwise) -> Candidates:
    if isinstance(node.op, Conv) and not any(map(any, node.op.geometry.padding)):
        for part in reversed(list(regions.copies_before(node))):
            yield part, with_its_padding(part)


def _any_part(regions: Subgraphs, node: Node, layerwise: Layerwise) -> Candidates:
    if isinstance(node.op, Weighted) and (chain := regions.two_layers_ending_at(node)):
        yield chain, as_sandwich(chain, layerwise)
    if (part := regions.joined_at(node)) is None:
        return
    linear = all(isinstance(each.op, Linear) for each in part.nodes)
    if linear and is_small(part):
        return
    yield part, as_one_layer(part) if linear else as_potential(part, layerwise)
    if _is_thin(part):
        # These import scipy, which few models need.
        from lipcheck.proof.parts.projection import as_projection

        if sum(isinstance(each.op, Activation) for each in part.nodes) <= 1:
            yield part, as_projection(part, layerwise)
        yield from _blocks(regions, node, layerwise)


def _blocks(regions: Subgraphs, node: Node, layerwise: Layerwise) -> Candidates:
    if (part := regions.joined_at(node)) and _is_thin(part):
        from lipcheck.proof.parts.blocks import as_blocks

        yield part, as_blocks(part, layerwise)


def _is_thin(part: Graph) -> bool:
    """Whether the part does more than copy, and holds no layer with many weights for each entry."""
    layers = [node.op for node in part.nodes if isinstance(node.op, Weighted)]
    if any(isinstance(layer, Conv) for layer in layers) or all(isinstance(n.op, Copying) for n in part.nodes):
        return False
    return all(layer.weight.tensor.count_nonzero() <= 8 * max(layer.weight.shape) for layer in layers)
