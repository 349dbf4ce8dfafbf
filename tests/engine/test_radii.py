import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.linalg import vector_norm

import lipcheck
from lipcheck.measurement.certifier import certifier_of
from lipcheck.options.settings import Settings
from lipcheck.progress import listen
from lipcheck.render.certify import certification_document
from tests.models import Lambda, linear_of, random_mlp
from tests.network.test_sharing import LIPCHECK, run_ranks
from tests.second_device import second_device
from tests.seeds import seeds

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.ReLU, nn.GELU, nn.LeakyReLU, nn.Hardswish, nn.Sigmoid]


def classifier(seed):
    """Two inputs, so that a dense search can cover a ball. Some have a skip, a maximum or a single score."""
    body = random_mlp(2, 12, 12, 4, activation=ACTIVATIONS[seed % 7], seed=seed).double()
    for layer in body[::2]:
        layer.weight.data *= 4
    heads = [
        lambda x, z: z,
        lambda x, z: z[:, :2] + x,
        lambda x, z: torch.maximum(z[:, :2], z[:, 2:]),
        lambda x, z: z[:, 0] - z[:, 1],
        lambda x, z: nn.functional.max_pool1d(z[:, None], 2)[:, 0],
    ]
    return Lambda(lambda x, body: heads[seed % 5](x, body(x)), body)


@torch.no_grad()
def predicted(model, x):
    scores = model(x).reshape(len(x), -1)
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()


def unit_ball(order):
    angles = torch.linspace(0, math.tau, 361, dtype=torch.float64)
    rim = torch.stack([angles.cos(), angles.sin()], 1)
    return (torch.linspace(0, 1, 12)[:, None, None] * rim / vector_norm(rim, order, 1, keepdim=True)).flatten(
        0, 1
    )


@pytest.mark.parametrize("seed", seeds(11))
def test_no_attack_and_no_dense_search_gets_inside_a_radius(seed):
    model, norm, limit = classifier(seed), (2, math.inf, 1)[seed % 3], 1.0 if seed % 4 == 1 else math.inf
    x = torch.randn(8, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).clamp(-1, 1)
    y, options = predicted(model, x), {"input_range": (-1, 1)} if limit == 1 else {}
    result = lipcheck.certify(model, data=(x, y), radius=0.4, norm=norm, tight=seed % 11 == 10, **options)
    assert max(result.radii) > 0
    for sample, label, radius, flip in zip(x, y, result.radii, result.attack_radii, strict=True):
        assert radius <= flip
        points = (sample + min(radius, 1e3) * (1 - 1e-12) * unit_ball(norm)).clamp(-limit, limit)
        assert (predicted(model, points) == label).all()


@pytest.fixture(scope="module")
def digits(samples):
    with np.load(samples / "digits.npz") as stored:
        return stored["x"][:30], stored["y"][:30]


def test_witnesses_flip_inside_the_ball_and_the_range(samples, digits, tmp_path):
    (x, y), file, tasks = digits, tmp_path / "w.npz", set()
    with listen(lambda task, *_: tasks.add(task)):
        result = lipcheck.certify(
            samples / "mlp.onnx", data=digits, radius=0.3, input_range=(0, 1), witness=file
        )
    points, index = np.load(file)["x"], np.load(file)["index"]
    assert 0 < len(index) == round(30 * (result.accuracy - result.attacked_accuracy)) and "Attacking" in tasks
    assert points.min() >= 0 and points.max() <= 1
    assert np.linalg.norm((points - x[index]).reshape(len(index), -1), axis=1).max() <= 0.3
    model = torch.load(samples / "mlp.pt", weights_only=False)
    assert (model(torch.tensor(points).float()).argmax(1).numpy() != y[index]).all()
    chart = certification_document(result).details[0]
    assert chart.marks[0].y == chart.second[0].y and max(m.x for m in chart.second if m.y) > max(result.radii)


@pytest.mark.parametrize("radius", [1e-4, 5.0])
def test_radii_are_sought_on_both_sides_of_the_one_asked(samples, digits, radius):
    result = lipcheck.certify(samples / "mlp.onnx", data=digits, radius=radius, norm="inf")
    assert np.median(result.radii) > 0.65 * np.median(result.attack_radii)


def test_splitting_decides_a_sample_that_linear_bounds_leave_open(samples, digits):
    options = {"data": (digits[0][:2], digits[1][:2]), "radius": 0.05, "norm": "inf"}
    default, tight = (lipcheck.certify(samples / "mlp.onnx", tight=each, **options) for each in (False, True))
    assert default.certified_accuracy < tight.certified_accuracy == tight.attacked_accuracy


def test_an_operator_without_a_linear_bound_is_named():
    model = nn.Sequential(lipcheck.nn.NeuralODE(linear_of(-torch.eye(2))))
    result = lipcheck.certify(model, data=([[1.0, 0.0]], [0]), radius=0.1, input_shape=(1, 2))
    assert 0 < result.radii[0] < math.sqrt(0.5) < result.attack_radii[0] < 0.75
    assert any("'0' (" in notice and "global" in notice for notice in result.notices)


@pytest.mark.parametrize("middle", [nn.Softmax(1), nn.LayerNorm(3), Lambda(nn.functional.normalize)])
def test_a_softmax_or_a_normalisation_has_a_local_bound(middle):
    model = nn.Sequential(linear_of([[1, 0], [0, 1], [-1, -1]]), middle, linear_of([[1, 0, 0], [0, 1, 0]]))
    result = lipcheck.certify(model, data=([[1.0, 0.0]], [0]), radius=0.1)
    assert 0.25 < result.radii[0] < math.sqrt(0.5) < result.attack_radii[0] and not result.notices


def test_the_witness_may_not_replace_the_data(tmp_path):
    np.savez(file := tmp_path / "data.npz", x=[[1.0, 0.0]], y=[0])
    with pytest.raises(lipcheck.LipcheckError, match="holds the data"):
        lipcheck.certify(linear_of(torch.eye(2)), data=file, radius=1, witness=file)


def test_the_jump_of_a_switch_comes_off_the_margin():
    """The sides differ by 2^-23 |b| on the switch, which flips a sample whose margin is smaller."""

    def reflected(x):
        a, b = x.chunk(2, 1)
        return torch.cat([torch.where(a > 0, (1 + 2.0**-23) * b + a, b), torch.full_like(a, 0) * a + 1000], 1)

    x = torch.tensor([[1e-9, 1000 - 5e-5], [-1e-9, 1000 - 5e-5]], dtype=torch.float64)
    assert predicted(reflected, x).tolist() == [0, 1]
    assert (
        max(lipcheck.certify(Lambda(reflected), data=(x, [0, 1]), radius=0.1, input_shape=(1, 2)).radii)
        <= 2e-9
    )


@pytest.mark.slow
def test_radii_do_not_depend_on_the_device():
    model, settings = lipcheck.load(classifier(0), input_shape=(1, 2)), Settings.of(device="cpu")
    x = torch.tensor([[0.5, -1.0]], dtype=torch.float64)
    y = predicted(classifier(0), x)

    def outcome(device, radius):
        certifier = certifier_of(model, replace(settings, device=device), x[:, None], y)
        return certifier.run(x, y, radius, witnesses=False)

    radius = 0.98 * outcome("cpu", 0.1).attack_radii[0]
    with torch.no_grad(), second_device() as name:
        there = outcome(name, radius)
    assert there.radii == pytest.approx(outcome("cpu", radius).radii, rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_share_the_samples(samples):
    model, data = samples / "mlp.onnx", samples / "digits.npz"
    command = [*LIPCHECK, "certify", str(model), "--data", str(data), "--radius", "0.2", "--format", "json"]
    (output, _, first), (silence, _, second) = run_ranks(command, command)
    assert (first, second, silence) == (0, 0, "")
    assert json.loads(output) == lipcheck.certify(model, data=data, radius=0.2).to_dict()
