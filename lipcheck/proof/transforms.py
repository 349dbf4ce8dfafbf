"""Edits that turn a model's graph into the function whose constant is asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck.graph import Box, Const, Graph, Node, Value
from lipcheck.graph.box import exact
from lipcheck.ops import Affine
from lipcheck.proof.problem import Ball, Region


def with_output_units(graph: Graph, multiplier: float, divisors: Sequence[Tensor]) -> Graph:
    """x -> multiplier f(x) / divisor, with a divisor for each output. The quotient is rounded once."""
    nodes, outputs = list(graph.nodes), []
    for value, divisor in zip(graph.outputs, divisors, strict=True):
        if (divisor != multiplier).any():
            is_exact = bool((divisor.frexp().mantissa == 0.5).all())
            op = Affine(scale=Const(compact(exact(multiplier) / divisor)), rounded=not is_exact)
            name = f"{value.name} (units)"
            nodes.append(Node(name, op, (value,), Value(name, value.shape)))
            value = nodes[-1].output
        outputs.append(value)
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


def with_input_units(graph: Graph, region: Region, scales: Mapping[Value, Tensor]) -> tuple[Graph, Region]:
    """u -> f(scale u), on boxes that hold x / scale for every x of the region's.

    An entry whose box is a single point is replaced by that constant. The function is the same on the
    region, and has no slope in that entry.
    """
    assert region.ball is None or not scales
    inputs, nodes, boxes = [], [], {}
    for value in graph.inputs:
        box, scale = region.boxes.get(value), scales.get(value, exact(1.0))
        held = torch.tensor(False) if box is None else box.lo == box.hi
        is_read = value in graph.outputs or graph.consumers.get(value)
        if is_read and (held.any() or (scale != 1).any()):
            shift = Const(compact(box.lo.where(held, 0.0))) if box and box.lo[held].any() else None
            op = Affine(Const(compact(scale * ~held)), shift)
            label = "held entries" if (scale == 1).all() else "units"
            nodes.append(Node(f"{value.name} ({label})", op, (replace(value),), value))
            (value,) = nodes[-1].inputs
        inputs.append(value)
        if box is not None:
            boxes[value] = _divided(box, scale)
    return replace(graph, inputs=tuple(inputs), nodes=(*nodes, *graph.nodes)), replace(region, boxes=boxes)


def _divided(box: Box, scale: Tensor) -> Box:
    """A correctly rounded quotient is less than one float from the real one."""

    def outward(end: Tensor, way: float) -> Tensor:
        keep = (end == 0) | (scale == 1) | (box.lo == box.hi)
        return (end / scale).where(keep, (end / scale).nextafter(exact(way)))

    return Box.of(outward(box.lo, -math.inf), outward(box.hi, math.inf))


def within_ball(graph: Graph, boxes: Mapping[Value, Box], ball: Ball) -> Region:
    """The part of the boxes in a ball around one of their points. In every norm, |x_i - c_i| <= radius."""
    narrowed = {}
    for value, centre in zip(graph.inputs, ball.centre.split([v.size for v in graph.inputs]), strict=True):
        centre = centre.reshape(value.shape)
        cube = Box(
            (centre - ball.radius).nextafter(exact(-math.inf)),
            (centre + ball.radius).nextafter(exact(math.inf)),
        )
        narrowed[value] = cube.within(boxes[value].lo, boxes[value].hi) if value in boxes else cube
    return Region(narrowed, None if ball.norm.order == math.inf else ball, is_private=True)


def compact(tensor: Tensor) -> Tensor:
    """The same tensor under broadcasting, with one entry along each axis on which it is constant."""
    for axis in range(tensor.dim()):
        if (tensor == (first := tensor.narrow(axis, 0, 1))).all():
            tensor = first
    return tensor.reshape(()) if tensor.numel() == 1 else tensor
