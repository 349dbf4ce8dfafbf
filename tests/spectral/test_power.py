import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lipcheck import budget, power_iteration
from lipcheck.errors import ModelError, UsageError
from tests.oracles import jacobian_norm

MATRIX = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))
NORM = torch.linalg.matrix_norm(MATRIX.double(), 2).item()


def seeded(module):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        nn.init.normal_(parameter, generator=generator)
    return module


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Linear(12, 7), (1, 12)),
        (nn.Linear(1, 1), (1, 1)),
        (nn.Conv2d(2, 3, 3, stride=2, padding=1, padding_mode="reflect"), (1, 2, 7, 7)),
        (nn.ConvTranspose1d(2, 2, 4, stride=2).double(), (1, 2, 30)),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.AvgPool2d(2)), (1, 1, 8, 8)),
        (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), (1, 1, 4, 4)),
    ],
)
def test_matches_the_dense_jacobian(module, shape):
    reference = copy.deepcopy(seeded(module)).double().eval()
    found = power_iteration(module, shape)
    assert found.converged
    assert found.sigma == pytest.approx(jacobian_norm(reference, torch.zeros(shape)), rel=2e-6)
    assert found.vector.shape == shape
    moved = reference(found.vector.double()) - reference(torch.zeros(shape).double())
    assert (found.vector.norm().item(), moved.norm().item()) == pytest.approx((1, found.sigma), rel=1e-5)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=lambda dtype: str(dtype)
)
def test_finds_the_dtype_of_a_closure(dtype):
    matrix = MATRIX.to(dtype)
    found = power_iteration(lambda x: matrix @ x + 1, (20,))
    assert found.vector.dtype == dtype
    assert found.sigma == pytest.approx(NORM, rel=4 * torch.finfo(dtype).eps + 1e-9)


@pytest.mark.parametrize(
    ("scale", "bias"), [(1, 1e7), (1e-6, 1e9), (1e-25, 1), (1e-25, 0), (1e10, 0), (1e30, 1e30)]
)
def test_float32_with_any_scale_and_bias(scale, bias):
    matrix = MATRIX * scale
    found = power_iteration(lambda x: matrix @ x + bias, (20,))
    assert found.converged
    assert found.sigma / scale == pytest.approx(NORM, rel=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_extremes(scale):
    assert power_iteration(lambda x: MATRIX.double() @ x * scale, (20,)).sigma / scale == pytest.approx(NORM)


def test_a_zero_weight_gives_zero():
    found = power_iteration(lambda x: 0 * x + 3, (1, 5))
    assert (found.sigma, found.converged, found.vector.norm().item()) == (0, True, pytest.approx(1))


def test_one_value_above_a_flat_spectrum():
    gains = torch.ones(10_000)
    gains[0] = 1.1
    assert power_iteration(lambda x: gains * x, (10_000,)).sigma == pytest.approx(1.1)


def test_a_bias_is_not_mistaken_for_the_map():
    assert power_iteration(lambda x: x - 0.99, (1,)).sigma == pytest.approx(1)


def test_what_autograd_cannot_see_is_measured_and_flagged():
    found = power_iteration(lambda x: x + 9 * x.detach(), (1, 4))
    assert (found.sigma, found.converged) == (pytest.approx(10), False)


def test_several_outputs_and_edits_in_place():
    assert power_iteration(lambda x: (3 * x, x.mul_(4)), (6,)).sigma == pytest.approx(5)


def test_too_few_steps_stay_below_and_say_so():
    found = power_iteration(lambda x: MATRIX @ x, (20,), max_iter=2)
    assert not found.converged
    assert 0 < found.sigma < NORM


def test_restarts_when_the_basis_outgrows_its_memory(monkeypatch):
    monkeypatch.setattr(budget, "LANCZOS_ENTRIES", 1)
    found = power_iteration(lambda x: MATRIX.double() @ x, (20,), tol=1e-10)
    assert (found.sigma, found.converged) == (pytest.approx(NORM, rel=1e-12), True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_runs_where_autograd_is_off(mode):
    with mode():
        layer = nn.Linear(20, 30)
        layer.weight.copy_(MATRIX)
        assert power_iteration(layer, (1, 20)).sigma == pytest.approx(NORM)


def test_a_module_comes_back_unchanged():
    module = seeded(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval()))
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    first, second = (power_iteration(module, (1, 4)) for _ in range(2))
    assert first.sigma == second.sigma
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [each.training for each in module] == [True, True, False]
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (F.relu, {}, UsageError, "affine"),
        (torch.tanh, {}, UsageError, "affine"),
        (torch.Tensor.detach, {}, UsageError, "autograd"),
        (lambda x: MATRIX @ x, {}, UsageError, r"shape \(5,\)"),
        (lambda x: x * math.nan, {}, ModelError, "NaN"),
        (torch.neg, {"max_iter": 0}, UsageError, "max_iter"),
    ],
)
def test_bad_input_is_refused(fn, options, error, message):
    with pytest.raises(error, match=message):
        power_iteration(fn, (5,), **options)
