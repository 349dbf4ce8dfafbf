"""What a tree is grown for: the constant, or the table of gains."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.proof.branching.bounds import Splits
from lipcheck.proof.branching.jacobians import runs_backward
from lipcheck.proof.branching.network import Network
from lipcheck.proof.branching.tree import batch_size
from lipcheck.proof.paths import Norm
from lipcheck.search.branching import points
from lipcheck.search.branching.gains import STEEP_POINTS, observed_gains
from lipcheck.search.proposer import Proposer, led

_SPARE = 1 - 1e-7
"""The replay may differ from the search in the last digits."""


class Constant:
    task = "Branching"

    def __init__(self, question: Splits, network: Network, proposer: Proposer) -> None:
        self.problem, self.network, self.proposer = question.problem, network, proposer
        self.norm: Norm | None = question.problem.norm
        self.known = question.known[None]
        self.random = torch.Generator().manual_seed(proposer.effort.seed)
        self.tried = 0.0
        self.outside = 0.0
        """The steepest slope seen in a hull but not in the property's own region. No tree gets below it."""

    @property
    def lower(self) -> float:
        return self.proposer.lower

    @property
    def targets(self) -> Tensor:
        """A cell within these needs no split."""
        return torch.tensor([target_of(self.proposer, self.outside) * _SPARE + 1e-90], dtype=torch.float64)

    def is_met(self, upper: Tensor) -> bool:
        limit = self.proposer.effort.limit
        is_hopeless = self.proposer.is_violated or (limit is not None and self.outside > limit)
        return is_hopeless or bool(upper.minimum(self.known) <= self.targets)

    def offer(self, slopes: Tensor, x: Tensor) -> None:
        """Look for a witness at the point with that slope, and near it."""
        if slopes.item() <= 1.0001 * max(self.lower, self.tried):
            return
        self.tried, network, start = slopes.item(), self.network, x[0].to(self.network.lo)
        for point in (
            start,
            points.climb(network, self.problem, start, self.random, batch_size(network, self.norm)),
        ):
            witness = points.witness_near(network, self.problem, point)
            if not self.problem.admits(torch.stack([witness.first, witness.second])).all():
                self.outside = max(self.outside, witness.slope)
            elif witness.slope > self.lower:
                self.proposer.witness = witness

    def detail(self, upper: Tensor) -> str:
        return f"{self.lower:.5g} to {upper.minimum(self.known).item():.5g}"


def target_of(proposer: Proposer, outside: float = 0.0) -> float:
    """The gate's limit or the gap, whichever is met first, unless the gate must decide."""
    gap, limit = proposer.effort.gap or 0.0, proposer.effort.limit or 0.0
    return limit if proposer.must_decide else max((1 + gap) * max(proposer.lower, outside), limit)


class Gains:
    task = "Branching for the gains"
    norm: Norm | None = None

    def __init__(self, question: Splits, network: Network, proposer: Proposer) -> None:
        self.problem, self.network, self.proposer = question.problem, network, proposer
        with deadline.share(0.25):
            observed = led(lambda: observed_gains(self.problem, proposer))
        self.known, self.lower = map(self._in_order, (question.known, observed))

    def _in_order(self, table: Tensor) -> Tensor:
        table = table[:, self.network.free]
        return (table if runs_backward(self.network, None) else table.T).flatten()

    @property
    def targets(self) -> Tensor:
        """A gain that is next to nothing beside the largest need only be shown to be small."""
        floor = 1e-6 * self.lower.max() + 1e-90
        aims = ((1 + 0.99 * (self.proposer.effort.gap or 0.0)) * self.lower).maximum(floor)
        return aims.where(self.known > aims, torch.inf)

    def is_met(self, upper: Tensor) -> bool:
        return bool((upper <= self.targets).all())

    def offer(self, slopes: Tensor, x: Tensor) -> None:
        steeper = (slopes > self.lower).nonzero()[:, 0]
        if len(steeper):
            self.lower = self.lower.maximum(slopes)
            found = points.whole_inputs(self.network, self.problem, x[steeper])
            self.proposer.scratch.setdefault(STEEP_POINTS, {}).update(
                zip(steeper.tolist(), found, strict=True)
            )

    def detail(self, upper: Tensor) -> str:
        return f"{int((upper <= self.targets).sum())} of {len(upper)} gains within the gap"


Goal = Constant | Gains
