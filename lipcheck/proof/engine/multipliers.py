"""Free numbers as sparse matrices, with a row for what they belong to: a leaf, or a row of a bound."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph.choices import Answer, Unproved, entry


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Sorted by `cell`, the row. What is left out is 0."""

    cell: Tensor
    variable: Tensor
    value: Tensor

    @staticmethod
    def of(cells: Tensor, dense: Tensor) -> SparseRows:
        row, column = dense.nonzero(as_tuple=True)
        return SparseRows.joined([SparseRows(cells[row], column, dense[row, column])])

    @staticmethod
    def joined(parts: Sequence[SparseRows]) -> SparseRows:
        cell, variable, value = (
            torch.cat(each) for each in zip(*(vars(part).values() for part in parts), strict=True)
        )
        order = cell.argsort(stable=True)
        return SparseRows(cell[order], variable[order], value[order])

    @staticmethod
    def read(answer: Answer, name: str, width: int, device: str) -> SparseRows:
        """Raises Unproved."""
        if f"{name}_cell" not in answer:
            none = torch.zeros(0, dtype=torch.int64, device=device)
            return SparseRows(none, none, none.double())
        cell = entry(answer, f"{name}_cell", (-1,), torch.int64)
        variable = entry(answer, f"{name}_variable", (len(cell),), torch.int64)
        if ((variable < 0) | (variable >= width)).any() or (cell[1:] < cell[:-1]).any():
            raise Unproved
        value = entry(answer, f"{name}_value", (len(cell),))
        return SparseRows(cell.to(device), variable.to(device), value.to(device))

    def answer(self, name: str) -> Answer:
        return {f"{name}_{part}": array.cpu() for part, array in vars(self).items()}

    def rows(self, cells: Tensor, width: int) -> Tensor:
        start, stop = (torch.searchsorted(self.cell, cells, right=right) for right in (False, True))
        row = torch.repeat_interleave(stop - start)
        place = torch.arange(len(row), device=row.device) + (stop - (stop - start).cumsum(0))[row]
        return self.value.new_zeros(len(cells), width).index_put_(
            (row, self.variable[place]), self.value[place]
        )
