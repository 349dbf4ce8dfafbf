"""The coordinates of an ellipsoid: every entry of some tensors, or their channels at each frequency."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lipcheck.graph import Shape, Value
from lipcheck.ops.base import largest_along
from lipcheck.ops.stencil import grid

Pitch = tuple[int, ...]
"""A number of grid points along each spatial axis."""


def product(a: Pitch, b: Pitch) -> Pitch:
    return tuple(x * y for x, y in zip(a, b, strict=True))


def quotient(a: Pitch, b: Pitch) -> Pitch:
    return tuple(x // y for x, y in zip(a, b, strict=True))


@dataclass(frozen=True, eq=False)
class Frequencies:
    """One angle pi * numerator / points for each axis."""

    numerators: Tensor
    points: Pitch

    def waves(self, offsets: Tensor) -> Tensor:
        """exp(i angle . offset) for each frequency and row of offsets. Whole turns are dropped exactly."""
        axes = zip(self.numerators.T, offsets.T, self.points, strict=True)
        angles = ((tops[:, None] * shifts % (2 * n)).double() * (math.pi / n) for tops, shifts, n in axes)
        return reduce(torch.mul, (torch.complex(angle.cos(), angle.sin()) for angle in angles))


@dataclass(eq=False)
class Torus:
    """A wrap-around grid that holds a run of convolutions, with room for their zero padding.

    Fields change sign as they wrap, which steps over the peak that trained kernels have at frequency 0.
    Strides make the grid coarser. A frequency of the last grid and its aliases on the earlier ones form a
    fibre, and no linear operator mixes two fibres. Of two conjugate fibres only one is kept.
    """

    batch: Shape
    extent: Pitch
    """The least number of points on the first grid."""
    pitch: Pitch
    """The spacing of the last grid, in points of the first."""
    covering: bool = False
    """Whether its frequencies stand for all others, in place of holding a map. Then it never grows."""

    @property
    def points(self) -> Pitch:
        return tuple(-(-extent // pitch) for extent, pitch in zip(self.extent, self.pitch, strict=True))

    @property
    def fibre_count(self) -> int:
        return math.prod((n + 1) // 2 if axis == 0 else n for axis, n in enumerate(self.points))

    def numerators(self) -> list[Tensor]:
        return [torch.arange(1, n + 1 if axis == 0 else 2 * n, 2) for axis, n in enumerate(self.points)]

    def shares(self) -> Tensor:
        """For each fibre, the part of all frequencies that it and its conjugate stand for."""
        own_conjugate = grid(self.numerators())[:, 0] == self.points[0]
        return (2 - own_conjugate.double()) / math.prod(self.points)

    def transform(self, field: Tensor) -> Tensor:
        """The sum over positions p of field[..., p] exp(i angle . p), one fibre to each leading index."""
        rank = len(self.points)
        field = field.to(field.dtype.to_complex())
        for numerators, points in zip(self.numerators(), self.points, strict=True):
            positions = torch.arange(field.shape[-rank])[:, None]
            waves = Frequencies(numerators[:, None], (points,)).waves(positions)
            field = field.movedim(-rank, -1) @ waves.T.to(field)
        return field.flatten(-rank).movedim(-1, 0)


@dataclass(frozen=True, eq=False)
class Space:
    """Without a torus, one coordinate for each entry. With one, a coordinate for each channel.

    A tensor on a torus has the shape (*batch, channels, *size). With no spatial axes, that is a dense layer
    applied to many rows.
    """

    torus: Torus | None = None
    pitch: Pitch = ()

    @property
    def rank(self) -> int:
        return len(self.pitch)

    @property
    def aliases(self) -> Pitch:
        return quotient(self.torus.pitch, self.pitch) if self.torus else ()

    @property
    def fibre_count(self) -> int:
        return self.torus.fibre_count if self.torus else 1

    @property
    def frequency_count(self) -> int:
        return self.fibre_count * math.prod(self.aliases)

    def width(self, value: Value) -> int:
        return value.shape[-self.rank - 1] if self.torus else value.size

    def size(self, value: Value) -> Shape:
        return value.shape[len(value.shape) - self.rank :]

    def largest(self, tensor: Tensor, value: Value) -> Tensor:
        """For each coordinate, the largest entry of a tensor that broadcasts to the value."""
        if not self.torus:
            return tensor.expand(value.shape).reshape(-1)
        return largest_along(tensor, len(value.shape), -self.rank - 1).expand(self.width(value))

    def fibres(self) -> Tensor:
        """One row for each fibre: the numerators of its frequency on the last grid."""
        return grid(self.torus.numerators() if self.torus else [])

    def frequencies(self, fibres: Tensor) -> Frequencies:
        """The frequencies of this grid in some fibres, laid out as (fibre, *aliases)."""
        if not self.torus or not self.rank:
            return Frequencies(grid([]), ())
        points = self.torus.points
        if math.prod(self.aliases) == 1:
            return Frequencies(fibres, points)
        turns = grid([2 * n * torch.arange(count) for n, count in zip(points, self.aliases, strict=True)])
        numerators = fibres[:, None] + turns
        return Frequencies(numerators.flatten(0, 1), product(points, self.aliases))

    def folded(self, matrices: Tensor, stride: Pitch) -> Tensor:
        """Keeping one point in each `stride` averages the matrices of the frequencies that it confuses."""
        if math.prod(stride) == 1:
            return matrices
        split = [n for s, count in zip(stride, self.aliases, strict=True) for n in (s, count // s)]
        grouped = matrices.reshape(-1, *split, *matrices.shape[1:])
        return grouped.mean(tuple(range(1, 2 * self.rank, 2))).flatten(0, self.rank)


FLAT = Space()
