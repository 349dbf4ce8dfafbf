"""Training through equilibrium layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.nn import Equilibrium, FixedPoint, NeuralODE
from tests.loops import Body, dense, mondeq, monotone_matrix, plain_loop, semidefinite_bound
from tests.models import random_mlp
from tests.training.test_differentiable import tuned


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_differentiable_bound_reaches_the_programmes_and_follows_the_weights():
    model = nn.Sequential(plain_loop(monotone_matrix(5), torch.randn(5, 4)), nn.Linear(5, 2))
    (w, u), c = (each.weight for each in model[0].f.layers), model[1].weight
    bound = lipcheck.differentiable_bound(model, input_shape=(1, 4))
    for _ in range(2):
        assert 0.999 <= tuned(bound, 80) / semidefinite_bound(w, u, c) <= 1.03
        w.data = monotone_matrix(5)
    assert all(each.grad.any() for each in (w, u, c))


def test_past_the_edge_of_monotonicity_the_gradient_leads_back():
    layer = plain_loop(-torch.eye(2), torch.eye(2))
    bound, w = lipcheck.differentiable_bound(layer, input_shape=(1, 2)), layer.f.layers[0].weight
    w.data = torch.tensor([[1.5, 0], [0, -1]])
    (value := bound()).log().backward()
    assert 1e3 < value < torch.inf and w.grad[0, 0] > 0


@pytest.mark.parametrize("norm", [2, "inf", 1])
def test_a_swapped_layer_has_a_gradient_at_w_0_and_a_bound_far_from_it(norm):
    model = nn.Sequential(Equilibrium(3, 4), nn.Linear(4, 2))
    nn.init.zeros_(model[0].feedback)
    bound = lipcheck.differentiable_bound(model, input_shape=(1, 3), norm=norm)
    bound().backward()
    assert model[0].feedback.grad.any() or norm != 2
    model[0].feedback.data = -3 * torch.eye(4) + torch.randn(4, 4)
    for feedback in (model[0].feedback.data, -model[0].feedback.data):
        model[0].feedback.data = feedback
        assert bound() >= lipcheck.estimate(model, input_shape=(1, 3), norm=norm).network.lower


def test_a_convolutional_loop_is_followed_by_frequency():
    filters = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular", bias=False)
    layer = FixedPoint(Body(lambda z, x, filters: F.relu(x + filters(z)), filters))
    bound = lipcheck.differentiable_bound(layer, input_shape=(1, 1, 600))
    for side, middle in ((0.2, -3.0), (-0.2, 0.1)):
        filters.weight.data = torch.tensor([[[side, middle, side]]])
        assert tuned(bound, 20) == pytest.approx(1 / (1 - middle - 2 * abs(side)), rel=0.03)


def _halved(model, width):
    target = lipcheck.estimate(model, input_shape=(1, width)).network.upper / 2
    done = lipcheck.finetune(
        model, target=target, data=torch.randn(128, width), input_shape=(1, width), steps=40, keep="outputs"
    )
    assert lipcheck.check(done.module, input_shape=(1, width), max_bound=target, tight=True).passed
    return done, {
        name for name, old in model.state_dict().items() if old.equal(done.module.state_dict()[name])
    }


def test_finetune_trains_every_weight_of_a_monotone_model():
    done, unchanged = _halved(nn.Sequential(mondeq(3, 6), nn.Linear(6, 2)).eval(), 3)
    assert not unchanged and not done.notices


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_implicit_and_then_finetune_reach_a_target(suffix, tmp_path):
    model, plain, swapped = random_mlp(3, 6, 2), tmp_path / f"plain{suffix}", tmp_path / "swapped.pt"
    if suffix == ".pt":
        torch.save(model, plain)
    else:
        torch.onnx.export(model, (torch.zeros(1, 3),), plain, dynamo=False)
    lipcheck.implicit(plain, layer=["*"], output=swapped)
    target, trained = lipcheck.estimate(swapped).network.upper / 2, tmp_path / "trained.pt"
    done = lipcheck.finetune(
        swapped, target=target, data=torch.randn(128, 3), steps=40, keep="outputs", output=trained
    )
    (layer,) = (
        each for each in lipcheck.load(trained).to_module().modules() if isinstance(each, Equilibrium)
    )
    assert layer.feedback.any() and not done.notices
    assert lipcheck.check(trained, max_bound=target, tight=True).passed


def test_a_weight_that_a_flow_shares_is_left_alone():
    shared = dense(0.2 * torch.randn(3, 3))
    done, unchanged = _halved(nn.Sequential(shared, NeuralODE(shared), nn.ReLU(), nn.Linear(3, 2)).eval(), 3)
    assert unchanged == {"0.weight", "1.f.weight"} and "not trained" in done.notices[0]
