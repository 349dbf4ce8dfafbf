"""Carries the ball of a region through a graph, for the operators whose gain depends on a vector's length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal

from lipcheck.graph import Box, Graph, NoBound, Node, Site, Value, split_inputs
from lipcheck.graph.box import exact
from lipcheck.graph.op import Near
from lipcheck.ops.normalization import Normalizing
from lipcheck.proof.paths import LINF
from lipcheck.proof.problem import Ball
from lipcheck.rounding import float_above, times, total


def near_inputs(graph: Graph, ball: Ball | None) -> dict[Value, Near]:
    """Empty where it would be of no use. An l1 ball lies in the l2 ball of its radius."""
    if ball is None or ball.norm is LINF or not any(isinstance(node.op, Normalizing) for node in graph.nodes):
        return {}
    centres = zip(graph.inputs, split_inputs(graph, ball.centre), strict=True)
    return {value: Near(Box(centre, centre), exact(ball.radius)) for value, centre in centres}


def near_output(node: Node, near: Mapping[Value, Near], gains: Sequence[Decimal] | NoBound) -> Near | None:
    """The centre lies in the region, so the gains hold between it and any other point."""
    if not near or isinstance(gains, NoBound) or not near.keys() >= set(node.inputs):
        return None
    inputs = [near[value] for value in node.inputs]
    site = Site(
        tuple(value.shape for value in node.inputs), tuple(x.centre for x in inputs), node.output.shape
    )
    if not (centre := node.op.image(site)).is_finite:
        return None
    radius = exact(
        float_above(total(times(gain, x.radius.item()) for gain, x in zip(gains, inputs, strict=True)))
    )
    return Near(centre, radius) if radius.isfinite() else None
