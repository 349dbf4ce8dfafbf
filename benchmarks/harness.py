"""What every benchmark shares.

A topic is a module `benchmarks/<topic>.py` with `def rows() -> Iterable[Row]`, which ends in
`if __name__ == "__main__": print_table(rows())`.
"""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
FIRST_RELEASE, SECOND_RELEASE = "96da7c6", "fcddd12"

# A child's peak memory starts at its parent's, so a parent that has imported nothing launches the runs.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""
_WORKER = """
import pathlib, pickle, sys, time
from lipcheck import estimate
file = pathlib.Path(sys.argv[1])
source, name, arguments, repeats = pickle.loads(file.read_bytes())
exec("from __future__ import annotations\\n" + source, scope := {})
times = []
for _ in range(repeats):
    start = time.perf_counter()
    result = scope[name](*arguments)
    times.append(time.perf_counter() - start)
file.write_bytes(pickle.dumps((min(times), result)))
"""


@dataclass(frozen=True)
class Row:
    """One measurement of a cost, beside the peer's cost or a budget in the same unit.

    Set at most one target: theirs / ours >= `speedup`, or ours / theirs <= `at_most`.
    """

    work: str
    peer: str
    ours: float
    theirs: float
    speedup: float | None = None
    at_most: float | None = None
    unit: str = "s"
    note: str = ""

    def cells(self) -> list[str]:
        """Every ratio is ours over theirs, so less is better."""
        ratio, most = self.ours / self.theirs, 1 / self.speedup if self.speedup else self.at_most
        target = "" if most is None else f"<= {most:.4g}: {'met' if ratio <= most else 'MISSED'}"
        costs = [f"{cost:.4g} {self.unit}".strip() for cost in (self.ours, self.theirs)]
        return [self.work, self.peer, *costs, f"{ratio:.3g}", target, self.note]


def timed(work: Callable[[], T], *, repeats: int = 1) -> tuple[float, T]:
    """The shortest wall-clock time of `repeats` calls, in seconds, and the last call's result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


@contextmanager
def release(commit: str) -> Iterator[Path]:
    """A temporary tree with the package as it was at `commit`, for `process` and `isolated`."""
    archive = subprocess.check_output(["git", "archive", commit, "lipcheck"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        # Neither side may pay for compiling, even where Python is told to keep no bytecode.
        subprocess.run([sys.executable, "-m", "compileall", "-q", tree, ROOT / "lipcheck"], check=True)
        yield Path(tree)


def process(*arguments: str | os.PathLike[str], tree: Path = ROOT) -> tuple[float, float]:
    """Seconds and peak gigabytes of one Python process, which runs in `tree` and has its lipcheck."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    seconds, peak = timed(lambda: subprocess.check_output(command, cwd=tree, env=environment))
    return seconds, float(peak)


def isolated(
    work: Callable[..., T], *arguments: object, tree: Path = ROOT, repeats: int = 1
) -> tuple[float, float, T]:
    """The shortest seconds of `work(*arguments)`, the peak gigabytes and its result, in a new `process`.

    Only the source of `work` travels, so it imports what it needs itself. Paths must be absolute.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "work"
        file.write_bytes(pickle.dumps((inspect.getsource(work), work.__name__, arguments, repeats)))
        _, peak = process("-c", _WORKER, file, tree=tree)
        seconds, result = pickle.loads(file.read_bytes())
    return seconds, peak, result


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Peer | lipcheck | Peer's | lipcheck / peer | Target | Note |")
    print("|---" * 7 + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(row.cells()) + " |", flush=True)
