"""Operators that act along each of some axes in turn: pooling, resizing and sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph import Shape
from lipcheck.graph.box import EVERYTHING, TINY, Box, around
from lipcheck.ops.base import Linear, Op, Site, count, largest, reduced, transposed, with_rank
from lipcheck.ops.stencil import Stencil, grid
from lipcheck.ops.windows import Taps, Window
from lipcheck.rounding import Number, error_of, ratio, root, times
from lipcheck.spectral import dense_norm

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable

_MOST_DENSE_ENTRIES = 4_000_000


def _resized(shape: Shape, axes: Mapping[int, Taps]) -> Shape:
    return tuple(axes[axis].outputs if axis in axes else size for axis, size in enumerate(shape))


def _sum_along(x: Tensor, axes: Mapping[int, Taps]) -> Tensor:
    for axis, taps in axes.items():
        x = taps.sum_along(x, axis)
    return x


def _largest_over(weight: Tensor, rank: int, axes: Sequence[int]) -> Tensor:
    return with_rank(weight, rank).amax(tuple(axes), keepdim=True)


def _past_underflow(image: Box, box: Box) -> Box:
    """For sums with weights of 0 or more, which are not negative unless a term is."""
    return Box(image.lo - TINY, image.hi + TINY).within(0.0 if (box.lo >= 0).all() else -torch.inf, torch.inf)


def _taps_norm(taps: Taps, site: Site) -> Number:
    """The spectral norm, or on a long axis Schur's bound: sqrt(largest row sum * largest column sum)."""
    absolute = taps.absolute()
    schur = root(times(largest(absolute.weight.sum(1)), largest(absolute.column_sums())))
    schur_bound = times(schur, 1 + error_of(taps.index.numel()))
    if taps.outputs * taps.size > _MOST_DENSE_ENTRIES:
        return schur_bound
    # Weights such as 1/3 are rounded, which moves the norm by a rounding of the absolute matrix's norm.
    spectral = dense_norm(taps.matrix(), site.choices).upper + error_of(8) * float(schur)
    return min(schur_bound, Decimal(spectral))


@dataclass(frozen=True, eq=False)
class Resample(Linear):
    """A Kronecker product of one matrix per axis, whose norm is the product of theirs."""

    axes: Mapping[int, Taps]
    label: str
    kind = "pool"

    def run(self, *inputs: Tensor) -> Tensor:
        return _sum_along(inputs[0], self.axes)

    def shape_for(self, *shapes: Shape) -> Shape:
        return _resized(shapes[0], self.axes)

    def stencil(self, shape: Shape, rank: int) -> Stencil | None:
        if not rank or min(self.axes, default=0) < len(shape) - rank:
            return None
        weight, offsets, stride = 1.0, [], []
        for axis in range(len(shape) - rank, len(shape)):
            taps = self.axes.get(axis) or Taps.sums(Window(1, 1), 1)
            if taps.window is None:
                return None
            positions = taps.window.positions(taps.size)
            used = taps.weight[(positions >= 0) & (positions < taps.size)].unique()
            if len(used) != 1:
                return None
            weight *= used.item()
            offsets.append(positions[0])
            stride.append(taps.window.stride)
        places = grid(offsets)
        return Stencil(torch.full((len(places),), weight, dtype=torch.float64), places, tuple(stride))

    def divisor(self, shape: Shape, axes: set[int]) -> int | None:
        means = (taps.outputs == 1 and taps.matrix().eq(1 / taps.size).all() for taps in self.axes.values())
        return count(shape, list(axes)) if set(self.axes) == axes and all(means) else None

    def gains(self, site: Site) -> Sequence[Number]:
        return [times(*(_taps_norm(taps, site.at(axis)) for axis, taps in self.axes.items()))]

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [_largest_over(weight, len(site.shape), list(self.axes)) * float(self.gains(site)[0]) ** 2]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return _sum_along(radii[0], {axis: taps.absolute() for axis, taps in self.axes.items()})

    def image(self, site: Site) -> Box:
        if not site.box.is_finite:
            positive = (site.box.lo >= 0).all() and all(
                (taps.weight >= 0).all() for taps in self.axes.values()
            )
            return Box.of(0.0, torch.inf) if positive else EVERYTHING
        error = error_of(count(site.shape, list(self.axes)) + 8 * len(self.axes))
        if all((taps.weight >= 0).all() for taps in self.axes.values()):
            return _past_underflow(site.box.widened(error).through(self.run, site.shape), site.box)
        centre, radius = site.box.centred(site.shape)
        return around(self.run(centre), self.push_abs(site, radius + error * centre.abs()) * (1 + error))


@dataclass(frozen=True, eq=False)
class Sparse(Resample):
    """A matrix that indices or a grid spell out, so that one size tells nothing of another."""

    reach: float = 0.0
    """How large the coordinates are from which a runtime computes the weights."""

    @property
    def terms(self) -> int:
        """The most that a runtime adds into one entry. A grid's 4 x 4 taps can fall on fewer places."""
        return max(16 * bool(self.reach), *(taps.index.shape[1] for taps in self.axes.values()))


@dataclass(frozen=True, eq=False)
class Sum(Linear):
    """A sum over n entries has gain sqrt(n), and a mean 1 / sqrt(n). The axes stay, with length 1."""

    axes: tuple[int, ...]
    mean: bool
    kind = "pool"

    @property
    def label(self) -> str:  # type: ignore[override]
        return "mean" if self.mean else "sum"

    def run(self, *inputs: Tensor) -> Tensor:
        return (torch.mean if self.mean else torch.sum)(inputs[0], self.axes, keepdim=True)

    def shape_for(self, *shapes: Shape) -> Shape:
        return reduced(shapes[0], self.axes)

    def divisor(self, shape: Shape, axes: set[int]) -> int | None:
        return (count(shape, self.axes) if self.mean else 1) if set(self.axes) == axes else None

    def _squared_gain(self, site: Site) -> Number:
        entries = count(site.shape, self.axes)
        return ratio(1, max(1, entries)) if self.mean else entries

    def gains(self, site: Site) -> Sequence[Number]:
        return [root(self._squared_gain(site))]

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [weight * float(self._squared_gain(site))]

    def image(self, site: Site) -> Box:
        entries, box = count(site.shape, self.axes), site.box
        if box.lo.numel() == 1:
            return box if self.mean else box * Box.of(entries, entries)
        return _past_underflow(box.widened(error_of(entries)).through(self.run, site.shape), box)


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """|dy_i| <= the largest |dx_j| in window i, so |dy|^2 <= sum of (windows that hold x_j) dx_j^2."""

    axes: Mapping[int, Taps]
    label: str = "max_pool"
    kind = "pool"
    is_settled_by_signs = is_monotone = True

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        for axis, taps in self.axes.items():
            x = taps.max_along(x, axis)
        return x

    def shape_for(self, *shapes: Shape) -> Shape:
        return _resized(shapes[0], self.axes)

    def overlap(self) -> int:
        """The most windows that share one input."""
        return int(times(*(largest(taps.support().column_sums()) for taps in self.axes.values())))

    def gains(self, site: Site) -> Sequence[Number]:
        return [root(self.overlap())]

    def channel_gain(self, shape: Shape, rank: int) -> Number | None:
        return root(self.overlap()) if min(self.axes, default=0) >= len(shape) - rank else None

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [_largest_over(weight, len(site.shape), list(self.axes)) * self.overlap()]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self.run(*radii)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        supports = {axis: taps.support() for axis, taps in self.axes.items()}
        return transposed(lambda x: _sum_along(x, supports), site.shapes, weight)

    def image(self, site: Site) -> Box:
        box = site.box
        uniform = all(with_rank(box.lo, len(site.shape)).shape[axis] == 1 for axis in self.axes)
        return box if uniform else box.through(self.run, site.shape)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        (x,) = inputs
        for axis, taps in self.axes.items():
            used = taps.weight != 0
            index = taps.index.where(used, taps.index.gather(1, used.byte().argmax(1, keepdim=True)))
            windows = to.move(lambda x, a=axis, i=index: x.movedim(a, -1)[..., i], x)
            x = to.move(lambda x, a=axis: x.movedim(-1, a), to.largest(windows))
        return x
