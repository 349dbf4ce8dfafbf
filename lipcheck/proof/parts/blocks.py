"""Parts that act on small groups of entries with few kinks in each: GroupSort and Householder activations.

The Jacobian is block diagonal, and affine in each kink's slope. A norm is therefore largest where every
slope is at one of its ends, and all those corners are tried. Kinks with one test turn together, which is
what the maximum and the minimum of a pair have in common.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Graph, Node, Op, Site
from lipcheck.ops.sparse import (
    MOST_ENTRIES,
    Form,
    Matrix,
    NotSparse,
    is_sparse,
    schur_bound,
    through,
    variables,
)
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.parts.kinks import Kinks, distinct_rows, kinks_of, shared_tests
from lipcheck.rounding import Number, total
from lipcheck.spectral import dense_norm


@dataclass(frozen=True, eq=False)
class Blocks(Op):
    part: Graph
    kinks: Mapping[Node, Kinks]
    bits: Mapping[Node, tuple[Any, Any]]
    """For each kink, the bit of a corner's number that sets its slope, and whether it is read inverted."""
    corners: int
    rows: Any
    columns: Any
    """The block of each output, and of each input."""
    kind = "other"
    label = "blocks"

    def _jacobians(self) -> Iterator[Form]:
        for corner in range(self.corners):
            sides = {node: (corner >> bit & 1) != inverted for node, (bit, inverted) in self.bits.items()}
            slopes = {node: np.where(sides[node], k.above, k.below) for node, k in self.kinks.items()}
            try:
                yield _jacobian(self.part, self.kinks, slopes)[0]
            except NotSparse:
                raise OverflowError from None

    def gains(self, site: Site) -> Sequence[Number]:
        rows, columns = places_in_groups(self.rows), places_in_groups(self.columns)
        gains = list[Decimal]()
        for corner, jacobian in enumerate(self._jacobians()):
            entries, blocks = jacobian.matrix.tocoo(), np.zeros(_stack_shape(self.rows, self.columns))
            blocks[self.rows[entries.row], rows[entries.row], columns[entries.col]] = entries.data
            distinct = blocks[distinct_rows(blocks.reshape(len(blocks), -1))[0]]
            norm = dense_norm(torch.from_numpy(distinct), site.choices.at(corner)).upper
            gains.append(total([norm, schur_bound(jacobian.errors)]))
        return [max(gains)]

    def _sizes(self) -> Iterator[Matrix]:
        return (abs(jacobian.matrix) + jacobian.errors for jacobian in self._jacobians())

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        pushed = (sizes @ radii[0].flatten().numpy() for sizes in self._sizes())
        return torch.from_numpy(reduce(np.maximum, pushed)).reshape(site.output_shape)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        pulled = (sizes.T @ weight.expand(site.output_shape).flatten().numpy() for sizes in self._sizes())
        return [torch.from_numpy(reduce(np.maximum, pulled)).reshape(site.shape)]


def as_blocks(part: Graph, layerwise: Layerwise) -> Blocks | None:
    others = [node for node in part.nodes if not is_sparse(node)]
    kinks = {node: found for node in others if (found := kinks_of(node, layerwise))}
    if len(kinks) < len(others) or not all(node.output.size for node in part.nodes):
        return None
    try:
        tests, inverted = shared_tests(part, kinks)
        result, read = _jacobian(part, kinks, {node: np.ones(node.output.size) for node in kinks})
    except NotSparse:
        return None
    reads = sparse.vstack([form.sizes for form in (result, *read)], "csr")
    count, width = reads.shape
    _, labels = connected_components(
        sparse.block_array([[None, reads], [Matrix((width, count)), None]]), directed=False
    )
    rows, of_kinks, columns = np.split(labels, [part.outputs[0].size, count])
    # One test can lie in several blocks only if it is constant, and then its slope does not matter.
    first, turning = distinct_rows(np.stack([of_kinks, tests], 1))
    bits = places_in_groups(of_kinks[first])[turning]
    most = 1 + int(bits.max(initial=-1))
    if most > budget.BLOCK_KINKS or math.prod(_stack_shape(rows, columns)) << most > 2 * MOST_ENTRIES:
        return None
    ends = np.cumsum([node.output.size for node in kinks], dtype=int)[:-1]
    by_node = zip(np.split(bits, ends), np.split(inverted, ends), strict=True)
    return Blocks(part, kinks, dict(zip(kinks, by_node, strict=False)), 2**most, rows, columns)


def _stack_shape(rows: Any, columns: Any) -> tuple[int, int, int]:
    """Of all the blocks, each grown with zeros to the size of the largest."""
    return (
        1 + int(max(rows.max(), columns.max())),
        int(np.bincount(rows).max()),
        int(np.bincount(columns).max()),
    )


def _jacobian(
    part: Graph, kinks: Mapping[Node, Kinks], slopes: Mapping[Node, Any]
) -> tuple[Form, list[Form]]:
    """Of the result, and of each node's tests."""
    forms = {value: form.columns(slice(1, None)) for value, form in variables(part.inputs).items()}
    tests = []
    for node in part.nodes:
        inputs = [forms[value] for value in node.inputs]
        if node in kinks:
            tests.append(kinks[node].test(inputs))
            forms[node.output] = kinks[node].result(inputs, tests[-1], slopes[node])
        else:
            forms[node.output] = through(node, inputs)
    return forms[part.outputs[0]], tests


def places_in_groups(groups: Any) -> Any:
    """For each item, how many before it are in its group."""
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places
