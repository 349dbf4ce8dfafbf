"""Chooses the balls on which to try local bounds, and how much to spend on each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.proof.linear.network import Network, Nonlinearity
from lipcheck.proof.linear.propagation import Means
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.proof.radii import Balls, Radii
from lipcheck.search.effort import Effort
from lipcheck.search.linear.slopes import backward_work, tune
from lipcheck.search.linear.splits import branch
from lipcheck.search.proposer import Proposer

_MOST_WORK, _SEARCH_WORK = 6e10, 6e11
"""For one bound on one sample, and for the search for all their radii. `tight` multiplies both."""
_TIGHT_FACTOR = 4
_MOST_TRIALS = 5
_BRANCH_WORK, _MOST_WORK_TO_TUNE_RANGES = 6e10, 5e8
_STEPS, _MOST_TUNED_RIVALS = 10, 32
_ENTRIES_WITH_ELLIPSOIDS, _ENTRIES_WITHOUT = 2**20, 2**23
_HOPELESS = 4.0
"""A bound that loses this many times the margin is past saving."""


class LocalSearch:
    def __init__(self, network: Network, norm: Norm, effort: Effort) -> None:
        self.network, self.effort, self.factor = network, effort, _TIGHT_FACTOR if effort.tight else 1
        self.work = backward_work(network) + sum(network.works)
        most = _MOST_WORK * self.factor
        self.is_affordable = self.work <= most
        steps = zip(network.steps, network.sizes, strict=True)
        self.neurons = max((size for step, size in steps if isinstance(step, Nonlinearity)), default=1)
        self.thorough = Means(backward=most, ellipsoids=0.0 if norm is LINF else most)
        # Ellipsoids carry a generator for each input, and backward bounds a row for each neuron.
        self.quick = (
            Means(ellipsoids=most)
            if norm is L2 and network.sizes[0] <= 2 * self.neurons
            else Means(backward=most)
        )

    def attempt(self, radii: Radii, samples: Tensor, radius: Tensor, *, thorough: bool = False) -> Tensor:
        """For each sample, the largest share of a margin that its bound loses: below 1 where it succeeds."""
        losses = [radius[:0]]
        for balls in self._balls(radii, samples, radius, self.thorough if thorough else self.quick):
            self._tune(balls, _STEPS if thorough else 0)
            kept = (balls.bounds - balls.level) / balls.at_centre
            losses.append((1 - kept).where(balls.at_centre > 0, 0.0).amax(1))
        return torch.cat([*losses, torch.full_like(radius, math.nan)])[: len(samples)]

    def insist(self, radii: Radii, samples: Tensor, radius: float, losses: Tensor) -> None:
        samples = samples[~(losses > _HOPELESS)]
        self.attempt(radii, samples, torch.full((len(samples),), radius, dtype=torch.float64), thorough=True)

    def branch(self, radii: Radii, sample: Tensor, radius: float, closest: Tensor) -> None:
        """The hardest rival first: one that cannot be settled makes the others pointless.

        `closest` has the least margins that were seen within the radius. No split wins back roundoff, so
        none is tried where that takes such a margin.
        """
        choices = Proposer(self.effort).choices if self.work <= _MOST_WORK_TO_TUNE_RANGES else None
        means = replace(self.thorough, choices=choices)
        balls = next(self._balls(radii, sample, torch.tensor([radius], dtype=torch.float64), means), None)
        if balls is None:
            return
        self._tune(balls, _STEPS)
        relaxation, objective = balls.relaxation, balls.objective
        roundoff = (replace(relaxation, slips={}).lower(objective) - relaxation.lower(objective)).cpu()
        if (balls.open & (closest.gather(1, balls.rivals) <= balls.level + roundoff / 2)).any():
            return
        work = _BRANCH_WORK
        for row in balls.bounds[0].argsort()[:_MOST_TUNED_RIVALS].tolist():
            if balls.open[0, row] and balls.relaxation.envelopes:
                work = branch(cover := balls.cover(row), work)
                balls.settle(row, cover)
            if balls.open[0, row]:
                return

    def widen(self, radii: Radii, ceiling: Tensor, tried: Tensor, losses: Tensor, count: int) -> None:
        """Seeks the radius at which the loss reaches 1, taking it for a power of the radius.

        No radius can pass `ceiling`. `tried` is NaN for a sample that has had no attempt yet. The work is
        shared among `count` samples.
        """
        power, ceiling = torch.full_like(tried, 1.5), ceiling.clone()
        trials = min(_MOST_TRIALS, max(1, int(_SEARCH_WORK * self.factor // (count * self.work + 1))))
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

    def _balls(self, radii: Radii, samples: Tensor, radius: Tensor, means: Means) -> Iterator[Balls]:
        entries = _ENTRIES_WITH_ELLIPSOIDS if means.ellipsoids else _ENTRIES_WITHOUT
        batch = max(1, entries // (max(self.network.sizes) * self.neurons))
        for first in range(0, len(samples), batch):
            if deadline.has_passed():
                return
            yield Balls(
                radii, self.network, samples[first : first + batch], radius[first : first + batch], means
            )

    def _tune(self, balls: Balls, steps: int) -> None:
        """Without steps, only the ellipsoids' multipliers have anything to add."""
        envelopes, rows = balls.relaxation.envelopes.values(), balls.open.any(0).nonzero()[:, 0]
        if not (steps or any(each.weights is not None for each in envelopes)):
            return
        if not steps and balls.open.shape[1] <= _MOST_TUNED_RIVALS:
            rows = torch.arange(balls.open.shape[1])  # The losses of proved rivals guide the next radius.
        if 0 < len(rows) <= _MOST_TUNED_RIVALS:
            enough = balls.level[:, rows].where(balls.open[:, rows], -math.inf).to(self.network.device)
            if slopes := tune(balls.relaxation, balls.objective.rows(rows), steps, enough=enough).answer:
                balls.steer(rows, slopes)
