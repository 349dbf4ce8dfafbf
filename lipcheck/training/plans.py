"""The plan that training follows: the proof's own, with slopes that hold however the weights move."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from lipcheck.graph import EVERYTHING, Box, Choices, NoBound, Node, Value
from lipcheck.ops import Activation
from lipcheck.proof.ellipsoid.bounds import RESOLUTIONS
from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.proof.ellipsoid.sectors import Sector, SectorGraph
from lipcheck.proof.ellipsoid.steps import Combine, Plan
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.problem import Problem
from lipcheck.proof.sizes.readings import Readings
from lipcheck.proof.sizes.rules import for_frequencies
from lipcheck.training.ellipsoid import pass_work

_LADDER = [
    Capacity(1024, 2**25, 128),
    Capacity(512, 2**22, 128),
    Capacity(128, 2**20, 128),
    Capacity(32, 2**18, 32),
]
"""Tried in turn until a pass costs at most `_MOST_PASS_WORK`."""
_MOST_PASS_WORK = 1e10


class _AnyWeights(SectorGraph):
    """Which units are stable on a region changes as they train, so an activation has all its slopes."""

    def _rewritten(self, node: Node) -> Iterator[Node]:
        slopes = slopes_anywhere(node)
        return iter([replace(node, op=Sector(slopes))]) if slopes else super()._rewritten(node)


def slopes_anywhere(node: Node) -> Box | None:
    """An activation's slopes on the whole line, if they are bounded."""
    with suppress(NoBound):
        if isinstance(node.op, Activation) and (slopes := node.op.curve.slopes(EVERYTHING)).is_finite:
            return slopes
    return None


def plan_of(problem: Problem, layerwise: Layerwise, choices: Choices) -> Plan:
    followed, ladder = layerwise, _LADDER
    if problem.any_size:
        followed = for_frequencies(layerwise, Readings(problem.graph, problem.resized))
        ladder = [replace(limits, resolution=min(RESOLUTIONS)) for limits in ladder]
    sectors = _AnyWeights(followed, choices)
    plans = (plan_for(sectors, limits) for limits in ladder)
    return next((plan for plan in plans if plan and pass_work(plan) <= _MOST_PASS_WORK), _by_gains(layerwise))


def _by_gains(layerwise: Layerwise) -> Plan:
    graph, result = layerwise.graph, Value("bound", ())
    steps = [Combine(n.inputs, tuple(layerwise.gains(n)), n.op.orthogonal, n.output) for n in graph.nodes]
    steps.append(Combine(graph.outputs, (Decimal(1),) * len(graph.outputs), False, result))
    return Plan(graph.inputs, tuple(steps), result)
