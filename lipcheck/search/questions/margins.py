"""Splits the neurons that cost a margin most, with each cell starting from its parent's slopes."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Answer
from lipcheck.proof.engine.polygons import Polygon
from lipcheck.proof.engine.slopes import SLOPES
from lipcheck.proof.engine.tensors import take
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.margins import MarginShortfall
from lipcheck.search.engine.branch import Assessment, Goal, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.tune import tune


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
        found = [_losses(relaxation.envelope(i).polygon, tuned.coefficients.get(i)) for i in columns]
        losses, thresholds = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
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


def _losses(polygon: Polygon, c: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each cell and column, roughly what its lines lose, and the vertex furthest from the chord."""
    x, y = polygon.x[:, :, 0], (polygon.low + polygon.high)[:, :, 0] / 2
    heights = (y - y[0] - (y[-1] - y[0]) * (x - x[0]) / (x[-1] - x[0])).nan_to_num(0.0, 0.0, 0.0)
    height, vertex = heights.abs().max(0, keepdim=True)
    gaps = (0 if c is None else c[:, 0]) * heights.gather(0, vertex)[0] * (height[0] > 1e-9 * y.abs().amax(0))
    return gaps.maximum(-budget.FREE_SIDE * gaps), x.gather(0, vertex)[0]
