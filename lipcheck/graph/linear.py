"""Linear operators on flat float64 vectors, which can be applied from either side."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph.box import Shape
from lipcheck.graph.geometry import ConvGeometry
from lipcheck.graph.patches import ReceptiveField
from lipcheck.rounding import error_of

Apply = Callable[[Tensor], Tensor]

_SQUARABLE = 1e-150


class LinearOperator:
    """T, acting on the last axis. A computed T x is within a few roundings per term of `abs` |x|."""

    def apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def adjoint(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def abs(self) -> LinearOperator:
        """At least |T|, entry by entry. Operators with negative entries override this."""
        return self

    @property
    def transposed(self) -> LinearOperator:
        return _Transposed(self)

    @property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        """Two without negative entries. The first is positive where T is negative, the second where T is."""
        return self.abs, self.abs

    @property
    def row_lengths(self) -> Tensor | None:
        """At least their l2 lengths, where those say more than `abs` does."""
        return None

    @property
    def single(self) -> LinearOperator:
        """For vectors in float32, which only a search uses."""
        return self

    @property
    def exact_count(self) -> float:
        """How many entries `exact_entries` may list. Infinite where they are not known without rounding."""
        return math.inf

    def exact_entries(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The row, the column and the value of each that is not 0."""
        raise NotImplementedError

    @property
    def work(self) -> int:
        raise NotImplementedError

    def window_behind(self, window: ReceptiveField) -> ReceptiveField | None:
        """Where the adjoint of a row in that window lies, if it stays a patch."""
        return None

    def adjoint_of_patches(self, y: Tensor, window: ReceptiveField, index: Tensor) -> Tensor:
        """For rows in `window`, at the entries `index`. Past the edge of the map the result is not yet 0."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Transposed(LinearOperator):
    original: LinearOperator

    def apply(self, x: Tensor) -> Tensor:
        return self.original.adjoint(x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.original.apply(y)

    @property
    def abs(self) -> LinearOperator:
        return self.original.abs.transposed

    @property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        negative, positive = self.original.parts
        return negative.transposed, positive.transposed

    @property
    def work(self) -> int:
        return self.original.work


@dataclass(frozen=True, eq=False)
class Scaling(LinearOperator):
    """A diagonal matrix. Without `factors` it is the identity."""

    factors: Tensor | None = None
    is_rounded: bool = False

    def apply(self, x: Tensor) -> Tensor:
        return x if self.factors is None else x * self.factors

    def adjoint(self, y: Tensor) -> Tensor:
        return self.apply(y)

    @cached_property
    def abs(self) -> LinearOperator:
        return self if self.factors is None else Scaling(self.factors.abs())

    @property
    def transposed(self) -> LinearOperator:
        return self

    @cached_property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        factors = torch.ones((), dtype=torch.float64) if self.factors is None else self.factors
        return Scaling((-factors).relu()), Scaling(factors.relu())

    @cached_property
    def single(self) -> LinearOperator:
        return self if self.factors is None else Scaling(self.factors.float())

    @property
    def exact_count(self) -> float:
        return math.inf if self.is_rounded else 0

    def exact_entries(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        return (
            torch.arange(rows),
            torch.arange(rows),
            torch.ones(rows) if self.factors is None else self.factors,
        )

    @property
    def work(self) -> int:
        return 0 if self.factors is None else budget.ENTRY_WORK * len(self.factors)

    def window_behind(self, window: ReceptiveField) -> ReceptiveField:
        return window

    def adjoint_of_patches(self, y: Tensor, window: ReceptiveField, index: Tensor) -> Tensor:
        return y if self.factors is None else y * self.factors[index]


IDENTITY = Scaling()


@dataclass(frozen=True, eq=False)
class DenseMatrix(LinearOperator):
    entries: Tensor
    sizes: Tensor | None = None
    """Stands for the absolute values where each entry is a sum of terms that may cancel."""

    def apply(self, x: Tensor) -> Tensor:
        return x @ self.entries.T

    def adjoint(self, y: Tensor) -> Tensor:
        return y @ self.entries

    @cached_property
    def abs(self) -> LinearOperator:
        return DenseMatrix(self.entries.abs() if self.sizes is None else self.sizes)

    @property
    def transposed(self) -> LinearOperator:
        return DenseMatrix(self.entries.T, None if self.sizes is None else self.sizes.T)

    @cached_property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        """Where terms cancel, rounding may have set the sign."""
        cancelled = 0.0 if self.sizes is None else (self.sizes - self.entries.abs()).abs()
        return DenseMatrix((-self.entries).relu() + cancelled), DenseMatrix(self.entries.relu() + cancelled)

    @cached_property
    def row_lengths(self) -> Tensor:
        entries = self.entries.abs()
        entries = entries if self.sizes is None else entries + error_of(entries.shape[1]) * self.sizes
        return (entries + _SQUARABLE).norm(dim=1)

    @cached_property
    def single(self) -> LinearOperator:
        return DenseMatrix(self.entries.float())

    @property
    def exact_count(self) -> float:
        return self.entries.numel() if self.sizes is None else math.inf

    def exact_entries(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        row, column = self.entries.nonzero(as_tuple=True)
        return row, column, self.entries[row, column]

    @property
    def work(self) -> int:
        return self.entries.numel() + budget.ENTRY_WORK * sum(self.entries.shape)


@dataclass(frozen=True, eq=False)
class IndexMap(LinearOperator):
    """Copies the entries at `index` of a vector of that size. The index `size` gives a 0."""

    index: Tensor
    size: int

    def apply(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, 1)).index_select(-1, self.index)

    def adjoint(self, y: Tensor) -> Tensor:
        return y.new_zeros(*y.shape[:-1], self.size + 1).index_add(-1, self.index, y)[..., :-1]

    @property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        return IndexMap(torch.full_like(self.index, self.size), self.size), self

    @property
    def exact_count(self) -> float:
        return 0

    def exact_entries(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        row = (self.index < self.size).nonzero()[:, 0]
        return row, self.index[row], torch.ones(len(row))

    @property
    def work(self) -> int:
        return 3 * budget.ENTRY_WORK * (self.size + len(self.index))


@dataclass(frozen=True, eq=False)
class Butterfly(LinearOperator):
    """Turns (a, b, rest) into `factor` (a + b, a + sign b, sqrt(2) rest). a and b have `pairs` entries."""

    size: int
    pairs: int
    factor: float
    sign: int = -1

    def apply(self, x: Tensor) -> Tensor:
        a, b, rest = x.split([self.pairs, self.pairs, self.size - 2 * self.pairs], -1)
        return torch.cat([a + b, a.add(b, alpha=self.sign), math.sqrt(2) * rest], -1) * self.factor

    def adjoint(self, y: Tensor) -> Tensor:
        return self.apply(y)

    @property
    def abs(self) -> LinearOperator:
        return replace(self, sign=1)

    @property
    def work(self) -> int:
        return 3 * budget.ENTRY_WORK * self.size


@dataclass(frozen=True, eq=False)
class _Shaped(LinearOperator):
    """Runs on tensors of the first shape, gives the second, and takes about `products` multiplications."""

    shapes: tuple[Shape, Shape]
    products: int

    @property
    def work(self) -> int:
        entries = sum(map(math.prod, self.shapes))
        return budget.SLOW_PRODUCT_WORK * self.products + 5 * budget.ENTRY_WORK * entries

    def _in_chunks(self, fn: Apply, x: Tensor, source: Shape, target: Shape) -> Tensor:
        if not x.numel():
            return x.new_zeros(*x.shape[:-1], math.prod(target))
        rows = max(1, budget.BATCH_ENTRIES // max(math.prod(source), math.prod(target)))
        parts = [fn(part).reshape(len(part), -1) for part in x.reshape(-1, *source).split(rows)]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Traced(_Shaped):
    """Any linear function. Autograd gives its adjoint."""

    run: Apply
    run_abs: Apply

    def apply(self, x: Tensor) -> Tensor:
        return self._in_chunks(torch.vmap(self.run), x, *self.shapes)

    def adjoint(self, y: Tensor) -> Tensor:
        def pulled(rows: Tensor) -> Tensor:
            keeps_gradient = rows.requires_grad and torch.is_grad_enabled()
            with torch.enable_grad():
                probe = rows.new_zeros(len(rows), *self.shapes[0]).requires_grad_()
                pairing = (torch.vmap(self.run)(probe) * rows).sum() + 0 * probe.sum()
                return torch.autograd.grad(pairing, probe, create_graph=keeps_gradient)[0]

        return self._in_chunks(pulled, y, *self.shapes[::-1])

    @cached_property
    def abs(self) -> LinearOperator:
        return replace(self, run=self.run_abs)

    def stored(self, device: str, most: float) -> LinearOperator:
        """As a matrix, if that has at most so many entries."""
        columns, rows = map(math.prod, self.shapes)
        if columns * max(columns, rows) > most:
            return self
        units = torch.eye(columns, dtype=torch.float64, device=device)
        return DenseMatrix(self.apply(units).T.contiguous(), self.abs.apply(units).T)


@dataclass(frozen=True, eq=False)
class Convolution(_Shaped):
    """With as many zeros before as after each axis."""

    weight: Tensor
    geometry: ConvGeometry

    @cached_property
    def _padding(self) -> Shape:
        return tuple(before for before, _ in self.geometry.padding)

    @cached_property
    def _spans(self) -> Shape:
        return tuple(
            d * (k - 1) + 1 for d, k in zip(self.geometry.dilation, self.weight.shape[2:], strict=True)
        )

    def apply(self, x: Tensor) -> Tensor:
        def pushed(rows: Tensor) -> Tensor:
            return self.geometry.apply(rows.flatten(0, 1), self.weight)

        return self._in_chunks(pushed, x, *self.shapes)

    def adjoint(self, y: Tensor) -> Tensor:
        axes = zip(self.shapes[0][2:], self._padding, self._spans, self.geometry.stride, strict=True)
        unread = tuple((size + 2 * pad - span) % stride for size, pad, span, stride in axes)
        return self._in_chunks(
            lambda rows: self._spread(rows.flatten(0, 1), self._padding, unread), y, *self.shapes[::-1]
        )

    def _spread(self, y: Tensor, padding: Shape, unread: Shape) -> Tensor:
        stride, dilation, groups = self.geometry.stride, self.geometry.dilation, self.geometry.groups
        return torch.convolution(y, self.weight, None, stride, padding, dilation, True, unread, groups)

    @cached_property
    def abs(self) -> LinearOperator:
        return replace(self, weight=self.weight.abs())

    @cached_property
    def parts(self) -> tuple[LinearOperator, LinearOperator]:
        return replace(self, weight=(-self.weight).relu()), replace(self, weight=self.weight.relu())

    @cached_property
    def row_lengths(self) -> Tensor:
        squares = replace(self, weight=(self.weight.abs() + _SQUARABLE).square())
        return squares.apply(self.weight.new_ones(math.prod(self.shapes[0]))).sqrt()

    @cached_property
    def single(self) -> LinearOperator:
        return replace(self, weight=self.weight.float())

    def window_behind(self, window: ReceptiveField) -> ReceptiveField | None:
        if window.shape != self.shapes[1]:
            return None
        grown = window.behind(self.shapes[0], self.geometry.stride, self._padding, self._spans)
        return grown if grown.size <= math.prod(grown.shape) else None

    def adjoint_of_patches(self, y: Tensor, window: ReceptiveField, index: Tensor) -> Tensor:
        none = (0,) * len(window.extent)
        return self._spread(y.reshape(-1, window.shape[1], *window.extent), none, none).reshape(
            *y.shape[:2], -1
        )
