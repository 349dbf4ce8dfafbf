"""Bounds for layers whose place in a computation is not known. They hold at every input size."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.graph import Choices, ConvGeometry, StoredLayer
from lipcheck.ops.base import largest
from lipcheck.proof.absolute import sums_exactly
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.rounding import error_of, float_above, root, times
from lipcheck.spectral import Bound, dense_norm, size_free_conv_norm


def replay_layer(layer: StoredLayer, weight: Tensor, norm: Norm, choices: Choices) -> Bound:
    """`weight` is the layer's, which the caller reads so that it is read once. Raises Unproved."""
    if norm is not L2:
        bound = _by_absolute_sums(layer, weight, norm)
    elif layer.op.startswith("conv"):
        bound = size_free_conv_norm(weight, layer.geometry, choices)
    else:
        bound = dense_norm(weight, choices)
    return Bound(bound.upper * (1 + layer.error), bound.method)


def absolute_sum(layer: StoredLayer, weight: Tensor, norm: Norm) -> tuple[float, float]:
    """The largest absolute row or column sum, and its relative error.

    A bare kernel or matrix may be transposed, so both readings count.
    """
    geometry, is_conv = layer.geometry, layer.op.startswith("conv")
    sizes = weight.abs().sum(tuple(range(2, weight.dim())), dtype=torch.float64) if is_conv else weight.abs()
    rows, columns = (largest(sizes.sum(axis, dtype=torch.float64)) for axis in (-1, -2))
    flipped = layer.op == "embedding" or bool(geometry and geometry.transposed)
    either = (is_conv and not geometry) or not layer.oriented
    top = max(rows, columns) if either else rows if (norm is LINF) != flipped else columns
    return top, 0.0 if sums_exactly(weight, top) else error_of(weight.numel())


def under_padding(upper: float, geometry: ConvGeometry, norm: Norm) -> float:
    """From a kernel's bound at every size under zero padding, its bound under this geometry's.

    Padding P that makes at most c copies of an entry has |P| <= c in l1, sqrt(c) in l2 and 1 in l-infinity.
    """
    copies = math.prod(1 + sum(padding) for padding in geometry.padding)
    return float_above(times(upper, 1 if norm is LINF else root(copies) if norm is L2 else copies))


def _by_absolute_sums(layer: StoredLayer, weight: Tensor, norm: Norm) -> Bound:
    (top, error), geometry = absolute_sum(layer, weight, norm), layer.geometry
    if geometry and geometry.padding_mode != "zeros" and norm is not LINF:
        copies = math.prod(1 + sum(padding) for padding in geometry.padding)
        top, error = top * copies, error_of(weight.numel())
    return Bound(top * (1 + error), "absolute sums")
