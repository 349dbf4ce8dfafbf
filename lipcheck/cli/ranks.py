"""Running as one of the processes that `torchrun` starts.

A command that a training job starts inherits the same variables, and has no fellows. So the ranks first
count each other, under keys of their own that cannot disturb that job's.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipcheck import interrupts
from lipcheck.cli.terminal import say
from lipcheck.files import sha256_of
from lipcheck.ranks import among_ranks, require_alike

if TYPE_CHECKING:
    from torch.distributed import Store

    from lipcheck.storage.footprint import Footprint

WAIT_SECONDS = 15.0
_POLL_SECONDS = 0.05
_OF_ONE_RANK = ("device", "config")


@contextmanager
def joined_ranks(purpose: str) -> Iterator[None]:
    """Only processes with the same `purpose` are fellows."""
    if "MASTER_ADDR" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    with interrupts.deferred():
        import torch

    store = None
    with suppress(KeyError, ValueError, OverflowError, OSError, RuntimeError):
        own, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        deadline = time.monotonic() + WAIT_SECONDS
        store = _roll_call(_shared_store(own, deadline), purpose, own, count, deadline)
    if store is None:
        say(
            f"note: WORLD_SIZE is {os.environ['WORLD_SIZE']}, but not every rank runs this command, so it "
            "works alone. Unset WORLD_SIZE to skip the wait."
        )
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    with among_ranks(store, own, count):
        yield


def require_same_work(runs: Sequence[Footprint]) -> None:
    """The same flags are not enough: each rank reads its own disk, and finds its own config."""
    facts: dict[str, Any] = {"list of models": len(runs)}
    for place, run in enumerate(runs):
        where = f" (model {place + 1})" * (len(runs) > 1)
        own = {"model's files": [sha256_of(file) for file in run.members if not _is_hidden(file, run.model)]}
        own |= {name: [sha256_of(file)] for name, file in run.side_files.items() if name != "config"}
        settings = {name: value for name, value in run.settings.items() if name not in (*own, *_OF_ONE_RANK)}
        facts |= {f"{name.replace('_', ' ')}{where}": value for name, value in (settings | own).items()}
    require_alike(facts)


def _is_hidden(file: Path, model: Path | None) -> bool:
    """Such as the records that git and a hub's client keep in a folder, which differ between copies."""
    parts = file.relative_to(model).parts if model and model.is_dir() else ()
    return any(part.startswith(".") for part in parts)


def _shared_store(own: int, deadline: float) -> Store:
    from torch.distributed import TCPStore

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = own == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    # Torch would retry for longer than its timeout, and log a stack trace for each attempt.
    while not serves and not _is_listening(host, port):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_POLL_SECONDS)
    timeout = timedelta(seconds=WAIT_SECONDS)
    return TCPStore(host, port, is_master=serves, timeout=timeout, wait_for_workers=False)


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def _roll_call(shared: Store, purpose: str, own: int, count: int, deadline: float) -> Store | None:
    """The first rank to see all present, or to run out of time, decides for them all."""
    from torch.distributed import PrefixStore

    # The launcher's store outlives a command, and a script may run the same one again.
    prefix = f"lipcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{purpose}"
    store = PrefixStore(f"{prefix}/{shared.add(f'{prefix}/runs/{own}', 1)}", shared)
    present = store.add("present", 1)
    while present < count and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        present = store.add("present", 0)
    decision = store.compare_set("decision", "", "together" if present == count else "alone")
    return store if decision == b"together" else None
