"""An observed slope is never above the constant, even where rounding or a solver's error is all it sees."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck import budget
from lipcheck.nn import NeuralODE
from lipcheck.ops import LogSoftmax, Softmax
from lipcheck.proof.problem import Problem
from lipcheck.search.effort import Effort
from lipcheck.search.lower import steepest
from tests.models import random_mlp


class Formula(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def offset_layer():
    layer = nn.Linear(3, 1, dtype=torch.float64)
    layer.weight.data = torch.tensor([[0.3, 0.7, 0.1]], dtype=torch.float64)
    nn.init.constant_(layer.bias, -1.1e6)
    return layer


def gelu_slope(x):
    return math.erfc(-x / math.sqrt(2)) / 2 + x * math.exp(-x * x / 2) / math.sqrt(math.tau)


CONFIDENT = torch.tensor([30.0, 0.0, 0.0])

CANCELLING = {
    "bias": (offset_layer, (1e6, 1e6 + 1), math.sqrt(0.59)),
    "layer_norm": (lambda: nn.LayerNorm(3), (1e4, 1e4 + 1e-4), 1e-5**-0.5),
    "centred_sum": (lambda: Formula(lambda x: F.layer_norm(x, (3,)).sum()), (1e4, 1e4 + 1), 0.0),
    "hard_sigmoid": (nn.Hardsigmoid, (-3, -3 + 1e-5), 1 / 6),
    "gelu_tail": (lambda: Formula(lambda x: 1e12 * F.gelu(x)), (-7, -6.9), -1e12 * gelu_slope(-6.9)),
    "tanh_shrink": (nn.Tanhshrink, (-1e-6, 1e-6), math.tanh(1e-6) ** 2),
    "gate": (lambda: Formula(lambda x: x * x.tanh()), (0, 1e-9), 2e-9),
    "log_softmax": (
        lambda: Formula(lambda x: x.log_softmax(-1)[:, 0]),
        (CONFIDENT, CONFIDENT + 1),
        math.sqrt(6) * math.exp(-29),
    ),
    "neural_ode": (lambda: NeuralODE(Formula(lambda z: -3 * z)), (0, 1e-3), math.exp(-3)),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_cancellation_is_not_taken_for_a_slope(name):
    make, box, constant = CANCELLING[name]
    network = lipcheck.estimate(make(), input_shape=(1, 3), input_range=box).network
    assert network.lower <= constant * (1 + 1e-12)
    assert constant <= network.upper * (1 + 1e-12)


@pytest.mark.parametrize("name", ["bias", "layer_norm", "hard_sigmoid", "neural_ode"])
def test_the_allowance_leaves_a_useful_slope(name):
    make, box, constant = CANCELLING[name]
    assert lipcheck.estimate(make(), input_shape=(1, 3), input_range=box).network.lower > 0.8 * constant


@pytest.mark.parametrize(("kind", "expected"), [(Softmax, 1 / 6), (LogSoftmax, -math.log(6))])
def test_huge_equal_logits_share_the_probability(kind, expected):
    assert torch.allclose(kind((0, 1)).run(torch.full((2, 3), 1e30)), torch.tensor(expected))


def test_resampling_finds_a_sliver_that_no_gradient_points_to():
    def tent(x):
        return (1 - 30 * (x - 0.3).abs().sum(1, keepdim=True)).relu()

    network = lipcheck.estimate(Formula(tent), input_shape=(1, 2), input_range=(-1, 1), tight=True).network
    assert network.lower == pytest.approx(30 * math.sqrt(2), rel=1e-3)


@pytest.mark.parametrize("norm", [1, 2])
def test_a_witness_stays_in_the_ball(norm, tmp_path):
    torch.manual_seed(0)
    centre = torch.randn(1, 6)
    lipcheck.estimate(random_mlp(6, 8, 2), around=centre, within=0.3, norm=norm, witness=tmp_path / "w.npz")
    for name in ("x1", "x2"):
        assert (torch.tensor(np.load(tmp_path / "w.npz")[name]) - centre).flatten().norm(norm) <= 0.3


def test_a_graph_too_large_to_differentiate_whole_gets_a_slope(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 1, 3))
    usual = lipcheck.estimate(model, input_shape=(1, 1, 12, 12)).network
    monkeypatch.setattr(budget, "MOST_ACTIVATIONS", 10)
    assert usual.lower / 4 < lipcheck.estimate(model, input_shape=(1, 1, 12, 12)).network.lower <= usual.upper


@pytest.mark.slow
def test_resnet18_shows_a_slope_of_400():
    timm = pytest.importorskip("timm")
    model = lipcheck.load(
        timm.create_model("resnet18.a1_in1k", pretrained=True), input_shape=(1, 3, 224, 224)
    )
    assert steepest.steepest_secant(Problem(model.graph), Effort(), thorough=True).slope >= 400
