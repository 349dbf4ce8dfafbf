"""What the trained model is to keep: its outputs, or for a classifier its decisions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from lipcheck.graph import Graph

Predict = Callable[[Tensor], Tensor]
"""From a row of inputs for each sample to a row of outputs."""

GOOD_ENOUGH = 1e-4
"""A squared relative error below this is no longer worth much."""
_SOFTENING = 1.5
_MARGIN = 12.0
"""The change of a logit, at the target's slope, between a sample and its nearest of another class."""
_PULL_OF_LOGITS = 0.01
_LABEL_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class TrainingLoss:
    """`graph` gives the values that are compared, and `wanted` holds a row of them for each of `points`."""

    graph: Graph
    points: Tensor
    wanted: Tensor
    units: Tensor
    """Of each output, such that the outputs have a mean variance of 1."""

    rate: ClassVar[float] = 0.02
    """Adam's, at its peak."""
    adapt_every: ClassVar[int] = 100
    """The steps after which the weights have moved enough to size their steps anew."""

    def evaluate(self, model: Predict, rows: Tensor, excess: float) -> tuple[Tensor, Tensor]:
        """The loss and the outputs of a batch. `excess` is log(the model's bound / where it is to end).

        The loss is a logarithm, so that its gradient keeps its size beside that of the bound's logarithm.
        """
        outputs = model(self.points[rows])
        return (self.error(outputs, rows) + GOOD_ENOUGH).log(), outputs

    def error(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """The squared error, as a share of the variance."""
        return ((outputs - self.wanted[rows]) / self.units).square().mean()


@dataclass(frozen=True, eq=False)
class Decisions(TrainingLoss):
    """A low target leaves no room for large logits, so they are multiplied by `sharpness` first."""

    probabilities: Tensor
    sharpness: float

    def evaluate(self, model: Predict, rows: Tensor, excess: float) -> tuple[Tensor, Tensor]:
        outputs = model(self.points[rows])
        logs = (two_sided(outputs) * self.sharpness).log_softmax(1)
        divergence = F.kl_div(logs, self.probabilities[rows], reduction="batchmean")
        loss = divergence.clamp(min=0) + _PULL_OF_LOGITS * self.error(outputs, rows)
        return (loss + GOOD_ENOUGH).log(), outputs


def two_sided(scores: Tensor) -> Tensor:
    """A single score is that of class 1 against 0."""
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def variance_of(outputs: Tensor) -> Tensor:
    """About each output's own mean. A model whose outputs are constant is measured against their size."""
    candidates = outputs.double().var(0, correction=0).mean(), outputs.double().square().mean()
    return next((each for each in candidates if each > 0), candidates[0] + 1).to(outputs)


def keep_outputs(graph: Graph, points: Tensor, wanted: Tensor, units: Tensor | float = 1.0) -> TrainingLoss:
    return TrainingLoss(graph, points, wanted, units * variance_of(wanted / units).sqrt())


def keep_decisions(
    graph: Graph, points: Tensor, scores: Tensor, labels: Tensor | None, reach: float
) -> Decisions:
    """`reach` is how far scores can move, at the target, from a sample to its nearest of another class."""
    probabilities = (two_sided(scores) / _SOFTENING).softmax(1)
    if labels is not None:
        probabilities = probabilities.lerp(F.one_hot(labels, probabilities.shape[1]).to(scores), _LABEL_SHARE)
    sharpness = max(1 / _SOFTENING, _MARGIN / reach)
    return Decisions(graph, points, scores, variance_of(scores).sqrt(), probabilities, sharpness)
