"""Dense layers, matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from lipcheck.formats.pytorch.converters.arithmetic import scaled
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, Padding, converts, fixed, per_axis
from lipcheck.formats.pytorch.converters.views import narrow
from lipcheck.graph import Const, ConvGeometry
from lipcheck.ops import Operand
from lipcheck.ops.inner import unknown_layer

Sizes = Sequence[int]

_LONGEST_SUBSTITUTION = 64
_INVERTED = "solve_triangular applies the inverse of its weights. Store that inverse in a dense layer"


@converts("linear")
def linear(b: Emitter, x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    if isinstance(weight, Const) and len(weight.shape) == 2 and isinstance(bias, Const | None):
        return b.dense(x, weight, bias)
    product = b.matmul(x, b.swap_last(weight) if len(weight.shape) > 1 else weight)
    return product if bias is None else b.add(product, bias)


@converts("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(b: Emitter, left: Operand, right: Operand) -> Operand:
    return b.matmul(left, right)


@converts("addmm", "baddbmm", "addmv", "_sparse_addmm")
def addmm(b: Emitter, bias: Operand, left: Operand, right: Operand, beta: float, alpha: float) -> Operand:
    if beta == alpha == 1 and len(right.shape) == 2:
        return linear(b, left, b.swap_last(right), bias)
    product = scaled(b, b.matmul(left, right), alpha)
    return b.add(product, scaled(b, bias, beta)) if beta else product


@converts("linalg_solve_triangular")
def solve_triangular(
    b: Emitter, matrix: Operand, x: Operand, upper: bool, left: bool, unitriangular: bool
) -> Operand:
    """By substitution, a row at a time, as an inverse would be rounded. A diagonal matrix only divides."""
    entries = fixed(matrix, "matrix").tensor
    if not left:
        return b.swap_last(
            solve_triangular(b, Const(entries.mT), b.swap_last(x), not upper, True, unitriangular)
        )
    diagonal = entries.diagonal(0, -2, -1)[..., None]
    diagonal = torch.ones_like(diagonal) if unitriangular else diagonal
    others, size = entries.triu(1) if upper else entries.tril(-1), entries.shape[-1]
    if not diagonal.all() or (others.any() and size > _LONGEST_SUBSTITUTION):
        raise NoRule(f"its matrix is singular, or has over {_LONGEST_SUBSTITUTION} rows")
    if b.keys:
        b.unplaced.append(replace(unknown_layer(b.name, _INVERTED, "unknown"), keys=b.keys))
    if not others.any():
        return b.div(x, Const(diagonal))
    solved: list[Operand] = []
    for i in reversed(range(size)) if upper else range(size):
        rest = narrow(b, x, -2, i, 1)
        if solved:
            row = others[..., i, i + 1 :] if upper else others[..., i, :i]
            rest = b.sub(rest, b.matmul(Const(row[..., None, :]), b.concat(solved, -2)))
        solved.insert(0 if upper else i, b.div(rest, Const(diagonal[..., i : i + 1, :])))
    return b.concat(solved, -2)


def _convolve(
    b: Emitter, x: Operand, weight: Operand, bias: Operand | None, geometry: ConvGeometry
) -> Operand:
    kernel, rank = fixed(weight, "kernel"), len(geometry.stride)
    layer, unpadded, padding, mode = b.paddings.get(x, (None, x, (), ""))
    # A layer that pads its own input is one operator. TorchScript hides which module did the padding.
    own = layer in (b.name, "pad")
    if own and not geometry.transposed and not any(map(any, geometry.padding + padding[:-rank])):
        x, geometry = unpadded, replace(geometry, padding=padding[-rank:], padding_mode=mode)
    batched = b.reshape(x, (1, *x.shape)) if len(x.shape) == rank + 1 else x
    if isinstance(bias, Const | None):
        return b.reshape(b.conv(batched, kernel, bias, geometry), b.shape)
    shifted = b.add(b.conv(batched, kernel, None, geometry), b.reshape(bias, (-1, *[1] * rank)))
    return b.reshape(shifted, b.shape)


def _padding(padding: Sizes | str, kernel: Sizes, dilation: Sizes) -> Padding:
    if isinstance(padding, str):
        spans = [step * (size - 1) * (padding == "same") for step, size in zip(dilation, kernel, strict=True)]
        return tuple((span // 2, span - span // 2) for span in spans)
    return tuple((amount, amount) for amount in per_axis(padding, len(kernel)))


@converts("convolution", "_convolution")
def convolution(
    b: Emitter,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *backend_flags: bool,
) -> Operand:
    rank = len(weight.shape) - 2
    geometry = ConvGeometry(
        stride=per_axis(stride, rank),
        padding=_padding(padding, weight.shape[2:], per_axis(dilation, rank)),
        dilation=per_axis(dilation, rank),
        groups=groups,
        transposed=transposed,
        output_padding=per_axis(output_padding, rank) if transposed else (),
    )
    return _convolve(b, x, weight, bias, geometry)


@converts("conv1d", "conv2d", "conv3d", "_convolution_mode")
def conv(
    b: Emitter,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Operand:
    return convolution(b, x, weight, bias, stride, padding, dilation, False, (), groups)


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    b: Emitter,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Operand:
    return convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
