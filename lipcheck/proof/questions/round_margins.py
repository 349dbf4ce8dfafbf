"""How far a classifier's margins can fall on l2 balls, or on cells where some neurons are split."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.dual import Dual, dual, free_widths, read_from
from lipcheck.proof.engine.spheres import Spheres
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.tree import Cells, Question

FREE = "dual"


@dataclass(frozen=True, eq=False)
class RoundMargins:
    """A row for each pair of a sample and a rival."""

    spheres: Spheres
    rows: Tensor
    """The margin is this row times the output."""
    room: Tensor
    """(pairs, 1): how far it may fall."""

    def __getitem__(self, pairs: Tensor) -> RoundMargins:
        return RoundMargins(self.spheres.map(lambda each: each[pairs]), self.rows[pairs], self.room[pairs])

    def shortfall(self, found: Dual) -> Tensor:
        """The margin holds on the whole region where this is below 0."""
        fall = found.fall(self.spheres.regions.rise(-found.at_input[:, None]))
        spare = self.spheres.error * (fall.abs() + found.fixed.abs() + self.room.abs())
        return (fall - self.room + spare).nan_to_num(torch.inf, torch.inf, torch.inf)

    def share_of_radius(self, free: Tensor) -> Tensor:
        """Within which each margin holds, for any free numbers."""
        spheres, error = self.spheres, self.spheres.error
        found = dual(spheres, self.rows, read_from(spheres.program, free))
        rise = spheres.regions.in_ball(found.at_input[:, None]) * (1 + error)
        room = self.room - error * (self.room.abs() + found.fixed.abs())
        share = (found.share_within(room, rise) * (1 - error)).clamp(max=1)
        return share.where(self.shortfall(found) >= 0, 1.0)[:, 0]


class RoundShortfall(Question):
    """Each pair is a root. The variables are the neurons' deviations."""

    def __init__(self, margins: RoundMargins) -> None:
        self.margins, program = margins, margins.spheres.program
        far = margins.room.new_full((len(margins.room), program.width), torch.inf)
        self.roots, self.multipliers = (-far, far), {FREE: sum(free_widths(program))}
        self.batch = max(2, min(budget.MOST_CELLS, budget.BATCH_ENTRIES // program.width))

    def limits(self, cells: Cells) -> dict[int, Interval]:
        spans = self.margins.spheres.program.spans
        return {i: (cells.lo[:, span], cells.hi[:, span]) for i, span in spans.items()}

    def bound(self, cells: Cells) -> Tensor:
        margins = self.margins[cells.root]
        free = read_from(margins.spheres.program, cells.multipliers[FREE])
        return margins.shortfall(dual(margins.spheres, margins.rows, free, self.limits(cells)))
