"""How deep a model's outputs can reach into each of some cases, which are sets of linear conditions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph.box import TINY
from lipcheck.proof.engine.relaxation import Ellipse, Objective, Relaxation
from lipcheck.proof.engine.slopes import SLOPES, lower_with, row_width
from lipcheck.proof.engine.tensors import Interval, magnitude, places
from lipcheck.proof.engine.tree import Cells, Question
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.proof.questions.cuts import most_within_limits, outputs_at
from lipcheck.rounding import error_of


@dataclass(frozen=True, eq=False)
class Cases:
    """A condition's value is `weights . y[index] + constant`, and the least value is the case's depth.

    An input of the case's box meets it if every value is 0 or more, and the strict ones are above 0.
    """

    lo: Tensor
    hi: Tensor
    """(cases, inputs), or one row for all."""
    index: Tensor
    weights: Tensor
    """(cases, conditions, terms)."""
    constants: Tensor
    is_strict: Tensor

    @staticmethod
    def of_ends(lo: Tensor, hi: Tensor, outputs: int) -> Cases:
        """The depth of case 2 i is -y_i, and that of case 2 i + 1 is y_i."""
        numbers = torch.arange(2 * outputs)[:, None, None]
        none = torch.zeros(2 * outputs, 1, dtype=torch.float64)
        return Cases(lo[None], hi[None], numbers // 2, (2 * (numbers % 2) - 1).double(), none, none.bool())

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, chosen: Tensor) -> Cases:
        lo, hi = (end if len(end) == 1 else end[chosen] for end in (self.lo, self.hi))
        own = (self.index, self.weights, self.constants, self.is_strict)
        return Cases(lo, hi, *(each[chosen] for each in own))

    def to(self, device: str | torch.device) -> Cases:
        return Cases(*(each.to(device) for each in vars(self).values()))

    def values(self, y: Tensor) -> Tensor:
        """(cases, conditions), for a row of outputs for each case. Rounding is not allowed for."""
        terms = y.gather(1, self.index.flatten(1)).view_as(self.weights) * self.weights
        return terms.where(self.weights != 0, 0.0).sum(2) + self.constants

    def in_box(self, lo: Tensor, hi: Tensor) -> Tensor:
        """At least each depth, for outputs in one box. It is negative if no point there meets the case.

        With a single term of weight 1 or -1, rounding keeps the sign of a value, and one without a constant.
        """
        weights = self.weights
        terms = (weights * hi[self.index].where(weights > 0, lo[self.index])).where(weights != 0, 0.0)
        is_exact = (weights.count_nonzero(2) <= 1) & (weights.abs().sum(2) == 1)
        spare = error_of(weights.shape[2] + 2) * (terms.abs().sum(2) + self.constants.abs()) + TINY
        most = (terms.sum(2) + self.constants + spare.where(~is_exact, 0.0)).nan_to_num(*[torch.inf] * 3)
        return most.where(~(self.is_strict & (most == 0)), -TINY).amin(1)

    def mixed(self, variable: int, shares: Tensor) -> Objective:
        """Minus the conditions' values without constants, mixed by shares (cases, mixes, conditions)."""
        weights = -(shares[..., None] * self.weights[:, None]).flatten(2)
        return Objective(variable, self.index.flatten(1)[:, None].expand_as(weights), weights)

    def depth(self, shares: Tensor, least: Tensor, sizes: Tensor) -> Tensor:
        """No least value exceeds a mix of the values. `least` bounds `mixed`, and `sizes` the outputs."""
        terms = (self.weights.abs() * sizes[self.index]).where(self.weights != 0, 0.0).sum(2)
        spare = (shares.detach() * (terms + self.constants.abs())[:, None]).sum(2) + least.detach().abs()
        spare = (
            error_of(2 * shares.shape[2] + 8) * spare + 1e-150 * (1 + sizes[self.index].sum((1, 2)))[:, None]
        )
        most = ((shares * self.constants[:, None]).sum(2) - least + spare) / shares.sum(2)
        return most.nan_to_num(torch.inf, torch.inf, torch.inf)


def as_mix(numbers: Tensor) -> Tensor:
    """Any numbers as shares that sum to about 1."""
    shares = numbers.nan_to_num(0.0).clamp(0, 1)
    shares = shares.where(shares.sum(-1, keepdim=True) > 1e-6, 1.0)
    return shares / shares.sum(-1, keepdim=True)


class CaseDepth(Question):
    """Each case is a root, and has a quantity: its depth, which is -inf in the other roots' cells."""

    def __init__(self, space: SplitSpace, cases: Cases, outputs: Interval) -> None:
        self.space, self.cases, program = space, cases.to(space.lo.device), space.program
        self.sizes = magnitude(*outputs).to(space.lo)
        lo, hi = (end.repeat(len(cases), 1) for end in (space.lo, space.hi))
        free = slice(1, space.inputs.stop)
        lo[:, free] = lo[:, free].maximum(cases.lo[:, space.free].to(lo))
        hi[:, free] = hi[:, free].minimum(cases.hi[:, space.free].to(lo))
        self.roots = lo, hi
        self.multipliers = {
            SLOPES: row_width(program),
            "shares": cases.constants.shape[1],
            "limits": len(space.lo),
        }
        symbols = (len(space.free) + 2 * budget.VALUE_SYMBOLS) * space.follows_values
        entries = (symbols + 8 + cases.constants.shape[1]) * program.width
        self.batch = max(2, min(budget.MOST_CELLS, budget.CELL_ENTRIES // entries))

    @cached_property
    def _has_kinks(self) -> bool:
        """Lines around a smooth curve are dear, and gain little on a zonotope."""
        return all(rule.kinks for rule in self.space.rules)

    def enclosed(self, cells: Cells) -> CellRanges:
        return self.space.enclose(
            cells.lo, cells.hi, torch.full_like(cells.root[:, None], self._has_kinks).bool()
        )

    def relaxed(self, lo: Tensor, hi: Tensor, is_cut: Tensor | None = None) -> Relaxation:
        """For a row of the variables' ranges in each cell. A slope on a neuron that is cut uses its limit."""
        program, ranges, columns = self.space.program, dict[int, Interval](), dict[int, Ellipse]()
        for i, step in program.neurons.items():
            span, known = program.spans[i], ranges.get(step.source)
            least, most = (
                (lo[:, span].maximum(known[0]), hi[:, span].minimum(known[1]))
                if known
                else (lo[:, span], hi[:, span])
            )
            ranges[step.source] = least.minimum(most), most
        for i, step in program.neurons.items() if is_cut is not None else ():
            assert is_cut is not None
            is_tuned = step.rule.varies(*ranges[step.source]) | is_cut[:, program.spans[i]]
            columns[i] = Ellipse(places(is_tuned), lo[:, :0], None)
        return Relaxation(program, self.space.regions(lo, hi), ranges, ellipses=columns)

    def within_limits(self, cases: Cases, found: CellRanges, shares: Tensor, multipliers: Tensor) -> Tensor:
        """The depths by the cells' zonotopes, with multipliers for their limits."""
        objective = cases.mixed(self.space.program.output, shares)
        wanted = outputs_at(self.space, found, cases.index.flatten(1)).times(-objective.weights.mT)
        most = most_within_limits(self.space, found, multipliers, wanted)
        return cases.depth(shares, -most[:, None], self.sizes)[:, 0]

    def spread(self, root: Tensor, depths: Tensor) -> Tensor:
        return depths.new_full((len(root), len(self.cases)), -torch.inf).scatter(
            1, root[:, None], depths[:, None]
        )

    def bound(self, cells: Cells) -> Tensor:
        found, given, cases = self.enclosed(cells), cells.multipliers, self.cases[cells.root]
        shares = as_mix(given["shares"])[:, None]
        relaxation = self.relaxed(found.lo, found.hi, found.is_cut)
        objective = cases.mixed(self.space.program.output, shares)
        least = relaxation.lower(objective)
        if given[SLOPES].any():
            least = least.maximum(lower_with(relaxation, objective, given[SLOPES][:, None]))
        depths = cases.depth(shares, least, self.sizes)[:, 0]
        if found.output:
            depths = depths.minimum(self.within_limits(cases, found, shares, given["limits"]))
        return self.spread(cells.root, depths.masked_fill(found.is_empty, -torch.inf))
