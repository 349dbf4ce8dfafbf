"""A solve that only compares a reading or observes a slope may give up early. No proof rests on one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from lipcheck.errors import ConvergenceError

MOST_EVALUATIONS = 6000
"""Of f, in one brief solve. A stiff equation can ask for twenty times as many."""
_AFTER_A_FAILURE = 400
_LARGEST_NEWTON_STATE, _LARGEST_NEWTON_LOOP = 128, 512


@dataclass
class _Patience:
    evaluations: int


_patience: ContextVar[_Patience | None] = ContextVar("patience", default=None)


@contextmanager
def briefly() -> Iterator[None]:
    token = _patience.set(_patience.get() or _Patience(MOST_EVALUATIONS))
    try:
        yield
    finally:
        _patience.reset(token)


def allow(evaluations: int) -> None:
    """Raises ConvergenceError."""
    if (patience := _patience.get()) and evaluations > patience.evaluations:
        raise ConvergenceError(f"its solver needs {evaluations:,} evaluations or more")


def note_failure() -> None:
    """The next solve would most likely fail as well, so it gets less."""
    if patience := _patience.get():
        patience.evaluations = min(patience.evaluations // 2, _AFTER_A_FAILURE)


def solver_for(state: int, *, is_loop: bool) -> str:
    """A Jacobian costs a pass of f for each entry of the state. A contraction needs none; a loop may."""
    largest = _LARGEST_NEWTON_LOOP if is_loop else _LARGEST_NEWTON_STATE
    return "anderson" if _patience.get() and state > largest else "auto"
