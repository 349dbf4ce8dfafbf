"""The loop of every search for a steep or an adversarial input: try some points, and keep the best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from torch import Tensor

from lipcheck import deadline
from lipcheck.errors import ModelError
from lipcheck.progress import announce


@dataclass(frozen=True, eq=False)
class Trials:
    """One to a row, as is whatever a subclass adds. The scores (rows, 1) are estimates."""

    scores: Tensor
    points: Tensor

    def best(self, count: int) -> Self:
        chosen = self.scores[:, 0].argsort(descending=True, stable=True)[:count]
        return type(self)(*(part[chosen] for part in vars(self).values()))

    def or_better(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(new.where(other.scores > self.scores, old) for old, new in pairs))


Tried = TypeVar("Tried", bound=Trials)


def maximise(
    trials: Callable[[Tried, float], Tried | None],
    best: Tried,
    rounds: int,
    *,
    fewest: int = 1,
    task: str | None = None,
) -> Tried:
    """Keeps the best of each row.

    `trials` is given those, and how far along the search is, from 0 to 1. It ends the search with None.
    """
    for turn, done in enumerate(deadline.paced(rounds, fewest=fewest)):
        if task:
            announce(task, int(done * (rounds - 1)), rounds)
        try:
            found = trials(best, done)
        except ModelError:  # A solver failed, and the earlier trials stand.
            if not turn:
                raise
            found = None
        if found is None:
            break
        best = best.or_better(found)
    if task:
        announce(task, rounds, rounds)
    return best
