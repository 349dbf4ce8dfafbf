"""A violated limit on the network comes with two inputs that show it on the model as it runs."""

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from tests.models import Lambda, linear_of, random_mlp


def violation(model, limit, tmp_path, **options):
    (check,) = lipcheck.check(model, max_bound=limit, witness=tmp_path / "w.npz", **options).checks
    assert check.verdict == "violated" and check.counterexample.value > limit
    return check, [torch.from_numpy(np.load(tmp_path / "w.npz")[name]) for name in ("x1", "x2")]


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.999), (torch.bfloat16, 0.8)])
@pytest.mark.parametrize("norm", [2, 1, np.inf])
@pytest.mark.parametrize("input_range", [None, (0.1, 0.7)])
def test_the_saved_pair_is_steep_in_the_model_s_own_dtype(dtype, share, norm, input_range, tmp_path):
    model, options = random_mlp(4, 16, 16, 2).to(dtype).eval(), {"norm": norm, "input_range": input_range}
    limit = share * lipcheck.estimate(model, **options).network.lower
    _, pair = violation(model, limit, tmp_path, **options)
    assert all(x.shape == (1, 4) and torch.equal(x.to(dtype).double(), x) for x in pair)
    assert not input_range or all(((x >= 0.1) & (x <= 0.7)).all() for x in pair)
    for precision in (dtype, torch.float64):
        first, second = (model.to(precision)(x.to(precision)).double() for x in pair)
        assert (first - second).norm(norm) > limit * (pair[0] - pair[1]).norm(norm)


@pytest.mark.parametrize("input_scale", [3.0, [2.0, 0.5]])
def test_the_slope_is_that_of_the_function_asked_about(input_scale, tmp_path):
    model = random_mlp(2, 8, 2).eval()
    options = {"input_scale": input_scale, "output_scale": [4.0, 1.0], "minus_identity": 0.5}
    limit = 0.99 * lipcheck.estimate(model, **options).network.lower
    check, (first, second) = violation(model, limit, tmp_path, **options)
    rise = (model(first.float()) - model(second.float()) - 0.5 * (first - second)) / torch.tensor([4, 1])
    slope = rise.norm() / ((first - second) / torch.tensor(input_scale)).norm()
    assert check.counterexample.value == pytest.approx(slope.item(), rel=1e-4)


def test_a_slope_that_rounding_hides_is_unproved(tmp_path):
    model = Lambda(lambda x, layer: layer(x) + 2.0**30 - 2.0**30, linear_of([[2.0]])).eval()
    report = lipcheck.check(model, input_range=(0, 1), max_bound=1, witness=tmp_path / "w.npz")
    assert report.network.lower > 1 and not (tmp_path / "w.npz").exists()
    assert report.checks[0].verdict == "unproved" and "own dtype" in report.checks[0].advice


def test_a_held_decimal_and_a_narrow_steep_stretch(tmp_path):
    model = nn.Sequential(linear_of([[1000.0, 1.0]], [-300.0]), nn.Hardtanh()).eval()
    _, pair = violation(model, 990, tmp_path, input_range=([0.29, 0.1], [0.31, 0.1]))
    assert all(x[0, 1] == np.float32(0.1) for x in pair)


def test_an_input_near_a_private_sample_goes_to_the_witness_alone(tmp_path):
    sample = torch.tensor([[731.0, 846.0]]).double()
    check, pair = violation(nn.Sequential(linear_of([[3.0, 4.0]])), 4.9, tmp_path, around=sample, within=0.25)
    assert all((x - sample).norm() <= 0.25 for x in pair)
    assert check.counterexample.is_private and not (
        check.counterexample.inputs or check.counterexample.outputs
    )
