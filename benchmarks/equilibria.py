"""The proof of a monotone equilibrium model beside cvxpy, and a swapped classifier beside the plain one.

The model has the size and the form of the MNIST monDEQ of Pabbaraju, Winston and Kolter (2021), with random
weights. Give the path of an .npz with W, U and C to measure a trained one as well.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cvxpy
import numpy as np
import torch
from torch import Tensor, nn

import lipcheck
from benchmarks.harness import ROOT, Row, print_table, timed
from lipcheck.budget import LOOP_TIGHT_WORK
from lipcheck.nn import FixedPoint
from lipcheck.ops.implicit.monotone import whitened
from lipcheck.search.loops.interior_point import feasible, tuned
from lipcheck.search.loops.programme import Programme

SOLVERS, NEAR = ("SCS", "CLARABEL"), 1.005
TARGET, RADIUS, STEPS, SEEDS = 3.0, 0.24, 1000, (0, 1, 2)


class Cell(nn.Module):
    def __init__(self, w: Tensor, u: Tensor) -> None:
        super().__init__()
        self.w, self.u = nn.Parameter(w), nn.Parameter(u)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return torch.relu(z @ self.w.T + x @ self.u.T)


def random_weights(inputs: int = 784, size: int = 40, margin: float = 20) -> list[Tensor]:
    torch.manual_seed(0)
    a, b, u, c = (torch.randn(*shape) for shape in ((size, size), (size, size), (size, inputs), (10, size)))
    return [(1 - margin) * torch.eye(size) - a.T @ a / 16 + (b - b.T) / 2, u / 8, c]


def by_cvxpy(weights: list[Tensor], solver: str, *, reduced: bool) -> float:
    """Only U U' matters, so a square U gives the same bound from a far smaller matrix."""
    w, u, c = (each.double().numpy() for each in weights)
    u = np.linalg.qr(u.T, mode="r").T if reduced else u
    multiplier, square = cvxpy.diag(cvxpy.Variable(len(w), nonneg=True)), cvxpy.Variable()
    mixed, driven = multiplier @ (np.eye(len(w)) - w), multiplier @ u
    block = cvxpy.bmat([[mixed + mixed.T - c.T @ c, -driven], [-driven.T, square * np.eye(u.shape[1])]])
    return cvxpy.Problem(cvxpy.Minimize(square), [(block + block.T) / 2 >> 0]).solve(solver) ** 0.5


def by_lipcheck(weights: list[Tensor]) -> float:
    """From the same matrices to the least bound that the multiplier gives."""
    w, u, c = (each.double() for each in weights)
    ends = w.new_zeros(len(w)), w.new_ones(len(w))
    programme = Programme.of(w[None], u, nn.functional.pad(c, (0, u.shape[1])), *ends)
    multiplier = tuned(programme, feasible(programme, LOOP_TIGHT_WORK), LOOP_TIGHT_WORK)[:, None]
    mixed, driven = multiplier * (torch.eye(len(w)) - w), multiplier * u
    return torch.linalg.eigvalsh(whitened((mixed + mixed.T)[None], c.T @ c + driven @ driven.T)).max().item()


def proofs(name: str, weights: list[Tensor]) -> Iterator[Row]:
    ours, bound = timed(lambda: by_lipcheck(weights), repeats=3)
    peers = {each: timed(partial(by_cvxpy, weights, each, reduced=True), repeats=2) for each in SOLVERS}
    fastest, best = min(peers, key=peers.get), peers["CLARABEL"][1]
    yield Row(f"{name}, the programme", f"cvxpy, {fastest}, square U", ours, peers[fastest][0], speedup=10)
    yield Row(f"{name}, its bound", "cvxpy, CLARABEL", bound, best, at_most=NEAR, unit="")
    w, u, c = weights
    model = nn.Sequential(FixedPoint(Cell(w, u), state_shape=[len(w)]), nn.Linear(*c.T.shape)).eval()
    model[1].weight.data, options = c, {"input_shape": (1, u.shape[1]), "max_bound": NEAR * best}
    whole, report = timed(lambda: lipcheck.check(model, tight=True, **options), repeats=2)
    as_written = timed(lambda: by_cvxpy(weights, "SCS", reduced=False))[0]
    yield Row(f"{name}, all of `check --tight`", "cvxpy, SCS, U as it is", whole, as_written, speedup=10)
    yield Row(f"{name}, all of `check --tight`", f"cvxpy, {fastest}, square U", whole, peers[fastest][0])
    found = report.network
    yield Row(
        f"{name}, proved",
        "cvxpy, CLARABEL",
        found.upper,
        best,
        at_most=NEAR,
        unit="",
        note=f"lower {found.lower:.5g}",
    )


def _uncertified(model: nn.Module, seed: int) -> tuple[float, float, float]:
    """Seconds, and the shares of the test digits that are wrong and that are not certified."""
    train, test = (ROOT / "sample_models" / name for name in ("digits_train.npz", "digits.npz"))
    options = {"target": TARGET, "radius": RADIUS, "steps": STEPS, "seed": seed, "input_shape": (1, 64)}
    seconds, done = timed(lambda: lipcheck.finetune(model, data=train, holdout=test, **options))
    found = lipcheck.certify(done.module, data=test, radius=RADIUS, input_shape=(1, 64))
    return seconds, 100 * (1 - found.accuracy), 100 * (1 - found.certified_accuracy)


def swapped_beside_plain() -> Iterator[Row]:
    plain = lipcheck.load(ROOT / "sample_models/mlp.pt").to_module()
    swapped = lipcheck.implicit(plain, layer=["*"], input_shape=(1, 64)).module
    ours, theirs = (np.mean([_uncertified(model, seed) for seed in SEEDS], 0) for model in (swapped, plain))
    costs = (("training", "s"), ("errors", "%"), (f"not certified at {RADIUS}", "%"))
    for (cost, unit), own, other in zip(costs, ours, theirs, strict=True):
        yield Row(
            f"Swapped digit classifier at bound {TARGET:g}, {cost}", "the plain one", own, other, unit=unit
        )


def rows() -> Iterator[Row]:
    yield from proofs("Random monDEQ, 784-40-10", random_weights())
    for path in map(Path, sys.argv[1:]):
        yield from proofs(path.stem, [torch.as_tensor(np.load(path)[name]).float() for name in "WUC"])
    yield from swapped_beside_plain()


if __name__ == "__main__":
    print_table(rows())
