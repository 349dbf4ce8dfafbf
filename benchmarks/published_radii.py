"""`certify` in l2 on the published classifiers of SDP-CROWN (Chiu et al. 2025), from LIPCHECK_DATA."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import lipcheck
from benchmarks.harness import SECOND_RELEASE, Row, isolated, print_table, release, timed
from lipcheck.progress import listen

MODELS = {
    "MNIST MLP": ("mnist_mlp", "mnist", 1.0, 32.5),
    "MNIST ConvSmall": ("mnist_convsmall", "mnist", 0.3, 81.5),
    "CIFAR-10 CNN-A": ("cifar10_cnn_a", "cifar", 24 / 255, 49.0),
}
"""The file, its images, the radius, and the certified accuracy that the paper reports."""
FEW = 40
"""Of the images, for the release, which takes about a second for each."""


def _certified(model: Path, images: Path, radius: float, count: int) -> float:
    """Seconds for so many images. A second call in the same process imports nothing."""
    import time

    import numpy as np

    from lipcheck import certify, load

    stored, loaded = np.load(images), load(model)
    rows, start = np.arange(count) % len(stored["y"]), time.perf_counter()
    certify(loaded, data=(stored["pixels"][rows] / np.float32(255), stored["y"][rows]), radius=radius)
    return time.perf_counter() - start


def _shares_of_time(model: Path, data: tuple[np.ndarray, np.ndarray], radius: float) -> tuple[float, float]:
    """Of the proofs, with all that is done once for the model, and of the attack."""
    spent, loaded, last = [0.0, 0.0], lipcheck.load(model), time.perf_counter()

    def heard(task: str, *_: object) -> None:
        nonlocal last
        spent[task.startswith("Attacking")] += (now := time.perf_counter()) - last
        last = now

    with listen(heard):
        lipcheck.certify(loaded, data=data, radius=radius)
    return spent[False], spent[True]


def rows() -> Iterator[Row]:
    if not (folder := os.environ.get("LIPCHECK_DATA")):
        return
    for name, (file, images, radius, published) in MODELS.items():
        model = Path(folder, f"l2_{file}.onnx").resolve()
        images_file = Path(folder, f"l2_{images}_200.npz").resolve()
        with np.load(images_file) as stored:
            data = stored["pixels"] / np.float32(255), stored["y"]
        for tight in (False, True):
            seconds, found = timed(partial(lipcheck.certify, model, data=data, radius=radius, tight=tight))
            note = f"{found.certified_accuracy:.1%} certified in {seconds:.1f} s"
            note += f"; the attack leaves {found.attacked_accuracy:.1%}"
            work = f"{name}{', `--tight`' * tight}: not certified"
            yield Row(
                work,
                "SDP-CROWN",
                100 - 100 * found.certified_accuracy,
                100 - published,
                at_most=1,
                unit="%",
                note=note,
            )
        yield Row(f"{name}: the proofs", "The attack", *_shares_of_time(model, data, radius), at_most=5)
        if "MLP" in name:
            continue
        ours = isolated(_certified, model, images_file, radius, 200, repeats=2)[2]
        with release(SECOND_RELEASE) as tree:
            theirs = isolated(_certified, model, images_file, radius, FEW, tree=tree, repeats=2)[2]
        yield Row(f"{name}: one image", SECOND_RELEASE, ours / 200, theirs / FEW, speedup=100)
    _, peak, seconds = isolated(_certified, model, images_file, radius, 2000)
    yield Row(f"{name}: 2,000 images", "10 times 200", seconds, 10 * ours, at_most=1.1)
    yield Row(f"{name}: 2,000 images, memory", "budget", peak, 2, at_most=1, unit="GB")


if __name__ == "__main__":
    print_table(rows())
