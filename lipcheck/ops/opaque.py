"""Nodes that carry no bound, and nodes that need none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.graph import Const, Shape
from lipcheck.graph.box import Box
from lipcheck.ops.base import NoBound, Obstacle, Op, Site
from lipcheck.rounding import Number

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """An operator that jumps (`unbounded`) or that has no rule (`unsupported`). It may still run."""

    label: str
    status: Obstacle
    reason: str
    shape: Shape
    fn: Callable[..., Tensor] | None = None
    kind = "other"
    precision = 1e-6  # Borrowed implementations may compute in float32.

    def run(self, *inputs: Tensor) -> Tensor:
        if self.fn is None:
            raise ModelError(f"lipcheck cannot run the operator {self.label}. Use --until to stop before it.")
        result = self.fn(*inputs)
        return result.to(inputs[0]) if inputs else result

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.shape

    def gains(self, site: Site) -> Sequence[Number]:
        raise NoBound(self.status, self.reason)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A constant where the graph needs a value: an output, or the first state of a recurrent cell."""

    const: Const
    kind = "move"
    label = "constant"

    def run(self, *inputs: Tensor) -> Tensor:
        return self.const.tensor

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.const.shape

    def gains(self, site: Site) -> Sequence[Number]:
        return []

    def image(self, site: Site) -> Box:
        return Box.of(self.const.tensor, self.const.tensor)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.constant(self.const.tensor)
