"""Polygons around the graph of a function of one variable, and the lines that they lie between."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Polygon:
    """Each pair (x, y) lies between two chains of segments, through (x, low) and through (x, high).

    The tensors are (vertices, regions, entries), and x ascends along the first axis.
    """

    x: Tensor
    low: Tensor
    high: Tensor

    def at(self, columns: Tensor) -> Polygon:
        """With a new axis for rows, before the entries."""
        index = columns.expand(len(self.x), -1, -1)
        return Polygon(*(each.gather(2, index)[:, :, None] for each in (self.x, self.low, self.high)))

    def slopes(self) -> tuple[Tensor, Tensor]:
        """Of the lines below and above that come closest at the middle, and so leave the least area."""
        left, right = torch.triu_indices(len(self.x), len(self.x), 1).to(self.x.device)
        middle, start, end = self.x[0] / 2 + self.x[-1] / 2, self.x[left], self.x[right]
        spans = (start <= middle) & (middle < end)

        def closest(y: Tensor) -> Tensor:
            chords = (y[right] - y[left]) / (end - start)
            heights = (y[left] + chords * (middle - start)).where(spans, math.inf)
            return chords.gather(0, heights.min(0, keepdim=True).indices)[0].nan_to_num(0.0, 0.0, 0.0)

        return closest(self.low), -closest(-self.high)

    def least(self, c: Tensor, g: Tensor) -> Tensor:
        """The least of c y - g x at each vertex, for coefficients (regions, rows, entries)."""
        middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        return c * middle - c.abs() * half - g * self.x
