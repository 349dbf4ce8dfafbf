import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.graph import Box
from lipcheck.proof.paths import L1, LINF
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.questions.rows import longest_row_bound
from lipcheck.proof.ranges import value_ranges
from tests.models import random_mlp
from tests.norms import searching
from tests.oracles import jacobian_norm
from tests.random_models import random_model
from tests.seeds import seeds


def bound_on(model, shape, box, norm, *, tight=False):
    graph, choices = lipcheck.load(model, input_shape=shape).graph, searching(tight=tight).choices
    problem = Problem(graph, Region({graph.inputs[0]: box} if box else {}), norm)
    bound = longest_row_bound(problem, value_ranges(problem, choices.at("ranges")), choices)
    return graph, None if bound is None else float(bound)


@pytest.mark.parametrize("seed", seeds(8))
def test_no_jacobian_in_the_box_is_above_the_bound(seed):
    model, shape = random_model(seed, products=seed % 5 == 1)
    random, radius, norm = torch.Generator().manual_seed(seed), 10.0 ** -(seed % 3), (LINF, L1)[seed % 2]
    centre = torch.randn(shape, generator=random).double()
    graph, bound = bound_on(
        model, shape, Box.of(centre - radius, centre + radius), norm, tight=seed % 10 == 7
    )
    if bound is None:
        pytest.skip("an operator has no linear bound")
    for _ in range(4):
        x = centre + radius * (4 * torch.randn(shape, generator=random).double()).tanh()
        assert jacobian_norm(lambda x: graph.run(x)[0], x, norm=norm.order) <= bound * (1 + 1e-12)


@pytest.mark.parametrize("norm", [LINF, L1], ids=lambda norm: norm.name)
def test_splitting_reaches_the_worst_pattern_of_slopes(norm):
    model = random_mlp(4, 3, 3, 3, seed=1).double()
    first, second, third = (layer.weight.detach() for layer in model[::2])
    patterns = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)), dtype=torch.float64)
    worst = max(
        torch.linalg.matrix_norm(third * p[3:] @ second * p[:3] @ first, norm.order) for p in patterns
    )
    assert worst <= bound_on(model, (1, 4), None, norm, tight=True)[1] <= worst * (1 + 1e-6)


def test_signs_cancel_where_absolute_values_add():
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    model[0].weight.data, model[2].weight.data = torch.ones(2, 1), torch.tensor([[1.0, -1.0]])
    model[0].bias.data.zero_()
    _, bound = bound_on(model, (1, 1), Box.of(-0.1, 0.1), LINF)
    assert bound == pytest.approx(math.tanh(0.1) ** 2, rel=1e-6)


def test_a_held_entry_adds_nothing():
    model = nn.Linear(2, 1)
    model.weight.data = torch.tensor([[2.0, 100.0]])
    _, bound = bound_on(model, (1, 2), Box.of(torch.tensor([0.0, 1.0]), 1.0), LINF)
    assert 2 <= bound <= 2 + 1e-9


def test_the_slopes_are_in_the_certificate(samples, tmp_path):
    """auto_LiRPA's best on this box is 447.6, and linear bounds with the default slopes give 635."""
    digit, file = np.load(samples / "digits.npz")["x"][:1], tmp_path / "proof.npz"
    options = {"norm": "inf", "input_range": (digit - 0.1, digit + 0.1), "certificate": file}
    assert lipcheck.estimate(samples / "mlp.onnx", **options).network.upper < 447.6
    assert lipcheck.verify(samples / "mlp.onnx", max_bound=447.6, **options).passed
    with np.load(file) as stored:
        arrays = {name: array for name, array in stored.items() if "slopes_" not in name}
    np.savez(file, **arrays)
    assert not lipcheck.verify(samples / "mlp.onnx", max_bound=447.6, **options).passed


def test_entries_that_are_exactly_zero_leave_the_ellipsoid_to_the_others():
    body = random_mlp(3, 8, 8, 4, seed=2)
    padded = nn.Sequential(*body[:-1], nn.Linear(8, 8))
    padded[-1].weight.data = torch.cat([body[-1].weight.data, torch.zeros(4, 8)])
    (_, plain), (_, with_zeros) = (bound_on(model, (1, 3), None, L1) for model in (body, padded))
    assert with_zeros == pytest.approx(plain, rel=1e-3)
