"""Decides which embeddings are inputs of the graph. Two are independent only if no token is behind both."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lipcheck.formats.pytorch.converters import Emitter, NoRule
from lipcheck.formats.pytorch.schemas import schema_of
from lipcheck.formats.pytorch.tape import Call, Gather, Slot, TapeStep, mapped, same_tensor
from lipcheck.graph import Const, Value
from lipcheck.ops import Operand

_COPIES = {
    "_to_copy", "clone", "_unsafe_view", "cat", "stack", "flip", "roll", "repeat", "tile", "index",
    "index_select", "gather", "constant_pad_nd", "pad",
}  # fmt: skip
_TIED = (
    "it looks up tokens that another lookup, or another place in this one, also depends on, so their "
    "embeddings are not independent. Bound the layers behind them with --module"
)


@dataclass(frozen=True, eq=False)
class _TokenNumbers:
    """The tokens of all inputs are numbered from 1. A 0 stands for a constant."""

    behind: frozenset[int]
    """The tokens that any entry depends on, other than through a comparison."""
    places: Tensor | None = None
    """For each entry, the one token that it depends on, if that is known."""
    copied: bool = False
    """Whether each entry is that very token."""

    @staticmethod
    def at(places: Tensor, copied: bool) -> _TokenNumbers:
        return _TokenNumbers(frozenset(places.unique().tolist()) - {0}, places, copied)


@dataclass(frozen=True, eq=False)
class _TokenInput:
    """An input of the graph, with the token behind each of its rows where they are copies."""

    value: Value
    table: Const
    indices: Slot
    behind: frozenset[int]
    rows: list[int] | None


_Rows = tuple[list[_TokenInput], list[int] | None]
"""Some sources, and which of their rows to take; None for all the rows of a single one."""


class Tokens:
    def __init__(self, emitter: Emitter, inputs: Mapping[str, Slot]) -> None:
        self.emitter, self.origins = emitter, dict[Slot, _TokenNumbers]()
        self.sources: list[_TokenInput] = []
        self.lookups: list[tuple[Callable[..., Tensor], list[Value]] | None] = []
        """How each result comes from inputs of the graph."""
        start = 1
        for slot in inputs.values():
            if slot.tokens:
                end = start + math.prod(slot.shape)
                self.origins[slot] = _TokenNumbers.at(torch.arange(start, end).view(slot.shape), True)
                start = end
        self.end = start

    def _origin(self, slot: Slot) -> _TokenNumbers:
        """Tokens that came out of a step beside real results may depend on any token."""
        return self.origins.get(slot) or _TokenNumbers(frozenset(range(1, self.end)))

    def follow(self, step: TapeStep) -> None:
        """Take a step whose results come from tokens alone."""
        operands = [self._origin(slot) for slot in step.operands]
        behind = frozenset[int]().union(*(origin.behind for origin in operands))
        moved = self._moved(step) if all(origin.places is not None for origin in operands) else None
        for index, slot in enumerate(step.results):
            if slot.dtype == torch.bool:
                # Position tables are indexed by a count of the tokens that are no padding.
                self.origins[slot] = _TokenNumbers.at(torch.zeros(slot.shape, dtype=torch.long), False)
            elif moved is not None:
                narrowed = any(slot.dtype.itemsize < min(4, each.dtype.itemsize) for each in step.operands)
                copied = _only_copies(step) and not narrowed and all(each.copied for each in operands)
                self.origins[slot] = _TokenNumbers.at(moved[index], copied)
            else:
                self.origins[slot] = _TokenNumbers(behind)

    def _moved(self, step: TapeStep) -> list[Tensor] | None:
        """The step, done on the tokens' numbers, if each entry of its results depends on one token."""

        def places(leaf: Slot | Const) -> Tensor:
            known = self.origins[leaf].places if isinstance(leaf, Slot) else None
            return torch.zeros(leaf.shape, dtype=torch.long) if known is None else known

        if isinstance(step, Gather):
            layout, *writes = step.arguments
            flat = torch.zeros(max(each.end for each in (layout, *dict(writes))), dtype=torch.long)
            for written, contents in writes:
                written.view(flat).copy_(places(contents))
            return [layout.view(flat)]
        if not isinstance(step, Call):
            return None
        schema, shape = schema_of(step.operator), step.results[0].shape
        if torch.Tag.pointwise in schema.tags or schema.name == "copy":
            spread = [places(slot).expand(shape) for slot in step.operands]
            top = torch.stack(spread).amax(0)
            return [top] if all(((each == top) | (each == 0)).all() for each in spread) else None
        (first, data), *rest = step.arguments.items()
        if not _only_copies(step) or TapeStep(place=step.place, arguments=rest).operands:
            return None
        if [slot.shape for slot in (*step.operands, *step.results)] == [shape, shape] and schema.name in (
            "to", "_to_copy", "type_as",
        ):  # fmt: skip
            return [places(data)]
        unfilled = {"value": 0} if "value" in step.arguments else {}
        plain = mapped(lambda leaf: leaf.tensor if isinstance(leaf, Const) else leaf, step.arguments)
        args, kwargs = schema.split(plain | {first: mapped(places, data)} | unfilled)
        try:
            moved = step.operator(*args, **kwargs)
        except RuntimeError:  # A view can need the strides that the tokens had.
            return None
        return list(moved) if isinstance(moved, list | tuple) else [moved]

    def embed(self, table: Const, indices: Slot) -> Operand:
        """The result of a lookup. Tokens that this table has met before get the rows that they got then."""
        self.lookups.append(None)
        known, rows = self._sources_for(table, indices)
        shape, values = (*indices.shape, *table.shape[1:]), [each.value for each in known]
        if rows is None:
            self.lookups[-1] = partial(torch.reshape, shape=shape), values
            return self.emitter.reshape(values[0], shape)
        self.lookups[-1] = pick, _ = partial(_rows, torch.tensor(rows, dtype=torch.long), shape), values
        return self.emitter.move("embedding", pick, *values)

    def embeddings(self, inputs: Mapping[Value, Tensor]) -> list[Tensor | None]:
        return [each and each[0](*(inputs[value] for value in each[1])) for each in self.lookups]

    def _sources_for(self, table: Const, indices: Slot) -> _Rows:
        origin, same = self._origin(indices), [each for each in self.sources if _is_same(each.table, table)]
        if again := [each for each in same if each.indices is indices and each.rows is None]:
            return again, None
        wanted = origin.places.flatten().tolist() if origin.places is not None else None
        reusable = [each for each in same if origin.copied and each.rows is not None]
        for each in self.sources:
            compared = each in same and not (each.behind and origin.behind)
            if each not in reusable and (compared or each.behind & origin.behind):
                raise NoRule(_TIED)
        if wanted is not None and origin.copied:
            return self._gathered(table, indices, wanted, reusable)
        entries = math.prod(indices.shape) if wanted is None else sum(map(bool, wanted))
        if origin.behind and entries > len(origin.behind):
            raise NoRule(_TIED)
        return [self._new(table, indices, indices.shape, origin.behind, None)], None

    def _gathered(self, table: Const, indices: Slot, wanted: list[int], known: list[_TokenInput]) -> _Rows:
        # Each constant token gets a row of its own, which lets the bound cover more and never less.
        wanted = [token or -(len(self.sources) * 2**32 + place + 1) for place, token in enumerate(wanted)]
        known = [each for each in known if not each.behind.isdisjoint(wanted)]
        met = {token for each in known for token in each.rows or ()}
        if fresh := [token for token in dict.fromkeys(wanted) if token not in met]:
            shape = indices.shape if fresh == wanted else (len(fresh),)
            known.append(self._new(table, indices, shape, frozenset(t for t in fresh if t > 0), fresh))
        order = [token for each in known for token in each.rows or ()]
        row_of = {token: row for row, token in enumerate(order)}
        return known, None if len(known) == 1 and order == wanted else [row_of[token] for token in wanted]

    def _new(
        self,
        table: Const,
        indices: Slot,
        shape: tuple[int, ...],
        behind: frozenset[int],
        rows: list[int] | None,
    ) -> _TokenInput:
        self.sources.append(_TokenInput(self.emitter.embedding(table, shape), table, indices, behind, rows))
        return self.sources[-1]


def _only_copies(step: TapeStep) -> bool:
    schema = schema_of(step.operator) if isinstance(step, Call) else None
    return schema is None or schema.is_view or schema.name in _COPIES or schema.name == "copy"


def _is_same(a: Const, b: Const) -> bool:
    """Equal tables that are stored apart are tied too, as long as they stay equal."""
    return same_tensor(a.tensor, b.tensor)


def _rows(index: Tensor, shape: tuple[int, ...], *parts: Tensor) -> Tensor:
    rows = torch.cat([part.reshape(-1, shape[-1]) for part in parts])
    return rows.index_select(0, index.to(rows.device)).reshape(shape)
