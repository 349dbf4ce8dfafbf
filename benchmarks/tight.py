"""`--tight` on random ReLU networks, beside the eclipse-nn package and LipSDP-Neuron solved by cvxpy."""

import csv
import os
import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cvxpy
import numpy as np
import timm
import torch
from eclipse_nn.eclipsE import sdp
from torch import Tensor, nn

import lipcheck
from benchmarks.harness import Row, print_table, timed
from lipcheck.progress import listen

SIZES = [(5, 20), (10, 40), (20, 100)]
"""Layers, and neurons in each hidden one."""
INPUTS, OUTPUTS = 4, 1
MOST_LIPSDP_NEURONS = 400
"""The memory of an interior-point step grows with the fourth power of the width."""


def random_weights(layers: int, width: int) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    sizes = pairwise([INPUTS, *[width] * (layers - 1), OUTPUTS])
    return [torch.randn(m, n, generator=random, dtype=torch.float64) / n**0.5 for n, m in sizes]


def network_of(weights: Sequence[Tensor]) -> nn.Module:
    layers: list[nn.Module] = []
    for weight in weights:
        layer = nn.Linear(weight.shape[1], len(weight), bias=False)
        layer.weight.data = weight
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def ours(weights: Sequence[Tensor]) -> float:
    return lipcheck.estimate(network_of(weights), input_shape=(1, INPUTS), tight=True).network.upper


def seconds_until(bound: float, weights: Sequence[Tensor]) -> float:
    """How long `--tight` runs before its progress shows a proved bound this low."""
    start, times = time.perf_counter(), []

    def watch(task: str, done: int, total: int, detail: str) -> None:
        if detail.startswith("best so far") and float(detail.split()[-1]) < bound:
            times.append(time.perf_counter() - start)

    with listen(watch):
        ours(weights)
    return min(times, default=float("inf"))


def eclipse(weights: Sequence[Tensor]) -> float:
    """The package's own program for each layer, run to the end.

    Its `estimate("ECLipsE")` asks more accuracy of SCS than it gets on these networks, and then returns the
    far looser ECLipsE-Fast. Here each program is scaled to norm 1, or SCS would take three times as long on
    the deepest network and fail. An answer a hair outside the feasible set is pulled back into it.
    """
    ellipsoid = torch.eye(INPUTS, dtype=torch.float64)
    for weight, following in pairwise(weights):
        quarter = weight @ ellipsoid @ weight.T / 4
        scale = torch.linalg.eigvalsh(quarter)[-1]
        found = (
            sdp(len(weight), following, quarter / scale + 1e-10 * torch.eye(len(weight)))[1].diag() / scale
        )
        roots = found.clamp(min=1e-6 * found.max()).sqrt()
        reach = torch.linalg.eigvalsh(roots[:, None] * quarter * roots)[-1]
        multipliers = torch.diag(roots.square() * min(1, 0.9999 / reach))
        ellipsoid = torch.linalg.inv(multipliers - multipliers @ quarter @ multipliers)
    return torch.linalg.eigvalsh(weights[-1] @ ellipsoid @ weights[-1].T)[-1].sqrt().item()


def lipsdp(weights: Sequence[Tensor]) -> float:
    """Fazlyab et al. (2019), split into one inequality for each layer: the same program, but faster."""
    *hidden, last = (weight.numpy() for weight in weights)
    square = cvxpy.Variable()
    form, constraints = square * np.eye(INPUTS), []
    for weight in hidden:
        multipliers = cvxpy.diag(cvxpy.Variable(len(weight), nonneg=True))
        passed_on = cvxpy.Variable((len(weight), len(weight)), symmetric=True)
        coupling = -multipliers @ weight
        constraints.append(cvxpy.bmat([[form, coupling.T], [coupling, 2 * multipliers - passed_on]]) >> 0)
        form = passed_on
    constraints.append(form >> last.T @ last)
    return cvxpy.Problem(cvxpy.Minimize(square), constraints).solve(cvxpy.SCS, eps=1e-6) ** 0.5


def _published(name: str, model: Path | nn.Module, best: float | None = None, **options: Any) -> Row:
    seconds, found = timed(lambda: lipcheck.estimate(model, tight=True, **options).network)
    peer, note = "The best known" if best else "Product", f"{seconds:.0f} s; product {found.product:.3g}"
    return Row(f"Bound of --tight on {name}", peer, found.upper, best or found.product, unit="", note=note)


def rows() -> Iterable[Row]:
    ours(random_weights(2, 2))  # Lazy imports are no part of the comparison.
    for layers, width in SIZES:
        weights, work = random_weights(layers, width), f"--tight on {layers}x{width}"
        seconds, bound = timed(partial(ours, weights))
        theirs, their_bound = timed(partial(eclipse, weights))
        speedup = 10 if (layers, width) == SIZES[-1] else None
        yield Row(f"Time of {work}", "ECLipsE", seconds, theirs, speedup=speedup)
        if speedup:
            passing = seconds_until(their_bound, weights)
            yield Row(f"Time until {work} is the tighter", "ECLipsE", passing, theirs, speedup)
        yield Row(f"Bound of {work}", "ECLipsE", bound, their_bound, at_most=1, unit="")
        if (layers - 1) * width <= MOST_LIPSDP_NEURONS:
            theirs, their_bound = timed(partial(lipsdp, weights))
            yield Row(f"Time of {work}", "LipSDP in cvxpy", seconds, theirs)
            yield Row(f"Bound of {work}", "LipSDP in cvxpy", bound, their_bound, at_most=1.005, unit="")
    if folder := os.environ.get("LIPCHECK_CORPUS"):
        with Path(folder, "INDEX.tsv").open() as index:
            published = [row for row in csv.DictReader(index, delimiter="\t") if row["best_known"]]
        for row in published:
            yield _published(row["file"], Path(folder, row["file"]), float(row["best_known"]))
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    yield _published("ResNet-18", resnet, input_shape=(1, 3, 224, 224))


if __name__ == "__main__":
    print_table(rows())
