"""The files that a model's own code opens during a run. No option names them, so only watching tells."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_of_the_run: ContextVar[set[str] | None] = ContextVar("of_the_run", default=None)
_is_watched = ContextVar("is_watched", default=False)


@contextmanager
def one_run() -> Iterator[None]:
    """Inside another run, it is a part of that one."""
    outer = _of_the_run.get()
    token = _of_the_run.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _of_the_run.reset(token)


@contextmanager
def watched() -> Iterator[None]:
    _listen()
    token = _is_watched.set(True)
    try:
        yield
    finally:
        _is_watched.reset(token)


def includes(file: Path) -> bool:
    return file.is_file() and os.path.realpath(file) in (_of_the_run.get() or ())


@cache
def _listen() -> None:
    """Once, and no sooner than needed, as a hook cannot be removed."""
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _is_watched.get() and not isinstance(arguments[0], int):
        files = _of_the_run.get()
        if files is not None:
            files.add(os.path.realpath(os.fsdecode(arguments[0])))
