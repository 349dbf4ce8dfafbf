"""The spectral norm of a convolution, at one input size or at all of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from lipcheck.graph import Choices, ConvGeometry
from lipcheck.rounding import error_of
from lipcheck.spectral.axis import Ring, ring_for_any_size
from lipcheck.spectral.bound import Bound, Scale
from lipcheck.spectral.dense import dense_norm, real_weight
from lipcheck.spectral.fourier import fourier_bound, polyphase
from lipcheck.spectral.layer import ConvLayer, tap_peaks, used_taps
from lipcheck.spectral.schur import sharpen
from lipcheck.spectral.symbol import tap_mass


class Refinement:
    """Asks whether to write out larger convolutions as matrices. An answer with `refined` says yes."""


def conv_norm(weight: Tensor, geometry: ConvGeometry, size: Sequence[int], choices: Choices) -> Bound:
    """At least the norm of a convolution on inputs of spatial `size`. `weight` is in torch's layout."""
    refine = "refined" in choices.ask(Refinement())
    parts = enumerate(reduced_parts(weight.to(choices.device), geometry, size, refine=refine))
    bounds = (_part_norm(part, refine, choices.at(place)) for place, part in parts)
    return max(bounds, key=lambda bound: bound.upper, default=Bound(0.0, "exact"))


def reduced_parts(
    weight: Tensor, geometry: ConvGeometry, size: Sequence[int], *, refine: bool
) -> Iterator[Tensor | ConvLayer]:
    """Batches of matrices and smaller convolutions, the largest of which has the convolution's norm."""
    if weight.numel() and math.prod(size):
        for layer in ConvLayer.of(real_weight(weight), geometry, size).parts():
            yield _reduced(layer, refine)


def size_free_conv_norm(weight: Tensor, geometry: ConvGeometry | None, choices: Choices) -> Bound:
    """A bound for every input size: the supremum of |K(w)| over all frequencies.

    Without a geometry it holds for every stride (a subset of the rows), dilation (a change of frequency),
    grouping (the largest block of rows of K) and for the transposed convolution, under zero padding.
    """
    weight = real_weight(weight).to(choices.device)
    if not weight.numel() or not (peaks := tap_peaks(weight)).any():
        return Bound(0.0, "exact")
    rings = [Ring(None, 1)] * peaks.ndim
    if geometry is not None:
        axes = zip(geometry.stride, geometry.dilation, peaks.shape, geometry.padding, strict=True)
        rings = [ring_for_any_size(*axis, geometry.padding_mode) for axis in axes]
    kernel = weight.unflatten(0, (geometry.groups if geometry else 1, -1))[:, :, :, *used_taps(peaks)]
    if geometry is not None and peaks.numel() == 1 and not any(map(any, geometry.padding)):
        return dense_norm(kernel.flatten(2), choices)
    scale = Scale.near(float(peaks.max()))
    upper = fourier_bound(polyphase(scale.remove(kernel), rings), rings, choices)
    return _sharpened(Bound(scale.above(upper), "fourier"), kernel, rings)


def _reduced(layer: ConvLayer, refine: bool) -> Tensor | ConvLayer:
    if any(axis.mode != "zeros" for axis in layer.axes):
        return layer
    if all(axis.outputs == 1 and axis.size == axis.taps for axis in layer.axes):
        return layer.kernel.flatten(2)
    if is_small(layer, refine):
        return layer.matrices()
    dim = _short_axis(layer, refine)
    return layer if dim is None else _reduced(layer.folded(dim), refine)


def unscaled(layer: ConvLayer) -> tuple[ConvLayer, Scale]:
    """The layer in double precision, over a power of two."""
    scale = Scale.near(float(layer.peaks.max()))
    return replace(layer, kernel=scale.remove(layer.kernel)), scale


def _part_norm(part: Tensor | ConvLayer, refine: bool, choices: Choices) -> Bound:
    if isinstance(part, Tensor):
        return dense_norm(part, choices)
    (layer, scale), rings = unscaled(part), [axis.ring() for axis in part.axes]
    if is_small(layer, refine):
        found = dense_norm(layer.matrices(), choices)
        found = replace(found, upper=found.upper + copying_error(layer))
    else:
        found = Bound(fourier_bound(polyphase(layer.kernel, rings), rings, choices), "fourier")
    return _sharpened(replace(found, upper=scale.above(found.upper)), part.kernel, rings)


def is_small(layer: ConvLayer, refine: bool) -> bool:
    """Whether the dense matrices are cheap to build and to factor."""
    entries = len(layer.kernel) * layer.inputs * layer.outputs
    products = entries * min(layer.inputs, layer.outputs)
    return entries <= 5e7 and products <= 1.5e11 if refine else entries <= 2.5e6 and products <= 1.2e9


def _short_axis(layer: ConvLayer, refine: bool) -> int | None:
    """An axis so short that its ring would overstate the norm, and cheap to move into the channels."""
    groups, outputs, inputs = layer.kernel.shape[:3]
    for dim, axis in sorted(enumerate(layer.axes), key=lambda each: each[1].size):
        order = min(outputs * axis.outputs, inputs * axis.size)
        entries = layer.kernel.numel() * axis.outputs * axis.size / axis.taps
        is_cheap = groups * order**2 <= 2**16 * (16 if refine else 1) and entries <= (1e7 if refine else 1e6)
        if is_cheap and axis.taps > 1 and (refine or axis.size <= 4 * axis.taps):
            return dim
    return None


def copying_error(layer: ConvLayer) -> float:
    """Padding that copies inputs adds several taps into one entry of the matrix, which rounds."""
    copies = math.prod(axis.ring().copies for axis in layer.axes)
    return error_of(layer.peaks.numel() + 2) * math.sqrt(copies * tap_mass(layer.kernel))


def _sharpened(bound: Bound, kernel: Tensor, rings: Sequence[Ring]) -> Bound:
    return sharpen(bound, polyphase(kernel, rings).flatten(3), math.prod(ring.copies for ring in rings))
