"""Reading a model and observing its slope do not wait for a hard solve. Running the model does."""

import torch
from torch import nn

import lipcheck
from lipcheck.nn import FixedPoint, NeuralODE
from lipcheck.nn.solvers.problems import Equation
from lipcheck.ops.implicit import patience
from tests.models import Lambda


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1)
        self.conv.weight.data = torch.tensor([[[3.0, -4.0, -3.0]]])

    def forward(self, z, x):
        return torch.tanh(self.conv(z) * z.cos() + x)


def test_a_large_equation_without_a_bound_forms_no_jacobian(monkeypatch):
    formed, jacobians = [], Equation.jacobians
    monkeypatch.setattr(Equation, "jacobians", lambda self, z: formed.append(z.shape) or jacobians(self, z))
    monkeypatch.setattr(patience, "MOST_EVALUATIONS", 200)
    assert lipcheck.estimate(FixedPoint(Loop()), input_shape=(1, 1, 130)).network.status == "unsupported"
    assert not formed


def test_a_stiff_flow_keeps_its_bound_and_still_runs(monkeypatch):
    monkeypatch.setattr(patience, "MOST_EVALUATIONS", 50)
    model = lipcheck.load(NeuralODE(Lambda(lambda z: -40 * z)), input_shape=(1, 2))
    network = lipcheck.estimate(model).network
    assert network.lower is None and 4.2e-18 < network.upper < 4.3e-18
    assert model.to_module()(torch.ones(1, 2)).abs().max() < 1e-6
