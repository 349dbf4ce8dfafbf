"""Quantised models. Quantised weights are constants like any other; quantising an activation jumps."""

from __future__ import annotations

import torch
from onnx import TensorProto
from torch import Tensor

from lipcheck.formats.onnx.converters.layers import convolve
from lipcheck.formats.onnx.step import Entry, NoRule, OnnxNode, converts
from lipcheck.formats.onnx.tensors import integer_range, is_integer
from lipcheck.graph import Const, Shape
from lipcheck.ops import Operand


def _spread(step: OnnxNode, parameter: Operand, shape: Shape, axis: int) -> Operand:
    """A scale or zero point for the whole tensor, for each index of an axis, or for blocks along it."""
    if parameter.shape in ((), (1,)):
        return step.b.reshape(parameter, ())
    axis = step.axis(axis, len(shape))
    if block := step.attr("block_size"):
        index = torch.arange(shape[axis]) // block
        return step.b.move(
            "blocks", lambda tensor: tensor.index_select(axis, index.to(tensor.device)), parameter
        )
    if len(parameter.shape) > 1:
        return parameter
    return step.b.reshape(parameter, (-1, *[1] * (len(shape) - axis - 1)))


def _centred(step: OnnxNode, x: Operand, zero: Operand | None, axis: int) -> Operand:
    return step.b.sub(x, _spread(step, zero, x.shape, axis)) if zero else x


def _dequantized(step: OnnxNode, place: int, axis: int) -> Operand:
    """The input at `place`, by the scale and zero point that follow it."""
    x = step[place]
    return step.b.mul(
        _centred(step, x, step.get(place + 2), axis), _spread(step, step[place + 1], x.shape, axis)
    )


def _quantized(step: OnnxNode, x: Operand, place: int, axis: int) -> Entry:
    """By the scale at `place` and the zero point that follows it."""
    zero = step.get(place + 1)
    dtype = step.entry(place + 1).dtype if zero else step.attr("output_dtype") or TensorProto.UINT8
    if not is_integer(dtype):
        raise NoRule("it rounds to a short float", "unbounded")
    least, most = integer_range(dtype)
    parameters = (
        _spread(step, each, x.shape, axis) for each in (step[place], zero or Const(torch.zeros(())))
    )
    return Entry(
        step.jump(lambda x, scale, zero: ((x / scale).round() + zero).clamp(least, most), x, *parameters),
        dtype,
    )


@converts("DequantizeLinear")
def dequantize(step: OnnxNode) -> Entry:
    dtype = step.attr("output_dtype") or step.entry(1).dtype
    return Entry(_dequantized(step, 0, step.attr("axis", 1)), dtype)


@converts("QuantizeLinear")
def quantize(step: OnnxNode) -> Entry:
    return _quantized(step, step[0], 1, step.attr("axis", 1))


def _dynamic_scale(x: Tensor) -> Tensor:
    span = x.max().clamp(min=0) - x.min().clamp(max=0)
    return (span / 255).where(span > 0, 1.0)


def _dynamic_zero(x: Tensor) -> Tensor:
    return (-x.min().clamp(max=0) / _dynamic_scale(x)).round().clamp(0, 255)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(step: OnnxNode) -> tuple[Operand, ...]:
    x = step[0]
    levels = step.jump(lambda x: ((x / _dynamic_scale(x)).round() + _dynamic_zero(x)).clamp(0, 255), x)
    return levels, step.jump(_dynamic_scale, x, shape=()), step.jump(_dynamic_zero, x, shape=())


def _as_real(x: Operand) -> Operand:
    return x.map(torch.Tensor.double) if isinstance(x, Const) else x


@converts("MatMulInteger", layer=True)
def matmul_integer(step: OnnxNode) -> Operand:
    return step.b.matmul(
        _centred(step, step[0], step.get(2), -2), _as_real(_centred(step, step[1], step.get(3), -1))
    )


@converts("ConvInteger", layer=True)
def conv_integer(step: OnnxNode) -> Operand:
    return convolve(
        step, _centred(step, step[0], step.get(2), 1), _as_real(_centred(step, step[1], step.get(3), 0)), None
    )


@converts("QLinearMatMul", layer=True)
def quantized_matmul(step: OnnxNode) -> Entry:
    return _quantized(step, step.b.matmul(_dequantized(step, 0, -2), _dequantized(step, 3, -1)), 6, -2)


@converts("QLinearConv", layer=True)
def quantized_conv(step: OnnxNode) -> Entry:
    bias = step.b.mul(step[8], step.b.mul(step[1], step[4])) if step.get(8) else None
    return _quantized(step, convolve(step, _dequantized(step, 0, 1), _dequantized(step, 3, 0), bias), 6, 1)
