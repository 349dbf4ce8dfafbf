"""Models whose forward pass takes a gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.nn import Equilibrium
from tests.models import Lambda, random_mlp
from tests.oracles import jacobian_norm
from tests.pytorch.recording import graph_of, network_of, obstacles, points_for, seeded


def own(x, energy, create_graph=True):
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(energy(x).sum(), x, create_graph=create_graph)[0]


def by_backward(x, energy):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy(x).sum().backward()
    return x.grad


def in_callers_mode(x, energy):
    return torch.autograd.grad(energy(x.requires_grad_()).sum(), x)[0]


SPELLINGS = {
    "own": own,
    "without a graph": lambda x, energy: own(x, energy, create_graph=False),
    "backward": by_backward,
    "in the caller's mode": in_callers_mode,
    "of the caller's input": lambda x, energy: torch.autograd.grad(energy(x).sum(), x)[0],
    "func": lambda x, energy: torch.func.grad(lambda z: energy(z).sum())(x),
    "vmap": lambda x, energy: torch.vmap(torch.func.grad(lambda z: energy(z).sum()))(x),
    "functional": lambda x, energy: torch.autograd.functional.jacobian(lambda z: energy(z).sum(), x),
}


def assert_gradient_is_read(spelling, energy, shape):
    module, (x,) = Lambda(spelling, energy).eval(), points_for(shape)
    graph, network = graph_of(module, shape), network_of(module, shape)
    assert all(each.grad is None for each in module.parameters())
    energy.double()
    torch.testing.assert_close(graph.run(x)[0], own(x, energy), rtol=1e-6, atol=1e-7)
    assert jacobian_norm(lambda z: own(z, energy), x) <= network.upper < 1e3
    assert 0 < network.lower <= network.upper


@pytest.mark.parametrize("activation", [nn.Softplus, nn.SiLU])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, activation):
    assert_gradient_is_read(SPELLINGS[name], random_mlp(3, 5, 1, activation=activation), (2, 3))


def test_a_second_derivative_is_read():
    module, (x,) = Lambda(lambda x: own(x, lambda z: own(z, F.silu))), points_for((1, 3))
    torch.testing.assert_close(graph_of(module, (1, 3)).run(x)[0], module(x))


@pytest.mark.parametrize(
    "source",
    [
        "Softplus(2.0)", "Sigmoid()", "Tanh()", "SiLU()", "GELU()", "GELU('tanh')", "Mish()", "ELU()",
        "ELU(inplace=True)", "CELU(0.5)", "CELU(0.3)", "LogSigmoid()", "Softmax(1)",
        "LogSoftmax(1)",
    ],
)  # fmt: skip
def test_activation(source):
    assert_gradient_is_read(own, random_mlp(3, 4, 4, 2, activation=lambda: eval(f"nn.{source}")), (1, 3))


@pytest.mark.parametrize(
    "source",
    [
        "nn.Conv2d(2, 4, (3, 2), 2, 1, (1, 2), 2)", "nn.ConvTranspose2d(2, 1, 3, 2, 1, 1)",
        "nn.Conv2d(2, 1, 3, padding=1, padding_mode='circular')", "nn.BatchNorm2d(2)",
        "nn.AvgPool2d(2)", "nn.AdaptiveAvgPool2d(1)",
        "nn.AdaptiveAvgPool2d(4)", "nn.Upsample(scale_factor=2)", "nn.Upsample(7, mode='bilinear')",
        "nn.ReflectionPad2d(2)", "nn.ReplicationPad2d(1)", "Lambda(lambda x: x[0, 1:, ::2].diff())",
        "Lambda(lambda x: x[:, [0, 0, 1]])", "Lambda(lambda x: F.relu(x) ** 2 / 2)",
        "Lambda(lambda x: F.mse_loss(x.tanh(), torch.ones_like(x)))",
    ],
)  # fmt: skip
def test_layer(source):
    ending = nn.Identity() if "relu" in source else nn.Softplus()
    assert_gradient_is_read(own, seeded(lambda: nn.Sequential(eval(source), ending)), (1, 2, 6, 5))


def test_the_slope_of_celu_jumps_in_float64_as_torch_takes_its_rate_from_float32():
    below, above = own(torch.tensor([-1e-30, 1e-30], dtype=torch.float64), nn.CELU(0.3))
    assert abs(below - above) > 1e-8
    energy = random_mlp(3, 4, 1, activation=lambda: nn.CELU(0.3)).double()
    assert network_of(Lambda(own, energy), (1, 3)).status == "unbounded"


@pytest.mark.parametrize(
    ("activation", "name"),
    [(nn.ReLU, "threshold_backward"), (nn.LeakyReLU, "leaky_relu_backward"), (nn.SELU, "elu_backward")],
)
def test_the_slope_of_a_kink_jumps(activation, name):
    network = network_of(Lambda(own, random_mlp(3, 4, 1, activation=activation)), (1, 3))
    assert network.status == "unbounded" and name in network.reasons[0]


def test_a_gradient_through_an_implicit_layer_is_not_dropped():
    module = Lambda(lambda x, layer: own(x, lambda z: layer(z) + F.softplus(z)), Equilibrium(3, 3))
    assert "unsupported" in obstacles(graph_of(module, (1, 3))).values()


@pytest.mark.parametrize("name", ["own", "in the caller's mode", "backward"])
def test_certify_runs_it(name):
    energy = random_mlp(3, 5, 1, activation=nn.Tanh)
    module = Lambda(lambda x, energy: x - SPELLINGS[name](x, energy), energy).eval()
    energy[0].bias.grad = torch.ones(5)
    assert min(lipcheck.certify(module, data=(3 * torch.eye(3), torch.arange(3)), radius=0.1).radii) > 0.1
    assert energy[0].bias.grad.eq(1).all()


def test_a_gradient_in_training_alone_is_a_difference_of_modes():
    module = Lambda(lambda x, layer: own(x, layer) if layer.training else layer(x), nn.Tanh())
    with pytest.raises(lipcheck.LipcheckError, match="eval"):
        lipcheck.check(module, input_shape=(1, 3), max_bound=9)
