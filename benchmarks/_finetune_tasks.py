"""A classifier, a controller and a denoiser, each trained plainly, with a target and a cost to compare."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import lipcheck

Loss = Callable[[nn.Module, Tensor], Tensor]
"""Of a model, on some rows of the data."""

BATCH = 256
RADIUS, NOISE = 0.25, 15 / 255


@dataclass(frozen=True)
class Task:
    name: str
    model: nn.Sequential
    target: float
    x: Tensor
    costs: dict[str, Callable[[nn.Module], float]]
    """By their units, on held-out inputs. Lower is better."""
    labels: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.x.shape[1:])


def train(model: nn.Module, x: Tensor, loss: Loss, steps: int, rate: float, batch: int = BATCH) -> None:
    optimiser = torch.optim.Adam(model.train().parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        rows = torch.randint(len(x), (batch,))
        optimiser.zero_grad()
        loss(model, rows).backward()
        optimiser.step()
        schedule.step()
    model.eval()


def _mlp(ins: int, width: int, outs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(ins, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outs)
    )


def _digits(name: str) -> tuple[Tensor, Tensor]:
    with np.load(f"sample_models/{name}.npz") as arrays:
        return torch.from_numpy(arrays["x"]).flatten(1), torch.from_numpy(arrays["y"])


def classifier() -> Task:
    """The sample digits."""
    x, y = _digits("digits_train")
    test_x, test_y = _digits("digits")
    model = _mlp(64, 48, 10)
    target = 5.0
    train(model, x, lambda net, rows: nn.functional.cross_entropy(net(x[rows]), y[rows]), 500, 1e-2)

    def by_bound(candidate: nn.Module) -> float:
        """A margin of sqrt(2) L r proves the radius r for any model with the bound L."""
        top = candidate(test_x).topk(2)
        wide = top.values[:, 0] - top.values[:, 1] >= math.sqrt(2) * target * RADIUS
        return 100 - 100 * (wide & (top.indices[:, 0] == test_y)).float().mean().item()

    def by_certify(candidate: nn.Module, tight: bool) -> float:
        found = lipcheck.certify(candidate, data=(test_x, test_y), radius=RADIUS, tight=tight)
        return 100 - 100 * found.certified_accuracy

    costs = {
        "% not certified by the bound alone": by_bound,
        "% not certified by `certify`": partial(by_certify, tight=False),
        "% not certified by `certify --tight`": partial(by_certify, tight=True),
    }
    return Task("Classifier", model, target, x, costs, y)


def controller() -> Task:
    """Imitates a saturated law for a pendulum, whose steepest slope is a little below the target."""
    x, model = torch.rand(12_000, 2) * 6 - 3, _mlp(2, 48, 1)
    torque = 2 * torch.tanh(-(2 * x[:, :1].sin() + 0.8 * x[:, 1:]) / 2)
    train(model, x, lambda net, rows: (net(x[rows]) - torque[rows]).square().mean(), 800, 1e-2)
    old = model(x[:2000]).detach()

    def cost(candidate: nn.Module) -> float:
        return 100 * ((candidate(x[:2000]) - old).norm() / (old - old.mean()).norm()).item()

    return Task("Controller", model, 2.3, x[2000:], {"% error": cost})


def denoiser() -> Task:
    """Predicts the noise in patches of scikit-learn's two photographs."""
    photos = torch.tensor(np.stack(load_sample_images().images)).float().mean(-1) / 255
    clean = photos.unfold(1, 12, 12).unfold(2, 12, 12).reshape(-1, 1, 12, 12)
    clean, noise = clean[torch.randperm(len(clean))], NOISE * torch.randn(clean.shape)
    widths = (1, 8), (8, 8), (8, 8), (8, 1)
    layers = [each for ends in widths for each in (nn.Conv2d(*ends, 3, padding=1), nn.ReLU())]
    x, model = clean + noise, nn.Sequential(*layers[:-1])
    seen, wanted = x[500:], noise[500:]
    train(
        model, seen, lambda net, rows: (net(seen[rows]) - wanted[rows]).square().mean(), 1200, 1e-2, batch=32
    )

    def cost(candidate: nn.Module) -> float:
        return 100 * ((candidate(x[:500]) - noise[:500]).square().mean() / NOISE**2).item()

    return Task("Denoiser", model, 0.99, seen, {"% of the noise's power left": cost})
