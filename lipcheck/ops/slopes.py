"""The derivatives of gated activations, as functions of their own, for a model that takes gradients.

Spelt out, each is a product with x, which has no constant. Each entry gives f', f'' and where f''' is 0.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck.ops import activations
from lipcheck.ops.activations import smooth
from lipcheck.ops.curves import Curve, Function


def _slope_of(curve: Curve, second: Function, *bends: float) -> Curve:
    """f' turns where f bends. Far out, f'' is 0 in float64, and its formula would give inf * 0."""
    first = curve.pieces[0]
    assert callable(first)
    name, turns = f"{curve.name}_slope", tuple(map(float, curve.knots))
    return smooth(name, first, lambda x: second(x.clamp(-1e4, 1e4)), *bends, turns=turns)


def _gate_curvature(x: Tensor, cubic: float = 0.0, beta: float = 1.0) -> Tensor:
    """Of x sigmoid(u + cubic u^3) with u = beta x."""
    u = beta * x
    inner, rate = u + cubic * u**3, 1 + 3 * cubic * u**2
    bell = inner.sigmoid() * (-inner).sigmoid()
    return beta * bell * (2 * rate + 6 * cubic * u**2 - u * rate**2 * torch.tanh(inner / 2))


def _gelu_curvature(x: Tensor) -> Tensor:
    return (2 - x * x) * torch.exp(-x * x / 2) / math.sqrt(math.tau)


def _gelu_tanh_curvature(x: Tensor) -> Tensor:
    return _gate_curvature(x, 0.044715 * math.pi / 8, math.sqrt(8 / math.pi))


def _mish_curvature(x: Tensor) -> Tensor:
    soft, gate = activations.softplus().fn(x), x.sigmoid()
    return gate / soft.cosh().square() * (2 + x * ((-x).sigmoid() - 2 * gate * soft.tanh()))


SOFTPLUS = replace(activations.SIGMOID, parameters={"jump": 2.1e-9})
"""Torch's version jumps to 1 at its threshold, which a radius allows for."""
SILU = _slope_of(activations.SILU, _gate_curvature, -3.435840993535111, 0.0, 3.435840993535111)
GELU = _slope_of(activations.GELU, _gelu_curvature, -2.0, 0.0, 2.0)
GELU_TANH = _slope_of(activations.GELU_TANH, _gelu_tanh_curvature, -2.013480724624258, 0.0, 2.013480724624258)
MISH = _slope_of(
    activations.MISH, _mish_curvature, -3.2673378465204044, -0.08793443131491421, 2.114842563020877
)
