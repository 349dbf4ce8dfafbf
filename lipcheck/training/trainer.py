"""Minimises the loss subject to a limit on the bound, with a price on the bound that adapts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.graph import Graph, run_flat
from lipcheck.graph.batch import CHUNK_ENTRIES
from lipcheck.graph.constants import graph_with
from lipcheck.proof.cost import multiplications
from lipcheck.training.bound import LogBound
from lipcheck.training.layout import Values
from lipcheck.training.objective import TrainingLoss
from lipcheck.training.weights import Weights

_MULTIPLIER_RATE = 0.05
_WARM_UP_STEPS, _TUNING_STEPS = 30, 60
_DESCENT = 0.4
"""The share of a run in which the goal moves down to the target."""
_LEAST_SLOPES, _SMOOTHING = (0.95, 0.1), 0.1
_URGENCY, _LARGEST_GROWTH, _PRICES = 5.0, 0.05, (1e-2, 1e3)
_SLACK, _SAMPLED_SLACK, _FADING = 0.02, 0.2, 20.0
"""Further below the goal the price fades, or the weights would fall faster than scaling lifts them."""

_MOST_SHRINKS, _LARGEST_STRETCH, _FLAT = 30, 1.0, 1e-3

_BATCH_WORK, _BATCH_SIZES = 5e8, (2, 256)
_RUN_WORK, _STEPS = 2e12, (400, 3000)


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


@dataclass(frozen=True)
class Reading:
    """Of one step's batch, and no proof."""

    log_bound: float
    error: float


class Trainer:
    """Adam on loss + price * log(bound), where the price is a Lagrange multiplier.

    Each step scales weights to bring the bound to its goal, and the price is what that scaling costs in loss.
    A penalty strong enough to hold the bound by itself would drown the data, and switch the units off. Only
    where scaling does not move the bound, as beside a skip connection, does the price rise with the excess.
    """

    def __init__(self, weights: Weights, bound: LogBound, objective: TrainingLoss, seed: int) -> None:
        self.weights, self.bound, self.objective = weights, bound, objective
        self.random = torch.Generator().manual_seed(seed)
        self.sample_work = sum(map(multiplications, objective.graph.nodes))
        self.batch = int(_clamp(_BATCH_WORK / self.sample_work, *_BATCH_SIZES))
        self.optimiser = torch.optim.Adam(weights.parameters(), betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.tuner = torch.optim.Adam(bound.parameters(), betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.price = 0.0
        self.order = torch.zeros(0, dtype=torch.long)

    @property
    def default_steps(self) -> int:
        """From a count of work, never a clock, so that a run repeats."""
        return int(
            round(_clamp(_RUN_WORK / (2 * self.batch * self.sample_work + self.bound.work), *_STEPS), -2)
        )

    @property
    def is_limited(self) -> bool:
        """Whether a higher bound would lower the loss."""
        return self.price > 2 * _PRICES[0]

    @torch.no_grad()
    def values(self) -> Values:
        return {name: value.cpu() for name, value in self.weights.values().items()}

    def shrink(self, cut: float) -> bool:
        """Lowers the logarithm of the bound by scaling weights alone, if that has the effect."""
        stretches, goal = self.weights.stretches, None
        for _ in range(_MOST_SHRINKS):
            log_bound = self.bound(self.weights.constants())
            goal = log_bound.item() - cut if goal is None else goal
            excess, slopes = log_bound.item() - goal, _gradients(log_bound, [stretches])[0].tolist()
            if excess < cut / 20:
                break
            if slopes[0] > _LEAST_SLOPES[0]:
                stretches.data[0] -= excess / slopes[0]
                break
            if slopes[1] < _FLAT:
                return False
            stretches.data[1] -= min(excess / slopes[1], _LARGEST_STRETCH)
        return True

    def tune(self, steps: int = _TUNING_STEPS) -> float:
        """Fits the multipliers to the weights as they are. Returns the logarithm of the bound."""
        with torch.no_grad():
            constants = self.weights.constants()
        self.tuner.param_groups[0]["lr"] = 2 * _MULTIPLIER_RATE
        for _ in deadline.paced(steps):
            self.tuner.zero_grad()
            if (log_bound := self.bound(constants)).requires_grad:
                log_bound.backward()
                self.tuner.step()
        return log_bound.item()

    def run(self, steps: int, start: float, goal: float, boldness: float = 1.0) -> Iterator[Reading]:
        """Takes the logarithm of the bound from `start` to `goal`. A clock can hurry the schedule."""
        for turn, done in enumerate(deadline.paced(steps)):
            step = max(turn, int(done * (steps - 1)))
            if turn % self.objective.adapt_every == 0:
                self.weights.adapt(
                    self.objective.points[self._rows(_watchable(self.objective.graph))], self.random
                )
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            self.optimiser.param_groups[0]["lr"] = (
                boldness * self.objective.rate * decay * min(1, (step + 1) / min(_WARM_UP_STEPS, steps / 4))
            )
            self.tuner.param_groups[0]["lr"] = _MULTIPLIER_RATE * max(decay * boldness, 0.1)
            waypoint = goal + (start - goal) * max(0.0, 1 - step / (_DESCENT * steps))
            yield self._step(waypoint, goal, max(0.3 * decay, 0.05))

    def _rows(self, count: int) -> Tensor:
        if len(self.order) < count:
            self.order = torch.randperm(len(self.objective.points), generator=self.random)
        rows, self.order = self.order[:count], self.order[count:]
        return rows.to(self.objective.points.device)

    def _step(self, waypoint: float, goal: float, pace: float) -> Reading:
        objective, constants, rows = self.objective, self.weights.constants(), self._rows(self.batch)
        model, log_bound = partial(run_flat, graph_with(objective.graph, constants)), self.bound(constants)
        loss, outputs = objective.evaluate(model, rows, log_bound.item() - goal)
        moves, multipliers = [*self.weights.moves], [*self.bound.parameters()]
        loss_by_stretch, *loss_by = _gradients(loss, [self.weights.stretches, *moves])
        bound_by_stretch, *bound_by = _gradients(log_bound, [self.weights.stretches, *moves, *multipliers])
        excess = log_bound.item() - waypoint
        self._steer(excess, loss_by_stretch.tolist(), bound_by_stretch.tolist(), pace)
        slack = _SAMPLED_SLACK if self.bound.ellipsoid.is_sampled else _SLACK  # Sampling alone may read low.
        price = max(self.price, 0.0) * math.exp(_FADING * min(excess + slack, 0.0))
        for move, by_loss, by_bound in zip(moves, loss_by, bound_by, strict=False):
            move.grad = by_loss.add(by_bound, alpha=price)
        for multiplier, by_bound in zip(multipliers, bound_by[len(moves) :], strict=True):
            multiplier.grad = by_bound
        self.optimiser.step()
        self.tuner.step()
        return Reading(log_bound.item(), objective.error(outputs.detach(), rows).sqrt().item())

    @torch.no_grad()
    def _steer(self, excess: float, loss_by: list[float], bound_by: list[float], pace: float) -> None:
        if (which := _usable_stretch(bound_by)) is None:
            growth = math.exp(_clamp(_URGENCY * excess, -_LARGEST_GROWTH, _LARGEST_GROWTH))
            self.price = _clamp(max(self.price, float(excess > 0)) * growth, *_PRICES)
            return
        self.price += _SMOOTHING * (-loss_by[which] / bound_by[which] - self.price)
        if excess > 0 or self.price > 0:
            change = _clamp(excess / bound_by[which], -_LARGEST_GROWTH, _LARGEST_STRETCH)
            self.weights.stretches[which] -= pace * change


def _usable_stretch(slopes: list[float]) -> int | None:
    """That of the last layers if the bound is proportional to them, else that of all layers."""
    return next((which for which, least in enumerate(_LEAST_SLOPES) if slopes[which] > least), None)


def _gradients(value: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(each) for each in inputs]
    gradients = torch.autograd.grad(value, inputs, retain_graph=True, materialize_grads=True)
    return [gradient.nan_to_num(0, 0, 0) for gradient in gradients]


def _watchable(graph: Graph) -> int:
    largest = max(value.size for value in (*graph.inputs, *(node.output for node in graph.nodes)))
    return int(_clamp(CHUNK_ENTRIES // (4 * largest), 2, 256))
