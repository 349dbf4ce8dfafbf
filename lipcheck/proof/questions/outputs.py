"""Bounds on the depth of each case: by the outputs' ranges, by lines on the whole region, and by a tree."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Choices, NoBound, Unproved
from lipcheck.graph.choices import entry
from lipcheck.proof.defined import require_defined
from lipcheck.proof.engine.decimals import exact_ranges
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.relaxation import Objective
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cases import CaseDepth, Cases
from lipcheck.proof.questions.cells import SplitSpace, whole_program
from lipcheck.proof.ranges import Ranges, input_ends, neuron_ranges, value_ranges


@dataclass(frozen=True, eq=False)
class CaseSplits:
    """Asks for a tree, with the numbers of the `cases` that are its roots."""

    problem: Problem
    cases: Cases
    question: Callable[[Tensor], CaseDepth]
    """For some of the cases. Raises NoBound."""
    known: Tensor


def depth_bounds(problem: Problem, cases: Cases, choices: Choices) -> Tensor:
    """One for each case, whose box must lie in the region. Raises NoBound if the outputs are not known."""
    ranges, device = value_ranges(problem, choices.at("ranges")), choices.device
    require_defined(problem, ranges, choices.at("defined"))
    boxes = [(ranges.boxes[value], value.shape) for value in problem.graph.outputs]
    lo, hi = torch.cat(
        [torch.stack([box.lo.expand(s), box.hi.expand(s)]).reshape(2, -1) for box, s in boxes], 1
    )
    program = cache(lambda: whole_program(problem, device))
    with suppress(NoBound):
        lo, hi = _without_rounding(problem, ranges, program(), (lo, hi))

    @cache
    def space() -> SplitSpace:
        neurons = neuron_ranges(problem, ranges, program(), budget.DEFAULT_WORK)
        return SplitSpace(problem, program(), neurons, for_slopes=False)

    def question(chosen: Tensor) -> CaseDepth:
        return CaseDepth(space(), cases[chosen], (lo, hi))

    known = cases.in_box(lo, hi)
    if problem.box.is_finite:
        with suppress(NoBound):
            known = known.minimum(_by_lines(question(torch.arange(1)), cases.to(device)))
    if answer := choices.at("tree").ask(CaseSplits(problem, cases, question, known)):
        with suppress(NoBound, Unproved):
            chosen = entry(answer, "cases", (-1,), torch.int64)
            if not len(chosen) or chosen[0] < 0 or chosen[-1] >= len(cases) or (chosen.diff() <= 0).any():
                raise Unproved
            known[chosen] = known[chosen].minimum(replay_tree(question(chosen), answer))
    return known


def _without_rounding(problem: Problem, ranges: Ranges, program: Program, outputs: Interval) -> Interval:
    known = {
        variable: (box.lo.expand(value.shape), box.hi.expand(value.shape))
        for value, variable in program.variables.items()
        if (box := ranges.boxes[value])
    } | {program.output: outputs}
    flat = {
        i: (lo.reshape(1, -1).to(program.device), hi.reshape(1, -1).to(program.device))
        for i, (lo, hi) in known.items()
    }
    lo, hi = exact_ranges(program, flat | {0: input_ends(problem, program.device)})[program.output]
    return outputs[0].fmax(lo[0].cpu()), outputs[1].fmin(hi[0].cpu())


def _by_lines(question: CaseDepth, cases: Cases) -> Tensor:
    """Each condition alone, for as many cases as are affordable."""
    space, conditions = question.space, cases.constants.shape[1]
    program, relaxation = space.program, question.relaxed(space.lo[None], space.hi[None])
    count = min(len(cases), int(budget.DEFAULT_WORK // (conditions * (1 + sum(program.works)))))
    depths = torch.full((len(cases),), torch.inf, dtype=torch.float64)
    for chosen in torch.arange(count).split(
        max(1, budget.BATCH_ENTRIES // (conditions * max(program.sizes)))
    ):
        some = cases[chosen]
        index, weights = some.index.flatten(0, 1)[None], -some.weights.flatten(0, 1)[None]
        least = relaxation.lower(Objective(program.output, index, weights)).view(-1, conditions)
        shares = torch.eye(conditions).to(least).expand(len(chosen), -1, -1)
        depths[chosen] = some.depth(shares, least, question.sizes).amin(1).cpu()
    return depths
