"""NeuralODE's gradients, against matrix exponentials and closed forms."""

import gc
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import lipcheck
from lipcheck.errors import UsageError
from lipcheck.measurement.measure import measure
from lipcheck.nn import NeuralODE
from lipcheck.options.settings import Settings
from tests.models import linear_of


class Field(nn.Module):
    """Calls `fn(self, t, z)`, and counts its calls."""

    def __init__(self, fn, layer=None):
        super().__init__()
        self.fn, self.layer, self.nfe = fn, layer, 0

    def forward(self, t, z):
        self.nfe += 1
        return self.fn(self, t, z)


@pytest.mark.parametrize(("start", "loss_scale"), [([1.0, 1.0], 1.0), ([0.0, 1.0], 1e-12), ([0.0, 0.0], 1.0)])
def test_the_gradients_of_a_stiff_flow_also_where_the_state_does_not_show_it(start, loss_scale):
    rows = [[-100.0, 0], [1, -1]]
    flow, x = NeuralODE(linear_of(rows)), torch.tensor([start], requires_grad=True)
    (loss_scale * flow(x).sum()).backward()
    weight, point = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (rows, start))
    (torch.linalg.matrix_exp(weight) @ point).sum().backward()
    for ours, exact in ((flow.f.weight.grad, weight.grad), (x.grad[0], point.grad)):
        torch.testing.assert_close(ours.double() / loss_scale, exact, rtol=1e-3, atol=1e-5)


def test_each_call_gives_its_own_context_a_gradient_and_counts_a_shared_weight_once():
    f = Field(lambda f, t, z: f.context - z + f.layer.weight, linear_of([[1.0]]))
    flow, total = NeuralODE(f), 0
    for factor in (2.0, 3.0):
        f.context = factor * f.layer.weight
        total = total + flow(torch.zeros(1, 1)).sum()
    calls = f.nfe
    total.backward()
    assert f.layer.weight.grad.item() == pytest.approx(7 * (1 - math.exp(-1)), rel=1e-4)
    assert f.nfe > calls and f.context.item() == 3


def test_a_tensor_that_a_closure_reads_only_later_gets_its_gradient():
    early, late = (torch.ones((), requires_grad=True) for _ in range(2))
    flow = NeuralODE(lambda t, z: (early * (0.5 - t) if t < 0.5 else late * (t - 0.5)) + 0 * z)
    flow(torch.zeros(1)).backward()
    assert [early.grad.item(), late.grad.item()] == pytest.approx([1 / 8, 1 / 8], rel=1e-3)


def test_a_closure_that_has_changed_by_the_backward_pass_is_an_error():
    context = torch.ones(1, requires_grad=True)
    end = NeuralODE(lambda z: context - z)(torch.zeros(1))
    context = 2 * context
    with pytest.raises(UsageError, match="has changed"):
        end.backward()


def test_a_cached_parametrization_keeps_its_gradient():
    flow, gradients = NeuralODE(parametrizations.weight_norm(linear_of([[-1.0, 2], [0, 1]]))), []
    for context in (torch.enable_grad, parametrize.cached):
        with context():
            gradients.append(torch.autograd.grad(flow(torch.ones(2)).sum(), list(flow.parameters())))
    torch.testing.assert_close(*gradients)


def test_memory_does_not_grow_with_each_step():
    def rotate(f, t, z):
        if torch.is_grad_enabled() and f.nfe % 50 == 0:
            alive.append(
                sum(type(each) is torch.Tensor and each.shape == (7, 2) for each in gc.get_objects())
            )
        return f.layer(z)

    alive, f = [], Field(rotate, linear_of([[0, 30.0], [-30, 0]]))
    flow = NeuralODE(f, tol=1e-5)
    gc.freeze()
    try:
        end = flow(torch.ones(7, 2))
        steps = f.nfe // 6
        end.sum().backward()
    finally:
        gc.unfreeze()
    assert steps > 70 and 0 < max(alive) < 40


@pytest.mark.parametrize(
    ("fn", "t1", "constant"),
    [
        (lambda f, t, z: -z, 1.0, math.exp(-1)),
        (lambda f, t, z: torch.sin(t) - z, 2.0, math.exp(-2)),
        (lambda f, t, z: f.layer(torch.cat([z, t.expand_as(z)], 1)), -1.0, math.exp(2)),
        (lambda f, t, z: t * z, 1.0, math.exp(0.5)),
    ],
)
def test_a_field_that_takes_the_time_is_bounded_over_the_interval(fn, t1, constant):
    flow = NeuralODE(Field(fn, linear_of([[-2.0, 0.1]])), t1=t1)
    model, x = lipcheck.load(flow, input_shape=(1, 1)), torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    with torch.no_grad():
        assert (model.graph.run(x[1:])[0] - model.graph.run(x[:1])[0]).item() == pytest.approx(constant)
    upper = measure(model, Settings.of(), observe=False).report.network.upper
    assert constant <= upper <= 1.01 * (math.e if constant == math.exp(0.5) else constant)
    assert flow.f.nfe == 0


@pytest.mark.parametrize("fn", [lambda f, t, z: z if t < 2 else 9 * z, lambda f, t, z: z * (f.nfe < 1e6)])
def test_a_field_that_branches_on_the_time_or_its_counter_has_no_bound(fn):
    assert lipcheck.estimate(NeuralODE(Field(fn)), input_shape=(1, 1)).network.status == "unsupported"
