"""NeuralODE's results and gradients at any scale, against closed forms."""

import math

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn import NeuralODE
from tests.models import linear_of

SPIRAL = [[-1.0, -12], [12, -1]]


def bell(t, centre, width):
    """Its integral is 1."""
    return torch.exp(-(((t - centre) / width) ** 2) / 2) / (width * math.sqrt(2 * math.pi))


def worst(ours, exact):
    return ((ours.double() - exact).abs().amax(-1) / exact.abs().amax(-1)).max().item()


@pytest.mark.parametrize(
    ("t1", "share", "start", "dtype"),
    [(1, 0.003, 0, torch.float32), (20, 0.002, 1, torch.float32), (-0.01, 0.004, 0, torch.float64)],
)
def test_a_bell_in_time(t1, share, start, dtype):
    flow = NeuralODE(lambda t, z: bell(t, 0.615 * t1, share * abs(t1)) + 0 * z, t1=t1)
    end = flow(torch.full((1, 1), start, dtype=dtype)).item()
    assert end - start == pytest.approx(math.copysign(1, t1), rel=1e-4)


@pytest.mark.parametrize(("width", "size", "options"), [(0.011, 1e-12, {}), (0.002, 1, {"resolution": 1e-3})])
def test_a_square_pulse_as_long_as_the_resolution(width, size, options):
    flow = NeuralODE(lambda t, z: size / width * ((t > 0.4735) & (t < 0.4735 + width)) + 0 * z, **options)
    assert flow(torch.zeros(1, 1)).item() == pytest.approx(size, rel=1e-3, abs=0)


def test_a_pulse_on_a_clock_in_the_state():
    def field(z):
        return torch.stack([torch.ones_like(z[:, 0]), bell(z[:, 0], 0.7, 0.004)], 1)

    assert NeuralODE(field)(torch.tensor([[0, 0], [0.27, 5]]))[:, 1].tolist() == pytest.approx(
        [1, 6], rel=1e-4
    )


def test_gradients_through_a_pulse_that_leaves_the_state_at_rest():
    x, height = torch.zeros(1, 1, requires_grad=True), torch.zeros((), requires_grad=True)
    NeuralODE(lambda t, z: bell(t, 0.7, 0.004) * z + height * bell(t, 0.2, 0.004))(x).backward()
    assert [x.grad.item(), height.grad.item()] == pytest.approx([math.e, math.e], rel=1e-3)


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("leading", [(300,), (2, 150)])
def test_one_sample_among_many_at_rest(size, leading):
    """The others are far larger or smaller, and so are their gradients."""
    gains = torch.zeros(300, 1).index_fill_(0, torch.tensor(0), 1).view(*leading, 1)
    layer, x = linear_of(SPIRAL), torch.ones(*leading, 2)
    x.view(-1, 2)[0] = size
    end = NeuralODE(lambda z: gains * layer(z))(x.requires_grad_())
    end.backward(torch.where(gains > 0, 1e-9, 1.0).expand_as(x))
    exact = torch.matrix_exp(torch.tensor(SPIRAL).double())
    assert worst(end.view(-1, 2)[0], size * exact.sum(1)) < 1e-4
    assert worst(x.grad.view(-1, 2)[0], 1e-9 * exact.sum(0)) < 1e-4
    weight = torch.tensor(SPIRAL).double().requires_grad_()
    torch.matrix_exp(weight).sum().backward()
    assert worst(layer.weight.grad, 1e-9 * size * weight.grad) < 1e-3


@pytest.mark.parametrize("rate", [-30.0, 30.0])
def test_a_state_that_decays_or_grows_by_many_orders(rate):
    end = NeuralODE(lambda z: rate * z)(torch.tensor([[1e-8]]))
    assert worst(end, torch.tensor([1e-8 * math.exp(rate)]).double()) < 1e-3


def test_a_vector_of_numbers_that_do_not_meet():
    rates = torch.zeros(5000).index_fill_(0, torch.tensor(0), 15)
    assert NeuralODE(lambda z: rates * z, tol=1e-5)(torch.ones(5000))[0] == pytest.approx(
        math.exp(15), rel=1e-4
    )


def test_rows_at_zero_that_others_spread_to():
    x = torch.eye(80, 1, dtype=torch.float64, requires_grad=True)
    end = NeuralODE(lambda z: 3 * (z.roll(2, 0) - z), tol=1e-6)(x)
    end[8].backward()
    assert [end[8].item(), x.grad[0].item()] == pytest.approx(2 * [math.exp(-3) * 3**4 / 24], rel=1e-5)


def test_autocast_leaves_the_integrator_alone():
    with torch.autocast("cpu"):
        end = NeuralODE(torch.neg)(x := torch.ones(2, 2, requires_grad=True))
    end.sum().backward()
    assert [end[0, 0].item(), x.grad[0, 0].item()] == pytest.approx(2 * [math.exp(-1)], rel=1e-5)


def test_small_entries_beside_a_large_one():
    rows = torch.block_diag(torch.tensor(SPIRAL), torch.zeros(1, 1))
    end = NeuralODE(linear_of(rows.tolist()))(torch.tensor([1e-8, 0, 300]))
    assert worst(end[:2], 1e-8 * torch.matrix_exp(rows.double())[:2, 0]) < 1e-3


def test_a_state_may_sink_into_the_rounding_of_its_field():
    end = NeuralODE(lambda z: 100 * (0.5 - z.sigmoid()))(torch.linspace(-1, 1, 9)[:, None])
    assert end.abs().max() < 1e-6


def test_a_singularity_is_not_stepped_over():
    with pytest.raises(ConvergenceError, match="could not integrate"):
        NeuralODE(torch.square, t1=2)(torch.tensor([[1e-9], [1.0]]))


@pytest.mark.parametrize("start", [0.8, 0.0, -0.3])
@pytest.mark.parametrize("wrap", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_learnt_end_time(start, wrap):
    flow = NeuralODE(lambda t, z: (1 + t) * z, t1=(t1 := wrap(torch.tensor([start]))))
    assert list(flow.state_dict()) == ["t1"]
    for time in (start, start + 0.5):
        t1.data.fill_(time)
        (gradient,) = torch.autograd.grad(flow(torch.ones(3, 2)).sum(), t1)
        assert gradient.item() == pytest.approx(6 * (1 + time) * math.exp(time + time**2 / 2), rel=1e-4)


def test_the_bound_is_for_the_end_time_that_was_learnt():
    flow = NeuralODE(linear_of([[2.0]]), t1=nn.Parameter(torch.tensor(0.1)))
    flow.load_state_dict({"f.weight": torch.tensor([[2.0]]), "t1": torch.tensor(1.5)})
    network = lipcheck.estimate(flow, input_shape=(1, 1)).network
    assert math.exp(3) <= network.upper <= 1.01 * math.exp(3)


def test_a_state_dict_without_an_end_time_loads_only_if_its_version_had_none():
    flow = NeuralODE(linear_of([[2.0]]), t1=nn.Parameter(torch.tensor(0.25)))
    del (state := flow.state_dict())["t1"]
    with pytest.raises(RuntimeError, match="t1"):
        flow.load_state_dict(state)
    state._metadata[""]["version"] = 1
    flow.load_state_dict(state)
    assert flow.t1.item() == 0.25


@pytest.mark.parametrize("options", [{"t1": torch.ones(2)}, {"t1": math.nan}, {"resolution": 0}])
def test_bad_options(options):
    with pytest.raises(UsageError):
        NeuralODE(torch.neg, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_an_input_that_is_not_real(dtype):
    with pytest.raises(UsageError, match="real floating-point"):
        NeuralODE(torch.neg)(torch.ones(2, dtype=dtype))


def test_a_jump_in_the_state_has_a_value_but_no_gradient():
    x = torch.tensor([[0.5], [4.0]], requires_grad=True)
    end = NeuralODE(lambda z: torch.where(z > 0, -1.0, -3.0), resolution=1)(x)
    assert end[:, 0].tolist() == pytest.approx([-1.5, 3], rel=1e-4)
    with pytest.raises(UsageError, match="jumps"):
        end.sum().backward()


@pytest.mark.parametrize(
    ("field", "slope"),
    [
        (lambda t, z: torch.where(t < 0.5, -1.0, -3.0) * z, math.exp(-2)),
        (lambda t, z: torch.tanh(300 * z) - 2, 3),  # the ratio of the last rate to the first
    ],
)
def test_a_jump_in_time_and_a_steep_slope_have_gradients(field, slope):
    NeuralODE(field, tol=1e-5, resolution=1)(x := torch.tensor(0.5, requires_grad=True)).backward()
    assert x.grad.item() == pytest.approx(slope, rel=5e-3)
