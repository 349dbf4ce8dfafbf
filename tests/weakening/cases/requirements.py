"""Signed slopes, and the depths of cases."""

from dataclasses import replace
from decimal import Decimal

import torch

from lipcheck.ops.activations import RELU
from lipcheck.proof.engine.decimals import exact_ranges
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.questions.cases import CaseDepth, Cases
from lipcheck.proof.questions.cells import SplitSpace, whole_program
from lipcheck.proof.questions.entries import JacobianEntries
from lipcheck.proof.questions.gains import slope_bounds
from lipcheck.proof.questions.outputs import depth_bounds
from lipcheck.proof.ranges import neuron_ranges, value_ranges
from lipcheck.proof.replay import bound_layers
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import box, chain, problem_of
from tests.weakening.exact import above, holds, rational

PRODUCT = rational([0.3, 0.7]).prod()


def _case(weights, constants):
    """On [-1, 1], with one term for each condition."""
    weights, constants = tensor([weights])[..., None], tensor([constants])
    return Cases(
        tensor([[-1.0]]), tensor([[1.0]]), 0 * weights.long(), weights, constants, constants != constants
    )


def _bent(b, x):
    return chain(b, x, [[0.3]], RELU, [[0.7]])


def in_decimals(_):
    program = lowered(graph_of(_bent, (1,)), "cpu", 1e9)
    yield holds(exact_ranges(program, {0: (tensor([[-1.0]]), tensor([[1.0]]))})[program.output], 0, PRODUCT)


def signed_slopes(ask):
    problem = problem_of(
        graph_of(lambda b, x: b.sub(_bent(b, x), b.mul(x, const(0.1))), (1,)), box(-1.0, 1.0)
    )
    truths = [rational(0.1), PRODUCT - rational(0.1)]
    yield above(slope_bounds(problem, bound_layers(problem, ask()), Decimal(9), ask()).flatten(), truths)
    question = JacobianEntries(problem, value_ranges(problem, ask()), "cpu", False, (0,))
    yield above(question.exactly(question.space.lo, question.space.hi), truths)


def depths_in_a_box(_):
    yield above(_case([0.3], [0.1]).in_box(tensor([0.0]), tensor([0.7])), PRODUCT + rational(0.1))


def a_strict_condition_at_a_tie(_):
    case = _case([1.0], [0.0])
    yield above(replace(case, is_strict=~case.is_strict).in_box(tensor([-1.0]), tensor([0.0])).sign(), -1, 0)


def the_size_of_a_zonotope(_):
    yield above(Zonotope(*tensor([0.5, 0.25, 1.0, 0.25]).view(4, 1, 1, 1)).magnitude, 1)


def depths_on_the_region(ask):
    problem = problem_of(graph_of(_bent, (1,)), box(-1.0, 1.0))
    yield above(depth_bounds(problem, _case([3.0], [0.1]), ask()), 3 * PRODUCT + rational(0.1))


def depths_in_a_cell(ask):
    """The least of y and 0.3 - y is at most 0.15. Where the neuron is off, y is 0."""
    problem = problem_of(graph_of(_bent, (1,)), box(-1.0, 1.0))
    program = whole_program(problem, "cpu")
    space = SplitSpace(
        problem, program, neuron_ranges(problem, value_ranges(problem, ask()), program, 0), for_slopes=False
    )
    root, ends = torch.tensor([0]), (tensor([0.0]), tensor([1.0]))
    question = CaseDepth(space, _case([1.0, -1.0], [0.0, 0.3]), ends)
    free = {name: torch.zeros(1, width, dtype=torch.float64) for name, width in question.multipliers.items()}
    yield above(question.bound(Cells(root, *question.roots, free)), rational(0.3) / 2)
    question = CaseDepth(space, _case([1.0], [0.1]), ends)
    found = question.enclosed(Cells(root, *question.roots))
    yield above(
        question.within_limits(question.cases, found, tensor([[[1.0]]]), free["limits"]),
        PRODUCT + rational(0.1),
    )
