"""Reductions, running sums and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.formats.onnx.tensors import is_integer
from lipcheck.graph import Const
from lipcheck.ops import Builder, Length, LogSumExp, Operand, Resample, Sort, Taps, activations

Axes = tuple[int, ...]


def _sum(b: Builder, x: Operand, axes: Axes) -> Operand:
    return b.reduce("sum", x, axes, keep=True)


def _product(b: Builder, x: Operand, axes: Axes) -> Operand:
    if not isinstance(x, Const):
        raise NoRule("there is no rule for a product over an axis")
    tensor = x.tensor
    for axis in axes:
        tensor = (tensor.double() if tensor.is_floating_point() else tensor).prod(axis, keepdim=True)
    return Const(tensor)


_REDUCTIONS: dict[str, Callable[[Builder, Operand, Axes], Operand]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda b, x, axes: b.reduce("mean", x, axes, keep=True),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes, keep=True),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes, keep=True),
    "ReduceProd": _product,
    "ReduceL1": lambda b, x, axes: _sum(b, b.activation(activations.ABS, x), axes),
    "ReduceL2": lambda b, x, axes: b.apply(Length(axes), x) if axes else b.activation(activations.ABS, x),
    "ReduceLogSum": lambda b, x, axes: b.activation(activations.LOG, _sum(b, x, axes)),
    "ReduceLogSumExp": lambda b, x, axes: b.apply(LogSumExp(axes), x) if axes else x,
    "ReduceSumSquare": lambda b, x, axes: _sum(b, b.mul(x, x), axes),
}


def reduced_axes(step: OnnxNode) -> Axes:
    given = step.numbers(1, "axes") or (() if step.flag("noop_with_empty_axes") else range(step.rank))
    return tuple(sorted({step.axis(axis) for axis in given}))


@converts(*_REDUCTIONS)
def reduction(step: OnnxNode) -> Operand:
    x, entry = step[0], step.entry(0)
    axes = reduced_axes(step)
    if not math.prod(x.shape):
        raise NoRule("it reduces an empty tensor")
    if (
        is_integer(entry.dtype)
        and entry.values
        and step.op in ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
    ):
        raise NoRule("its result is rounded to an integer", "unbounded")
    x = x.map(torch.Tensor.long) if isinstance(x, Const) and x.tensor.dtype == torch.bool else x
    y = _REDUCTIONS[step.op](step.b, x, axes)
    return (
        y
        if step.flag("keepdims")
        else step.b.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])
    )


@converts("CumSum")
def cumulative_sum(step: OnnxNode) -> Operand:
    x, axis = step[0], step.axis(step.required(1)[0])
    size = x.shape[axis]
    step.require_room((size, size, 4))
    matrix = torch.ones(size, size, dtype=torch.float64).tril(-step.flag("exclusive"))
    return step.b.apply(
        Resample({axis: Taps.of_matrix(matrix.T if step.flag("reverse") else matrix)}, "cumsum"), x
    )


@converts("TopK")
def top_k(step: OnnxNode) -> tuple[Operand, Operand]:
    x, axis, (k,) = step[0], step.axis(), step.required(1, "k")
    largest = step.flag("largest", default=True)
    if not step.flag("sorted", default=True):
        raise NoRule("the order of its outputs is not defined")
    ordered = step.b.apply(Sort((axis,), descending=largest), x)
    values = step.b.move("slice", lambda tensor: tensor.narrow(axis, 0, k), ordered)

    def places(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, k)

    if not isinstance(x, Const):
        return values, step.b.ranking("TopK", x, axis, k, descending=largest)
    return values, step.jump(places, x, shape=values.shape)
