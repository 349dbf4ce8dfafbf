"""The allowance for rounding, beside what torch's own kernels lose in each dtype."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.formats.running import as_it_runs
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from lipcheck.proof.floats.deviations import Deviations
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import bound_layers
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for
from tests.loops import monotone_matrix, plain_loop
from tests.models import Lambda, linear_of

FLAT, MAPS = (24,), (2, 6, 6)
SYMBOL = torch.fft.rfft(torch.linspace(-1, 1, 24) ** 2 / 8)


def far_batch_norm():
    layer = nn.BatchNorm1d(24)
    layer.running_mean.fill_(30)
    layer.running_var.uniform_(0.1, 2)
    return nn.Sequential(Lambda(lambda x: x + 30), layer)


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(super().forward(z) / 2 + x)


def recurrent(kind):
    return Lambda(lambda x, cell: cell(x.reshape(1, 2, 12))[0], kind(12, 3, batch_first=True))


def each(*layers):
    return Lambda(lambda x, *layers: torch.cat([layer(x).flatten(1) for layer in layers], 1), *layers)


BODIES = {
    "dense": (FLAT, lambda: nn.Sequential(nn.Linear(24, 300), nn.ReLU(), nn.Linear(300, 5))),
    "residual": (FLAT, lambda: Lambda(lambda x, f: x + f(x).relu() / 3, nn.Linear(24, 24))),
    "batch_norm": (FLAT, far_batch_norm),
    "curves": (
        FLAT,
        lambda: each(
            nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Softplus(0.1), nn.Mish(), nn.PReLU(),
            nn.Hardswish(), nn.Softsign(), nn.Tanhshrink(), nn.Hardtanh(-0.3, 0.7),
            Lambda(lambda x: x * x.sigmoid()),
        ),
    ),
    "vectors": (FLAT, lambda: each(nn.Softmax(1), nn.LogSoftmax(1), Lambda(lambda x: x.norm(2, 1, True)))),
    "normalisations": (FLAT, lambda: each(nn.LayerNorm(24), nn.RMSNorm(24), Lambda(F.normalize))),
    "products": (FLAT, lambda: Lambda(lambda x: (x.tanh() * x.flip(1).sigmoid()).cumsum(1))),
    "switch": (FLAT, lambda: Lambda(lambda x: torch.where(x > 0, x, x / 4))),
    "convolutions": (
        MAPS,
        lambda: each(
            nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), nn.Conv2d(2, 2, 3, groups=2),
            nn.ConvTranspose2d(2, 2, 3), nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)),
        ),
    ),
    "pools": (
        MAPS,
        lambda: each(
            nn.AvgPool2d(3), nn.AdaptiveAvgPool2d(4), nn.MaxPool2d(2), nn.Upsample(7, mode="bilinear"),
            nn.LPPool2d(2, 2), Lambda(lambda x: x.sum((2, 3))),
        ),
    ),
}  # fmt: skip
TARGETS, GRID = torch.arange(24) % 2, torch.linspace(-3, 2, 50).sin().reshape(1, 5, 5, 2) * 1.4
CENTRES = torch.linspace(0, 200, 30 * 24).cos().reshape(30, 24)
IN_FLOAT32 = {
    "index_add": (FLAT, lambda x: (x + 100).index_add(1, TARGETS, x)),
    "grid": (MAPS, lambda x: F.grid_sample(x, GRID.to(x), "bicubic", "reflection", False)),
    "distances": (FLAT, lambda x: torch.cdist(x + 10, (CENTRES + 10).to(x))),
    "lp_distances": (FLAT, lambda x: torch.cdist(x, CENTRES.to(x), 3)),
    "gradient": (FLAT, torch.func.grad(lambda x: (F.gelu(x) + F.mish(x) + x.tanh() + x.sigmoid()).sum())),
}
ITERATED = {
    "fft": lambda: Lambda(lambda x: torch.view_as_real(torch.fft.rfft(x))),
    "circulant": lambda: Lambda(lambda x: torch.fft.irfft(torch.fft.rfft(x[:, None]) * SYMBOL)),
    "rnn": lambda: recurrent(nn.RNN),
    "gru": lambda: recurrent(nn.GRU),
    "lstm": lambda: recurrent(nn.LSTM),
    "fixed_point": lambda: FixedPoint(Cell(24, 24), solver="iterate", tol=1e-3),
    "monotone": lambda: plain_loop(monotone_matrix(8), nn.Linear(24, 8), tol=1e-3),
    "equilibrium": lambda: Equilibrium(24, 8, tol=1e-3),
    "ode": lambda: NeuralODE(nn.Sequential(nn.Linear(24, 24), nn.Tanh())),
    "qp": lambda: ConvexQP(torch.eye(24), G=torch.eye(24)[:3], h=torch.zeros(3)),
}


def deviations_of(model, shape):
    loaded = lipcheck.load(model, input_shape=(1, *shape))
    running, choices = as_it_runs(loaded, loaded.graph, None), proposer_for(Effort(observe=False)).choices
    problem = Problem(running.graph)
    return Deviations(bound_layers(problem, choices), running.arithmetic, choices.at("roundoff")), problem


@torch.no_grad()
def lost_and_allowed(body, shape, dtype):
    """For each sample and output. The truth is the same weights in float64, at the point before rounding."""
    model = nn.Sequential(body, nn.Flatten()).to(dtype).eval()
    model.register_buffer("tells_the_dtype", torch.zeros((), dtype=dtype))
    x, (deviations, problem) = torch.randn(6, 1, *shape, dtype=torch.float64), deviations_of(model, shape)
    radius = torch.full((6,), 1e-3, dtype=torch.float64)
    output, _ = deviations.on_balls(problem, x.flatten(1), radius)
    points = x + 1e-3 * F.normalize(torch.randn_like(x).flatten(1)).reshape(x.shape)
    exact = copy.deepcopy(model).double()
    for layer in exact.modules():
        if hasattr(layer, "tol"):
            layer.tol = None
    lost = torch.cat([model(point.to(dtype)) - exact(point) for point in points]).abs()
    assert (lost.norm(dim=1) <= output.slip.length).all()
    return lost, output.slip.entries.flatten(1)


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_the_allowance_covers_what_torch_loses(name, is_narrow):
    dtype = (torch.float16, torch.bfloat16)[list(BODIES).index(name) % 2] if is_narrow else torch.float32
    torch.manual_seed(0)
    lost, allowed = lost_and_allowed(BODIES[name][1](), BODIES[name][0], dtype)
    assert lost.any() and (lost <= allowed).all()
    assert allowed.median() < 2000 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_the_allowance_covers_what_one_kernel_loses(name):
    torch.manual_seed(0)
    lost, allowed = lost_and_allowed(Lambda(IN_FLOAT32[name][1]), IN_FLOAT32[name][0], torch.float32)
    assert lost.any() and (lost <= allowed).all() and allowed.max() < 0.05


def test_the_allowance_covers_the_worst_order_of_summing():
    """One large term, and then many that are each just under half its last place."""
    x = torch.tensor([[1.0, *[0.999 * 2.0**-24] * 498, -1.0]])
    lost = x.double().sum() - np.add.accumulate(x.numpy()[0])[-1]
    deviations, problem = deviations_of(linear_of(torch.ones(1, 500)), (500,))
    output, _ = deviations.on_balls(problem, x.double(), torch.zeros(1, dtype=torch.float64))
    assert lost <= output.slip.entries.item() <= 1.05 * lost


@pytest.mark.parametrize("name", ITERATED)
def test_the_allowance_covers_what_an_iteration_loses(name):
    torch.manual_seed(0)
    lost, allowed = lost_and_allowed(ITERATED[name](), FLAT, torch.float32)
    assert lost.any() and (lost <= allowed).all() and allowed.max() < 0.1
