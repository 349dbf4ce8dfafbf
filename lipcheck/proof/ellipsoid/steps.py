"""The few steps that every graph is reduced to.

Let v join the differences of all live tensors, caused by a difference of inputs of length 1. Each step keeps
v v' <= X true in the semidefinite order. X is block diagonal: one full block, the *joint*, and a diagonal
block, or *ball*, for each tensor that stands apart. On a torus the joint is one matrix for each frequency.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Shape, Value
from lipcheck.proof.ellipsoid.pullback import Link, as_matrix
from lipcheck.proof.ellipsoid.spaces import FLAT, Frequencies, Pitch, Space

_UNDERFLOW = 1e-250
"""A rounding of this exceeds whatever underflow takes from a sum of products."""

_DOUBLE = torch.zeros((), dtype=torch.float64, device="cpu")

Columns = dict[Value | None, Tensor]
"""The columns of a matrix that multiply each ball, and under None those that multiply the joint."""


@dataclass(frozen=True, eq=False)
class Map:
    """A run of linear nodes T, from the joint and some balls to a new joint: X becomes T X T'."""

    space: Space
    held: tuple[Value, ...]
    balls: tuple[Value, ...]
    links: tuple[Link, ...]
    results: tuple[Value, ...]
    stride: Pitch = ()
    """How much coarser the new joint's grid is."""
    leaving: Space | None = None
    """The torus that the old joint is on, if the new one is flat. Then its frequencies add up."""

    @cached_property
    def width(self) -> int:
        return sum(map(self.space.width, self.results))

    @property
    def roundings(self) -> int:
        """T as computed is within this many roundings of `sizes` from the true one."""
        transform = 4 * self.held[0].size + 32 * self.leaving.rank if self.leaving else 0
        return transform + len(self.results) + sum(link.roundings(self.space) + 2 for link in self.links)

    def matrices(self, fibres: Tensor, like: Tensor = _DOUBLE) -> Columns:
        """T as (frequency, row, coordinate), with gradients for any weights that ask for them."""
        parts = self._pulled(self.space.frequencies(fibres), like)
        if self.leaving and (torus := self.leaving.torus):
            shares = torus.shares().sqrt().to(like)
            parts[None] = torus.transform(self._fields(parts[None])) * shares[:, None, None]
        return parts

    def sizes(self) -> Columns:
        """At least |T| at any frequency, and the same sum of products with every term made positive."""
        parts = {source: part[0] for source, part in self._pulled(None, _DOUBLE).items()}
        if self.leaving and self.leaving.torus:
            share = self.leaving.torus.shares().max()
            parts[None] = self._fields(parts[None]).flatten(2).sum(2) * share.sqrt()
        return parts

    def _fields(self, rows: Tensor) -> Tensor:
        assert self.leaving
        (value,) = self.held
        return rows.reshape(self.width, self.leaving.width(value), *self.leaving.size(value))

    def _pulled(self, frequencies: Frequencies | None, like: Tensor) -> Columns:
        rows: dict[Value, Tensor] = {}

        def collect(value: Value, more: Tensor) -> None:
            more = more + _UNDERFLOW if frequencies is None else more
            rows[value] = as_matrix(rows[value]) + as_matrix(more) if value in rows else more

        def rows_of(value: Value) -> Tensor:
            shape = (1, self.width, self.space.width(value))
            return rows.pop(value) if value in rows else like.new_zeros(shape)

        identity, widths = like.new_ones(self.width), [self.space.width(value) for value in self.results]
        starts = as_matrix(identity).split(widths, -1) if len(widths) > 1 else [identity]
        for value, columns in zip(self.results, starts, strict=True):
            collect(value, columns)
        for link in reversed(self.links):
            pulled = link.pull(rows_of(link.node.output), self.space, frequencies)
            for value, more in zip(link.node.inputs, pulled, strict=True):
                collect(value, more)
        parts: Columns = {ball: as_matrix(rows_of(ball)) for ball in self.balls}
        if self.held:
            blocks = [as_matrix(rows_of(value)) for value in self.held]
            blocks = [block.expand(max(map(len, blocks)), -1, -1) for block in blocks]
            parts[None] = torch.cat(blocks, -1) if len(blocks) > 1 else blocks[0]
        return parts


@dataclass(frozen=True, eq=False)
class Pool:
    """The sum of a tensor over its positions, over `divisor`: X becomes a weighted sum over frequencies."""

    space: Space
    size: Shape
    divisor: int

    @cached_property
    def weights(self) -> Tensor:
        assert self.space.torus
        response = self.space.torus.transform(_DOUBLE.new_ones(1, *self.size)).abs().flatten() / self.divisor
        return response.square() * self.space.torus.shares()


@dataclass(frozen=True, eq=False)
class Enclose:
    """Gives the joint's first coordinates z a ball D of their own. Any diagonal D above X_zz will do.

    The joint grows to X + X_.z (D - X_zz)^-1 X_z., and z may then be swapped for any w with
    w' D^-1 w <= z' D^-1 z. An activation is centre z + radius w with |w| <= |z| in each entry, and its result
    takes the place of z in the joint. Otherwise z leaves the joint as the ball `into`.
    """

    space: Space
    width: int
    """Of the whole joint."""
    groups: Tensor
    """For each coordinate of z, which free entry of D it uses."""
    centre: Tensor | None = None
    radius: Tensor | None = None
    into: Value | None = None
    shape: Shape = ()
    """How the free entries broadcast to `into`."""

    @cached_property
    def count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def first_kept(self) -> int:
        return len(self.groups) if self.into else 0

    @cached_property
    def scales(self) -> Tensor:
        """What an activation multiplies each coordinate of the joint by."""
        assert self.centre is not None
        return torch.cat([self.centre, self.centre.new_ones(self.width - len(self.centre))])

    @cached_property
    def natural_roots(self) -> Tensor:
        """D^-1/2 up to a factor, for the D that follows the uncertainty alone."""
        return (self.uncertainty / self.uncertainty.max()).sqrt()

    @cached_property
    def uncertainty(self) -> Tensor:
        """The uncertain part of each slope. For one number, the best D is X / uncertainty."""
        if self.centre is None or self.radius is None:
            return torch.full(
                (self.count,), 0.5 if self.first_kept < self.width else 1.0, dtype=torch.float64
            )
        uncertainty = (self.radius / (self.radius + self.centre.abs())).where(self.radius > 0, 0.0)
        return uncertainty.clamp(min=1e-12).where((self.radius > 0) | ~self.radius.any(), 0.0)


@dataclass(frozen=True, eq=False)
class Share:
    """Makes a copy of a ball: (x, x) fits in the balls (1 + 1/t) D and (1 + t) D for any t > 0."""

    ball: Value
    into: Value


@dataclass(frozen=True, eq=False)
class Rescale:
    """A node that multiplies the ball D by `factors` squared."""

    ball: Value
    factors: Tensor
    into: Value


@dataclass(frozen=True, eq=False)
class Combine:
    """A scalar rule. By Cauchy-Schwarz the new ball is the sum of gain^2 max(D), or the largest term."""

    balls: tuple[Value, ...]
    gains: tuple[Decimal, ...]
    orthogonal: bool
    into: Value


@dataclass(frozen=True, eq=False)
class Project:
    """Ends a flat joint: (d . v)^2 <= d' X d for each row d of `directions`. `into` lists these numbers."""

    directions: Tensor
    into: Value


PlanStep = Map | Pool | Enclose | Share | Rescale | Combine | Project


@dataclass(frozen=True, eq=False)
class Plan:
    """Each input starts as the ball 1. The steps leave `result`, which is the bound squared."""

    inputs: tuple[Value, ...]
    steps: tuple[PlanStep, ...]
    result: Value

    @cached_property
    def work(self) -> dict[Space, float]:
        """Roughly the floating-point operations that one fibre of each space costs in a pass."""
        work = {FLAT: budget.ELLIPSOID_STEP_WORK * len(self.steps)}
        for step in self.steps:
            if isinstance(step, Map | Enclose):
                cost = _map_work(step) if isinstance(step, Map) else _enclose_work(step)
                work[step.space] = work.get(step.space, 0.0) + cost * math.prod(step.space.aliases)
        return work

    @property
    def total_work(self) -> float:
        return sum(work * space.fibre_count for space, work in self.work.items())


def _arithmetic(space: Space) -> int:
    return 4 if space.rank else 1


def _map_work(step: Map) -> float:
    source = step.leaving or step.space
    held, balls = sum(map(source.width, step.held)), sum(map(step.space.width, step.balls))
    joint = 2 * step.width * held * (held + step.width) * (source.fibre_count if step.leaving else 1)
    return joint * _arithmetic(source) + 2 * step.width**2 * balls * _arithmetic(step.space)


def _enclose_work(step: Enclose) -> float:
    """Eigenvalues cost far more time than their operation count says, above all for small matrices."""
    enclosed, kept = len(step.groups), step.width - step.first_kept
    return (
        _arithmetic(step.space) * enclosed * (enclosed * (6 * enclosed + 600) + 2 * kept * (enclosed + kept))
    )
