"""Stand-ins for operators, whose rules hold at every size of the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Box, Op, Site
from lipcheck.graph.box import around
from lipcheck.ops.base import largest_along
from lipcheck.ops.entrywise import Affine
from lipcheck.ops.layers import Conv
from lipcheck.rounding import Number, error_of, float_above, root
from lipcheck.spectral import Bound, size_free_conv_norm
from lipcheck.spectral.axis import ring_for_any_size


@dataclass(frozen=True, eq=False)
class SizeFreeConv(Conv):
    """|dy| <= sup |K(w)| |dx|, and each channel's entries count as the largest of them under every tap."""

    def norm(self, site: Site) -> Bound:
        return size_free_conv_norm(self.weight.tensor, self.geometry, site.choices)

    def rescaling_margin(self, site: Site) -> float:
        """The roundings E have |E(w)| <= u sum_t |K_t|_F <= u sqrt(entries) sup |K(w)|."""
        return 1 + error_of(16) * math.sqrt(self.weight.tensor.numel() * self._copies)

    @property
    def _copies(self) -> int:
        """The most times that padding can make one tap read one input."""
        geometry = self.geometry
        axes = zip(geometry.stride, geometry.dilation, self.weight.shape[2:], geometry.padding, strict=True)
        return math.prod(ring_for_any_size(*axis, geometry.padding_mode).copies for axis in axes)

    def _across_channels(self, entries: Tensor, rank: int, *, forward: bool) -> Tensor:
        sums = self.weight.tensor.double().abs().flatten(2).sum(2).unflatten(0, (self.geometry.groups, -1))
        sums = sums if forward != self.geometry.transposed else sums.mT
        peaks = largest_along(entries, rank, 1).expand(len(sums) * sums.shape[2])
        return (sums @ peaks.reshape(len(sums), -1, 1)).reshape(-1, *[1] * (rank - 2))

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self._across_channels(radii[0], len(site.shape), forward=True).expand(site.output_shape)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        pulled = self._across_channels(weight, len(site.shape), forward=False)
        return [(pulled * self._copies).expand(site.shape)]

    def image(self, site: Site) -> Box:
        if not site.box.is_finite:
            return EVERYTHING
        reach = self._across_channels(site.box.magnitude, len(site.shape), forward=True)
        bias = self.bias.tensor.double().reshape(reach.shape) if self.bias else torch.zeros_like(reach)
        return around(bias, reach * (1 + error_of(self.weight.tensor.numel())))


@dataclass(frozen=True, eq=False)
class AnyShift(Affine):
    """y = x + c, so dy = dx whatever c is at another size."""

    def image(self, site: Site) -> Box:
        return EVERYTHING


@dataclass(frozen=True, eq=False)
class StandIn(Op):
    """Runs as `op`, and is known only by its l2 gains."""

    op: Op
    known: tuple[Number, ...]

    def __post_init__(self) -> None:
        for name in ("kind", "label", "orthogonal", "selects"):
            object.__setattr__(self, name, getattr(self.op, name))

    def run(self, *inputs: Tensor) -> Tensor:
        return self.op.run(*inputs)

    def gains(self, site: Site) -> Sequence[Number]:
        return self.known


@dataclass(frozen=True, eq=False)
class Averaging(StandIn):
    """Each output is 0, one input, their largest or a weighted mean, and an input's weights add up to c.

    Then |dy| <= |dx| in l-infinity, c |dx| in l1, and by Schur's test sqrt(c) |dx| in l2.
    """

    column_sum: float = 1.0

    @staticmethod
    def of(op: Op, inputs: int, column_sum: Number) -> Averaging:
        return Averaging(op, (root(column_sum),) * inputs, float_above(column_sum))

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return torch.stack([radius.max() for radius in radii]).max().expand(site.output_shape)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [(weight.max() * self.column_sum).expand(shape) for shape in site.shapes]

    def image(self, site: Site) -> Box:
        lo = min(box.lo.min().item() for box in site.boxes)
        hi = max(box.hi.max().item() for box in site.boxes)
        return Box.of(min(lo, 0.0), max(hi, 0.0))
