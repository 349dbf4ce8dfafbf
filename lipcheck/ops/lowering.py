"""The words in which an operator spells itself for the engine: affine maps, and functions of one variable."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from lipcheck.graph import Const, Shape
from lipcheck.graph.box import exact
from lipcheck.ops import activations
from lipcheck.ops.base import Linear
from lipcheck.ops.curves import Curve
from lipcheck.ops.entrywise import Add, Affine
from lipcheck.ops.moves import Expand, Move
from lipcheck.ops.pooling import Sum


@dataclass(frozen=True)
class Variable:
    """The result of a program's step, read in some shape."""

    step: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Lowering:
    """The engine provides the first four, which raise NoBound. The rest are identities in real arithmetic."""

    def __init__(self) -> None:
        self._excesses: dict[tuple[Variable, Variable], Variable] = {}

    def affine(self, op: Linear, *inputs: Variable) -> Variable:
        raise NotImplementedError

    def elementwise(self, curve: Curve, x: Variable) -> Variable:
        raise NotImplementedError

    def constant(self, tensor: Tensor) -> Variable:
        raise NotImplementedError

    def at_most(self, x: Variable, ceiling: float) -> Variable:
        """Records what the operator knows, and its spelling hides."""
        raise NotImplementedError

    def move(self, fn: Callable[..., Tensor], *inputs: Variable) -> Variable:
        return self.affine(Move(fn, "move"), *inputs)

    def broadcast(self, x: Variable, shape: Shape) -> Variable:
        return self.affine(Expand(shape), x)

    def sum(self, a: Variable, b: Variable) -> Variable:
        return self.affine(Add(), a, b)

    def difference(self, a: Variable, b: Variable) -> Variable:
        return self.affine(Add(subtract=True), a, b)

    def shifted(self, x: Variable, shift: float) -> Variable:
        return self.affine(Affine(shift=Const(exact(shift))), x)

    def total(self, x: Variable, axes: tuple[int, ...], *, mean: bool = False) -> Variable:
        return self.affine(Sum(axes, mean), x)

    def less_mean(self, x: Variable, axes: tuple[int, ...]) -> Variable:
        return self.difference(x, self.broadcast(self.total(x, axes, mean=True), x.shape))

    def power(self, x: Variable, exponent: float) -> Variable:
        return self.elementwise(activations.power(exponent), x)

    def squares(self, x: Variable, axes: tuple[int, ...], *, mean: bool) -> Variable:
        return self.total(self.power(x, 2), axes, mean=mean)

    def product(self, a: Variable, b: Variable) -> Variable:
        """4 a b = (a + b)^2 - (a - b)^2."""
        both = self.difference(self.power(self.sum(a, b), 2), self.power(self.difference(a, b), 2))
        return self.affine(Affine(Const(exact(0.25))), both)

    def _excess(self, a: Variable, b: Variable) -> tuple[Variable, Variable, Variable]:
        """The two in some order, and relu(first - second).

        It is made once for a pair, as two sets of neurons could not be told to switch together.
        """
        a, b = (b, a) if (b, a) in self._excesses else (a, b)
        if (a, b) not in self._excesses:
            self._excesses[a, b] = self.elementwise(activations.RELU, self.difference(a, b))
        return a, b, self._excesses[a, b]

    def larger(self, a: Variable, b: Variable) -> Variable:
        """max(a, b) = b + relu(a - b)."""
        _, second, excess = self._excess(a, b)
        return self.sum(second, excess)

    def smaller(self, a: Variable, b: Variable) -> Variable:
        """min(a, b) = a - relu(a - b)."""
        first, _, excess = self._excess(a, b)
        return self.difference(first, excess)

    def largest(self, x: Variable, ramp: Curve = activations.RELU) -> Variable:
        """Along the last axis, which goes, by b + ramp(a - b). With softplus that is log(exp a + exp b)."""
        if (length := x.shape[-1]) == 1:
            return self.move(lambda x: x[..., 0], x)
        first, second = (self.move(lambda x, k=k: x.split(length // 2, -1)[k], x) for k in (0, 1))
        paired = self.sum(second, self.elementwise(ramp, self.difference(first, second)))
        if length % 2:
            paired = self.move(lambda p, x: torch.cat([p, x[..., -1:]], -1), paired, x)
        return self.largest(paired, ramp)

    def sorted(self, x: Variable, *, descending: bool) -> Variable:
        """Along the last axis, by odd-even transposition. A swap moves relu(a - b) from a to b."""
        size = x.shape[-1]
        for start in (turn % 2 for turn in range(size) if turn % 2 + 1 < size):
            lower, upper = (
                self.move(itemgetter((..., slice(first, first + (size - start) // 2 * 2, 2))), x)
                for first in (start, start + 1)
            )
            swaps = self.elementwise(
                activations.RELU, self.difference(*((upper, lower) if descending else (lower, upper)))
            )
            gains, losses = (
                self.move(partial(_interleaved, first=first, size=size), swaps)
                for first in ((start, start + 1) if descending else (start + 1, start))
            )
            x = self.difference(self.sum(x, gains), losses)
        return x


def _interleaved(x: Tensor, first: int, size: int) -> Tensor:
    """At every other place of `size`, with zeros between."""
    return x.new_zeros(*x.shape[:-1], size).slice_scatter(x, -1, first, first + 2 * x.shape[-1], 2)
