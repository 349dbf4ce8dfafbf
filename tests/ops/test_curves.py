import math

import pytest
import torch
from torch.nn import functional as F

from lipcheck.ops import EVERYTHING, Box, NoBound
from lipcheck.ops import activations as A
from lipcheck.ops import slopes as S

aten = torch.ops.aten


def backward(operator, **options):
    return lambda x: operator(torch.ones_like(x), x, **options)


# The curve, torch's own version of it, and the range of its slopes, solved to 8 digits and rounded outward.
GLOBAL = {
    "relu": (A.RELU, F.relu, 0, 1),
    "relu6": (A.clip(0, 6), F.relu6, 0, 1),
    "tanh": (A.TANH, torch.tanh, 0, 1),
    "softsign": (A.SOFTSIGN, F.softsign, 0, 1),
    "log_sigmoid": (A.LOG_SIGMOID, F.logsigmoid, 0, 1),
    "soft_shrink": (A.soft_shrink(0.5), F.softshrink, 0, 1),
    "tanh_shrink": (A.TANH_SHRINK, F.tanhshrink, 0, 1),
    "softplus": (A.softplus(3.0), lambda x: F.softplus(x, 3.0, 500), 0, 1),
    "leaky": (A.leaky_relu(-2.0), lambda x: F.leaky_relu(x, -2.0), -2, 1),
    "elu": (A.elu(2.5), lambda x: F.elu(x, 2.5), 0, 2.5),
    "negative_elu": (A.elu(-0.5), lambda x: F.elu(x, -0.5), -0.5, 1),
    "selu": (A.SELU, F.selu, 0, 1.75809935),
    "celu": (A.celu(0.3), lambda x: F.celu(x, 0.3), 0, 1),
    "gelu": (A.GELU, F.gelu, -0.12890415, 1.12890415),
    "gelu_tanh": (A.GELU_TANH, lambda x: F.gelu(x, approximate="tanh"), -0.12899307, 1.12899307),
    "silu": (A.SILU, F.silu, -0.09983933, 1.09983933),
    "mish": (A.MISH, F.mish, -0.11252613, 1.08849817),
    "silu_slope": (S.SILU, backward(aten.silu_backward), -0.03691438, 0.5),
    "gelu_slope": (S.GELU, backward(aten.gelu_backward), -0.10798194, 0.79788457),
    "gelu_tanh_slope": (
        S.GELU_TANH,
        backward(aten.gelu_backward, approximate="tanh"),
        -0.10791352,
        0.79788457,
    ),
    "mish_slope": (S.MISH, backward(aten.mish_backward), -0.05903336, 0.64420464),
    "hardswish": (A.HARDSWISH, F.hardswish, -0.5, 1.5),
    "sigmoid": (A.SIGMOID, torch.sigmoid, 0, 0.25),
    "hard_sigmoid": (A.hard_sigmoid(), F.hardsigmoid, 0, 1 / 6),
    "abs": (A.ABS, torch.abs, -1, 1),
    "sin": (A.SIN, torch.sin, -1, 1),
    "cos": (A.COS, torch.cos, -1, 1),
    "erf": (A.ERF, torch.erf, 0, 1.12837917),
    "atan": (A.ATAN, torch.atan, 0, 1),
    "asinh": (A.ASINH, torch.asinh, 0, 1),
}

# Curves with no global constant, and a range on which they have one.
LOCAL = {
    "square": (A.power(2), torch.square, -6, 6),
    "cube": (A.power(3), lambda x: x**3, -6, 6),
    "sqrt": (A.power(0.5), torch.sqrt, 0.01, 6),
    "reciprocal": (A.power(-1), torch.reciprocal, 0.01, 6),
    "negative_reciprocal": (A.power(-1), torch.reciprocal, -6, -0.01),
    "inverse_square": (A.power(-2), lambda x: x**-2, -6, -0.01),
    "exp": (A.EXP, torch.exp, -6, 6),
    "log": (A.LOG, torch.log, 0.01, 6),
    "log_gamma": (A.LOG_GAMMA, torch.lgamma, 0.01, 6),
    "negative_celu": (A.celu(-1.0), lambda x: F.celu(x, -1.0), -6, 6),
    "tan": (A.TAN, torch.tan, -1.5, 1.5),
    "asin": (A.ASIN, torch.asin, -0.99, 0.99),
    "acos": (A.ACOS, torch.acos, -0.99, 0.99),
    "sinh": (A.SINH, torch.sinh, -6, 6),
    "cosh": (A.COSH, torch.cosh, -6, 6),
    "acosh": (A.ACOSH, torch.acosh, 1.01, 6),
    "atanh": (A.ATANH, torch.atanh, -0.99, 0.99),
}


@pytest.mark.parametrize("name", GLOBAL)
def test_global_slopes_are_the_published_ones(name):
    curve, _, lo, hi = GLOBAL[name]
    slopes = curve.slopes(EVERYTHING)
    assert (slopes.lo.item(), slopes.hi.item()) == pytest.approx((lo, hi), abs=1.1e-8)


@pytest.mark.parametrize("name", [*GLOBAL, *LOCAL])
def test_values_and_slopes_on_intervals_hold_and_are_tight(name):
    curve, reference, start, end = LOCAL.get(name) or (*GLOBAL[name][:2], -7, 7)
    draws = torch.rand(2, 60, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    lo, hi = (start + (end - start) * draws).sort(0).values
    grid = torch.lerp(lo, hi, torch.linspace(0, 1, 4001, dtype=torch.float64)[:, None])
    outputs = reference(grid)
    secants = outputs.diff(dim=0) / grid.diff(dim=0)
    torch.testing.assert_close(curve.fn(grid), outputs, rtol=1e-7, atol=1e-7)
    for box, seen, noise in [
        (curve.values(Box(lo, hi)), outputs, 1e-12),
        (curve.slopes(Box(lo, hi)), secants, 1e-7),
    ]:
        assert (box.lo - noise <= seen).all() and (seen <= box.hi + noise).all()
        torch.testing.assert_close(box.hi.expand(60), seen.amax(0), rtol=0.2, atol=0.01)
        torch.testing.assert_close(box.lo.expand(60), seen.amin(0), rtol=0.2, atol=0.01)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "mish"])
def test_extrema_are_placed_to_full_precision(name):
    curve, reference, *_ = GLOBAL[name]
    for place, order in [*((knot, 2) for knot in curve.knots), *((turn, 1) for turn in curve.turns)]:
        x = torch.tensor(place, dtype=torch.float64, requires_grad=True)
        y = reference(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y, x, create_graph=True)
        assert abs(y.item()) < 1e-8


@pytest.mark.parametrize("name", LOCAL)
def test_curves_without_a_global_constant_never_claim_one(name):
    try:
        steepest = LOCAL[name][0].slopes(EVERYTHING).magnitude.item()
    except NoBound:
        steepest = math.inf
    assert steepest == math.inf


def test_a_range_that_touches_a_pole_or_a_vertical_tangent_has_no_constant():
    assert A.power(0.5).slopes(Box.of(0.0, 1.0)).hi == math.inf
    for curve in (A.power(-1), A.LOG):
        with pytest.raises(NoBound):
            curve.slopes(Box.of(0.0, 1.0))
