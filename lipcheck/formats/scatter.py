"""Updates that land on fixed places of a tensor, where they replace, add to or compete with its entries."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.formats.no_rule import NoRule
from lipcheck.graph import Const, Shape, Value
from lipcheck.ops import Builder, MaxPool, Operand, Taps
from lipcheck.ops.builder import number
from lipcheck.ops.pooling import Sparse

_MOST_TAPS = 2**26


def places_of(shape: Shape) -> Tensor:
    """Index this as the operator indexes its data, to get the `targets` of its updates."""
    return torch.arange(math.prod(shape)).reshape(shape)


def require_room(outputs: int, width: int) -> None:
    if outputs * width > _MOST_TAPS:
        raise NoRule(f"it has {outputs:,} outputs of up to {width:,} terms, past {_MOST_TAPS:,} in all")


def scattered(
    b: Builder,
    how: str,
    data: Operand,
    targets: Tensor,
    updates: Operand,
    *,
    scale: float = 1.0,
    include_self: bool = True,
) -> Operand:
    """`how` is none, add, mean, max or min. `targets` has the updates' shape, and each one's place in `data`.

    Without `include_self`, an entry of the data counts only where no update lands. `scale` is for sums.
    """
    if not targets.numel():
        return data
    first, last, targets = _block(data.shape, targets)
    before, after, size = data.shape[:first], data.shape[last:], math.prod(data.shape[first:last])
    old, new = b.reshape(data, (*before, size, *after)), b.reshape(updates, (*before, len(targets), *after))
    counts = targets.bincount(minlength=size)
    require_room(size, int(counts.max()) + 1)
    kept = (counts == 0) | (include_self and how != "none")
    if how in ("add", "mean"):
        shares = 1 / (counts + kept).double() if how == "mean" else torch.ones(size, dtype=torch.float64)
        entries = targets, torch.arange(len(targets)), scale * shares[targets]
        if isinstance(old, Value) and (counts.max() > 1 or scale != 1):
            new = b.as_value(new)  # As one folded constant, they would hide how often a runtime rounds.
        total = b.apply(
            Sparse({first: Taps.of_entries(*entries, (size, len(targets)))}, f"scatter_{how}"), new
        )
        if not kept.all():
            old = b.where(kept.reshape(-1, *[1] * len(after)), old, number(0.0))
        elif how == "mean":
            old = b.div(old, Const((counts + 1.0).double().reshape(-1, *[1] * len(after))))
        is_zero = isinstance(old, Const) and not old.tensor.any()
        return b.reshape(total if is_zero else b.add(total, old), data.shape)
    if isinstance(old, Const):
        # Data that starts at an infinity, to lose every comparison, takes no part.
        loses = old.tensor == {"max": -math.inf, "min": math.inf}.get(how, math.nan)
        kept &= (counts == 0) | ~loses.movedim(first, 0).reshape(size, -1).all(1)
        if not kept.all():
            old = b.where(kept.reshape(-1, *[1] * len(after)), old, number(0.0))
    # With the data and the updates end to end, each output copies one entry, or the extreme of a few.
    own, both = kept.nonzero().flatten(), b.concat([old, new], first)
    rows, columns = torch.cat([own, targets]), torch.cat([own, size + torch.arange(len(targets))])
    taps = Taps.of_entries(rows, columns, torch.ones(len(rows)), (size, size + len(targets)))
    if how == "none":
        if counts.max() > 1:
            raise NoRule("it writes one place twice, in an order that is left open")
        result = b.move("scatter", lambda x: x.index_select(first, taps.index[:, 0].to(x.device)), both)
    elif how == "min":
        result = b.neg(b.apply(MaxPool({first: taps}, "scatter_min"), b.neg(both)))
    else:
        result = b.apply(MaxPool({first: taps}, "scatter_max"), both)
    return b.reshape(result, data.shape)


def _block(shape: Shape, targets: Tensor) -> tuple[int, int, Tensor]:
    """The axes from `first` up to `last` within which updates move, and their flat targets there.

    Along the others the same matrix repeats, so only this small one needs a norm.
    """
    places, first, last = places_of(shape), 0, len(shape)
    while last - first > 1 and targets.dim() > 1 and _repeats(targets, places, 0):
        targets, places, first = targets[0], places[0], first + 1
    while last - first > 1 and targets.dim() > 1 and _repeats(targets, places, -1):
        targets, places, last = targets[..., 0], places[..., 0], last - 1
    return first, last, targets.flatten() // math.prod(shape[last:])


def _repeats(targets: Tensor, places: Tensor, axis: int) -> bool:
    """Whether each slice of the updates lands in the same slice of the data, and in the same way."""
    targets, places = targets.movedim(axis, 0).flatten(1), places.movedim(axis, 0).flatten(1)
    return (
        len(targets) == len(places)
        and bool(torch.isin(targets[0], places[0]).all())
        and bool((targets - targets[:1] == places[:, :1] - places[0, 0]).all())
    )
