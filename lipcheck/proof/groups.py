"""Finds the groups of entrywise nodes that hang on one value, and makes each one activation.

The result stands beside the graph as it was written, whose nodes keep their names, their places in a
certificate, their local bounds and their roundoff.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

from lipcheck import budget
from lipcheck.graph import Box, Graph, NoBound, Node, Value, leading_to
from lipcheck.graph.digest import digest_of
from lipcheck.ops import Activation, Diagonal, Expand, Linear, Reshape
from lipcheck.ops.formulas import Compound, Formula, is_entrywise, is_intricate
from lipcheck.ops.formulas.chain import Enclosure
from lipcheck.ops.formulas.subdivision import subdivided
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.ranges import Ranges

Rule = Callable[[Ranges, int, Node], Sequence[Decimal] | NoBound]
"""The l2 gains of the node at a place."""

_AFFINE = Diagonal | Expand | Reshape
"""At either end of a group these stay outside, where they can merge with a layer."""


def with_groups(layerwise: Layerwise, rule: Rule) -> Layerwise:
    """The grouped graph takes the place of one that has no bound, and otherwise goes along with it."""
    graph = layerwise.graph
    if not (formulas := {end: Formula(part) for end, part in _parts(graph)}):
        return layerwise
    known: dict[Hashable, dict[str, Enclosure]] = {formula.key: {} for formula in formulas.values()}
    boxes, l2, work = dict(layerwise.boxes), dict(layerwise.l2), budget.FORMULA_WORK // len(known)
    ranges, nodes, narrowed = Ranges(graph, boxes, near=layerwise.near), list[Node](), set[Value]()
    unbounded = {node for node in graph.nodes if isinstance(l2[node], NoBound)}
    for place, node in enumerate(graph.nodes):
        if formula := formulas.get(node.output):
            (x,) = formula.graph.inputs
            if curve := _as_curve(formula, boxes[x], work, known[formula.key]):
                if x.shape != node.output.shape:
                    copies = Value(node.name, node.output.shape)
                    nodes.append(copy := Node(f"{node.name}/expand", Expand(copies.shape), (x,), copies))
                    boxes[copies], l2[copy], x = boxes[x], rule(ranges, place, copy), copies
                node = replace(node, op=Activation(curve), inputs=(x,))
        nodes.append(node)
        if node in l2 and narrowed.isdisjoint(node.inputs):
            continue
        before, image = boxes[node.output], node.op.image(ranges.site(node))
        if _is_narrower(after := before.within(image.lo, image.hi), before):
            boxes[node.output] = after
            narrowed.add(node.output)
        is_dear = node.op.kind in ("implicit", "recurrent") and node not in unbounded
        if not (is_dear or isinstance(node.op, Linear)):
            l2[node] = rule(ranges, place, node)
    if len(l2) == len(layerwise.l2):
        return layerwise
    graph = replace(graph, nodes=leading_to(nodes, graph.outputs))
    grouped = replace(layerwise, graph=graph, boxes=boxes, l2=l2)
    return grouped if unbounded else replace(layerwise, grouped=grouped)


def _is_narrower(box: Box, other: Box) -> bool:
    """Anywhere, and by more than a trifle."""
    near = box.widened(0.0, budget.FORMULA_GAP * box.magnitude.nan_to_num(posinf=0.0))
    return bool(((near.lo > other.lo) | (near.hi < other.hi)).any())


def _as_curve(formula: Formula, box: Box, work: int, known: dict[str, Enclosure]) -> Compound | None:
    """None if it has no bound, or is a plain chain of which its nodes say as much.

    `known` has the same formula on other boxes, each of which leaves less work for this one.
    """
    nodes = formula.graph.nodes
    if not nodes or formula.shape.numel() * len(nodes) > budget.FORMULA_WORK:
        return None
    least = min(budget.FEWEST_CELLS * formula.shape.numel() * len(nodes), budget.FORMULA_WORK)
    cells = max(work // (1 + len(known)), budget.LEAST_FORMULA_WORK, least) // len(nodes)
    shared = formula.pooled(box, cells // budget.FORMULA_CELLS)
    if (key := digest_of(shared)) not in known:
        known[key] = subdivided(formula.graph, shared, cells)
    rough = formula.by_chain_rule(formula.pooled(box, cells // 8))
    fine = rough.within(known[key])
    is_new = _is_narrower(fine.slopes, rough.slopes) or _is_narrower(fine.values, rough.values)
    return (
        Compound.of(formula, box, fine)
        if fine.slopes.is_finite and (is_new or formula.is_intricate)
        else None
    )


def _parts(graph: Graph) -> Iterator[tuple[Value, Graph]]:
    """The largest groups, by their results. A value that is also read elsewhere ends a group of its own."""
    sources: dict[Value, Value] = {}
    members: dict[Value, frozenset[Node]] = {}
    for node in graph.nodes:
        if node.output.size and is_entrywise(node):
            behind = frozenset([node]).union(*(members.get(value, ()) for value in node.inputs))
            origins = {sources.get(value, value) for value in node.inputs}
            if len(origins) == 1 and len(behind) <= budget.FORMULA_NODES:
                sources[node.output], members[node.output] = origins.pop(), behind
    ends = [*graph.outputs, *(x for node in graph.nodes if node.output not in sources for x in node.inputs)]
    places, left = {node: place for place, node in enumerate(graph.nodes)}, 4 * len(graph.nodes)
    for end in dict.fromkeys(ends):
        while end in sources and isinstance((last := graph.producers[end]).op, _AFFINE):
            (end,) = last.inputs
        nodes = sorted(members.get(end, ()), key=places.__getitem__)
        while nodes and isinstance(nodes[0].op, _AFFINE):
            if any(nodes[0].inputs[0] in node.inputs for node in nodes[1:]):
                break
            del nodes[0]
        bends = sum(not isinstance(node.op, Linear) for node in nodes)
        # Groups that overlap, as when each step of a loop is kept, could take quadratic time.
        if (bends > 1 or (bends and any(map(is_intricate, nodes)))) and len(nodes) <= left:
            left -= len(nodes)
            yield end, Graph(nodes[0].inputs[:1], tuple(nodes), (end,))
