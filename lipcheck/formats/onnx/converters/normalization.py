"""Normalisation layers. A learned scale and shift become nodes of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from lipcheck.formats.onnx.step import Entry, OnnxNode, converts
from lipcheck.graph import Const
from lipcheck.ops import BatchNorm, Operand, Standardize, UnitLength, activations
from lipcheck.ops.builder import number
from lipcheck.ops.deviation import OverDeviation


def _epsilon(step: OnnxNode, default: float | None = None) -> float:
    epsilon = step.attr("epsilon", default)
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"its epsilon is {epsilon}")
    return epsilon


def _per_channel(step: OnnxNode, place: int, rank: int) -> Operand:
    shape = step[place].shape
    return step.b.reshape(step[place], (*shape, *[1] * (rank - 1 - len(shape))))


def _affine(step: OnnxNode, x: Operand, scale: Operand, shift: Operand | None) -> Operand:
    scaled = step.b.mul(x, scale)
    y = step.b.add(scaled, shift) if shift else scaled
    if y.shape != x.shape:
        raise ValueError("its scale or shift does not fit its input")
    return y


def _moments(step: OnnxNode, x: Operand, axes: Sequence[int]) -> tuple[Operand, Operand]:
    mean = step.b.reduce("mean", x, axes, keep=True)
    centred = step.b.sub(x, mean)
    return mean, step.b.reduce("mean", step.b.mul(centred, centred), axes, keep=True)


def _inverse_deviation(step: OnnxNode, variance: Operand) -> Operand:
    return step.b.activation(activations.power(-0.5), step.b.add(variance, number(_epsilon(step))))


@converts("BatchNormalization")
def batch_norm(step: OnnxNode) -> Operand | tuple[Operand, ...]:
    x, b = step[0], step.b
    gamma, beta, mean, var = parts = [_per_channel(step, place, step.rank) for place in range(1, 5)]
    if step.flag("training_mode", default=any(step.node.output[1:])):
        return _on_batch_statistics(step, gamma, beta)
    consts = [part for part in parts if isinstance(part, Const)]
    if len(consts) < 4:
        return _affine(step, b.sub(x, mean), b.mul(gamma, _inverse_deviation(step, var)), beta)
    if any(b.expand(x, part.shape).shape != x.shape for part in parts):
        raise ValueError("its statistics do not fit its input")
    return b.apply(BatchNorm(consts[0], consts[1], consts[2], consts[3], _epsilon(step)), x)


def _on_batch_statistics(step: OnnxNode, gamma: Operand, beta: Operand) -> tuple[Operand, ...]:
    x, b, momentum = step[0], step.b, step.attr("momentum")
    axes = (0, *range(1 + len(step[1].shape), step.rank))
    y = _affine(step, b.apply(Standardize(axes, _epsilon(step), True, "batch_norm"), x), gamma, beta)
    running = (
        b.add(b.mul(old, number(momentum)), b.mul(b.reshape(new, old.shape), number(1 - momentum)))
        for old, new in zip((step[3], step[4]), _moments(step, x, axes), strict=True)
    )
    return y, *running


@converts("InstanceNormalization")
def instance_norm(step: OnnxNode) -> Operand:
    if step.rank < 3:
        raise ValueError("its input has no spatial axis")
    y = step.b.apply(Standardize(tuple(range(2, step.rank)), _epsilon(step), True, "instance_norm"), step[0])
    return _affine(step, y, _per_channel(step, 1, step.rank), _per_channel(step, 2, step.rank))


@converts("GroupNormalization")
def group_norm(step: OnnxNode) -> Operand:
    """Opset 18 has a scale and shift for each group, and later ones for each channel."""
    x, b = step[0], step.b
    grouped = b.reshape(x, (x.shape[0], step.attr("num_groups"), -1))
    y = b.apply(Standardize((2,), _epsilon(step), True, "group_norm"), grouped)
    y = y if step.version < 21 else b.reshape(y, x.shape)
    return b.reshape(
        _affine(step, y, *(_per_channel(step, place, len(y.shape)) for place in (1, 2))), x.shape
    )


@converts("LayerNormalization")
def layer_norm(step: OnnxNode) -> Operand | tuple[Operand | Entry, ...]:
    axes = tuple(range(step.axis(), step.rank))
    y = _affine(
        step,
        step.b.apply(Standardize(axes, _epsilon(step), True, "layer_norm"), step[0]),
        step[1],
        step.get(2),
    )
    if not any(step.node.output[1:]):
        return y
    mean, variance = _moments(step, step[0], axes)
    return y, Entry(mean, TensorProto.FLOAT), Entry(_inverse_deviation(step, variance), TensorProto.FLOAT)


@converts("RMSNormalization")
def rms_norm(step: OnnxNode) -> Operand:
    op = Standardize(tuple(range(step.axis(), step.rank)), _epsilon(step), False, "rms_norm")
    return _affine(step, step.b.apply(op, step[0]), step[1], None)


@converts("LpNormalization")
def lp_norm(step: OnnxNode) -> Operand:
    x, b, axes = step[0], step.b, (step.axis(),)
    if step.choice("p", (1, 2)) == 2:
        return b.apply(UnitLength(axes, 0.0), x)
    return b.div(x, b.reduce("sum", b.activation(activations.ABS, x), axes, keep=True))


@converts("MeanVarianceNormalization")
def mean_variance_norm(step: OnnxNode) -> Operand:
    axes = tuple(sorted({step.axis(axis) for axis in step.attr("axes") or range(step.rank)}))
    return step.b.apply(OverDeviation(axes, _epsilon(step, 1e-9)), step[0])
