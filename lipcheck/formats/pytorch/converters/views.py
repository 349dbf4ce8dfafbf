"""Operators that only copy entries about: views, casts, indexing, joins and padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, converts, fixed, real
from lipcheck.formats.pytorch.memory import StorageLayout
from lipcheck.formats.pytorch.tape import leaves, mapped
from lipcheck.formats.scatter import scattered
from lipcheck.graph import Const, Value
from lipcheck.ops import Opaque, Operand

aten = torch.ops.aten

# These copy from their first argument, and take indices or sizes as the others.
_COPIES: dict[str, Callable[..., Tensor]] = {
    "slice": aten.slice.Tensor, "select": aten.select.int, "flip": aten.flip, "roll": aten.roll,
    "rot90": aten.rot90, "repeat": aten.repeat, "tril": aten.tril, "triu": aten.triu, "im2col": aten.im2col,
    "pixel_shuffle": aten.pixel_shuffle, "pixel_unshuffle": aten.pixel_unshuffle, "take": aten.take,
    "channel_shuffle": aten.channel_shuffle, "native_channel_shuffle": aten.channel_shuffle,
    "index": aten.index.Tensor, "_unsafe_index": aten.index.Tensor, "index_select": aten.index_select,
    "masked_select": aten.masked_select, "diag_embed": aten.diag_embed, "diagonal_copy": aten.diagonal,
    # Copies are counted by the backward pass, so the flags that only alter gradients are left out.
    "gather": lambda x, dim, index, **_: aten.gather(x, dim, index),
    "embedding": lambda table, indices, *_: aten.embedding(table, indices),
}  # fmt: skip
_TAKES = ("gather", "index", "index_select")
# These write entries of a second tensor over the first.
_OVERLAYS = ("slice_scatter", "select_scatter", "diagonal_scatter", "index_copy", "masked_scatter")
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _plain(arguments: Any, device: torch.device) -> Any:
    return mapped(lambda leaf: leaf.tensor.to(device) if isinstance(leaf, Const) else leaf, arguments)


def _require_fixed(arguments: Any) -> None:
    mapped(lambda leaf: fixed(leaf, "index") if isinstance(leaf, Operand) else leaf, arguments)


def _copy(name: str, b: Emitter, x: Operand, *args: Any, **kwargs: Any) -> Operand:
    steering = [leaf for leaf in leaves(args) if isinstance(leaf, Value)]
    if name in _TAKES and isinstance(x, Value) and len(steering) == 1:

        def pick(tensor: Tensor, places: Tensor) -> Tensor:
            filled = mapped(lambda leaf: places if isinstance(leaf, Value) else leaf, args)
            return _COPIES[name](tensor, *_plain(filled, tensor.device), **kwargs)

        return b.take(name, pick, b.shape, x, *steering)
    _require_fixed(args)
    if name == "slice" and x.shape == b.shape:
        return x
    return b.move(name, lambda tensor: _COPIES[name](tensor, *_plain(args, tensor.device), **kwargs), x)


def _places(*operands: Operand) -> list[Tensor]:
    """For each entry, its place when the operands are laid end to end."""
    sizes = [math.prod(operand.shape) for operand in operands]
    places = torch.arange(sum(sizes)).split(sizes)
    return [part.reshape(operand.shape) for part, operand in zip(places, operands, strict=True)]


def _pick(b: Emitter, label: str, places: Tensor, *operands: Operand) -> Operand:
    def pick(*tensors: Tensor) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors])[places.to(tensors[0].device)]

    return b.move(label, pick, *operands)


def _overlay(name: str, b: Emitter, x: Operand, *args: Any) -> Operand:
    at = max(place for place, argument in enumerate(args) if isinstance(argument, Operand))
    _require_fixed(args[:at])
    old, new = _places(x, args[at])
    places = getattr(aten, name)(old, *_plain(args[:at], old.device), new, *args[at + 1 :])
    return _pick(b, name, places, real(x), real(args[at]))


for _name in _COPIES:
    converts(_name)(partial(_copy, _name))
for _name in _OVERLAYS:
    converts(_name)(partial(_overlay, _name))


@converts("take_along_dim", when=lambda arguments: arguments["dim"] is not None)
def take_along(b: Emitter, x: Operand, places: Operand, dim: int) -> Operand:
    def pick(tensor: Tensor, index: Tensor) -> Tensor:
        return tensor.take_along_dim(index.to(tensor.device), dim)

    if isinstance(x, Value) and isinstance(places, Value):
        return b.take("gather", pick, b.shape, x, places)
    return b.move("gather", partial(pick, index=fixed(places, "index").tensor), x)


@converts("index_put", "_index_put_impl")
def index_put(b: Emitter, x: Operand, indices: Any, values: Operand, accumulate: bool, *_: bool) -> Operand:
    mask = indices[0]
    if len(indices) == 1 and isinstance(mask, Value) and b.dtypes[mask] == torch.bool and not values.shape:
        spread = b.reshape(mask, (*mask.shape, *[1] * (len(x.shape) - len(mask.shape))))
        return b.select("index_put", b.as_value(spread), b.add(x, values) if accumulate else real(values), x)
    _require_fixed(indices)
    old, new = _places(x, values)
    plain = _plain(indices, old.device)
    written = aten.index(old, plain)
    if written.unique().numel() < written.numel():
        if not accumulate:
            raise NoRule("it writes to one entry more than once")
        spread = b.expand(b.reshape(real(values), values.shape[-written.dim() :]), written.shape)
        return scattered(b, "add", real(x), written, spread)
    base = Const(torch.zeros(x.shape, dtype=torch.float64)) if accumulate else real(x)
    put = _pick(b, "index_put", aten.index_put(old, plain, new), base, real(values))
    return b.add(x, put) if accumulate else put


def _as_reals(layout: StorageLayout) -> StorageLayout:
    """Where the real and imaginary parts of a complex tensor lie."""
    if not layout.dtype.is_complex:
        return layout
    strides = (*(2 * stride for stride in layout.strides), 1)
    return StorageLayout(
        (*layout.shape, 2), strides, 2 * layout.offset, layout.dtype.to_real(), layout.negated
    )


def _stacked(held: Operand) -> Operand:
    is_complex = isinstance(held, Const) and held.tensor.is_complex()
    return Const(torch.view_as_real(held.tensor.resolve_conj())) if is_complex else held  # type: ignore[union-attr]


def gather(b: Emitter, layout: StorageLayout, *writes: tuple[StorageLayout, Operand]) -> Operand:
    """What a tensor of this layout reads from memory that was written to in this order."""
    layout, writes = _as_reals(layout), tuple((_as_reals(each), _stacked(held)) for each, held in writes)
    operands = [real(operand) for _, operand in writes]
    last = writes[-1][0]
    if all((each.dtype, each.negated) == (layout.dtype, layout.negated) for each, _ in writes):
        if (
            (last.offset, last.end) == (layout.offset, layout.end)
            and last.is_row_major
            and layout.is_row_major
        ):
            return b.reshape(operands[-1], layout.shape)
        owners = torch.full((max(layout.end, *(each.end for each, _ in writes)),), -1)
        for index, (each, _) in enumerate(writes):
            each.view(owners).fill_(index)
        used = layout.view(owners).unique().tolist() or [0]
        if used[0] >= 0:
            kept = [operands[index] for index in used]
            for index, places in zip(used, _places(*kept), strict=True):
                writes[index][0].view(owners).copy_(places)
            return _pick(b, "view", layout.view(owners).clone(), *kept)
    reason = "it reads memory as another type, or beyond what was written"
    return b.apply(Opaque("view", "unsupported", reason, layout.shape), *map(b.as_value, operands))


@converts("view.", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def reshape(b: Emitter, x: Operand, *_: Any) -> Operand:
    return b.reshape(x, b.shape)


@converts("clone", "_to_copy", "lift_fresh_copy")
def identity(b: Emitter, x: Operand) -> Operand:
    """Rounding to a coarser float is not part of the real function."""
    return real(x)


@converts("native_dropout")
def dropout(b: Emitter, x: Operand, probability: float, train: bool) -> Operand:
    return x


@converts("expand")
def expand(b: Emitter, x: Operand, size: Sequence[int], implicit: bool) -> Operand:
    return b.expand(x, b.shape)


@converts("permute")
def permute(b: Emitter, x: Operand, order: Sequence[int]) -> Operand:
    return b.permute(x, order)


@converts("transpose", "t")
def transpose(b: Emitter, x: Operand, first: int = 0, second: int = -1) -> Operand:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return b.permute(x, order)


def narrow(b: Emitter, x: Operand, dim: int, start: int, length: int) -> Operand:
    if not x.shape or length == x.shape[dim]:
        return x
    return b.move("slice", partial(torch.narrow, dim=dim, start=start, length=length), x)


@converts("split.Tensor", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(b: Emitter, x: Operand, sizes: Any, dim: int) -> list[Operand]:
    lengths = [slot.shape[dim] for slot in b.results]
    return [narrow(b, x, dim, *part) for part in zip(accumulate([0, *lengths]), lengths, strict=False)]


@converts("unbind")
def unbind(b: Emitter, x: Operand, dim: int) -> list[Operand]:
    return [b.reshape(narrow(b, x, dim, start, 1), b.shape) for start in range(x.shape[dim])]


@converts("cat")
def cat(b: Emitter, parts: Sequence[Operand], dim: int) -> Operand:
    return b.concat([real(part) for part in parts], dim)


@converts("stack")
def stack(b: Emitter, parts: Sequence[Operand], dim: int) -> Operand:
    shape = list(b.shape)
    shape[dim] = 1
    return cat(b, [b.reshape(part, shape) for part in parts], dim)


@converts("pad")
def pad(b: Emitter, x: Operand, amounts: Sequence[int], mode: str, value: float | None = None) -> Operand:
    pairs = tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    padding = ((0, 0),) * (len(x.shape) - len(pairs)) + pairs
    if mode == "circular" and min(amounts, default=0) < 0:
        # Torch crops before it wraps, and after it reflects.
        x = b.pad(x, [(min(before, 0), min(after, 0)) for before, after in padding], "constant")
        padding = tuple((max(before, 0), max(after, 0)) for before, after in padding)
    padded = b.pad(x, padding, _PAD_MODES[mode], value or 0.0)
    if padded is not x and not value and min(amounts) >= 0:
        b.paddings[padded] = (b.name, x, padding, "zeros" if mode == "constant" else mode)
    return padded


@converts("constant_pad_nd")
def constant_pad(b: Emitter, x: Operand, amounts: Sequence[int], value: float) -> Operand:
    return pad(b, x, amounts, "constant", value)


converts("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(partial(pad, mode="reflect"))
converts("replication_pad1d", "replication_pad2d", "replication_pad3d")(partial(pad, mode="replicate"))
