"""Operators that only copy entries about."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from lipcheck.graph import Shape
from lipcheck.graph.box import Box, exact
from lipcheck.graph.linear import IDENTITY, IndexMap, LinearOperator
from lipcheck.ops.base import Linear, Site, largest, transposed, with_rank
from lipcheck.rounding import Number, root


class Copying(Linear):
    """Each output entry is one input entry or 0, so |dy|^2 = sum of (copies of x_j) dx_j^2."""

    kind = "move"
    orthogonal = selects = True

    def gains(self, site: Site) -> Sequence[Number]:
        return [root(largest(copies)) for copies in self.pull_abs(site, exact(1.0))]

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return self.pull_abs(site, weight)

    def image(self, site: Site) -> Box:
        if all(box.says_nothing for box in site.boxes):
            return Box.of(-math.inf, math.inf)
        los = [box.lo.expand(shape) for box, shape in zip(site.boxes, site.shapes, strict=True)]
        his = [box.hi.expand(shape) for box, shape in zip(site.boxes, site.shapes, strict=True)]
        return Box.of(self.run(*los), self.run(*his))

    def index(self, *shapes: Shape) -> Tensor:
        """For each output entry, its place in the inputs laid end to end; -1 for a zero."""
        sizes = [math.prod(shape) for shape in shapes]
        places = torch.arange(1, sum(sizes) + 1, dtype=torch.float64).split(sizes)
        return self.run(*map(torch.reshape, places, shapes)).long() - 1

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        index, sizes = self.index(*site.shapes).flatten().to(device), list(map(math.prod, site.shapes))
        return [
            IndexMap((index - start).where((start <= index) & (index < start + size), size), size)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        ]


@dataclass(frozen=True, eq=False)
class Move(Copying):
    """Any slice, transpose, gather, padding or tiling. `fn` must only copy entries and write zeros."""

    fn: Callable[..., Tensor]
    label: str

    def run(self, *inputs: Tensor) -> Tensor:
        return self.fn(*inputs)

    def shape_for(self, *shapes: Shape) -> Shape:
        return tuple(self.fn(*(torch.empty(shape, dtype=torch.float32) for shape in shapes)).shape)


@dataclass(frozen=True, eq=False)
class Reshape(Copying):
    shape: Shape
    label = "reshape"

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(self.shape)

    def for_stacks(self) -> Callable[[Tensor], Tensor]:
        return lambda stack: stack.reshape(len(stack), *self.shape)

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.shape

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [weight.reshape(()) if weight.numel() == 1 else weight.expand(self.shape).reshape(site.shape)]

    def image(self, site: Site) -> Box:
        box = site.box
        return Box(box.lo.reshape(()), box.hi.reshape(())) if box.lo.numel() == 1 else super().image(site)

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        return [IDENTITY]


@dataclass(frozen=True, eq=False)
class Expand(Copying):
    """A broadcast to r copies, whose gain is sqrt(r)."""

    shape: Shape
    label = "broadcast"

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0].expand(self.shape)

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.shape

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        if weight.numel() == 1:
            return [weight.reshape(()) * (math.prod(self.shape) // max(1, math.prod(site.shape)))]
        return transposed(self.run, site.shapes, weight)

    def image(self, site: Site) -> Box:
        return site.box


@dataclass(frozen=True, eq=False)
class Concat(Copying):
    axis: int
    kind = "join"
    label = "concat"

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)

    def shape_for(self, *shapes: Shape) -> Shape:
        length = sum(shape[self.axis] for shape in shapes)
        return (*shapes[0][: self.axis], length, *shapes[0][self.axis + 1 :])

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        weight = with_rank(weight, len(site.shape))
        if weight.shape[self.axis] == 1:
            return [weight] * len(site.shapes)
        return weight.split([shape[self.axis] for shape in site.shapes], self.axis)

    def image(self, site: Site) -> Box:
        if any(box.lo.numel() > 1 for box in site.boxes):
            return super().image(site)
        lengths = torch.tensor([shape[self.axis] for shape in site.shapes])
        ends = torch.tensor([[box.lo.item(), box.hi.item()] for box in site.boxes], dtype=torch.float64)
        lo, hi = ends.repeat_interleave(lengths, 0).T.reshape(2, -1, *[1] * (len(site.shape) - self.axis - 1))
        return Box(lo, hi)
