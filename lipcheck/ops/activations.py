"""The catalogue of functions of one variable. Each entry gives f, f' and where f' changes direction."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from lipcheck.graph.box import TINY, Box, exact
from lipcheck.ops.curves import REALS, Curve, Function, Wave

INF = math.inf
UNIT_SLOPES = (0.0, 1.0)


def smooth(name: str, fn: Function, slope: Function, *bends: float, **facts: object) -> Curve:
    """A differentiable function whose slope changes direction only at `bends`."""
    return Curve(name, fn, bends, (slope,) * (len(bends) + 1), **facts)  # type: ignore[arg-type]


def _settled(slope: Function) -> Function:
    """For a slope that equals its limit in float64 long before 1e4, where the formula would give inf * 0."""
    return lambda x: slope(x.clamp(-1e4, 1e4))


def _bell(x: Tensor) -> Tensor:
    return x.sigmoid() * (-x).sigmoid()


def _sech_squared(x: Tensor) -> Tensor:
    return 4 * _bell(2 * x)


def _softplus(x: Tensor) -> Tensor:
    return -functional.logsigmoid(-x)


def _gelu_slope(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2 + x * torch.exp(-x * x / 2) / math.sqrt(math.tau)


def _mish_slope(x: Tensor) -> Tensor:
    return _softplus(x).tanh() + x * _sech_squared(_softplus(x)) * x.sigmoid()


def _root_between(fn: Function, lo: float, hi: float) -> float:
    """The one point where fn changes sign. An error of 1e-10 in an extremum's place is 1e-20 in its value."""
    for _ in range(4):
        grid = torch.linspace(lo, hi, 1025, dtype=torch.float64)
        signs = fn(grid) > 0
        after = int((signs != signs[0]).int().argmax())
        lo, hi = grid[after - 1].item(), grid[after].item()
    return lo


def cubic_gate(cubic: float, beta: float = 1.0, name: str = "gelu_tanh") -> Curve:
    """x sigmoid(u + cubic u^3) with u = beta x: SiLU at cubic = 0, and the tanh form of GELU at 0.0176.

    For beta > 0 and cubic in [0, 0.05], f' - 1/2 is odd and has one extremum on each side.
    """

    def slope(u: Tensor) -> Tensor:
        inner = u + cubic * u**3
        return inner.sigmoid() + (u + 3 * cubic * u**3) * _bell(inner)

    def curvature_sign(u: Tensor) -> Tensor:
        inner, rate = u + cubic * u**3, 1 + 3 * cubic * u**2
        return 2 * rate + 6 * cubic * u**2 - u * rate**2 * torch.tanh(inner / 2)

    def fn(x: Tensor) -> Tensor:
        u = beta * x
        return x * torch.sigmoid(u + cubic * u**3 if cubic else u)

    bend, turn = _root_between(curvature_sign, 1.0, 4.0) / beta, _root_between(slope, -2.0, 0.0) / beta
    floor = fn(exact(turn)).item() * (1 + 1e-9)
    steady = _settled(slope)
    return smooth(name, fn, lambda x: steady(beta * x), -bend, bend, turns=(turn,), span=(floor, INF))


def hard_gate(slope: float = 1 / 6, offset: float = 0.5) -> Curve:
    """x clip(slope x + offset, 0, 1) for slope > 0: a parabola between two straight lines."""
    start, end = -offset / slope, (1 - offset) / slope
    return Curve(
        "hardswish",
        lambda x: x * (slope * x + offset).clamp(0, 1),
        (start, end),
        (0.0, lambda x: 2 * slope * x + offset, 1.0),
        turns=(start, start / 2, end),
        span=(min(-offset * offset / slope / 4, end) * (1 + 1e-9), INF),
        slope_span=(-0.5, 1.5) if offset == 0.5 else REALS,
    )


def leaky_relu(slope: float | Tensor, name: str = "leaky_relu") -> Curve:
    """Also PReLU and RReLU: `slope` may be a tensor that broadcasts to x."""
    slopes = exact(slope)

    def fn(x: Tensor) -> Tensor:
        return torch.where(x > 0, x, x * slopes.to(x))

    return Curve(name, fn, (0.0,), (slopes, 1.0), turns=(0.0,), noise=TINY, homogeneous=True)


def clip(lo: float | Tensor = -INF, hi: float | Tensor = INF, name: str = "clip") -> Curve:
    """min(max(x, lo), hi). The limits may be tensors that broadcast to x."""
    top = exact(hi)
    bottom = exact(lo).minimum(top)
    if bottom.numel() == top.numel() == 1 and bottom.item() == 0 and top.item() == INF:
        return RELU
    return Curve(
        name,
        lambda x: x.clamp(bottom.to(x), top.to(x)),
        (bottom, top),
        (0.0, 1.0, 0.0),
        span=(bottom.min().item(), top.max().item()),
        noise=0.0,
        homogeneous=all(bool(((limit == 0) | limit.isinf()).all()) for limit in (bottom, top)),
        parameters={"lo": bottom, "hi": top},
    )


def hard_sigmoid(slope: float = 1 / 6, offset: float = 0.5) -> Curve:
    start, end = sorted((-offset / slope, (1 - offset) / slope)) if slope else (0.0, 0.0)
    # The knots are rounded, so the pieces around them allow both slopes.
    spare = 1e-12 * max(abs(start), abs(end))
    knots = (start - spare, start + spare, end - spare, end + spare)
    # A formula gets the allowance for rounding that 1/6 needs.
    sloped = partial(torch.full_like, fill_value=slope)
    either = Box.of(min(slope, 0.0), max(slope, 0.0)).widened()
    return Curve(
        "hard_sigmoid",
        lambda x: (slope * x + offset).clamp(0, 1),
        knots,
        (0.0, either, sloped, either, 0.0),
        span=(0.0, 1.0),
        parameters={"slope": slope, "offset": offset},
    )


def elu(alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0, name: str = "elu") -> Curve:
    """scale * (x if x > 0 else alpha (exp(input_scale x) - 1)), which covers SELU and CELU."""

    def fn(x: Tensor) -> Tensor:
        return scale * torch.where(x > 0, x, alpha * torch.expm1(input_scale * x.clamp(max=0)))

    rate = scale * alpha * input_scale
    gentle = (
        scale == 1
        and input_scale > 0
        and 0 <= alpha * input_scale <= 1
        and (input_scale == 1 or name == "celu")
    )
    rising = (0.0, INF) if min(rate, scale) >= 0 else REALS
    pieces = (lambda x: rate * torch.exp(input_scale * x), scale)
    return Curve(name, fn, (0.0,), pieces, turns=(0.0,), slope_span=UNIT_SLOPES if gentle else rising)


def celu(alpha: float = 1.0) -> Curve:
    return elu(alpha, 1.0, 1 / alpha, "celu")


def softplus(beta: float = 1.0) -> Curve:
    """The ideal function. Torch's version jumps by log(1 + exp(-threshold)) / beta at its threshold."""
    span = (0.0, INF) if beta > 0 else (-INF, 0.0)
    return smooth(
        "softplus",
        lambda x: _softplus(beta * x) / beta,
        lambda x: torch.sigmoid(beta * x),
        span=span,
        slope_span=UNIT_SLOPES,
        parameters={"beta": beta},
    )


def soft_shrink(width: float = 0.5) -> Curve:
    return Curve("soft_shrink", lambda x: x - x.clamp(-width, width), (-width, width), (1.0, 0.0, 1.0))


@cache
def power(exponent: float) -> Curve:
    """x ** exponent, for squares, roots and reciprocals. It needs x >= 0 unless the exponent is whole."""
    whole = float(exponent).is_integer()
    names = {2: "square", 0.5: "sqrt", -1: "reciprocal", -0.5: "rsqrt"}

    def side(sign: float) -> Function:
        # At a knot of 0 the formula must keep to its own side of the pole.
        return lambda x: exponent * x.abs().copysign(exact(sign)) ** (exponent - 1)

    return Curve(
        names.get(exponent, "pow"),
        lambda x: x**exponent,
        (0.0,),
        (side(-1.0), side(1.0)) if exponent else (0.0, 0.0),
        turns=(0.0,),
        span=REALS if whole and exponent % 2 else (0.0, INF),
        domain=REALS if whole else (0.0, INF),
        pole=0.0 if exponent < 0 else None,
        noise=TINY,
        parameters={"exponent": exponent},
    )


RELU = Curve("relu", torch.relu, (0.0,), (0.0, 1.0), span=(0.0, INF), noise=0.0, homogeneous=True)
ABS = Curve("abs", torch.abs, (0.0,), (-1.0, 1.0), (0.0,), span=(0.0, INF), noise=0.0, homogeneous=True)
SIGMOID = smooth("sigmoid", torch.sigmoid, _bell, 0.0, span=(0.0, 1.0), slope_span=(0.0, 0.25), noise=TINY)
TANH = smooth("tanh", torch.tanh, _sech_squared, 0.0, span=(-1.0, 1.0), slope_span=UNIT_SLOPES, noise=TINY)
SOFTSIGN = smooth(
    "softsign",
    functional.softsign,
    lambda x: (1 + x.abs()) ** -2,
    0.0,
    span=(-1.0, 1.0),
    slope_span=UNIT_SLOPES,
)
LOG_SIGMOID = replace(softplus(-1.0), name="log_sigmoid")
TANH_SHRINK = smooth(
    "tanh_shrink", functional.tanhshrink, lambda x: x.tanh() ** 2, 0.0, slope_span=UNIT_SLOPES
)
SELU = elu(1.6732632423543772, 1.0507009873554805, name="selu")
SILU = replace(cubic_gate(0.0, name="silu"), fn=functional.silu)
GELU_TANH = cubic_gate(0.044715 * math.pi / 8, math.sqrt(8 / math.pi))
GELU = smooth(
    "gelu",
    functional.gelu,
    _settled(_gelu_slope),
    -math.sqrt(2),
    math.sqrt(2),
    turns=(-0.7517915246935645,),
    span=(-0.17, INF),
)
MISH = smooth(
    "mish",
    functional.mish,
    _settled(_mish_slope),
    -2.256376396360794,
    1.490571179485428,
    turns=(-1.192431214515495,),
    span=(-0.309, INF),
)
HARDSWISH = hard_gate()
ERF = smooth("erf", torch.erf, lambda x: 2 / math.sqrt(math.pi) * torch.exp(-x * x), 0.0, span=(-1.0, 1.0))
EXP = smooth("exp", torch.exp, torch.exp, span=(0.0, INF), noise=TINY)
LOG = smooth("log", torch.log, torch.reciprocal, domain=(0.0, INF), pole=0.0)
LOG_GAMMA = smooth(
    "log_gamma", torch.lgamma, torch.digamma, turns=(1.4616321449683623,), domain=(0.0, INF), pole=0.0
)
SIN = Wave("sin", torch.sin, (), ())
COS = Wave("cos", torch.cos, (), (), phase=math.pi / 2)
TAN = smooth("tan", torch.tan, lambda x: x.cos() ** -2, 0.0, domain=(-1.5707, 1.5707))
ATAN = smooth(
    "atan", torch.atan, lambda x: 1 / (1 + x * x), 0.0, span=(-1.5708, 1.5708), slope_span=UNIT_SLOPES
)
ASIN = smooth("asin", torch.asin, lambda x: ((1 - x) * (1 + x)).rsqrt(), 0.0, domain=(-1.0, 1.0))
ACOS = smooth("acos", torch.acos, lambda x: -((1 - x) * (1 + x)).rsqrt(), 0.0, domain=(-1.0, 1.0))
SINH = smooth("sinh", torch.sinh, torch.cosh, 0.0)
COSH = smooth("cosh", torch.cosh, torch.sinh, turns=(0.0,), span=(1.0, INF))
ASINH = smooth("asinh", torch.asinh, lambda x: 1 / x.hypot(exact(1.0)), 0.0, slope_span=UNIT_SLOPES)
ACOSH = smooth("acosh", torch.acosh, lambda x: (x - 1).rsqrt() * (x + 1).rsqrt(), domain=(1.0, INF))
ATANH = smooth("atanh", torch.atanh, lambda x: 1 / ((1 - x) * (1 + x)), 0.0, domain=(-1.0, 1.0))
