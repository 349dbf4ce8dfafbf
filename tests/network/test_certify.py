import math

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from tests.models import Lambda, linear_of


def attack(model, x, y, radii, norm):
    """Projected gradient ascent on each rival class's lead, inside each sample's own ball."""
    x, radii = x.repeat_interleave(10, 0), radii.repeat_interleave(10).reshape(-1, 1, 1, 1)
    y, rivals = y.repeat_interleave(10), torch.arange(10).repeat(len(y))
    delta = torch.zeros_like(x, requires_grad=True)

    def size(tensor):
        return torch.linalg.vector_norm(tensor, float(norm), dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)

    for _ in range(20):
        scores = model(x + delta)
        (gradient,) = torch.autograd.grad(
            (scores.gather(1, rivals[:, None]) - scores.gather(1, y[:, None])).sum(), delta
        )
        step = gradient.sign() if norm == "inf" else gradient**5 if norm == 1 else gradient
        moved = delta.detach() + step / size(step) * radii / 3
        delta = (
            moved.clamp(-radii, radii) if norm == "inf" else moved * (radii / size(moved)).clamp(max=1)
        ).requires_grad_()
    return (model(x + delta).argmax(1) != y).reshape(-1, 10).any(1)


@pytest.mark.parametrize(("norm", "tight"), [(2, False), (2, True), ("inf", False), (1, False)])
def test_no_attack_flips_a_sample_inside_its_radius(samples, norm, tight):
    with np.load(samples / "digits.npz") as digits:
        x, y = torch.from_numpy(digits["x"][:60]).double(), torch.from_numpy(digits["y"][:60])
    result = lipcheck.certify(samples / "mlp.onnx", data=(x, y), radius=0.01, norm=norm, tight=tight)
    model, radii = torch.load(samples / "mlp.pt", weights_only=False).double(), torch.tensor(result.radii)
    correct = model(x).argmax(1) == y
    assert torch.equal(radii > 0, correct) and result.accuracy == correct.double().mean()
    assert result.certified_accuracy == (radii >= 0.01).double().mean()
    assert not attack(model, x, y, radii, norm)[correct].any()
    assert attack(model, x, y, 60 * radii, norm)[correct].any(), "the attack is too weak to show anything"


PLACES, UPDATES = torch.zeros(1, 100, dtype=torch.long), torch.full((1, 100), 4e-4)


@pytest.mark.parametrize(
    "added",
    [
        lambda x: x.index_add(1, PLACES[0], UPDATES.to(x)),
        lambda x: x.scatter_add(1, PLACES, UPDATES.to(x)),
        lambda x: x.index_put((PLACES[0], PLACES[0]), UPDATES[0].to(x), accumulate=True),
    ],
)
def test_constants_that_a_scatter_adds_one_by_one_can_all_be_lost(added):
    model, x = Lambda(lambda x: torch.cat([added(x), x.new_full((1, 1), 9999.998)], 1)), torch.tensor([[1e4]])
    assert [model(point).argmax() for point in (x, x - 0.003)] == [0, 1]
    data = torch.cat([x, x + 1]), [0, 0]
    near, far = lipcheck.certify(model, data=data, radius=0.01, norm="inf", input_shape=(1, 1)).radii
    assert near < 0.003 and far > 0.5


@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_a_constant_score_counts(norm):
    model = Lambda(lambda x: torch.cat([x.relu(), x.new_ones(1, 1)], 1))
    result = lipcheck.certify(
        model, data=(torch.tensor([[3.0]]), [0]), radius=5, norm=norm, input_shape=(1, 1)
    )
    assert 1.99 < result.radii[0] <= 2


def test_a_linear_classifier_gets_its_distance_to_the_boundary():
    model = nn.Sequential(linear_of([[1, 0], [1, 1], [-5, 0]]), nn.Softmax(1))
    result = lipcheck.certify(model, data=([[3.0, -0.5], [3.0, 0.5]], [0, 0]), radius=0.4)
    assert result.radii == pytest.approx((0.5, 0), rel=1e-4) and result.certified_accuracy == 0.5


def certify_single(head, **options):
    """The boundary is at z = 0, which lies 1.4 and 0.6 from the two samples."""
    model = Lambda(lambda x, layer: head(layer(x)), linear_of([[3, 4]]))
    return lipcheck.certify(model, data=([[1.0, 1.0], [-1.0, 0.0]], [1, 0]), radius=1, **options)


@pytest.mark.parametrize(
    "head",
    [lambda z: z, torch.sigmoid, torch.tanh, lambda z: z.sigmoid()[:, 0], lambda z: z.sigmoid()[..., 0]],
)
def test_a_single_output_is_a_two_class_model(head):
    result = certify_single(head)
    assert result.radii == pytest.approx((1.4, 0.6), rel=1e-4) and result.accuracy == 1


@pytest.mark.parametrize(
    "head",
    [
        lambda z: torch.cat([-z, z], 1).softmax(1)[:, 1],
        lambda z: torch.cat([-z, z], 1).sigmoid()[:, 1],
        lambda z: 1 - (-z).sigmoid(),
        lambda z: (z.tanh() + 1) / 2,
        nn.Hardsigmoid(),
        lambda z: (z + 0.55).relu().tanh(),
        lambda z: torch.cat([-z, z], 1).softmax(1) @ torch.tensor([[0.0], [1.0]]),
    ],
)
def test_any_probability_is_compared_with_one_half(head):
    result = certify_single(head)
    assert result.predictions == (1, 0)
    assert 0 < result.radii[0] <= 1.4 and 0 < result.radii[1] <= 0.6


def test_a_logit_that_lies_between_0_and_1_on_the_range_is_no_probability():
    model = Lambda(lambda x: x / 2)
    result = lipcheck.certify(model, data=([[0.5]], [1]), radius=0.1, input_range=(0, 1), input_shape=(1, 1))
    assert result.predictions == (1,)


@pytest.mark.parametrize("head", [nn.LogSigmoid(), nn.Softplus(), lambda z: 100 * z.sigmoid()])
def test_a_single_output_with_no_known_threshold_is_refused(head):
    with pytest.raises(lipcheck.LipcheckError, match="never changes sign"):
        certify_single(head)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: 1 - torch.cat([-z, -z, z], 1).softmax(1)[:, :2].sum(1),
        lambda z: z.sigmoid() + (z / 2).sigmoid() - z.sigmoid() * (z / 2).sigmoid(),
    ],
)
def test_a_probability_that_intervals_cannot_prove_is_not_taken_for_a_logit(head):
    with pytest.raises(lipcheck.LipcheckError, match="looks like a probability"):
        certify_single(head)


@pytest.mark.parametrize(("t1", "least"), [(1, 0.7), (4, 0.6), (30, 0)])
def test_an_integrators_error_is_no_margin(t1, least):
    """The flow scales its input by exp(-t1), so the boundary stays on the diagonal."""
    model = lipcheck.nn.NeuralODE(linear_of(-torch.eye(2)), t1=t1)
    (radius,) = lipcheck.certify(model, data=([[1.0, 0.0]], [0]), radius=0.1, input_shape=(1, 2)).radii
    assert least <= radius <= math.sqrt(0.5)


@pytest.mark.slow
def test_margins_beat_root_two_times_the_global_bound(samples):
    result = lipcheck.certify(samples / "mlp.pt", data=samples / "digits.npz", radius=0.1)
    with np.load(samples / "digits.npz") as digits:
        top = torch.load(samples / "mlp.pt", weights_only=False)(torch.from_numpy(digits["x"])).topk(2).values
    crude = (top[:, 0] - top[:, 1]) / (math.sqrt(2) * lipcheck.estimate(samples / "mlp.pt").network.upper)
    assert np.median(result.radii) > 1.1 * crude.median()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (([[0.0, 0.0]], [2]), {}, "labels run from 2 to 2"),
        (([[0.0, 0.0]], [[0, 1]]), {}, "one-hot"),
        (([[0.0, 0.0, 0.0]], [0]), {}, "Each sample of x"),
        (([[0.0, math.nan]], [0]), {}, "NaN"),
        (([[0.0, 2.0]], [0]), {"input_range": (0, 1)}, "outside the input range"),
        ([[0.0, 0.0]], {}, "no labels"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, options, message):
    with pytest.raises(lipcheck.LipcheckError, match=message):
        lipcheck.certify(linear_of(torch.eye(2)), data=data, radius=0.1, **options)


def test_an_unbounded_model_certifies_nothing():
    with pytest.raises(lipcheck.LipcheckError, match="no bound"):
        lipcheck.certify(Lambda(lambda x: x * x), data=([[1.0, 2.0]], [1]), radius=0.1, input_shape=(1, 2))
