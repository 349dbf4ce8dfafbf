"""Operators that divide a vector by its own size. Any learned scale and shift is a node of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph.box import EVERYTHING, Box, Shape, exact
from lipcheck.graph.op import Expansion, Near
from lipcheck.ops import activations
from lipcheck.ops.base import Site, count, finite, largest
from lipcheck.ops.vector import AlongAxes, Length, length
from lipcheck.rounding import Number, error_of

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


@dataclass(frozen=True, eq=False)
class _AroundSphere(Expansion):
    """J = (P - u u') / s, for each vector."""

    gain: Tensor
    error: Tensor
    unit: Tensor
    inverse: Tensor
    curvature: Tensor
    axes: tuple[int, ...]
    is_centred: bool

    def adjoint(self, c: Tensor) -> Tensor:
        c = c.view_as(self.unit)
        projected = c - c.mean(self.axes, keepdim=True) if self.is_centred else c
        return (
            (projected - self.unit * (self.unit * c).sum(self.axes, keepdim=True)) * self.inverse
        ).flatten(1)

    def bend(self, c: Tensor) -> Tensor:
        sizes = torch.linalg.vector_norm(c.view_as(self.unit), dim=self.axes, keepdim=True) + 1e-150
        return (sizes * self.curvature).flatten(1).amax(1, keepdim=True)

    def map(self, fn: Callable[[Tensor], Tensor]) -> Expansion:
        gain, error, unit, inverse, curvature = map(
            fn, (self.gain, self.error, self.unit, self.inverse, self.curvature)
        )
        return _AroundSphere(gain, error, unit, inverse, curvature, self.axes, self.is_centred)


@dataclass(frozen=True, eq=False)
class Normalizing(AlongAxes):
    """y = P x / s(x), whose Jacobian is a symmetric matrix with eigenvalues in [0, 1], over s(x)."""

    eps: float
    kind = "norm"

    def least_divisor(self, site: Site) -> Tensor:
        raise NotImplementedError

    def _less_mean(self, x: Tensor) -> Tensor:
        """The second pass removes what the rounding of a large mean leaves behind."""
        x = x - x.mean(self.axes, keepdim=True)
        return x - x.detach().mean(self.axes, keepdim=True)

    def _steepness(self, site: Site) -> Tensor:
        reason = "it divides by a length that can be 0"
        return finite((1 + error_of(4)) / self.least_divisor(site), reason)

    def _least_length(self, site: Site, *, centred: bool) -> Tensor:
        """A projection P takes no two points further apart, so |P x| >= |P centre| - radius in a ball."""
        least = self._least_in_box(site.box, site.shape, centred=centred)
        if site.near is None:
            return least
        spare = self._least_in_box(site.near.centre, site.shape, centred=centred) - site.near.radius
        return least.fmax(spare * (1 - error_of(1)))

    def _least_in_box(self, box: Box, shape: Shape, *, centred: bool) -> Tensor:
        """With P, that of the ball around the box. Without it, the box's distance from 0."""
        if not box.is_finite and (centred or box.says_nothing):
            return exact(0.0)
        error = error_of(count(shape, self.axes) + 8)
        if not centred:
            return length(box.least_magnitude.expand(shape), self.axes) * (1 - error)
        centre, radius = box.centred(shape)
        spread = length(centre - centre.mean(self.axes, keepdim=True), self.axes)
        lost = length(radius, self.axes) * (1 + error) + 2 * error * length(centre, self.axes)
        return (spread - lost).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)

    def _sphere(self, shape: Shape) -> tuple[int, bool]:
        """The square of the length that y is scaled to, and whether P removes the mean."""
        raise NotImplementedError

    def _is_smooth(self, least_divisor: Tensor) -> Tensor:
        return least_divisor > 0

    def expansion(self, near: Near) -> Expansion:
        """y is part of sqrt(n) v / |v|, where |v| = sqrt(n) s.

        The second derivative of v / |v| along a unit vector has a length of at most 2 / (sqrt(3) |v|^2).
        """
        op, x = replace(self, axes=tuple(axis + 1 for axis in self.axes)), near.centre.lo
        site, (squares, is_centred) = Site((x.shape,), (EVERYTHING,), x.shape, near=near), op._sphere(x.shape)
        least, at_centre = op.least_divisor(site), op.least_divisor(Site((x.shape,), (near.centre,), x.shape))
        error = error_of(8 * count(x.shape, op.axes) + 64)
        gain = ((1 + error) / least).flatten(1).amax(1, keepdim=True)
        curvature = ((1 + error) / math.sqrt(3 * squares) / least.square()).where(
            op._is_smooth(least), math.inf
        )
        lost = 8 * error * gain * (1 + gain * length(x.flatten(1), (1,)))
        return _AroundSphere(
            gain, lost, op.run(x) / math.sqrt(squares), 1 / at_centre, curvature, op.axes, is_centred
        )

    def gains(self, site: Site) -> Sequence[Number]:
        return [largest(self._steepness(site))]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        return self._steepness(site) * length(radii[0], self.axes)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [self.push_abs(site, weight)]


@dataclass(frozen=True, eq=False)
class Standardize(Normalizing):
    """P x / sqrt(mean((P x)^2) + eps), where P removes the mean if `centred`. The gain is <= 1 / sqrt(eps).

    LayerNorm, GroupNorm, InstanceNorm and BatchNorm on batch statistics are centred; RMSNorm is not.
    """

    centred: bool
    label: str

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.centred:
            x = self._less_mean(x)
        return x * (x.square().mean(self.axes, keepdim=True) + self.eps).rsqrt()

    def least_divisor(self, site: Site) -> Tensor:
        deviation = self._least_length(site, centred=self.centred) / math.sqrt(count(site.shape, self.axes))
        return deviation.hypot(exact(self.eps).sqrt())

    def _sphere(self, shape: Shape) -> tuple[int, bool]:
        return count(shape, self.axes), self.centred

    def image(self, site: Site) -> Box:
        """The squares of y sum to less than n, and to less than n - 1 in one entry if y sums to 0."""
        limit = math.sqrt(count(site.shape, self.axes) - self.centred)
        if not site.box.is_finite:
            return Box.of(-limit, limit).widened()
        box = site.box
        if self.centred:
            sums = box.widened(error_of(count(site.shape, self.axes)))
            means = sums.through(lambda x: x.mean(self.axes, keepdim=True), site.shape)
            box = box + Box(-means.hi, -means.lo)
        entries = count(site.shape, self.axes)
        deviation = length(box.magnitude.expand(site.shape), self.axes) / math.sqrt(entries)
        inverse = Box.of(1 / deviation.hypot(exact(self.eps).sqrt()), 1 / self.least_divisor(site))
        return (box * inverse.widened(error_of(entries + 16))).within(-limit, limit).widened()

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        x = to.less_mean(inputs[0], self.axes) if self.centred else inputs[0]
        variance = to.shifted(to.squares(x, self.axes, mean=True), self.eps)
        return to.product(x, to.broadcast(to.power(variance, -0.5), x.shape))


@dataclass(frozen=True, eq=False)
class UnitLength(Normalizing):
    """x / max(|x|, eps), whose gain is at most 1 / eps. Without an eps, 0 goes to 0."""

    label = "normalize"

    def run(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        divisor = torch.linalg.vector_norm(x, dim=self.axes, keepdim=True).clamp(min=self.eps)
        return x / divisor.where(divisor > 0, 1.0)

    def least_divisor(self, site: Site) -> Tensor:
        return self._least_length(site, centred=False).clamp(min=self.eps)

    def image(self, site: Site) -> Box:
        if not site.box.is_finite:
            return Box.of(-1.0, 1.0)
        most = length(site.box.magnitude.expand(site.shape), self.axes).clamp(min=self.eps)
        inverse = Box.of(1 / most, 1 / self.least_divisor(site)).widened(
            error_of(count(site.shape, self.axes) + 16)
        )
        return (site.box * inverse).within(-1.0, 1.0)

    def _sphere(self, shape: Shape) -> tuple[int, bool]:
        return 1, False

    def _is_smooth(self, least_divisor: Tensor) -> Tensor:
        return least_divisor > self.eps

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        (x,) = inputs
        divisor = to.elementwise(activations.clip(self.eps), Length(self.axes).lower(to, x))
        return to.product(x, to.broadcast(to.power(divisor, -1), x.shape))
