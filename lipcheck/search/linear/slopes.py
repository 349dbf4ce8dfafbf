"""Tunes the slopes of backward bounds by gradient ascent, each row on its own (alpha- and beta-CROWN)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.graph import Answer
from lipcheck.graph.box import exact
from lipcheck.proof.linear.network import Network, Nonlinearity
from lipcheck.proof.linear.relaxation import Objective, Relaxation
from lipcheck.proof.linear.tuned import Allowance, Slopes
from lipcheck.search.linear.lines import RATES, Lines
from lipcheck.search.proposer import Proposer, propose

_TIGHT_WORK, _TUNING_WORK = 2e11, 4e11
_STEPS, _FEWEST_STEPS = 20, 6

Free = Mapping[int, list[Tensor]]


@propose.register
def _allowance(question: Allowance, proposer: Proposer, path: str) -> Answer:
    return {"work": exact(_TIGHT_WORK)} if proposer.effort.tight and not deadline.has_passed() else {}


@propose.register
def _slopes(question: Slopes, proposer: Proposer, path: str) -> Answer:
    """The ranges take many rows, and are tuned only with `tight`. A sum over a whole variable takes one."""
    relaxation, objective, tight = question.relaxation, question.objective, proposer.effort.tight
    if deadline.has_passed():
        return {}
    if objective.variable in relaxation.envelopes:
        return tune(relaxation, objective, 2 * _FEWEST_STEPS if tight else _FEWEST_STEPS).answer
    steps = min(_STEPS, int(_TUNING_WORK // (4 * backward_work(relaxation.network) + 1)))
    return tune(relaxation, objective, steps).answer if tight and steps >= _FEWEST_STEPS else {}


def backward_work(network: Network) -> int:
    """To bound one side of every pre-activation."""
    sources = [step.source for step in network.steps if isinstance(step, Nonlinearity)]
    return sum(network.sizes[source] * network.work_behind(source) for source in sources)


@dataclass
class Tuned:
    """Each row's best bound, with the slopes that gave it, and where the ascent stopped."""

    bound: Tensor
    free: Free
    slopes: dict[str, Tensor] = field(default_factory=dict)
    coefficients: dict[int, Tensor] = field(default_factory=dict)

    @property
    def answer(self) -> Answer:
        return {name: tensor.cpu() for name, tensor in self.slopes.items()}

    def keep(self, bound: Tensor, slopes: Mapping[str, Tensor]) -> None:
        better, self.bound = bound > self.bound, self.bound.maximum(bound)
        for name, new in slopes.items():
            self.slopes[name] = new.where(
                better if new.dim() == 2 else better[..., None], self.slopes.get(name, new)
            )


@torch.inference_mode(False)
def tune(
    relaxation: Relaxation,
    objective: Objective,
    steps: int,
    *,
    enough: Tensor | float = math.inf,
    start: Free | None = None,
    sides: Mapping[int, Tensor] | None = None,
) -> Tuned:
    """Stops once every row exceeds `enough`. `sides` is 1 for a neuron split off below, and -1 above."""
    behind = {objective.variable, *relaxation.network.behind(objective.variable)}
    envelopes = {i: each for i, each in relaxation.envelopes.items() if i in behind and each.columns.shape[1]}
    lines = {i: Lines(each, sides[i] if sides else None) for i, each in envelopes.items()}
    unknown = relaxation.regions.centre.new_full(
        (len(relaxation.regions.centre), objective.index.shape[1]), -math.inf
    )
    best = Tuned(unknown, start or {i: each.start(unknown.shape[1]) for i, each in lines.items()})
    tensors = [tensor.requires_grad_() for each in best.free.values() for tensor in each]
    ascent, used = _Adam(tensors, RATES * len(lines)), dict[str, Tensor]()

    def steer(variable: int, c: Tensor) -> tuple[Tensor, Tensor | None]:
        g, multiplier = lines[variable](c, *best.free[variable])
        best.coefficients[variable], used[f"{variable}.g"] = c.detach(), g.detach().nan_to_num(0.0)
        if multiplier is not None:
            used[f"{variable}.multiplier"] = multiplier.detach().nan_to_num(0.0)
        return g, multiplier

    for step in range(steps + 1 if lines else 0):
        with torch.set_grad_enabled(step < steps):
            bound = relaxation.lower(objective, steer)
            total = bound.sum()
        best.keep(bound.detach(), used)
        if not bound.requires_grad or (best.bound > enough).all() or deadline.has_passed():
            break
        ascent.step(total, 0.1 ** (step / steps))
        for variable, each in lines.items():
            each.project(*best.free[variable])
    return best


class _Adam:
    """With short memories, for a few steps. `torch.optim` takes longer to import than most searches run."""

    def __init__(self, tensors: list[Tensor], rates: tuple[float, ...]) -> None:
        self.tensors, self.rates, self.steps = tensors, rates, 0
        self.moments: dict[int, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self, total: Tensor, pace: float) -> None:
        gradients = torch.autograd.grad(total, self.tensors, allow_unused=True)
        self.steps += 1
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
                mean, square = self.moments.setdefault(place, (gradient, gradient.square()))
                mean.lerp_(gradient, max(0.4, 1 / self.steps))
                square.lerp_(gradient.square(), max(0.1, 1 / self.steps))
                self.tensors[place].addcdiv_(mean, square.sqrt() + 1e-30, value=self.rates[place] * pace)
