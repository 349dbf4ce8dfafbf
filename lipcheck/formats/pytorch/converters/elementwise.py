"""Activations and the other functions of one variable."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lipcheck.formats.pytorch.converters.arithmetic import Scalar, scaled
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, converts, fixed_tensor, real
from lipcheck.formats.pytorch.converters.views import narrow
from lipcheck.graph import Const
from lipcheck.ops import Curve, Operand
from lipcheck.ops import activations as curves

_SOFTPLUS_THRESHOLD = 20

_CURVES = {
    "relu": curves.RELU, "relu6": curves.clip(0.0, 6.0, "relu6"), "abs": curves.ABS, "selu": curves.SELU,
    "sigmoid": curves.SIGMOID, "tanh": curves.TANH, "silu": curves.SILU, "mish": curves.MISH,
    "hardswish": curves.HARDSWISH, "hardsigmoid": curves.hard_sigmoid(), "log_sigmoid": curves.LOG_SIGMOID,
    "log_sigmoid_forward": curves.LOG_SIGMOID, "erf": curves.ERF, "exp": curves.EXP, "log": curves.LOG,
    "sin": curves.SIN, "cos": curves.COS, "tan": curves.TAN, "asin": curves.ASIN, "acos": curves.ACOS,
    "atan": curves.ATAN, "sinh": curves.SINH, "cosh": curves.COSH, "asinh": curves.ASINH,
    "acosh": curves.ACOSH, "atanh": curves.ATANH, "sqrt": curves.power(0.5), "rsqrt": curves.power(-0.5),
    "reciprocal": curves.power(-1), "lgamma": curves.LOG_GAMMA,
}  # fmt: skip

_FAMILIES: dict[str, Callable[..., Curve]] = {
    "leaky_relu": curves.leaky_relu,
    "elu": curves.elu,
    "celu": curves.celu,
    "softshrink": curves.soft_shrink,
    "gelu": lambda approximate: curves.GELU_TANH if approximate == "tanh" else curves.GELU,
    "rrelu": lambda lower, upper, training, generator: curves.leaky_relu((lower + upper) / 2, "rrelu"),
}


def _apply(curve: Curve, b: Emitter, x: Operand) -> Operand:
    return b.activation(curve, x)


def _apply_family(family: Callable[..., Curve], b: Emitter, x: Operand, *args: Any, **kwargs: Any) -> Operand:
    return b.activation(family(*args, **kwargs), x)


for _name, _curve in _CURVES.items():
    converts(_name)(partial(_apply, _curve))
for _name, _family in _FAMILIES.items():
    converts(_name)(partial(_apply_family, _family))


@converts("_prelu_kernel")
def prelu(b: Emitter, x: Operand, slopes: Operand) -> Operand:
    return b.activation(curves.leaky_relu(fixed_tensor(slopes, "slope"), "prelu"), x)


@converts("softplus")
def softplus(b: Emitter, x: Operand, beta: float, threshold: float) -> Operand | None:
    if threshold < _SOFTPLUS_THRESHOLD:
        return None
    b.assume("Softplus is the ideal function, without the jump of 2e-9 / beta or less at torch's threshold.")
    return b.activation(curves.softplus(beta), x)


@converts("threshold")
def threshold(b: Emitter, x: Operand, level: float, value: float) -> Operand | None:
    return b.activation(curves.clip(lo=level, name="threshold"), x) if level == value else None


@converts("hardshrink")
def hardshrink(b: Emitter, x: Operand, width: float) -> Operand | None:
    return x if width <= 0 else None


@converts("glu")
def glu(b: Emitter, x: Operand, dim: int) -> Operand:
    half = x.shape[dim] // 2
    return b.mul(narrow(b, x, dim, 0, half), b.activation(curves.SIGMOID, narrow(b, x, dim, half, half)))


@converts("expm1")
def expm1(b: Emitter, x: Operand) -> Operand:
    return b.sub(b.activation(curves.EXP, x), real(1.0))


@converts("log1p")
def log1p(b: Emitter, x: Operand) -> Operand:
    return b.activation(curves.LOG, b.add(x, real(1.0)))


@converts("xlogy")
def xlogy(b: Emitter, x: Scalar, y: Scalar) -> Operand:
    """x log y. It differs only at y <= 0, where the logarithm has no bound."""
    if isinstance(y := real(y), Const) and not (y.tensor > 0).all():
        raise NoRule("it takes the logarithm of a constant that is not positive")
    return b.mul(real(x), b.activation(curves.LOG, y))


@converts("erfc")
def erfc(b: Emitter, x: Operand) -> Operand:
    return b.sub(real(1.0), b.activation(curves.ERF, x))


@converts("exp2")
def exp2(b: Emitter, x: Operand) -> Operand:
    return b.activation(curves.EXP, scaled(b, x, math.log(2)))


def _logarithm(base: float, b: Emitter, x: Operand) -> Operand:
    return b.div(b.activation(curves.LOG, x), real(math.log(base)))


converts("log2")(partial(_logarithm, 2))
converts("log10")(partial(_logarithm, 10))
