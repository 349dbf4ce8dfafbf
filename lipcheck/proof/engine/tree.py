"""A tree of splits, and the bound that its leaves prove.

A split cuts a cell in two at a threshold on one variable, so the leaves cover the roots whatever the splits
are. A quantity that is bounded on every leaf is bounded on the region.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lipcheck.graph.choices import Answer, Unproved, entry
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.tensors import Interval
from lipcheck.ranks import Job, run_all

DEEPEST = 1024


@dataclass(frozen=True, eq=False)
class Cells:
    """A row for each: the part of a root where the variables keep to some limits."""

    root: Tensor
    lo: Tensor
    hi: Tensor
    multipliers: Mapping[str, Tensor] = field(default_factory=dict)


class Question:
    """Some quantities that are to be bounded from above, on a region that is the union of the roots."""

    roots: Interval
    """(roots, variables)."""
    batch: int
    """How many cells are bounded together, so that the memory is capped."""
    multipliers: Mapping[str, int]
    """The names and widths of the rows of free numbers that a leaf may have."""

    def bound(self, cells: Cells) -> Tensor:
        """(cells, quantities), for any multipliers. Never NaN."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Tree:
    """The roots are the first cells. Split k cuts `parent[k]`, and adds the part below and the part above."""

    parent: Tensor
    variable: Tensor
    threshold: Tensor

    @staticmethod
    def read(question: Question, answer: Answer) -> Tree:
        """Where `is_share` is set, a threshold is a share of the first root. Raises Unproved."""
        none, (lo, hi) = torch.zeros(0, dtype=torch.int64), question.roots
        answer = {"parent": none, "variable": none, "threshold": none.double(), **answer}
        parent = entry(answer, "parent", (-1,), torch.int64)
        variable = entry(answer, "variable", (len(parent),), torch.int64)
        threshold = entry(answer, "threshold", (len(parent),))
        is_later = parent >= len(lo) + 2 * torch.arange(len(parent))
        if (is_later | (parent < 0) | (variable < 0) | (variable >= lo.shape[1])).any():
            raise Unproved
        variable, threshold = variable.to(lo.device), threshold.to(lo.device)
        if "is_share" in answer:
            is_share = entry(answer, "is_share", (len(parent),), torch.int64).to(lo.device) != 0
            threshold = lo[0, variable].lerp(hi[0, variable], threshold).where(is_share, threshold)
            if not threshold.isfinite().all():
                raise Unproved
        return Tree(parent.to(lo.device), variable, threshold)

    def leaves(self, roots: int) -> Tensor:
        every = torch.ones(roots + 2 * len(self.parent), dtype=torch.bool, device=self.parent.device)
        return every.index_fill(0, self.parent, False).nonzero()[:, 0]

    def cells(self, roots: Interval, numbers: Tensor) -> Cells:
        """Raises Unproved for a cell deeper than DEEPEST."""
        (lo, hi), first = roots, len(roots[0])
        rows, numbers = torch.arange(len(numbers), device=lo.device), numbers.clone()
        ends = lo.new_full((len(numbers), 2, lo.shape[1]), torch.inf)
        for _ in range(DEEPEST + 1):
            if not len(rows := rows[numbers[rows] >= first]):
                return Cells(numbers, lo[numbers].maximum(-ends[:, 1]), hi[numbers].minimum(ends[:, 0]))
            split, above = (numbers[rows] - first) // 2, (numbers[rows] - first) % 2
            place = (rows, above, self.variable[split])
            ends[place] = ends[place].minimum(self.threshold[split] * (1 - 2 * above))
            numbers[rows] = self.parent[split]
        raise Unproved


def replay_tree(question: Question, answer: Answer) -> Tensor:
    """The largest of each quantity over the leaves. Raises Unproved."""
    tree, device = Tree.read(question, answer), str(question.roots[0].device)
    stored = {
        name: SparseRows.read(answer, name, width, device) for name, width in question.multipliers.items()
    }

    @torch.no_grad()
    def largest(leaves: Tensor) -> Tensor | None:
        try:
            cells = tree.cells(question.roots, leaves)
        except Unproved:
            return None
        rows = {name: stored[name].rows(leaves, width) for name, width in question.multipliers.items()}
        return question.bound(Cells(cells.root, cells.lo, cells.hi, rows)).amax(0).cpu()

    batches = tree.leaves(len(question.roots[0])).split(question.batch)
    found = run_all("Checking the branches", [Job(len(each), partial(largest, each)) for each in batches])
    if any(each is None for each in found):
        raise Unproved
    return torch.stack([each for each in found if each is not None]).amax(0)
