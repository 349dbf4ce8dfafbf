import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call

from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn import FixedPoint
from lipcheck.nn.solvers import Equation, methods
from tests.loops import monotone_matrix

SOLVERS = ["auto", "newton", "anderson", "broyden", "iterate"]


class Cell(nn.Module):
    """act(W z + x). A gain of 1 changes nothing, except that the layer must treat the cell as a black box."""

    def __init__(self, weight, activation=torch.tanh, opaque=False):
        super().__init__()
        self.weight, self.activation, self.opaque = nn.Parameter(weight), activation, opaque

    def forward(self, z, x):
        z = self.activation(z @ self.weight.T + x)
        return 1 * z if self.opaque else z


class ConvCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).double()

    def forward(self, z, x):
        return torch.tanh(0.5 * self.conv(z) + x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["recognised", "opaque"])
def opaque(request):
    return request.param


def matrix(size, norm, symmetric=False):
    weight = torch.randn(size, size, dtype=torch.float64)
    weight = weight + weight.T if symmetric else weight
    return weight * norm / torch.linalg.matrix_norm(weight, 2)


def unrolled(f, x, steps=100):
    z = torch.zeros_like(x)
    for _ in range(steps):
        z = f(z, x)
    return z


def assert_matches_unrolling(layer, x, steps=100, atol=1e-9):
    leaves = [x.requires_grad_(), *layer.parameters()]
    ours, theirs = layer(x), unrolled(layer.f, x, steps)
    gradient = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=atol)
    torch.testing.assert_close(
        *(torch.autograd.grad(z, leaves, gradient) for z in (ours, theirs)), atol=atol, rtol=atol
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_gradcheck(solver, opaque):
    layer = FixedPoint(Cell(matrix(3, 0.7), opaque=opaque), solver=solver)
    inputs = torch.randn(2, 3, dtype=torch.float64).requires_grad_(), matrix(3, 0.6).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, w: functional_call(layer, {"f.weight": w}, x), inputs)


@pytest.mark.parametrize("solver", ["newton", "auto"])
def test_known_answer_beyond_a_contraction(solver, opaque):
    cell = Cell(torch.randn(5, 5).double() * 0.5, opaque=opaque)
    x = torch.randn(10, 5).double()
    loss = FixedPoint(cell, solver=solver)(x).square().sum(1).mean()
    loss.backward()
    assert loss.item() == pytest.approx(2.612117, abs=1e-6)
    expected = [0.157526, -0.042428, 0.028407, 0.046957, 0.041074]
    assert cell.weight.grad[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_gradient_when_the_start_has_already_converged(solver, opaque):
    layer = FixedPoint(Cell(torch.zeros(4, 4, dtype=torch.float64), opaque=opaque), solver=solver)
    assert_matches_unrolling(layer, torch.randn(3, 4, dtype=torch.float64))
    assert layer.iterations == 1


def test_gradient_at_a_fixed_point_that_repels(opaque):
    weight = matrix(5, 3.0)
    x = torch.zeros(1, 5, dtype=torch.float64, requires_grad=True)
    FixedPoint(Cell(weight, opaque=opaque), solver="newton")(x).sum().backward()
    torch.testing.assert_close(x.grad[0], torch.linalg.inv(torch.eye(5) - weight).sum(0))


def test_newtons_factors_serve_the_backward_pass_though_a_step_stale(opaque, monkeypatch):
    weight = matrix(6, 0.95, symmetric=True)
    x = (0.1 * torch.randn(4, 6, dtype=torch.float64)).requires_grad_()
    z = FixedPoint(Cell(weight, opaque=opaque), solver="newton", tol=1e-7)(x)
    monkeypatch.setattr(methods.Factors, "of", None)
    monkeypatch.setattr(methods, "iterate", None)
    z.sum().backward()
    slopes = torch.diag_embed(1 - z.detach() ** 2)
    expected = torch.linalg.solve(torch.eye(6) - slopes @ weight, slopes).sum(1)
    torch.testing.assert_close(x.grad, expected, rtol=1e-6, atol=1e-6)


def test_damping_stops_newton_from_cycling_on_relu():
    def step(z):  # z - step(z) rises everywhere, steeply on [1, 3]: full steps jump across that part for ever
        return z - (0.1 * (z - 2) + (z - 1).relu() - (z - 3).relu() - 1)

    z = torch.zeros(1, 1, dtype=torch.float64)
    for _ in range(20):
        z = z + (step(z) - z) / (1 - Equation(step).jacobians(z)[0])
    assert (step(z) - z).abs() > 1
    assert FixedPoint(lambda z, x: step(z), solver="newton")(z).item() == pytest.approx(2)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_runs_without_a_tape(solver, mode, opaque):
    layer = FixedPoint(Cell(matrix(4, 0.95, symmetric=True), opaque=opaque), solver=solver)
    x = 0.01 * torch.randn(3, 4, dtype=torch.float64)
    with mode():
        z = layer(x)
    assert not z.requires_grad
    torch.testing.assert_close(z, layer.f(z.clone(), x))


def test_output_needs_a_gradient_only_if_something_does(opaque):
    layer, x = FixedPoint(Cell(matrix(3, 0.5), opaque=opaque)), torch.ones(1, 3).double()
    assert layer(x).requires_grad
    assert not layer.requires_grad_(False)(x).requires_grad


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_fixed_point_raises(solver):
    with pytest.raises(ConvergenceError, match="2 of 2 samples"):
        FixedPoint(lambda z, x: z + x, solver=solver, max_iter=150, tol=1e-2 / 15)(torch.randn(2, 3))


def test_an_unconverged_answer_is_never_silent(opaque):
    cell, x = Cell(matrix(4, 0.9), opaque=opaque), torch.randn(3, 4).double()
    x[0] = 0
    with pytest.raises(ConvergenceError, match=r"2 of 3 samples.*after 2 iterations"):
        FixedPoint(cell, max_iter=2)(x)
    layer = FixedPoint(cell, max_iter=2, strict=False)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        layer(x)
    assert layer.converged.tolist() == [True, False, False]
    assert layer.iterations == 2
    assert layer.residual > 1e-3


def test_nan_input_is_named(opaque):
    with pytest.raises(ConvergenceError, match="NaN"):
        FixedPoint(Cell(matrix(2, 0.5), opaque=opaque))(torch.tensor([[1, torch.nan]]).double())


def test_double_backward_raises(opaque):
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(FixedPoint(Cell(matrix(3, 0.5), opaque=opaque))(x).sum(), x, create_graph=True)


def test_copies_and_pickles_after_a_newton_solve(opaque):
    layer, x = FixedPoint(Cell(matrix(3, 0.5), opaque=opaque), solver="newton"), torch.randn(2, 3).double()
    z = layer(x)
    z.sum().backward()
    stream = io.BytesIO()
    torch.save(layer, stream)
    stream.seek(0)
    for clone in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(stream, weights_only=False),
    ):
        assert torch.equal(clone(x), z)


@pytest.mark.parametrize("shape", [(4,), (1, 4), (2, 3, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("solver", ["auto", "newton"])
def test_any_leading_shape(shape, solver, opaque):
    layer = FixedPoint(Cell(matrix(4, 0.7), opaque=opaque), solver=solver)
    assert_matches_unrolling(layer, torch.randn(shape, dtype=torch.float64))
    assert len(layer.converged) == torch.Size(shape[:-1]).numel()


def test_empty_batch():
    assert FixedPoint(Cell(matrix(4, 0.7)))(torch.zeros(0, 4).double()).shape == (0, 4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("shape", "samples"), [((3, 2, 3, 3), 3), ((2, 3, 3), 1)])
def test_convolutional_cell(solver, shape, samples):
    layer = FixedPoint(ConvCell(), solver=solver)
    assert_matches_unrolling(layer, torch.randn(shape, dtype=torch.float64), steps=50)
    assert len(layer.converged) == samples


def test_rows_that_affect_each_other_converge_as_one():
    layer = FixedPoint(lambda z, x: torch.tanh(0.5 * z.mean(0) + x), solver="newton")
    assert_matches_unrolling(layer, torch.randn(4, 3, dtype=torch.float64))


def test_state_of_another_shape():
    feed, x = nn.Linear(3, 5), torch.randn(2, 3)

    def f(z, x):
        return torch.tanh(0.5 * z + feed(x))

    z = FixedPoint(f, state_shape=[5])(x)
    torch.testing.assert_close(z, f(z, x))
    with pytest.raises(UsageError, match="state_shape"):
        FixedPoint(f)(x)


def test_each_sample_meets_the_tolerance_at_its_own_scale(opaque):
    cell = Cell(matrix(8, 0.9, symmetric=True).float(), torch.relu, opaque)
    x = torch.randn(3, 8) * torch.tensor([[1e-6], [1], [1e6]])
    z = FixedPoint(cell)(x)
    assert ((cell(z, x) - z).norm(dim=1) <= 1e-5 * z.norm(dim=1)).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e250)])
def test_samples_and_gradients_near_the_ends_of_the_dtype(solver, dtype, size, opaque):
    weight, sizes = matrix(4, 0.6), torch.tensor([[1 / size], [1], [size]], dtype=torch.float64)
    x, gradient = torch.randn(2, 3, 4).double()
    x[:, 0] = x[:, 0].abs()
    layer, given = (
        FixedPoint(Cell(weight.to(dtype), torch.relu, opaque), solver=solver),
        (sizes * x).to(dtype),
    )
    ours, exact = layer(given.requires_grad_()), unrolled(Cell(weight, torch.relu), x.requires_grad_(), 40)
    ours.backward((gradient / sizes).to(dtype))
    exact.backward(gradient)
    torch.testing.assert_close((ours / sizes, given.grad * sizes), (exact, x.grad), rtol=0, atol=1e-4)


def test_one_gradient_that_overflows_leaves_the_others_right(opaque):
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    z = FixedPoint(Cell(matrix(4, 0.9), opaque=opaque))(x)
    plain, mixed = (
        torch.autograd.grad((z.sum(1) * torch.tensor([1, other])).sum(), x, retain_graph=True)[0]
        for other in (1, torch.inf)
    )
    torch.testing.assert_close(mixed[0], plain[0])
    assert not mixed[1].isfinite().any()


@pytest.mark.parametrize("solver", ["auto", "iterate"])
def test_rows_that_affect_each_other_where_the_probe_does_not_look(solver):
    layer = FixedPoint(lambda z, x: torch.tanh(0.6 * z.roll(2, 0) + x), solver=solver)
    assert_matches_unrolling(layer, torch.randn(4, 3, dtype=torch.float64))


def test_gradient_is_accurate_at_any_loss_scale(opaque):
    x = torch.randn(2, 4, requires_grad=True)
    z = FixedPoint(Cell(matrix(4, 0.9).float(), opaque=opaque))(x)
    plain, tiny = (torch.autograd.grad(z.sum() * scale, x, retain_graph=True)[0] for scale in (1, 1e-30))
    torch.testing.assert_close(tiny * 1e30, plain)
    assert not torch.autograd.grad(z.sum() * torch.inf, x)[0].isfinite().any()


def test_auto_needs_few_iterations_where_plain_iteration_crawls(opaque):
    cell, x = Cell(matrix(64, 0.99, symmetric=True).float(), opaque=opaque), 0.01 * torch.randn(16, 64)
    auto, plain = FixedPoint(cell), FixedPoint(cell, solver="iterate")
    torch.testing.assert_close(auto(x), plain(x), atol=1e-3, rtol=0)
    assert auto.iterations < 30 < 200 < plain.iterations


@pytest.mark.parametrize("size", [200, 730])
def test_wide_recurrence_in_sweeps(size):
    layer = FixedPoint(Cell(matrix(size, 0.9).float()))
    assert_matches_unrolling(layer, torch.randn(32, size), steps=25, atol=2e-4)
    assert layer.iterations <= 11


def test_tape_does_not_grow_with_the_iterations(opaque):
    def saved(tol):
        layer, sizes = FixedPoint(cell, solver="iterate", tol=tol), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            layer(torch.full((2, 8), 0.01).double())
        return layer.iterations, sum(sizes)

    cell = Cell(matrix(8, 0.95, symmetric=True), opaque=opaque)
    few, many = saved(0.1), saved(1e-12)
    assert many[0] > 20 * few[0]
    assert many[1] == few[1]


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return 0.5 * gradient


@pytest.mark.parametrize(
    "cell",
    [
        lambda z, x, w: torch.tanh(z @ w + x + 0.2 * z),
        lambda z, x, w: torch.tanh(torch.add(x, z @ w, alpha=0.5)),
        lambda z, x, w: torch.tanh((z @ w + x).mul_(0.5)),
        lambda z, x, w: torch.tanh(z @ w + x) + x,
        lambda z, x, w: torch.tanh(z @ w + x + torch.jit.trace(lambda v: 0.2 * v, x)(z)),
        lambda z, x, w: nn.functional.leaky_relu(z @ w + x, 0.3, inplace=True),
        lambda z, x, w: nn.functional.linear(z, w, x[0]) + x,
        lambda z, x, w: Surrogate.apply(z @ w + x),
        lambda z, x, w: x + 0 * w.sum(),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_cells_that_resemble_a_recurrence(cell):
    weight = nn.Parameter(matrix(3, 0.4))
    layer = FixedPoint(lambda z, x: cell(z, x, weight))
    layer.weight = weight
    assert_matches_unrolling(layer, torch.randn(2, 3, dtype=torch.float64), steps=45)


def test_autocast_and_half_precision():
    layer, x = FixedPoint(Cell(matrix(4, 0.5).float())), torch.randn(2, 4)
    expected = layer(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.bfloat16()(x.bfloat16()).float(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("options", [{"solver": "bisect"}, {"tol": -1}, {"tol": torch.nan}, {"max_iter": 0}])
def test_bad_options(options):
    with pytest.raises(UsageError):
        FixedPoint(ConvCell(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("activation", "shape"),
    [
        (torch.relu, {"margin": 0.1, "symmetric": 0, "skew": 5}),
        (torch.tanh, {"margin": 0.01, "symmetric": 0, "skew": 30}),
        (torch.relu, {"margin": 0.1, "symmetric": 1, "skew": 1, "spread": 2}),
    ],
)
def test_monotone_equations_on_which_newtons_method_cycles(activation, shape, dtype, opaque):
    cell, x = (
        Cell(monotone_matrix(40, **shape), activation, opaque).to(dtype),
        torch.randn(16, 40, dtype=dtype),
    )
    z = FixedPoint(cell)(x)
    z.square().sum().backward()
    assert ((cell(z, x) - z).norm(dim=1) <= 1e-3 * z.norm(dim=1)).all() and cell.weight.grad.isfinite().all()
