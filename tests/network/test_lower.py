"""An observed slope is never above the constant, even where rounding or a solver's error is all it sees."""

import math
from fractions import Fraction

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


@pytest.mark.parametrize("edge", [1000.0, 2.0**20])
@pytest.mark.parametrize("region", ["scaled box", "ball"])
def test_a_kink_on_the_edge_of_a_region_is_not_crossed(edge, region):
    """A proof's region is rounded outward, over the kink. On the real one the model is x1 + 5."""
    model = Formula(lambda x: F.relu(100 * x[:, 0] - 100 * edge) + F.relu(x[:, 1] + 5))
    box = {
        "input_range": (np.array([[edge - 1, -1]]), np.array([[edge, 1]])),
        "input_scale": np.array([[0.7, 1]]),
    }
    options = {"around": np.array([[edge - 1, 0]]), "within": 1.0} if region == "ball" else box
    report = lipcheck.estimate(model, input_shape=(1, 2), norm="inf", gains=True, **options)
    assert 0.999 < report.network.lower <= 1
    assert report.gains.lower[0][0] == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_saved_witness_is_as_steep_as_lower_in_uneven_units(seed, tmp_path):
    torch.manual_seed(seed)
    model, scale = (
        nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)).double(),
        np.array([[1e-4, 1e4]]),
    )
    options = {"input_range": (1, 2), "input_scale": scale, "norm": "inf", "witness": tmp_path / "w.npz"}
    lower = lipcheck.estimate(model, input_shape=(1, 2), **options).network.lower
    exact, saved = np.vectorize(Fraction), np.load(tmp_path / "w.npz")
    (first, bias, last), ends = (
        (exact(p.detach()) for p in [*model.parameters()][:3]),
        (saved["x1"], saved["x2"]),
    )
    rise = np.subtract(*(np.maximum(exact(x) @ first.T + bias, 0) @ last.T for x in ends))
    assert lower <= abs(rise).max() / abs((exact(ends[0]) - exact(ends[1])) / exact(scale)).max()


def test_a_batch_norm_whose_bias_cancels_its_mean_is_read():
    model = nn.BatchNorm1d(2).eval()
    model.running_mean.fill_(3e4), model.bias.data.fill_(3e4)
    network = lipcheck.estimate(model, input_shape=(1, 2)).network
    assert 0.999 < network.lower <= (1 + model.eps) ** -0.5 <= network.upper < 1


@pytest.mark.parametrize(("inputs", "outputs"), [(300, 200), (200, 300), (1030, 1030)])
def test_a_lone_dense_layer_is_observed_at_its_singular_value(inputs, outputs, tmp_path):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs).double()
    network = lipcheck.estimate(layer, input_shape=(1, inputs), witness=tmp_path / "w.npz").network
    step = torch.from_numpy(np.subtract(*(np.load(tmp_path / "w.npz")[name] for name in ("x1", "x2"))))
    truth, seen = torch.linalg.matrix_norm(layer.weight, 2), (step @ layer.weight.T).norm() / step.norm()
    assert truth * (1 - 1e-6) <= network.lower <= seen <= network.upper <= truth * (1 + 2e-4)
