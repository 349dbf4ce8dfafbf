"""How far a classifier's margins can fall below what they must exceed, on the cells of one ball."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.slopes import SLOPES, lower_with, row_width
from lipcheck.proof.engine.tree import Cells, Question


class MarginShortfall(Question):
    """Each row of the objective is a root. The margins hold where the quantity is below 0."""

    def __init__(self, relaxation: Relaxation, objective: Objective, levels: Tensor) -> None:
        self.whole, self.objective, self.levels, program = relaxation, objective, levels, relaxation.program
        sources = (0, *(step.source for step in program.neurons.values()))
        lo, hi = (
            torch.cat([relaxation.ranges[i][side] for i in sources], 1).expand(len(levels), -1)
            for side in (0, 1)
        )
        self.roots, self.multipliers = (lo, hi), {SLOPES: row_width(program)}
        self.batch = max(1, min(budget.MOST_CELLS, budget.BATCH_ENTRIES // program.width))
        self.ellipses = {i: each.ellipse for i, each in relaxation.envelopes(objective.variable).items()}

    def relaxed(self, cells: Cells) -> tuple[Relaxation, Objective]:
        """With a region for each cell. The limits on inputs go unused."""
        program, ranges = self.whole.program, dict(self.whole.ranges)
        for variable, step in program.neurons.items():
            (least, most), span = ranges[step.source], program.spans[variable]
            lo = least.maximum(cells.lo[:, span]).minimum(most)
            ranges[step.source] = lo, most.minimum(cells.hi[:, span]).maximum(lo)
        assert self.objective.index is not None
        index, weights = (
            each[0, cells.root, None] for each in (self.objective.index, self.objective.weights)
        )
        return replace(self.whole, ranges=ranges, ellipses=self.ellipses), Objective(
            self.objective.variable, index, weights
        )

    def bound(self, cells: Cells) -> Tensor:
        least = lower_with(*self.relaxed(cells), cells.multipliers[SLOPES][:, None])
        return (self.levels[cells.root, None] - least).nan_to_num(torch.inf, torch.inf)
