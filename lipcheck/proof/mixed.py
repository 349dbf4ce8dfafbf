"""A product bound that may change its norm at every node, as networks from l1 or l2 to l-infinity ask.

Each value's difference is bounded in all three norms. On n entries, |v|_inf <= |v|_2 <= |v|_1 and
|v|_1 <= sqrt(n) |v|_2 <= n |v|_inf. A matrix also leads from one norm to another: by Hölder's inequality
|W v|_inf <= (the longest row, in the dual norm) |v|, and |W v| <= (the longest column) |v|_1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal

import torch

from lipcheck import budget
from lipcheck.graph import Graph, NoBound, Node, Value
from lipcheck.graph.box import TINY
from lipcheck.ops import Conv, Entrywise, Reshape, Weighted
from lipcheck.ops.base import largest
from lipcheck.proof.absolute import node_gains
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import L1, L2, LINF, Norm
from lipcheck.rounding import error_of, ratio, root, times, total
from lipcheck.spectral.cholesky import CHUNK_ENTRIES

Steps = dict[tuple[Norm, Norm], Sequence[Decimal]]
"""A node's gains, from a norm of its inputs to a norm of its output."""


def mixed_bound(layerwise: Layerwise, norm: Norm, known: Decimal) -> Decimal | None:
    """None unless it is well below `known`. It often repeats another method, which then keeps its name."""
    graph, goal = layerwise.graph, ratio(known, 1 + budget.WORTH_A_METHOD)
    # Parts are slow in l1 and l-infinity, so first see whether it would help if they stretched as in l2.
    parts = {node: layerwise.l2[node] for node in graph.nodes if node.op.label == "blocks"}
    steps = {node: _steps(layerwise, node) for node in graph.nodes if node not in parts}
    hopes = {node: _alike([Decimal(1)] if isinstance(g, NoBound) else g) for node, g in parts.items()}
    if parts and _along_paths(graph, steps | hopes, norm) >= goal:
        return None
    bound = _along_paths(graph, steps | {node: _steps(layerwise, node) for node in parts}, norm)
    return bound if bound < goal else None


def _along_paths(graph: Graph, steps: Mapping[Node, Steps], norm: Norm) -> Decimal:
    """Moving one input at a time can beat moving all at once, as in `product_bound`."""

    def bound(varying: Sequence[Value]) -> Decimal:
        sizes = {x: _in_every_norm({norm: Decimal(x in varying)}, x.size) for x in graph.inputs}
        for node in graph.nodes:
            found: dict[Norm, Decimal] = {}
            for (before, after), gains in steps[node].items():
                terms = [times(gain, sizes[x][before]) for gain, x in zip(gains, node.inputs, strict=True)]
                size = after.of_terms(node, terms)
                found[after] = min(size, found.get(after, size))
            sizes[node.output] = _in_every_norm(found, node.output.size)
        return norm.join(sizes[value][norm] for value in graph.outputs)

    together = bound(graph.inputs)
    if not 1 < len(graph.inputs) <= budget.MOST_INPUTS_APART:
        return together
    return min(together, norm.dual(bound([value]) for value in graph.inputs))


def _in_every_norm(known: Mapping[Norm, Decimal], entries: int) -> dict[Norm, Decimal]:
    if not known:
        raise OverflowError
    costs = {(LINF, L1): Decimal(entries)} | dict.fromkeys([(LINF, L2), (L2, L1)], root(entries))
    return {
        after: min(times(size, costs.get((before, after), 1)) for before, size in known.items())
        for after in (L1, L2, LINF)
    }


def _alike(gains: Sequence[Decimal]) -> Steps:
    return {(norm, norm): gains for norm in (L1, L2, LINF)}


def _steps(layerwise: Layerwise, node: Node) -> Steps:
    op, steps = node.op, Steps()
    with suppress(NoBound):
        steps[L2, L2] = layerwise.gains(node)
    if isinstance(op, Entrywise | Reshape):
        return _alike(layerwise.gains(node))
    if isinstance(op, Weighted):
        # Other padding than zeros can add weights up in one entry, which only a row's sum allows for.
        repeats = isinstance(op, Conv) and op.geometry.padding_mode != "zeros"
        return steps | {way: g for way, g in _of_weights(op).items() if not repeats or way == (LINF, LINF)}
    is_huge = any(value.size > budget.MOST_ENTRIES_TRACKED for value in (*node.inputs, node.output))
    for norm in () if is_huge else (L1, LINF):
        with suppress(NoBound, OverflowError):
            steps[norm, norm] = node_gains(layerwise, node, norm)
    return steps


def _of_weights(op: Weighted) -> Steps:
    """Under zero padding, a row or a column of the layer's matrix holds no weight twice."""
    weight, is_transposed = op.weight.tensor, False
    if not weight.numel():
        return {}
    if isinstance(op, Conv):
        blocks = weight.flatten(2).unflatten(0, (op.geometry.groups, -1))
        is_transposed = op.geometry.transposed
    else:
        blocks = weight.reshape(-1, *weight.shape[-2:], 1)
    peak, by_row, by_column = 0.0, [], torch.zeros((), dtype=torch.float64)
    for chunk in blocks.chunk(1 + 4 * weight.numel() // CHUNK_ENTRIES, 1):
        sizes = chunk.to("cpu", torch.float64).abs()
        sums = torch.stack([sizes.sum(3), sizes.square().sum(3)])
        peak, by_column = max(peak, largest(sizes)), by_column + sums.sum(2)
        by_row.append(sums.sum(3))
    rows, columns = ([largest(each) for each in sums] for sums in (torch.cat(by_row, 2), by_column))
    if not math.isfinite(sum(rows + columns)):
        return {}
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    # A square can underflow.
    spare, lost = 1 + error_of(weight.numel()), TINY * weight.numel()
    return {
        (L1, LINF): [Decimal(peak)],
        (LINF, LINF): [times(rows[0], spare)],
        (L1, L1): [times(columns[0], spare)],
        (L2, LINF): [root(total([times(rows[1], spare), lost]))],
        (L1, L2): [root(total([times(columns[1], spare), lost]))],
    }
