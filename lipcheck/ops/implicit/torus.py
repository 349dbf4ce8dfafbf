"""The feedback of a convolutional loop, as one small matrix at each frequency.

Each tensor is read off a signal on a torus: entry i of an axis lies at step * i. A filter then acts alike
everywhere. Padding with zeros does not, so it becomes a mask: one more activation, of slope 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from lipcheck.graph import Graph, Node, Shape, Value
from lipcheck.ops.base import with_rank
from lipcheck.ops.entrywise import Add, Diagonal
from lipcheck.ops.implicit.matrices import UNDERFLOW
from lipcheck.ops.layers import Conv
from lipcheck.ops.moves import Copying
from lipcheck.ops.stencil import grid


class _Unfit(Exception):
    """The graph is no filter on this torus."""


@dataclass(frozen=True, eq=False)
class _Filter:
    """y[p] = sum over taps k of kernel[..., k] x[p + offsets[k]]. A vector scales each channel."""

    source: _Signal
    kernel: Tensor
    offsets: Tensor


@dataclass(frozen=True, eq=False)
class _Signal:
    """A sum of filtered signals. Without any, it is the w of some neurons."""

    channels: int
    terms: tuple[_Filter, ...] = ()


@dataclass(frozen=True, eq=False)
class _Window:
    """A tensor, with one entry of each other field for each spatial axis."""

    signal: _Signal
    steps: tuple[int, ...]
    valid: tuple[Tensor, ...]
    """Where the tensor is sure to equal the signal."""
    support: tuple[Tensor, ...]
    """The places of the torus outside which the signal is 0."""


@dataclass(frozen=True, eq=False)
class Symbols:
    """The neurons are the loop's own channels, and then those of the masks."""

    points: Shape
    states: Sequence[_Signal]
    totals: Sequence[_Signal]
    roundings: int

    @staticmethod
    def of(feedback: Graph) -> Symbols | None:
        """On the state's own torus if the padding wraps around, and else on one with room for the zeros."""
        shapes = [value.shape for value in feedback.inputs]
        convolutions = [node.op for node in feedback.nodes if isinstance(node.op, Conv)]
        if not convolutions or len(shapes[0]) < 3 or len({(shape[0], shape[2:]) for shape in shapes}) > 1:
            return None
        spans = [
            sum(_spans(op)) * max(op.geometry.stride) // len(op.geometry.stride) + 1 for op in convolutions
        ]
        for room in (0, max(spans), 2 * sum(spans)):
            with suppress(_Unfit):
                return _Reader(feedback, tuple(size + room for size in shapes[0][2:])).symbols()
        return None

    @cached_property
    def frequencies(self) -> Tensor:
        """The others are their opposites, at which a real filter has the conjugate symbol."""
        first, *others = self.points
        return grid([torch.arange(first // 2 + 1), *map(torch.arange, others)])

    def at(self, frequencies: Tensor | None) -> Tensor:
        """(frequency, neuron, neuron). For None, one matrix of positive terms that bounds them all."""
        widths = [signal.channels for signal in self.states]
        known = dict(
            zip(self.states, torch.eye(sum(widths), dtype=torch.float64)[None].split(widths, 1), strict=True)
        )

        def symbol(signal: _Signal) -> Tensor:
            if signal not in known:
                parts = [self._filtered(term, symbol(term.source), frequencies) for term in signal.terms]
                known[signal] = sum(parts[1:], parts[0]) + (UNDERFLOW if frequencies is None else 0)
            return known[signal]

        count = 1 if frequencies is None else len(frequencies)
        return torch.cat([symbol(signal).expand(count, -1, -1) for signal in self.totals], 1)

    def _filtered(self, term: _Filter, source: Tensor, frequencies: Tensor | None) -> Tensor:
        kernel = term.kernel.to("cpu", torch.float64)
        if frequencies is None:
            kernel, waves = kernel.abs(), kernel.new_ones(1, len(term.offsets))
        else:
            points = torch.tensor(self.points)
            turns = ((frequencies[:, None] * term.offsets) % points).double() / points
            waves = torch.exp(2j * math.pi * turns.sum(2))
        if kernel.dim() == 1:
            return (waves * kernel)[..., None] * source
        return (kernel.to(waves) @ waves.T).permute(2, 0, 1) @ source.to(waves)


def _spans(op: Conv) -> list[int]:
    return [d * (k - 1) for d, k in zip(op.geometry.dilation, op.weight.shape[2:], strict=True)]


class _Reader:
    def __init__(self, graph: Graph, points: Shape) -> None:
        self.graph, self.points, self.roundings = graph, points, 0
        self.states, self.masked = [_Signal(value.shape[1]) for value in graph.inputs], list[_Signal]()
        self.windows: dict[Value, _Window] = {}
        self.copies: dict[Value, Tensor] = {}
        """For each entry, its number among the entries of `roots`, from 1. A zero has 0."""
        self.roots: list[Value] = []
        for value, signal in zip(graph.inputs, self.states, strict=True):
            inside = tuple(
                torch.arange(count) < size for count, size in zip(points, value.shape[2:], strict=True)
            )
            valid = tuple(torch.ones(size, dtype=torch.bool) for size in value.shape[2:])
            self.windows[value] = _Window(signal, (1,) * len(points), valid, inside)

    def symbols(self) -> Symbols:
        for node in self.graph.nodes:
            if isinstance(node.op, Copying):  # Several moves in a row may spell one padding.
                self.copies[node.output] = node.op.run(*map(self._numbers, node.inputs))
            elif not node.inputs:
                self.copies[node.output] = torch.zeros(node.output.shape, dtype=torch.float64)
            else:
                self.windows[node.output] = self._applied(
                    node, [self._window(value) for value in node.inputs]
                )
        totals = [self._window(value) for value in self.graph.outputs]
        if any(set(each.steps) != {1} or not all(map(torch.all, each.valid)) for each in totals):
            raise _Unfit
        return Symbols(
            self.points, self.states, [*(each.signal for each in totals), *self.masked], self.roundings
        )

    def _applied(self, node: Node, windows: Sequence[_Window]) -> _Window:
        op, channels = node.op, node.inputs[0].shape[1]
        if isinstance(op, Conv):
            return self._convolved(windows[0], op, node.inputs[0].shape[2:])
        if isinstance(op, Add):
            last = torch.full((channels,), -1.0 if op.subtract else 1.0)
            return self._summed([windows[0], self._scaled(windows[1], last)])
        if isinstance(op, Diagonal):
            slope = with_rank(op.slope, len(node.output.shape)).movedim(1, 0).flatten(1)
            if (slope == slope[:, :1]).all():
                return self._scaled(windows[0], slope[:, 0].expand(channels))
        raise _Unfit

    def _signal(self, channels: int, *terms: _Filter) -> _Signal:
        self.roundings += sum(
            4 * (each.source.channels + len(each.offsets)) + 64 * len(self.points) for each in terms
        )
        return _Signal(channels, terms)

    def _scaled(self, window: _Window, kernel: Tensor, shift: Sequence[int] | None = None) -> _Window:
        offsets = torch.tensor([shift or [0] * len(self.points)])
        return replace(window, signal=self._signal(len(kernel), _Filter(window.signal, kernel, offsets)))

    def _summed(self, windows: Sequence[_Window]) -> _Window:
        first, here = windows[0], torch.zeros(1, len(self.points), dtype=torch.long)
        if any(each.steps != first.steps for each in windows):
            raise _Unfit
        terms = (_Filter(each.signal, torch.ones(first.signal.channels), here) for each in windows)
        return _Window(
            self._signal(first.signal.channels, *terms),
            first.steps,
            tuple(torch.stack(each).all(0) for each in zip(*(w.valid for w in windows), strict=True)),
            tuple(torch.stack(each).any(0) for each in zip(*(w.support for w in windows), strict=True)),
        )

    def _numbers(self, value: Value) -> Tensor:
        if value not in self.copies:
            start = 1 + sum(root.size for root in self.roots)
            self.roots.append(value)
            self.copies[value] = torch.arange(start, start + value.size, dtype=torch.float64).view(
                value.shape
            )
        return self.copies[value]

    def _window(self, value: Value) -> _Window:
        if value in self.windows:
            return self.windows[value]
        shape, numbers = value.shape, self.copies[value].long()
        if len(shape) != 2 + len(self.points) or shape[0] != self.graph.inputs[0].shape[0]:
            raise _Unfit
        starts = accumulate((root.size for root in self.roots), initial=1)
        places = {root: numbers - start for root, start in zip(self.roots, starts, strict=False)}
        parts = [
            self._copied(root, each)
            for root, each in places.items()
            if ((each >= 0) & (each < root.size)).any()
        ]
        if not parts:
            state = self.windows[self.graph.inputs[0]]
            zero = self._scaled(state, torch.zeros(shape[1], state.signal.channels, 1))
            parts = [replace(zero, valid=tuple(torch.ones(size, dtype=torch.bool) for size in shape[2:]))]
        return self.windows.setdefault(value, self._summed(parts) if parts[1:] else parts[0])

    def _copied(self, root: Value, places: Tensor) -> _Window:
        """The copy must treat each axis on its own, and leave the batch as it is."""
        taken, picks, rebuilt = (places >= 0) & (places < root.size), [], torch.zeros((), dtype=torch.long)
        for axis, size in enumerate(root.shape):
            stride = math.prod(root.shape[axis + 1 :])
            picks.append((places // stride % size).where(taken, -1).movedim(axis, 0).flatten(1).amax(1))
            rebuilt = rebuilt[..., None] + (picks[-1] * stride).where(picks[-1] >= 0, -root.size)
        if not rebuilt.clamp(min=-1).equal(places.where(taken, -1)) or not picks[0].equal(
            torch.arange(root.shape[0])
        ):
            raise _Unfit
        window = self.windows[root]
        if not picks[1].equal(torch.arange(root.shape[1])):
            window = self._scaled(
                window, (picks[1][:, None] == torch.arange(root.shape[1])).double()[..., None]
            )
        return self._picked(window, picks[2:])

    def _picked(self, window: _Window, picks: Sequence[Tensor]) -> _Window:
        """Entry j of each axis is the window's entry picks[j], or 0 where that is -1."""
        axes = zip(picks, window.steps, window.valid, window.support, strict=True)
        shifts, steps, valid, support, kept, needs_mask = zip(*(_along(*axis) for axis in axes), strict=True)
        signal = self._scaled(window, torch.ones(window.signal.channels), shifts).signal
        if not any(needs_mask):
            return _Window(signal, steps, valid, support)
        self.masked.append(signal)
        self.states.append(_Signal(signal.channels))
        return _Window(self.states[-1], steps, valid, kept)

    def _convolved(self, window: _Window, op: Conv, size: Shape) -> _Window:
        """Padding, a filter that stays inside, and then the stride."""
        geometry, spans = op.geometry, _spans(op)
        blocks = op.weight.tensor.flatten(2).chunk(geometry.groups)
        wide = geometry.groups * blocks[0].shape[1]
        kernel = torch.cat(
            [F.pad(b, (0, 0, n * b.shape[1], wide - (n + 1) * b.shape[1])) for n, b in enumerate(blocks)]
        )
        picks = []
        for count, stride, (before, after), span in zip(
            size, geometry.stride, geometry.net_padding, spans, strict=True
        ):
            if geometry.transposed:
                places = torch.arange(before - span, (count - 1) * stride + 1 + span - after)
                pick = (places // stride).where(places % stride == 0, -1)
            elif geometry.padding_mode in ("zeros", "circular"):
                pick = torch.arange(-before, count + after)
                pick = pick % count if geometry.padding_mode == "circular" else pick
            else:
                raise _Unfit
            picks.append(pick.where((pick >= 0) & (pick < count), -1))
        padded = self._picked(window, picks)
        taps = [
            torch.arange(0, span + 1, dilation)
            for span, dilation in zip(spans, geometry.dilation, strict=True)
        ]
        kernel = kernel.transpose(0, 1).flip(2) if geometry.transposed else kernel
        filtered = _Window(
            self._signal(
                len(kernel), _Filter(padded.signal, kernel, grid(taps) * torch.tensor(padded.steps))
            ),
            padded.steps,
            tuple(
                valid.unfold(0, span + 1, 1).all(1) for valid, span in zip(padded.valid, spans, strict=True)
            ),
            tuple(map(torch.ones_like, padded.support)),
        )
        strides = zip(filtered.valid, geometry.stride, strict=True)
        return self._picked(
            filtered, [torch.arange(0, len(v), 1 if geometry.transposed else s) for v, s in strides]
        )


def _along(
    pick: Tensor, step: int, valid: Tensor, support: Tensor
) -> tuple[int, int, Tensor, Tensor, Tensor, bool]:
    """The shift of the signal, and the new step, valid entries and support. Then what a mask would keep of
    that support, and whether one is needed."""
    count, is_zero = len(support), pick < 0
    is_good, places = ~is_zero & valid[pick], step * pick % count
    good = is_good.nonzero().flatten().tolist()
    if not good:
        raise _Unfit
    middle = good[(len(good) - 1) // 2]
    if len(good) > 1:
        after = good[(len(good) + 1) // 2]
        step = int((places[after] - places[middle]) % count) // (after - middle)
    shift, own = (int(places[middle]) - step * middle) % count, step * torch.arange(len(pick)) % count
    is_good &= places == (own + shift) % count
    support, occupied = support.roll(-shift), torch.zeros_like(support).index_fill(0, own[is_good], True)
    is_zero &= ~occupied[own]
    return shift, step, is_good | is_zero, support, support & occupied, bool(support[own[is_zero]].any())
