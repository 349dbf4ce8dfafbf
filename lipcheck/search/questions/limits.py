"""How low each of some quantities must be bounded: within a gap of what was seen, or under a limit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.requirements import Violation
from lipcheck.search.proposer import led

Confirm = Callable[[int, float, Tensor], Violation | None]
"""From a quantity's place, a limit on it, and a point at which it seems to pass that limit."""


class Aims:
    """Each tensor has an entry for each quantity, on the CPU."""

    known: Tensor
    """What is proved without a tree."""
    seen: Tensor
    """The highest estimates so far."""
    obstacle: str | None = None
    """Why there is no tree."""

    @property
    def targets(self) -> Tensor:
        """Infinite where nothing more is needed."""
        raise NotImplementedError

    @property
    def is_open(self) -> Tensor:
        return self.targets < torch.inf

    @property
    def is_lost(self) -> Tensor:
        """Where no proof can help."""
        return torch.zeros_like(self.known, dtype=torch.bool)

    def take(self, known: Tensor) -> None:
        self.known = known.clone()

    def offer(self, places: Tensor, figures: Tensor, point: Callable[[int], Tensor]) -> None:
        """Estimates for some of the quantities. `point` gives the input behind the k-th of them."""
        self.seen = self.seen.scatter_reduce(0, places, figures.nan_to_num(-torch.inf), "amax")


class Gap(Aims):
    def __init__(self, known: Tensor, seen: Tensor, gap: float) -> None:
        self.known, self.seen, self.gap = known, seen, gap

    @property
    def sizes(self) -> Tensor:
        """What the gap is a share of."""
        raise NotImplementedError

    @property
    def targets(self) -> Tensor:
        """A figure that is next to nothing beside the largest need only be shown to be small."""
        sizes = self.sizes
        aims = self.seen + (0.99 * self.gap * sizes).clamp(min=1e-6 * sizes.max().item() + 1e-90)
        return aims.where((self.known > aims) & aims.isfinite(), torch.inf)


class Limits(Aims):
    """Each limit belongs to a quantity's place, and to a requirement, which its first violation decides."""

    def __init__(self, quantities: int, limits: Sequence[tuple[int, float, int]], confirm: Confirm) -> None:
        self.known = torch.full((quantities,), torch.inf, dtype=torch.float64)
        self.seen, self.confirm = -self.known, confirm
        self.places, self.owners = (
            torch.tensor([each[k] for each in limits], dtype=torch.int64) for k in (0, 2)
        )
        self.levels = torch.tensor([each[1] for each in limits], dtype=torch.float64)
        self.violations: dict[int, Violation] = {}
        self.is_live = torch.ones(len(limits), dtype=torch.bool)
        self.unconfirmed = defaultdict[int, int](int)
        """For each limit, how often a point seemed to break it, and the model did not."""

    @property
    def targets(self) -> Tensor:
        levels = self.levels.where(self.is_live & (self.known[self.places] > self.levels), torch.inf)
        return torch.full_like(self.known, torch.inf).scatter_reduce(0, self.places, levels, "amin")

    @property
    def is_lost(self) -> Tensor:
        return torch.ones_like(self.known, dtype=torch.bool).index_fill(0, self.places[self.is_live], False)

    def is_doubted(self, owner: int) -> bool:
        return any(self.owners[limit] == owner for limit in self.unconfirmed)

    def offer(self, places: Tensor, figures: Tensor, point: Callable[[int], Tensor]) -> None:
        super().offer(places, figures, point)
        rows = torch.full_like(self.known, -1, dtype=torch.int64).scatter(
            0, places, torch.arange(len(places))
        )
        rows = rows[self.places]
        excess = (figures[rows] - self.levels).where(
            (rows >= 0) & (self.known[self.places] > self.levels), 0.0
        )
        for limit in (
            excess.nan_to_num(0.0).argsort(descending=True, stable=True)[: int((excess > 0).sum())].tolist()
        ):
            if self.is_live[limit] and not (len(self.violations) > 0 and led(deadline.has_passed)):
                self._try(limit, point(int(rows[limit])))

    def _try(self, limit: int, point: Tensor) -> None:
        owner = int(self.owners[limit])
        if violation := self.confirm(int(self.places[limit]), self.levels[limit].item(), point):
            self.violations[owner] = violation
            self.is_live &= self.owners != owner
        else:
            self.unconfirmed[limit] += 1
            self.is_live[limit] = self.unconfirmed[limit] < budget.MOST_UNCONFIRMED
