"""Operators whose result is known without the input's values, and those that pass their input on."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from onnx import TensorProto

from lipcheck.formats.onnx.step import Entry, NoRule, OnnxNode, converts
from lipcheck.formats.onnx.tensors import (
    REALS,
    decode,
    decode_sparse,
    integer_range,
    is_integer,
    is_number,
    type_name,
)
from lipcheck.graph import Const, Value
from lipcheck.ops import Builder, Opaque, Operand


def stored_entry(b: Builder, tensor: TensorProto, name: str) -> Entry:
    if not is_number(tensor.data_type):
        op = Opaque("Constant", "unsupported", f"'{name}' is not a tensor of numbers", (1,))
        return Entry(b.apply(op), tensor.data_type, sized=False)
    return Entry(Const(decode(tensor), name if tensor.data_type in REALS else None), tensor.data_type)


@converts("Constant")
def constant(step: OnnxNode) -> Entry:
    (kind,) = step.given
    value, name = step.attr(kind), step.node.output[0]
    if kind == "value":
        return stored_entry(step.b, value, name)
    if kind == "sparse_value":
        return Entry(Const(decode_sparse(value)), value.values.data_type)
    if "float" in kind:
        return Entry(Const(torch.tensor(value, dtype=torch.float32), name), TensorProto.FLOAT)
    if "int" in kind:
        return Entry(Const(torch.tensor(value, dtype=torch.int64)), TensorProto.INT64)
    raise NoRule("it holds text")


@converts("ConstantOfShape")
def constant_of_shape(step: OnnxNode) -> Entry:
    shape, value = step.required(0), step.attr("value")
    step.require_room(shape)
    fill = decode(value).reshape(()) if value else torch.zeros(())
    if min(shape, default=0) < 0:
        raise ValueError(f"it asks for the shape {shape}")
    return Entry(Const(fill.expand(shape)), value.data_type if value else TensorProto.FLOAT)


@converts("Range")
def range_(step: OnnxNode) -> Const:
    (start,), (limit,), (delta,) = (step.required(place) for place in range(3))
    dtype = step.tensor(0).dtype
    # Runtimes divide in the inputs' own type, and the count can hang on that rounding.
    quotient = (
        (step.tensor(1) - step.tensor(0)) / step.tensor(2)
        if dtype.is_floating_point
        else (limit - start) / delta
    )
    count = max(0, math.ceil(quotient))
    step.require_room([count])
    return Const(
        start + delta * torch.arange(count, dtype=torch.float64 if dtype.is_floating_point else torch.int64)
    )


@converts("EyeLike")
def eye_like(step: OnnxNode) -> Entry:
    rows, columns = step[0].shape
    step.require_room(step[0].shape)
    eye = torch.arange(rows)[:, None] + step.attr("k") == torch.arange(columns)
    return Entry(Const(eye.double()), step.attr("dtype") or step.entry(0).dtype)


@converts("Shape")
def shape(step: OnnxNode) -> Const:
    return Const(torch.tensor(step[0].shape[step.attr("start") : step.attr("end")], dtype=torch.int64))


@converts("Size")
def size(step: OnnxNode) -> Const:
    return Const(torch.tensor(math.prod(step[0].shape)))


@converts("Identity")
def identity(step: OnnxNode) -> Entry:
    entry = step.entry(0)
    # The writer can give the copy of an initializer a factor of its own.
    if isinstance(entry.held, Const) and entry.held.source == step.node.input[0] and entry.origin == "weight":
        return Entry(Const(entry.held.tensor, step.node.output[0]), entry.dtype)
    return replace(entry, origin="")


@converts("Dropout")
def dropout(step: OnnxNode) -> tuple[Operand, Entry]:
    training = not step.attr("is_test", 1) or any(step.numbers(2) or ())
    if training and (step.numbers(1, "ratio") or [0.5])[0]:
        raise NoRule("in training mode it draws random numbers; export the model in eval mode")
    return step[0], Entry(Const(torch.ones(()).expand(step[0].shape)), step.output_type(1))


@converts("Cast", "CastLike")
def cast(step: OnnxNode) -> Operand:
    """In real arithmetic a cast between real types does nothing. A constant is rounded, as runtimes do."""
    x, source, target = step[0], step.entry(0).dtype, step.output_type()
    if target in REALS:
        narrows = source not in REALS or torch.finfo(REALS[target]).eps > torch.finfo(REALS[source]).eps
        return x.map(lambda tensor: tensor.to(REALS[target])) if isinstance(x, Const) and narrows else x
    if source == target:
        return x
    if not is_number(target):
        raise NoRule(f"there is no rule for {type_name(target).lower()}")
    # Runtimes disagree on what a real number outside the range of two or four bits becomes.
    if not is_integer(target) or (source in REALS and type_name(target).endswith(("INT2", "INT4"))):
        raise NoRule(f"it rounds to {type_name(target).lower()}", "unbounded")
    if target == TensorProto.BOOL:
        return step.jump(lambda tensor: tensor != 0, x)
    least, most = integer_range(target)
    if (
        isinstance(x, Value)
        and is_integer(source)
        and least <= integer_range(source)[0]
        and integer_range(source)[1] <= most
    ):
        return x
    span = most - least + 1
    return step.jump(
        lambda tensor: (tensor.long() - least) % span + least if span < 2**63 else tensor.long(), x
    )
