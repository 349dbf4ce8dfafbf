"""A union of boxes that linear conditions cut further, and which points surely lie in it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Polytopes:
    los: Tensor
    his: Tensor
    """Float64, with a row for each member of the union."""
    rows: Tensor
    constants: Tensor
    """Condition i is `rows[i] @ x + constants[i] < 0`. The rows are sparse. One with NaN is never met."""
    either_side: Tensor
    """The conditions that ask only that the value is not 0."""
    needs: Tensor
    """Sparse, with a 1 where the member of that row has the condition of that column."""

    def contains(self, points: Tensor) -> Tensor:
        points = points.detach()
        size = max(1, _AT_ONCE // (self.los.numel() + len(self.constants)))
        parts = points.to("cpu", torch.float64).split(size)
        return torch.cat([self._contains(part) for part in parts]).to(points.device)

    def _contains(self, points: Tensor) -> Tensor:
        """A sum of n rounded products is within (n + 2) eps of the sum of their magnitudes."""
        inside = ((self.los[:, None] <= points) & (points <= self.his[:, None])).all(2)
        if len(self.constants):
            values = self.rows @ points.T + self.constants[:, None]
            sizes = self.rows.abs() @ points.abs().T + self.constants.abs()[:, None]
            terms = torch.bincount(self.rows.indices()[0], minlength=len(values))[:, None].double()
            roundoff = (terms + 2) * (2.0**-52 * sizes + 2.0**-1022)
            met = torch.where(self.either_side[:, None], values.abs(), -values) > roundoff
            inside &= (self.needs @ (~met).double()) == 0
        return inside.any(0)


def sparse(rows: list[dict[int, float]], columns: int) -> Tensor:
    places = [[i for i, row in enumerate(rows) for _ in row], [j for row in rows for j in row]]
    values = torch.tensor([value for row in rows for value in row.values()], dtype=torch.float64)
    shape = (len(rows), columns)
    indices = torch.tensor(places, dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
