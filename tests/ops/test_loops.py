"""Equations that are no contractions, against cvxpy, every pattern of slopes, and dense Jacobians."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.nn import Equilibrium, FixedPoint
from tests.loops import Body, dense, mondeq, monotone_matrix, plain_loop, semidefinite_bound, steepest_pattern
from tests.ops.test_implicit_rules import upper as upper_without_a_search
from tests.oracles import jacobian, jacobian_norm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(model, *shape, **options):
    return lipcheck.estimate(model.eval(), input_shape=(1, *shape), **options).network


def upper(model, *shape, **options):
    return upper_without_a_search(model.eval(), (1, *shape), **options)


def test_strong_negative_feedback_has_its_exact_constant():
    found = network(plain_loop(torch.tensor([[-5.0]]), torch.eye(1)), 1)
    assert (1 - 1e-5) / 6 < found.lower <= 1 / 6 <= found.upper < (1 + 1e-8) / 6


@pytest.mark.parametrize("spread", [0.0, 1.5])
def test_the_bound_is_the_programmes_and_the_slope_is_the_constant(spread, tmp_path):
    w, u, c = monotone_matrix(8, spread=spread), torch.randn(8, 12), torch.randn(3, 8)
    model, proof = nn.Sequential(plain_loop(w, u), dense(c)), tmp_path / "proof.npz"
    found, truth = network(model, 12, certificate=proof), steepest_pattern(w, u, c)
    assert 0.97 * truth <= found.lower <= truth <= found.upper
    assert upper(model, 12, tight=True) == pytest.approx(semidefinite_bound(w, u, c), rel=2e-3)
    assert lipcheck.verify(model, input_shape=(1, 12), certificate=proof).passed
    model[0].f.layers[0].weight.data += 0.4 * (torch.eye(8) - w)
    assert not lipcheck.verify(model, input_shape=(1, 12), certificate=proof).passed


def test_an_equilibrium_layer_is_bounded_with_the_layers_around_it():
    layer, before, after = Equilibrium(5, 6), torch.randn(5, 9), torch.randn(2, 6)
    nn.init.normal_(layer.feedback, std=0.4)
    best = semidefinite_bound(layer.recurrent_weight, layer.input.weight @ before, after)
    assert upper(nn.Sequential(dense(before), layer, dense(after)), 9, tight=True) == pytest.approx(
        best, rel=2e-3
    )


@pytest.mark.parametrize("norm", [2, 1, "inf"])
@pytest.mark.parametrize(
    ("activation", "slopes"),
    [
        (F.leaky_relu, (0.01, 1)),
        (torch.sigmoid, (0, 0.25)),
        (lambda v: -F.relu(-v), (0, 1)),
        (lambda v: 0.5 * torch.tanh(v) + 1, (0, 0.5)),
        (F.gelu, (-0.1289, 1.1289)),
    ],
)
def test_other_activations_and_norms(activation, slopes, norm):
    w, u = monotone_matrix(5, margin=1, symmetric=0.8, skew=0.6), torch.randn(5, 7)
    found, truth = (
        network(plain_loop(w, u, activation), 7, norm=norm),
        steepest_pattern(w, u, torch.eye(5), slopes, norm),
    )
    assert 0.85 * truth <= found.lower <= truth * (1 + 1e-3) and truth <= found.upper


def test_a_slope_is_found_inside_a_range():
    w, u, c = monotone_matrix(8), torch.randn(8, 60), torch.randn(3, 8)
    found = network(nn.Sequential(plain_loop(w, u), dense(c)), 60, input_range=(0, 1))
    assert found.lower >= 0.95 * steepest_pattern(w, u, c)


def test_the_published_spelling_has_the_bound_of_its_matrix():
    layer = mondeq(4, 6)
    a, b, u = (each.weight.detach() for each in layer.f.layers)
    best = semidefinite_bound(0.5 * torch.eye(6) - a.T @ a + b - b.T, u, torch.eye(6))
    assert upper(layer, 4) == pytest.approx(best, rel=1e-3)


SPELLINGS = {
    "two activations": lambda z, x, w, v: F.relu(x - v(torch.tanh(w(z))) @ v.weight @ w.weight),
    "state before the activation": lambda z, x, w, v: x - w(F.relu(z)) @ w.weight,
    "skip": lambda z, x, w, v: 0.5 * z + F.relu(x - w(z) @ w.weight),
    "input past the activation": lambda z, x, w, v: F.relu(-w(z) @ w.weight) + v(x),
    "halves": lambda z, x, w, v: torch.cat(
        [f(h) for f, h in zip((F.relu, F.tanh), (x - w(z) @ w.weight).chunk(2, 1), strict=True)], 1
    ),
    "curved drive": lambda z, x, w, v: F.relu(v(x.sin()) - w(z) @ w.weight),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_are_proved_above_their_slopes(name):
    weight = torch.linalg.qr(torch.randn(4, 4)).Q * 2 if name != "two activations" else 2 * torch.eye(4)
    layer = FixedPoint(
        Body(SPELLINGS[name], dense(weight * torch.rand(4).add(0.7)), dense(torch.eye(4)))
    ).double()
    slope = max(jacobian_norm(layer, torch.randn(1, 4) * scale) for scale in (0.01, 0.3, 1, 1, 3))
    assert slope <= upper(layer, 4) <= 4 * slope


@pytest.mark.parametrize(
    "w",
    [
        [[0.0, -2], [-2, 0]],
        [[1.0, 0], [0, 0]],
        [[1.0000001, 0], [0, -9]],
        [[0.0, -1], [-1, 0]],
    ],
)
def test_an_equation_that_is_not_one_to_one_passes_no_gate(w):
    model = nn.Sequential(plain_loop(torch.tensor(w), torch.eye(2), max_iter=30), nn.Linear(2, 2))
    assert not lipcheck.check(model, input_shape=(1, 2), max_bound=1e300).passed


def _wrapped(x):
    return F.pad(x, (1, 1, 1, 1), mode="circular")


def _kernel(like, *shape):
    return torch.arange(math.prod(shape)).square().sin().view(shape).to(like) / 2


def _and_back(z, kernel, **options):
    image = F.conv2d(z, kernel, **options)
    return -F.conv_transpose2d(image, kernel, output_padding=options.get("stride", 1) - 1, **options)


FILTERS = {
    "zeros": lambda z: F.conv2d(z, _kernel(z, 2, 2, 3, 3), padding=1),
    "circular": lambda z: F.conv2d(_wrapped(z), _kernel(z, 2, 2, 3, 3)),
    "one-sided": lambda z: F.conv2d(F.pad(z, (2, 0, 0, 1)), _kernel(z, 2, 2, 2, 3)),
    "dilated, in groups": lambda z: F.conv2d(z, _kernel(z, 2, 1, 3, 3), padding=2, dilation=2, groups=2),
    "and back": lambda z: _and_back(z, _kernel(z, 3, 2, 3, 3), padding=1) + 0.5 * z,
    "strided and back": lambda z: _and_back(z, _kernel(z, 3, 2, 3, 3), padding=1, stride=2) + 0.5 * z,
    "wrapped and cropped": lambda z: F.conv_transpose2d(_wrapped(z), _kernel(z, 2, 2, 3, 3))[..., 2:-2, 2:-2],
    "rolled, channels swapped": lambda z: F.conv2d(z.roll(1, 3).flip(1), _kernel(z, 2, 2, 1, 1)),
}
SHAPE = (2, 12, 12)


def _only_by_frequency(monkeypatch):
    for name in ("LOOP_SMALL", "LOOP_MOST_NEURONS"):
        monkeypatch.setattr(f"lipcheck.budget.{name}", 0)


def _filtered(name, top, monkeypatch):
    """Scaled so that the symmetric part of W has this largest eigenvalue. It cannot be written out."""
    _only_by_frequency(monkeypatch)
    w = jacobian(FILTERS[name], torch.zeros(1, *SHAPE))
    scale = top / torch.linalg.eigvalsh(w + w.T)[-1].item() * 2
    layer = FixedPoint(Body(lambda z, x: F.relu(scale * FILTERS[name](z) + x)), max_iter=50)
    return layer, scale * w


@pytest.mark.parametrize("name", FILTERS)
def test_a_convolutional_loop_is_proved_by_frequency(name, monkeypatch):
    layer, w = _filtered(name, 0.7, monkeypatch)
    patterns = (torch.rand(6, len(w), 1) < torch.linspace(1, 0.5, 6)[:, None, None]).double()
    identity = torch.eye(len(w))
    slope = torch.linalg.matrix_norm(
        torch.linalg.solve(identity - patterns * w, patterns * identity), 2
    ).max()
    assert slope <= upper(layer, *SHAPE) <= 10


@pytest.mark.parametrize("name", ["and back", "strided and back"])
def test_a_symmetric_filter_just_past_1_has_no_bound(name, monkeypatch):
    assert upper(_filtered(name, 1.001, monkeypatch)[0], *SHAPE) is None


def test_a_border_that_is_set_to_zero_is_part_of_the_activation(monkeypatch):
    def f(z, x):
        z = F.relu(x + _and_back(z, 3 * _kernel(z, 2, 2, 3, 3), padding=1)).clone()
        z[..., :1, :] = 0
        return z

    _only_by_frequency(monkeypatch)
    assert 0.99 <= upper(FixedPoint(Body(f)), *SHAPE) <= 1.01


@pytest.mark.parametrize("channels", [3, 4])
def test_channels_keep_their_multipliers_under_a_flat_state(channels, monkeypatch):
    _only_by_frequency(monkeypatch)
    mixing = nn.Conv2d(channels, channels, 1, bias=False)
    mixing.weight.data = -torch.eye(channels)[..., None, None]
    mixing.weight.data[0, 1] = 20
    maps, head = (-1, channels, 4, 4), torch.zeros(1, 16 * channels)
    head[0, 5] = 1
    layer = FixedPoint(Body(lambda z, x, w: F.relu(w(z.view(maps)) + x.view(maps)).flatten(1), mixing))
    assert math.hypot(1 / 2, 20 / 4) <= upper(nn.Sequential(layer, dense(head)), 16 * channels) < 12


def test_a_neuron_without_axes():
    found = network(FixedPoint(Body(lambda z, x: x - 3 * F.relu(z.sum()))), 6)
    assert 0.99 < found.lower <= 1 <= found.upper


def test_a_monotone_classifier_has_radii_near_those_of_its_bound():
    model = nn.Sequential(
        plain_loop(monotone_matrix(16, 10, 4, 8), nn.Linear(400, 16)), nn.Linear(16, 3, bias=False)
    )
    x = torch.randn(8, 400)
    scores, bound = model(x).detach(), upper(model, 400)
    radii = torch.tensor(lipcheck.certify(model, data=(x, scores.argmax(1)), radius=0.1).radii)
    assert (radii / (-scores.topk(2).values.diff()[:, 0] / bound / 2**0.5)).median() > 0.7
    assert (model(x + radii[:, None] * F.normalize(torch.randn_like(x))).argmax(1) == scores.argmax(1)).all()


def test_rescaling_leaves_a_weight_that_a_loop_shares():
    shared = dense(0.2 * torch.randn(3, 3))
    model = nn.Sequential(
        FixedPoint(Body(lambda z, x, w: F.relu(w(z) + 3 * x), shared)), shared, nn.Linear(3, 2)
    )
    target = upper(model, 3) / 2
    done = lipcheck.normalize(model, target=target, input_shape=(1, 3))
    assert done.module[1].weight.equal(shared.weight) and upper(done.module, 3, tight=True) <= target * 1.001
