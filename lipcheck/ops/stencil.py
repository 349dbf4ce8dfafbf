"""A linear operator that does the same at every position, as its taps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def grid(axes: list[Tensor]) -> Tensor:
    """Every combination of one entry from each axis, one to a row."""
    if not axes:
        return torch.zeros(1, 0, dtype=torch.long)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


@dataclass(frozen=True, eq=False)
class Stencil:
    """y[p] = sum over taps k of weight[..., k] x[stride p + offsets[k]], where x is 0 outside its size."""

    weight: Tensor
    """(out, in / groups, taps), or (taps,) for the same filter on every channel."""
    offsets: Tensor
    stride: tuple[int, ...]
    groups: int = 1

    def overhang(self, size: Sequence[int], output_size: Sequence[int]) -> tuple[int, ...]:
        """How far it reads past either end of each axis."""
        axes = zip(self.offsets.T.tolist(), self.stride, size, output_size, strict=True)
        return tuple(max(0, -min(taps), s * (out - 1) + max(taps) - (n - 1)) for taps, s, n, out in axes)
