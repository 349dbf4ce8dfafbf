"""Holds the loosest slopes of the longest rows at their ends, for as long as that gains."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Answer
from lipcheck.proof.engine.propagation import Propagation
from lipcheck.proof.engine.slopes import SLOPES
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.rows import LongestRow, RowSplits, total, work_of
from lipcheck.search.engine.branch import Assessment, Goal, agreed, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.tune import tune
from lipcheck.search.proposer import Proposer, propose


@propose.register
def _row_splits(asked: RowSplits, proposer: Proposer, path: str) -> Answer:
    question, claim = asked.question, proposer.effort.claim
    # A claim that is far off was made for another problem.
    is_wanted = asked.spare_work > 0 if claim is None else claim < question.known.max() < 2 * claim
    if not is_wanted or not (frontier := branch(_Shortest(asked, claim))):
        return {}
    return agreed(frontier.answer(len(question.known), frontier.upper))


class _Shortest(Goal):
    """With a `claim`, it ends once that is proved, and tries longer."""

    question: LongestRow
    most_batches = 2

    def __init__(self, asked: RowSplits, claim: float | None) -> None:
        question = asked.question
        self.question, self.claim, self.history = question, claim, list[float]()
        self.work, self.insistence = (asked.spare_work, 1) if claim is None else (2 * question.work, 2)
        # Splits take the others no lower than these, in the rounds that there are.
        self.shortest_split = question.known.topk(min(len(question.known), budget.MOST_ROWS)).values[-1]

    @property
    def targets(self) -> Tensor:
        return self.question.known.new_full((1,), (self.claim or 0.0) * (1 - 1e-10) + 1e-90)

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        self.history.append(upper := frontier.upper.item())
        patience = self.insistence * budget.ROW_PATIENCE
        has_stalled = len(self.history) > patience and self.history[-patience] < budget.LEAST_ROW_GAIN * upper
        has_rounds = len(self.history) <= self.insistence * budget.MOST_ROW_ROUNDS
        return has_rounds and not has_stalled and upper > self.targets.item()

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        question, bounds = self.question, self.question.known[cells.root]
        variable = torch.full_like(cells.root, -1)
        slopes = bounds.new_zeros(len(bounds), question.multipliers[SLOPES])
        work = 0.0
        if (rows := bounds >= self.shortest_split).any():
            some = Cells(cells.root[rows], cells.lo[rows], cells.hi[rows])
            found = question.propagated(some)
            variable[rows], work = _loosest_slope(question, found), work_of(found)
            if start is not None:
                slopes[rows] = tune(found.relaxation, total(found), 2 * budget.FEWEST_TUNING_STEPS).slopes[
                    :, 0
                ]
                bounds[rows] = question.sums(found, some, slopes[rows])
        return Assessment(bounds[:, None], variable, torch.full_like(bounds, 0.5), {SLOPES: slopes}, work)


def _loosest_slope(question: LongestRow, found: Propagation) -> Tensor:
    """For each cell, the neuron whose error reaches the row most strongly, or -1."""
    program, none = found.program, torch.full_like(found.is_empty, -1, dtype=torch.int64)
    if found.forward is None or not question.slopes:
        return none
    row = program.neurons[program.output].source
    z, owners = found.forward.forms[row], found.forward.owners
    effects = z.generators.abs().sum(2) * z.radii[:, 0]
    if not effects.shape[1]:
        return none
    effect, symbol = (effects - 1e-9 * found.ranges[program.output][1].sum(1, keepdim=True)).max(1)
    neurons = torch.cat([program.spans[i].start + entries for i, entries in owners], 1)
    return neurons.gather(1, symbol[:, None])[:, 0].where(effect > 0, -1)
