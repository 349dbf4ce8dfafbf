"""Messages and progress, which go to stderr alone."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from lipcheck.progress import listen
from lipcheck.render import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


def say(message: str) -> None:
    # Later lines are indented, so that a name with a line break cannot pose as a message of its own.
    print("\n  ".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


class _ProgressBar:
    """One bar for the task at hand. Short work finishes before it appears."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack, self.due = stack, time.monotonic() + _QUIET_SECONDS

    @cached_property
    def display(self) -> Progress:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        display.add_task("", detail="")
        return self.stack.enter_context(display)

    def __call__(self, task: str, done: int, total: int, detail: str) -> None:
        if time.monotonic() >= self.due:
            (bar,) = self.display.task_ids
            self.display.tasks[0].finished_time = None
            self.display.update(
                bar, description=printable(task), completed=done, total=total, detail=printable(detail)
            )


class _Log:
    """A line now and then, for a CI log, where a bar cannot redraw itself."""

    def __init__(self) -> None:
        self.due = time.monotonic() + _LOG_SECONDS

    def __call__(self, task: str, done: int, total: int, detail: str) -> None:
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + _LOG_SECONDS
            say(f"{task}: {done}/{total} {detail}".rstrip())


@contextmanager
def progress_bars(shown: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if shown:
            stack.enter_context(listen(_ProgressBar(stack) if sys.stderr.isatty() else _Log()))
        yield
