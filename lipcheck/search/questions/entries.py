"""Trees for the Jacobian's entries: until each is known within a gap, or each limit on one is decided."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer, NoBound
from lipcheck.proof.questions.entries import JacobianEntries
from lipcheck.proof.questions.gains import SlopeSplits, lines_of, table_places
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.lower.gains import STEEP_POINTS, extreme_slopes
from lipcheck.search.proposer import Proposer, led, propose
from lipcheck.search.questions.assess import excess_of
from lipcheck.search.questions.jacobian import JacobianGoal, do_without, is_too_late, require_branching
from lipcheck.search.questions.limits import Aims, Gap, Limits


@propose.register
def _for_the_gains(asked: SlopeSplits, proposer: Proposer, path: str) -> Answer:
    gap = None if proposer.notes.get("interrupted") else proposer.effort.gap
    if is_too_late(asked.problem, proposer):
        if gap:
            do_without(proposer, "--timeout left no time for it")
        return {"omitted": torch.tensor(1)}
    if not gap:
        return {}
    box, known = asked.problem.box, led(lambda: asked.known)
    try:
        question = asked.question(*lines_of({}, known.shape[1], int((box.lo < box.hi).sum())))
        require_branching(question, proposer)
    except NoBound as obstacle:
        do_without(proposer, obstacle.reason)
        return {}
    # The outputs' ranges come after this.
    with deadline.share(budget.TREE_SEARCH_SHARE * (0.7 if box.is_finite else 1)):
        with deadline.share(0.5):
            seen = led(lambda: extreme_slopes(asked.problem, proposer, torch.arange(known.numel()))[0])
        aims = _GainsGap(known.flatten(), seen.flatten(), gap, proposer)
        return _EntriesGoal(question, asked, proposer, aims, "Branching for the gains").tree()


def slope_tree(asked: SlopeSplits, proposer: Proposer, limits: Limits) -> Answer:
    """For limits on places of the flattened table."""
    problem, shape = asked.problem, asked.known.shape
    limits.take(led(lambda: asked.known).flatten())
    if not limits.is_open.any():
        return {"omitted": torch.tensor(1)}
    is_free, is_asked = problem.box.lo < problem.box.hi, limits.is_open.view(shape).any(0)
    rows, columns = is_asked.any(1).nonzero()[:, 0], is_asked[:, is_free].any(0).nonzero()[:, 0]
    slopes, points, places = led(lambda: extreme_slopes(problem, proposer, limits.is_open.nonzero()[:, 0]))
    limits.offer(torch.arange(slopes.numel()), slopes.flatten(), lambda k: points[places.flatten()[k]])
    # A sigmoid at the end blurs all that an adjoint pass finds after it.
    by_rows = len(columns) > max(budget.FEW_INPUTS, len(rows))
    lines = rows if by_rows else columns
    try:
        if not len(columns):
            raise NoBound("unsupported", "the input is held at one value, and so has no slope")
        question = asked.question(by_rows, tuple(lines.tolist()))
        named: Answer = {"rows" if by_rows else "columns": lines}
        try:
            require_branching(question, proposer)
        except NoBound as obstacle:
            limits.obstacle = obstacle.reason
            return named
    except NoBound as obstacle:
        limits.obstacle = obstacle.reason
        return {"omitted": torch.tensor(1)}
    goal = _EntriesGoal(question, asked, proposer, limits, "Branching for the slopes")
    goal.work = budget.DECISION_WORK
    with deadline.share(budget.TREE_SEARCH_SHARE):
        return {**goal.tree(), **named}


class _GainsGap(Gap):
    def __init__(self, known: Tensor, seen: Tensor, gap: float, proposer: Proposer) -> None:
        super().__init__(known, seen, gap)
        self.points = proposer.scratch.setdefault(STEEP_POINTS, {})

    @property
    def sizes(self) -> Tensor:
        return self.seen.view(2, -1).amax(0).repeat(2)

    def offer(self, places: Tensor, figures: Tensor, point: Callable[[int], Tensor]) -> None:
        steeper = (figures > self.sizes[places]).nonzero()[:, 0].tolist()
        self.points.update({int(places[k]): point(k) for k in steeper})
        super().offer(places, figures, point)


class _EntriesGoal(JacobianGoal):
    def __init__(
        self, question: JacobianEntries, asked: SlopeSplits, proposer: Proposer, aims: Aims, task: str
    ) -> None:
        super().__init__(question, asked.problem, proposer)
        self.aims, self.places, self.task = aims, table_places(question, asked.known.shape), task
        self.known = aims.known[self.places].to(question.space.lo)
        sizes = aims.seen.view(2, -1).amax(0).repeat(2)[self.places].to(self.known)
        self.scales = sizes.clamp(min=1e-3 * sizes.max().item() + 1e-90).where(sizes.max() > 0, 1.0)

    @property
    def targets(self) -> Tensor:
        return self.aims.targets[self.places].to(self.known)

    def urgency(self, bounds: Tensor) -> Tensor:
        assert self.scales is not None
        return excess_of(bounds, self.targets, self.scales).amax(1)

    def offer(self, slopes: Tensor, x: Tensor) -> None:
        self.aims.offer(self.places, slopes, x.__getitem__)

    def needed(self, frontier: Frontier) -> Tensor:
        return (
            super().needed(frontier).where(~self.aims.is_lost[self.places].to(self.known.device), torch.inf)
        )

    def detail(self, upper: Tensor) -> str:
        return f"{int((upper > self.targets).sum())} open"
