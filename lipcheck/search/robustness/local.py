"""Chooses the balls on which to try local bounds, and how much to spend on each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.propagation import Budget
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.proof.radii import Balls, Radii
from lipcheck.ranks import alone
from lipcheck.search.effort import Effort
from lipcheck.search.engine.tune import tune
from lipcheck.search.proposer import Proposer
from lipcheck.search.questions.margins import margin_tree


class LocalSearch:
    def __init__(self, program: Program, norm: Norm, effort: Effort) -> None:
        self.program, self.effort, self.factor = program, effort, budget.TIGHT_RADII if effort.tight else 1
        most, sources = budget.BALL_WORK * self.factor, [step.source for step in program.neurons.values()]
        every_neuron = sum(program.sizes[i] * program.row_cost(i, patches=True)[0] for i in sources)
        self.work = min(most, every_neuron) + sum(program.works)
        self.neurons = max((program.sizes[i] for i in sources), default=1)
        self.thorough = Budget(backward=most, ellipsoids=0.0 if norm is LINF else most)
        # Ellipsoids carry a generator for each input, and backward bounds a row for each neuron.
        is_round = norm is L2 and program.sizes[0] <= 2 * self.neurons and program.backward_work <= most
        self.quick = Budget(ellipsoids=most) if is_round else Budget(backward=most)
        self.cost = every_neuron + sum(program.works)
        """What one sample would take with no cap."""
        self.between_reports = max(1, int(budget.SAMPLES_WORK // (self.work + 1)))

    def attempt(self, radii: Radii, samples: Tensor, radius: Tensor, *, thorough: bool = False) -> Tensor:
        """For each sample, the largest share of a margin that its bound loses: below 1 where it succeeds."""
        losses = [radius[:0]]
        for balls in self._balls(radii, samples, radius, self.thorough if thorough else self.quick):
            self._tune(balls, budget.CELL_TUNING_STEPS if thorough else 0)
            kept = (balls.bounds - balls.level) / balls.at_centre
            losses.append((1 - kept).where(balls.at_centre > 0, 0.0).amax(1))
        return torch.cat([*losses, torch.full_like(radius, math.nan)])[: len(samples)]

    def insist(self, radii: Radii, samples: Tensor, radius: float, losses: Tensor) -> None:
        samples = samples[~(losses > budget.HOPELESS_LOSS)]
        self.attempt(radii, samples, torch.full((len(samples),), radius, dtype=torch.float64), thorough=True)

    def branch(self, radii: Radii, sample: Tensor, radius: float, closest: Tensor) -> None:
        """`closest` has the least margins that were seen within the radius.

        No split wins back roundoff, so none is tried where that takes such a margin.
        """
        choices = Proposer(self.effort).choices if self.work <= budget.MOST_WORK_TO_TUNE_RANGES else None
        allowed = replace(self.thorough, choices=choices)
        balls = next(self._balls(radii, sample, torch.tensor([radius], dtype=torch.float64), allowed), None)
        if balls is None:
            return
        self._tune(balls, budget.CELL_TUNING_STEPS)
        relaxation, objective = balls.relaxation, balls.objective
        roundoff = (replace(relaxation, slips={}).lower(objective) - relaxation.lower(objective)).cpu()
        if (balls.open & (closest.gather(1, balls.rivals) <= balls.level + roundoff / 2)).any():
            return
        rows = balls.open[0].nonzero()[:, 0]
        if 0 < len(rows) <= budget.MOST_TUNED_RIVALS:
            with alone():  # Each rank has samples of its own.
                if tree := margin_tree(balls.shortfall(rows), budget.MARGIN_TREE_WORK):
                    balls.use_tree(rows, tree)

    def widen(self, radii: Radii, ceiling: Tensor, tried: Tensor, losses: Tensor, count: int) -> None:
        """Seeks the radius at which the loss reaches 1, taking it for a power of the radius.

        No radius can pass `ceiling`. `tried` is NaN for a sample that has had no attempt yet. The work is
        shared among `count` samples.
        """
        power, ceiling = torch.full_like(tried, 1.5), ceiling.clone()
        trials = min(
            budget.MOST_RADIUS_TRIALS, max(1, int(budget.RADII_WORK * self.factor // (count * self.work + 1)))
        )
        for _ in range(trials):
            proved, ceiling = radii.proved, ceiling.where(~(losses > 1), ceiling.minimum(tried))
            between = (proved + 2 * (ceiling - proved) / 3).where(ceiling < math.inf, 2 * proved)
            guess = 0.995 * tried * losses ** (-1 / power)
            guess = guess.where((guess > 0) & (guess < ceiling), between)
            samples = ((guess > 1.01 * proved) & (guess < math.inf)).nonzero()[:, 0]
            if not len(samples):
                return
            found = self.attempt(radii, samples, guess[samples])
            fitted = (found / losses[samples]).log() / (guess[samples] / tried[samples]).log()
            power[samples] = fitted.nan_to_num(1.5).clamp(1, 5)
            tried[samples], losses[samples] = guess[samples], found

    def _balls(self, radii: Radii, samples: Tensor, radius: Tensor, allowed: Budget) -> Iterator[Balls]:
        entries = budget.BATCH_ENTRIES * (4 if allowed.ellipsoids else 32)
        batch = max(1, entries // (max(self.program.sizes) * self.neurons))
        for first in range(0, len(samples), batch):
            if deadline.has_passed():
                return
            yield Balls(
                radii, self.program, samples[first : first + batch], radius[first : first + batch], allowed
            )

    def _tune(self, balls: Balls, steps: int) -> None:
        """Without steps, only the ellipsoids' multipliers have anything to add."""
        rows = balls.open.any(0).nonzero()[:, 0]
        if not (steps or balls.relaxation.ellipses):
            return
        if not steps and balls.open.shape[1] <= budget.MOST_TUNED_RIVALS:
            rows = torch.arange(balls.open.shape[1])  # The losses of proved rivals guide the next radius.
        if 0 < len(rows) <= budget.MOST_TUNED_RIVALS:
            enough = balls.level[:, rows].where(balls.open[:, rows], -math.inf).to(self.program.device)
            balls.use_slopes(
                rows, tune(balls.relaxation, balls.objective.rows(rows), steps, enough=enough).slopes
            )
