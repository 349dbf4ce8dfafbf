"""`check --property` on the instances in the vnncomp2022.zip of LIPCHECK_DATA, and Marabou on ACAS Xu.

Each tool gets one thread and the same limit. Times include reading the files, and no imports.
"""

import csv
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import lipcheck
from benchmarks.harness import Row, print_table, timed

LIMIT = 60
LEAST_SHARES = {"rl_benchmarks": 0.97, "collins_rul_cnn": 0.95, "reach_prob_density": 0.85, "acasxu": 0.97}
VERDICTS = {"pass": "unsat", "violated": "sat"}

# Marabou can overrun its limit, or abort, so it gets a process of its own.
_MARABOU = """
import sys, time
from maraboupy import Marabou
start, options = time.perf_counter(), Marabou.createOptions(timeoutInSeconds=int(sys.argv[3]), verbosity=0)
network = Marabou.read_onnx(sys.argv[1])
verdict = network.solve(propertyFilename=sys.argv[2], options=options, verbose=False)[0]
print(verdict, time.perf_counter() - start)
"""


def _ours(model: Path, prop: Path, truth: str) -> float | None:
    """Seconds, if it decides."""
    seconds, report = timed(partial(lipcheck.check, model, property=prop, timeout=LIMIT))
    (check,) = report.checks or ()
    assert VERDICTS.get(check.verdict, truth) == truth, (model, prop)
    return seconds if check.verdict in VERDICTS else None


def _marabou(model: Path, prop: Path, truth: str) -> float | None:
    try:
        command = [sys.executable, "-c", _MARABOU, model, prop, str(LIMIT)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT + 10, check=True)
    except subprocess.TimeoutExpired:
        return None
    verdict, seconds = done.stdout.split()[-2:]
    return min(float(seconds), LIMIT) if verdict == truth else None


def _total(times: list[float | None]) -> float:
    return sum(LIMIT if each is None else each for each in times)


def rows() -> Iterator[Row]:
    if not (data := os.environ.get("LIPCHECK_DATA")):
        return
    torch.set_num_threads(1)
    with zipfile.ZipFile(Path(data, "vnncomp2022.zip")) as archive, tempfile.TemporaryDirectory() as folder:
        archive.extractall(folder)
        listed = list(csv.DictReader(Path(folder, "instances.tsv").read_text().splitlines(), delimiter="\t"))
        for name, share in LEAST_SHARES.items():
            own = [row for row in listed if row["set"] == name]
            ours, theirs = list[float | None](), list[float | None]()
            for row in own:
                instance = Path(folder, row["model"]), Path(folder, row["property"]), row["verdict"]
                ours.append(_ours(*instance))
                theirs += [_marabou(*instance)] if name == "acasxu" else []
            longest = max(each or LIMIT for each in ours)
            note = f"of {len(own)}; {_total(ours):.0f} s in all, and {longest:.1f} s at most"
            yield Row(
                f"{name}: undecided",
                "budget",
                ours.count(None),
                (1 - share) * len(own),
                at_most=1,
                unit="",
                note=note,
            )
            if theirs:
                note = f"Marabou leaves {theirs.count(None)} undecided"
                yield Row(
                    f"{name}: time in all", "Marabou", _total(ours), _total(theirs), speedup=10, note=note
                )


if __name__ == "__main__":
    print_table(rows())
