"""What a tree is grown for on the Jacobian, and the tree for the constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer, NoBound
from lipcheck.ops.shifted import Shifted
from lipcheck.progress import announce
from lipcheck.proof.engine.rules import Function
from lipcheck.proof.engine.tree import Cells, Tree
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.bounds import Splits
from lipcheck.proof.questions.jacobian import JacobianQuestion
from lipcheck.search.engine.branch import Assessment, Goal, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.maximise import Trials
from lipcheck.search.lower.work import pass_work
from lipcheck.search.proposer import Proposer, led, propose
from lipcheck.search.questions.assess import assess
from lipcheck.search.questions.points import Points
from lipcheck.search.questions.scores import tree_answer

_SPARE = 1 - 1e-7
"""The replay may differ from the search in the last digits."""


@propose.register
def _splits(asked: Splits, proposer: Proposer, path: str) -> Answer:
    asked = replace(asked, known=led(lambda: asked.known))
    if not _wants_a_tree(asked, proposer):
        return {}
    if is_too_late(asked.problem, proposer):
        do_without(proposer, "--timeout left no time for it")
        return {}
    try:
        require_branching(asked.question(), proposer)
    except NoBound as obstacle:
        do_without(proposer, obstacle.reason)
        return {}
    # The constant leaves half of the time to the gains.
    with deadline.share(budget.TREE_SEARCH_SHARE * (0.5 if proposer.effort.gains else 1)):
        return SteepestSlope(asked, proposer).tree()


def is_too_late(problem: Problem, proposer: Proposer) -> bool:
    first_cell = 2 * int((problem.box.lo < problem.box.hi).sum()) * pass_work(problem.graph)
    return led(lambda: proposer.is_late or first_cell > max(deadline.affordable(), budget.QUICK_TREE_WORK))


def require_branching(question: JacobianQuestion, proposer: Proposer) -> None:
    """Raises NoBound."""
    if proposer.effort.gap is not None and proposer.witness is None and proposer.effort.observe:
        raise NoBound("unsupported", "no slope was observed")
    if any(isinstance(rule, Function) and isinstance(rule.curve, Shifted) for rule in question.space.rules):
        raise NoBound("unsupported", "the file lacks biases")
    proposer.notes["branched"] = True


def _wants_a_tree(asked: Splits, proposer: Proposer) -> bool:
    """For a gap, and for a gate on a region that was given `tight` or a timeout."""
    effort, proposer.upper = proposer.effort, asked.known
    is_gated = (effort.tight or deadline.is_set()) and effort.limit is not None
    if effort.gap is None and not (is_gated and asked.problem.box.is_finite):
        return False
    if effort.tight or effort.refine:
        proposer.search_longer()
    if effort.gap is not None and proposer.is_proved and not proposer.is_close:
        proposer.notes["ended at the limit"] = True
    return not proposer.is_violated and proposer.upper > _target(proposer)


def do_without(proposer: Proposer, reason: str) -> None:
    proposer.search_longer(0.4 if proposer.effort.gains else 0.8)
    proposer.notes.setdefault("notices", []).append(f"There was no branching, as {reason}.")


def _target(proposer: Proposer, outside: float = 0.0) -> float:
    """The gate's limit or the gap, whichever is met first, unless the gate must decide."""
    gap, limit = proposer.effort.gap or 0.0, proposer.effort.limit or 0.0
    return limit if proposer.must_decide else max((1 + gap) * max(proposer.lower, outside), limit)


class JacobianGoal(Goal):
    task: str
    known: Tensor
    """What other methods have proved."""
    keeps_to_work = False
    scales: Tensor | None = None

    def __init__(self, question: JacobianQuestion, problem: Problem, proposer: Proposer) -> None:
        self.problem, self.proposer = problem, proposer
        self.question = self.jacobian = question
        self.points = Points(self.jacobian, self.problem, proposer.effort.seed)
        is_asked = proposer.effort.gap or len(self.jacobian.space.free) <= budget.FEW_INPUTS
        self.work = budget.TREE_WORK * (1 if is_asked else budget.UNASKED_TREE_SHARE)

    def offer(self, slopes: Tensor, x: Tensor) -> None:
        """The steepest point of a round for each quantity."""
        raise NotImplementedError

    def is_met(self, upper: Tensor) -> bool:
        return bool((upper <= self.targets).all())

    def detail(self, upper: Tensor) -> str:
        raise NotImplementedError

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        found, inside = assess(self.jacobian, cells, start, self.targets, self.known, self.scales)
        x = self.points.inside(inside)
        slopes, best = self.points.steepness(x).max(0)
        return replace(found, finding=(slopes.cpu(), x[best].cpu()))

    def learn(self, findings: Sequence[tuple[Tensor, Tensor]]) -> None:
        every, places = map(torch.stack, zip(*findings, strict=True))
        slopes, best = every.max(0)
        self.offer(slopes, places[best, torch.arange(len(best))])

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        if self.is_met(frontier.upper):
            return False
        announce(self.task, int(1000 * spent), 1000, self.detail(frontier.upper))
        return True

    def interrupted(self) -> None:
        self.proposer.notes["interrupted"] = True

    def finish(self, frontier: Frontier) -> None:
        """After a growth that was not interrupted."""

    def tree(self, start: Tree | None = None) -> Answer:
        if (frontier := branch(self, start)) is None:
            return {}
        try:
            if not self.proposer.notes.get("interrupted"):
                self.finish(frontier)
        except KeyboardInterrupt:
            self.interrupted()
        announce(self.task, 1000, 1000, self.detail(frontier.upper))
        if self.proposer.is_violated or (frontier.upper >= self.known).all():
            return {}
        return tree_answer(
            frontier, self.needed(frontier), self.jacobian.space, self.problem, len(self.jacobian.roots[0])
        )

    def needed(self, frontier: Frontier) -> Tensor:
        return frontier.upper.where(frontier.upper < self.known, torch.inf)


class SteepestSlope(JacobianGoal):
    task = "Branching"

    def __init__(self, asked: Splits, proposer: Proposer) -> None:
        super().__init__(asked.question(), asked.problem, proposer)
        self.known = self.jacobian.space.lo.new_tensor([asked.known])
        self.tried = 0.0
        self.outside = 0.0
        """The steepest slope seen in a hull but not in the property's own region. No tree gets below it."""

    @property
    def targets(self) -> Tensor:
        return torch.full_like(self.known, _target(self.proposer, self.outside) * _SPARE + 1e-90)

    def is_met(self, upper: Tensor) -> bool:
        limit = self.proposer.effort.limit
        is_hopeless = self.proposer.is_violated or (limit is not None and self.outside > limit)
        return is_hopeless or super().is_met(upper.minimum(self.known))

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        if not super().goes_on(frontier, work, spent):
            return False
        if work > budget.QUICK_TREE_WORK or not self.jacobian.space.follows_values:
            self.proposer.search_longer()
        return True

    def finish(self, frontier: Frontier) -> None:
        if self.problem.subset or not len(frontier.open):
            self.proposer.upper = min(self.proposer.upper, frontier.upper.item())
            self.proposer.search_longer(1.0)

    def offer(self, slopes: Tensor, x: Tensor) -> None:
        """Look for a witness at the point with that slope, and near it."""
        if slopes.item() <= 1.0001 * max(self.proposer.lower, self.tried):
            return
        self.tried, start = slopes.item(), Trials(slopes[None].to(self.known), x.to(self.known))
        for witness in led(lambda: self.points.witnesses(start)):
            if not self.problem.admits(torch.stack([witness.first, witness.second])).all():
                self.outside = max(self.outside, witness.slope)
            elif witness.slope > self.proposer.lower:
                self.proposer.witness = witness

    def detail(self, upper: Tensor) -> str:
        return f"{self.proposer.lower:.5g} to {upper.minimum(self.known).item():.5g}"
