"""Keeps the rows of one backward bound as patches, for as long as convolutions leave them small."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lipcheck.graph.linear import LinearOperator
from lipcheck.graph.patches import ReceptiveField


class Patches:
    """Each row is for one `entry` (regions, rows, 1). In a variable without a window, rows are whole."""

    def __init__(self, windows: Mapping[int, ReceptiveField], entry: Tensor | None) -> None:
        self.windows, self._entries = windows, dict[ReceptiveField, tuple[Tensor, Tensor]]()
        if windows and entry is not None:
            rest, places = entry[..., 0], []
            for size in reversed(windows[max(windows)].shape[2:]):
                places.append(rest % size)
                rest = rest // size
            self.channel, self.places = rest[..., None], tuple(places[::-1])

    def first(self, variable: int, weights: Tensor) -> Tensor:
        rows = weights.new_zeros(*weights.shape[:2], self.windows[variable].size)
        return rows.scatter(2, self.channel.expand_as(weights), weights)

    def index(self, variable: int) -> Tensor | None:
        return self._of(self.windows[variable])[0] if variable in self.windows else None

    def _of(self, window: ReceptiveField) -> tuple[Tensor, Tensor]:
        if window not in self._entries:
            self._entries[window] = window.entries(self.places)
        return self._entries[window]

    def _whole(self, rows: Tensor, window: ReceptiveField) -> Tensor:
        whole = rows.new_zeros(*rows.shape[:2], math.prod(window.shape))
        return whole.scatter_add_(2, self._of(window)[0].expand_as(rows), rows)

    def pulled(self, operator: LinearOperator, c: Tensor, variable: int, source: int) -> Tensor:
        """c T, from the variable's form of rows to the source's."""
        if (window := self.windows.get(variable)) is None:
            return operator.adjoint(c)
        if (grown := operator.window_behind(window)) is None:
            return operator.adjoint(self._whole(c, window))
        g = operator.adjoint_of_patches(c, window, self._of(window)[0])
        if grown != window:
            g = torch.where(self._of(grown)[1], g.unflatten(2, (grown.shape[1], -1)), 0.0).flatten(2)
        return grown.padded(g, self.windows[source]) if source in self.windows else self._whole(g, grown)
