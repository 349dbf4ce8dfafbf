"""A growing tree, with what is known of its cells. Growth makes a copy, so Ctrl-C cannot tear it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.graph import Answer
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.tree import DEEPEST, Tree


@dataclass(frozen=True, eq=False)
class Leaves:
    """One row for each."""

    cell: Tensor
    depth: Tensor
    bounds: Tensor
    variable: Tensor
    threshold: Tensor
    cost: Tensor
    start: Tensor

    def __len__(self) -> int:
        return len(self.cell)

    def __getitem__(self, index: Tensor) -> Leaves:
        return Leaves(*(column[index] for column in vars(self).values()))

    @staticmethod
    def joined(parts: Sequence[Leaves]) -> Leaves:
        return Leaves(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Frontier:
    tree: Tree
    open: Leaves
    """The leaves that may still be worth a split."""
    settled: Tensor
    """The largest bounds of the other leaves."""
    split_bounds: tuple[Tensor, ...]
    """The bounds of the cells that were split, in the tree's order."""
    multipliers: tuple[tuple[str, SparseRows], ...]
    """Pieces of the answer's sparse matrices, each with its name."""

    @property
    def upper(self) -> Tensor:
        return torch.cat([self.settled[None], self.open.bounds]).amax(0)

    def without_settled(self, targets: Tensor) -> Frontier:
        leaves = self.open
        keep = (leaves.variable >= 0) & (leaves.depth < DEEPEST)
        # No split helps a cell that is below one that cannot be split.
        keep &= (leaves.bounds > targets.maximum(self.settled)).any(1)
        settled = torch.cat([self.settled[None], leaves.bounds[~keep]]).amax(0)
        return replace(self, open=leaves[keep], settled=settled)

    def split(self, worst: Tensor) -> tuple[Frontier, Leaves]:
        """Alike leaves go together, to share a batch."""
        taken, tree = self.open[worst[self.open.cost[worst].argsort(stable=True)]], self.tree
        tree = Tree(
            torch.cat([tree.parent, taken.cell]),
            torch.cat([tree.variable, taken.variable]),
            torch.cat([tree.threshold, taken.threshold]),
        )
        rest = self.open[torch.ones_like(self.open.cell, dtype=torch.bool).index_fill(0, worst, False)]
        return replace(self, tree=tree, open=rest, split_bounds=(*self.split_bounds, taken.bounds)), taken

    def answer(self, roots: int, needed: Tensor) -> Answer:
        """The tree without the splits below any cell whose own bounds are within `needed`."""
        parent, start = self.tree.parent, 0
        is_kept = torch.ones(roots + 2 * len(parent), dtype=torch.bool, device=parent.device)
        for bounds in self.split_bounds:
            stop = start + len(bounds)
            splits = is_kept[parent[start:stop]] & ~(bounds <= needed).all(1)
            is_kept[roots + 2 * start : roots + 2 * stop] = splits.repeat_interleave(2)
            start = stop
        splits, number = is_kept[roots::2], is_kept.cumsum(0) - 1
        tree = Tree(number[parent[splits]], self.tree.variable[splits], self.tree.threshold[splits])
        answer = {name: column.cpu() for name, column in vars(tree).items()}
        is_leaf = is_kept.index_fill(0, parent[splits], False)
        for name in dict.fromkeys(name for name, _ in self.multipliers):
            every = SparseRows.joined([piece for own, piece in self.multipliers if own == name])
            used = is_leaf[every.cell]
            answer |= SparseRows(number[every.cell[used]], every.variable[used], every.value[used]).answer(
                name
            )
        return answer
