"""The l-infinity and l1 bounds of `lipcheck.proof.absolute`, with gradients for the weights."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from functools import partial

import torch
from torch import Tensor

from lipcheck.graph import Node, Op, Unproved, Value
from lipcheck.graph.constants import Constants, op_with
from lipcheck.ops import Linear, MaxPool, Resample
from lipcheck.ops.implicit.looped import Looped
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import LINF, Norm
from lipcheck.training.enclosure import soft_max
from lipcheck.training.plans import slopes_anywhere


class EntrywiseBound:
    """Works in float64 on the CPU, as the operators' rules do."""

    def __init__(self, layerwise: Layerwise, norm: Norm) -> None:
        self.layerwise, self.graph, self.norm = layerwise, layerwise.graph, norm
        self.slopes = {node: box.magnitude for node in self.graph.nodes if (box := slopes_anywhere(node))}

    def __call__(self, constants: Constants) -> Tensor:
        """The logarithm of the bound. Raises Unproved where only the l2 bound follows a loop."""
        sums = self._row_sums(constants) if self.norm is LINF else self._column_sums(constants)
        return (soft_max(torch.cat([each.flatten() for each in sums])) + 1e-300).log()

    def _row_sums(self, constants: Constants) -> list[Tensor]:
        radii = {value: _ones(value) for value in self.graph.inputs}
        for node in self.graph.nodes:
            pushed = self._push(node, op_with(node.op, constants), [radii[value] for value in node.inputs])
            radii[node.output] = pushed.expand(node.output.shape)
        return [radii[value] for value in self.graph.outputs]

    def _column_sums(self, constants: Constants) -> list[Tensor]:
        weights = {value: _ones(value) * self.graph.outputs.count(value) for value in self.graph.outputs}
        for node in reversed(self.graph.nodes):
            shares = self._pull(node, op_with(node.op, constants), weights[node.output])
            for value, share in zip(node.inputs, shares, strict=True):
                weights[value] = weights.get(value, 0) + share.expand(value.shape)
        return [weights[value] for value in self.graph.inputs if value in weights]

    def _push(self, node: Node, op: Op, radii: Sequence[Tensor]) -> Tensor:
        if node in self.slopes:
            return self.slopes[node] * radii[0]
        if radii and (pushed := op.push_abs(self.layerwise.site(node), *radii)) is not None:
            return pushed
        terms = zip(self._gains(node, op), radii, strict=True)
        return sum(
            (float(gain) * radius.norm() for gain, radius in terms), torch.zeros((), dtype=torch.float64)
        )

    def _pull(self, node: Node, op: Op, weight: Tensor) -> Sequence[Tensor]:
        site = self.layerwise.site(node)
        if node in self.slopes:
            return [self.slopes[node] * weight]
        if isinstance(op, MaxPool):
            op = Resample({axis: taps.support() for axis, taps in op.axes.items()}, op.label)
        if isinstance(op, Linear):  # Its own `pull_abs` keeps no gradients.
            image, transposed = torch.func.vjp(partial(op.push_abs, site), *map(_ones, node.inputs))  # type: ignore[misc]
            return transposed(weight.expand(image.shape))
        return op.pull_abs(site, weight) or [float(gain) * weight.norm() for gain in self._gains(node, op)]

    def _gains(self, node: Node, op: Op) -> Sequence[Decimal]:
        """Those of a loop whose weights have moved are out of date."""
        if isinstance(op, Looped) and op is not node.op:
            raise Unproved
        return self.layerwise.gains(node)


def _ones(value: Value) -> Tensor:
    return torch.ones(value.shape, dtype=torch.float64)
