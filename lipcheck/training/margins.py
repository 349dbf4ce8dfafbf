"""Trains a classifier for a certified radius: each label must lead by what the bound could take from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Box, Graph
from lipcheck.proof.paths import Norm
from lipcheck.training.evidence import steepest
from lipcheck.training.objective import GOOD_ENOUGH, Predict, TrainingLoss, two_sided, variance_of

# In units of `Margins.needed`.
_LEAD, _TEMPERATURE = 0.75, 0.2
_LARGEST_EXCESS = 20.0
"""Scores that were divided by more would leave no gradient in float32."""


@dataclass(frozen=True, eq=False)
class Margins(TrainingLoss):
    """Cross-entropy with every rival's score raised, as in Lipschitz-margin training (Tsuzuku et al. 2018).

    It is taken one step of an attack away from each sample. The global bound needs the margin at the sample,
    and local bounds prove what holds in the ball, so this serves both.
    """

    labels: Tensor
    radius: float
    norm: Norm
    box: Box
    needed: float
    """The margin that proves the radius, once the bound is at its target."""

    # The outputs need not stay, and hidden units must move far before the bound is tight on them.
    rate = 0.15
    adapt_every = 25

    def evaluate(self, model: Predict, rows: Tensor, excess: float) -> tuple[Tensor, Tensor]:
        """Margins count against the present bound. Against the target, all would look wide at first."""
        unit = self.needed * math.exp(min(max(excess, -_LARGEST_EXCESS), _LARGEST_EXCESS))
        x, labels = self.points[rows].requires_grad_(), self.labels[rows]
        scores = model(x)
        moved = self._attacked(x, _shortfall(scores / unit, labels))
        loss = torch.nn.functional.softplus(_shortfall(model(moved) / unit, labels)).mean()
        return (loss + GOOD_ENOUGH).log(), scores

    def _attacked(self, x: Tensor, shortfall: Tensor) -> Tensor:
        (slopes,) = torch.autograd.grad(shortfall.sum(), x, materialize_grads=True)
        x, slopes = x.detach(), slopes.double().nan_to_num(0, 0, 0)
        step = self.radius * steepest(slopes, self.norm).abs() * slopes.sign()
        return (x + step.to(x)).clamp(x.minimum(self.box.lo.to(x)), x.maximum(self.box.hi.to(x)))


def _shortfall(scores: Tensor, labels: Tensor) -> Tensor:
    """For each sample, a smooth maximum of what its label lacks of the lead over each rival."""
    scores, own = two_sided(scores), labels[:, None]
    lacking = (_LEAD + scores - scores.gather(1, own)) / _TEMPERATURE
    return lacking.scatter(1, own, -math.inf).logsumexp(1)


def widen_margins(
    graph: Graph,
    points: Tensor,
    scores: Tensor,
    labels: Tensor,
    *,
    radius: float,
    norm: Norm,
    box: Box,
    bound: float,
) -> Margins:
    """`bound` is the constant of the scores at the target, in the units of `radius`."""
    needed = float(norm.dual([1] * min(2, scores.shape[1]))) * bound * radius
    return Margins(graph, points, scores, variance_of(scores).sqrt(), labels, radius, norm, box, needed)
