"""Runs branching by itself, with no other method to hide behind."""

from decimal import Decimal

import torch

import lipcheck
from lipcheck.graph import Box, Choices
from lipcheck.graph.choices import NO_CHOICES
from lipcheck.proof.paths import L2
from lipcheck.proof.problem import Ball, Problem, Region
from lipcheck.proof.questions.bounds import tree_bound
from lipcheck.proof.ranges import value_ranges
from tests.norms import searching


def problem_of(model, shape, limits=None, norm=L2, radius=None):
    """With a radius, the ball around the box's centre."""
    graph = lipcheck.load(model, input_shape=shape).graph
    problem = Problem(graph, Region(dict.fromkeys(graph.inputs, Box.of(*limits)) if limits else {}), norm)
    if radius is None:
        return problem
    ball = Ball((problem.box.lo + problem.box.hi) / 2, radius, norm)
    return Problem(graph, Region(problem.region.boxes, ball), norm)


def bound_from(problem, choices):
    bound = tree_bound(problem, value_ranges(problem, NO_CHOICES), Decimal("inf"), choices)
    return None if bound is None else float(bound)


def grown(problem, **effort):
    """The bound, and the proposer that holds the witness and the tree."""
    proposer = searching(observe=False, **effort)
    return bound_from(problem, proposer.choices), proposer


def replayed(problem, answer):
    return bound_from(problem, Choices(lambda *_: answer))


def sampled_jacobians(problem, points):
    def run(point):
        (x,) = problem.graph.inputs
        return torch.cat([y.flatten() for y in problem.graph.run(point.reshape(x.shape))])

    return torch.vmap(torch.func.jacrev(run))(points)
