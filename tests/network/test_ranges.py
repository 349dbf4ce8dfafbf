import math

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.errors import UsageError
from tests.models import Lambda, linear_of, random_mlp
from tests.oracles import jacobian_norm


def upper(fn, shape, **options):
    return lipcheck.estimate(Lambda(fn), input_shape=shape, **options).network.upper


@pytest.mark.parametrize("norm", [2, "inf", 1])
def test_a_shrinking_box_reaches_the_jacobian_of_its_point(norm):
    model, point = random_mlp(6, 20, 20, 20, 3).double(), torch.linspace(-1, 1, 6).double()[None]
    boxes = [(point - radius, point + radius) for radius in (1.0, 1e-1, 1e-6)]
    bounds = [lipcheck.estimate(model, input_range=box, norm=norm).network.upper for box in boxes]
    truth = jacobian_norm(model, point, norm=norm)
    assert bounds == sorted(bounds, reverse=True) and truth <= bounds[-1] <= truth * 1.0001


def test_a_saturated_tanh_has_a_small_slope():
    assert upper(torch.tanh, (1, 2), input_range=(3, 9)) == pytest.approx(1 - math.tanh(3) ** 2)


def test_a_product_of_two_inputs_on_the_unit_box():
    assert upper(lambda x: x[:, :1] * x[:, 1:], (1, 2), input_range="-1,1") == pytest.approx(math.sqrt(2))


def test_operators_that_bound_their_output_need_no_range():
    for fn, product in ((lambda x: x.tanh().exp(), math.e), (lambda x: 1 / (2 + x.sin()), 1)):
        assert lipcheck.estimate(Lambda(fn), input_shape=(1, 2)).network.product == pytest.approx(product)


def test_division_is_finite_only_away_from_zero():
    assert upper(torch.reciprocal, (1, 2), input_range=(0.5, 2)) == pytest.approx(4)
    assert upper(torch.reciprocal, (1, 2), input_range=(-0.5, 2)) == math.inf


def test_a_jump_stays_unbounded_on_a_range():
    assert upper(torch.sign, (1, 2), input_range=(-1, 1)) == math.inf


@pytest.mark.parametrize(("last_only", "truth"), [(False, 3990.30), (True, 2974.20)])
def test_a_scalar_rnn_reaches_its_bound(last_only, truth):
    cell = nn.RNN(1, 1, nonlinearity="relu", bias=False, batch_first=True)
    cell.load_state_dict({"weight_ih_l0": torch.ones(1, 1), "weight_hh_l0": torch.full((1, 1), 1.5)})
    model = Lambda(lambda x, rnn: rnn(x)[last_only], cell)
    assert lipcheck.estimate(model, input_shape=(1, 20, 1)).network.upper == pytest.approx(truth, rel=1e-5)


def test_an_lstm_with_a_free_cell_state_needs_a_range():
    model = Lambda(lambda x, cell: cell(x[:, :2], (x[:, 2:4], x[:, 4:]))[1], nn.LSTMCell(2, 2))
    assert lipcheck.estimate(model, input_shape=(1, 6)).network.status == "unbounded"
    assert lipcheck.estimate(model, input_shape=(1, 6), input_range=(-5, 5)).network.status == "certified"


def test_reports_tell_boxes_apart(tmp_path):
    np.savez(tmp_path / "box.npz", lo=[0, -1], hi=[1, 1])
    given = [(0, 1), "0, 1", ([0, 0], [1, 1]), tmp_path / "box.npz", ([-1, 0], [1, 1])]
    recorded = [
        lipcheck.estimate(linear_of([[1, 2]]), input_range=box).options["input_range"] for box in given
    ]
    assert recorded[:3] == [[0, 1]] * 3 and recorded[3] != recorded[4]


@pytest.mark.parametrize(
    "box", [(1, 0), (1, 1), "0", "a,b", (0, math.nan), ([0, 0, 0], [1, 1, 1]), "absent.npz", 3]
)
def test_a_bad_range_is_refused(box):
    with pytest.raises(UsageError):
        lipcheck.estimate(linear_of([[1, 2]]), input_range=box)
