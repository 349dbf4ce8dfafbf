"""The gap on the box of property 1, for every ACAS Xu network in the vnncomp2022.zip of LIPCHECK_DATA."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import lipcheck
from benchmarks.gap import CONTROLLERS, MOST_SECONDS
from benchmarks.harness import Row, print_table, timed

GAP = 0.1


def rows() -> Iterator[Row]:
    if not (data := os.environ.get("LIPCHECK_DATA")):
        return
    box = tuple(np.reshape(end, (1, 1, 1, 5)) for end in CONTROLLERS["ACAS Xu, property 1"][1:3])
    with zipfile.ZipFile(Path(data, "vnncomp2022.zip")) as archive, tempfile.TemporaryDirectory() as folder:
        for member in sorted(name for name in archive.namelist() if "ACASXU_run2a" in name):
            path, name = archive.extract(member, folder), "_".join(member.split("_")[2:4])
            seconds, report = timed(
                partial(lipcheck.estimate, path, input_range=box, gap=GAP, timeout=MOST_SECONDS)
            )
            found = report.network
            seconds = seconds if found.gap_reached else float("inf")
            note = f"{found.lower:.4g} to {found.upper:.4g}"
            yield Row(f"{GAP:.0%} gap, ACAS Xu {name}", "budget", seconds, MOST_SECONDS, at_most=1, note=note)


if __name__ == "__main__":
    print_table(rows())
