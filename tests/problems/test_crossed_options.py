"""Random models under random options: every figure is compared with the original module in float64."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from tests.models import Lambda
from tests.random_models import ACTIVATIONS
from tests.seeds import seeds

WIDTH, POINTS = 4, 300


def random_block(rng):
    def layer():
        return nn.Linear(WIDTH, WIDTH)

    act, c = rng.choice(ACTIVATIONS)(), rng.choice([-1.0, 0.5, 1.0, 2.0])
    return rng.choice([
        nn.Sequential(layer(), act),
        Lambda(lambda x, f, a, g: c * x + g(a(f(x))), layer(), act, layer()),
        Lambda(lambda x, f, a: x - c * a(f(x)) @ f.weight, layer(), act),
        Lambda(lambda x, f: torch.cat([x[:, :1], f(x)[:, 1:] + c * x[:, 1:]], 1), layer()),
        Lambda(lambda x: torch.cat([x[:, :2].maximum(x[:, 2:]), (x[:, :2] + c - 1).minimum(x[:, 2:])], 1)),
        Lambda(lambda x: torch.where(x > 0, x, c * x).roll(1, 1)),
        Lambda(lambda x: (x * x + c * c * x.flip(1) ** 2 + 0.01).sqrt()),
        Lambda(lambda x: x - c * x.mean(1, keepdim=True)),
    ])  # fmt: skip


def random_region(rng, norm):
    """The options, and points in the region."""
    lo, unit = torch.randn(WIDTH).double(), torch.rand(POINTS, WIDTH).double()
    hi = lo + torch.tensor([1.0, 0.1, 2.0, rng.choice([0.0, 1.0])])
    steps = nn.functional.normalize(unit - 0.5, p=norm) * torch.rand(POINTS, 1)
    return rng.choice([
        ({}, 10 * steps),
        ({"input_range": (lo, hi)}, lo + (hi - lo) * unit),
        ({"around": lo[None], "within": 1.0}, lo + steps),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", seeds(9))
def test_both_ends_hold_under_any_options(seed, tmp_path):
    rng, norm = random.Random(seed), [2, 1, math.inf][seed % 3]
    torch.manual_seed(seed)
    model = nn.Sequential(*(random_block(rng) for _ in range(rng.randint(1, 3)))).eval()
    options, points = random_region(rng, norm)
    skip, (before, after) = rng.choice([0, 1, 0.5]), torch.rand(2, WIDTH).double() + 0.1
    before = before[:1] if "around" in options else before
    options |= {"minus_identity": skip, "input_scale": before, "output_scale": after, "norm": norm}
    report = lipcheck.estimate(model, input_shape=(1, WIDTH), witness=tmp_path / "w.npz", **options)
    original = copy.deepcopy(model).double()

    def function(x):
        return (original(x) - skip * x) / after

    slopes = torch.autograd.functional.jacobian(lambda x: function(x).sum(0), points).transpose(0, 1)
    slopes = slopes * before * (points.std(0) > 1e-9)
    assert torch.linalg.matrix_norm(slopes, norm).max() <= report.network.upper * (1 + 1e-9)
    a, b = (torch.from_numpy(np.load(tmp_path / "w.npz")[key]) for key in ("x1", "x2"))
    secant = (function(a) - function(b)).norm(norm) / ((a - b) / before).norm(norm)
    assert report.network.lower <= secant * (1 + 1e-6)
