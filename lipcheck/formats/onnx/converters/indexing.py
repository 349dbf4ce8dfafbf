"""Slices, gathers and scatters. Constant indices only copy entries, and computed ones jump."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.graph import Const, Shape
from lipcheck.ops import MaxPool, Operand, Resample, Taps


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
    """Lays the data and the updates end to end. Each output then copies one entry, or combines a few."""
    data, index, updates, b = step[0], step[1], step[2], step.b
    if not isinstance(index, Const):
        raise NoRule("its indices depend on the input, so it jumps", "unbounded")
    how, size = step.choice("reduction", ("none", "add", "max", "min"), "none"), math.prod(data.shape)
    pick, shape = _picker(step)
    if shape != updates.shape:
        raise ValueError("its updates do not fit its indices")
    targets = pick(torch.arange(size).reshape(data.shape), index.tensor).flatten()
    both = b.concat([b.reshape(data, (-1,)), b.reshape(updates, (-1,))], 0)
    taps = _contributions(step, targets, size)
    if how == "none":
        if taps.index.shape[1] > 2:
            raise NoRule("it writes one place twice, in an order that ONNX leaves open")
        last = taps.index.amax(1)
        result = b.move("scatter", lambda flat: flat.index_select(0, last.to(flat.device)), both)
    elif how == "min":
        result = b.neg(b.apply(MaxPool({0: taps}, "scatter_min"), b.neg(both)))
    else:
        result = b.apply(
            MaxPool({0: taps}, "scatter_max") if how == "max" else Resample({0: taps}, "scatter_add"), both
        )
    return b.reshape(result, data.shape)


def _contributions(step: OnnxNode, targets: Tensor, size: int) -> Taps:
    """For each output, its own entry of the data and every update that lands on it."""
    landing, order = torch.cat([torch.arange(size), targets]).sort(stable=True)
    counts = landing.bincount()
    shape = (size, int(counts.max()))
    step.require_room(shape)
    slots = (landing, torch.arange(len(landing)) - (counts.cumsum(0) - counts)[landing])
    weight = torch.zeros(shape, dtype=torch.float64).index_put(slots, torch.ones((), dtype=torch.float64))
    return Taps(torch.zeros(shape, dtype=torch.int64).index_put(slots, order), weight, len(landing))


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
