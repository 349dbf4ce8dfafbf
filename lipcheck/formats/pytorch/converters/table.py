"""The table of converters, and what they share.

A converter takes an Emitter and then the operator's arguments as its schema lists them. It returns an operand
for each result. A result that it leaves out, or gives as None, becomes a node without a bound.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lipcheck.formats.no_rule import NoRule
from lipcheck.formats.pytorch.schemas import Schema
from lipcheck.formats.pytorch.tape import Slot
from lipcheck.graph import Const, Shape
from lipcheck.ops import Builder, Operand
from lipcheck.ops.builder import number

Converter = Callable[..., Any]
Condition = Callable[[Mapping[str, Any]], bool]
Padding = tuple[tuple[int, int], ...]
_C = TypeVar("_C", bound=Converter)

_TABLE: dict[str, tuple[Converter, Condition | None]] = {}


class Emitter(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.results: Sequence[Slot] = ()
        """What the operator in hand returned."""
        self.dtypes: dict[Operand, torch.dtype] = {}
        """The dtypes of its operands, which a graph carries as floats."""
        self.paddings: dict[Operand, tuple[str, Operand, Padding, str]] = {}
        """For each padded value: the layer that padded it, what it was before, the amounts and the mode."""

    @property
    def shape(self) -> Shape:
        return self.results[0].shape


def converts(*names: str, when: Condition | None = None) -> Callable[[_C], _C]:
    """File a converter under operators, or under single overloads such as `max.dim`."""

    def file(converter: _C) -> _C:
        _TABLE.update(dict.fromkeys(names, (converter, when)))
        return converter

    return file


def converter_for(schema: Schema, arguments: Mapping[str, Any]) -> Converter | None:
    entry = _TABLE.get(f"{schema.name}.{schema.overload}") or _TABLE.get(schema.name)
    converter, when = entry or (None, None)
    return converter if when is None or when(arguments) else None


def converter_named(name: str) -> Converter:
    return _TABLE[name][0]


def real(operand: Operand | float) -> Operand:
    """A number, a mask or a tensor of integers as an operand of real arithmetic."""
    if isinstance(operand, int | float):
        return number(operand)
    if isinstance(operand, Const) and not operand.tensor.is_floating_point():
        return Const(operand.tensor.double())
    return operand


def fixed(operand: Any, role: str) -> Const:
    if not isinstance(operand, Const):
        raise NoRule(f"its {role} depends on the input")
    return operand


def optional(operand: Operand | None, role: str) -> Const | None:
    return None if operand is None else fixed(operand, role)


def fixed_tensor(operand: Operand | float, role: str) -> Tensor:
    return fixed(real(operand), role).tensor


def axes_of(x: Operand, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Non-negative and sorted. None, or an empty list, means every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return tuple(sorted(axis % len(x.shape) for axis in dims)) if x.shape else ()


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * rank if len(listed) == 1 else listed
