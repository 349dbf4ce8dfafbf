"""The one clock of a run. `--timeout` sets it, and every search consults it.

Without a timeout nothing here has any effect, so counts of work alone end the searches, and results repeat.
"""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_end: ContextVar[float] = ContextVar("end", default=math.inf)

_WORK_PER_SECOND = 1e10
"""Multiplications on one core, to judge a step that cannot be stopped before it is begun."""


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """Work inside gets this long, or what is left of a clock that already runs."""
    token = _end.set(min(_end.get(), time.monotonic() + (math.inf if seconds is None else seconds)))
    try:
        yield
    finally:
        _end.reset(token)


def share(fraction: float) -> AbstractContextManager[None]:
    """Work inside gets this much of the time that is left."""
    return within(fraction * remaining())


def is_set() -> bool:
    return _end.get() < math.inf


def remaining() -> float:
    """Seconds, and infinity without a clock."""
    return max(0.0, _end.get() - time.monotonic())


def has_passed() -> bool:
    return remaining() == 0


def affordable(fraction: float = 1.0) -> float:
    """About how many multiplications fit in this much of the time that is left."""
    return fraction * remaining() * _WORK_PER_SECOND


def paced(steps: int, *, fewest: int = 1) -> Iterator[float]:
    """Up to `steps` turns of a loop, ending before one that would be late.

    Each is told how far along it is, from 0 to 1, by the count or by the clock if that is further. So a
    schedule that is cut short still runs to its end.
    """
    start, allowed = time.monotonic(), remaining()
    for step in range(steps):
        used = (time.monotonic() - start) * (step + 1) / step / max(allowed, 1e-9) if step else 0.0
        if used > 1 and step >= fewest:
            return
        yield min(1.0, max(step / max(1, steps - 1), used))
