"""P act(Q x + b) where P' and Q are the two blocks of one orthogonal matrix, up to a scale on each neuron."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Graph, Op, Shape, Site
from lipcheck.ops import Conv, Weighted
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.parts.layers import ROUNDING, Route, by_row, is_moderate, mass, norm_with, transposed_like
from lipcheck.rounding import Number, error_of, ratio, times

_FIRST_NEURONS = 8
_NOISE = 1e-8
_RIDGE = 1e-12


@dataclass(frozen=True, eq=False)
class Sandwich(Op):
    """For slopes D in [0, 1] and any positive diagonal T, |P D Q| <= |[(P / T)', T Q]|^2 / 2.

    With p = (P / T)' u and q = T Q v for unit u and v, each term d p q of u'P D Q v is <= (p + q)^2 / 4.
    """

    layer: Weighted
    shape: Shape
    """Of the input that the joined weight takes."""
    joined: Tensor
    kind = "other"
    label = "sandwich"

    def gains(self, site: Site) -> Sequence[Number]:
        norm = norm_with(self.layer, self.joined, self.shape, site) + ROUNDING * mass(self.joined)
        return [ratio(times(norm, norm, 1 + error_of(2)), 2)]


def as_sandwich(chain: Graph, layerwise: Layerwise) -> Sandwich | None:
    first, *between, last = chain.nodes
    layer = first.op
    assert isinstance(layer, Weighted)
    if (isinstance(layer, Conv) and layer.geometry.groups > 1) or not 2 <= layer.weight.shape[
        0
    ] <= budget.SANDWICH_NEURONS:
        return None
    if (back := transposed_like(last, first)) is None:
        return None
    forth = layer.weight.tensor
    if not _could_cancel(back[:_FIRST_NEURONS].double(), forth[:_FIRST_NEURONS].double()):
        return None
    route = Route.along(first.output, between, layerwise)
    slopes = route and route.by_channel(layer.channel_axis)
    if not slopes or not ((slopes.lo >= 0) | (slopes.hi <= 0)).all():
        return None
    steepest = slopes.hi.where(slopes.lo >= 0, slopes.lo)
    forth, back = forth.double(), by_row(steepest, back.double())
    scales = _scales(back, forth)
    if not (is_moderate(forth, back, steepest, scales) and scales.all()):
        return None
    joined = torch.cat([by_row(1 / scales, back), by_row(scales, forth)], 1)
    shape = list(first.inputs[0].shape)
    shape[layer.channel_axis] = joined.shape[1]
    return Sandwich(layer, tuple(shape), joined)


def _correlations(weight: Tensor) -> Tensor:
    """The cosines between different neurons."""
    rows = torch.nn.functional.normalize(weight.flatten(1), eps=1e-300)
    return (rows @ rows.T).fill_diagonal_(0.0)


def _could_cancel(back: Tensor, forth: Tensor) -> bool:
    products = _correlations(back) * _correlations(forth)
    return bool(products.max() <= _NOISE * -products.min() and products.min() < 0)


def _scales(back: Tensor, forth: Tensor) -> Tensor:
    """The T for which the rows of [(P / T)', T Q] are orthogonal: (t_i t_j)^2 = -(P'P)_ij / (QQ')_ij.

    That is linear in log t, and is solved by least squares, with more weight on the larger entries.
    """
    ours, theirs = _correlations(back), _correlations(forth)
    weights = (-ours * theirs).clamp(min=0)
    targets = (-ours / theirs).log().where(weights > 0, 0.0) / 2
    system = weights + (weights.sum(1) + _RIDGE * weights.max() + 1e-300).diag()
    logs = torch.linalg.solve_ex(system, (weights * targets).sum(1)).result
    return logs.exp() * (back.flatten(1).norm(dim=1) / forth.flatten(1).norm(dim=1)).sqrt()
