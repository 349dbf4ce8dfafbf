"""Makes inputs of the rows that tokens look up."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.profiling.origins import Origins

TOKEN_ADVICE = (
    "Give such numbers as a real input of their own, look tokens up with nn.Embedding, or choose a part "
    "behind them with --module."
)


class UsedAsNumbers(ModelError):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__(
            f"The model looks '{min(names)}' up as tokens, and also computes with its numbers, as one_hot "
            f"does. Slopes from the embeddings would leave that out. {TOKEN_ADVICE}"
        )
        self.names = names


@dataclass(eq=False)
class _Table:
    weight: Tensor
    places: dict[int, int] = field(default_factory=dict)
    """In `rows`, by a token's label."""
    rows: list[Tensor] = field(default_factory=list)


class Lookups:
    """Of one run. A token that is looked up twice in one table is one input."""

    def __init__(self, origins: Origins, vary: Callable[[str, Tensor], Tensor]) -> None:
        self.origins, self._vary, self._tables = origins, vary, list[_Table]()
        self.layers, self.inputs, self.tokens = list[str](), set[str](), set[str]()
        """`inputs` choose rows. Of those, `tokens` do so by their values, and not as masks."""

    def start_anew(self) -> None:
        self._tables.clear()

    def varied(self, name: str, indices: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
        if (origin := self.origins.of(indices)) is None or weight.requires_grad or not rows.numel():
            return rows
        self.layers.append(name)
        self.inputs |= origin.inputs
        self.tokens |= origin.values
        self.origins.forget(rows)
        table, labels, new = self._table(weight), self.origins.labels_of(indices), list[int]()
        for place, label in enumerate(labels):
            if label not in table.places:
                table.places[label] = len(table.places)
                new.append(place)
        if new:
            own = rows if len(new) == len(labels) else rows.reshape(len(labels), -1)[new]
            table.rows.append(self._vary(name, own).reshape(len(new), -1))
        return torch.cat(table.rows)[[table.places[label] for label in labels]].reshape(rows.shape)

    def _table(self, weight: Tensor) -> _Table:
        """A parametrised table is computed anew for each call."""
        for table in self._tables:
            if table.weight is weight or (table.weight.shape == weight.shape and table.weight.equal(weight)):
                return table
        self._tables.append(_Table(weight))
        return self._tables[-1]
