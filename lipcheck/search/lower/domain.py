"""Points, directions and secants inside a problem's region, one to a row."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Box
from lipcheck.proof.paths import L1, L2, LINF, Norm
from lipcheck.proof.problem import Problem
from lipcheck.rounding import error_of
from lipcheck.search.lower.anchors import anchors_of


def size(rows: Tensor, norm: Norm) -> Tensor:
    """Each row's norm, without overflow."""
    scale = rows.detach().abs().amax(-1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    return torch.linalg.vector_norm(rows / scale, norm.order, dim=-1) * scale.squeeze(-1)


def dual_of(norm: Norm) -> Norm:
    return L2 if norm is L2 else L1 if norm is LINF else LINF


def aligned(rows: Tensor, norm: Norm) -> Tensor:
    """The vectors of length 1 in `norm` on which each row, as a linear function, is largest."""
    if norm is L2:
        return rows / size(rows, L2)[:, None]
    if norm is L1:
        peaks = rows.abs().argmax(-1, keepdim=True)
        return torch.zeros_like(rows).scatter(-1, peaks, rows.gather(-1, peaks).sign())
    return rows.sign()


def _inward(box: Box) -> tuple[Tensor, Tensor]:
    """A proof's box is rounded outward, and a kink may lie in that sliver, where it would count as steep."""
    if box.says_nothing:
        return box.lo, box.hi
    lo, hi = (
        end + (way * error_of(8) * end.abs()).nan_to_num(0.0, 0.0, 0.0)
        for end, way in ((box.lo, 1), (box.hi, -1))
    )
    middle = box.lo.lerp(box.hi, 0.5)
    return lo.where(lo < hi, middle), hi.where(lo < hi, middle)


class Domain:
    def __init__(self, problem: Problem, device: str, seed: int) -> None:
        self.norm, self.ball, self.admits = problem.norm, problem.region.ball, problem.admits
        self.lo, self.hi = (end.to(device) for end in _inward(problem.box))
        self.random = torch.Generator().manual_seed(seed)
        self.free = ~(self.hi - self.lo).isfinite()
        self.width = (self.hi - self.lo).where(~self.free, 1.0)
        """How far each entry can move while all the others do too."""
        if self.ball:
            self.width = self.width.clamp(
                max=2 * self.ball.radius / len(self.lo) ** (1 / self.ball.norm.order)
            )
        self.anchors = anchors_of(problem, self.contains, self.random, device) if problem.subset else None

    @property
    def is_empty(self) -> bool:
        """Whether no point of a property's own region was found."""
        return self.anchors is not None and not len(self.anchors.points)

    def contains(self, points: Tensor) -> Tensor:
        """For rows in the box."""
        inside = self.admits(points)
        if self.ball:
            inside &= size(points - self.ball.centre.to(points), self.ball.norm) <= self.ball.radius
        return inside

    def normal(self, count: int, length: int | None = None) -> Tensor:
        return torch.randn(count, length or len(self.lo), generator=self.random).to(self.lo)

    def uniform(self, count: int, length: int = 1) -> Tensor:
        return torch.rand(count, length, generator=self.random).to(self.lo)

    def starts(self, count: int) -> Tensor:
        """Free entries are drawn at several scales, as nothing tells which one the model expects."""
        scales = self.lo.new_tensor(budget.START_SCALES).repeat(count)[:count, None]
        free, shares = self.normal(count) * scales, self.uniform(count, len(self.lo))
        if self.ball:
            return self.project(self.ball.centre.to(self.lo) + self.width * (2 * shares - 1) * scales)
        if self.anchors:
            members = torch.randint(len(self.anchors.lo), (count,), generator=self.random)
            return self.project(self.anchors.lo[members].lerp(self.anchors.hi[members], shares))
        return self.project((self.lo + self.width * shares).where(~self.free, free))

    def scattered(self, origins: Tensor, first: float, decades: float) -> Tensor:
        """Each moved at a random scale, within so many decades from the `first` below the region's size."""
        scales = 10 ** -(first + decades * self.uniform(len(origins)))
        return self.project(origins + self.normal(len(origins)) * scales * self.widths_at(origins))

    def widths_at(self, points: Tensor) -> Tensor:
        """Far from the origin, a free entry must move further to change anything."""
        if self.anchors:
            near = self.anchors.nearest(points, self.width)
            return self.width.minimum(near.hi - near.lo)
        if not self.free.any():
            return self.width.expand_as(points)
        return self.width.where(~self.free, points.square().mean(-1, keepdim=True).sqrt().clamp(1.0, 1e3))

    def project(self, points: Tensor) -> Tensor:
        points = self._in_hull(points)
        if self.anchors is None or not len(points):
            return points
        near = self.anchors.nearest(points, self.width)
        return near.drawn_in(points.clamp(near.lo, near.hi)[None], self.contains)[0]

    def _in_hull(self, points: Tensor) -> Tensor:
        points = points.clamp(self.lo, self.hi)
        if self.ball is None:
            return points
        centre = self.ball.centre.to(points)
        shrink = (self.ball.radius * (1 - 1e-9) / size(points - centre, self.ball.norm)).clamp(max=1)
        return (centre + (points - centre) * shrink[:, None]).clamp(self.lo, self.hi)

    def steepest(self, gradients: Tensor) -> Tensor:
        """The directions in which linear functions grow fastest; a random one where there is none."""
        directions = aligned(gradients * (self.width > 0), self.norm)
        usable = (directions.isfinite().all(-1) & directions.any(-1))[:, None]
        if usable.all():
            return directions
        return directions.where(usable, aligned(self.normal(len(gradients)) * (self.width > 0), self.norm))

    def ends(self, points: Tensor, directions: Tensor, reach: float | Tensor) -> tuple[Tensor, Tensor]:
        """Two points of the region that differ along each direction, by `reach` of the room that there is."""
        widths = self.widths_at(points)
        box = self.anchors.nearest(points, self.width) if self.anchors else self
        directions = directions * (widths > 0) if self.anchors else directions
        room = (widths / directions.abs()).nan_to_num(math.inf).amin(-1, keepdim=True)
        step = directions * room * reach / 2
        centres = points.clamp(box.lo + step.abs(), box.hi - step.abs())
        if self.ball:
            centre, spare = self.ball.centre.to(points), self.ball.radius - size(step, self.ball.norm)
            shrink = (spare / size(centres - centre, self.ball.norm)).nan_to_num(0.0).clamp(0, 1)
            centres = centre + (centres - centre) * shrink[:, None]
        first, second = self._in_hull(centres + step), self._in_hull(centres - step)
        if not isinstance(box, Domain):
            first, second = box.drawn_in(torch.stack([first, second]), self.contains)
        return first, second
