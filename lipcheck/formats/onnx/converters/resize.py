"""Resize and Upsample, as one sparse matrix for each axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lipcheck.formats.onnx import probes
from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.formats.onnx.tensors import is_integer
from lipcheck.graph import Const
from lipcheck.ops import Operand, Resample, Taps

_MODES = ("nearest", "linear", "bilinear", "cubic")
_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@dataclass(frozen=True)
class _ResizedAxis:
    size: int
    outputs: int
    scale: float
    crop: tuple[float, float] = (0.0, 1.0)

    @property
    def is_unchanged(self) -> bool:
        return self.size == self.outputs and self.scale == 1 and self.crop == (0.0, 1.0)

    def places(self, transform: str, dtype: torch.dtype) -> Tensor:
        """Where each output lies in the input."""
        x = torch.arange(self.outputs, dtype=dtype)
        scale = torch.tensor(self.scale, dtype=dtype)
        last = self.size - 1
        if transform == "asymmetric":
            return x / scale
        if transform == "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        if transform in ("align_corners", "tf_crop_and_resize"):
            start, end = torch.tensor(self.crop, dtype=dtype)
            if self.outputs == 1:
                return x + (start + end) * last / 2 * (transform != "align_corners")
            return start * last + x * (end - start) * last / (self.outputs - 1)
        if transform == "pytorch_half_pixel" and self.outputs == 1:
            return x
        symmetric = transform == "half_pixel_symmetric"
        return self.size / 2 * (1 - self.outputs / (self.size * scale)) * symmetric + (x + 0.5) / scale - 0.5


def _transform(step: OnnxNode) -> str:
    return step.choice("coordinate_transformation_mode", _TRANSFORMS, "asymmetric")


def _given_scales(step: OnnxNode) -> list[float] | None:
    if "height_scale" in step.given:
        return [1.0, 1.0, step.attr("height_scale"), step.attr("width_scale")]
    return step.numbers(2) if step.version >= 11 else step.numbers(1, "scales")


def _axes(step: OnnxNode) -> dict[int, _ResizedAxis]:
    chosen = [step.axis(axis) for axis in step.attr("axes") or range(step.rank)]
    lengths = [step[0].shape[axis] for axis in chosen]
    if sizes := step.numbers(3):
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        policy = step.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(scales)
            sizes = [math.floor(scales[0] * length + 0.5) for length in lengths]
    else:
        scales = _given_scales(step) or []
        products = [
            np.float32(scale) * np.float32(length) for scale, length in zip(scales, lengths, strict=True)
        ]
        sizes = [math.floor(product) for product in products]
        unclear = _transform(step) == "align_corners" and sizes != products
        if _transform(step) == "tf_crop_and_resize" or (unclear and step.attr("mode") != "nearest"):
            raise NoRule("runtimes disagree on what these scales mean; export it with output sizes")
        if unclear:
            step.b.assume(probes.AS_RUNTIME.format(step.b.name))
    if min(sizes) < 1:
        raise ValueError(f"it resizes to {sizes}")
    crops = [(0.0, 1.0)] * len(chosen)
    if _transform(step) == "tf_crop_and_resize":
        corners = step.required(1)
        crops = list(zip(corners[: len(chosen)], corners[len(chosen) :], strict=True))
    axes = zip(chosen, map(_ResizedAxis, lengths, sizes, scales, crops), strict=True)
    return _resampled(step, {place: axis for place, axis in axes if not axis.is_unchanged})


def _resampled(step: OnnxNode, axes: dict[int, _ResizedAxis]) -> dict[int, _ResizedAxis]:
    """onnxruntime copies a tensor whose shape stays, and under antialiasing each axis whose length stays."""
    same = {place for place, axis in axes.items() if axis.size == axis.outputs and axis.crop == (0.0, 1.0)}
    if not same or not (same == axes.keys() or step.flag("antialias")):
        return axes
    step.b.assume(probes.AS_RUNTIME.format(step.b.name))
    return {place: axis for place, axis in axes.items() if place not in same}


def _nearest(step: OnnxNode, axis: _ResizedAxis) -> Tensor:
    """The pixel that is picked can hang on the rounding: onnxruntime's pick, else the formula in float32."""
    rounding = step.choice("nearest_mode", _ROUNDINGS, "ceil" if axis.scale < 1 else "floor")
    if step.version >= 11 and _transform(step) != "tf_crop_and_resize":
        picked = probes.nearest_pixels(axis.size, axis.outputs, axis.scale, _transform(step), rounding)
        if picked is not None:
            return picked
    return _ROUNDINGS[rounding](axis.places(_transform(step), torch.float32)).long().clamp(0, axis.size - 1)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, far * (distance < 2))


def _interpolation(step: OnnxNode, axis: _ResizedAxis, *, cubic: bool) -> Taps:
    places = axis.places(_transform(step), torch.float64)[:, None]
    squeeze = min(1.0, axis.scale) if step.flag("antialias") else 1.0
    reach = math.ceil((1 + cubic) / squeeze)
    step.require_room((axis.outputs, reach, 16))
    index = places.floor() + torch.arange(1 - reach, reach + 1)
    distance = (index - places).abs() * squeeze
    weight = _cubic(distance, step.attr("cubic_coeff_a")) if cubic else (1 - distance).clamp(min=0)
    if step.flag("exclude_outside"):
        weight = weight * ((index >= 0) & (index < axis.size))
    if step.flag("exclude_outside") or squeeze < 1:
        weight = weight / weight.sum(1, keepdim=True)
    return Taps(index.long().clamp(0, axis.size - 1), weight, axis.size)


@converts("Resize", "Upsample")
def resize(step: OnnxNode) -> Operand:
    x, axes, mode = step[0], _axes(step), step.choice("mode", _MODES)
    if mode != "nearest" and is_integer(step.entry(0).dtype):
        raise NoRule("its result is rounded to an integer", "unbounded")
    matrices, inside = {}, torch.ones((), dtype=torch.bool)
    for place, axis in axes.items():
        step.require_room((axis.outputs, 16))
        if mode == "nearest":
            taps = Taps(
                _nearest(step, axis)[:, None], torch.ones(axis.outputs, 1, dtype=torch.float64), axis.size
            )
        else:
            taps = _interpolation(step, axis, cubic=mode == "cubic")
        if _transform(step) == "tf_crop_and_resize":
            places = axis.places(_transform(step), torch.float32)
            kept = (places >= 0) & (places <= axis.size - 1)
            taps = Taps(taps.index, taps.weight.where(kept[:, None], 0.0), taps.size)
            inside = inside & kept.reshape(-1, *[1] * (step.rank - place - 1))
        if not taps.weight.isfinite().all():
            raise ValueError("its interpolation weights are not finite")
        matrices[place] = taps
    y = step.b.apply(Resample(matrices, "resize"), x) if matrices else x
    return y if inside.all() else step.b.add(y, Const((~inside).double() * step.attr("extrapolation_value")))
