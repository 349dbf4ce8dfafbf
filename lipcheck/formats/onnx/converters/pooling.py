"""Pooling over sliding windows and over whole images."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from lipcheck.formats.onnx.converters.layers import from_first_window, per_axis, window_padding
from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.ops import Length, MaxPool, Operand, Resample, Taps, Window, activations


def _windows(step: OnnxNode) -> tuple[Operand, dict[int, Window]]:
    """The input from its first window on, and the window along each axis."""
    size = step[0].shape[2:]
    if not step.attr("kernel_shape"):
        raise ValueError("it has no kernel_shape")
    kernel, strides, dilations = (
        per_axis(step, name, len(size)) for name in ("kernel_shape", "strides", "dilations")
    )
    if step.attr("auto_pad").startswith("SAME") and max(dilations) > 1:
        raise NoRule("runtimes disagree on SAME padding for a dilated window; export it with explicit pads")
    axes = zip(kernel, strides, window_padding(step, size, kernel), dilations, strict=True)
    windows = [Window(*axis, ceil_mode=step.flag("ceil_mode")) for axis in axes]
    for window, length in zip(windows, size, strict=True):
        if window.outputs(length) < 1:
            raise ValueError("its window is larger than its input")
        step.require_room((window.outputs(length), window.kernel, 8))
    return from_first_window(step, step[0], kernel), dict(enumerate(windows, 2))


def _sums(step: OnnxNode) -> tuple[Operand, dict[int, Taps]]:
    x, windows = _windows(step)
    return x, {axis: Taps.sums(window, x.shape[axis]) for axis, window in windows.items()}


@converts("MaxPool")
def max_pool(step: OnnxNode) -> Operand:
    x, axes = _sums(step)
    if not all(taps.weight.any(1).all() for taps in axes.values()):
        raise NoRule("one of its windows lies wholly in the padding")
    return step.b.apply(MaxPool(axes), x)


@converts("AveragePool")
def average_pool(step: OnnxNode) -> Operand:
    (x, windows), counted = _windows(step), step.flag("count_include_pad")
    axes = {a: Taps.averages(window, x.shape[a], count_padding=counted) for a, window in windows.items()}
    return step.b.apply(Resample(axes, "avg_pool"), x)


def _spread(taps: Taps, axis: int, x: Tensor) -> Tensor:
    """Each window laid out along a new axis after this one, with zeros for the padding."""
    windows = x.index_select(axis, taps.index.flatten().to(x.device)).unflatten(axis, taps.index.shape)
    inside = taps.weight.reshape(*taps.index.shape, *[1] * (x.dim() - axis - 1)) != 0
    return windows.where(inside.to(x.device), 0.0)


@converts("LpPool")
def lp_pool(step: OnnxNode) -> Operand:
    (x, axes), b = _sums(step), step.b
    if step.choice("p", (1, 2)) == 1:
        return b.apply(Resample(axes, "sum_pool"), b.activation(activations.ABS, x))
    for axis, taps in axes.items():
        lengths = b.apply(Length((axis + 1,)), b.move("unfold", partial(_spread, taps, axis), x))
        x = b.reshape(lengths, lengths.shape[: axis + 1] + lengths.shape[axis + 2 :])
    return x


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(step: OnnxNode) -> Operand:
    return step.b.reduce("max" if "Max" in step.op else "mean", step[0], range(2, step.rank), keep=True)


@converts("GlobalLpPool")
def global_lp_pool(step: OnnxNode) -> Operand:
    axes = tuple(range(2, step.rank))
    if step.choice("p", (1, 2)) == 2 and axes:
        return step.b.apply(Length(axes), step[0])
    return step.b.reduce("sum", step.b.activation(activations.ABS, step[0]), axes, keep=True)
