"""Slopes at single points, which tell the search where a witness may be."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.paths import L1, L2
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.jacobian import JacobianQuestion, JacobianSize
from lipcheck.search.engine.maximise import Trials, maximise
from lipcheck.search.lower.confirm import confirmed_along
from lipcheck.search.lower.domain import Domain, aligned
from lipcheck.search.witness import Witness

_GOLDEN = 0.6180339887498949


class Points:
    """Whole inputs, one to a row. They lie in the region, but need not meet a property's conditions."""

    def __init__(self, question: JacobianQuestion, problem: Problem, seed: int) -> None:
        self.question = question
        self.problem = problem
        self.free = question.space.free.to(question.space.lo.device)
        self.domain = Domain(replace(problem, subset=None), question.program.device, seed)

    def inside(self, points: Tensor) -> Tensor:
        """For points (t, x) of cells, moved a little, as a cell's centre may lie on a kink."""
        space, domain = self.question.space, self.domain
        x = points[:, 1:] / points[:, :1].clamp(min=1e-4)
        if space.is_projective and not space.hi[0]:  # Only the direction matters, so stay clear of the walls.
            walls = torch.stack([domain.lo, domain.hi]).abs()
            x = points[:, 1:] * (walls.where(walls > 0, 1.0).min().clamp(max=1) / 2)
        nudge = (torch.arange(1, 1 + len(domain.lo)).to(points) * _GOLDEN).frac() - 0.5
        whole = domain.lo.expand(len(x), -1).index_copy(1, self.free, x.nan_to_num(0.0, 0.0, 0.0))
        return domain.project(whole + 1e-9 * nudge * domain.width)

    def _jacobians(self, x: Tensor) -> Tensor:
        """A line for each of the question's directions."""
        program = self.question.program
        values = program.run(x[:, None, self.free])
        slopes = [step.rule.slopes(*[values[step.source][:, 0]] * 2) for step in program.neurons.values()]
        return self.question.at_middle(slopes, len(x))

    def steepness(self, x: Tensor) -> Tensor:
        """The question's quantities."""
        rows, norm = self._jacobians(x), self.problem.norm
        if not isinstance(self.question, JacobianSize):
            return torch.stack([-rows, rows], 1).flatten(1)
        return torch.linalg.matrix_norm(rows if self.question.derivative.is_adjoint else rows.mT, norm.order)[
            :, None
        ]

    def witnesses(self, start: Trials) -> list[Witness]:
        """At one point, and at the steepest near it. A ReLU network's Jacobian has no gradient to follow."""

        def around(best: Trials, done: float) -> Trials:
            points = self.domain.scattered(best.points.expand(self.question.batch, -1), 0, 4)
            return Trials(self.steepness(points), points).best(1)

        climbed = maximise(around, start, budget.CLIMBING_ROUNDS)
        return [*self._secants(start.points), *self._secants(climbed.points)]

    def _secants(self, x: Tensor) -> list[Witness]:
        """Along the steepest direction at one point."""
        rows, norm = self._jacobians(x)[0], self.problem.norm
        jacobian = rows if self.question.derivative.is_adjoint else rows.T
        if norm is L2:
            gradient = torch.linalg.svd(jacobian, full_matrices=False).Vh[:1]
        elif norm is L1:
            gradient = jacobian.abs().sum(0, keepdim=True)
        else:
            gradient = jacobian[jacobian.abs().sum(1).argmax()][None]
        direction = aligned(torch.zeros_like(x).index_copy(1, self.free, gradient), norm).nan_to_num(0.0)
        return confirmed_along(self.problem, self.domain, x, direction, (2e-3, 2e-5, 2e-6, 2e-7, 2e-8))
