"""A layer's norm from below: the stretch of an input that the search for its level pointed to."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lipcheck.graph import ConvGeometry
from lipcheck.rounding import error_of
from lipcheck.search.norms.convolution import observed_by_frequency
from lipcheck.search.norms.grids import peak_near
from lipcheck.search.norms.levels import Eigenpair
from lipcheck.search.proposer import Proposer
from lipcheck.spectral.bound import Scale, largest_entry
from lipcheck.spectral.cholesky import squared_norms
from lipcheck.spectral.conv import copying_error, is_small, reduced_parts, unscaled
from lipcheck.spectral.dense import real_weight, slabs_of
from lipcheck.spectral.fourier import polyphase
from lipcheck.spectral.layer import ConvLayer


def observed_dense(weight: Tensor, proposer: Proposer, path: str) -> float:
    """|W' v| / |v|, rounded down, for the v that was found while `dense_norm` was asked at `path`."""
    weight = real_weight(weight).to(proposer.effort.device)
    largest, top = largest_entry(weight), proposer.notes.get(path)
    if not isinstance(top, Eigenpair):
        return largest
    scale, squares = Scale.near(largest), torch.zeros(2, dtype=torch.float64, device=weight.device)
    for slab in slabs_of(weight.reshape(-1, *weight.shape[-2:])):
        matrix = scale.remove(slab[top.index])
        squares += torch.stack([(top.vector @ matrix).square().sum(), squared_norms(matrix)])
    stretch, mass = squares.sqrt().tolist()
    slope = stretch / float(top.vector.norm()) * (1 - error_of(sum(weight.shape[-2:]) + 8))
    return max(largest, scale.below(max(0.0, slope - error_of(len(top.vector)) * mass)))


def observed_conv(
    weight: Tensor, geometry: ConvGeometry, size: Sequence[int], proposer: Proposer, path: str
) -> float:
    """After `conv_norm` was asked at `path`."""
    refine = "refined" in proposer.answers[path]
    parts = enumerate(reduced_parts(weight.to(proposer.effort.device), geometry, size, refine=refine))
    return max((_observed(part, proposer, f"{path}/{k}", refine) for k, part in parts), default=0.0)


def observed_size_free(
    weight: Tensor, geometry: ConvGeometry | None, proposer: Proposer, path: str
) -> float | None:
    """After `size_free_conv_norm`. Only a pointwise layer has one norm at every size."""
    if geometry is None or math.prod(weight.shape[2:]) > 1 or any(map(any, geometry.padding)):
        return None
    return observed_dense(weight.unflatten(0, (geometry.groups, -1)).flatten(2), proposer, path)


def _observed(part: Tensor | ConvLayer, proposer: Proposer, path: str, refine: bool) -> float:
    if isinstance(part, Tensor):
        return observed_dense(part, proposer, path)
    layer, scale = unscaled(part)
    if is_small(layer, refine):
        slope = observed_dense(layer.matrices(), proposer, path) - copying_error(layer)
    elif proposer.is_late:
        slope = 0.0
    else:
        rings = [a.ring() for a in layer.axes]
        top = proposer.notes[path]
        grid = proposer.notes[f"{path}/grid"]
        peak = math.sqrt(top.value * math.prod(ring.copies for ring in rings))
        frequency, split = peak_near(grid, top.index % grid.count), polyphase(layer.kernel, rings)
        slope = observed_by_frequency(layer, split, frequency, peak, refine=refine, seed=proposer.effort.seed)
    zero_padded = all(axis.mode == "zeros" for axis in layer.axes)
    return max(scale.below(max(0.0, slope)), float(part.peaks.max()) if zero_padded else 0.0)
