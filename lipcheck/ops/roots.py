"""The root of a non-negative sum of squares: l2 pooling, hypot and smooth absolute values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from lipcheck.graph import Const, Graph, Node, Shape, StoredLayer, Value
from lipcheck.graph.box import TINY, Box, exact
from lipcheck.ops.base import Linear, Op, Site, largest, transposed
from lipcheck.ops.entrywise import Affine, Diagonal
from lipcheck.ops.layers import Weighted
from lipcheck.ops.pooling import Resample, Sum
from lipcheck.rounding import Number, error_of, root

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


@dataclass(frozen=True, eq=False)
class RootOfSquares(Op):
    """y_k = sqrt(c_k + sum of w_kj x_j^2) with w, c >= 0, a Euclidean length of a linear map of the inputs.

    By Cauchy and Schwarz, dy_k^2 <= (1 - c_k / y_k^2) sum of w_kj dx_j^2, for the largest y_k on the way.
    """

    total: Graph
    """Maps the squares of the inputs to y^2, by affine nodes with no negative entry."""
    kind = "pool"
    label = "root_of_squares"
    orthogonal = True

    def run(self, *inputs: Tensor) -> Tensor:
        (total,) = self.total.run(*(x * x for x in inputs))
        # At 0 the root's own derivative would make a gradient NaN.
        return total.where(total != 0, 1.0).sqrt().where(total != 0, 0.0)

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.total.outputs[0].shape

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        live = {value: to.power(x, 2) for value, x in zip(self.total.inputs, inputs, strict=True)}
        for node in self.total.nodes:
            live[node.output] = node.op.lower(to, *(live[value] for value in node.inputs))
        return to.power(live[self.total.outputs[0]], 0.5)

    @property
    def layers(self) -> list[StoredLayer]:
        """The dense and convolution layers that weigh the squares, for the table of layers."""
        return [
            StoredLayer(
                node.name, op.label, op.weight.shape, op.weight.tensor.clone, getattr(op, "geometry", None)
            )
            for node in self.total.nodes
            if isinstance(op := node.op, Weighted)
        ]

    @property
    def _error(self) -> float:
        """No term is negative, so every sum has a small relative error."""
        return error_of(sum(8 + _terms(node) for node in self.total.nodes) + 8)

    def _weigh(self, *squares: Tensor) -> Tensor:
        """w times the squares."""
        live: dict[Value, Tensor] = dict(zip(self.total.inputs, squares, strict=True))
        for node in self.total.nodes:
            live[node.output] = cast(Linear, node.op).run_linear(*(live[value] for value in node.inputs))
        return live[self.total.outputs[0]]

    def _totals(self, site: Site, sizes: Sequence[Tensor], overflow: float) -> Tensor:
        spread = [size.square().expand(shape) for size, shape in zip(sizes, site.shapes, strict=True)]
        return self.total.run(*spread)[0].nan_to_num(overflow, overflow)

    def _constant(self, site: Site) -> Tensor:
        return self._totals(site, [exact(0.0)] * len(site.shapes), 0.0)

    def _shares(self, site: Site) -> Tensor:
        """At least 1 - c / y^2."""
        if all(box.says_nothing for box in site.boxes):
            return exact(1.0)
        return (1 + 4 * self._error - self._constant(site) / self.image(site).hi.square()).clamp(max=1.0)

    def pull_squares(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        pulled = transposed(self._weigh, site.shapes, weight * self._shares(site))
        return [each * (1 + self._error) for each in pulled]

    def gains(self, site: Site) -> Sequence[Number]:
        return [root(largest(each)) for each in self.pull_squares(site, exact(1.0))]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        """On a range, also |dy_k / dx_j| = w_kj |x_j| / y_k."""
        length = (self._shares(site) * self._weigh(*(r * r for r in radii)) * (1 + self._error) + TINY).sqrt()
        sizes = [box.magnitude * radius for box, radius in zip(site.boxes, radii, strict=True)]
        return length.fmin((self._weigh(*sizes) + TINY) * (1 + self._error) / self.image(site).lo)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        """|dy_k / dx_j| <= sqrt(w_kj), and the sum of v_k sqrt(w_kj) is at most sqrt(n_j sum of v_k^2 w_kj).

        n_j counts the outputs that read x_j.
        """
        counting = replace(self, total=replace(self.total, nodes=tuple(map(_support, self.total.nodes))))
        readers = transposed(counting._weigh, site.shapes, exact(1.0))
        pulled = self.pull_squares(site, weight * weight)
        local = transposed(self._weigh, site.shapes, weight * (1 + self._error) / self.image(site).lo)
        return [
            (count * each + TINY).sqrt().fmin(box.magnitude * slope + TINY)
            for count, each, box, slope in zip(readers, pulled, site.boxes, local, strict=True)
        ]

    def image(self, site: Site) -> Box:
        lo = self._totals(site, [box.least_magnitude for box in site.boxes], 0.0)
        hi = self._totals(site, [box.magnitude for box in site.boxes], torch.inf)
        lo, hi = (lo * (1 - self._error) - TINY).clamp(min=0), hi * (1 + self._error) + TINY
        return Box.of(lo.min().sqrt(), torch.inf) if hi.isinf().all() else Box.of(lo.sqrt(), hi.sqrt())


def _terms(node: Node) -> int:
    """At least the terms in one entry of the node's result, or of its transpose's."""
    return 1 if isinstance(node.op, Diagonal) else node.output.size + sum(value.size for value in node.inputs)


def _support(node: Node) -> Node:
    """The node with 1 in place of each entry that is not 0."""
    op = node.op
    if isinstance(op, Diagonal):
        op = Affine()
    elif isinstance(op, Sum):
        op = replace(op, mean=False)
    elif isinstance(op, Resample):
        op = replace(op, axes={axis: taps.support() for axis, taps in op.axes.items()})
    elif isinstance(op, Weighted):
        op = replace(op, weight=Const(op.weight.tensor != 0))
    return replace(node, op=op)
