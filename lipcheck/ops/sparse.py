"""Affine maps as sparse matrices, which are the same however a model spells them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lipcheck.graph import Node, Shape, Value
from lipcheck.ops.entrywise import Add, Affine, Diagonal
from lipcheck.ops.layers import Dense
from lipcheck.ops.moves import Copying, Reshape
from lipcheck.ops.pooling import Resample, Sum
from lipcheck.ops.windows import Taps
from lipcheck.rounding import error_of

Matrix: TypeAlias = sparse.csr_array

MOST_ENTRIES = 2**23
_MODERATE = 1e100


class NotSparse(Exception):
    """The matrix has too many entries, or entries so large or small that a product could leave the floats."""


@dataclass(frozen=True, eq=False)
class Form:
    """A tensor's entries, one to a row, as affine functions of other tensors' entries.

    Column 0 holds the constant terms. `sizes` is the same map with every term's absolute value, and each
    entry of `matrix` is within error_of(roundings) times that of the real one.
    """

    matrix: Matrix
    sizes: Matrix
    roundings: int = 0

    @staticmethod
    def of(matrix: Matrix, roundings: int = 0) -> Form:
        matrix.eliminate_zeros()
        return Form(_moderate(matrix), abs(matrix), roundings)

    @property
    def errors(self) -> Matrix:
        return self.sizes * (error_of(self.roundings) if self.roundings else 0.0)

    def columns(self, chosen: slice) -> Form:
        return Form(self.matrix[:, chosen], self.sizes[:, chosen], self.roundings)

    def transposed(self) -> Form:
        return Form(self.matrix.T.tocsr(), self.sizes.T.tocsr(), self.roundings)

    def __add__(self, other: Form) -> Form:
        total, roundings = self.matrix + other.matrix, max(self.roundings, other.roundings)
        # Taking the larger term off a rounded sum is exact, and so shows whether the sum was.
        lost = (
            roundings
            or differ(total - self.matrix, other.matrix)
            or differ(total - other.matrix, self.matrix)
        )
        return Form(total, self.sizes + other.sizes, roundings + bool(lost))

    def __neg__(self) -> Form:
        return Form(-self.matrix, self.sizes, self.roundings)

    def __sub__(self, other: Form) -> Form:
        return self + -other

    def __matmul__(self, inner: Form) -> Form:
        """`self` has a column for each row of `inner`, and none for constants."""
        terms = int(np.diff(inner.sizes.indptr)[self.sizes.indices].sum())
        if terms > MOST_ENTRIES:
            raise NotSparse
        sizes, roundings = _moderate(self.sizes @ inner.sizes), self.roundings + inner.roundings
        if roundings or terms > sizes.nnz or not _multiply_exactly(self.matrix.data, inner.matrix.data):
            roundings += 1 + int(np.diff(self.sizes.indptr).max(initial=0))
        return Form(self.matrix @ inner.matrix, sizes, roundings)


def differ(a: Matrix, b: Matrix) -> bool:
    return bool((a != b).nnz)


def _moderate(matrix: Matrix) -> Matrix:
    sizes = np.abs(matrix.data)
    if not ((sizes < _MODERATE) & (sizes > 1 / _MODERATE)).all():
        raise NotSparse
    return matrix


def _multiply_exactly(a: Any, b: Any) -> bool:
    """If one side is all powers of two, or neither has more than half of a float's digits."""
    spare = [
        np.bitwise_or.reduce(np.ascontiguousarray(factors).view(np.int64), initial=0) for factors in (a, b)
    ]
    return any(bits % 2**52 == 0 for bits in spare) or all(bits % 2**27 == 0 for bits in spare)


def flat(tensor: Tensor, shape: Shape) -> Any:
    return tensor.detach().cpu().expand(shape).reshape(-1).double().numpy()


def one_per_row(columns: Any, width: int, entries: Any = 1.0) -> Matrix:
    """A column below 0 leaves its row empty."""
    used = columns >= 0
    data = np.broadcast_to(entries, columns.shape)[used]
    return Matrix((data, columns[used], np.append(0, used.cumsum())), shape=(len(columns), width))


def diagonal(entries: Any, roundings: int = 0) -> Form:
    return Form.of(one_per_row(np.arange(len(entries)), len(entries), entries), roundings)


def constant(tensor: Tensor, shape: Shape, width: int, roundings: int = 0) -> Form:
    return Form.of(one_per_row(np.zeros(math.prod(shape), int), width, flat(tensor, shape)), roundings)


def variables(values: Sequence[Value]) -> dict[Value, Form]:
    """Each entry of each value gets a column of its own, in order."""
    starts = list(accumulate((value.size for value in values), initial=1))
    if starts[-1] > MOST_ENTRIES:
        raise NotSparse
    return {
        value: Form.of(one_per_row(start + np.arange(value.size), starts[-1]))
        for value, start in zip(values, starts, strict=False)
    }


def is_local(node: Node | None) -> bool:
    """Whether it is affine, and reads one entry of each input for each of its own."""
    return node is not None and bool(node.inputs) and isinstance(node.op, Copying | Diagonal | Add)


def is_sparse(node: Node | None) -> bool:
    if node is not None and isinstance(op := node.op, Dense):
        return len(op.weight.shape) == 2 and node.output.size * op.weight.shape[1] <= MOST_ENTRIES
    return is_local(node) or (node is not None and isinstance(node.op, Sum | Resample))


def _along_one_axis(taps: Taps) -> Matrix:
    rows = np.arange(taps.outputs).repeat(taps.index.shape[1])
    places = (rows, taps.index.flatten().numpy())
    return Matrix((taps.weight.flatten().numpy(), places), shape=(taps.outputs, taps.size))


def _sums(node: Node) -> Form:
    op, (x,) = node.op, node.inputs
    if isinstance(op, Sum):
        rows = torch.arange(node.output.size).reshape(node.output.shape).expand(x.shape).reshape(-1).numpy()
        share = node.output.size / max(1, x.size) if op.mean else 1.0
        return Form.of(one_per_row(rows, node.output.size, share).T.tocsr(), int(math.frexp(share)[0] != 0.5))
    if isinstance(op, Dense):
        weight = Matrix(op.weight.tensor.detach().double().numpy())
        return Form.of(sparse.kron(sparse.eye_array(math.prod(x.shape[:-1])), weight, "csr"))
    assert isinstance(op, Resample)
    if node.output.size * math.prod(taps.index.shape[1] for taps in op.axes.values()) > MOST_ENTRIES:
        raise NotSparse
    factors = [
        _along_one_axis(op.axes[axis]) if axis in op.axes else sparse.eye_array(length)
        for axis, length in enumerate(x.shape)
    ]
    return Form.of(reduce(lambda a, b: sparse.kron(a, b, "csr"), factors).tocsr(), 8 * len(factors))


def stacked(forms: Sequence[Form]) -> Form:
    if len(forms) == 1:
        return forms[0]
    matrix = sparse.vstack([f.matrix for f in forms], "csr")
    sizes = sparse.vstack([f.sizes for f in forms], "csr")
    return Form(matrix, sizes, max(form.roundings for form in forms))


def picked(form: Form, rows: Any) -> Form:
    """A row below 0 is a row of zeros."""
    if (rows < 0).any():
        form = stacked([form, Form.of(Matrix((1, form.matrix.shape[1])))])
    if np.diff(form.sizes.indptr)[rows].sum() > MOST_ENTRIES:
        raise NotSparse
    return Form(form.matrix[rows], form.sizes[rows], form.roundings)


def through(node: Node, inputs: Sequence[Form]) -> Form:
    """The linear part of a sparse node, applied."""
    op = node.op
    if isinstance(op, Reshape) or (isinstance(op, Affine) and op.scale is None):
        return inputs[0]
    if isinstance(op, Add):
        return inputs[0] - inputs[1] if op.subtract else inputs[0] + inputs[1]
    if isinstance(op, Diagonal):
        return diagonal(flat(op.slope, node.output.shape), 4 * bool(op.error)) @ inputs[0]
    if isinstance(op, Copying):
        return picked(stacked(inputs), op.index(*(value.shape for value in node.inputs)).reshape(-1).numpy())
    return _sums(node) @ inputs[0]


def affine_forms(nodes: Sequence[Node], known: dict[Value, Form]) -> dict[Value, Form]:
    """The known forms, and those of the sparse nodes' outputs. Raises NotSparse."""
    forms = dict(known)
    for node in nodes:
        form = through(node, [forms[value] for value in node.inputs])
        if isinstance(op := node.op, Diagonal | Dense):
            shift = op.run(torch.zeros(node.inputs[0].shape, dtype=torch.float64))
            if shift.any():
                rounded = 0 if isinstance(op, Affine | Dense) else 8
                form += constant(shift, node.output.shape, form.matrix.shape[1], rounded)
        forms[node.output] = form
    return forms


def schur_bound(matrix: Matrix) -> float:
    """|M| <= sqrt(the largest absolute row sum times the largest absolute column sum)."""
    rows, columns = (float(abs(matrix).sum(axis).max(initial=0.0)) for axis in (1, 0))
    return math.sqrt(rows) * math.sqrt(columns) * (1 + error_of(max(matrix.shape) + 4))
