"""ConvexQP on programmes that are hard in floating point, against closed forms."""

import itertools
import math
from contextlib import suppress

import pytest
import torch
from torch import nn

from lipcheck import LipcheckError
from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn import ConvexQP

EYE = torch.eye(3, dtype=torch.float64)


def double(rows):
    return torch.tensor(rows, dtype=torch.float64)


def minimiser_or_error(data, x, exact, *, must_solve):
    with suppress(*[LipcheckError] * (not must_solve)):
        torch.testing.assert_close(ConvexQP(**data)(double(x)), double(exact), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("bits", [10, 16, 26, 34, 44])
def test_nearly_parallel_constraints(bits):
    """Both hold with equality at the minimiser, and their difference gives z[0] = 5."""
    gap = 2.0**-bits
    rows, sides = double([[1, 2, 0], [1 + gap, 2, 0]]), double([1, 1 + 5 * gap])
    flip = double([1, -1])
    for data, solved_up_to in [
        ({"A": rows, "b": sides}, 26),
        ({"A": rows[:1], "b": sides[:1], "G": -rows[1:], "h": -sides[1:]}, 26),
        ({"G": rows * flip[:, None], "h": sides * flip}, 16),
    ]:
        minimiser_or_error({"Q": EYE, **data}, [1, 1, 3], [5, -2, -3], must_solve=bits <= solved_up_to)


@pytest.mark.parametrize("bits", [20, 36, 50])
def test_a_nearly_singular_objective(bits):
    gap = 2.0**-bits
    data = {"Q": [[1, 3], [3, 9 + 2 * gap]]}
    minimiser_or_error(data, [-10, -30 - 6 * gap], [1, 3], must_solve=bits <= 20)
    data |= {"G": [[0, 1], [0, -1]], "h": [0.5, 0.5]}
    minimiser_or_error(data, [0, 1], [1.5, -0.5], must_solve=bits <= 36)


@pytest.mark.parametrize(("size", "curvature"), [(1, 1e-12), (1e-30, 1), (1e30, 1)])
def test_a_box_at_any_scale(size, curvature):
    lengths = double([1e-9, 1, 1e9, 1e9, 1e-9, 1])
    limits = size * double([1, 1, 1, 1, 1, math.inf])
    layer = ConvexQP(curvature * EYE, G=torch.cat([EYE, -EYE]) * lengths[:, None], h=limits * lengths)
    x = (size * double([[3, -2, 0.5 * curvature], [1e15, 1e-20, -7], [1e-20, 2e-20, 3e-20]])).requires_grad_()
    ours, exact = layer(x), (-x / curvature).clamp(-limits[3:], limits[:3])
    gradients = (torch.autograd.grad(z.sum(), x)[0] * curvature for z in (ours, exact))
    assert ((ours - exact).abs().amax(1) <= 1e-9 * exact.abs().amax(1)).all()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("size", [1e3, 1e13, 1e20])
def test_a_large_input_that_the_constraints_cancel(size):
    data = {"Q": EYE, "A": [[1, 1, 1]], "b": [1], "G": -EYE, "h": [0, 0, 0]}
    minimiser_or_error(data, 3 * [size], 3 * [1 / 3], must_solve=size < 1e9)
    minimiser_or_error({"Q": EYE, "A": [[1, 1, 1]], "b": [0]}, 3 * [7], 3 * [0], must_solve=True)


def test_corners_where_many_inequalities_meet():
    """The l1 ball, whose projection shrinks all magnitudes by one amount."""
    signs = double(list(itertools.product([-1, 1], repeat=5)))
    x = torch.randint(-3, 4, (200, 5), generator=torch.Generator().manual_seed(0)).double()
    shrink = ((x.abs().sort(descending=True).values.cumsum(1) - 1) / torch.arange(1, 6)).amax(1, keepdim=True)
    ours = ConvexQP(torch.eye(5), G=signs, h=torch.ones(32))(-x)
    torch.testing.assert_close(ours, x.sign() * (x.abs() - shrink.relu()).relu())


@pytest.mark.parametrize(
    "data",
    [
        {"G": [[1, 0, 0], [-1, 0, 0]], "h": [1, -1 - 1e-11]},
        {"G": [[1e-12, 0, 0], [-1, 0, 0]], "h": [1e-12, -2]},
        {"G": [[0, 0, 0]], "h": [-1e-9]},
        {"A": [[1, 1, 0]], "b": [1], "G": [[2, 2, 0]], "h": [2 - 1e-9]},
        {"A": [[1, 0, 0], [0, 1, 0], [0, 1, 0]], "b": [1e6, 1, 2]},
    ],
)
def test_constraints_that_nearly_leave_a_point(data):
    with pytest.raises(LipcheckError, match="satisfies"):
        ConvexQP(EYE, **data)(double([100, 2, 3]))


def test_an_equality_that_follows_from_others_up_to_rounding():
    rows = torch.randn(2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    more, x = torch.cat([rows, 0.3 * rows[:1] + rows[1:]]), double([1, 2, 3])
    torch.testing.assert_close(*(ConvexQP(EYE, A=each, b=each.sum(1))(x) for each in (rows, more)))
    with pytest.raises(UsageError, match="little more than rounding"):
        ConvexQP(EYE, A=more.float(), b=more.sum(1))


def test_a_limit_that_training_has_spoilt_is_never_silent():
    layer = ConvexQP(EYE, G=EYE, h=nn.Parameter(torch.ones(3)))
    layer.h.data[1] = math.nan
    with pytest.raises(ConvergenceError, match="1 of 1 samples"):
        layer(torch.ones(3))


def test_tensors_in_lists_get_their_gradients():
    limit = torch.tensor(0.5, requires_grad=True)
    ConvexQP(EYE, G=EYE, h=[limit, 2 * limit, math.inf])(double([-4, -4, -4])).sum().backward()
    assert limit.grad.item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("data", "x"),
    [
        ({"G": [[1, 0, 0], [-1, 0, 0]], "h": [0, 0]}, [0, 1, 2]),
        ({"G": [[1, 1, 0], [-2, -2, 0]], "h": [1, -2]}, [-0.25, -0.75, 2]),
        ({"G": [[-1, 0, 0], [0, -1, 0], [1, 1, 0]], "h": [0, 0, 0]}, [0, 0, 2]),
        ({"G": -EYE[:2], "h": [0, 0], "A": [[1, 1, 0]], "b": [0]}, [1, 1, 2]),
        ({"G": [[1, 0, 1], [-1, 0, 1], [0, 1, 1], [0, -1, 1]], "h": [1, 1, 1, 1]}, [0, 0, -3]),
    ],
)
def test_gradients_where_inequalities_imply_an_equality(data, x):
    x = double([x, [0.5, -1, 2], x]).requires_grad_()
    assert torch.autograd.gradcheck(ConvexQP(EYE, **data), x, fast_mode=True)


def test_a_bound_that_is_only_touched_still_lets_a_gradient_through():
    layer = ConvexQP(EYE, G=torch.cat([EYE[:1], -EYE]), h=[0, 0, 0, 0])
    layer(x := double([0, 0, 0]).requires_grad_()).sum().backward()
    assert x.grad.tolist() == [0, -1, -1]
