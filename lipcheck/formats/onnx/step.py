"""What a converter sees of one ONNX node, and the table of converters."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.no_rule import NoRule
from lipcheck.formats.onnx.budget import BudgetedBuilder, require_room
from lipcheck.formats.onnx.structure import domain_of
from lipcheck.formats.onnx.tensors import REALS
from lipcheck.graph import Const, Shape, Value
from lipcheck.ops import Operand

_ENTRIES_OF_A_LIST_ITEM = 128
"""What one Python number costs to build and to walk over, in entries of a tensor."""

Held = Operand | list[Operand]
"""A tensor, or an ONNX sequence of them."""


@dataclass(frozen=True, eq=False)
class Entry:
    """What a name of the ONNX graph stands for."""

    held: Held
    dtype: int
    sized: bool = True
    """False at and behind a node whose output shape is unknown. The value only records the dependence."""
    origin: str = ""
    """The operator that made it."""
    carries: str = ""
    """The stored matrix that a value was picked or made from, with no real activation taking part."""
    keys: frozenset[str] = frozenset()
    """For a constant, the keys of the stored tensors that it comes from."""
    maker: OnnxNode | None = field(default=None, repr=False)

    @property
    def operands(self) -> list[Operand]:
        return self.held if isinstance(self.held, list) else [self.held]

    @property
    def values(self) -> list[Value]:
        return [operand for operand in self.operands if isinstance(operand, Value)]


def values_of(entries: Iterable[Entry]) -> list[Value]:
    return list(dict.fromkeys(value for entry in entries for value in entry.values))


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One node with its inputs. `step[i]` is a required input, and `step.b` the builder."""

    b: BudgetedBuilder
    node: NodeProto
    schema: defs.OpSchema | None
    entries: Sequence[Entry | None]

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def key(self) -> tuple[str, str]:
        return domain_of(self.node.domain), self.op

    @property
    def version(self) -> int:
        """The opset in which the operator last changed."""
        return self.schema.since_version if self.schema else 1

    def entry(self, place: int) -> Entry:
        if place >= len(self.entries) or (entry := self.entries[place]) is None:
            raise ValueError(f"it lacks input {place + 1}")
        return entry

    def __getitem__(self, place: int) -> Operand:
        held = self.entry(place).held
        if isinstance(held, list):
            raise NoRule("it reads a sequence")
        return held

    def get(self, place: int) -> Operand | None:
        return self[place] if place < len(self.entries) and self.entries[place] else None

    @property
    def operands(self) -> list[Operand]:
        return [self[place] for place in range(len(self.entries))]

    @property
    def rank(self) -> int:
        return len(self[0].shape)

    def const(self, place: int) -> Const:
        operand = self[place]
        if isinstance(operand, Value):
            role = self.schema.inputs[place].name if self.schema else place + 1
            raise NoRule(f"its input '{role}' is not a constant")
        return operand

    def tensor(self, place: int) -> Tensor:
        """A constant that steers the operator, rounded to its type as a runtime would hold it."""
        tensor = self.const(place).tensor
        if tensor.isnan().any():
            raise ModelError(
                f"'{self.node.input[place]}' of '{self.b.name}' holds NaN. Export the model again."
            )
        return tensor.to(REALS.get(self.entry(place).dtype, tensor.dtype))

    def numbers(self, place: int, attribute: str = "") -> list[Any] | None:
        """A short list that is an input, or an attribute in older versions. None if it is absent."""
        if attribute in self.given:
            return np.ravel(self.attr(attribute)).tolist()
        if not (operand := self.get(place)):
            return None
        self.require_room((*operand.shape, _ENTRIES_OF_A_LIST_ITEM))
        return self.tensor(place).flatten().tolist()

    def required(self, place: int, attribute: str = "") -> list[Any]:
        numbers = self.numbers(place, attribute)
        if numbers is None:
            raise ValueError(f"it lacks input {place + 1}")
        return numbers

    @cached_property
    def given(self) -> dict[str, Any]:
        return {attribute.name: attribute for attribute in self.node.attribute}

    def attr(self, name: str, default: Any = None) -> Any:
        """The node's attribute, else the default of this version of the operator, else `default`."""
        attribute = self.given.get(name)
        if attribute is None and self.schema and name in self.schema.attributes:
            attribute = self.schema.attributes[name].default_value
        if attribute is None or not attribute.type:
            return default
        value = helper.get_attribute_value(attribute)
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"its attribute {name} is NaN")
        return value.decode() if isinstance(value, bytes) else value

    def choice(self, name: str, known: Collection[Any], default: Any = None) -> Any:
        value = self.attr(name, default)
        if value not in known:
            raise NoRule(f"there is no rule for {name} = {value!r}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.choice(name, (0, 1), default))

    def axis(self, axis: int | None = None, rank: int | None = None) -> int:
        """Counted from the front. By default, the attribute `axis` of the first input."""
        axis, rank = self.attr("axis") if axis is None else axis, self.rank if rank is None else rank
        if not -rank <= axis < rank:
            raise ValueError(f"it names axis {axis} of a tensor of rank {rank}")
        return axis % rank

    def require_room(self, shape: Sequence[int]) -> None:
        sizes = [value.size for entry in self.entries if entry for value in entry.values]
        require_room(self.b.name, math.prod(shape), max([self.b.largest_stored, *sizes]))

    def require_room_to_broadcast(self, *operands: Operand) -> None:
        self.require_room(np.broadcast_shapes(*(operand.shape for operand in operands)))

    def jump(self, fn: Callable[..., Tensor], *operands: Operand, shape: Shape | None = None) -> Operand:
        """A discontinuous operator, by default entrywise. On constants it runs now, in their own type."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands)) if shape is None else shape

        # Constants stay inside the function, as a mask may hold infinities that no node of a graph may.
        def with_consts(*tensors: Tensor) -> Tensor:
            rest = iter(tensors)
            return fn(*(o.tensor.to(tensors[0]) if isinstance(o, Const) else next(rest) for o in operands))

        if values := [operand for operand in operands if isinstance(operand, Value)]:
            return self.b.jump(self.op, with_consts, shape, *values)
        self.require_room(shape)
        dtype = REALS.get(self.entry(0).dtype)
        consts = [operand.tensor for operand in operands if isinstance(operand, Const)]
        return Const(fn(*(t.to(dtype) if dtype and t.is_floating_point() else t for t in consts)))

    def output_type(self, place: int = 0) -> int:
        """By the operator's type constraints, or by the attribute that picks among them."""
        if self.schema is None:
            return self.entry(0).dtype if self.entries else TensorProto.FLOAT
        wanted = self.schema.outputs[min(place, len(self.schema.outputs) - 1)]
        for formal, entry in zip(self.schema.inputs, self.entries, strict=False):
            if entry and formal.type_str == wanted.type_str:
                return entry.dtype
        for name in ("to", "dtype", "output_dtype", "output_datatype"):
            if chosen := self.attr(name):
                return TensorProto.DataType.Value(chosen) if isinstance(chosen, str) else chosen
        if "tensor(float)" not in wanted.types:
            for name in ("int64", "uint8", "int32", "bool"):
                if f"tensor({name})" in wanted.types:
                    return TensorProto.DataType.Value(name.upper())
        inherits = "Sequence" in self.op and self.entries
        return self.entry(0).dtype if inherits else TensorProto.FLOAT


Result = Held | Entry
Converter = Callable[[OnnxNode], Result | tuple[Result, ...]]
"""Gives the node's first output, or a tuple of its first few. An Entry also sets the output's type."""

CONVERTERS: dict[tuple[str, str], Converter] = {}
MAKES_LAYERS: set[tuple[str, str]] = set()
"""The operators that are a dense or convolution layer when an operand is constant."""


def converts(*operators: str, domain: str = "", layer: bool = False) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, operator): converter for operator in operators})
        MAKES_LAYERS.update((domain, operator) for operator in operators if layer)
        return converter

    return register
