"""Points known to lie in a property's own region, from which a search finds its way back into it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.problem import Problem, Subset

Test = Callable[[Tensor], Tensor]

_SHARES = (1.0, 0.99, 0.9, 0.7, 0.5, 0.25, *(0.1**k for k in range(1, 10)))


@dataclass(frozen=True, eq=False)
class Anchors:
    """One to a row, each with the box of its member of the union."""

    points: Tensor
    lo: Tensor
    hi: Tensor

    def nearest(self, points: Tensor, width: Tensor) -> Anchors:
        """For each point, the nearest anchor in the nearest box."""
        points, scale = points[:, None], width.where(width > 0, 1.0)
        to_box = ((points - points.clamp(self.lo, self.hi)) / scale).abs().sum(2)
        chosen = (1e6 * to_box + ((points - self.points) / scale).abs().mean(2)).argmin(1)
        return Anchors(self.points[chosen], self.lo[chosen], self.hi[chosen])

    def drawn_in(self, groups: Tensor, contains: Test) -> Tensor:
        """Shrinks each column of (member, row, entry) towards its anchor until all of it is inside.

        That keeps the direction between two points. A member is convex, so it ends at the anchor at worst.
        """
        result, rows = self.points.expand_as(groups).clone(), torch.arange(len(self.points))
        for share in _SHARES:
            trial = groups[:, rows] if share == 1 else self.points[rows].lerp(groups[:, rows], share)
            inside = contains(trial.flatten(0, 1)).view(len(groups), -1).all(0).cpu()
            result[:, rows[inside]] = trial[:, inside]
            if not len(rows := rows[~inside]):
                break
        return result


def anchors_of(problem: Problem, contains: Test, random: torch.Generator, device: str) -> Anchors:
    """Reflects random points in the condition that each breaks most (Motzkin and Schoenberg, 1954).

    That ends inside any polytope with an interior. There are no rows if no point got there.
    """
    subset, box, ball = problem.subset, problem.box, problem.region.ball
    assert subset is not None
    lo = (subset.members.los / subset.units).maximum(box.lo)
    hi = (subset.members.his / subset.units).minimum(box.hi)
    members = (lo <= hi).all(1).nonzero()[:, 0]
    count = max(budget.FEWEST_ANCHORS, budget.ANCHOR_ENTRIES // len(box.lo))
    members = members[torch.randperm(len(members), generator=random)][:count].repeat(count)[:count]
    lo, hi = lo[members], hi[members]
    if not len(members):
        return Anchors(lo, lo, hi)
    points = lo + (hi - lo) * torch.rand(lo.shape, generator=random, dtype=torch.float64)
    for _ in range(budget.ANCHOR_ROUNDS):
        if not (outside := ~contains(points)).any():
            break
        moved = _reflected(subset, points, members, hi - lo)
        if ball:
            length = (moved - ball.centre).norm(ball.norm.order, 1, keepdim=True)
            moved = moved.where(length < ball.radius, ball.centre.lerp(moved, 0.9 * ball.radius / length))
        points = moved.clamp(lo, hi).where(outside[:, None], points)
    kept = contains(points)
    points, members = points[kept], members[kept]
    # Reflections can end next to a wall, and the mean of a member's anchors lies deeper.
    fellows = (members[:, None] == members).double()
    deeper = points.lerp(fellows @ points / fellows.sum(1, keepdim=True), 0.5).clamp(lo[kept], hi[kept])
    points = deeper.where(contains(deeper)[:, None], points)
    return Anchors(points.to(device), lo[kept].to(device), hi[kept].to(device))


def _reflected(subset: Subset, points: Tensor, members: Tensor, widths: Tensor) -> Tensor:
    """With each entry measured by its width. An entry that its member holds fixed then stays."""
    region = subset.members
    if not len(region.constants):
        return points
    values = (region.rows @ (points * subset.units).T).T + region.constants
    lengths = ((region.rows * region.rows) @ (widths * subset.units).square().T).T.sqrt()
    applies = (region.needs.index_select(0, members).to_dense() > 0) & ~region.either_side
    excess, worst = (values / lengths).nan_to_num(0.0, 0.0, 0.0).where(applies, 0.0).max(1)
    normals = region.rows.index_select(0, worst).to_dense() * subset.units * widths
    normals = (normals / normals.norm(dim=1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
    return points - 2 * excess.clamp(min=0)[:, None] * normals * widths
