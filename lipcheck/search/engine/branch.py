"""Grows a tree of splits, worst cells first, until its goal is met or its budget is spent."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.tree import Cells, Question, Tree
from lipcheck.ranks import exchange, rank, rank_count
from lipcheck.search.engine.frontier import Frontier, Leaves

Columns = TypeVar("Columns", Leaves, SparseRows)


@dataclass(frozen=True, eq=False)
class Assessment:
    """A row for each cell."""

    bounds: Tensor
    """As the replay will find them."""
    variable: Tensor
    """Where to split, or -1 where nothing is left to split."""
    threshold: Tensor
    multipliers: dict[str, Tensor]
    work: float
    cost: Tensor | None = None
    """What the work on a cell's parts depends on."""
    start: Tensor | None = None
    """Where the search for its parts' multipliers begins."""
    finding: Any = None
    """For `Goal.learn`, on every rank."""


class Goal:
    """What a tree is grown for."""

    question: Question
    work: float
    """What it may take without a timeout."""
    most_batches = budget.MOST_BATCHES
    keeps_to_work = True
    """Otherwise a timeout takes the place of that count."""

    @property
    def targets(self) -> Tensor:
        """A cell within these needs no split."""
        raise NotImplementedError

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        raise NotImplementedError

    def urgency(self, bounds: Tensor) -> Tensor:
        return (bounds / self.targets).amax(1)

    def learn(self, findings: Sequence[Any]) -> None:
        """From the batches of one round."""

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        """Asked before each round, with the work so far and the share of the budget."""
        return bool((frontier.upper > self.targets).any())

    def interrupted(self) -> None:
        """A goal that can use the tree so far returns."""
        raise KeyboardInterrupt


def branch(goal: Goal, start: Tree | None = None) -> Frontier | None:
    """None if Ctrl-C came before any cell had a bound."""
    growth, frontier = _Growth(goal), None
    try:
        with growth.ctrl_c_between_rounds() if rank_count() > 1 else nullcontext():
            frontier = growth.planted(start or Tree.read(goal.question, {}))
            while (
                len(frontier.open) and growth.spent < 1 and goal.goes_on(frontier, growth.work, growth.spent)
            ):
                frontier = growth.grown(frontier)
    except KeyboardInterrupt:
        goal.interrupted()
    return frontier


def agreed(answer: Answer) -> Answer:
    """The ranks share the replay, so they must hold the same tree."""
    return exchange(answer if rank() == 0 else {})[0]


@dataclass(frozen=True, eq=False)
class _Batch:
    """What one rank tells the others about some cells."""

    leaves: Leaves
    multipliers: list[tuple[str, SparseRows]]
    work: float
    finding: Any


def _on(device: torch.device, rows: Columns) -> Columns:
    """What another rank sent is on that rank's device."""
    return type(rows)(*(column.to(device) for column in vars(rows).values()))


class _Growth:
    def __init__(self, goal: Goal) -> None:
        self.goal, self.roots, self.size = goal, len(goal.question.roots[0]), goal.question.batch
        self.allowed = deadline.remaining()
        self.work = self.spent = self.time_used = 0.0
        self.wants_to_stop = False

    @contextmanager
    def ctrl_c_between_rounds(self) -> Iterator[None]:
        """Ranks must stop after the same round, and never inside an exchange."""
        before = signal.signal(signal.SIGINT, lambda *_: setattr(self, "wants_to_stop", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def planted(self, tree: Tree) -> Frontier:
        leaves, multipliers = self._assessed(tree, tree.leaves(self.roots), None)
        unknown = torch.full_like(leaves.bounds[:1], torch.inf)
        frontier = Frontier(tree, leaves, -unknown[0], (unknown.expand(len(tree.parent), -1),), multipliers)
        return self._charged(frontier)

    def grown(self, frontier: Frontier) -> Frontier:
        """Rounds grow with the tree. They ignore the number of ranks, and so does the result."""
        first = self.roots + 2 * len(frontier.tree.parent)
        batches = min(self.goal.most_batches, max(1, len(frontier.open) // (4 * self.size)))
        count = min(len(frontier.open), max(1, batches * self.size // 2))
        frontier, taken = frontier.split(self.goal.urgency(frontier.open.bounds).topk(count).indices)
        places = torch.arange(2 * count, device=taken.cell.device)
        parents = taken[places // 2]
        leaves, multipliers = self._assessed(frontier.tree, first + places, parents)
        # Where a cell has one quantity, the replay is given the parent if that is the better.
        is_single = (parents.bounds > -torch.inf).sum(1, keepdim=True) <= 1
        leaves = replace(leaves, bounds=leaves.bounds.minimum(parents.bounds.where(is_single, torch.inf)))
        leaves = Leaves.joined([frontier.open, leaves])
        return self._charged(replace(frontier, open=leaves, multipliers=frontier.multipliers + multipliers))

    def _assessed(
        self, tree: Tree, cells: Tensor, parents: Leaves | None
    ) -> tuple[Leaves, tuple[tuple[str, SparseRows], ...]]:
        shares, began = torch.arange(len(cells), device=cells.device).split(self.size), deadline.remaining()
        mine = [
            self._batch(tree, cells[rows], parents and parents[rows])
            for rows in shares[rank() :: rank_count()]
        ]
        done, clocks, stops = zip(*exchange((mine, self._time_used(began), self.wants_to_stop)), strict=True)
        if any(stops):
            raise KeyboardInterrupt
        batches = [done[k % rank_count()][k // rank_count()] for k in range(len(shares))]
        self.goal.learn([batch.finding for batch in batches])
        self.work, self.time_used = self.work + sum(batch.work for batch in batches), max(clocks)
        pieces = tuple(
            (name, _on(cells.device, rows)) for batch in batches for name, rows in batch.multipliers
        )
        return Leaves.joined([_on(cells.device, batch.leaves) for batch in batches]), pieces

    @torch.no_grad()
    def _batch(self, tree: Tree, cells: Tensor, parents: Leaves | None) -> _Batch:
        found = self.goal.assess(
            tree.cells(self.goal.question.roots, cells), parents.start if parents else None
        )
        leaves = Leaves(
            cells,
            parents.depth + 1 if parents else 0 * cells,
            found.bounds,
            found.variable,
            found.threshold,
            0 * cells if found.cost is None else found.cost,
            found.bounds[:, :0] if found.start is None else found.start,
        )
        multipliers = [(name, SparseRows.of(cells, dense)) for name, dense in found.multipliers.items()]
        return _Batch(leaves, multipliers, found.work, found.finding)

    def _time_used(self, before: float) -> float:
        """The share of it that will be gone after another round like the one that began at `before`."""
        if not deadline.is_set():
            return 0.0
        left = deadline.remaining()
        return 1 - (left - (before - left)) / self.allowed if left else 1.0

    def _charged(self, frontier: Frontier) -> Frontier:
        leaves, is_counted = frontier.open, self.goal.keeps_to_work or not deadline.is_set()
        numbers = (len(frontier.tree.parent) + len(leaves)) * (
            5 + leaves.bounds.shape[1]
        ) + leaves.start.numel()
        numbers += 3 * sum(len(piece.cell) for _, piece in frontier.multipliers)
        memory = 2 * 8 * numbers / budget.TREE_BYTES
        self.spent = max(self.time_used, memory, self.work / self.goal.work * is_counted)
        return frontier.without_settled(self.goal.targets)
