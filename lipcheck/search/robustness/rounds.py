"""Chooses the balls and the rivals on which to try the dual, and how much to spend on each."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.proof.engine.program import Program
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.questions.round_margins import RoundShortfall
from lipcheck.proof.radii import Radii
from lipcheck.proof.round_radii import RoundBalls
from lipcheck.ranks import alone
from lipcheck.search.robustness.dual import round_tree, tuned


class RoundSearch:
    """Each method yields after a batch, so that its caller can report progress."""

    def __init__(self, program: Program, margins: GlobalMargins, *, tight: bool) -> None:
        self.program, self.margins, self.factor = program, margins, budget.TIGHT_RADII if tight else 1
        self.passes = self.factor * budget.DUAL_WORK / (1 + sum(program.works))
        self.batch = max(1, budget.DUAL_ENTRIES // (program.width + program.sizes[program.output]))

    def attempt(self, radii: Radii, samples: Tensor, radius: float) -> Iterator[None]:
        for balls in self._balls(radii, samples, torch.full((len(samples),), radius, dtype=torch.float64)):
            self._raise(balls, budget.DUAL_STEPS * self.factor, all_or_nothing=True)
            yield

    def widen(self, radii: Radii, samples: Tensor, ceiling: Tensor, radius: float) -> Iterator[None]:
        """No radius can pass `ceiling`. A wider ball has wider ranges, so each round goes only so far."""
        for _ in range(budget.WIDENING_ROUNDS):
            proved = radii.proved[samples]
            trial = (budget.WIDENING * proved).clamp(min=radius).minimum(ceiling[samples])
            is_worth = (trial > (1 + budget.WORTH_A_TRIAL) * proved) & trial.isfinite()
            samples, trial = samples[is_worth], trial[is_worth]
            for balls in self._balls(radii, samples, trial):
                self._raise(balls, budget.WIDENING_STEPS * self.factor, all_or_nothing=False)
                yield
            samples = samples[radii.proved[samples] >= trial]

    def branch(self, radii: Radii, sample: Tensor, radius: float, closest: Tensor) -> None:
        """`closest` has the least margins that were seen within the radius. No split wins back roundoff."""
        for balls in self._balls(radii, sample, torch.tensor([radius], dtype=torch.float64)):
            rows, rivals = (balls.by_rival < radius).nonzero(as_tuple=True)
            lost = (radii.scores.margins(radii.y)[sample] - balls.room)[rows, rivals]
            if not 0 < len(rivals) <= budget.MOST_TUNED_RIVALS or (closest[rows, rivals] <= lost).any():
                return
            margins = balls.margins(rows, rivals)
            balls.use(rows, rivals, free := tuned(margins, self._steps(budget.DUAL_STEPS, 1)))
            if balls.by_rival.min() < budget.WORTH_A_TREE * radius:
                return
            with alone():  # Each rank has samples of its own.
                if tree := round_tree(RoundShortfall(margins), free.float(), budget.DUAL_TREE_WORK):
                    balls.use_tree(rows, rivals, tree)

    def _balls(self, radii: Radii, samples: Tensor, radius: Tensor) -> Iterator[RoundBalls]:
        for first in range(0, len(samples), self.batch):
            if not deadline.has_passed():
                own = slice(first, first + self.batch)
                yield RoundBalls(radii, self.margins, self.program, samples[own], radius[own])

    def _steps(self, wanted: int, rivals: int) -> int:
        return int(max(2, min(wanted, self.passes / rivals)))

    def _raise(self, balls: RoundBalls, steps: int, *, all_or_nothing: bool) -> None:
        """The nearest rival comes first, as no other need be proved further than that one."""
        rows, nearest = torch.arange(len(balls.radius)), balls.by_rival.argmin(1)
        self._tune(balls, rows, nearest, torch.ones_like(balls.radius), self._steps(steps, 2), all_or_nothing)
        reached = balls.by_rival[rows, nearest].minimum(balls.radius)
        is_open = balls.by_rival < reached[:, None]
        is_open &= (is_open.sum(1, keepdim=True) <= self.passes) & (
            (reached >= balls.radius) | (not all_or_nothing)
        )[:, None]
        rows, rivals = is_open.nonzero(as_tuple=True)
        steps = self._steps(steps, max(1, 2 * int(is_open.sum(1).max())))
        self._tune(balls, rows, rivals, (reached / balls.radius)[rows], steps, all_or_nothing)

    def _tune(
        self, balls: RoundBalls, rows: Tensor, rivals: Tensor, aims: Tensor, steps: int, gives_up: bool
    ) -> None:
        has_room = (balls.room[rows, rivals] > 0).nonzero()[:, 0]
        for part in has_room.split(self.batch) if len(has_room) else ():
            if not deadline.has_passed():
                margins = balls.margins(rows[part], rivals[part])
                # A range that cuts the ball helps only at the whole radius.
                is_whole = gives_up and not balls.spheres.regions.is_whole_ball
                free = tuned(
                    margins, steps, aims=None if is_whole else aims[part].to(margins.room), gives_up=gives_up
                )
                balls.use(rows[part], rivals[part], free)
