"""Operators whose every output entry depends on the same entry of each input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph import Const
from lipcheck.graph.box import Box, exact
from lipcheck.graph.linear import IDENTITY, LinearOperator, Scaling
from lipcheck.ops.base import Linear, Op, Site, finite, largest
from lipcheck.ops.curves import Curve
from lipcheck.rounding import Number, error_of

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


class Entrywise(Op):
    """|dy| <= sum of factor_i |dx_i|, entry by entry, which gives the rule for every norm."""

    def factors(self, site: Site) -> Sequence[Tensor]:
        raise NotImplementedError

    def gains(self, site: Site) -> Sequence[Number]:
        return [largest(factor) for factor in self.factors(site)]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return reduce(torch.add, map(torch.mul, self.factors(site), radii))

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [factor * weight for factor in self.factors(site)]


class Diagonal(Entrywise, Linear):
    """y = slope * x + offset, so |dy| = |slope| |dx| entry by entry."""

    def for_stacks(self) -> Callable[[Tensor], Tensor]:
        return self.run

    @property
    def slope(self) -> Tensor:
        """In float64, within a relative `error` of the real one."""
        raise NotImplementedError

    @property
    def error(self) -> float:
        raise NotImplementedError

    def run_linear(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * self.slope.to(inputs[0])

    def factors(self, site: Site) -> Sequence[Tensor]:
        return [self.slope.abs() * (1 + self.error)]

    def slopes(self) -> Box:
        slopes = Box.of(self.slope, self.slope)
        return slopes.widened(self.error) if self.error else slopes

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        slopes = self.slope.expand(site.shape).flatten()
        return [
            IDENTITY
            if (slopes == 1).all() and not self.error
            else Scaling(slopes.to(device), bool(self.error))
        ]


def point(const: Const | None, default: float) -> Box:
    value = const.tensor if const else default
    return Box.of(value, value)


@dataclass(frozen=True, eq=False)
class Affine(Diagonal):
    """y = scale * x + shift. Either may be absent, and both broadcast to the shape of x."""

    scale: Const | None = None
    shift: Const | None = None
    rounded: bool = False
    """Whether the scale was computed, as a reciprocal is, and so may be off by a rounding."""
    kind = "affine"

    @property
    def label(self) -> str:  # type: ignore[override]
        return "scale" if self.scale else "shift"

    @property
    def slope(self) -> Tensor:
        return exact(self.scale.tensor if self.scale else 1.0)

    @property
    def error(self) -> float:
        return error_of(1) * self.rounded

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        scaled = self.run_linear(x) if self.scale else x
        return scaled + self.shift.tensor.to(x) if self.shift else scaled

    def image(self, site: Site) -> Box:
        box = site.box * self.slopes() if self.scale else site.box
        if self.shift is None:
            return box
        # A mask of -inf is the only infinite shift. Whatever reads it must hold for any value.
        return box + point(self.shift, 0.0)

    def constant_term(self, site: Site) -> Box | None:
        return point(self.shift, 0.0) if self.shift and self.shift.tensor.any() else None


@dataclass(frozen=True, eq=False)
class BatchNorm(Diagonal):
    """y = gamma (x - mean) / sqrt(var + eps) + beta with stored statistics, shaped to broadcast to x."""

    gamma: Const | None
    beta: Const | None
    mean: Const
    var: Const
    eps: float
    kind = "norm"
    label = "batch_norm"

    @cached_property
    def slope(self) -> Tensor:
        return exact(self.gamma.tensor if self.gamma else 1.0) / (exact(self.var.tensor) + self.eps).sqrt()

    @property
    def error(self) -> float:
        return error_of(3)

    @cached_property
    def _offset(self) -> Tensor:
        return exact(self.beta.tensor if self.beta else 0.0) - exact(self.mean.tensor) * self.slope

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return torch.addcmul(self._offset.to(x), x, self.slope.to(x))

    def image(self, site: Site) -> Box:
        return (site.box + point(self.mean.map(torch.neg), 0.0)) * self.slopes() + point(self.beta, 0.0)

    def constant_term(self, site: Site) -> Box:
        """It is computed, so a 0 may be rounding."""
        return self.image(site)


@dataclass(frozen=True, eq=False)
class Activation(Entrywise):
    """y = f(x). Every secant slope lies in the hull of f' over the input's box."""

    curve: Curve
    kind = "activation"
    is_settled_by_signs = True

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.curve.name

    def run(self, *inputs: Tensor) -> Tensor:
        return self.curve.fn(inputs[0])

    def for_stacks(self) -> Callable[[Tensor], Tensor]:
        return self.run

    def run_error(self, output: Tensor, *inputs: Tensor) -> Tensor:
        return super().run_error(output) + self.curve.cancellation(inputs[0])

    def slopes(self, site: Site) -> Box:
        return self.curve.slopes(site.box)

    def factors(self, site: Site) -> Sequence[Tensor]:
        return [finite(self.slopes(site).magnitude)]

    def image(self, site: Site) -> Box:
        return self.curve.values(site.box)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.elementwise(self.curve, *inputs)


@dataclass(frozen=True, eq=False)
class Add(Entrywise, Linear):
    """y = a + b or a - b, so |dy| <= |da| + |db|."""

    subtract: bool = False
    kind = "join"

    @property
    def label(self) -> str:  # type: ignore[override]
        return "sub" if self.subtract else "add"

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0] - inputs[1] if self.subtract else inputs[0] + inputs[1]

    def factors(self, site: Site) -> Sequence[Tensor]:
        return [exact(1.0), exact(1.0)]

    def image(self, site: Site) -> Box:
        a, b = site.boxes
        return a + (Box(-b.hi, -b.lo) if self.subtract else b)

    def operators(self, site: Site, device: str) -> Sequence[LinearOperator]:
        minus = torch.full((math.prod(site.shape),), -1.0, dtype=torch.float64, device=device)
        return [IDENTITY, Scaling(minus) if self.subtract else IDENTITY]


@dataclass(frozen=True, eq=False)
class Extremum(Entrywise):
    """y = max(a, b) or min(a, b), so |dy| <= max(|da|, |db|) and dy^2 <= da^2 + db^2 in each entry."""

    label: str
    kind = "join"
    orthogonal = selects = is_monotone = True

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.maximum(*inputs) if self.label == "max" else torch.minimum(*inputs)

    def factors(self, site: Site) -> Sequence[Tensor]:
        return [exact(1.0), exact(1.0)]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return torch.maximum(*radii)

    def image(self, site: Site) -> Box:
        a, b = site.boxes
        return Box(self.run(a.lo, b.lo), self.run(a.hi, b.hi))

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.larger(*inputs) if self.label == "max" else to.smaller(*inputs)


@dataclass(frozen=True, eq=False)
class Mul(Entrywise):
    """y = a b, so |dy| <= sup|b| |da| + sup|a| |db| in each entry."""

    kind = "product"
    label = "mul"

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def factors(self, site: Site) -> Sequence[Tensor]:
        reason = "a product of two activations has no constant unless both are bounded"
        return [finite(box.magnitude, reason) for box in reversed(site.boxes)]

    def image(self, site: Site) -> Box:
        return site.boxes[0] * site.boxes[1]

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.product(*inputs)
