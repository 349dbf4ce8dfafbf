"""Keeps Ctrl-C from being lost. Torch's import, and a model's own code, may catch it and carry on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_pending = threading.Event()


def remember_signals() -> None:
    """For the program alone: a library leaves the handlers to its caller. SIGTERM acts as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        _pending.set()
        raise KeyboardInterrupt

    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def is_pending() -> bool:
    return _pending.is_set()


def raise_if_pending() -> None:
    if is_pending():
        raise KeyboardInterrupt


def heed() -> None:
    """A search has stopped for the signal, and the run now only reports what it has."""
    _pending.clear()


@contextmanager
def deferred() -> Iterator[None]:
    """Signals wait until the block ends. Inside an extension's import, one is swallowed or aborts Python."""
    arrived: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _SIGNALS if is_main and callable(signal.getsignal(number))]
    before = {number: signal.signal(number, lambda got, _: arrived.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
