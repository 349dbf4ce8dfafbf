"""A convolution's norm from below: power iteration by autograd, started at the top Fourier mode."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.rounding import error_of
from lipcheck.search.norms.grids import top_singular
from lipcheck.search.norms.lanczos import Ritz, adjoint, lanczos, length, noise
from lipcheck.spectral.axis import Axis
from lipcheck.spectral.layer import ConvLayer
from lipcheck.spectral.symbol import tap_mass


def observed_by_frequency(
    layer: ConvLayer, split: Tensor, frequency: tuple[float, ...], peak: float, *, refine: bool, seed: int
) -> float:
    """|A x| / |x| for the best x found, rounded down. `split` is the polyphase kernel."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(split.device.type, enabled=False):
        top = top_singular(split, frequency, seed)
        # On a finite input a rival group can overtake the strongest in frequency, though never by much.
        groups = slice(None) if refine else slice(top.group, top.group + 1)
        layer = _cropped(replace(layer, kernel=layer.kernel[groups]), 2e10 if refine else 1e9)
        start = _start(layer, top.group if refine else 0, top.vector, frequency, seed)
        return _slope(layer, _climb(layer, start, peak, refine))


def _start(layer: ConvLayer, group: int, channels: Tensor, frequency: tuple[float, ...], seed: int) -> Tensor:
    """The mode as a real output, with noise to seed whatever else is stronger, such as a copied border."""
    wave = channels * torch.exp(-0.5j * channels.square().sum().angle())
    for axis, angle in zip(layer.axes, frequency, strict=True):
        wave = wave[..., None] * _wave(axis, angle).to(wave)
    start = noise((len(layer.kernel), *wave.shape), seed, wave.real)
    start *= (1e-3 if _copies(layer) == 1 else 1) / length(start)
    start[group] += wave.real / length(wave.real)
    return start.flatten(0, 1)[None]


def _cropped(layer: ConvLayer, budget: float) -> ConvLayer:
    """A submatrix that is cheap to apply. The norm barely grows once the input is many kernels wide."""
    longest = 64 * max(axis.span for axis in layer.axes)
    while True:
        cropped = replace(layer, axes=tuple(axis.cropped(longest) for axis in layer.axes))
        entries = len(layer.kernel) * max(cropped.inputs, cropped.outputs)
        unfolded = _cost(cropped) / layer.kernel.shape[1]  # what torch's float64 convolution allocates
        if longest <= 8 or (max(_cost(cropped), 500 * entries) <= budget and unfolded <= 5e7):
            return cropped
        longest = int(longest * 0.85)


def _cost(layer: ConvLayer) -> int:
    return layer.kernel.numel() * math.prod(axis.outputs for axis in layer.axes)


def _copies(layer: ConvLayer) -> int:
    return math.prod(axis.ring().copies for axis in layer.axes)


def _wave(axis: Axis, frequency: float) -> Tensor:
    """The Fourier mode on the outputs, under a sine window unless the axis wraps around."""
    interleaved = axis.dilation // math.gcd(axis.stride, axis.dilation)
    outputs = torch.arange(axis.outputs, dtype=torch.float64)
    centred = (outputs - (axis.outputs - 1) // 2).div(interleaved, rounding_mode="floor")
    window = 1 if axis.is_periodic else torch.sin((outputs + 1) * (math.pi / (axis.outputs + 1)))
    return window * torch.exp(-1j * frequency * centred)


def _climb(layer: ConvLayer, start: Tensor, peak: float, refine: bool) -> Tensor:
    """Improve the output `start` by Lanczos on A A^T, and return the input that A^T sends it to."""
    dtype = torch.float64 if refine else torch.float32
    unit = replace(layer, kernel=layer.kernel.to(dtype, copy=True).div_(peak))
    sizes = [axis.size for axis in layer.axes]
    origin = unit.kernel.new_zeros(1, len(layer.kernel) * layer.kernel.shape[2], *sizes, requires_grad=True)
    pull_back = partial(adjoint, unit.apply(origin), origin)
    tolerance, max_steps = (
        (1e-10, 400) if refine else (1e-5, 80) if _cost(layer) < budget.CHEAP_PRODUCT else (6e-4, 40)
    )

    def is_close(ritz: Ritz) -> bool:
        # Near the edge of a dense spectrum, what is left to gain is about the latest gain times the steps.
        stalled = ritz.steps > 1 and ritz.gain * ritz.steps <= tolerance * ritz.value
        return stalled or ritz.value >= 1 - 2 * tolerance or (ritz.steps >= 8 and deadline.has_passed())

    _, best = lanczos(
        lambda y: unit.apply(pull_back(y)), start.to(dtype), max_steps=max_steps, until=is_close
    )
    return pull_back(best)


def _slope(layer: ConvLayer, x: Tensor) -> float:
    """Each output is a sum of products, so it is off by their number of roundings of |A| |x| at most."""
    size = length(x)
    if not size:
        return 0.0
    y = layer.apply(x.double())
    error = error_of(layer.kernel[0, 0].numel()) * math.sqrt(_copies(layer) * tap_mass(layer.kernel))
    return max(0.0, length(y) / size * (1 - error_of(x.numel() + y.numel() + 8)) - error)
