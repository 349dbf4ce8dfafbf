"""Functions of one tensor: activations, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from lipcheck.errors import ModelError
from lipcheck.formats.onnx.converters.arithmetic import require_no_wrapping
from lipcheck.formats.onnx.step import OnnxNode, converts
from lipcheck.graph import Const, Value
from lipcheck.ops import Curve, LogSoftmax, Operand, Softmax
from lipcheck.ops import activations as curves
from lipcheck.ops.builder import number

_FIXED = {
    "Abs": curves.ABS, "Acos": curves.ACOS, "Acosh": curves.ACOSH, "Asin": curves.ASIN, "Asinh": curves.ASINH,
    "Atan": curves.ATAN, "Atanh": curves.ATANH, "Cos": curves.COS, "Cosh": curves.COSH, "Erf": curves.ERF,
    "Exp": curves.EXP, "HardSwish": curves.HARDSWISH, "Log": curves.LOG, "Mish": curves.MISH,
    "Reciprocal": curves.power(-1), "Relu": curves.RELU, "Sigmoid": curves.SIGMOID, "Sin": curves.SIN,
    "Sinh": curves.SINH, "Softplus": curves.softplus(), "Softsign": curves.SOFTSIGN,
    "Sqrt": curves.power(0.5), "Tan": curves.TAN, "Tanh": curves.TANH,
}  # fmt: skip
_GELUS = {"none": curves.GELU, "tanh": curves.GELU_TANH}
_WITH_ATTRIBUTES: dict[str, Callable[[OnnxNode], Curve]] = {
    "Celu": lambda step: curves.celu(step.attr("alpha")),
    "Elu": lambda step: curves.elu(step.attr("alpha")),
    "Gelu": lambda step: _GELUS[step.choice("approximate", _GELUS)],
    "HardSigmoid": lambda step: curves.hard_sigmoid(step.attr("alpha"), step.attr("beta")),
    "LeakyRelu": lambda step: curves.leaky_relu(step.attr("alpha")),
    "Selu": lambda step: curves.elu(step.attr("alpha"), step.attr("gamma"), name="selu"),
}


@converts(*_FIXED, *_WITH_ATTRIBUTES)
def activation(step: OnnxNode) -> Operand:
    if not all(math.isfinite(attribute.f) for attribute in step.node.attribute):
        raise ValueError("an attribute is not finite")
    if step.op == "Abs":
        require_no_wrapping(step)
    return step.b.activation(_FIXED.get(step.op) or _WITH_ATTRIBUTES[step.op](step), step[0])


@converts("Expm1")
def expm1(step: OnnxNode) -> Operand:
    return step.b.activation(curves.smooth("expm1", torch.expm1, torch.exp, span=(-1.0, math.inf)), step[0])


@converts("Log1p")
def log1p(step: OnnxNode) -> Operand:
    return step.b.activation(curves.LOG, step.b.add(step[0], number(1.0)))


@converts("Swish")
def swish(step: OnnxNode) -> Operand:
    """x sigmoid(a x) is x / 2 at a = 0, and the mirror image of a SiLU for a < 0."""
    x, alpha, b = step[0], step.attr("alpha"), step.b
    if alpha == 0:
        return b.mul(x, number(0.5))
    curve = curves.SILU if abs(alpha) == 1 else curves.cubic_gate(0.0, abs(alpha), "silu")
    return b.activation(curve, x) if alpha > 0 else b.neg(b.activation(curve, b.neg(x)))


@converts("Clip")
def clip(step: OnnxNode) -> Operand:
    x = step[0]
    if any(isinstance(step.get(place), Value) for place in (1, 2)):
        for label, limit in (("max", step.get(1)), ("min", step.get(2))):
            x = step.b.extremum(label, x, limit) if limit else x
        return x
    (lo,), (hi,) = step.numbers(1, "min") or [-math.inf], step.numbers(2, "max") or [math.inf]
    return step.b.activation(curves.clip(lo, hi), x)


@converts("PRelu")
def prelu(step: OnnxNode) -> Operand:
    x, slope, b = step[0], step[1], step.b
    if step.version < 7 and len(slope.shape) == 1:
        slope = b.reshape(slope, (-1, *[1] * (step.rank - 2)))
    if not isinstance(slope, Const):
        return b.add(b.activation(curves.RELU, x), b.mul(slope, b.activation(curves.clip(hi=0.0), x)))
    if not slope.tensor.isfinite().all():
        raise ModelError(
            f"'{step.node.input[1]}' of '{b.name}' holds NaN or infinite values. Use an earlier checkpoint."
        )
    return b.activation(curves.leaky_relu(slope.tensor, "prelu"), b.expand(x, slope.shape))


@converts("Shrink")
def shrink(step: OnnxNode) -> Operand:
    width, bias = step.attr("lambd"), step.attr("bias")
    if width == bias >= 0:
        return step.b.activation(curves.soft_shrink(width), step[0])
    return step.jump(lambda x: torch.where(x < -width, x + bias, (x - bias) * (x > width)), step[0])


@converts("ThresholdedRelu")
def thresholded_relu(step: OnnxNode) -> Operand:
    alpha = step.attr("alpha")
    return step.jump(lambda x: x * (x > alpha), step[0]) if alpha else step.b.activation(curves.RELU, step[0])


def softmax_axes(step: OnnxNode) -> tuple[int, ...]:
    """Before opset 13, everything from the axis on is one vector."""
    axis = step.axis()
    return (axis,) if step.version >= 13 else tuple(range(axis, step.rank))


@converts("Softmax", "LogSoftmax")
def softmax(step: OnnxNode) -> Operand:
    return step.b.apply((Softmax if step.op == "Softmax" else LogSoftmax)(softmax_axes(step)), step[0])
