"""Polishes choices by descent on the bound itself. Nothing here needs to be right."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Unproved
from lipcheck.proof.ellipsoid.interpreter import Block, Grow, Matrix, Policy, interpret
from lipcheck.proof.ellipsoid.steps import Enclose, Map, Plan, PlanStep, Project, Share
from lipcheck.search.ellipsoid.descent import Sample, descend
from lipcheck.search.ellipsoid.growth import CrowdedGrowth, Variables
from lipcheck.search.ellipsoid.linear import scaled_matrices, spread_rows
from lipcheck.search.ellipsoid.multipliers import Choice, Recipe


class _TuningPolicy(Policy):
    """The weights are fixed, and the free numbers are read from `point`. `probe` inflates each D."""

    point: Tensor
    probe: Tensor

    def __init__(self, plan: Plan, variables: dict[PlanStep, Variables], like: Tensor) -> None:
        super().__init__(like, outward=False)
        self.variables = variables
        self.matrices = {step: scaled_matrices(step, like) for step in plan.steps if isinstance(step, Map)}

    def matrix(self, step: Map) -> Matrix:
        peaks, columns = self.matrices[step]
        return Matrix(peaks, lambda _: columns)

    def ratio(self, step: Share) -> Tensor:
        t = self.point[self.variables[step].crowding].exp()
        self.variables[step].headroom = t.item()
        return t

    def multiplier(self, step: Enclose, joint: Block) -> tuple[Tensor, Grow]:
        own = self.variables[step]
        log_weights = self.point[own.log_weights]
        log_weights = (log_weights - log_weights.max().item()).clamp(min=-30)

        def grow(inner: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            log_level, growth = CrowdedGrowth.apply(inner, rows, self.point[own.crowding], own)
            return (log_level + self.probe[own.log_weights]).exp(), growth

        return (log_weights / 2).exp() * step.natural_roots, grow

    def largest_term(self, terms: Tensor) -> Tensor:
        return torch.linalg.vector_norm(terms, budget.ELLIPSOID_SHARPNESS)


class Tuner:
    """Minimises log(bound^2) + barrier * sum of log(1 + crowding). `choices` are the best that it has met."""

    def __init__(self, plan: Plan, start: Recipe, like: Tensor) -> None:
        self.variables: dict[PlanStep, Variables] = {}
        entries: list[float] = []
        for step, choice in start.items():
            first = len(entries)
            if isinstance(step, Enclose):
                entries += [0.0] * step.count if choice.log_weights is None else choice.log_weights.tolist()
            self.variables[step] = Variables(
                slice(first, len(entries)), len(entries), max(choice.headroom, 1.002)
            )
            entries.append(math.log(choice.headroom))
        self.point = np.array(entries)
        self.crowdings = [own.crowding for step, own in self.variables.items() if isinstance(step, Enclose)]
        if isinstance(last := plan.steps[-1], Project):
            plan = replace(
                plan, steps=(*plan.steps[:-1], replace(last, directions=spread_rows(last.directions)))
            )
        self.plan, self.policy = plan, _TuningPolicy(plan, self.variables, like)
        self.best, self.choices = math.inf, start

    def descend(self, barrier: float, evaluations: int) -> Iterator[float]:
        """Yields the objective after each evaluation."""
        first = self._evaluate(self.point, barrier)
        self.point = first.point
        yield first.value
        for sample in islice(descend(partial(self._evaluate, barrier=barrier), first), evaluations - 1):
            self.point = sample.point
            yield sample.value

    @torch.enable_grad()
    def _evaluate(self, values: np.ndarray, barrier: float) -> Sample:
        self.policy.point = point = torch.tensor(values, requires_grad=True)
        self.policy.probe = probe = torch.zeros_like(point, requires_grad=True)
        failure = Sample(values, math.inf, np.zeros_like(values), np.ones_like(values))
        try:
            bound = interpret(self.plan, self.policy).mean_log.cpu()
        except (torch.linalg.LinAlgError, ArithmeticError, Unproved):
            return failure
        value = bound + barrier * torch.nn.functional.softplus(point[self.crowdings]).sum()
        gradient, shares = torch.autograd.grad(value, (point, probe), materialize_grads=True)
        if not (value + gradient.sum() + shares.sum()).isfinite():
            return failure
        if bound.item() < self.best:
            self.best, log_weights = bound.item(), point.detach()
            self.choices = {
                step: Choice(self.variables[step].headroom, log_weights[self.variables[step].log_weights])
                for step in self.choices
            }
        for own in self.variables.values():
            own.start = None
        curvature = self._curvature(gradient.numpy(), shares.numpy(), barrier)
        return Sample(point.detach().numpy(), value.item(), gradient.numpy(), curvature)

    def _curvature(self, gradient: np.ndarray, shares: np.ndarray, barrier: float) -> np.ndarray:
        """A log weight t trades its share of the bound, a exp(-t), for growth of the joint, b exp(t)."""
        curvature = np.abs(shares) + np.abs(shares + gradient)
        for own in self.variables.values():
            share, count = abs(shares[own.log_weights].sum()), own.log_weights.stop - own.log_weights.start
            curvature[own.log_weights] += (0.01 * share + barrier) / max(1, count)
            curvature[own.crowding] += barrier + (0.3 * share if count else 0.25)
        return curvature
