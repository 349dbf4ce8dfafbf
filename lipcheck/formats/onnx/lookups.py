"""Embedding lookups as inputs of the graph. Lookups of the same tokens in the same table are one input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from onnx import TensorProto
from torch import Tensor

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.onnx.roles import MOVES_TOKENS
from lipcheck.formats.onnx.step import CONVERTERS, Entry, OnnxNode
from lipcheck.formats.onnx.tensors import is_integer
from lipcheck.graph import Const, Value
from lipcheck.ops import Opaque, Operand

_ADVICE = (
    ", so the embeddings are not independent inputs. Look each token up once, and move or repeat its "
    "embedding afterwards"
)


@dataclass(frozen=True, eq=False)
class _TokenPlaces:
    inputs: frozenset[str]
    """The model's inputs that they come from."""
    places: Tensor | None
    """A positive number for each entry of those inputs, or 0 for a constant. None after arithmetic."""


@dataclass(frozen=True, eq=False)
class _TableRead:
    name: str
    table: Tensor
    indices: Entry
    tokens: _TokenPlaces
    result: Value


class Lookups:
    """Follows each token from its input to the tables, by its place: all are held at one value."""

    def __init__(self) -> None:
        self._tokens: dict[Entry, _TokenPlaces] = {}
        self._made: list[_TableRead] = []
        self._count = 0
        self._inputs: dict[str, Tensor] = {}

    def add_input(self, name: str, entry: Entry) -> None:
        (const,) = entry.operands
        assert isinstance(const, Const)
        size, self._inputs[name] = torch.Size(const.shape).numel(), const.tensor
        places = torch.arange(self._count + 1, self._count + size + 1).reshape(const.shape)
        self._tokens[entry], self._count = _TokenPlaces(frozenset([name]), places), self._count + size

    def follow(self, step: OnnxNode, made: Mapping[str, Entry]) -> None:
        """Note which tokens the node's integer results hold."""
        read = [self._tokens[entry] for entry in step.entries if entry in self._tokens]
        if not read or step.op in ("Shape", "Size"):
            return
        inputs, moved = frozenset().union(*(tokens.inputs for tokens in read)), self._moved(step)
        for place, name in enumerate(step.node.output):
            if name and is_integer(made[name].dtype) and not made[name].values:
                self._tokens[made[name]] = _TokenPlaces(inputs, moved[place] if moved else None)

    def _moved(self, step: OnnxNode) -> list[Tensor] | None:
        """The node run on the tokens' places, if it only moves them."""
        if step.schema is None or step.op not in MOVES_TOKENS:
            return None
        entries = list(step.entries)
        for place, entry in enumerate(step.entries):
            is_data, tokens = place == 0 or step.op == "Concat", self._tokens.get(entry) if entry else None
            if entry and (entry.values or (tokens and (tokens.places is None or not is_data))):
                return None
            if is_data:
                places = tokens.places if tokens else torch.zeros(step[place].shape, dtype=torch.int64)
                entries[place] = Entry(Const(places), TensorProto.INT64)  # type: ignore[arg-type]
        if step.op in ("Cast", "Identity"):
            return [replace(step, entries=entries).const(0).tensor]
        if step.op == "Pad" and any(step.numbers(2, "value") or ()):
            return None
        result = CONVERTERS[step.key](replace(step, entries=entries))
        return [each.tensor.long() for each in (result if isinstance(result, tuple) else [result])]  # type: ignore[union-attr]

    def embedding(self, step: OnnxNode) -> tuple[Value, Operand]:
        """The input of the graph that holds the lookup's result, and that result."""
        if step.axis() != 0:
            raise ModelError(
                f"'{step.b.name}' looks tokens up along axis {step.axis()}. "
                "Export the table with one row each."
            )
        table, indices = step.const(0), step.entry(1)
        tokens = self._tokens.get(indices, _TokenPlaces(frozenset(), None))
        repeats = tokens.places is not None and len(_places(tokens).unique()) < len(_places(tokens))
        tie = "it looks one token up several times" if repeats else ""
        for earlier in self._made:
            if not _share_tokens(earlier.tokens, tokens) or not _is_same_table(earlier.table, table.tensor):
                continue
            if not tie and (earlier.indices is indices or _in_same_order(earlier.tokens, tokens)):
                return earlier.result, step.b.reshape(earlier.result, (*step[1].shape, *table.shape[1:]))
            tie = f"it and '{earlier.name}' may look some of the same tokens up in one table"
        result = step.b.embedding(table, step[1].shape)
        self._made.append(_TableRead(step.b.name, table.tensor, indices, tokens, result))
        if not tie:
            return result, result
        return result, step.b.apply(Opaque(step.op, "unsupported", tie + _ADVICE, result.shape), result)

    def embedded(self, stacks: Mapping[str, Tensor]) -> dict[Value, Tensor]:
        """What each lookup gives for these samples of tokens. An input without any keeps its held value."""
        count = len(next(iter(stacks.values())))
        rows = [stacks.get(name, held.expand(count, *held.shape)) for name, held in self._inputs.items()]
        numbered, results = torch.cat([row.long().reshape(count, -1) for row in rows], 1), {}
        for read in self._made:
            if (places := read.tokens.places) is None:
                raise ModelError(
                    f"'{read.name}' looks up numbers that the file computes from its tokens, which cannot be "
                    "followed for other tokens. Give the PyTorch model."
                )
            (stand_in,) = read.indices.operands
            assert isinstance(stand_in, Const)
            indices = numbered[:, places - 1].where(places > 0, stand_in.tensor)
            if not -len(read.table) <= indices.min() <= indices.max() < len(read.table):
                raise UsageError(f"The data has tokens past the {len(read.table):,} rows of '{read.name}'.")
            results[read.result] = read.table[indices]
        return results


def _places(tokens: _TokenPlaces) -> Tensor:
    assert tokens.places is not None
    return tokens.places[tokens.places > 0]


def _share_tokens(first: _TokenPlaces, second: _TokenPlaces) -> bool:
    if first.places is None or second.places is None:
        return not (first.inputs and second.inputs and first.inputs.isdisjoint(second.inputs))
    return bool(torch.isin(_places(first), _places(second)).any())


def _in_same_order(first: _TokenPlaces, second: _TokenPlaces) -> bool:
    if first.places is None or second.places is None:
        return False
    return bool(first.places.all()) and first.places.flatten().equal(second.places.flatten())


def _is_same_table(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.shape == second.shape and first.equal(second.to(first)))
