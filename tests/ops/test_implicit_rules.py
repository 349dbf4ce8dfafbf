import math

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from tests.loops import semidefinite_bound
from tests.models import Lambda
from tests.oracles import jacobian_norm


class Cell(nn.Module):
    def __init__(self, recurrent, feed=None, activation=None):
        super().__init__()
        self.recurrent, self.feed = recurrent, feed or nn.Identity()
        self.activation = activation or nn.Tanh()

    def forward(self, z, x):
        return self.activation(self.recurrent(z) + self.feed(x))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear(rows):
    weight = torch.as_tensor(rows, dtype=torch.float64)
    layer = nn.Linear(weight.shape[1], len(weight), bias=False).double()
    layer.weight.data = weight
    return layer


def upper(layer, shape, **options):
    from lipcheck.api.load import load
    from lipcheck.measurement.measure import measure
    from lipcheck.options.settings import Settings

    model = load(layer, input_shape=shape)
    return measure(model, Settings.of(**options), observe=False).report.network.upper


def steepest(layer, shape, samples=6, norm=2):
    points = [scale * torch.randn(shape, dtype=torch.float64) for scale in np.geomspace(0.01, 3, samples)]
    return max(jacobian_norm(layer.double(), point, norm=norm) for point in points)


def test_scalar_contraction_has_its_exact_constant():
    report = lipcheck.estimate(FixedPoint(Cell(linear([[0.5]]))), input_shape=(1, 1))
    assert [(layer.op, layer.kind) for layer in report.layers if not layer.inside] == [
        ("fixed_point", "implicit")
    ]
    assert 1.9 < report.network.lower <= 2 <= report.network.upper < 2 + 1e-9
    assert any("exact solution" in each for each in report.assumptions)


@pytest.mark.parametrize(
    "cell",
    [
        lambda: Cell(linear([[0, -2], [-2, 0]]), activation=nn.ReLU()),
        lambda: Cell(linear([[1, 0], [0, 1]]), activation=nn.Identity()),
        lambda: Cell(linear([[1.5, 0], [0, 1.5]])),
        lambda: Cell(Lambda(lambda z: 0.01 * z * z), activation=nn.Identity()),
    ],
    ids=["two solutions", "no solution", "three solutions", "no constant"],
)
def test_an_ill_posed_equation_has_no_bound(cell):
    model = nn.Sequential(nn.Linear(2, 2), FixedPoint(cell(), max_iter=30), nn.Linear(2, 2)).double()
    report = lipcheck.estimate(model)
    assert report.network.status == "unsupported"
    assert "not proved well-posed" in report.network.reasons[0]
    assert [layer.name for layer in report.layers if not layer.inside] == ["0", "1", "2"]


def test_a_nilpotent_layer_is_no_contraction_and_has_its_constant():
    layer = FixedPoint(Cell(linear([[0, 2], [0, 0]]), activation=nn.Identity()))
    network = lipcheck.estimate(layer, input_shape=(1, 2)).network
    assert 2.4141 < network.lower <= 1 + math.sqrt(2) <= network.upper < 2.42


@pytest.mark.parametrize("seed", range(3))
def test_random_fixed_points_stay_below_their_bound(seed):
    torch.manual_seed(seed)
    weight = torch.randn(4, 4)
    cell = Cell(linear(0.8 * weight / torch.linalg.matrix_norm(weight, 2)), linear(torch.randn(4, 3)))
    layer = FixedPoint(cell, state_shape=[4])
    textbook = torch.linalg.matrix_norm(cell.feed.weight, 2).item() / 0.2
    assert steepest(layer, (1, 3)) <= upper(layer, (1, 3)) <= textbook * (1 + 1e-5)


def test_convolutional_fixed_point():
    layer = FixedPoint(Cell(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), Lambda(lambda z: z / 2))))
    assert steepest(layer, (1, 2, 3, 3), samples=2) <= upper(layer, (1, 2, 3, 3)) < 10


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "elu", "identity"])
@pytest.mark.parametrize("scale", [0.05, 0.5, 50])
def test_random_equilibria_stay_below_their_bound(activation, scale):
    layer = Equilibrium(3, 5, activation=activation).double()
    nn.init.normal_(layer.feedback, std=scale)
    recurrent = layer.recurrent_weight.detach()
    monotonicity = torch.linalg.eigvalsh(torch.eye(5) - (recurrent + recurrent.T) / 2)[0]
    textbook = torch.linalg.matrix_norm(layer.input.weight, 2) / min(monotonicity, 1)
    assert steepest(layer, (1, 3), samples=4) <= upper(layer, (1, 3)) <= textbook * (1 + 1e-6)


def test_equilibrium_bound_matches_the_semidefinite_programme():
    layer = Equilibrium(4, 6).double()
    nn.init.normal_(layer.feedback, std=0.4)
    best = semidefinite_bound(layer.recurrent_weight, layer.input.weight, torch.eye(6))
    assert best * (1 - 1e-6) <= upper(layer, (1, 4)) <= best * 1.01


def test_equilibrium_counts_a_hook_on_its_input_layer():
    layer = Equilibrium(3, 3, activation="identity")
    nn.init.zeros_(layer.feedback)
    nn.utils.parametrizations.orthogonal(layer.input)
    assert upper(layer, (1, 3)) == pytest.approx(1, abs=1e-5)
    layer.input.register_forward_hook(lambda module, inputs, output: output.square())
    assert upper(layer, (1, 3)) is None


@pytest.mark.parametrize(
    ("f", "t1", "expected"),
    [
        (lambda: Lambda(torch.neg), 2.0, math.exp(-2)),
        (lambda: Lambda(torch.neg), -1.0, math.e),
        (lambda: Lambda(lambda z: 0.5 * z.tanh() - 2 * z), 1.0, math.exp(-1.5)),
        (lambda: Lambda(lambda z: -z.relu()), 3.0, 1.0),
        (lambda: linear([[0, 3], [-3, 0]]), 1.0, 1.0),
        (lambda: linear([[-1, 0], [0, -4]]), 1.0, math.exp(-1)),
        (lambda: Lambda(lambda z: z.flip(1)), 1.0, math.e),
    ],
)
def test_flows_with_a_known_constant(f, t1, expected):
    assert expected <= upper(NeuralODE(f(), t1=t1), (1, 2)) <= expected * (1 + 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_random_flows_stay_below_their_bound(seed):
    torch.manual_seed(seed)
    branch = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    f = Lambda(lambda z: 2 * branch(z) - seed * z / 2)
    f.branch = branch
    layer = NeuralODE(f, t1=(-1) ** seed * 0.8, tol=1e-6)
    assert (
        steepest(layer, (1, 2), samples=2) <= upper(layer, (1, 2)) <= math.exp(0.8 * upper(f, (1, 2))) * 1.001
    )


def test_flow_of_an_unbounded_field_is_refused():
    report = lipcheck.estimate(NeuralODE(Lambda(lambda z: -(z**3)), t1=0.01), input_shape=(1, 1))
    assert report.network.status == "unbounded"


@pytest.mark.parametrize("seed", range(3))
def test_random_programmes_stay_below_their_bound(seed):
    torch.manual_seed(seed)
    root = torch.randn(4, 4, dtype=torch.float64)
    Q = root @ root.T + 0.1 * torch.eye(4)
    layer = ConvexQP(Q, A=torch.randn(1, 4), b=[0.0], G=torch.randn(5, 4), h=torch.rand(5))
    expected = 1 / torch.linalg.eigvalsh(Q)[0].item()
    assert steepest(layer, (1, 4)) <= upper(layer, (1, 4)) == pytest.approx(expected)


@pytest.mark.parametrize("norm", [1, "inf"])
@pytest.mark.parametrize("scale", [0, 0.05, 5])
def test_other_norms(norm, scale):
    layer = Equilibrium(3, 4, activation="identity").double()
    nn.init.normal_(layer.feedback, std=scale)
    truth = steepest(layer, (1, 3), samples=1, norm=norm)
    assert truth * (1 - 1e-9) <= upper(layer, (1, 3), norm=norm) <= truth * (1.5 if scale < 1 else 100)


def test_a_network_of_all_four_loads_without_trust(tmp_path):
    layers = [
        Equilibrium(3, 3),
        NeuralODE(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), t1=0.2),
        ConvexQP(2 * torch.eye(3), G=-torch.eye(3), h=torch.ones(3)),
    ]
    torch.save(nn.Sequential(*layers), tmp_path / "model.pt")
    report = lipcheck.estimate(tmp_path / "model.pt")
    steps = [layer.op for layer in report.layers if not layer.inside]
    assert steps == ["equilibrium", "neural_ode", "convex_qp"]
    assert 0 < report.network.lower <= report.network.upper < math.inf
