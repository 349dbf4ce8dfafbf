"""Dense and convolution layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Const, ConvGeometry, Shape
from lipcheck.graph.box import EVERYTHING, Box, around
from lipcheck.graph.linear import Convolution, DenseMatrix, LinearOperator
from lipcheck.ops.base import Linear, Site, largest_along
from lipcheck.ops.stencil import Stencil, grid
from lipcheck.rounding import Number, error_of, times
from lipcheck.spectral import Bound, conv_norm, dense_norm
from lipcheck.spectral.cholesky import CHUNK_ENTRIES

_MOST_BOX_ENTRIES = 8_000_000
"""A larger output gets one coarse interval for all its entries, to save memory."""


@dataclass(frozen=True, eq=False)
class Weighted(Linear):
    """y = W x + b, so |dy| <= |W| |dx| with the proofs of `lipcheck.spectral`."""

    weight: Const
    bias: Const | None
    kind = "linear"
    channel_axis: ClassVar[int]

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def norm(self, site: Site) -> Bound:
        raise NotImplementedError

    def scaled_weight(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The float64 weight with a factor on each input and output channel; one factor stands for all."""
        raise NotImplementedError

    def rescaled(self, inputs: Tensor, outputs: Tensor) -> Self:
        return replace(self, weight=Const(self.scaled_weight(inputs, outputs)), bias=None)

    def rescaling_margin(self, site: Site) -> float:
        """Each weight moves by a few roundings E, and |E| <= u |W|_F <= u sqrt(rank) |W|."""
        return 1 + error_of(16) * math.sqrt(math.prod(site.output_shape))

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return self.apply(x, self.weight.tensor.to(x), self.bias.tensor.to(x) if self.bias else None)

    def run_linear(self, *inputs: Tensor) -> Tensor:
        return self.apply(inputs[0], self.weight.tensor.to(inputs[0]))

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self.apply(radii[0], self.weight.tensor.to(radii[0]).abs())

    def constant_term(self, site: Site) -> Box | None:
        if self.bias is None or not self.bias.tensor.any():
            return None
        bias = self.run(torch.zeros(site.shape, dtype=torch.float64))
        return Box.of(bias, bias)

    def gains(self, site: Site) -> Sequence[Number]:
        return [self.norm(site).upper]

    def weighted_gains(self, site: Site, weight: Tensor) -> Sequence[Number] | None:
        channels = largest_along(weight, len(site.output_shape), self.channel_axis)
        if channels.min() > 0.999:
            return None
        (gain,) = self.rescaled(channels.new_ones(1), channels.sqrt()).gains(site)
        return [times(gain, self.rescaling_margin(site))]

    def image(self, site: Site) -> Box:
        """W [c - r, c + r] + b lies within |W| r of W c + b."""
        if site.box.says_nothing:
            return EVERYTHING
        error = error_of(self.weight.tensor.numel())
        if math.prod(site.output_shape) > _MOST_BOX_ENTRIES:
            parts = [const.tensor.double().abs().sum() for const in (self.weight, self.bias) if const]
            reach = (parts[0] * site.box.magnitude.max() + sum(parts[1:])) * (1 + error)
            return around(torch.zeros_like(reach), reach)
        centre, radius = site.box.centred(site.shape)
        free = radius.isinf()
        if free.all():
            return EVERYTHING
        middle = self.run_linear(centre)
        reach = self.push_abs(site, radius.where(~free, 0.0) + error * centre.abs()) * (1 + error)
        if free.any():
            reach = reach.where(self.push_abs(site, free.double()) == 0, math.inf)
        box = around(middle, reach)
        if self.bias is None:
            return box
        bias = self.bias.tensor.double().reshape(
            -1, *[1] * (middle.dim() - 1 - self.channel_axis % middle.dim())
        )
        return box + Box.of(bias, bias)

    def multiplications(self, shapes: Sequence[Shape], output_shape: Shape) -> int:
        return math.prod(output_shape) * self.weight.tensor.numel() // max(1, output_shape[self.channel_axis])


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    """Acts on the last axis. The weight is (out, in), or (..., out, in) for one matrix per leading index."""

    label = "linear"
    channel_axis = -1

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x @ weight.mT if bias is None else x @ weight.mT + bias

    def run(self, *inputs: Tensor) -> Tensor:
        (x,), weight = inputs, self.weight.tensor
        if weight.dtype == x.dtype or weight.numel() <= CHUNK_ENTRIES:
            return super().run(x)
        # A whole copy in another dtype would take ten times as long as the product.
        blocks = weight.chunk(4 * weight.numel() // CHUNK_ENTRIES, -2)
        y = torch.cat([self.apply(x, rows.to(x)) for rows in blocks], -1)
        return y + self.bias.tensor.to(x) if self.bias else y

    def for_stacks(self) -> Callable[[Tensor], Tensor] | None:
        return self.run if self.weight.tensor.dim() == 2 else None

    def shape_for(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.weight.shape[-2])

    def stencil(self, shape: Shape, rank: int) -> Stencil | None:
        plain = rank == 0 and len(self.weight.shape) == 2
        return Stencil(self.weight.tensor[..., None], grid([]), ()) if plain else None

    def norm(self, site: Site) -> Bound:
        return dense_norm(self.weight.tensor, site.choices)

    def scaled_weight(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return self.weight.tensor.double() * outputs[:, None] * inputs

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        if self.weight.shape != (math.prod(site.output_shape), math.prod(site.shape)):
            return super().operators(site, device)
        return [DenseMatrix(self.weight.tensor.to(device, torch.float64))]


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    """A convolution or transposed convolution of (batch, channels, *size), in torch's weight layout."""

    geometry: ConvGeometry
    padded: ConvGeometry | None = field(default=None, kw_only=True, compare=False)
    """The geometry with the padding that the nodes before it do. Only the layer's row counts that."""
    channel_axis = 1

    @property
    def label(self) -> str:  # type: ignore[override]
        return f"conv{'_transpose' * self.geometry.transposed}{len(self.weight.shape) - 2}d"

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.geometry.apply(x, weight, bias)

    def shape_for(self, *shapes: Shape) -> Shape:
        (shape,), weight = shapes, self.weight.shape
        channels = weight[1] * self.geometry.groups if self.geometry.transposed else weight[0]
        return (shape[0], channels, *self.geometry.output_size(shape[2:], weight[2:]))

    def stencil(self, shape: Shape, rank: int) -> Stencil | None:
        geometry = self.geometry
        wraps = geometry.padding_mode != "zeros" and any(map(any, geometry.padding))
        if rank != len(shape) - 2 or geometry.transposed or wraps:
            return None
        axes = zip(self.weight.shape[2:], geometry.dilation, geometry.padding, strict=True)
        offsets = grid([torch.arange(kernel) * dilation - before for kernel, dilation, (before, _) in axes])
        return Stencil(self.weight.tensor.flatten(2), offsets, tuple(geometry.stride), geometry.groups)

    def norm(self, site: Site) -> Bound:
        return conv_norm(self.weight.tensor, self.geometry, site.shape[2:], site.choices)

    def scaled_weight(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        weight, groups = self.weight.tensor.double(), self.geometry.groups
        first, second = (inputs, outputs) if self.geometry.transposed else (outputs, inputs)
        first = first.expand(len(weight)).reshape(groups, -1, 1, 1)
        second = second.expand(groups * weight.shape[1]).reshape(groups, 1, -1, 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return torch.reshape(grouped * (first * second), weight.shape)

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        geometry, (traced,) = self.geometry, self.traced(site)
        if (tiny := traced.stored(device, budget.TINY_CONVOLUTION)) is not traced:
            return [tiny]
        is_even = all(before == after >= 0 for before, after in geometry.padding)
        if geometry.transposed or geometry.padding_mode != "zeros" or not is_even:
            return [traced]
        weight = self.weight.tensor.to(device, torch.float64)
        return [Convolution(traced.shapes, traced.products, weight, geometry)]
