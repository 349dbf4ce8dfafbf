"""Sparse linear maps that constants spell out: scatters by fixed indices, and sampling on a fixed grid."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lipcheck.formats.grids import sampled
from lipcheck.formats.pytorch.converters.arithmetic import Scalar
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, converts, fixed, real
from lipcheck.formats.scatter import places_of, scattered
from lipcheck.ops import Operand

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "mean": "mean", "amax": "max", "amin": "min"}
_MODES, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


def _how(reduce: str | None) -> str:
    if reduce not in _REDUCTIONS:
        raise NoRule(f"lipcheck has no rule for its reduction '{reduce}'")
    return _REDUCTIONS[reduce]


def _targets(pick: Callable[..., Tensor], x: Operand, dim: int, index: Operand) -> Tensor:
    return pick(places_of(x.shape), dim, fixed(index, "index").tensor.long())


@converts("index_reduce")
def index_reduce(
    b: Emitter, x: Operand, dim: int, index: Operand, source: Operand, reduce: str, include_self: bool
) -> Operand:
    targets = _targets(torch.index_select, x, dim, index)
    return scattered(b, _how(reduce), x, targets, source, include_self=include_self)


@converts("index_add")
def index_add(b: Emitter, x: Operand, dim: int, index: Operand, source: Operand, alpha: float = 1) -> Operand:
    if not math.isfinite(alpha):
        raise NoRule("its alpha is not finite")
    return scattered(b, "add", x, _targets(torch.index_select, x, dim, index), source, scale=alpha)


@converts("scatter", "scatter_reduce")
def scatter(
    b: Emitter,
    x: Operand,
    dim: int,
    index: Operand,
    source: Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Operand:
    targets, updates = _targets(torch.gather, x, dim, index), real(source)
    if updates.shape and updates.shape != targets.shape:
        used = tuple(map(slice, targets.shape))
        updates = b.move("slice", lambda tensor: tensor[used], updates)
    return scattered(b, _how(reduce), x, targets, b.expand(updates, targets.shape), include_self=include_self)


@converts("scatter_add")
def scatter_add(b: Emitter, x: Operand, dim: int, index: Operand, source: Operand) -> Operand:
    return scatter(b, x, dim, index, source, "add")


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(b: Emitter, x: Operand, grid: Operand, mode: int, padding: int, corners: bool) -> Operand:
    points = fixed(grid, "grid").tensor
    if _MODES[mode] == "nearest":
        points = _picked(points, x.shape[2:], padding, corners)
        return sampled(b, x, points, "nearest", "zeros", corners=False)
    return sampled(b, x, points, _MODES[mode], _PADDINGS[padding], corners=corners)


def _picked(grid: Tensor, sizes: tuple[int, ...], padding: int, corners: bool) -> Tensor:
    """The grid moved to the centres of the entries that torch copies, as its rounding decides the ties.

    Sampling each axis's positions shows them, in two digits that every dtype holds exactly.
    """
    if max(sizes) >= 256**2 or not grid.isfinite().all():
        raise NoRule("its map is too long, or its grid holds NaN or infinite values")
    positions = torch.stack(torch.meshgrid(*map(torch.arange, sizes), indexing="ij")).flip(0) + 1
    probe = torch.cat([positions // 256, positions % 256]).to(grid).expand(len(grid), -1, *sizes)
    high, low = torch.grid_sampler(probe, grid, 1, padding, corners).double().movedim(1, -1).chunk(2, -1)
    return (2 * (256 * high + low) - 1) / torch.tensor(sizes[::-1]) - 1
