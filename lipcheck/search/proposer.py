"""Answers a proof's questions as it asks them, and keeps the answers: they are the certificate."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import singledispatch
from typing import TYPE_CHECKING, Any, TypeVar

from lipcheck import budget, deadline
from lipcheck.graph import Answer, Choices
from lipcheck.ranks import exchange, rank
from lipcheck.search.effort import Effort
from lipcheck.search.witness import Witness

if TYPE_CHECKING:
    from lipcheck.search.lower import SlopeSearch

Result = TypeVar("Result")


def led(search: Callable[[], Result]) -> Result:
    """Ranks have clocks of their own, so with a timeout all take rank 0's result. All must call it."""
    if not deadline.is_set():
        return search()
    return exchange(search() if rank() == 0 else None)[0]  # type: ignore[return-value]


@singledispatch
def propose(question: object, proposer: Proposer, path: str) -> Answer:
    """Each search registers itself here for its type of question."""
    raise NotImplementedError(type(question).__name__)


class Proposer:
    def __init__(self, effort: Effort) -> None:
        self.effort, self.started = effort, time.monotonic()
        self.answers: dict[str, Answer] = {}
        self.notes: dict[str, Any] = {}
        """What each search found besides its answer, such as a steep direction. Ranks share it."""
        self.scratch: dict[str, Any] = {}
        """What a search keeps between two of its questions."""
        self.witness: Witness | None = None
        """The steepest secant of the network so far. A search that finds a steeper one puts it here."""
        self.upper = math.inf
        """The network's best bound so far."""
        self.slopes: SlopeSearch | None = None
        """The search for a witness, until its long part has been run."""

    def __call__(self, path: str, question: object) -> Answer:
        self.answers[path] = propose(question, self, path)
        return self.answers[path]

    def gather(self) -> None:
        """Take in what the other ranks of a job found for the layers that fell to them."""
        for answers, notes in exchange((self.answers, self.notes)):
            self.answers, self.notes = answers | self.answers, notes | self.notes

    def search_longer(self, share: float = 0.4) -> None:
        """The long search for a witness, once, and only if it may change the outcome."""
        if self.slopes and not (self.is_violated or self.is_proved or self.is_close):
            search, self.slopes = self.slopes, None
            limit = math.inf if self.effort.limit is None else self.effort.limit
            with deadline.share(share):
                found = led(lambda: search.thorough(min(limit, self.upper / (1 + self._gap))))
            self.witness = max(filter(None, (self.witness, found)), key=lambda w: w.slope, default=None)

    def is_worth_tuning(self) -> bool:
        """A small model is tuned past a limit that is proved, so that its report can be a baseline."""
        if not self.effort.tight or self.is_violated or self.is_close:
            return False
        if self.is_proved and self.slopes and self.slopes.work > budget.SMALL_MODEL:
            self.notes["ended at the limit"] = True
            return False
        return True

    @property
    def is_late(self) -> bool:
        """Whether even the default methods must give way to the clock."""
        return deadline.has_passed() and time.monotonic() > self.started + budget.GRACE

    @property
    def lower(self) -> float:
        return self.witness.slope if self.witness else 0.0

    @property
    def _gap(self) -> float:
        return self.effort.gap or budget.NEGLIGIBLE_GAP

    @property
    def must_decide(self) -> bool:
        """Under `tight`, or with no gap to stop at, a gate goes on until its limit is decided."""
        return self.effort.limit is not None and (self.effort.tight or self.effort.gap is None)

    @property
    def is_close(self) -> bool:
        """Whether the two ends are as near as anybody asked."""
        return self.upper <= (1 + self._gap) * self.lower and (self.is_proved or not self.must_decide)

    @property
    def is_proved(self) -> bool:
        return self.effort.limit is not None and self.upper <= self.effort.limit

    @property
    def is_violated(self) -> bool:
        """Whether a slope above the gate's limit has been seen, so that no better proof can help."""
        limit = self.effort.limit
        return limit is not None and self.witness is not None and self.witness.slope > limit

    @property
    def choices(self) -> Choices:
        return Choices(self, self.effort.device)
