"""x -> f(x) - S x, with S taken off the model's own skips, so that what cancels is never bounded.

Going forward through sums, entrywise scales and moves, each value is split exactly into c * x[index] + rest.
The output is then rest + (c - S) x. Constant terms of the skips are dropped, as they change no slope.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from lipcheck.graph import Box, Const, Graph, Node, Shape, Value
from lipcheck.graph.box import TINY, exact
from lipcheck.ops import Activation, Add, Affine, Constant, Copying, Curve, Diagonal, Op, Reshape
from lipcheck.proof.transforms import compact
from lipcheck.rounding import error_of


@dataclass(frozen=True, eq=False)
class _IdentityPart:
    """value = (c + e) x[index] + rest, for some |e| <= error."""

    index: Tensor
    """For each entry, a place in the inputs laid end to end, counted from 1. It is 0 where x has no part."""
    c: np.ndarray
    error: np.ndarray
    """Both hold fractions, and broadcast to the value."""
    rest: Value | None


@dataclass(frozen=True, eq=False)
class _UnknownSlope(Curve):
    """x -> e x, for a constant e that is only known to lie within `noise` of 0."""

    def values(self, box: Box) -> Box:
        return box * self.slopes(box)


def minus_identity(graph: Graph, multiple: float, *, any_size: bool = False) -> Graph:
    """Each output must have as many entries as the input in its place.

    Moves that undo each other at this size may not at another, so with `any_size` no skip passes through one.
    """
    splitter = _Splitter(graph, any_size)
    outputs = [splitter.minus(y, x, multiple) for y, x in zip(graph.outputs, graph.inputs, strict=True)]
    return replace(graph, nodes=tuple(splitter.nodes)).ending_at(outputs)


def _fractions(values: Tensor | float) -> np.ndarray:
    return np.vectorize(Fraction, otypes=[object])(compact(exact(values)).numpy())


def _floats(fractions: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(fractions, dtype=np.float64))


class _Splitter:
    def __init__(self, graph: Graph, any_size: bool) -> None:
        self.nodes = list(graph.nodes)
        sizes = [value.size for value in graph.inputs]
        places = torch.arange(1, sum(sizes) + 1, dtype=torch.float64).split(sizes)
        self.splits = {
            value: _IdentityPart(index.reshape(value.shape), _fractions(1), _fractions(0), None)
            for value, index in zip(graph.inputs, places, strict=True)
        }
        for node in graph.nodes:
            if any_size and isinstance(node.op, Copying):
                continue
            if any(value in self.splits for value in node.inputs) and (split := self._through(node)):
                self.splits[node.output] = split

    def _emit(self, name: str, op: Op, inputs: Sequence[Value], shape: Shape) -> Value:
        self.nodes.append(Node(name, op, tuple(inputs), Value(name, shape)))
        return self.nodes[-1].output

    def _split(self, value: Value) -> _IdentityPart:
        return self.splits.get(value) or _unsplit(value)

    def _through(self, node: Node) -> _IdentityPart | None:
        op, name, shape = node.op, f"{node.name} (without the skip)", node.output.shape
        if isinstance(op, Diagonal):
            x, slope, error = self.splits[node.inputs[0]], _fractions(op.slope), Fraction(op.error)
            rest = x.rest and self._emit(name, op, [x.rest], shape)
            radius = abs(slope) * (x.error + (abs(x.c) + x.error) * error)
            return _IdentityPart(x.index, np.asarray(x.c * slope), np.asarray(radius), rest)
        if isinstance(op, Add):
            return self._added(name, op, *node.inputs)
        return self._moved(name, op, node) if isinstance(op, Copying) else None

    def _added(self, name: str, op: Add, first: Value, second: Value) -> _IdentityPart:
        a, b = self._split(first), self._split(second)
        if ((a.index != b.index) & (a.index > 0) & (b.index > 0)).any():
            b = _unsplit(second)
        if a.rest and b.rest:
            rest: Value | None = self._emit(name, op, [a.rest, b.rest], first.shape)
        elif b.rest and op.subtract:
            rest = self._emit(name, Affine(Const(exact(-1.0))), [b.rest], first.shape)
        else:
            rest = a.rest or b.rest
        in_a, in_b = _fractions(a.index > 0), _fractions(b.index > 0)
        c = a.c * in_a + b.c * in_b * (-1 if op.subtract else 1)
        return _IdentityPart(
            a.index.maximum(b.index), np.asarray(c), np.asarray(a.error * in_a + b.error * in_b), rest
        )

    def _moved(self, name: str, op: Copying, node: Node) -> _IdentityPart:
        parts, rest = [self._split(value) for value in node.inputs], None
        if any(part.rest for part in parts):
            rests = [
                part.rest or self._emit(name, Constant(Const(torch.zeros_like(part.index))), [], value.shape)
                for part, value in zip(parts, node.inputs, strict=True)
            ]
            rest = self._emit(name, op, rests, node.output.shape)

        def moved(arrays: Sequence[np.ndarray]) -> np.ndarray:
            if all(array.size == 1 for array in arrays) and len({array.item() for array in arrays}) == 1:
                return arrays[0].reshape(())
            flat = [np.broadcast_to(a, v.shape).ravel() for a, v in zip(arrays, node.inputs, strict=True)]
            return np.asarray(np.concatenate(flat)[op.index(*(v.shape for v in node.inputs)).numpy()])

        index = op.run(*(part.index for part in parts))
        return _IdentityPart(
            index, moved([part.c for part in parts]), moved([part.error for part in parts]), rest
        )

    def minus(self, y: Value, x: Value, multiple: float) -> Value:
        name, split, own = f"{y.name} - {multiple:g} {x.name}", self._split(y), self.splits[x].index
        if ((split.index != own.reshape(y.shape)) & (split.index > 0)).any():
            split = _unsplit(y)
        if x.shape != y.shape:
            x = self._emit(f"{name}/reshape", Reshape(y.shape), [x], y.shape)
        present = _fractions(split.index > 0)
        left = np.asarray(split.c * present - Fraction(multiple))
        terms = [split.rest] if split.rest else []
        if (left != 0).any() or not terms:
            slope = compact(_floats(left))
            op = Affine(Const(slope), rounded=bool((_fractions(slope) != left).any()))
            terms.append(self._emit(f"{name}/scale", op, [x], y.shape))
        if error := max(np.asarray(split.error * present).flat):
            terms.append(self._emit(f"{name}/rounding", _unknown_slope(error), [x], y.shape))
        total = terms.pop(0)
        for count, term in enumerate(terms):
            total = self._emit(name + "/add" * count, Add(), [total, term], y.shape)
        return total


def _unsplit(value: Value) -> _IdentityPart:
    return _IdentityPart(exact(0.0).expand(value.shape), _fractions(0), _fractions(0), value)


def _unknown_slope(error: Fraction) -> Activation:
    """What is left of a skip through a rounded scale, as in x / std * std."""
    most = float(error) * (1 + error_of(1)) + TINY
    return Activation(_UnknownSlope("rounding", lambda x: 0 * x, (), (Box.of(-most, most),), noise=most))
