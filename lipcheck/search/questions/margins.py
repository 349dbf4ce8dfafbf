"""Splits the neurons that cost a margin most, with each cell starting from its parent's slopes."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Answer
from lipcheck.proof.engine.slopes import SLOPES
from lipcheck.proof.engine.tensors import take
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.margins import MarginShortfall
from lipcheck.search.engine.branch import Assessment, Goal, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.tune import tune
from lipcheck.search.questions.scores import line_losses


def margin_tree(question: MarginShortfall, work: float) -> Answer | None:
    """None unless it proves every margin."""
    frontier = branch(goal := _NoShortfall(question, work)) if question.ellipses else None
    if frontier is None or (frontier.upper > goal.targets).any():
        return None
    return frontier.answer(len(question.levels), goal.targets)


class _NoShortfall(Goal):
    question: MarginShortfall

    def __init__(self, question: MarginShortfall, work: float) -> None:
        self.question, self.work = question, work

    @property
    def targets(self) -> Tensor:
        """The replay may differ from the search in the last digits."""
        return -1e-9 * self.question.levels.abs().amax(0, keepdim=True) - 1e-14

    def urgency(self, bounds: Tensor) -> Tensor:
        return bounds[:, 0]

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        return bool(frontier.settled <= self.targets)

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        question, (relaxation, objective) = self.question, self.question.relaxed(cells)
        program, levels = relaxation.program, question.levels[cells.root, None]
        columns = {i: program.spans[i].start + each.columns for i, each in question.ellipses.items()}
        is_below = (cells.hi < question.roots[1][:1]).double() - (cells.lo > question.roots[0][:1]).double()
        steps = budget.TUNING_STEPS if start is None else budget.CELL_TUNING_STEPS
        tuned = tune(
            relaxation,
            objective,
            steps,
            enough=levels - self.targets,
            start=None if start is None else start[:, None],
            sides={i: take(is_below, places)[:, None] for i, places in columns.items()},
        )
        found = [
            line_losses(relaxation.envelope(i).polygon, tuned.coefficients.get(i, levels[..., None] * 0))
            for i in columns
        ]
        losses, thresholds = (torch.cat(parts, 2)[:, 0] for parts in zip(*found, strict=True))
        worst, place = losses.nan_to_num(0.0).max(1)
        variable = torch.cat([*columns.values()], 1)[0, place].where(worst > 0, -1)
        each_cell = 3 * sum(program.works) + budget.TUNED_NEURON_WORK * losses.shape[1]
        return Assessment(
            levels - tuned.bound,
            variable,
            thresholds.gather(1, place[:, None])[:, 0],
            {SLOPES: tuned.slopes[:, 0].where(tuned.bound >= levels, 0.0)},
            steps * (len(levels) * each_cell + budget.TUNING_STEP_WORK),
            start=tuned.end[:, 0],
        )
