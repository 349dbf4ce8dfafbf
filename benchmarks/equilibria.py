"""The proof of a monotone equilibrium model beside cvxpy, and a swapped classifier beside the plain one.

The model has the size and the form of the MNIST monDEQ of Pabbaraju, Winston and Kolter (2021), with random
weights. Give the path of an .npz with W, U and C to measure a trained one as well.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import cvxpy
import numpy as np
import torch
from torch import Tensor, nn

import lipcheck
from benchmarks.harness import ROOT, Row, print_table, timed
from lipcheck.nn import FixedPoint

SOLVERS, NEAR = ("SCS", "CLARABEL"), 1.005
TARGET, RADIUS, STEPS, SEEDS = 3.0, 0.24, 1000, (0, 1, 2)


class Cell(nn.Module):
    def __init__(self, w: Tensor, u: Tensor) -> None:
        super().__init__()
        self.w, self.u = nn.Parameter(w), nn.Parameter(u)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return torch.relu(z @ self.w.T + x @ self.u.T)


def random_weights(inputs: int = 784, size: int = 87, margin: float = 20) -> list[Tensor]:
    torch.manual_seed(0)
    a, b, u, c = (torch.randn(*shape) for shape in ((size, size), (size, size), (size, inputs), (10, size)))
    return [(1 - margin) * torch.eye(size) - a.T @ a / 16 + (b - b.T) / 2, u / 8, c]


def by_cvxpy(weights: list[Tensor], solver: str) -> float:
    """Only U U' matters, so the peer gets a square U. That makes its matrix a fifth as wide."""
    w, u, c = (each.double().numpy() for each in weights)
    u = np.linalg.qr(u.T, mode="r").T
    multiplier, square = cvxpy.diag(cvxpy.Variable(len(w), nonneg=True)), cvxpy.Variable()
    mixed, driven = multiplier @ (np.eye(len(w)) - w), multiplier @ u
    block = cvxpy.bmat([[mixed + mixed.T - c.T @ c, -driven], [-driven.T, square * np.eye(u.shape[1])]])
    return cvxpy.Problem(cvxpy.Minimize(square), [(block + block.T) / 2 >> 0]).solve(solver) ** 0.5


def proofs(name: str, weights: list[Tensor]) -> Iterator[Row]:
    """The whole call, with the reading of the model, beside the peer's solve alone."""
    w, u, c = weights
    model = nn.Sequential(FixedPoint(Cell(w, u), state_shape=[len(w)]), nn.Linear(*c.T.shape)).eval()
    model[1].weight.data, shape = c, (1, u.shape[1])
    peers = {solver: timed(lambda solver=solver: by_cvxpy(weights, solver)) for solver in SOLVERS}
    best = peers["CLARABEL"][1]
    seconds, report = timed(
        lambda: lipcheck.check(model, input_shape=shape, max_bound=NEAR * best, tight=True), repeats=2
    )
    for solver, (theirs, bound) in peers.items():
        yield Row(
            f"{name}, proved", f"cvxpy, {solver}", seconds, theirs, speedup=10, note=f"it gives {bound:.5g}"
        )
    yield Row(f"{name}, bound", "cvxpy, CLARABEL", report.network.upper, best, at_most=NEAR, unit="")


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
    yield from proofs("Random monDEQ, 784-87-10", random_weights())
    for path in map(Path, sys.argv[1:]):
        yield from proofs(path.stem, [torch.as_tensor(np.load(path)[name]).float() for name in "WUC"])
    yield from swapped_beside_plain()


if __name__ == "__main__":
    print_table(rows())
