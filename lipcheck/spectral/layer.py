"""A convolution at one input size, reduced to the smallest ones that have its norm."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.graph.geometry import ConvGeometry
from lipcheck.spectral.axis import Axis
from lipcheck.spectral.bound import largest_entry


@dataclass(frozen=True)
class ConvLayer:
    """`kernel` is (groups, out, in, *taps), and `peaks` holds the largest absolute value at each tap."""

    kernel: Tensor
    peaks: Tensor
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, weight: Tensor, geometry: ConvGeometry, size: Sequence[int]) -> "ConvLayer":
        """A transposed convolution becomes its adjoint, which has the same norm and the same weight."""
        result = geometry.output_size(size, weight.shape[2:])
        if min(result) < 1:
            raise ModelError(f"A kernel of {tuple(weight.shape[2:])} does not fit an input of {tuple(size)}.")
        inputs, outputs = (result, size) if geometry.transposed else (size, result)
        befores = [before for before, _ in geometry.padding]
        columns = zip(
            inputs, outputs, weight.shape[2:], geometry.stride, geometry.dilation, befores, strict=True
        )
        axes = tuple(replace(Axis(*column), mode=geometry.padding_mode) for column in columns)
        return cls(weight.unflatten(0, (geometry.groups, -1)), tap_peaks(weight), axes)

    @property
    def inputs(self) -> int:
        """Per group, as is `outputs`."""
        return self.kernel.shape[2] * math.prod(axis.size for axis in self.axes)

    @property
    def outputs(self) -> int:
        return self.kernel.shape[1] * math.prod(axis.outputs for axis in self.axes)

    def parts(self) -> Iterator["ConvLayer"]:
        """Layers without idle taps, rows or columns, the largest of which has this one's norm."""
        layer = self._trimmed()
        if layer is None:
            return
        for axes in itertools.product(*(axis.undilated() for axis in layer.axes)):
            if axes == layer.axes:
                yield layer
            else:
                yield from replace(layer, axes=axes).parts()

    def _trimmed(self) -> "ConvLayer | None":
        peaks = self.peaks.clone()
        for dim, axis in enumerate(self.axes):
            peaks.movedim(dim, 0)[[tap for tap in range(axis.taps) if not axis.reads_input(tap)]] = 0
        if not peaks.any():
            return None
        window = used_taps(peaks)
        axes = tuple(
            axis.keeping(taps.start, taps.stop - 1) for axis, taps in zip(self.axes, window, strict=True)
        )
        kernel = (
            self.kernel
            if peaks[window].equal(self.peaks[window])
            else self.kernel * (peaks > 0).to(self.kernel)
        )
        return ConvLayer(kernel[:, :, :, *window], peaks[window], axes)

    def folded(self, dim: int) -> "ConvLayer":
        """The same map with one axis moved into the channels.

        Under zero padding no two taps share an entry of the new kernel, so nothing is rounded.
        """
        axis = self.axes[dim]
        outputs = torch.arange(axis.outputs)
        reads = axis.sources()[torch.arange(axis.taps)[:, None] * axis.dilation + outputs * axis.stride]
        cells = (outputs * (axis.size + 1) + reads).flatten().to(self.kernel.device)
        taps = self.kernel.movedim(3 + dim, 0).repeat_interleave(axis.outputs, 0)
        spread = taps.new_zeros(axis.outputs * (axis.size + 1), *taps.shape[1:]).index_add_(0, cells, taps)
        blocks = spread.unflatten(0, (axis.outputs, -1))[:, :-1].movedim((0, 1), (1, 3))
        kernel = blocks.flatten(3, 4).flatten(1, 2).unsqueeze(3 + dim)
        axes = (*self.axes[:dim], Axis(1, 1, 1), *self.axes[dim + 1 :])
        return ConvLayer(kernel, self.peaks.amax(dim, keepdim=True), axes)

    def matrices(self) -> Tensor:
        """One dense matrix per group."""
        return reduce(ConvLayer.folded, range(len(self.axes)), self).kernel.flatten(2)

    def apply(self, x: Tensor) -> Tensor:
        padding = []
        for dim, axis in enumerate(self.axes, 2):
            if axis.mode != "zeros":
                x = x.index_select(dim, axis.sources().to(x.device))
            padding.append((axis.before, axis.after) if axis.mode == "zeros" else (0, 0))
        strides, dilations = zip(*((axis.stride, axis.dilation) for axis in self.axes), strict=True)
        geometry = ConvGeometry(strides, tuple(padding), dilations, len(self.kernel))
        return geometry.apply(x, self.kernel.flatten(0, 1))


def tap_peaks(weight: Tensor) -> Tensor:
    """The largest absolute value at each tap of a weight in torch's layout, which must be finite."""
    peaks = weight.abs().amax(0).amax(0).double().cpu()
    largest_entry(peaks)
    return peaks


def used_taps(peaks: Tensor) -> tuple[slice, ...]:
    """The smallest box that holds every nonzero tap."""
    return tuple(slice(int(taps.min()), int(taps.max()) + 1) for taps in peaks.nonzero().T)
