"""Grows a tree of splits, worst cells first, until its goal is met or its budget is spent."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.graph import Answer
from lipcheck.ops.shifted import Shifted
from lipcheck.progress import announce
from lipcheck.proof.branching.bounds import Splits
from lipcheck.proof.branching.cells import follows_values
from lipcheck.proof.branching.lowering import Unbranchable
from lipcheck.proof.branching.network import Network
from lipcheck.proof.branching.tree import Tree, batch_size, roots
from lipcheck.ranks import exchange, rank, rank_count
from lipcheck.search.branching import points
from lipcheck.search.branching.assess import FEW_INPUTS, Aims, assess
from lipcheck.search.branching.frontier import Frontier, Rows
from lipcheck.search.branching.goals import Constant, Gains, Goal, target_of
from lipcheck.search.branching.scores import as_shares
from lipcheck.search.lower.work import pass_work
from lipcheck.search.proposer import Proposer, led, propose

WORK = 1.5e11
"""In multiplications. It is one or two minutes of one core."""
MOST_BYTES = 2**30
"""For the tree and the frontier."""

_QUICK_WORK = 8e9
_MOST_BATCHES = 16
_UNASKED_SHARE = 0.1
"""Of the work, for a gate without a gap on many inputs, where branching seldom decides."""
_SEARCH_SHARE = 2 / 3
"""Of the time that is left. The rest is for the replay."""
_LOWERING_PASSES = 2
"""For each input, to write the graph as matrices."""


@propose.register
def _splits(question: Splits, proposer: Proposer, path: str) -> Answer:
    question = replace(question, known=led(lambda: question.known))
    effort, problem, for_gains = proposer.effort, question.problem, question.known.dim() > 0
    if for_gains:
        wanted = effort.gap is not None and not proposer.notes.get("interrupted")
    elif not (wanted := _wants_a_tree(question, proposer)):
        return {}
    setup = _LOWERING_PASSES * int((problem.box.lo < problem.box.hi).sum()) * pass_work(problem.graph)
    if led(lambda: proposer.is_late or setup > max(deadline.affordable(), _QUICK_WORK)):
        if wanted:
            _do_without(proposer, "--timeout left no time for it")
        return {"omitted": torch.tensor(1)} if for_gains else {}
    if not wanted:
        return {}
    try:
        network = question.network()
        if effort.gap is not None and proposer.witness is None and effort.observe:
            raise Unbranchable("no slope was observed")
        if any(isinstance(layer.curve, Shifted) for layer in network.layers):
            raise Unbranchable("the file lacks biases")
    except Unbranchable as obstacle:
        _do_without(proposer, str(obstacle))
        return {}
    proposer.notes["branched"] = True
    # The constant leaves half of the time to the gains.
    with deadline.share(_SEARCH_SHARE * (0.5 if effort.gains and not for_gains else 1)):
        goal = (Gains if for_gains else Constant)(question, network, proposer)
        return _Growth(network, goal, proposer).run()


def _wants_a_tree(question: Splits, proposer: Proposer) -> bool:
    """For a gap, and for a gate on a region that was given `tight` or a timeout."""
    effort, proposer.upper = proposer.effort, question.known.item()
    is_gated = (effort.tight or deadline.is_set()) and effort.limit is not None
    if effort.gap is None and not (is_gated and question.problem.box.is_finite):
        return False
    if effort.tight or effort.refine:
        proposer.search_longer()
    if effort.gap is not None and proposer.is_proved and not proposer.is_close:
        proposer.notes["ended at the limit"] = True
    return not proposer.is_violated and proposer.upper > target_of(proposer)


def _do_without(proposer: Proposer, reason: str) -> None:
    proposer.search_longer(0.4 if proposer.effort.gains else 0.8)
    proposer.notes.setdefault("notices", []).append(f"There was no branching, as {reason}.")


@dataclass(frozen=True, eq=False)
class _Batch:
    """What one rank tells the others about some cells."""

    rows: Rows
    multipliers: list[tuple[str, Tensor, Tensor, Tensor]]
    slopes: Tensor
    points: Tensor
    """The steepest point for each quantity, and its slope."""
    work: float


class _Growth:
    def __init__(self, network: Network, goal: Goal, proposer: Proposer) -> None:
        self.network, self.goal, self.proposer = network, goal, proposer
        self.roots, self.size = len(roots(network)[0]), batch_size(network, goal.norm)
        self.allowed = deadline.remaining()
        self.work = self.spent = 0.0
        self.wants_to_stop = False

    def run(self) -> Answer:
        frontier = None
        try:
            with self._ctrl_c_between_rounds() if rank_count() > 1 else nullcontext():
                frontier = self._planted()
                while len(frontier.open) and self.spent < 1 and not self.goal.is_met(frontier.upper):
                    announce(self.goal.task, int(1000 * self.spent), 1000, self.goal.detail(frontier.upper))
                    if self.goal.norm and (self.work > _QUICK_WORK or not follows_values(self.network)):
                        self.proposer.search_longer()
                    frontier = self._grown(frontier)
                if self.goal.norm and (self.goal.problem.subset or not len(frontier.open)):
                    self.proposer.upper = min(self.proposer.upper, frontier.upper.item())
                    self.proposer.search_longer(1.0)
        except KeyboardInterrupt:
            self.proposer.notes["interrupted"] = True
        if frontier is None:
            return {}
        announce(self.goal.task, 1000, 1000, self.goal.detail(frontier.upper))
        if self.proposer.is_violated or (frontier.upper >= self.goal.known).all():
            return {}
        needed = frontier.upper.where(frontier.upper < self.goal.known, torch.inf)
        answer = frontier.answer(self.roots, needed)
        if self.goal.problem.region.is_private and not self.network.projective:
            answer = {**answer, **as_shares(self.network, answer["variable"], answer["threshold"])}
        # The ranks share the replay, so they must hold the same tree.
        return exchange(answer if rank() == 0 else {})[0]

    @contextmanager
    def _ctrl_c_between_rounds(self) -> Iterator[None]:
        """Ranks must stop after the same round, and never inside an exchange."""
        before = signal.signal(signal.SIGINT, lambda *_: setattr(self, "wants_to_stop", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _planted(self) -> Frontier:
        none, cells = torch.zeros(0, dtype=torch.int64), torch.arange(self.roots)
        nothing = torch.zeros_like(self.goal.known)
        rows = Rows(none, nothing[None][:0], none, none, none.double(), none)
        return self._with(Frontier(Tree(none, none, none.double()), rows, nothing), cells, 0 * cells, None)

    def _grown(self, frontier: Frontier) -> Frontier:
        """Rounds grow with the tree. They ignore the number of ranks, and so does the result."""
        first = self.roots + 2 * len(frontier.tree.parent)
        batches = min(_MOST_BATCHES, max(1, len(frontier.open) // (4 * self.size)))
        frontier, taken = frontier.take_worst(max(1, batches * self.size // 2), self.goal.targets)
        parents = taken[torch.arange(2 * len(taken)) // 2]
        ceilings = parents.bounds if self.goal.norm else None
        return self._with(frontier, first + torch.arange(len(parents)), parents.depth + 1, ceilings)

    def _with(self, frontier: Frontier, cells: Tensor, depths: Tensor, ceilings: Tensor | None) -> Frontier:
        """The frontier with these leaves assessed. For one quantity, a parent's bound holds for its parts."""
        shares = list(zip(cells.split(self.size), depths.split(self.size), strict=True))
        before = deadline.remaining()
        mine = [self._assessed(frontier.tree, *share) for share in shares[rank() :: rank_count()]]
        done, clocks, stops = zip(*exchange((mine, self._time_used(before), self.wants_to_stop)), strict=True)
        if any(stops):
            raise KeyboardInterrupt
        batches = [done[k % rank_count()][k // rank_count()] for k in range(len(shares))]
        slopes, best = torch.stack([batch.slopes for batch in batches]).max(0)
        self.goal.offer(slopes, torch.stack([b.points for b in batches])[best, torch.arange(len(best))])
        rows = Rows.join([batch.rows for batch in batches])
        rows = rows if ceilings is None else replace(rows, bounds=rows.bounds.minimum(ceilings))
        multipliers = (*frontier.multipliers, *(piece for batch in batches for piece in batch.multipliers))
        frontier = replace(frontier, open=Rows.join([frontier.open, rows]), multipliers=multipliers)
        self._charge(frontier, sum(batch.work for batch in batches), max(clocks))
        return frontier.without_settled(self.goal.targets)

    def _time_used(self, before: float) -> float:
        """The share of it that will be gone after another round like the one that began at `before`."""
        if not deadline.is_set():
            return 0.0
        left = deadline.remaining()
        return 1 - (left - (before - left)) / self.allowed if left else 1.0

    def _charge(self, frontier: Frontier, work: float, time_used: float) -> None:
        self.work += work
        is_asked = self.proposer.effort.gap or self.network.widths[0] <= FEW_INPUTS
        used = time_used if deadline.is_set() else self.work / WORK / (1 if is_asked else _UNASKED_SHARE)
        numbers = (len(frontier.tree.parent) + len(frontier.open)) * (5 + len(self.goal.known))
        numbers += 3 * sum(len(piece[1]) for piece in frontier.multipliers)
        self.spent = max(used, 2 * 8 * numbers / MOST_BYTES)

    @torch.no_grad()
    def _assessed(self, tree: Tree, cells: Tensor, depths: Tensor) -> _Batch:
        network, goal = self.network, self.goal
        aims = Aims(goal.targets.to(network.lo), goal.known.to(network.lo))
        found = assess(network, goal.norm, tree.limits(network, cells), aims)
        bounds, variable, threshold, unstable = (
            part.cpu() for part in (found.bounds, found.variable, found.threshold, found.unstable)
        )
        multipliers = []
        for name, dense in found.multipliers.items():
            row, column = (place.cpu() for place in dense.nonzero(as_tuple=True))
            multipliers.append((name, cells[row], column, dense[row, column].cpu()))
        x = points.inputs_at(network, goal.problem, found.points)
        slopes, best = points.steepness(network, goal.norm, x).max(0)
        rows = Rows(cells, bounds, depths, variable, threshold, unstable)
        return _Batch(rows, multipliers, slopes.cpu(), x[best].cpu(), found.work)
