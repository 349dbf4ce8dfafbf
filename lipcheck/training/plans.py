"""The plan that training follows: the proof's own, with slopes that hold however the weights move."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from lipcheck import budget
from lipcheck.graph import EVERYTHING, Box, Choices, NoBound, Node, Value
from lipcheck.ops import Activation
from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.proof.ellipsoid.sectors import SectorGraph, UncertainSlope
from lipcheck.proof.ellipsoid.steps import Combine, Plan
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.problem import Problem
from lipcheck.proof.sizes.readings import SizeReadings
from lipcheck.proof.sizes.rules import for_frequencies
from lipcheck.training.ellipsoid import pass_work


class _AnyWeights(SectorGraph):
    """Which units are stable on a region changes as they train, so an activation has all its slopes."""

    def _rewritten(self, node: Node) -> Iterator[Node]:
        slopes = slopes_anywhere(node)
        return iter([replace(node, op=UncertainSlope(slopes))]) if slopes else super()._rewritten(node)


def slopes_anywhere(node: Node) -> Box | None:
    """An activation's slopes on the whole line, if they are bounded."""
    with suppress(NoBound):
        if isinstance(node.op, Activation) and (slopes := node.op.curve.slopes(EVERYTHING)).is_finite:
            return slopes
    return None


def plan_of(problem: Problem, layerwise: Layerwise, choices: Choices) -> Plan:
    followed, ladder = layerwise, [Capacity(*each) for each in budget.ELLIPSOID_TRAINING_CAPACITIES]
    if problem.any_size:
        followed = for_frequencies(layerwise, SizeReadings(problem.graph, problem.resized))
        ladder = [replace(limits, resolution=min(budget.ELLIPSOID_RESOLUTIONS)) for limits in ladder]
    sectors = _AnyWeights(followed, choices)
    plans = (plan_for(sectors, limits) for limits in ladder)
    affordable = (plan for plan in plans if plan and pass_work(plan) <= budget.ELLIPSOID_TRAINING_WORK)
    return next(affordable, _by_gains(layerwise))


def _by_gains(layerwise: Layerwise) -> Plan:
    graph, result = layerwise.graph, Value("bound", ())
    steps = [Combine(n.inputs, tuple(layerwise.gains(n)), n.op.orthogonal, n.output) for n in graph.nodes]
    steps.append(Combine(graph.outputs, (Decimal(1),) * len(graph.outputs), False, result))
    return Plan(graph.inputs, tuple(steps), result)
