"""Sampling a map at fixed points, which is a sparse matrix on its positions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.formats.no_rule import NoRule
from lipcheck.formats.scatter import require_room
from lipcheck.graph import Shape
from lipcheck.ops import Builder, Operand, Taps
from lipcheck.ops.pooling import Sparse

_FARTHEST = 2**22
"""Past this many pixels, float32 holds no fraction of one, and kernels differ."""
_CUBIC = -0.75


def sampled(b: Builder, x: Operand, grid: Tensor, mode: str, padding: str, *, corners: bool) -> Operand:
    """`mode` is linear, nearest or cubic, and `padding` zeros, border or reflection.

    The grid is (batch, *size, axes) with the last axis first, and -1 and 1 at the ends of the map. For
    nearest it must have the dtype in which the model computes, whose rounding picks the entry.
    """
    samples, sizes, points = x.shape[0], x.shape[2:], grid.shape[1:-1]
    if not grid.isfinite().all() or not grid.numel() or not math.prod(x.shape):
        raise NoRule("its grid or its input is empty, or the grid holds NaN or infinite values")
    shared = bool((grid == grid[:1]).all())
    grid = grid[:1] if shared else grid
    taps, reach = _matrix(grid if mode == "nearest" else grid.double(), sizes, mode, padding, corners)
    # Where each sample has its own grid, the samples count as positions too.
    order = (0, 1, 2) if shared else (1, 0, 2)
    flat = b.permute(b.reshape(x, (*x.shape[:2], -1)), order)
    flat = b.reshape(flat, (*flat.shape[: 1 + shared], -1))
    result = b.apply(Sparse({1 + shared: taps}, "grid_sample", reach), flat)
    if not shared:
        result = b.permute(b.reshape(result, (x.shape[1], samples, -1)), order)
    return b.reshape(result, (*x.shape[:2], *points))


def _matrix(grid: Tensor, sizes: Shape, mode: str, padding: str, corners: bool) -> tuple[Taps, float]:
    """With the sum over the axes of the largest coordinate that bears on a weight."""
    rows = grid.reshape(-1, len(sizes))
    require_room(len(rows), {"nearest": 1, "linear": 2, "cubic": 4}[mode] ** len(sizes))
    columns = (torch.arange(len(rows)) // (len(rows) // len(grid)))[:, None]
    weights, reach = torch.ones(len(rows), 1, dtype=torch.float64), 0.0
    for size, along in zip(sizes, rows.flip(1).T, strict=True):
        at = (along + 1) / 2 * (size - 1) if corners else ((along + 1) * size - 1) / 2
        at = at if padding == "reflection" else at.clamp(-3, size + 2)
        if not at.abs().max() < _FARTHEST:
            raise NoRule("its grid is reflected from too far outside the map")
        reach += (size + at.abs().max().item()) * (mode != "nearest")
        index, weight = _neighbours(at, mode)
        if padding == "zeros":
            weight = weight * ((index >= 0) & (index < size))
        elif padding == "reflection":
            period = max(1, 2 * (size - corners))
            index = torch.minimum(index % period, period - (not corners) - index % period)
        columns = (columns[:, :, None] * size + index.clamp(0, size - 1)[:, None]).flatten(1)
        weights = (weights[:, :, None] * weight[:, None]).flatten(1)
    outputs = torch.arange(len(rows)).repeat_interleave(columns.shape[1])
    shape = len(rows), len(grid) * math.prod(sizes)
    return Taps.of_entries(outputs, columns.flatten(), weights.flatten(), shape), reach


def _neighbours(at: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The whole positions around each coordinate, on an axis without ends, and their weights."""
    if mode == "nearest":
        return at.round().long()[:, None], torch.ones(len(at), 1, dtype=torch.float64)
    index = at.floor()[:, None] + (torch.arange(2) if mode == "linear" else torch.arange(-1, 3))
    gap = (index - at[:, None]).abs()
    if mode == "linear":
        return index.long(), 1 - gap
    near, far = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1, _CUBIC * (gap - 1) * (gap - 2) ** 2
    return index.long(), near.where(gap <= 1, far)
