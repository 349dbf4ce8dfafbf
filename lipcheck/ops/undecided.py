"""Stored layers that have several readings, each bounded for them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.graph import ConvGeometry
from lipcheck.ops.assumed import SizeFree
from lipcheck.ops.base import Site
from lipcheck.rounding import Number, root, times

WHICH_SIDE = "The stored matrices fit both W x and x W. Say which with --side Wx or --side xW."


@dataclass(frozen=True, eq=False)
class Padded(SizeFree):
    """A kernel after padding that makes c copies of an entry: |P x| <= c^(1/p) |x| in the p-norm."""

    geometry: ConvGeometry

    @property
    def _copies(self) -> int:
        return math.prod(1 + sum(amounts) for amounts in self.geometry.padding)

    def gains(self, site: Site) -> Sequence[Number]:
        return [times(gain, root(self._copies)) for gain in super().gains(site)]

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor]:
        return [pulled * self._copies for pulled in super().pull_abs(site, weight)]


@dataclass(frozen=True, eq=False)
class EitherSide(SizeFree):
    """W x or x W, which have the same l2 norm."""

    def run(self, *inputs: Tensor) -> Tensor:
        raise ModelError(WHICH_SIDE)
