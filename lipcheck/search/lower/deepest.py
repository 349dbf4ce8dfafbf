"""Looks for the input that lies deepest in each case: by samples, and then by steps along the gradient."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.errors import ModelError
from lipcheck.graph import run_flat
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cases import Cases
from lipcheck.search.engine.maximise import Trials, maximise
from lipcheck.search.lower.domain import Domain, aligned
from lipcheck.search.lower.work import overhead, pass_work


class DeepestPoints:
    """Its results have a row for each case that it was given."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.graph, self.domain = problem.graph, Domain(problem, "cpu", seed)
        work, self.most_samples, self.most_climbers, steps = budget.CASE_SEARCH
        self.passes = work / (pass_work(self.graph) + budget.GAINS_INPUT_WORK * len(self.domain.lo))
        self.steps = int(max(4, min(steps, self.passes / 4, 10 * work / (1 + overhead(self.graph)))))

    def depths(self, cases: Cases, x: Tensor) -> Tensor:
        return cases.values(run_flat(self.graph, x)).amin(1, keepdim=True).nan_to_num(-torch.inf)

    def from_samples(self, cases: Cases) -> Trials:
        """A third of the samples' entries lie on the faces of the box."""
        domain, each = self.domain, int(max(1, min(self.most_samples, self.passes) // len(cases)))
        own = cases[torch.arange(len(cases)).repeat_interleave(each)]
        best = Trials(
            torch.full((len(own), 1), -torch.inf, dtype=torch.float64), domain.lo.expand(len(own), -1)
        )
        if not domain.is_empty:
            shares = (1.5 * domain.uniform(len(own), len(domain.lo)) - 0.25).clamp(0, 1)
            is_boxed = (own.hi - own.lo).isfinite() & (domain.ball is None)
            x = self._inside(own, own.lo.lerp(own.hi, shares).where(is_boxed, domain.starts(len(own))))
            with suppress(ModelError), torch.no_grad():
                best = Trials(self.depths(own, x), x)
        kept = int(max(1, min(each, min(self.most_climbers, self.passes / self.steps) // len(cases))))
        rows = (
            best.scores.view(len(cases), each).topk(kept).indices + each * torch.arange(len(cases))[:, None]
        )
        best = Trials(best.scores[rows.flatten()], best.points[rows.flatten()])
        best = (
            best
            if domain.is_empty
            else self.climbed(own[rows.flatten()], best, 20 ** -domain.uniform(len(best.points)))
        )
        rows = best.scores.view(len(cases), kept).argmax(1) + kept * torch.arange(len(cases))
        return Trials(best.scores[rows], best.points[rows])

    @torch.inference_mode(False)
    def climbed(self, cases: Cases, start: Trials, reach: Tensor | float) -> Trials:
        """The first step takes that share of the box, and the last a hundredth of it."""
        x, domain, heading = start.points, self.domain, torch.zeros_like(start.points)
        widths = (cases.hi - cases.lo).minimum(domain.widths_at(x))

        def stepped(best: Trials, done: float) -> Trials:
            nonlocal x, heading
            with torch.enable_grad():
                probe = x.clone().requires_grad_()
                depths = self.depths(cases, probe) + 0 * probe.sum()
                gradient = torch.autograd.grad(depths.sum(), probe)[0].nan_to_num(0.0, 0.0, 0.0) * (
                    widths > 0
                )
            tried, heading = Trials(depths.detach(), x), heading.lerp(gradient, 0.5)
            if ball := domain.ball:
                step = aligned(heading, ball.norm).nan_to_num(0.0) * 2 * ball.radius
            else:
                step = heading.sign() * widths
            x = self._inside(cases, x + step * reach * 0.01**done)
            return tried

        with suppress(ModelError):
            return maximise(stepped, start, self.steps)
        return start

    def _inside(self, cases: Cases, x: Tensor) -> Tensor:
        """An extreme often lies on a face, which the domain's own points keep clear of."""
        is_box = self.domain.ball is None and self.domain.anchors is None
        return (x if is_box else self.domain.project(x)).clamp(cases.lo, cases.hi)
