"""Nonlinear operators on whole vectors: softmax and its relatives, sorting and lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph import Shape
from lipcheck.graph.box import TINY, Box, exact
from lipcheck.ops import activations
from lipcheck.ops.base import Op, Site, count, largest, reduced
from lipcheck.rounding import Number, error_of, root

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


def length(x: Tensor, axes: Sequence[int], order: float = 2) -> Tensor:
    """The length along the axes, scaled first so that the powers neither overflow nor vanish."""
    scale = x.abs().amax(tuple(axes), keepdim=True)
    ordinary = (scale > 0) & scale.isfinite()
    return (scale * torch.linalg.vector_norm(x / scale, order, tuple(axes), True)).where(ordinary, scale)


@dataclass(frozen=True, eq=False)
class AlongAxes(Op):
    """Acts on each vector that the axes span. The axes are non-negative and not empty."""

    axes: tuple[int, ...]
    kind = "activation"

    def peak(self, x: Tensor) -> Tensor:
        return x.amax(self.axes, keepdim=True)

    def log_sum_exp(self, x: Tensor) -> Tensor:
        return x.logsumexp(self.axes, keepdim=True)

    def log_softmax(self, x: Tensor) -> Tensor:
        # Next to a large peak, the logarithm of the sum would be rounded away.
        below_peak = x - self.peak(x).detach()
        return below_peak - self.log_sum_exp(below_peak)

    def log_sum_exp_over(self, site: Site) -> Box:
        box = site.box.through(self.log_sum_exp, site.shape)
        return box.widened(error_of(8), error_of(8 * count(site.shape, self.axes)))

    def log_probabilities(self, site: Site) -> Box:
        if site.box.says_nothing:
            return Box.of(-math.inf, 0.0)
        total = self.log_sum_exp_over(site)
        return (site.box + Box(-total.hi, -total.lo)).within(-math.inf, 0.0)


@dataclass(frozen=True, eq=False)
class Softmax(AlongAxes):
    """J = diag(p) - p p' is symmetric, so |J| <= its absolute row sums 2 p_i (1 - p_i) <= 1/2."""

    label = "softmax"

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x.softmax(self.axes[0]) if len(self.axes) == 1 else self.log_softmax(x).exp()

    def _variances(self, site: Site) -> Tensor:
        box = self.image(site)
        nearest_half = exact(0.5).clamp(box.lo, box.hi)
        return (nearest_half * (1 - nearest_half) * (1 + error_of(2))).clamp(max=0.25)

    def gains(self, site: Site) -> Sequence[Number]:
        return [2 * largest(self._variances(site))]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self._variances(site) * (radii[0] + self.peak(radii[0]))

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [self.push_abs(site, weight)]

    def image(self, site: Site) -> Box:
        logs = self.log_probabilities(site)
        return Box.of(logs.lo.exp(), logs.hi.exp()).widened(error_of(8), TINY).within(0.0, 1.0)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.elementwise(activations.EXP, LogSoftmax(self.axes).lower(to, *inputs))


@dataclass(frozen=True, eq=False)
class LogSoftmax(AlongAxes):
    """J = I - 1 p' is a projection, whose norm is that of 1 p': sqrt(n) |p| <= sqrt(n)."""

    label = "log_softmax"

    def run(self, *inputs: Tensor) -> Tensor:
        return self.log_softmax(inputs[0])

    def run_error(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """The sum under the logarithm is at least 1, and is rounded as such."""
        return self.precision * (output.abs() + 1)

    def gains(self, site: Site) -> Sequence[Number]:
        return [root(count(site.shape, self.axes))]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return radii[0] + self.peak(radii[0])

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        total = weight.sum(self.axes, keepdim=True) * (1 + error_of(count(site.shape, self.axes)))
        return [torch.maximum(weight, total - weight)]

    def image(self, site: Site) -> Box:
        return self.log_probabilities(site)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        (x,) = inputs
        return to.at_most(to.difference(x, to.broadcast(LogSumExp(self.axes).lower(to, x), x.shape)), 0.0)


@dataclass(frozen=True, eq=False)
class LogSumExp(AlongAxes):
    """The gradient is a probability vector, of length at most 1. The axes stay, with length 1."""

    kind = "pool"
    label = "log_sum_exp"
    is_monotone = True

    def run(self, *inputs: Tensor) -> Tensor:
        return self.log_sum_exp(inputs[0])

    def shape_for(self, *shapes: Shape) -> Shape:
        return reduced(shapes[0], self.axes)

    def gains(self, site: Site) -> Sequence[Number]:
        return [1.0]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self.peak(radii[0])

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [weight]

    def image(self, site: Site) -> Box:
        return self.log_sum_exp_over(site)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        (x,) = inputs
        for axis in self.axes:
            along = to.largest(to.move(lambda x, a=axis: x.movedim(a, -1), x), activations.softplus())
            x = to.move(lambda x, a=axis: x.unsqueeze(a), along)
        return x


@dataclass(frozen=True, eq=False)
class Length(LogSumExp):
    """| |a| - |b| | <= |a - b| for the l2 length. The axes stay, with length 1."""

    label = "l2_length"
    is_monotone = False

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.linalg.vector_norm(inputs[0], dim=self.axes, keepdim=True)

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return length(radii[0], self.axes)

    def image(self, site: Site) -> Box:
        sizes = Box(site.box.least_magnitude, site.box.magnitude)
        lengths = sizes.through(lambda x: length(x, self.axes), site.shape)
        return lengths.widened(error_of(count(site.shape, self.axes) + 4), TINY).within(0.0, math.inf)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        return to.power(to.squares(inputs[0], self.axes, mean=False), 0.5)


@dataclass(frozen=True, eq=False)
class Distance(Length):
    """The length of x - c, which a runtime may get as the root of |x|^2 - 2 x'c + |c|^2."""

    offset: float = 0.0
    """At least |c|, or infinite."""

    def terms(self, distance: Tensor) -> Tensor:
        """The sizes of those terms add up to at most (|x| + |c|)^2 <= (|x - c| + 2 |c|)^2."""
        return (distance + 2 * self.offset).square()


@dataclass(frozen=True, eq=False)
class PowerLength(AlongAxes):
    """| |a|_p - |b|_p | <= |a - b|_p <= max(1, n^(1/p - 1/2)) |a - b| for p > 1. The axes stay."""

    order: float
    kind = "pool"
    label = "lp_length"

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.linalg.vector_norm(inputs[0], self.order, self.axes, True)

    def shape_for(self, *shapes: Shape) -> Shape:
        return reduced(shapes[0], self.axes)

    def _error(self, site: Site) -> float:
        """The root undoes what the powers do to a rounding. The exponent 1 / p is rounded too."""
        return error_of(2 * count(site.shape, self.axes) + 16)

    def gains(self, site: Site) -> Sequence[Number]:
        power = count(site.shape, self.axes) ** (1 / self.order - 0.5)
        return [power * (1 + self._error(site)) if self.order < 2 else 1.0]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return length(radii[0], self.axes, self.order) * (1 + self._error(site))

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [weight]

    def image(self, site: Site) -> Box:
        sizes = Box(site.box.least_magnitude, site.box.magnitude)
        lengths = sizes.through(lambda x: length(x, self.axes, self.order), site.shape)
        return lengths.widened(self._error(site), TINY).within(0.0, math.inf)


@dataclass(frozen=True, eq=False)
class Sort(AlongAxes):
    """Continuous, with a permutation as its Jacobian, so its gain is 1 in every norm. One axis only."""

    descending: bool = False
    label = "sort"
    is_monotone = True

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sort(dim=self.axes[0], descending=self.descending).values

    def gains(self, site: Site) -> Sequence[Number]:
        return [1.0]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self.peak(radii[0])

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [self.peak(weight)]

    def image(self, site: Site) -> Box:
        return site.box if site.box.lo.numel() == 1 else site.box.through(self.run, site.shape)

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        (axis,) = self.axes
        x = to.sorted(to.move(lambda x: x.movedim(axis, -1), *inputs), descending=self.descending)
        return to.move(lambda x: x.movedim(-1, axis), x)
