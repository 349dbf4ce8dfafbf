"""Grows a tree until the depth of each case is bounded as low as is wanted, or an input is found in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer, NoBound
from lipcheck.progress import announce
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.cases import CaseDepth
from lipcheck.proof.questions.outputs import CaseSplits
from lipcheck.search.engine.branch import Assessment, Goal, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.maximise import Trials
from lipcheck.search.lower.deepest import DeepestPoints
from lipcheck.search.proposer import Proposer, led
from lipcheck.search.questions.depths import assess_depths
from lipcheck.search.questions.limits import Aims
from lipcheck.search.questions.scores import tree_answer


def case_tree(
    asked: CaseSplits, proposer: Proposer, aims: Aims, chosen: Tensor, *, for_figures: bool
) -> Answer:
    """`chosen` are the cases to look at. Unless it is `for_figures`, a tree that falls short is of no use."""
    search, cases = DeepestPoints(asked.problem, proposer.effort.seed), asked.cases[chosen]
    with deadline.share(budget.QUICK_SHARE):
        best = led(lambda: search.from_samples(cases))
    aims.offer(chosen, best.scores[:, 0], best.points.__getitem__)
    if not len(chosen := chosen[aims.is_open[chosen]]) or led(lambda: proposer.is_late):
        return {}
    try:
        question = asked.question(chosen)
        if not asked.problem.box.is_finite:
            raise NoBound("unsupported", "branching on outputs needs a range for every input")
    except NoBound as obstacle:
        aims.obstacle = obstacle.reason
        return {}
    # No tree gets below what the hull of a property's inputs holds.
    search = DeepestPoints(replace(asked.problem, subset=None), proposer.effort.seed + 1)
    goal = _CasesGoal(question, asked, chosen, aims, search, proposer, for_figures)
    with deadline.share(budget.CASE_SEARCH_SHARE):
        frontier = branch(goal)
    announce(goal.task, 1000, 1000)
    if frontier is None:
        return {}
    upper, is_lost = frontier.upper, aims.is_lost[chosen].to(frontier.upper.device)
    needed = upper.where(~is_lost & ((upper <= goal.targets) | for_figures), torch.inf)
    if (needed == torch.inf).all():
        return {}
    return {**tree_answer(frontier, needed, question.space, asked.problem, len(chosen)), "cases": chosen}


class _CasesGoal(Goal):
    question: CaseDepth
    task, keeps_to_work = "Branching for the outputs", False

    def __init__(
        self,
        question: CaseDepth,
        asked: CaseSplits,
        chosen: Tensor,
        aims: Aims,
        search: DeepestPoints,
        proposer: Proposer,
        for_figures: bool,
    ) -> None:
        self.question, self.chosen, self.aims, self.search = question, chosen, aims, search
        self.cases, self.proposer, self.for_figures = asked.cases[chosen], proposer, for_figures
        self.work, self.rounds, self.searches = budget.DECISION_WORK, 0, 1
        self.scales = (
            (aims.known - aims.seen)[chosen].nan_to_num(1.0, 1.0).clamp(min=1e-90).to(question.space.lo)
        )

    @property
    def targets(self) -> Tensor:
        return self.aims.targets[self.chosen].to(self.scales)

    def urgency(self, bounds: Tensor) -> Tensor:
        return ((bounds - self.targets) / self.scales).nan_to_num(-torch.inf).amax(1)

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        return assess_depths(self.question, cells, self.targets[cells.root], keeps_open=self.for_figures)

    def learn(self, findings: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Each cell gives its root, a likely point and the depth there. The deepest climb now and then."""
        roots, depths, free = map(torch.cat, zip(*findings, strict=True))
        self.rounds += 1
        order = depths.argsort(descending=True, stable=True)
        numbers, places = roots[order].unique(return_inverse=True)
        rows = order[
            torch.full_like(numbers, len(order)).scatter_reduce(0, places, torch.arange(len(order)), "amin")
        ]
        cases = self.cases[numbers]
        points = cases.lo.expand(len(rows), -1).index_copy(1, self.question.space.free, free[rows])
        best = Trials(depths[rows, None], points)
        is_record = depths[rows] > self.aims.seen[self.chosen[numbers]]
        if self.search.domain.ball:
            points = self.search.domain.project(points)
            best = Trials(self.search.depths(cases, points), points)
        if is_record.any() or self.rounds % budget.ROUNDS_TO_A_CLIMB == 0:
            best = led(lambda: self.search.climbed(cases, best, 0.01))
        self.aims.offer(self.chosen[numbers], best.scores[:, 0], best.points.__getitem__)

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        if budget.SEARCH_SHARE_OF_A_TREE * work > self.searches * budget.CASE_SEARCH[0]:
            self.searches += 1
            if len(chosen := self.chosen[self.aims.is_open[self.chosen]]):
                best = led(lambda: self.search.from_samples(self.cases[self.aims.is_open[self.chosen]]))
                self.aims.offer(chosen, best.scores[:, 0], best.points.__getitem__)
        announce(self.task, int(1000 * spent), 1000, f"{len(frontier.open):,} open cells")
        return super().goes_on(frontier, work, spent)

    def interrupted(self) -> None:
        self.proposer.notes["interrupted"] = True
