"""Bounds on a region, beside auto_LiRPA's and the second release's.

LIPCHECK_CORPUS names a folder with the models, and LIPCHECK_DATA one with a photo, `cifar` in points.npz.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gap import CONTROLLERS
from benchmarks.harness import ROOT, SECOND_RELEASE, Row, isolated, print_table, release

MOST_GIGABYTES = 2
AUTO_LIRPA = {0.01: 165.2, 0.03: 267.8, 0.1: 447.6}
"""Its l-infinity bound on the sample MLP around the first digit, at the best of its settings."""


def _bound(path: Path, lo: np.ndarray, hi: np.ndarray, options: dict[str, object]) -> float:
    import lipcheck

    return lipcheck.estimate(path, input_range=(lo, hi), **options).network.upper


def _beside(work: str, tree: Path, speedup: float, *arguments: object) -> Iterator[Row]:
    """The best of three turns each, as a machine's speed drifts."""
    runs = [[isolated(_bound, *arguments, tree=each) for each in (ROOT, tree)] for _ in range(3)]
    (ours, peak, upper), (theirs, _, before) = map(min, zip(*runs, strict=True))
    yield Row(
        work, SECOND_RELEASE, ours, theirs, speedup=speedup, note=f"upper {upper:.4g}; peer {before:.4g}"
    )
    yield Row(f"{work}: memory", "budget", peak, MOST_GIGABYTES, at_most=1, unit="GB")
    if "gap" not in arguments[-1]:
        yield Row(f"{work}: bound", SECOND_RELEASE, upper, before, at_most=1, unit="")


def rows() -> Iterator[Row]:
    digit = np.load(ROOT / "sample_models/digits.npz")["x"][:1]
    for radius, theirs in AUTO_LIRPA.items():
        default, tight = (
            _bound(
                ROOT / "sample_models/mlp.onnx",
                digit - radius,
                digit + radius,
                {"norm": "inf", "tight": each},
            )
            for each in (False, True)
        )
        work = f"Sample MLP, l-infinity, radius {radius}: bound of `--tight`"
        yield Row(work, "auto_LiRPA", tight, theirs, at_most=1.003, unit="", note=f"{default:.4g} by default")
    if not (corpus := os.environ.get("LIPCHECK_CORPUS")):
        return
    file, *box, gap = CONTROLLERS["ACAS Xu, property 1"]
    with release(SECOND_RELEASE) as tree:
        lo, hi = (np.reshape(end, (1, 1, 1, 5)) for end in box)
        path = Path(corpus, f"{file}.onnx").resolve()
        yield from _beside("ACAS Xu 1_1, property 1, to 1%", tree, 1, path, lo, hi, {"gap": gap})
        if data := os.environ.get("LIPCHECK_DATA"):
            photo, path = np.load(Path(data, "points.npz"))["cifar"], path.with_name("cifar_resnet2b.onnx")
            work = "CIFAR ResNet-2B, l-infinity, radius 0.01"
            yield from _beside(work, tree, 2, path, photo - 0.01, photo + 0.01, {"norm": "inf"})


if __name__ == "__main__":
    print_table(rows())
