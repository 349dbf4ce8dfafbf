"""Rows that are 0 outside a window of a feature map, and are stored as that window alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.graph.box import Shape


@dataclass(frozen=True)
class ReceptiveField:
    """All channels of a map of `shape`, at `extent` places from p * stride + start, for a row's own place p.

    It may reach past the edge of the map. A row is 0 there.
    """

    shape: Shape
    stride: tuple[int, ...]
    start: tuple[int, ...]
    extent: tuple[int, ...]

    @staticmethod
    def at_one_place(shape: Shape) -> ReceptiveField | None:
        axes = len(shape) - 2
        return (
            ReceptiveField(shape, (1,) * axes, (0,) * axes, (1,) * axes)
            if axes > 0 and shape[0] == 1
            else None
        )

    @property
    def size(self) -> int:
        return self.shape[1] * math.prod(self.extent)

    def behind(self, shape: Shape, stride: Shape, padding: Shape, spans: Shape) -> ReceptiveField:
        """What this window reads, through a convolution whose kernel covers `spans` places."""
        return ReceptiveField(
            shape,
            tuple(own * step for own, step in zip(self.stride, stride, strict=True)),
            tuple(own * step - pad for own, step, pad in zip(self.start, stride, padding, strict=True)),
            tuple((own - 1) * step + k for own, step, k in zip(self.extent, stride, spans, strict=True)),
        )

    def joined(self, other: ReceptiveField) -> ReceptiveField | None:
        if (self.shape, self.stride) != (other.shape, other.stride):
            return None
        start, stop = tuple(map(min, self.start, other.start)), map(max, self._stop, other._stop)
        return replace(self, start=start, extent=tuple(b - a for a, b in zip(start, stop, strict=True)))

    @property
    def _stop(self) -> Shape:
        return tuple(start + extent for start, extent in zip(self.start, self.extent, strict=True))

    def padded(self, rows: Tensor, to: ReceptiveField) -> Tensor:
        if to == self:
            return rows
        ends = zip(self.start, to.start, self._stop, to._stop, strict=True)
        amounts = [amount for a, b, c, d in reversed(list(ends)) for amount in (a - b, d - c)]
        return torch.nn.functional.pad(rows.unflatten(2, (-1, *self.extent)), amounts).flatten(2)

    def entries(self, places: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """For each row, where its window lies in the flat map, and which of its places are on the map."""
        index, inside = torch.zeros_like(places[0])[..., None], (places[0] >= 0)[..., None]
        for place, size, stride, start, extent in zip(
            places, self.shape[2:], self.stride, self.start, self.extent, strict=True
        ):
            along = (place[..., None] * stride + start + torch.arange(extent, device=place.device))[
                :, :, None
            ]
            index = (index[..., None] * size + along.clamp(0, size - 1)).flatten(2)
            inside = (inside[..., None] & (along >= 0) & (along < size)).flatten(2)
        channels = torch.arange(self.shape[1], device=index.device) * math.prod(self.shape[2:])
        return (channels[:, None] + index[:, :, None]).flatten(2), inside[:, :, None]
