"""Runs the original model in its own dtypes, which is where a violation has to show."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.errors import LipcheckError
from lipcheck.formats.model import Model
from lipcheck.formats.running import Running, read_with_dtypes
from lipcheck.graph import Graph


@dataclass(frozen=True, eq=False)
class NativeRun:
    """Points are float64 rows, with the inputs laid end to end, and so are the outputs."""

    running: Running

    def rounded(self, points: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        """The nearest values in [lo, hi] that each input's dtype holds, or the nearest if none is."""
        sizes = [value.size for value in self.running.graph.inputs]
        parts = (each.split(sizes, -1) for each in torch.broadcast_tensors(points, lo, hi))
        return torch.cat(
            [_rounded(*each) for each in zip(*parts, self.running.input_dtypes, strict=True)], -1
        )

    @torch.no_grad()
    def __call__(self, points: Tensor) -> Tensor:
        """The graph stands in where no runtime gives the values. A point that fails to run gets NaN."""
        width = sum(value.size for value in self.running.graph.outputs)
        if not len(points):
            return points.new_zeros(0, width)
        try:
            outputs = self.running.run(points)
            return self.running.emulate(points) if outputs is None else outputs
        except (LipcheckError, ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError):
            if len(points) == 1:
                return points.new_full((1, width), math.nan)
        return torch.cat([self(point) for point in points.split(1)])


def native_run(model: Model, graph: Graph, until: str | None) -> NativeRun:
    """`graph` is the model's, cut at `until`."""
    return NativeRun(read_with_dtypes(model, graph, until))


def _rounded(x: Tensor, lo: Tensor, hi: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.clamp(lo, hi)
    if dtype.is_floating_point:
        least, most = torch.finfo(dtype).min, torch.finfo(dtype).max
        held = x.clamp(least, most).to(dtype)
        nearest, below, above = (
            each.double() for each in (held, *(held.nextafter(held.new_tensor(end)) for end in (least, most)))
        )
    else:
        # Past 2**53 a float64 no longer holds every whole number.
        whole = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        least, most = max(whole[0], -(2.0**53)), min(whole[1], 2.0**53)
        nearest, below, above = ((x.round() + step).clamp(least, most) for step in (0, -1, 1))
    moved = torch.where(nearest < lo, above, torch.where(nearest > hi, below, nearest))
    return moved.where((lo <= moved) & (moved <= hi), nearest)
