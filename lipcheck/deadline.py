"""The one clock of a run. `--timeout` sets it, and every search consults it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end: ContextVar[float] = ContextVar("end", default=math.inf)


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """Work inside gets this long, or what is left of a clock that already runs."""
    token = _end.set(min(_end.get(), time.monotonic() + (math.inf if seconds is None else seconds)))
    try:
        yield
    finally:
        _end.reset(token)


def remaining() -> float:
    """Seconds, and infinity without a clock."""
    return max(0.0, _end.get() - time.monotonic())


def has_passed() -> bool:
    return remaining() == 0
