"""Slices, gathers, scatters and sampling. Constant indices only copy entries, and computed ones jump."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lipcheck.formats.grids import sampled
from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.formats.scatter import places_of, scattered
from lipcheck.graph import Const, Shape
from lipcheck.ops import Operand


@converts("Slice")
def slice_(step: OnnxNode) -> Operand:
    x, starts, ends = step[0], step.required(1, "starts"), step.required(2, "ends")
    axes, strides = step.numbers(3, "axes") or range(len(starts)), step.numbers(4) or [1] * len(starts)
    cuts, flipped = [slice(None)] * step.rank, []
    for given, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        axis = step.axis(given)
        size = x.shape[axis]
        kept = range(size)[max(start, -size) : end : stride]
        if stride < 0:
            kept = kept[::-1]
            flipped.append(axis)
        cuts[axis] = slice(kept[0], kept[-1] + 1, min(kept.step, size)) if kept else slice(0, 0)
    if not flipped and all(len(range(size)[cut]) == size for size, cut in zip(x.shape, cuts, strict=True)):
        return x
    return step.b.move(
        "slice", lambda tensor: tensor[tuple(cuts)].flip(flipped) if flipped else tensor[tuple(cuts)], x
    )


def _from_front(index: Tensor, size: int | Tensor) -> Tensor:
    return index.long() + size * (index < 0)


def _along_axis(axis: int, x: Tensor, index: Tensor) -> Tensor:
    picked = x.index_select(axis, _from_front(index, x.shape[axis]).flatten())
    return picked.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _elements(axis: int, x: Tensor, index: Tensor) -> Tensor:
    return x.gather(axis, _from_front(index, x.shape[axis]))


def _tuples(batch_axes: int, x: Tensor, index: Tensor) -> Tensor:
    rank = index.dim() - 1
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (rank - axis - 1))
        for axis, size in enumerate(x.shape[:batch_axes])
    ]
    if not index.shape[-1]:
        return x.expand(*index.shape[:-1], *x.shape)
    # Indexing with a tensor of rank 0 does not work under vmap, so each gets a leading axis.
    return x[tuple(place[None] for place in (*batches, *index.long().unbind(-1)))][0]


def _picker(step: OnnxNode) -> tuple[Callable[[Tensor, Tensor], Tensor], Shape]:
    """The function that reads the indexed entries, and the shape of its result."""
    shape, index = step[0].shape, step[1].shape
    if step.op.endswith("ND"):
        batch_axes = step.attr("batch_dims", 0)
        return partial(_tuples, batch_axes), (*index[:-1], *shape[batch_axes + index[-1] :])
    axis = step.axis()
    if step.op == "Gather":
        return partial(_along_axis, axis), (*shape[:axis], *index, *shape[axis + 1 :])
    return partial(_elements, axis), index


@converts("Gather", "GatherElements", "GatherND")
def gather(step: OnnxNode) -> Operand:
    x, index = step[0], step[1]
    pick, shape = _picker(step)
    step.require_room(shape)
    if isinstance(index, Const):
        return step.b.move("gather", lambda tensor: pick(tensor, index.tensor.to(tensor.device)), x)
    if not isinstance(x, Const) and step.op != "GatherND":
        return step.b.take(step.op, pick, shape, x, index)
    raise NoRule("its indices depend on the input, so it jumps", "unbounded")


@converts("Scatter", "ScatterElements", "ScatterND")
def scatter(step: OnnxNode) -> Operand:
    data, index, updates = step[0], step[1], step[2]
    if not isinstance(index, Const):
        raise NoRule("its indices depend on the input, so it jumps", "unbounded")
    how = step.choice("reduction", ("none", "add", "max", "min"), "none")
    pick, shape = _picker(step)
    if shape != updates.shape:
        raise ValueError("its updates do not fit its indices")
    step.require_room(data.shape)
    return scattered(step.b, how, data, pick(places_of(data.shape), index.tensor), updates)


@converts("GridSample")
def grid_sample(step: OnnxNode) -> Operand:
    x, grid = step[0], step.tensor(1)
    names = ("bilinear", "nearest", "bicubic") if step.version < 20 else ("linear", "nearest", "cubic")
    mode = step.choice("mode", names).removeprefix("bi")
    padding = step.choice("padding_mode", ("zeros", "border", "reflection"))
    if step.rank < 3 or (grid.dim(), len(grid), grid.shape[-1]) != (step.rank, x.shape[0], step.rank - 2):
        raise ValueError("its grid does not fit its input")
    if mode == "cubic" and step.rank != 4:
        raise NoRule("cubic sampling has a rule in two dimensions only")
    step.require_room((*x.shape[:2], *grid.shape[1:-1]))
    return sampled(step.b, x, grid, mode, padding, corners=step.flag("align_corners"))


@converts("AffineGrid")
def affine_grid(step: OnnxNode) -> Operand:
    """The specification's own definition fails for a batch of one."""
    theta, (samples, _, *sizes), corners = step[0], step.required(1), step.flag("align_corners")
    if theta.shape != (samples, len(sizes), len(sizes) + 1) or min(sizes) < 1:
        raise ValueError("its matrices do not fit its size")
    if corners and 1 in sizes:
        raise NoRule("runtimes differ on where the corners of an axis of one entry lie")
    step.require_room((samples, *sizes, len(sizes) + 1))
    axes = [(2 * torch.arange(n).double() + 1 - n) / (n - corners) for n in sizes]
    places = torch.meshgrid(*axes, indexing="ij")[::-1]
    points = Const(torch.stack([*places, torch.ones_like(places[0])], -1).flatten(0, -2))
    return step.b.reshape(step.b.matmul(points, step.b.swap_last(theta)), (samples, *sizes, len(sizes)))


@converts("Compress")
def compress(step: OnnxNode) -> Operand:
    if not isinstance(step[1], Const):
        raise NoRule("its condition depends on the input, so it jumps", "unbounded")
    x, axis = (step[0], step.axis()) if "axis" in step.given else (step.b.reshape(step[0], (-1,)), 0)
    index = step.tensor(1).nonzero().flatten()
    return step.b.move("gather", lambda tensor: _along_axis(axis, tensor, index.to(tensor.device)), x)


@converts("ReverseSequence")
def reverse_sequence(step: OnnxNode) -> Operand:
    x, time = step[0], step.choice("time_axis", (0, 1))
    step.choice("batch_axis", (1 - time,))
    lengths, places = step.tensor(1), torch.arange(x.shape[time])[:, None]
    index = torch.where(places < lengths, lengths - 1 - places, places).movedim(0, time)
    index = index.reshape(*index.shape, *[1] * (step.rank - 2)).expand(x.shape)
    return step.b.move("reverse", lambda tensor: tensor.gather(time, index.to(tensor.device)), x)
