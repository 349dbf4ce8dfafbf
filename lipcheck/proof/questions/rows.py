"""Bounds in l-infinity and l1 that keep the signs of the Jacobian (Shi et al. 2022).

The constant is the largest sum of absolute values of a row of J, or of J'. A row is what a derivative
program gives at a unit vector, so linear bounds on that program bound the sum.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Choices, NoBound, Unproved
from lipcheck.ops import activations
from lipcheck.proof.engine.derivatives import Derivative, adjoint, tangent
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.program import ElementwiseStep, Program
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective
from lipcheck.proof.engine.rules import function
from lipcheck.proof.engine.slopes import SLOPES, lower_with, row_width, tuned_lower
from lipcheck.proof.engine.tensors import Interval, magnitude
from lipcheck.proof.engine.tree import Cells, Question, replay_tree
from lipcheck.proof.methods import allowance, within_time
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem
from lipcheck.proof.ranges import Ranges, neuron_ranges


@dataclass(frozen=True, eq=False)
class RowSplits:
    """Asks for a tree."""

    question: LongestRow
    spare_work: float


def longest_row_bound(problem: Problem, ranges: Ranges, choices: Choices) -> Decimal | None:
    """None in l2, if an operator has no linear bound, or if the work does not reach every row."""
    if problem.norm is L2:
        return None
    allowed = allowance(choices)
    work = within_time(max(allowed, budget.WORK_ON_A_RANGE * problem.box.is_finite), choices)
    program = lowered(ranges.graph, choices.device, allowed, box=problem.box)
    if (
        program.obstacles
        or _rough_work(program) * min(program.sizes[0], program.sizes[program.output]) > work
    ):
        return None
    try:
        pairs = zip(program.neurons.values(), neuron_ranges(problem, ranges, program, work / 2), strict=True)
        slopes = [step.rule.slopes(*box) for step, box in pairs]
    except NoBound:
        return None
    if not all(magnitude(*each).isfinite().all() for each in slopes):
        return None
    rows, across = (adjoint, tangent) if problem.norm is LINF else (tangent, adjoint)
    question = LongestRow(rows(program), across(program), slopes, work)
    left = question.refine(choices)
    bound = question.known.max().item()
    if answer := choices.at("tree").ask(RowSplits(question, left * (allowed > budget.DEFAULT_WORK))):
        with suppress(Unproved):
            bound = min(bound, replay_tree(question, answer).item())
    return Decimal(bound) if bound < torch.inf else None


def _rough_work(program: Program) -> float:
    return budget.INTERVAL_PASSES * sum(program.works)


def _ending_in_sizes(derivative: Derivative) -> Derivative:
    program, size = derivative.program, derivative.program.sizes[derivative.program.output]
    step = ElementwiseStep(function(activations.ABS, (size,), program.device), program.output)
    program.output = program.add(step, size)
    return derivative


class LongestRow(Question):
    """Each row is a root. A neuron's variable is 0 where its slope is least, and 1 where it is most.

    The sum is convex in each slope, so cells need cover only those ends.
    """

    def __init__(self, rows: Derivative, across: Derivative, slopes: list[Interval], work: float) -> None:
        self.derivative, self.slopes, self.work = _ending_in_sizes(rows), slopes, work
        self.program = program = rows.with_slopes(slopes)
        self.known = self._rough(_ending_in_sizes(across).with_slopes(slopes))
        """Each row's bound so far."""
        lo, hi = (self.known.new_full((), end).expand(len(self.known), program.width) for end in (0, 1))
        self.roots, self.multipliers = (lo, hi), {SLOPES: row_width(program)}
        self.batch = max(1, min(budget.MOST_ROWS, 4 * budget.BATCH_ENTRIES // max(program.sizes) ** 2))

    def _rough(self, across: Program) -> Tensor:
        """By intervals. Where the rows are too many, from bounds on the entries of those across."""
        is_direct = _rough_work(self.program) * self.program.sizes[0] <= self.work
        used = self.program if is_direct else across
        allowed = Budget(backward=0.0 if is_direct else self.work / used.sizes[0])
        parts = torch.arange(used.sizes[0], device=used.device).split(
            max(1, budget.BATCH_ENTRIES // (4 * max(used.sizes)))
        )
        found = (_at_units(used, part, allowed, groups=1) for part in parts)
        if is_direct:
            return torch.cat([_least_sum(each, each.relaxation.lower(total(each))) for each in found])
        return torch.stack([each.ranges[used.output][1].sum(0) for each in found]).sum(0) * (1 + used.error)

    def refine(self, choices: Choices) -> float:
        """The longest rows, with more and more care, for as long as the work lasts. Gives what is left."""
        varying = sum(int((least < most).sum()) for least, most in self.slopes)
        sharing = max(
            self.batch, min(budget.MOST_ROWS, budget.FORM_ENTRIES // (1 + varying * max(self.program.sizes)))
        )
        left = self.work
        for stage, size in enumerate((sharing, self.batch)):
            longest = 0.0
            for rows in self.known.argsort(descending=True, stable=True).split(size):
                if self.known[rows[0]] <= longest * (1 + 1e-6) or left <= 0:
                    break
                allowed = Budget(backward=stage * left / len(rows), ellipsoids=left / len(rows))
                found = _at_units(self.program, rows, allowed, groups=1)
                least = tuned_lower(found.relaxation, total(found), rows[:, None], choices.at(stage))
                self.known[rows] = self.known[rows].minimum(_least_sum(found, least))
                longest, left = max(longest, self.known[rows].max().item()), left - work_of(found)
        return left

    def propagated(self, cells: Cells) -> Propagation:
        spans, slopes = (self.program.spans[i] for i in self.derivative.sectors), []
        for (least, most), span in zip(self.slopes, spans, strict=True):
            least = most.where(cells.lo[:, span] > 0, least)
            slopes.append((least, least.where(cells.hi[:, span] < 1, most)))
        share = self.work / self.batch
        allowed = Budget(backward=share, ellipsoids=share)
        return _at_units(self.derivative.with_slopes(slopes), cells.root, allowed, groups=len(cells.root))

    def sums(self, found: Propagation, cells: Cells, slopes: Tensor) -> Tensor:
        objective = total(found)
        least = found.relaxation.lower(objective).maximum(
            lower_with(found.relaxation, objective, slopes[:, None])
        )
        return _least_sum(found, least).minimum(self.known[cells.root])

    def bound(self, cells: Cells) -> Tensor:
        bounds, rows = self.known[cells.root], ((cells.lo > 0) | (cells.hi < 1)).any(1)
        if rows.any():
            held = Cells(cells.root[rows], cells.lo[rows], cells.hi[rows])
            bounds[rows] = self.sums(self.propagated(held), held, cells.multipliers[SLOPES][rows])
        return bounds[:, None]


def _at_units(program: Program, rows: Tensor, allowed: Budget, *, groups: int) -> Propagation:
    units = torch.nn.functional.one_hot(rows, program.sizes[0]).double()
    return Propagation(program, Regions.points(units), allowed, groups=groups).advance()


def total(found: Propagation) -> Objective:
    """Minus the sum."""
    return Objective(
        found.program.output, None, -torch.ones_like(found.ranges[found.program.output][1][:1, None])
    )


def _least_sum(found: Propagation, least: Tensor) -> Tensor:
    return (-least[:, 0]).fmin(found.ranges[found.program.output][1].sum(1) * (1 + found.error))


def work_of(found: Propagation) -> float:
    return len(found.is_empty) * (found.backward_work + found.forward_work + _rough_work(found.program))
