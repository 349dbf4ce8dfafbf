"""A number that a model has taken from the size of its input, and that reports all that is done with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from functools import partialmethod
from typing import Any, Protocol

import torch

Operation = Callable[..., Any]

_SMOOTH = ("add", "sub", "mul", "truediv", "pow")
_ROUNDING = ("floordiv", "mod", "rshift", "lshift", "and", "or", "xor")


class Watcher(Protocol):
    def decide(self, question: Hashable, answer: bool) -> bool:
        """The answer to give the model, which may be the opposite of the true one."""

    def lose(self) -> None:
        """A length has become a plain number, which cannot be followed."""


class SymLength(torch.SymInt):
    """Its value in each reading, the running one first. Python can use it only through these methods.

    It is a SymInt so that torch's functions accept it.
    """

    def __init__(
        self, values: tuple[Any, ...], watcher: Watcher, *, whole: bool = False, steps: bool = False
    ):
        self.values, self.watcher = values, watcher
        self.whole = whole
        """Whether it is the very length of an axis, and so at least 1."""
        self.steps = steps
        """Whether it comes from a rounding that gave the same in every reading, and may jump at another."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries tell a length from a list of them with `isinstance`."""
        return type(self.values[0])

    def _computed(
        self, operation: Operation, *others: Any, rounds: bool = False, flipped: bool = False
    ) -> Any:
        if not all(isinstance(each, int | float) for each in others):
            return NotImplemented
        operands = (*others, self) if flipped else (self, *others)
        rows = list(zip(*(values_of(each, len(self.values)) for each in operands), strict=True))
        values = tuple(operation(*row) for row in rows)
        lengths = [each for each in operands if type(each) is SymLength]
        steps = any(each.steps for each in lengths)
        if rounds and len(values) > 1:
            quotients = {a // b for a, b in rows} if operation is operator.mod else set(values)
            is_ratio = len(lengths) > 1 and operation is operator.floordiv and not any(a % b for a, b in rows)
            steps |= not is_ratio and 1 in (len(quotients), len(set(values)))
        is_fixed = len(values) > 1 and len(set(values)) == 1 and not steps
        return values[0] if is_fixed else SymLength(values, self.watcher, steps=steps)

    def _compared(self, relation: Operation, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        theirs = values_of(other, len(self.values))
        answer = relation(self.values[0], theirs[0])
        if type(other) is SymLength:
            is_known = len(theirs) > 1 and theirs == self.values and not (self.steps or other.steps)
        else:
            is_known = self.whole and (other < 1 or (other == 1 and relation in (operator.ge, operator.lt)))
        return answer if is_known else self.watcher.decide((relation, self.values, theirs), answer)

    def _lost(self, conversion: Operation) -> Any:
        self.watcher.lose()
        return conversion(self.values[0])

    def __bool__(self) -> bool:
        return self._compared(operator.ne, 0)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __format__(self, spec: str) -> str:
        return format(self.values[0], spec)

    def __repr__(self) -> str:
        return repr(self.values[0])

    def __deepcopy__(self, memo: Any) -> SymLength:
        return self


def values_of(number: Any, count: int) -> tuple[Any, ...]:
    return number.values if type(number) is SymLength else (number,) * count


def _define(name: str, method: Operation, operation: Operation, **options: bool) -> None:
    setattr(SymLength, f"__{name}__", partialmethod(method, operation, **options))


for _name in (*_SMOOTH, *_ROUNDING):
    for _flipped in (False, True):
        _options = {"rounds": _name in _ROUNDING, "flipped": _flipped}
        _define("r" * _flipped + _name, SymLength._computed, getattr(operator, f"__{_name}__"), **_options)
for _operation in (operator.neg, operator.pos, math.floor, math.ceil, math.trunc, round):
    _define(
        _operation.__name__, SymLength._computed, _operation, rounds=_operation.__name__ not in ("neg", "pos")
    )
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, SymLength._compared, getattr(operator, _name))
for _name, _conversion in {"int": int, "float": float, "index": operator.index, "hash": hash}.items():
    _define(_name, SymLength._lost, _conversion)  # type: ignore[arg-type]


class Lengths(tuple):
    """Stands in for a torch.Size."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Lengths(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)
