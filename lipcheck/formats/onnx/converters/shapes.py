"""Operators that reshape, reorder, join, split and pad, and the sequences passed between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.graph import Const, Value
from lipcheck.ops import Operand
from lipcheck.ops.assembly import MOST_NODES


@converts("Reshape")
def reshape(step: OnnxNode) -> Operand:
    x, shape = step[0], step.required(1, "shape")
    if not step.flag("allowzero"):
        shape = [length or x.shape[axis] for axis, length in enumerate(shape)]
    if shape.count(-1) > 1 or min(shape, default=0) < -1:
        raise ValueError(f"it asks for the shape {shape}")
    return step.b.reshape(x, shape)


@converts("Flatten")
def flatten(step: OnnxNode) -> Operand:
    shape, axis = step[0].shape, step.attr("axis")
    axis = axis if axis == step.rank else step.axis()
    return step.b.reshape(step[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def squeeze(step: OnnxNode) -> Operand:
    shape, given = step[0].shape, step.numbers(1, "axes")
    axes = {step.axis(axis) for axis in given} if given else {axis for axis, n in enumerate(shape) if n == 1}
    return step.b.reshape(step[0], [n for axis, n in enumerate(shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(step: OnnxNode) -> Operand:
    shape, given = list(step[0].shape), step.required(1, "axes")
    for axis in sorted(step.axis(axis, step.rank + len(given)) for axis in given):
        shape.insert(axis, 1)
    return step.b.reshape(step[0], shape)


@converts("Transpose")
def transpose(step: OnnxNode) -> Operand:
    order = step.attr("perm") or list(reversed(range(step.rank)))
    if sorted(order) != list(range(step.rank)):
        raise ValueError(f"its perm is {order}")
    return step.b.permute(step[0], order)


@converts("Expand")
def expand(step: OnnxNode) -> Operand:
    return step.b.expand(step[0], step.required(1))


@converts("Tile")
def tile(step: OnnxNode) -> Operand:
    if step.version < 6:
        raise NoRule("there is no rule for Tile before opset 6")
    x, b = step[0], step.b
    pairs = list(zip(step.required(1), x.shape, strict=True))
    spaced = b.reshape(x, [n for _, length in pairs for n in (1, length)])
    return b.reshape(
        b.expand(spaced, [n for pair in pairs for n in pair]), [math.prod(pair) for pair in pairs]
    )


@converts("Concat")
def concat(step: OnnxNode) -> Operand:
    parts = step.operands
    return step.b.concat(parts, step.axis(step.attr("axis", 1), max(len(part.shape) for part in parts)))


def _pieces(step: OnnxNode, axis: int, lengths: Sequence[int]) -> list[Operand]:
    if sum(lengths) != step[0].shape[axis] or min(lengths) < 0:
        raise ValueError(f"it splits axis {axis} into {list(lengths)}")
    starts = accumulate(lengths, initial=0)
    cuts = (
        partial(torch.narrow, dim=axis, start=start, length=n)
        for start, n in zip(starts, lengths, strict=False)
    )
    return [step.b.move("slice", cut, step[0]) for cut in cuts]


@converts("Split")
def split(step: OnnxNode) -> tuple[Operand, ...]:
    axis, count = step.axis(step.attr("axis", 0)), len(step.node.output)
    size = step[0].shape[axis]
    each = -(-size // count)
    lengths = step.numbers(1, "split") or [max(0, min(each, size - each * place)) for place in range(count)]
    return tuple(_pieces(step, axis, [int(length) for length in lengths]))


@converts("Pad")
def pad(step: OnnxNode) -> Operand:
    x, b, mode = step[0], step.b, step.choice("mode", ("constant", "reflect", "edge", "wrap"))
    amounts = step.required(1, "pads" if step.version > 1 else "paddings")
    axes = [step.axis(axis) for axis in step.numbers(3) or range(step.rank)]
    given = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    padding = [given.get(axis, (0, 0)) for axis in range(step.rank)]
    step.require_room(
        [n + max(0, before) + max(0, after) for n, (before, after) in zip(x.shape, padding, strict=True)]
    )
    crops = [(min(0, before), min(0, after)) for before, after in padding]
    padding = [(max(0, before), max(0, after)) for before, after in padding]
    if mode != "constant":
        # These modes copy from what is left after cropping, while a crop can reach into constant padding.
        return b.pad(b.pad(x, crops, "constant"), padding, mode)
    if isinstance(fill := step.get(2), Value):
        border = b.pad(Const(torch.zeros(x.shape)), padding, mode, 1.0)
        padded = b.add(b.pad(x, padding, mode), b.mul(b.reshape(fill, ()), border))
    else:
        padded = b.pad(x, padding, mode, (step.numbers(2, "value") or [0.0])[0])
    return b.pad(padded, crops, mode)


@converts("DepthToSpace")
def depth_to_space(step: OnnxNode) -> Operand:
    (batch, channels, height, width), size, b = step[0].shape, step.attr("blocksize"), step.b
    if step.choice("mode", ("DCR", "CRD"), "DCR") == "DCR":
        blocks = b.permute(b.reshape(step[0], (batch, size, size, -1, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.permute(b.reshape(step[0], (batch, -1, size, size, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (batch, channels // size**2, height * size, width * size))


@converts("SpaceToDepth")
def space_to_depth(step: OnnxNode) -> Operand:
    (batch, channels, height, width), size, b = step[0].shape, step.attr("blocksize"), step.b
    blocks = b.reshape(step[0], (batch, channels, height // size, size, width // size, size))
    order = (0, 3, 5, 1, 2, 4) if step.choice("mode", ("DCR", "CRD"), "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return b.reshape(b.permute(blocks, order), (batch, -1, height // size, width // size))


@converts("Trilu")
def trilu(step: OnnxNode) -> Operand:
    (diagonal,) = step.numbers(1) or [0]
    return step.b.move(
        "triangle", partial(torch.triu if step.flag("upper") else torch.tril, diagonal=diagonal), step[0]
    )


@converts("SplitToSequence")
def split_to_sequence(step: OnnxNode) -> list[Operand]:
    axis, given = step.axis(), step.get(1)
    size, lengths = step[0].shape[axis], step.numbers(1) or [1]
    if not (given and given.shape):
        if size > MOST_NODES * lengths[0]:
            raise ValueError(f"it makes more than {MOST_NODES:,} pieces")
        lengths = [min(lengths[0], size - start) for start in range(0, size, lengths[0])]
    pieces = _pieces(step, axis, lengths)
    if given or step.flag("keepdims"):
        return pieces
    return [step.b.reshape(piece, piece.shape[:axis] + piece.shape[axis + 1 :]) for piece in pieces]


@converts("SequenceConstruct", "SequenceEmpty")
def sequence_construct(step: OnnxNode) -> list[Operand]:
    return step.operands


@converts("SequenceAt")
def sequence_at(step: OnnxNode) -> Operand:
    return step.entry(0).operands[step.required(1)[0]]


@converts("SequenceInsert")
def sequence_insert(step: OnnxNode) -> list[Operand]:
    items = step.entry(0).operands
    (place,) = step.numbers(2) or [len(items)]
    return [*items[:place], step[1], *items[place:]]


@converts("SequenceLength")
def sequence_length(step: OnnxNode) -> Const:
    return Const(torch.tensor(len(step.entry(0).operands)))


@converts("ConcatFromSequence")
def concat_from_sequence(step: OnnxNode) -> Operand:
    parts, new = step.entry(0).operands, step.flag("new_axis")
    axis = step.axis(rank=len(parts[0].shape) + new)
    return step.b.concat(
        [step.b.reshape(x, (*x.shape[:axis], *[1] * new, *x.shape[axis:])) for x in parts], axis
    )
