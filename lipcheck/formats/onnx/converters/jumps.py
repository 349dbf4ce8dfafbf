"""Discontinuous operators. They have no constant, but they run, and on constants they fold."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.formats.onnx.converters.activations import softmax_axes
from lipcheck.formats.onnx.converters.arithmetic import pair
from lipcheck.formats.onnx.step import Entry, OnnxNode, converts
from lipcheck.graph import Const, Value
from lipcheck.ops import Operand
from lipcheck.ops.builder import number

_UNARY = {
    "Ceil": torch.ceil, "Floor": torch.floor, "Not": torch.logical_not, "Round": torch.round,
    "Sign": torch.sign,
}  # fmt: skip
_BINARY = {
    "And": torch.logical_and, "Equal": torch.eq, "Greater": torch.gt, "GreaterOrEqual": torch.ge,
    "Less": torch.lt, "LessOrEqual": torch.le, "Or": torch.logical_or, "Xor": torch.logical_xor,
}  # fmt: skip
_RELATIONS = {"Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"}


@converts(*_UNARY)
def unary(step: OnnxNode) -> Operand:
    if isinstance(x := step[0], Value) and step.op in ("Not", "Sign"):
        return step.b.negation(x) if step.op == "Not" else step.b.compare("Sign", "sign", x, number(0.0))
    return step.jump(_UNARY[step.op], step[0])


@converts(*_BINARY)
def binary(step: OnnxNode) -> Operand:
    a, b = pair(step)
    if step.op in _RELATIONS and (isinstance(a, Value) or isinstance(b, Value)):
        step.require_room_to_broadcast(a, b)
        return step.b.compare(step.op, _RELATIONS[step.op], a, b)
    if step.op in ("And", "Or") and isinstance(a, Value) and isinstance(b, Value):
        step.require_room_to_broadcast(a, b)
        return step.b.connect(step.op.lower(), a, b)
    return step.jump(_BINARY[step.op], a, b)


@converts("Mod")
def mod(step: OnnxNode) -> Operand:
    return step.jump(torch.fmod if step.flag("fmod") else torch.remainder, step[0], step[1])


@converts("IsNaN")
def is_nan(step: OnnxNode) -> Operand:
    """Exported attention asks this of its softmax, which is a number at every real input."""
    if step.entry(0).origin == "Softmax" and step.entry(0).values:
        return Const(torch.tensor(False).expand(step[0].shape))
    return step.jump(torch.isnan, step[0])


@converts("IsInf")
def is_inf(step: OnnxNode) -> Operand:
    up, down = step.flag("detect_positive"), step.flag("detect_negative")
    return step.jump(lambda x: (x.isposinf() & up) | (x.isneginf() & down), step[0])


@converts("ArgMax", "ArgMin")
def arg_extremum(step: OnnxNode) -> Operand:
    axis, keep, last = step.axis(), step.flag("keepdims"), step.flag("select_last_index")
    find, shape = torch.argmax if step.op == "ArgMax" else torch.argmin, step[0].shape

    def place(x: Tensor) -> Tensor:
        return shape[axis] - 1 - find(x.flip(axis), axis, keep) if last else find(x, axis, keep)

    result = (*shape[:axis], *[1] * keep, *shape[axis + 1 :])
    if last or isinstance(step[0], Const):
        return step.jump(place, step[0], shape=result)
    return step.b.reshape(step.b.ranking(step.op, step[0], axis, 1, descending=step.op == "ArgMax"), result)


@converts("Hardmax")
def hardmax(step: OnnxNode) -> Operand:
    axes, shape = softmax_axes(step), step[0].shape

    def winners(x: Tensor) -> Tensor:
        rows = x.flatten(axes[0], axes[-1]).movedim(axes[0], -1)
        hot = rows.argmax(-1, keepdim=True) == torch.arange(rows.shape[-1], device=x.device)
        return hot.movedim(-1, axes[0]).reshape(shape).to(x)

    return step.jump(winners, step[0])


@converts("OneHot")
def one_hot(step: OnnxNode) -> Entry:
    depth, values = math.trunc(step.required(1)[0]), step.const(2).tensor
    axis, shape, counts_back = step.axis(rank=step.rank + 1), step[0].shape, step.version >= 11

    def encode(x: Tensor) -> Tensor:
        places = x.long().unsqueeze(-1)
        hot = places + depth * counts_back * (places < 0) == torch.arange(depth, device=x.device)
        return torch.where(hot.movedim(-1, axis), values[1].to(x.device), values[0].to(x.device))

    step.require_room((*shape, depth))
    return Entry(step.jump(encode, step[0], shape=(*shape[:axis], depth, *shape[axis:])), step.entry(2).dtype)
