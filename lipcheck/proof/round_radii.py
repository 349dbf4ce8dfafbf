"""Raises radii in l2 and l1 by the dual on balls. A search proposes its free numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck.graph import Answer
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.spheres import Spheres
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.questions.round_margins import RoundMargins, RoundShortfall
from lipcheck.proof.radii import Radii
from lipcheck.rounding import error_of


class RoundBalls:
    """A ball around each of some samples. A pair is one of those, by its row here, and a rival class."""

    def __init__(
        self, radii: Radii, margins: GlobalMargins, program: Program, samples: Tensor, radius: Tensor
    ) -> None:
        self.radii, self.samples, self.radius, self.program = radii, samples, radius, program
        self.y, drift = radii.y[samples], radii.scores.drift[samples]
        lost = margins.roundoff(radii.x[samples], self.y, radius)[0] + 2 * (
            drift[:, :1] + drift[:, 1:] * radius[:, None]
        )
        at_centre = radii.scores.margins(radii.y)[samples]
        self.room = at_centre - lost - error_of(4) * (at_centre.abs() + lost)
        """(samples, classes): how far the real margins may fall, for the model's to stay positive."""
        self.spheres = Spheres(program, radii.regions(samples, radius, program.device))

    @property
    def by_rival(self) -> Tensor:
        return self.radii.by_rival[self.samples]

    def margins(self, rows: Tensor, rivals: Tensor) -> RoundMargins:
        outputs, device = self.program.sizes[self.program.output], self.program.device
        classes = torch.zeros(len(rows), max(2, outputs), dtype=torch.float64)
        classes = classes.scatter(1, self.y[rows, None], 1.0).scatter(1, rivals[:, None], -1.0)
        spheres = self.spheres.map(lambda each: each[rows.to(device)])
        return RoundMargins(
            spheres, classes[:, -outputs:].to(device), self.room[rows, rivals, None].to(device)
        )

    def use(self, rows: Tensor, rivals: Tensor, free: Tensor) -> None:
        self._raise(rows, rivals, self.margins(rows, rivals).share_of_radius(free).cpu())

    def use_tree(self, rows: Tensor, rivals: Tensor, tree: Answer) -> None:
        """Raises Unproved."""
        self._raise(
            rows, rivals, (replay_tree(RoundShortfall(self.margins(rows, rivals)), tree) < 0).double()
        )

    def _raise(self, rows: Tensor, rivals: Tensor, share: Tensor) -> None:
        known, index = self.radii.by_rival, (self.samples[rows], rivals)
        known[index] = known[index].maximum(share.nan_to_num(0.0).clamp(0, 1) * self.radius[rows])
