import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call

from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from lipcheck.nn.equilibrium import ACTIVATIONS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def gradcheck(layer, x):
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(x, *weights):
        return functional_call(layer, dict(zip(names, weights, strict=True)), x)

    leaves = [each.detach().clone().requires_grad_() for each in (x, *weights)]
    return torch.autograd.gradcheck(run, leaves, fast_mode=True)


def programme(size, equalities, inequalities, conditioning=10.0):
    basis, feasible = torch.linalg.qr(randn(size, size))[0], randn(size)
    A, G = randn(equalities, size), randn(inequalities, size) * randn(inequalities, 1).exp()
    Q = basis * torch.logspace(0, math.log10(conditioning), size) @ basis.T
    return {"Q": Q, "A": A, "b": A @ feasible, "G": G, "h": G @ feasible + torch.rand(inequalities)}


@pytest.mark.parametrize("solver", ["auto", "newton", "anderson", "broyden", "iterate"])
def test_equilibrium_gradcheck(solver):
    layer = Equilibrium(2, 3, activation="tanh", solver=solver).double()
    nn.init.normal_(layer.feedback)
    assert gradcheck(layer, randn(2, 2))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [0.3, 1e4])
def test_equilibrium_solves_its_equation_for_any_parameters(activation, scale):
    layer, x = Equilibrium(5, 12, activation=activation), torch.randn(2, 3, 5, requires_grad=True)
    nn.init.normal_(layer.feedback, std=scale)
    z, weight = layer(x), layer.recurrent_weight
    torch.testing.assert_close(z, layer.activation(z @ weight.T + layer.input(x)), atol=1e-3, rtol=1e-3)
    assert torch.linalg.eigvalsh(torch.eye(12) - (weight + weight.T) / 2)[0] > 1 / 19 - 1e-4
    assert torch.autograd.grad(z.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "feedback", [torch.eye(6), -torch.eye(6), torch.ones(6, 6), torch.ones(6, 6).triu(1)]
)
def test_equilibrium_at_the_edge_of_its_parametrization(feedback):
    layer = Equilibrium(6, 6)
    layer.feedback.data = 1e8 * feedback
    layer(torch.randn(8, 6)).sum().backward()
    assert layer.converged.all()
    assert layer.input.weight.grad.isfinite().all()


@pytest.mark.parametrize(("width", "size"), [(6, 1.0), (130, 1e-28)])
def test_equilibrium_is_as_accurate_beside_a_unit_that_is_far_off(width, size):
    layer = Equilibrium(width, width)
    nn.init.eye_(layer.input.weight), nn.init.zeros_(layer.input.bias)
    x = torch.randn(3, width).index_fill_(1, torch.tensor(0), -1e7)
    weight, exact = layer.recurrent_weight.detach().double(), torch.zeros(3, width).double()
    for _ in range(60):
        exact = (exact @ weight.T + x).relu()
    torch.testing.assert_close(layer(size * x).double() / size, exact, rtol=0, atol=1e-4)


def test_equilibrium_gradcheck_at_zero_feedback():
    layer, x = Equilibrium(3, 3, activation="tanh").double(), randn(2, 3)
    feedback = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda free: torch.func.functional_call(layer, {"feedback": free}, x), feedback
    )


def test_equilibrium_without_feedback_is_a_plain_layer_that_can_learn():
    layer, x = Equilibrium(4, 3, activation=nn.LeakyReLU(0.2, inplace=True)), torch.randn(5, 4)
    nn.init.zeros_(layer.feedback)
    assert torch.equal(layer(x), nn.functional.leaky_relu(layer.input(x), 0.2))
    layer(x).sum().backward()
    assert layer.feedback.grad.abs().min() > 0


@pytest.mark.parametrize("activation", ["gelu", nn.SiLU(), nn.LeakyReLU(-0.1), nn.ELU(2), torch.sin])
def test_equilibrium_refuses_other_slopes(activation):
    with pytest.raises(UsageError, match=r"slopes in \[0, 1\]"):
        Equilibrium(2, 2, activation=activation)


@pytest.mark.parametrize("t1", [1.0, -0.5, 0.0])
def test_ode_matches_the_matrix_exponential(t1):
    f, x = nn.Linear(3, 3, bias=False).double(), randn(2, 2, 3)
    torch.testing.assert_close(NeuralODE(f, t1=t1)(x), x @ torch.matrix_exp(t1 * f.weight).T)


def test_ode_gradcheck():
    assert gradcheck(NeuralODE(nn.Sequential(nn.Linear(2, 2), nn.Tanh())).double(), randn(2, 2))


def test_ode_that_blows_up_raises():
    f = nn.Linear(1, 1)
    f.forward = torch.square
    with pytest.raises(ConvergenceError, match="could not integrate"):
        NeuralODE(f, t1=2, tol=1e-2)(torch.ones(1, 1))


@pytest.mark.parametrize(
    "sizes", [(4, 0, 0), (5, 2, 0), (5, 0, 3), (6, 2, 8), (3, 1, 20), (20, 5, 40), (10, 2, 25, 1e4)]
)
def test_qp_matches_cvxpy(sizes):
    import cvxpy

    data, x = programme(*sizes), 10 * randn(4, sizes[0])
    Q, A, b, G, h = (each.numpy() for each in data.values())
    z = cvxpy.Variable(sizes[0])
    constraints = [A @ z == b] * bool(len(b)) + [G @ z <= h] * bool(len(h))
    for row, ours in zip(x.numpy(), ConvexQP(**data)(x), strict=True):
        objective = cvxpy.Minimize(cvxpy.quad_form(z, cvxpy.psd_wrap((Q + Q.T) / 2)) / 2 + row @ z)
        cvxpy.Problem(objective, constraints).solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11)
        np.testing.assert_allclose(ours, z.value, atol=1e-5)


def test_qp_gradcheck_in_its_input_and_its_data():
    data = {name: nn.Parameter(value) for name, value in programme(4, 1, 6).items()}
    assert gradcheck(ConvexQP(**data), 5 * randn(3, 4))


def test_qp_with_repeated_constraints_projects_onto_the_simplex():
    bounds = -np.eye(3)
    layer = ConvexQP(np.eye(3), A=[[1, 1, 1], [2, 2, 2]], b=[1, 2], G=np.vstack([bounds, bounds]), h=[0] * 6)
    x = torch.tensor([-1.0, -0.5, 2.0], requires_grad=True)
    torch.testing.assert_close(layer(x), torch.tensor([0.75, 0.25, 0]))
    torch.testing.assert_close(torch.autograd.grad(layer(x)[0], x)[0], torch.tensor([-0.5, 0.5, 0]))


def test_infeasible_qp_raises():
    with pytest.raises(ConvergenceError, match="satisfies all the constraints"):
        ConvexQP([[1]], G=[[1], [-1]], h=[-1, -1], max_iter=300)(torch.zeros(1, 1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"Q": [[1, 0], [0, 0]]}, "positive definite"),
        ({"Q": [[1, 0]]}, "square"),
        ({"Q": [[1]], "G": [[1]]}, "both G and h"),
        ({"Q": [[1]], "G": [[1, 2]], "h": [1]}, "shape"),
        ({"Q": [[1]], "G": [[1]], "h": [-math.inf]}, "finite"),
        ({"Q": [[1]], "A": [[1], [1]], "b": [0, 1]}, "No z satisfies"),
    ],
)
def test_bad_qp(data, message):
    with pytest.raises(UsageError, match=message):
        ConvexQP(**data)


@pytest.mark.parametrize("limit", [-math.inf, math.nan])
def test_qp_refuses_a_limit_that_is_loaded_later(limit):
    layer = ConvexQP(np.eye(2), G=np.eye(2), h=[1, math.inf])
    layer.load_state_dict(layer.state_dict() | {"h": torch.tensor([1, limit])})
    with pytest.raises(ConvergenceError, match="h holds NaN or -inf"):
        layer(torch.zeros(1, 2))


LAYERS = {
    "equilibrium": lambda: Equilibrium(3, 3).double(),
    "fixed point": lambda: FixedPoint(nn.Bilinear(3, 3, 3)).double(),
    "ode": lambda: NeuralODE(nn.Linear(3, 3)).double(),
    "qp": lambda: ConvexQP(**programme(3, 1, 4)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_copy_and_load_without_running_code(kind):
    layer, x, stream = LAYERS[kind](), 0.1 * randn(2, 3), io.BytesIO()
    z = layer(x)
    torch.save(layer, stream)
    stream.seek(0)
    with torch.serialization.safe_globals([type(each) for each in layer.modules()]), torch.no_grad():
        assert torch.equal(torch.load(stream, weights_only=True)(x), z)
        assert torch.equal(copy.deepcopy(layer)(x), z)


@pytest.mark.parametrize("kind", LAYERS)
def test_double_backward_raises(kind):
    x = (0.1 * randn(2, 3)).requires_grad_()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(LAYERS[kind]()(x).sum(), x, create_graph=True)


def test_an_activation_that_is_later_made_in_place_gives_the_same_solution():
    layer, x = Equilibrium(2, 4), torch.randn(8, 2)
    nn.init.normal_(layer.feedback)
    expected = layer(x)
    layer.activation.inplace = True
    torch.testing.assert_close(layer(x), expected)
