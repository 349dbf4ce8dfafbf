"""What one forward pass did with its inputs. A tape holds shapes and constants, and no activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from lipcheck.graph import Const, Shape, StoredLayer
from lipcheck.ops import Op

Operator = torch._ops.OpOverload
_NESTS = (list, tuple, dict)


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that depends on the input, as it stood at one moment."""

    shape: Shape
    dtype: torch.dtype
    tokens: bool = False
    """Whether it holds integers that come from token inputs alone."""
    copy_of: int | None = None
    """The place of the input from which it was only reshaped, sliced, cast or computed in whole numbers."""
    memory_format: torch.memory_format = torch.contiguous_format


@dataclass(frozen=True)
class CallSite:
    name: str
    visit: int = 0
    """Neighbouring steps with one name and one visit, other than 0, make up one layer."""
    owns_weight: bool = False
    """Whether the name is that of the weight in use, as no running layer gave one."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TapeStep:
    place: CallSite
    arguments: Any = ()
    """Slots, constants and plain values, in any nesting of lists, tuples and dicts."""
    results: tuple[Slot, ...] = ()

    @cached_property
    def operands(self) -> list[Slot]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Slot)]

    @property
    def constants(self) -> list[Const]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Const)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(TapeStep):
    """An ATen operator. The arguments go by name, in the schema's order, with defaults filled in."""

    operator: Operator
    random: bool = False
    has_weights: bool = False
    """Whether it applies a matrix or a kernel that comes from the stored tensors."""
    keys: tuple[str, ...] = ()
    """The stored tensors that its matrices and kernels come from."""
    matrix: str = ""
    """The name of such a matrix that it only combines with an activation entry by entry, or picks from."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(TapeStep):
    """A read of memory. The arguments are its layout, then (layout, contents) for each write in turn."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(TapeStep):
    """An embedding of tokens, whose result is an input of the graph. The arguments are the table and them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ImplicitCall(TapeStep):
    """An implicit layer, taken whole."""

    op: Op
    assumption: str
    unread: Sequence[StoredLayer] = ()
    """Its weights, where the operator does not show them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Alias(TapeStep):
    """The end of a call of a module, which `--until` can name. The arguments are what it returned."""

    start: int
    """How many steps came before the call."""
    leaks: list[Slot] = field(default_factory=list)
    """What else it computed that later steps read."""

    @property
    def ends(self) -> list[Slot]:
        return self.operands + self.leaks


@dataclass(frozen=True, eq=False, kw_only=True)
class MissingResults(TapeStep):
    """Stands for results that could not be found."""

    reason: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Escape(TapeStep):
    """From here on, the pass may depend on its input in ways that the tape does not show."""

    label: str
    reason: str


@dataclass
class Tape:
    inputs: dict[str, Slot] = field(default_factory=dict)
    steps: list[TapeStep] = field(default_factory=list)
    outputs: dict[str, Slot | Const] = field(default_factory=dict)

    @property
    def escaped(self) -> bool:
        return any(isinstance(step, Escape) for step in self.steps)

    def input_behind(self, slot: Slot) -> int | None:
        """The place of the first input, other than tokens, that the slot was computed from."""
        needed = {slot}
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.results):
                needed.update(step.operands)
        return next(
            (each.copy_of for each in self.inputs.values() if each in needed and not each.tokens), None
        )

    def copy(self) -> Tape:
        return Tape(self.inputs, list(self.steps), self.outputs)

    def escape_first(self, label: str, reason: str, path: str = "") -> None:
        """Put an escape ahead of everything."""
        self.steps.insert(0, Escape(place=CallSite(path or label), label=label, reason=reason))

    def up_to_escape(self) -> Tape:
        """The steps before the first escape, and that escape."""
        ends = (index + 1 for index, step in enumerate(self.steps) if isinstance(step, Escape))
        return Tape(self.inputs, self.steps[: next(ends, None)])

    def compared(self, other: Tape) -> tuple[int | None, dict[Slot, Slot]]:
        """The first step at which another pass acted otherwise, and its slot for each earlier one of these.

        The step is None if there is none, and the number of steps if only the outputs differ. What a pass
        does at or after an escape is not compared.
        """
        twins = dict(zip(self.inputs.values(), other.inputs.values(), strict=True))
        for index, (mine, theirs) in enumerate(zip_longest(self.steps, other.steps)):
            if isinstance(mine, Escape):
                return None, twins
            if mine is None or theirs is None or _outline(mine) != _outline(theirs):
                return index, twins
            if not _same(mine.arguments, theirs.arguments, twins):
                return index, twins
            twins.update(zip(mine.results, theirs.results, strict=True))
        return None if _same(self.outputs, other.outputs, twins) else len(self.steps), twins


def leaves(nest: Any) -> list[Any]:
    if not isinstance(nest, _NESTS):
        return [nest]
    found: list[Any] = []
    for part in nest.values() if isinstance(nest, dict) else nest:
        found += leaves(part) if isinstance(part, _NESTS) else (part,)
    return found


def mapped(fn: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(fn, part) for key, part in nest.items()}
    return [mapped(fn, part) for part in nest] if isinstance(nest, list | tuple) else fn(nest)


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def _outline(step: TapeStep) -> tuple[Any, ...]:
    shapes = [(slot.shape, slot.dtype) for slot in step.results]
    return type(step), step.operator if isinstance(step, Call) else None, shapes


def _same(mine: Any, theirs: Any, twins: dict[Slot, Slot]) -> bool:
    first, second = leaves(mine), leaves(theirs)
    return len(first) == len(second) and all(
        _same_leaf(a, b, twins) for a, b in zip(first, second, strict=True)
    )


def _same_leaf(a: Any, b: Any, twins: dict[Slot, Slot]) -> bool:
    if isinstance(a, Slot):
        return twins.get(a) is b
    if isinstance(a, Const):
        return isinstance(b, Const) and same_tensor(a.tensor, b.tensor)
    # Packed weights cannot be compared, and no operator that takes them has a rule. NaN equals itself here.
    return isinstance(a, torch.ScriptObject) or a == b or (a != a and b != b)


def same_tensor(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.data_ptr() == b.data_ptr() and a.stride() == b.stride():
        return True
    return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
