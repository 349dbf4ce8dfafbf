"""The proved radii of some samples, and the local bounds that can raise them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Answer, Box
from lipcheck.proof.classifier import Classifier, Scores
from lipcheck.proof.linear.ellipsoids import Form
from lipcheck.proof.linear.matrices import places, take
from lipcheck.proof.linear.network import Network
from lipcheck.proof.linear.propagation import Means, Propagation
from lipcheck.proof.linear.regions import Regions
from lipcheck.proof.linear.relaxation import Objective
from lipcheck.proof.linear.splits import Cover
from lipcheck.proof.linear.tuned import steering
from lipcheck.proof.problem import Problem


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

    def __init__(self, radii: Radii, network: Network, samples: Tensor, radius: Tensor, means: Means) -> None:
        self.radii, self.samples, self.radius = radii, samples, radius[:, None]
        self.rivals = places(radii.by_rival[samples] < self.radius)
        drift, y, device = radii.scores.drift[samples], radii.y[samples], network.device
        self.at_centre = take(radii.scores.margins(radii.y)[samples], self.rivals)
        self.objective = _margins(network, radii.problem, y.to(device), self.rivals.to(device))
        found = Propagation(network, radii.regions(samples, radius, device), means).advance()
        if radii.classifier.ties.saturates:
            found.narrow(self.objective.variable)
        lead = radii.classifier.lead(Box(*found.ranges[self.objective.variable]), y)
        self.level = 2 * (drift[:, :1] + drift[:, 1:] * self.radius) + take(lead, self.rivals)
        """What each margin must exceed. The network's own steps allow for their roundoff."""
        self.relaxation, self.bounds = found.relaxation, torch.full_like(self.at_centre, -math.inf)
        for rows in found.batches(self.objective):
            self._by_lines(rows)
            self._by_slopes(found, rows)

    @property
    def open(self) -> Tensor:
        """(samples, rivals)."""
        return take(self.radii.by_rival[self.samples], self.rivals) < self.radius

    def steer(self, rows: Tensor, slopes: Answer) -> None:
        """With the slopes that a search proposes for those rows of the objective. Raises Unproved."""
        self._take(rows, self.relaxation.lower(self.objective.rows(rows), steering(slopes)).cpu())

    def cover(self, row: int) -> Cover:
        """For a single sample."""
        return Cover(self.relaxation, self.objective.rows(slice(row, row + 1)), self.level[0, row].item())

    def settle(self, row: int, cover: Cover) -> None:
        self._raise(slice(row, row + 1), torch.full_like(self.radius, len(cover) == 0))

    def _by_lines(self, rows: slice) -> None:
        """A line that falls to the level within the ball still proves the part before that."""
        regions, error = self.relaxation.regions, self.relaxation.network.error
        at_centre, c = self.relaxation.line(self.objective.rows(rows))
        self._take(rows, (at_centre - regions.rise(-c)).nan_to_num(-math.inf, -math.inf, -math.inf).cpu())
        room = at_centre.cpu().nan_to_num(0.0, 0.0, 0.0) - self.level[:, rows]
        self._raise(rows, room / regions.in_ball(c).cpu() * (1 - error))

    def _by_slopes(self, found: Propagation, rows: slice) -> None:
        """The local Lipschitz bound of each margin, which the ellipsoids carry."""
        if found.ellipsoids:
            form, objective = found.ellipsoids.forms[self.objective.variable], self.objective.rows(rows)
            terms = list(zip(objective.index.unbind(-1), objective.weights.unbind(-1), strict=True))
            slack = found.ellipsoids.rounded_slack(form)
            generators = torch.stack([take(form.generators, i) * weight[:, None] for i, weight in terms]).sum(
                0
            )
            # The form's centre is within its slack of the true one, so the slack counts twice.
            slack = torch.stack([take(slack, i) for i, _ in terms]).sum(0)
            if form.slips is not None:
                slips = torch.stack([take(form.slips, i) * weight[:, None] for i, weight in terms]).sum(0)
                slack = slack + slips.abs().sum(1)
            margin = Form(generators, 2 * slack)
            room = (self.at_centre[:, rows] - self.level[:, rows]).to(slack)
            self._raise(rows, found.ellipsoids.share_of_radius(margin, room).cpu())

    def _take(self, rows: Tensor | slice, bounds: Tensor) -> None:
        self.bounds[:, rows] = self.bounds[:, rows].maximum(bounds)
        self._raise(rows, (bounds > self.level[:, rows]).double())

    def _raise(self, rows: Tensor | slice, share: Tensor) -> None:
        known, index = self.radii.by_rival, (self.samples[:, None], self.rivals[:, rows])
        known[index] = known[index].maximum(share.nan_to_num(0.0).clamp(0, 1) * self.radius)


def _margins(network: Network, problem: Problem, y: Tensor, rivals: Tensor) -> Objective:
    (output,) = problem.graph.outputs
    index = torch.stack([y[:, None].expand_as(rivals), rivals], -1)
    weights = torch.tensor([1.0, -1.0], dtype=torch.float64).to(y.device).expand(index.shape)
    if output.size == 1:
        index, weights = torch.zeros_like(index), weights * index
    return Objective(network.variables[output], index, weights)
