"""Small operations on tensors whose first axis is the regions. One region stands for all."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.graph.box import TINY

Interval = tuple[Tensor, Tensor]

FLOOR = 1e-150
"""Covers whatever underflow loses, and can be squared."""


def dot(rows: Tensor, vectors: Tensor, index: Tensor | None = None) -> Tensor:
    """(regions, rows, n) with (regions, n). With `index`, the rows hold only those entries."""
    if index is not None:
        return (rows * beside(vectors, index)).sum(-1)
    if len(rows) == 1:
        return vectors @ rows[0].T
    return rows @ vectors[0] if len(vectors) == 1 else (vectors[:, None] @ rows.mT)[:, 0]


def beside(vectors: Tensor, index: Tensor | None) -> Tensor:
    """The entries of (regions, n) that go with rows at `index`, or with whole rows."""
    if index is None:
        return vectors[:, None]
    return take(vectors, index.flatten(1)).unflatten(1, index.shape[1:])


def length(vectors: Tensor) -> Tensor:
    """The l2 norm along the last axis, with room for squares that underflow."""
    return torch.linalg.vector_norm(vectors, dim=-1) + FLOOR


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Along the last axis, with an index (regions, k) for a tensor (regions, n) or (regions, rows, n)."""
    regions = max(len(tensor), len(index))
    index = (
        index[:, None].expand(regions, tensor.shape[1], -1)
        if tensor.dim() == 3
        else index.expand(regions, -1)
    )
    return tensor.expand(regions, *tensor.shape[1:]).gather(-1, index)


def places(mask: Tensor) -> Tensor:
    """Where each region's mask is set, padded to one length with other places."""
    return mask.byte().argsort(dim=1, descending=True, stable=True)[:, : int(mask.sum(1).max())]


def highest(scores: Tensor, most: int) -> Tensor:
    """The places of each row's positive scores, or of its `most` highest. Others pad the shorter rows."""
    return scores.topk(min(most, int(scores.count_nonzero(1).max())), sorted=False).indices


def outward(lo: Tensor, hi: Tensor, allowance: Tensor) -> Interval:
    """An end that is NaN, or that overflowed, says nothing."""
    low, high = lo - (allowance + TINY), hi + (allowance + TINY)
    return low.where(low < math.inf, -math.inf), high.where(high > -math.inf, math.inf)


def magnitude(lo: Tensor, hi: Tensor) -> Tensor:
    return (-lo).maximum(hi)
