"""The proved radii of some samples, and the local bounds that can raise them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Answer, Box
from lipcheck.proof.classifier import Classifier, Scores
from lipcheck.proof.engine.ellipsoids import Ellipsoids
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective
from lipcheck.proof.engine.slopes import lower_with
from lipcheck.proof.engine.tensors import places, take
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.margins import MarginShortfall


@dataclass(eq=False)
class Radii:
    classifier: Classifier
    x: Tensor
    y: Tensor
    scores: Scores
    by_rival: Tensor
    """(samples, classes): within which each class is proved not to overtake y."""

    @property
    def problem(self) -> Problem:
        return self.classifier.problem

    @property
    def proved(self) -> Tensor:
        return self.by_rival.amin(1)

    def regions(self, samples: Tensor, radius: Tensor, device: str) -> Regions:
        box = self.problem.box
        x, radius, lo, hi = (each.to(device) for each in (self.x[samples], radius, box.lo, box.hi))
        return Regions.balls(x, radius, self.problem.norm, lo, hi)


class Balls:
    """Bounds the margins on a ball around each of some samples, against the rivals that are open there."""

    def __init__(
        self, radii: Radii, program: Program, samples: Tensor, radius: Tensor, allowed: Budget
    ) -> None:
        self.radii, self.samples, self.radius = radii, samples, radius[:, None]
        self.rivals = places(radii.by_rival[samples] < self.radius)
        drift, y, device = radii.scores.drift[samples], radii.y[samples], program.device
        self.at_centre = take(radii.scores.margins(radii.y)[samples], self.rivals)
        self.objective = _margins(program, radii.problem, y.to(device), self.rivals.to(device))
        found = Propagation(program, radii.regions(samples, radius, device), allowed).advance()
        if radii.classifier.ties.saturates:
            found.narrow(self.objective.variable)
        lead = radii.classifier.lead(Box(*found.ranges[self.objective.variable]), y)
        self.level = 2 * (drift[:, :1] + drift[:, 1:] * self.radius) + take(lead, self.rivals)
        """What each margin must exceed. The program's own steps allow for their roundoff."""
        self.relaxation, self.bounds = found.relaxation, torch.full_like(self.at_centre, -math.inf)
        for rows in found.relaxation.batches(self.objective):
            self._by_lines(rows)
            self._by_slopes(found, rows)

    @property
    def open(self) -> Tensor:
        """(samples, rivals)."""
        return take(self.radii.by_rival[self.samples], self.rivals) < self.radius

    def use_slopes(self, rows: Tensor, slopes: Tensor) -> None:
        """Those that a search proposes for these rows of the objective."""
        self._take(rows, lower_with(self.relaxation, self.objective.rows(rows), slopes).cpu())

    def shortfall(self, rows: Tensor) -> MarginShortfall:
        """For a single sample."""
        levels = self.level[0, rows].to(self.relaxation.program.device)
        return MarginShortfall(self.relaxation, self.objective.rows(rows), levels)

    def use_tree(self, rows: Tensor, tree: Answer) -> None:
        """One that a search proposes for `shortfall`. Raises Unproved."""
        self._raise(rows, (replay_tree(self.shortfall(rows), tree) < 0).double()[None])

    def _by_lines(self, rows: slice) -> None:
        """A line that falls to the level within the ball still proves the part before that."""
        regions, error = self.relaxation.regions, self.relaxation.program.error
        at_centre, c = self.relaxation.line(self.objective.rows(rows))
        self._take(rows, (at_centre - regions.rise(-c)).nan_to_num(-math.inf, -math.inf, -math.inf).cpu())
        room = at_centre.cpu().nan_to_num(0.0, 0.0, 0.0) - self.level[:, rows]
        self._raise(rows, room / regions.in_ball(c).cpu() * (1 - error))

    def _by_slopes(self, found: Propagation, rows: slice) -> None:
        """The local Lipschitz bound of each margin, which the ellipsoids carry."""
        if isinstance(forward := found.forward, Ellipsoids):
            z, objective = forward.forms[self.objective.variable], self.objective.rows(rows)
            assert objective.index is not None
            terms = list(zip(objective.index.unbind(-1), objective.weights.unbind(-1), strict=True))
            generators = torch.stack([take(z.generators, i) * weight[:, None] for i, weight in terms]).sum(0)
            slack = torch.stack([take(z.slack, i) for i, _ in terms]).sum(0)
            room = (self.at_centre[:, rows] - self.level[:, rows]).to(slack)
            self._raise(
                rows, forward.share_of_radius(Zonotope(slack, slack, generators, z.radii), room).cpu()
            )

    def _take(self, rows: Tensor | slice, bounds: Tensor) -> None:
        self.bounds[:, rows] = self.bounds[:, rows].maximum(bounds)
        self._raise(rows, (bounds > self.level[:, rows]).double())

    def _raise(self, rows: Tensor | slice, share: Tensor) -> None:
        known, index = self.radii.by_rival, (self.samples[:, None], self.rivals[:, rows])
        known[index] = known[index].maximum(share.nan_to_num(0.0).clamp(0, 1) * self.radius)


def _margins(program: Program, problem: Problem, y: Tensor, rivals: Tensor) -> Objective:
    (output,) = problem.graph.outputs
    index = torch.stack([y[:, None].expand_as(rivals), rivals], -1)
    weights = torch.tensor([1.0, -1.0], dtype=torch.float64).to(y.device).expand(index.shape)
    if output.size == 1:
        index, weights = torch.zeros_like(index), weights * index
    return Objective(program.variables[output], index, weights)
