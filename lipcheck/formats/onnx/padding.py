"""Exporters write a convolution's `padding_mode` as nodes before it. Finding them needs no shapes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from lipcheck.formats.onnx.step import Entry, NoRule, OnnxNode
from lipcheck.graph import ConvGeometry

Amounts = dict[int, tuple[int, int]]

_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_HANDS_ON = {"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear", "Unsqueeze"}


def with_padding_before(step: OnnxNode, geometry: ConvGeometry) -> ConvGeometry | None:
    """The convolution's geometry from before the padding that copies entries, if it follows such padding."""
    maker = step.entries[0].maker if step.entries[0] else None
    while maker and maker.op in _HANDS_ON:
        maker = maker.entry(0).maker
    if maker is None or geometry.transposed or any(map(any, geometry.padding)):
        return None
    with suppress(NoRule):  # Amounts that are computed from the input belong to no layer.
        mode, amounts = ("wrap", _wrapped(maker)) if maker.op == "Concat" else _padded(maker)
        rank = len(geometry.stride) + 2
        padding = tuple(amounts.get(axis, amounts.get(axis - rank, (0, 0))) for axis in range(2, rank))
        if mode in _MODES and any(map(any, padding)) and min(map(min, padding)) >= 0:
            sizes = zip(step[0].shape[2:], padding, strict=False)
            # No layer of torch's reflects or wraps more than once.
            if mode == "edge" or all(n - sum(pad) >= max(pad) + (mode == "reflect") for n, pad in sizes):
                return replace(geometry, padding=padding, padding_mode=_MODES[mode])
    return None


def _padded(step: OnnxNode) -> tuple[str, Amounts]:
    if step.op != "Pad":
        return "", {}
    amounts = step.required(1, "pads" if step.version > 1 else "paddings")
    axes = step.numbers(3) or range(-len(amounts) // 2, 0)
    return step.attr("mode"), dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=False))


def _wrapped(step: OnnxNode | None) -> Amounts:
    """The older exporter joins a tensor's end, the tensor and its start, one axis at a time."""
    amounts: Amounts = {}
    while step and step.op == "Concat" and (axis := step.attr("axis")) not in amounts:
        pieces = [step.entry(place) for place in range(len(step.entries))]
        for place, whole in enumerate(pieces[:2]):
            before = [_slice(piece, whole, axis) for piece in pieces[:place]]
            after = [_slice(piece, whole, axis) for piece in pieces[place + 1 :]]
            if all(start < 0 for start, _ in before) and all(start == 0 < end for start, end in after):
                amounts[axis] = -sum(start for start, _ in before), sum(end for _, end in after)
                step = whole.maker
                break
        else:
            break
    return amounts


def _slice(piece: Entry, whole: Entry, axis: int) -> tuple[int, int]:
    """Where the piece starts and ends in the whole. Empty if it is no slice of that along the axis."""
    step = piece.maker
    if step and step.op == "Slice" and step.entries[0] is whole and step.numbers(3, "axes") == [axis]:
        return step.required(1, "starts")[0], step.required(2, "ends")[0]
    return 0, 0
