"""A batch of regions, and how far a linear function can rise in each."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph.box import TINY
from lipcheck.proof.engine.tensors import beside, dot, length
from lipcheck.proof.paths import L1, L2, LINF, Norm
from lipcheck.rounding import error_of


@dataclass(frozen=True, eq=False)
class Regions:
    """The points centre + d with -below <= d <= above and |d - shift| <= radius.

    A box has the norm l-infinity.
    """

    centre: Tensor
    below: Tensor
    above: Tensor
    radius: Tensor
    """(regions, 1)."""
    norm: Norm
    shift: Tensor | None = None
    are_points: bool = False
    """Then a zonotope needs no symbols for them."""

    @staticmethod
    def boxes(lo: Tensor, hi: Tensor) -> Regions:
        centre = (lo / 2 + hi / 2).nan_to_num(0.0, 0.0, 0.0)
        return Regions.balls(centre, torch.full_like(lo[:, 0], math.inf), LINF, lo, hi)

    @staticmethod
    def points(x: Tensor) -> Regions:
        none = x.new_zeros(()).expand_as(x)
        return Regions(x, none, none, none[:, :1], LINF, are_points=True)

    def in_one_ball(self, centre: Tensor, radius: float, norm: Norm) -> Regions:
        """For boxes, which need not hold the ball's centre."""
        return replace(
            self, radius=torch.full_like(self.radius, radius), norm=norm, shift=centre - self.centre
        )

    @staticmethod
    def balls(centre: Tensor, radius: Tensor, norm: Norm, lo: Tensor, hi: Tensor) -> Regions:
        """The parts of the balls that lie between `lo` and `hi`."""
        below, above = (
            (gap.clamp(min=0) * (1 + error_of(1))).minimum(radius[:, None])
            for gap in (centre - lo, hi - centre)
        )
        return Regions(centre, below, above, radius[:, None], norm)

    @cached_property
    def reach(self) -> Tensor:
        return self.below.maximum(self.above)

    @cached_property
    def is_whole_ball(self) -> bool:
        return self.shift is None and bool((self.below.minimum(self.above) >= self.radius).all())

    @property
    def axes(self) -> Tensor:
        """The semi-axes of an ellipsoid around the region."""
        if self.norm is LINF:
            return self.reach * (self.reach > 0).double().sum(1, keepdim=True).sqrt() * (1 + error_of(2))
        return self.radius * (self.reach > 0)

    def rise(self, rows: Tensor, index: Tensor | None = None) -> Tensor:
        """At least a . d for each row a. Any split a = p + q gives radius |p| + the box's most of q . d."""
        error = error_of(rows.shape[-1] + 8)
        if self.is_whole_ball:
            return self.in_ball(rows) * (1 + error)
        if self.norm is LINF:
            return self._in_box(rows, index) * (1 + error)
        if self.shift is not None:
            sizes = self.in_ball(rows) * (1 + error) + error * dot(rows.abs(), self.shift.abs(), index)
            return (self._in_box(rows, index) * (1 + error)).fmin(dot(rows, self.shift, index) + sizes)
        rows = rows.expand(max(len(rows), len(self.centre)), -1, -1)
        with torch.no_grad():
            share = self._ball_share(rows.abs(), self._room(rows, index)).nan_to_num(1.0).clamp(0, 1)
        return (self.in_ball(rows * share) + self._in_box(rows * (1 - share), index)) * (1 + error)

    def steepest(self, rows: Tensor) -> Tensor:
        """A d in the region, up to rounding, at which a . d is about as large as it gets."""
        if self.norm is L2 and self.is_whole_ball:
            return (rows * (self.radius / length(rows))[..., None]).nan_to_num(0.0, 0.0, 0.0)
        room, sizes, radius = self._room(rows), rows.abs(), self.radius[:, None]
        if self.norm is L1:
            order = sizes.argsort(dim=-1, descending=True)
            spent = room.gather(-1, order).cumsum(-1).minimum(radius)
            room = room.scatter(-1, order, spent.diff(prepend=torch.zeros_like(spent[..., :1])))
        elif self.norm is L2:
            room = (sizes * self._stretch(sizes, room)).nan_to_num(0.0).minimum(room)
        return rows.sign() * room

    def _room(self, rows: Tensor, index: Tensor | None = None) -> Tensor:
        return beside(self.above, index).where(rows > 0, beside(self.below, index))

    def in_ball(self, rows: Tensor) -> Tensor:
        """The radius times the dual norm, up to rounding."""
        if self.norm is L2:
            return self.radius * length(rows) + TINY
        return self.radius * (rows.abs().amax(-1) if self.norm is L1 else rows.abs().sum(-1)) + TINY

    def _in_box(self, rows: Tensor, index: Tensor | None) -> Tensor:
        return dot(rows.clamp(min=0), self.above, index) - dot(rows.clamp(max=0), self.below, index) + TINY

    def _ball_share(self, sizes: Tensor, room: Tensor) -> Tensor:
        """The part of each coefficient that is better left to the ball."""
        if self.norm is L2:
            return room / (sizes * self._stretch(sizes, room))
        ordered, order = sizes.sort(dim=-1, descending=True)
        beyond = room.gather(-1, order).cumsum(-1) >= self.radius[:, None]
        return (ordered * beyond).amax(-1, keepdim=True) / sizes

    def _stretch(self, sizes: Tensor, room: Tensor) -> Tensor:
        """Approaches from below the t at which min(t sizes, room) has the ball's radius."""
        stretch = self.radius[:, None] / length(sizes)[..., None]
        for _ in range(budget.NEWTON_STEPS):
            free = sizes * stretch < room
            left = self.radius.square() - length(room.where(~free, 0.0)).square()
            stretch = stretch.fmax((left.sqrt() / length(sizes * free))[..., None])
        return stretch
