"""Branching ends at the true constant, and never below it."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.proof.paths import L1, L2, LINF
from tests.engine.growing import grown, problem_of, replayed
from tests.engine.oracle import jacobians
from tests.models import Lambda, linear_of, random_mlp
from tests.seeds import seeds

GAP = 1e-4


@cache
def case(widths, seed, limits, bias=True):
    model = random_mlp(*widths, seed=seed)
    for layer in model[::2] if not bias else ():
        layer.bias = None
    return model, jacobians(model, *(limits or ()))


def agrees_with_enumeration(widths, seed, limits, norm, bias=True):
    model, pieces = case(widths, seed, limits, bias)
    exact = max(np.linalg.norm(piece, norm.order) for piece in pieces)
    upper, proposer = grown(problem_of(model, (1, widths[0]), limits, norm), gap=GAP)
    assert proposer.witness.slope <= exact <= upper
    # Without a range, wider inputs leave patterns that hold at infinity alone.
    assert upper <= (1 + GAP) * proposer.witness.slope or (limits is None and widths[0] > 1 and bias)


@pytest.mark.parametrize("norm", [L2, L1, LINF], ids=lambda norm: norm.name)
@pytest.mark.parametrize("limits", [(-1, 1), None])
def test_the_enumerated_constant(limits, norm):
    agrees_with_enumeration((2, 5, 4, 3), 0, limits, norm)


def test_without_a_range():
    agrees_with_enumeration((1, 5, 4, 3), 0, None, L2)


def test_without_biases_the_origin_does_not_stall_the_search():
    agrees_with_enumeration((3, 4, 4, 2), 1, (-1, 1), L2, bias=False)


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("widths", [(1, 8, 8, 1), (2, 6, 6, 6, 2), (4, 6, 5, 3), (12, 5, 4, 1)])
def test_many_enumerated_constants(widths, seed):
    agrees_with_enumeration(widths, 1 + seed, [(-1, 1), (0, 0.5)][seed % 2], (L2, L1, LINF)[seed % 3])


@pytest.mark.parametrize("norm", [L2, L1, LINF], ids=lambda norm: norm.name)
def test_a_deep_network_without_biases_is_enclosed_though_its_gap_stays_open(norm):
    model, pieces = case((2, 6, 6, 6, 2), 0, (0, 0.5), bias=False)
    upper, proposer = grown(problem_of(model, (1, 2), (0, 0.5), norm), gap=GAP)
    assert proposer.witness.slope <= max(np.linalg.norm(piece, norm.order) for piece in pieces) <= upper


@pytest.mark.parametrize(
    ("norm", "radius", "exact"), [(L2, 0.7, 1), (L2, 0.72, 11), (L1, 0.99, 1), (L1, 1.02, 11)]
)
def test_a_ball_leaves_out_the_corners_of_its_box(norm, radius, exact):
    """relu(s + 9) + 10 relu(s - 1) with s = x1 + x2, whose gradient is (1, 1) or 11 times that."""
    model = nn.Sequential(linear_of([[1, 1], [1, 1]], [9, -1]), nn.ReLU(), linear_of([[1, 10]]))
    upper, proposer = grown(problem_of(model, (1, 2), (-radius, radius), norm, radius), gap=GAP)
    witness = proposer.witness
    assert witness.slope <= exact * (2**0.5 if norm is L2 else 1) <= upper <= (1 + GAP) * witness.slope
    assert max(x.norm(norm.order) for x in (witness.first, witness.second)) <= radius


def test_a_fixed_entry_has_no_slope():
    limits = torch.tensor([[0.0, 2.0]]), torch.tensor([[1.0, 2.0]])
    model = nn.Sequential(linear_of([[3, 400], [5, -1]], [0, -3.5]), nn.ReLU())
    assert grown(problem_of(model, (1, 2), limits), gap=GAP)[0] == pytest.approx(3)


def test_the_larger_and_the_smaller_of_a_pair_switch_together():
    def ordered(x):
        a, b = x[:, :1] + 0.1, x[:, 1:]
        return torch.maximum(a, b) + torch.minimum(b, a)

    assert grown(problem_of(Lambda(ordered), (1, 2), (-1, 1)), gap=GAP)[0] == pytest.approx(2**0.5)


def test_a_smooth_network_closes_on_its_steepest_point():
    model = random_mlp(1, 6, 6, 1, activation=nn.Tanh).double()
    x = torch.linspace(-3, 3, 20_001, dtype=torch.float64)[:, None].requires_grad_()
    steepest = torch.autograd.grad(model(x).sum(), x)[0].abs().max()
    assert steepest <= grown(problem_of(model, (1, 1), (-3, 3)), gap=1e-3)[0] <= 1.0011 * steepest


def test_splitting_neurons_improves_on_lipsdp(monkeypatch):
    monkeypatch.setattr("lipcheck.budget.TREE_WORK", 1e9)
    model = random_mlp(40, 16, 16, 3)
    problem = problem_of(model, (1, 40))
    upper, proposer = grown(problem, gap=0.01)
    whole = lipcheck.estimate(model, input_shape=(1, 40), tight=True).network
    assert whole.lower <= upper < 0.99 * whole.upper
    assert replayed(problem, proposer.answers[""]) == upper
