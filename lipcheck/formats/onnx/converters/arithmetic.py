"""Entrywise arithmetic on several tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import torch

from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.formats.onnx.tensors import integer_range, is_integer
from lipcheck.graph import Const, Value
from lipcheck.ops import Affine, Operand, activations
from lipcheck.ops.builder import number

_ON_INTEGERS: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": partial(torch.div, rounding_mode="trunc"),
    "Max": torch.maximum,
    "Min": torch.minimum,
}


def pair(step: OnnxNode) -> tuple[Operand, Operand]:
    """Before opset 7, `axis` says where the second operand's axes start."""
    a, b = step[0], step[1]
    if "axis" in step.given and step.flag("broadcast"):
        b = step.b.reshape(b, (*b.shape, *[1] * (step.rank - step.axis() - len(b.shape))))
    return a, b


def require_no_wrapping(step: OnnxNode) -> None:
    dtype = step.entry(0).dtype
    if is_integer(dtype) and integer_range(dtype)[0] > -(2**31):
        raise NoRule("arithmetic on short or unsigned integers wraps around", "unbounded")


def _combine(step: OnnxNode, a: Operand, b: Operand) -> Operand:
    whole = is_integer(step.entry(0).dtype)
    step.require_room_to_broadcast(a, b)
    if step.op not in ("Max", "Min"):
        require_no_wrapping(step)
    if whole and (step.op == "Div" or (isinstance(a, Const) and isinstance(b, Const))):
        return step.jump(_ON_INTEGERS[step.op], a, b)
    if step.op in ("Max", "Min"):
        if any(isinstance(x, Const) and x.tensor.isnan().any() for x in (a, b)):
            raise ValueError("its constant holds NaN")
        return step.b.extremum(step.op.lower(), a, b)
    return {"Sub": step.b.sub, "Mul": step.b.mul, "Div": step.b.div}.get(step.op, step.b.add)(a, b)


@converts("Add", "Sub", "Mul", "Div")
def binary(step: OnnxNode) -> Operand:
    return _combine(step, *pair(step))


@converts("Sum", "Max", "Min", "Mean")
def variadic(step: OnnxNode) -> Operand:
    total = reduce(partial(_combine, step), step.operands)
    return step.b.div(total, number(len(step.entries))) if step.op == "Mean" else total


@converts("Neg")
def neg(step: OnnxNode) -> Operand:
    require_no_wrapping(step)
    return step.b.neg(step[0])


@converts("Pow")
def power(step: OnnxNode) -> Operand:
    base, exponent = pair(step)
    if isinstance(base, Const) and isinstance(exponent, Const):
        step.require_room_to_broadcast(base, exponent)
        return Const(base.tensor.double() ** exponent.tensor.double())
    if is_integer(step.entry(0).dtype):
        raise NoRule("its result is rounded to an integer", "unbounded")
    if isinstance(base, Const) and (base.tensor > 0).all():
        logarithm = Affine(scale=Const(base.tensor.double().log()), rounded=True)
        return step.b.activation(
            activations.EXP, step.b.apply(logarithm, step.b.expand(exponent, base.shape))
        )
    if isinstance(exponent, Value) or len(exponents := step.tensor(1).unique().tolist()) != 1:
        raise NoRule("its exponent is not one constant")
    base = step.b.expand(base, exponent.shape)
    return base if exponents == [1] else step.b.activation(activations.power(exponents[0]), base)


@converts("Where")
def where(step: OnnxNode) -> Operand:
    condition, yes, no = step.operands
    if isinstance(condition, Value):
        step.require_room_to_broadcast(condition, yes, no)
        return step.b.select("Where", condition, yes, no)
    mask = condition.tensor.bool()
    if isinstance(yes, Const) and isinstance(no, Const):
        return step.jump(torch.where, Const(mask), yes, no)
    if mask.all() or not mask.any():
        chosen, other = (yes, no) if mask.all() else (no, yes)
        return step.b.expand(step.b.expand(chosen, other.shape), condition.shape)
    step.require_room_to_broadcast(condition, yes, no)
    return step.b.where(mask, yes, no)
