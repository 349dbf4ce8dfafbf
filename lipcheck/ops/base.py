"""Affine operators, and the small helpers that rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Shape
from lipcheck.graph.box import Box
from lipcheck.graph.linear import LinearOperator, Traced
from lipcheck.graph.op import NoBound, Obstacle, Op, Site
from lipcheck.ops.stencil import Stencil

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable

__all__ = ["NoBound", "Obstacle", "Op", "Site"]

NEEDS_RANGE = "its slope grows without limit on its inputs' range"


class Linear(Op):
    """An affine operator: its differences follow one matrix, whatever the input."""

    def run_linear(self, *inputs: Tensor) -> Tensor:
        """The operator without its constant term."""
        return self.run(*inputs)

    def stencil(self, shape: Shape, rank: int) -> Stencil | None:
        """The operator as a filter over the last `rank` axes of its input, if it is one."""
        return None

    def divisor(self, shape: Shape, axes: set[int]) -> int | None:
        """n, if the operator is the sum over just these axes, divided by n."""
        return None

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        """The matrix of absolute values, applied. Operators with negative entries override this."""
        return self.run_linear(*radii)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return transposed(lambda *radii: self.push_abs(site, *radii), site.shapes, weight)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.affine(self, *inputs)

    def constant_term(self, site: Site) -> Box | None:
        """Holds the constant term, for a site whose boxes hold only 0. None if it is exactly 0."""
        at_zero = self.run(*(torch.zeros(shape, dtype=torch.float64) for shape in site.shapes))
        return self.image(site) if at_zero.any() else None

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        """The matrix of each input. Tracing serves every operator, and an override is only quicker."""
        return [each.stored(device, budget.TRACED_ENTRIES) for each in self.traced(site)]

    def traced(self, site: Site) -> list[Traced]:
        def alone(fn: Callable[..., Tensor], place: int, x: Tensor) -> Tensor:
            return fn(*(x if i == place else x.new_zeros(shape) for i, shape in enumerate(site.shapes)))

        products, run_abs = self.multiplications(site.shapes, site.output_shape), partial(self.push_abs, site)
        return [
            Traced(
                (shape, site.output_shape),
                products,
                partial(alone, self.run_linear, i),
                partial(alone, run_abs, i),
            )
            for i, shape in enumerate(site.shapes)
        ]


def transposed(linear: Callable[..., Tensor], shapes: Sequence[Shape], vector: Tensor) -> Sequence[Tensor]:
    """The transpose of a linear map, applied to a vector that broadcasts to the map's output."""
    with torch.enable_grad():
        probes = [torch.zeros(shape, dtype=vector.dtype, requires_grad=True) for shape in shapes]
        pairing = (linear(*probes) * vector).sum()
        if not pairing.requires_grad:
            return [probe.detach() for probe in probes]
        return torch.autograd.grad(pairing, probes, allow_unused=True, materialize_grads=True)


def largest(tensor: Tensor) -> float:
    return tensor.max().item() if tensor.numel() else 0.0


def finite(bound: Tensor, reason: str = NEEDS_RANGE) -> Tensor:
    if not bound.isfinite().all():
        raise NoBound("unbounded", reason, range_helps=True)
    return bound


def count(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor.reshape((1,) * (rank - tensor.dim()) + tuple(tensor.shape))


def largest_along(weight: Tensor, rank: int, axis: int) -> Tensor:
    """For each index of one axis, the largest weight; a single number if they broadcast along it."""
    weight = with_rank(weight, rank).movedim(axis, 0)
    return weight.reshape(len(weight), -1).amax(1)
