"""How much pooling, resizing and copying can weigh one entry, whatever the size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal

import torch
from torch import Tensor

from lipcheck.graph import Node, Op
from lipcheck.graph.box import exact
from lipcheck.ops import Concat, Copying, Resample, Taps
from lipcheck.ops.base import largest
from lipcheck.ops.sizefree import Averaging
from lipcheck.proof.sizes.readings import SizeReadings, anywhere, grows, no_rule
from lipcheck.rounding import Number, ratio, times

_ROUNDED = 1 + 1e-12


def column_sum(readings: Sequence[Taps | None], op: Op) -> Number:
    """Along one axis, at least the sum of the weights that one input can get at any size."""
    known = [taps for taps in readings if taps is not None]
    taps, averages = known[0], isinstance(op, Resample)
    if len(known) < len(readings):
        raise no_rule("it resizes to a fixed size")
    if averages and any((each.weight < 0).any() or largest(each.weight.sum(1)) > _ROUNDED for each in known):
        raise no_rule("it is no weighted mean")
    if taps.window and all(each.window == taps.window for each in known):
        return _window_sum(taps, averages)
    if all(each.outputs == 1 for each in known):
        return 1
    factor = taps.outputs // taps.size
    if averages and all(
        each.outputs == factor * each.size and largest(each.column_sums()) <= factor * _ROUNDED
        for each in known
    ):
        return times(factor, _ROUNDED, _ROUNDED)
    raise no_rule("its weights change with the size")


def _window_sum(taps: Taps, averages: bool) -> Number:
    """The windows that can share an input, each with the largest weight that a small map can give it."""
    window = taps.window
    assert window
    shared = -(-window.kernel // (window.stride // math.gcd(window.stride, window.dilation)))
    weights = taps.weight[taps.weight != 0]
    reads_padding = bool((taps.weight == 0).any()) or not any(window.padding)
    whole = averages and not window.ceil_mode and taps.outputs > 1 and reads_padding
    if whole and (weights == 1 / window.kernel).all():
        return ratio(shared, window.kernel)
    return shared


def _copies(node: Node) -> list[Tensor]:
    assert isinstance(node.op, Copying)
    return list(node.op.pull_abs(anywhere(node), exact(1.0)))


def fixed_copying(twins: Sequence[Node]) -> Op:
    first, *others = (twin.op.index(*anywhere(twin).shapes) for twin in twins if isinstance(twin.op, Copying))
    if not all(torch.equal(first, other) for other in others):
        raise no_rule("it takes other entries at another size")
    return twins[0].op


def copying(node: Node, twins: Sequence[Node], readings: SizeReadings) -> Op:
    op = node.op
    if isinstance(op, Concat) and all(op.axis < min(readings.growing[x], default=0) for x in node.inputs):
        return op
    if all(map(readings.is_map, node.inputs)):
        patterns = {
            _channel_pattern(twin) for twin in twins if twin is node or min(twin.inputs[0].shape[2:]) > 1
        }
        if len(patterns) == 1 and None not in patterns:
            return op
    copies = [_copies(twin) for twin in twins]
    most = [max(map(largest, each)) for each in copies]
    if max(most) <= 1:
        return Averaging.of(op, len(node.inputs), 1)
    if len(set(most)) > 1 and not any(readings.growing[value] for value in node.inputs):
        raise grows()
    evenly = all(((c == 0) | (c == most[0])).all() for each in copies for c in each)
    # At one size alone, padding can copy every entry equally often by chance.
    if evenly and any(readings.growing[x] for x in node.inputs) and (readings.others or not _may_pad(node)):
        return Averaging.of(op, len(node.inputs), most[0])
    return Averaging.of(op, 1, _padding_copies(twins))


def _may_pad(node: Node) -> bool:
    (x, *others), y = node.inputs, node.output
    return not others and len(x.shape) == len(y.shape) and x.shape[:2] == y.shape[:2]


def _padding_copies(twins: Sequence[Node]) -> Decimal:
    """Where every size gains the same border, an entry has at most one copy in each added place."""
    borders = set()
    for twin in twins:
        (x, *others), y = twin.inputs, twin.output
        if others or len(x.shape) != len(y.shape) or _copies(twin)[0].min() < 1:
            raise no_rule("how often it copies an entry depends on the size")
        borders.add(tuple(after - before for before, after in zip(x.shape, y.shape, strict=True)))
    if len(borders) > 1 or min(*next(iter(borders)), 0) < 0:
        raise no_rule("how often it copies an entry depends on the size")
    return times(*(1 + added for added in borders.pop()))


def _channel_pattern(node: Node) -> tuple[int, ...] | None:
    """The channel that each channel of the result copies, if every entry keeps its place in the map."""
    assert isinstance(node.op, Copying)
    size = node.inputs[0].shape[2:]
    if min(size) < 2 or any(value.shape[-len(size) :] != size for value in (*node.inputs, node.output)):
        return None
    index = node.op.index(*(value.shape for value in node.inputs)).reshape(-1, math.prod(size))
    if (index[:, 0] % index.shape[1]).any() or (index - index[:, :1] != torch.arange(index.shape[1])).any():
        return None
    return tuple((index[:, 0] // index.shape[1]).tolist())
