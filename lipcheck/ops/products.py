"""The matrix product of two activations, as in dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from lipcheck.graph import Shape
from lipcheck.graph.box import EVERYTHING, TINY, Box, around
from lipcheck.ops.base import Op, Site, finite, largest, transposed
from lipcheck.ops.vector import length
from lipcheck.rounding import Number, error_of, times

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable

_REASON = "a matrix product of two activations, as in attention, has no constant unless both are bounded"


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """Y = A B for equal batch shapes, so |dY| <= sup|B| |dA| + sup|A| |dB|.

    Each supremum of a spectral norm is at most the Frobenius norm of the box's magnitudes.
    """

    kind = "product"
    label = "matmul"

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ inputs[1]

    def shape_for(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], shapes[1][-1])

    def _magnitudes(self, site: Site) -> list[Tensor]:
        return [
            finite(box.magnitude, _REASON).expand(shape)
            for box, shape in zip(site.boxes, site.shapes, strict=True)
        ]

    def gains(self, site: Site) -> Sequence[Number]:
        def frobenius(size: Tensor) -> Number:
            longest = largest(finite(length(size, (-2, -1)), _REASON))
            return times(longest and longest + TINY, 1 + error_of(math.prod(size.shape[-2:]) + 4))

        return [frobenius(size) for size in reversed(self._magnitudes(site))]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        left, right = self._magnitudes(site)
        return radii[0] @ right + left @ radii[1]

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return transposed(lambda *radii: self.push_abs(site, *radii), site.shapes, weight)

    def image(self, site: Site) -> Box:
        if not all(box.is_finite for box in site.boxes):
            return EVERYTHING
        (a, a_radius), (b, b_radius) = (
            box.centred(shape) for box, shape in zip(site.boxes, site.shapes, strict=True)
        )
        error = error_of(site.shape[-1] + 4)
        reach = a.abs() @ (b_radius + error * b.abs()) + a_radius @ (b.abs() + b_radius)
        return around(a @ b, reach * (1 + error))

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        """Y_ij is the sum over k of A_ik B_kj."""
        a, b = inputs
        shape = (*a.shape, b.shape[-1])
        left = to.broadcast(to.move(lambda x: x.unsqueeze(-1), a), shape)
        right = to.broadcast(to.move(lambda x: x.unsqueeze(-3), b), shape)
        return to.move(lambda x: x.squeeze(-2), to.total(to.product(left, right), (len(shape) - 2,)))
