"""The operators of a backward pass that the model runs itself. Each multiplies a gradient by a Jacobian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lipcheck.formats.pytorch.converters import pooling, views  # noqa: F401
from lipcheck.formats.pytorch.converters.arithmetic import scaled
from lipcheck.formats.pytorch.converters.elementwise import softplus
from lipcheck.formats.pytorch.converters.layers import Sizes, convolution
from lipcheck.formats.pytorch.converters.table import (
    Converter,
    Emitter,
    NoRule,
    converter_named,
    converts,
    fixed,
    fixed_tensor,
    per_axis,
    real,
)
from lipcheck.formats.scatter import scattered
from lipcheck.graph import Const, Value
from lipcheck.ops import Copying, Curve, Operand, Resample, activations, slopes
from lipcheck.ops.pooling import Sparse

aten = torch.ops.aten


def _times(curve: Curve, b: Emitter, gradient: Operand, x: Operand) -> Operand:
    return b.mul(gradient, b.activation(curve, x))


converts("silu_backward")(partial(_times, slopes.SILU))
converts("mish_backward")(partial(_times, slopes.MISH))


@converts("gelu_backward")
def gelu(b: Emitter, gradient: Operand, x: Operand, approximate: str) -> Operand:
    return _times(slopes.GELU_TANH if approximate == "tanh" else slopes.GELU, b, gradient, x)


@converts("softplus_backward")
def softplus_slope(
    b: Emitter, gradient: Operand, x: Operand, beta: float, threshold: float
) -> Operand | None:
    if softplus(b, real(0.0), beta, threshold) is None:
        return None
    return _times(slopes.SOFTPLUS, b, gradient, scaled(b, x, beta))


@converts("log_sigmoid_backward")
def log_sigmoid(b: Emitter, gradient: Operand, x: Operand, _: Operand) -> Operand:
    return _times(activations.SIGMOID, b, gradient, b.neg(x))


@converts("tanh_backward")
def tanh(b: Emitter, gradient: Operand, y: Operand) -> Operand:
    return b.mul(gradient, b.sub(real(1.0), b.mul(y, y)))


@converts("sigmoid_backward")
def sigmoid(b: Emitter, gradient: Operand, y: Operand) -> Operand:
    """y (1 - y) = 1/4 - (y - 1/2)^2, which reads y once, and so keeps its range."""
    centred = b.sub(y, real(0.5))
    return b.mul(gradient, b.sub(real(0.25), b.mul(centred, centred)))


@converts("elu_backward")
def elu(
    b: Emitter, gradient: Operand, alpha: float, scale: float, rate: float, is_result: bool, x: Operand
) -> Operand | None:
    """The slope is `scale` above 0, and starts at scale * alpha * rate below. Unless those meet, it jumps.

    CELU's rate is the reciprocal of its alpha in float32, which is how a kernel takes it. In float64 the
    two can differ, and then the slope does jump.
    """
    taken = torch.tensor(alpha, dtype=torch.promote_types(b.results[0].dtype, torch.float32)).item()
    if not taken or rate not in (1 / alpha, 1 / taken) or (is_result and scale <= 0):
        return None
    below = scaled(b, b.extremum("min", x, real(0.0)), rate)
    slope = b.add(below, real(scale)) if is_result else scaled(b, b.activation(activations.EXP, below), scale)
    return b.mul(gradient, slope)


def _switched(label: str, b: Emitter, x: Operand, level: float, above: Operand, below: Operand) -> Operand:
    """It jumps, unless a rewrite finds that the sides meet, as in the gradient of a squared ReLU."""
    if isinstance(x, Const):
        return b.where(x.tensor > level, above, below)
    mask = b.compare(label, "gt", x, Const(torch.tensor(level, dtype=b.dtypes[x])), written=float(level))
    assert isinstance(mask, Value)
    return b.select(label, mask, above, below)


@converts("threshold_backward")
def threshold(b: Emitter, gradient: Operand, x: Operand, level: float) -> Operand:
    return _switched("threshold_backward", b, x, level, gradient, real(0.0))


@converts("leaky_relu_backward")
def leaky_relu(b: Emitter, gradient: Operand, x: Operand, slope: float, is_result: bool) -> Operand:
    return _switched("leaky_relu_backward", b, x, 0.0, gradient, scaled(b, gradient, slope))


@converts("_softmax_backward_data")
def softmax(b: Emitter, gradient: Operand, y: Operand, dim: int, _: torch.dtype) -> Operand:
    return b.mul(y, b.sub(gradient, b.reduce("sum", b.mul(gradient, y), [dim], keep=True)))


@converts("_log_softmax_backward_data")
def log_softmax(b: Emitter, gradient: Operand, y: Operand, dim: int, _: torch.dtype) -> Operand:
    return b.sub(gradient, _times(activations.EXP, b, b.reduce("sum", gradient, [dim], keep=True), y))


@converts("mse_loss_backward")
def mse_loss(b: Emitter, gradient: Operand, x: Operand, target: Operand, reduction: int) -> Operand:
    twice = scaled(b, b.mul(b.sub(x, target), gradient), 2)
    return b.div(twice, real(torch.Size(b.shape).numel())) if reduction == 1 else twice


def _into_zeros(operator: Callable[..., Any], b: Emitter, gradient: Operand, *place: Any) -> Operand:
    return b.move("pad", lambda tensor: operator(tensor, *place), gradient)


for _name in ("slice_backward", "select_backward", "diagonal_backward"):
    converts(_name)(partial(_into_zeros, getattr(aten, _name)))


@converts("convolution_backward")
def transposed_convolution(
    b: Emitter,
    gradient: Operand,
    x: Operand,
    weight: Operand,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> Operand | None:
    """For the input only. The transposed layer is padded at its end up to the input's size."""
    if not wanted[0]:
        return None
    rank, kernel = len(x.shape) - 2, fixed(weight, "kernel").shape[2:]
    geometry = (per_axis(each, rank) for each in (stride, padding, dilation))
    axes = zip(x.shape[2:], gradient.shape[2:], kernel, *geometry, strict=True)
    spare = [n + 2 * pad - gap * (taps - 1) - 1 - step * (m - 1) for n, m, taps, step, pad, gap in axes]
    if transposed and any(map(int.__ge__, per_axis(output_padding, rank), per_axis(stride, rank))):
        raise NoRule("its output padding is no less than its stride")
    return convolution(b, gradient, weight, None, stride, padding, dilation, not transposed, spare, groups)


@converts("native_batch_norm_backward")
def batch_norm(
    b: Emitter, gradient: Operand, x: Operand, weight: Operand | None, *rest: Any
) -> Operand | None:
    """For the input only, and with stored statistics."""
    _, variance, _, _, training, eps, wanted = rest
    if training or not wanted[0]:
        return None
    per_channel = partial(b.reshape, shape=(-1, *[1] * (len(x.shape) - 2)))
    deviation = Const((fixed_tensor(variance, "variance").double() + eps).sqrt())
    gradient = gradient if weight is None else b.mul(gradient, per_channel(weight))
    return b.div(gradient, per_channel(deviation))


def _transposed(forward: Converter, b: Emitter, gradient: Operand, shape: Sizes, *options: Any) -> Operand:
    """Converts the linear operator itself, apart from the graph, and applies the transpose of each node."""
    apart = Emitter()
    apart.results = [replace(b.results[0], shape=gradient.shape)]
    forward(apart, apart.input("x", shape), *options)
    for node in reversed(apart.nodes):
        if isinstance(op := node.op, Copying):
            zeros = Const(torch.zeros(node.inputs[0].shape))
            gradient = scattered(b, "add", zeros, op.index(zeros.shape), gradient)
        elif isinstance(op, Resample):
            for axis, taps in op.axes.items():
                flipped = taps.transposed()
                reach = (taps.size + taps.outputs) * flipped.index.shape[1]
                gradient = b.apply(Sparse({axis: flipped}, f"{op.label}_backward", reach), gradient)
        else:
            raise NoRule("lipcheck has no rule for this form of it")
    return gradient


def _like_input(forward: Converter, b: Emitter, gradient: Operand, x: Operand, *options: Any) -> Operand:
    return _transposed(forward, b, gradient, x.shape, *(options or [()]))


def _resized(
    forward: Converter, b: Emitter, gradient: Operand, size: Sizes, shape: Sizes, *rest: Any
) -> Operand:
    return _transposed(forward, b, gradient, shape, size, *rest)


for _rank, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("avg_pool", "_adaptive_avg_pool", "reflection_pad", "replication_pad"):
        converts(f"{_name}{_rank}d_backward")(partial(_like_input, converter_named(f"{_name}{_rank}d")))
    for _name in ("upsample_nearest", f"upsample_{_smooth}"):
        converts(f"{_name}{_rank}d_backward")(partial(_resized, converter_named(f"{_name}{_rank}d")))
