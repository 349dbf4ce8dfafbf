"""Tensor arithmetic in the graph's vocabulary, shared by the readers of every format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.graph import Const, ConvGeometry, Shape, StoredLayer, Value
from lipcheck.ops import activations
from lipcheck.ops.assembly import Assembly, Operand
from lipcheck.ops.curves import Curve
from lipcheck.ops.decisions import JUMPS, RELATIONS, Comparison, Ranking, Selection, Take
from lipcheck.ops.entrywise import Activation, Add, Affine, Extremum, Mul
from lipcheck.ops.layers import Conv, Dense
from lipcheck.ops.moves import Concat, Expand, Move, Reshape
from lipcheck.ops.opaque import Opaque
from lipcheck.ops.pooling import MaxPool, Sum
from lipcheck.ops.products import MatMul
from lipcheck.ops.windows import Taps

__all__ = ["Builder", "Operand", "number"]


def number(value: float) -> Const:
    return Const(torch.tensor(value, dtype=torch.float64))


class Builder(Assembly):
    """Each method takes values or constants, broadcasts as numpy does, and picks the tightest operator.

    Arithmetic on constants alone is real arithmetic: a reader folds integer and shape arithmetic itself.
    Operators without a method here go through `apply`, with non-negative axes.
    """

    def _misfit(self, *shapes: Shape) -> ModelError:
        listed = " and ".join(map(str, shapes))
        return ModelError(f"'{self.name}' cannot combine the shapes {listed}. Check the input shape.")

    def _common_shape(self, *shapes: Shape) -> Shape:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise self._misfit(*shapes) from None

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        """One entry of `shape` may be -1."""
        size, known = math.prod(x.shape), math.prod(length for length in shape if length != -1)
        target = tuple(size // max(1, known) if length == -1 else length for length in shape)
        if math.prod(target) != size:
            raise self._misfit(x.shape, tuple(shape))
        return x if target == x.shape else self.apply(Reshape(target), x)

    def expand(self, x: Operand, shape: Sequence[int]) -> Operand:
        target = self._common_shape(x.shape, tuple(shape))
        if math.prod(target) == math.prod(x.shape):
            return self.reshape(x, target)
        return self.apply(Expand(target), x)

    def permute(self, x: Operand, order: Sequence[int]) -> Operand:
        order = [axis % len(x.shape) for axis in order]
        long_axes = [axis for axis in order if x.shape[axis] != 1]
        if long_axes == sorted(long_axes):
            return self.reshape(x, [x.shape[axis] for axis in order])
        return self.apply(Move(partial(torch.permute, dims=order), "transpose"), x)

    def swap_last(self, x: Operand) -> Operand:
        return self.permute(x, [*range(len(x.shape) - 2), -1, -2])

    def move(self, label: str, fn: Callable[..., Tensor], *operands: Operand) -> Operand:
        """`fn` only copies entries of its arguments, or writes zeros. It must not add entries together.

        It works out of place, in any float dtype, on its arguments' device. Constants become a shift.
        """
        values = [operand for operand in operands if isinstance(operand, Value)]
        if len(values) in (0, len(operands)):
            return self.apply(Move(fn, label), *operands)

        def without_consts(*tensors: Tensor) -> Tensor:
            rest = iter(tensors)
            return fn(
                *(next(rest) if isinstance(o, Value) else tensors[0].new_zeros(o.shape) for o in operands)
            )

        moved = self.apply(Move(without_consts, label), *values)
        fill = fn(
            *(o.tensor.double() if isinstance(o, Const) else torch.zeros(o.shape).double() for o in operands)
        )
        used = [o for o in operands if isinstance(o, Const) and o.tensor.any()]
        return self.add(moved, Const(fill, used[0].source if len(used) == 1 else None)) if used else moved

    def concat(self, operands: Sequence[Operand], axis: int) -> Operand:
        parts = [operand for operand in operands if math.prod(operand.shape)] or [operands[0]]
        axis %= len(parts[0].shape)
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
            raise self._misfit(*(part.shape for part in parts))
        return parts[0] if len(parts) == 1 else self.apply(Concat(axis), *parts)

    def pad(self, x: Operand, padding: Sequence[tuple[int, int]], mode: str, fill: float = 0.0) -> Operand:
        """(before, after) for every axis; negative amounts crop. Modes: constant, reflect, edge, wrap."""
        if not any(map(any, padding)):
            return x
        if mode == "constant":
            fn = partial(
                torch.nn.functional.pad, pad=[amount for pair in reversed(padding) for amount in pair]
            )
            padded = self.move("pad", fn, x)
            if not fill:
                return padded
            return self.add(padded, Const(fn(torch.zeros(x.shape, dtype=torch.float64), value=fill)))
        indices = {}
        for axis, (size, (before, after)) in enumerate(zip(x.shape, padding, strict=True)):
            if not size and max(before, after) > 0:
                raise ModelError(f"'{self.name}' pads from an axis with no entries. Check the input shape.")
            if before or after:
                index = np.pad(np.arange(size), (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
                indices[axis] = torch.from_numpy(index[max(-before, 0) : len(index) + min(after, 0)])
        return self.move("pad", partial(_select, indices), x)

    def _with_const(self, op: Affine, x: Operand, const: Const) -> Operand:
        return self.apply(op, self.expand(x, const.shape))

    def _joined(self, op: Add | Mul | Extremum, a: Operand, b: Operand) -> Operand:
        return self.apply(op, self.expand(a, b.shape), self.expand(b, a.shape))

    def add(self, a: Operand, b: Operand) -> Operand:
        if isinstance(b, Const):
            return self._with_const(Affine(shift=b), a, b)
        return self.add(b, a) if isinstance(a, Const) else self._joined(Add(), a, b)

    def neg(self, x: Operand) -> Operand:
        return x.map(torch.neg) if isinstance(x, Const) else self.mul(x, number(-1.0))

    def sub(self, a: Operand, b: Operand) -> Operand:
        if isinstance(a, Value) and isinstance(b, Value):
            return self._joined(Add(subtract=True), a, b)
        return self.add(a, b.map(lambda tensor: -tensor.double()) if isinstance(b, Const) else self.neg(b))

    def mul(self, a: Operand, b: Operand) -> Operand:
        if isinstance(a, Const) and isinstance(b, Const):
            stored = sorted(
                (const for const in (a, b) if const.source), key=lambda const: -const.tensor.numel()
            )
            source = stored[0].source if stored and a.source != b.source else None
            return Const(self.expand(a, b.shape).tensor.double() * b.tensor.double(), source)  # type: ignore[union-attr]
        if isinstance(b, Const):
            return self._with_const(Affine(scale=b), a, b)
        if isinstance(a, Const):
            return self.mul(b, a)
        return self.activation(activations.power(2), a) if a is b else self._joined(Mul(), a, b)

    def div(self, a: Operand, b: Operand) -> Operand:
        if isinstance(b, Value):
            return self.mul(a, self.activation(activations.power(-1), b))
        if isinstance(a, Const):
            return Const(a.tensor.double() / b.tensor.double(), a.source if a.source != b.source else None)
        exact = bool((b.tensor.double().frexp().mantissa.abs() == 0.5).all())
        return self._with_const(Affine(scale=Const(1 / b.tensor.double()), rounded=not exact), a, b)

    def extremum(self, label: str, a: Operand, b: Operand) -> Operand:
        """`label` is "max" or "min"."""
        if isinstance(b, Const):
            curve = activations.clip(lo=b.tensor) if label == "max" else activations.clip(hi=b.tensor)
            return self.activation(curve, self.expand(a, b.shape))
        return self.extremum(label, b, a) if isinstance(a, Const) else self._joined(Extremum(label), a, b)

    def where(self, mask: Tensor, a: Operand, b: Operand) -> Operand:
        """For a mask that does not depend on the input."""
        return self.move("where", lambda yes, no: torch.where(mask.to(yes.device), yes, no), a, b)

    def activation(self, curve: Curve, x: Operand) -> Operand:
        return self.apply(Activation(curve), x)

    def jump(
        self, label: str, fn: Callable[..., Tensor], shape: Sequence[int], *operands: Operand
    ) -> Operand:
        """A discontinuous operator: sign, rounding, a comparison, argmax, quantisation."""
        return self.apply(Opaque(label, "unbounded", JUMPS, tuple(shape), fn), *operands)

    def compare(
        self, label: str, relation: str, a: Operand, b: Operand, *, written: float | None = None
    ) -> Operand:
        """`relation` is gt, ge, lt, le, or sign for the sign of a - b. One side must depend on the input."""
        outcomes, shape = RELATIONS[relation], self._common_shape(a.shape, b.shape)
        if isinstance(a, Const):
            a, b, outcomes = b, a, outcomes[::-1]
        threshold = b.tensor.double() if isinstance(b, Const) else None
        op = Comparison(label, shape=shape, outcomes=outcomes, threshold=threshold, written=written)
        return self.apply(op, *(self.expand(side, shape) for side in (a, b) if isinstance(side, Value)))

    def negation(self, mask: Value) -> Operand:
        """For a mask of zeros and ones."""
        return self.apply(Affine(number(-1.0), number(1.0)), mask)

    def connect(self, label: str, a: Value, b: Value) -> Operand:
        """`label` is "and" or "or", for masks of zeros and ones."""
        both = self._joined(Mul(), a, b)
        return both if label == "and" else self.sub(self.add(a, b), both)

    def select(self, label: str, mask: Value, yes: Operand, no: Operand) -> Operand:
        """For a mask that depends on the input."""
        shape = self._common_shape(mask.shape, yes.shape, no.shape)
        first, second = (side.tensor if isinstance(side, Const) else None for side in (yes, no))
        values = [self.expand(each, shape) for each in (mask, yes, no) if isinstance(each, Value)]
        return self.apply(Selection(label, shape=shape, sides=(first, second)), *values)

    def ranking(self, label: str, x: Operand, axis: int, count: int, *, descending: bool) -> Operand:
        """The places of the first `count` entries in sorted order. Of equal entries the first comes first."""
        axis %= len(x.shape)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.apply(Ranking(label, shape=shape, axis=axis, descending=descending), x)

    def take(
        self,
        label: str,
        pick: Callable[[Tensor, Tensor], Tensor],
        shape: Sequence[int],
        x: Value,
        places: Value,
    ) -> Operand:
        """pick(x, places) indexes one axis of x, by places that depend on the input."""
        return self.apply(Take(label, shape=tuple(shape), pick=pick), x, places)

    def dense(self, x: Operand, weight: Const, bias: Const | None = None) -> Operand:
        """x @ weight' + bias, for a weight (out, in)."""
        if x.shape[-1:] != weight.shape[-1:]:
            raise self._misfit(x.shape, weight.shape)
        if bias is None or (
            bias.shape[-1:] == weight.shape[-2:-1]
            and len(bias.shape) <= len(x.shape)
            and bias.tensor.numel() == weight.shape[-2]
        ):
            return self.apply(Dense(weight, bias and bias.map(torch.flatten)), x)
        return self.add(self.apply(Dense(weight, None), x), bias)

    def conv(
        self,
        x: Operand,
        weight: Const,
        bias: Const | None,
        geometry: ConvGeometry,
        padded: ConvGeometry | None = None,
    ) -> Operand:
        channels = weight.shape[0] if geometry.transposed else weight.shape[1] * geometry.groups
        op = Conv(weight, bias, geometry, padded=padded)
        if len(x.shape) != len(weight.shape) or x.shape[1] != channels or min(op.shape_for(x.shape)) < 1:
            raise self._misfit(x.shape, weight.shape)
        return self.apply(op, x)

    def matmul(self, a: Operand, b: Operand) -> Operand:
        """With numpy's rules for vectors and batches. A constant on either side makes a dense layer."""
        if len(b.shape) == 1:
            product = self.matmul(a, self.reshape(b, (*b.shape, 1)))
            return self.reshape(product, product.shape[:-1])
        if len(a.shape) == 1:
            product = self.matmul(self.reshape(a, (1, *a.shape)), b)
            return self.reshape(product, product.shape[:-2] + product.shape[-1:])
        if a.shape[-1] != b.shape[-2]:
            raise self._misfit(a.shape, b.shape)
        batch = self._common_shape(a.shape[:-2], b.shape[:-2])
        if isinstance(b, Const):
            weight = b.map(lambda w: w.reshape(w.shape[-2:]).T if math.prod(w.shape[:-2]) == 1 else w.mT)
            return self.dense(self.expand(a, (*batch, 1, 1)), weight)
        if isinstance(a, Const):
            return self.swap_last(self.matmul(self.swap_last(b), self.swap_last(a)))
        return self.apply(MatMul(), self.expand(a, (*batch, 1, 1)), self.expand(b, (*batch, 1, 1)))

    def reduce(self, how: str, x: Operand, axes: Sequence[int], *, keep: bool) -> Operand:
        """`how` is "sum", "mean", "max" or "min". No axes means nothing to do."""
        if not axes or not x.shape:
            return x
        axes = tuple(sorted({axis % len(x.shape) for axis in axes}))
        if how == "min":
            return self.neg(self.reduce("max", self.neg(x), axes, keep=keep))
        whole = {axis: Taps.adaptive(x.shape[axis], 1) for axis in axes} if how == "max" else {}
        result = self.apply(MaxPool(whole, "max") if whole else Sum(axes, mean=how == "mean"), x)
        return (
            result
            if keep
            else self.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])
        )

    def embedding(self, table: Const, tokens: Sequence[int]) -> Value:
        """A lookup of tokens that the user supplies. Its result becomes an input of the graph."""
        sources = (table.source,) if table.source else ()
        self.unplaced.append(
            StoredLayer(self.name, "embedding", table.shape, lambda: table.tensor, None, sources)
        )
        self.assume(
            f"Tokens are integers, so the model is measured from the embeddings that '{self.name}' gives."
        )
        return self.input(self.name, (*tokens, *table.shape[1:]))


def _select(indices: dict[int, Tensor], x: Tensor) -> Tensor:
    for axis, index in indices.items():
        x = x.index_select(axis, index.to(x.device))
    return x
