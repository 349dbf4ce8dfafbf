"""Layers side by side, with or without a skip, as one layer whose weight is their sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lipcheck import budget
from lipcheck.graph import Const, Graph, Node, Op, Site
from lipcheck.graph.box import exact
from lipcheck.ops import Add, Conv, Dense, Diagonal, Weighted
from lipcheck.proof.fusion import channel_scale
from lipcheck.proof.parts.layers import is_moderate, mass, norm_with
from lipcheck.rounding import Number, error_of, total


@dataclass(frozen=True, eq=False)
class Summed(Op):
    layer: Weighted
    error: float
    """How far the rounding of the sum can have moved its norm."""
    kind = "linear"
    label = "fused"

    def gains(self, site: Site) -> Sequence[Number]:
        return [total([norm_with(self.layer, self.layer.weight.tensor, site.shape, site), self.error])]


@dataclass(frozen=True, eq=False)
class _Term:
    """A layer, or the identity, with a scale on each channel before it and after it."""

    before: Tensor
    layer: Weighted | None
    after: Tensor


def as_one_layer(part: Graph) -> Summed | None:
    layers = [node.op for node in part.nodes if isinstance(node.op, Weighted)]
    if not layers or len({type(layer) is Dense for layer in layers}) > 1:
        return None
    terms = {part.inputs[0]: [_Term(exact([1.0]), None, exact([1.0]))]}
    for node in part.nodes:
        found = _terms_after(node, [terms[value] for value in node.inputs], layers[0].channel_axis)
        if not found or len(found) > budget.PARALLEL_TERMS:
            return None
        terms[node.output] = found
    final = terms[part.outputs[0]]
    scaled = [(term.layer or _identity(layers[0])).rescaled(term.before, term.after) for term in final]
    shapes = {layer.shape_for(part.inputs[0].shape) for layer in scaled}
    if shapes != {part.outputs[0].shape} or not (aligned := _aligned(scaled, part)):
        return None
    weights = torch.stack([layer.weight.tensor for layer in aligned])
    if not is_moderate(weights):
        return None
    error = error_of(8 * len(part.nodes)) * mass(weights.abs().sum(0))
    return Summed(replace(aligned[0], weight=Const(weights.sum(0))), error)


def _terms_after(node: Node, given: list[list[_Term]], axis: int) -> list[_Term] | None:
    op = node.op
    if isinstance(op, Add):
        return given[0] + [replace(term, after=-term.after) if op.subtract else term for term in given[1]]
    if isinstance(op, Diagonal):
        scale = channel_scale(node, axis)
        if scale is None or not is_moderate(scale, *(term.after for term in given[0])):
            return None
        return [replace(term, after=term.after * scale) for term in given[0]]
    plain = (isinstance(op, Dense) and len(op.weight.shape) == 2) or (
        isinstance(op, Conv) and not op.geometry.transposed
    )
    if plain and isinstance(op, Weighted) and not any(term.layer for term in given[0]):
        return [_Term(term.after, op, exact([1.0])) for term in given[0]]
    return None


def _identity(like: Weighted) -> Weighted:
    width = like.weight.shape[1]
    if not isinstance(like, Conv):
        return Dense(Const(torch.eye(width)), None)
    ones = (1,) * len(like.geometry.stride)
    geometry = replace(like.geometry, stride=ones, padding=((0, 0),) * len(ones))
    return Conv(Const(torch.eye(width).repeat(geometry.groups, 1).reshape(-1, width, *ones)), None, geometry)


def _aligned(layers: list[Weighted], part: Graph) -> list[Weighted] | None:
    """The same layers, with kernels grown by zeros until they share one geometry."""
    convs = [layer for layer in layers if isinstance(layer, Conv)]
    if not convs:
        return layers
    widest = max(convs, key=lambda conv: conv.weight.tensor.numel())
    geometry, taps = widest.geometry, widest.weight.shape[2:]
    same_size = part.inputs[0].shape[2:] == part.outputs[0].shape[2:]
    if not (geometry.padding_mode == "zeros" or (geometry.padding_mode == "circular" and same_size)):
        return None
    aligned: list[Weighted] = []
    for conv in convs:
        own, weight = conv.geometry, conv.weight.tensor
        if not any(map(any, own.padding)):
            own = replace(own, padding_mode=geometry.padding_mode)
        if set(weight.shape[2:]) == {1}:
            own = replace(own, dilation=geometry.dilation)
        if replace(own, padding=geometry.padding) != geometry:
            return None
        amounts: list[int] = []
        for axis, step in enumerate(geometry.dilation):
            start, misfit = divmod(geometry.padding[axis][0] - own.padding[axis][0], step)
            amounts = [start, taps[axis] - start - weight.shape[2 + axis], *amounts]
            if misfit or min(amounts) < 0:
                return None
        aligned.append(Conv(Const(functional.pad(weight, amounts)), None, geometry))
    return aligned
