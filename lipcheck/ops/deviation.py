"""Standardisation with eps outside the root, as ONNX's MeanVarianceNormalization has it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph.box import Box
from lipcheck.ops.base import Site, count
from lipcheck.ops.normalization import Normalizing

if TYPE_CHECKING:
    from lipcheck.ops.lowering import Lowering, Variable


@dataclass(frozen=True, eq=False)
class OverDeviation(Normalizing):
    """P x / (d + eps), where P removes the mean and d = |P x| / sqrt(n). The gain is at most 1 / eps.

    With u the unit vector along P x, the Jacobian is (P - u u' d / (d + eps)) / (d + eps).
    """

    label = "mean_variance_norm"

    def run(self, *inputs: Tensor) -> Tensor:
        centred = self._less_mean(inputs[0])
        length = torch.linalg.vector_norm(centred, dim=self.axes, keepdim=True)
        return centred / (length / math.sqrt(count(centred.shape, self.axes)) + self.eps)

    def least_divisor(self, site: Site) -> Tensor:
        return self._least_length(site, centred=True) / math.sqrt(count(site.shape, self.axes)) + self.eps

    def image(self, site: Site) -> Box:
        limit = math.sqrt(count(site.shape, self.axes))
        return Box.of(-limit, limit).widened()

    def lower(self, to: Lowering, *inputs: Variable) -> Variable:
        x = to.less_mean(inputs[0], self.axes)
        divisor = to.shifted(to.power(to.squares(x, self.axes, mean=True), 0.5), self.eps)
        return to.product(x, to.broadcast(to.power(divisor, -1), x.shape))
