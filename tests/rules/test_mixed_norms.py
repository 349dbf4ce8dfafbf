"""Networks whose layers are bounded in different norms, against dense Jacobians."""

import math
from decimal import Decimal

import pytest
import torch
from torch import nn
from torch.nn import functional

import lipcheck
from lipcheck.proof.mixed import mixed_bound
from lipcheck.proof.paths import NORMS
from tests.graphs import layerwise_of
from tests.models import Lambda, linear_of
from tests.oracles import jacobian_norm
from tests.seeds import seeds

SORTS = {
    "sort": lambda x: x.unflatten(1, (-1, 4)).sort().values.flatten(1),
    "max and min": lambda x: torch.cat([torch.maximum(*x.chunk(2, 1)), torch.minimum(*x.chunk(2, 1))], 1),
}


def stack(weights, sort):
    layers = [each for weight in weights for each in (linear_of(weight.tolist()), Lambda(sort))]
    return nn.Sequential(*layers[:-1])


def towards_one_output(first):
    """Peaked rows, so that their l2 norms are nearly their l1 norms and little cancels."""
    return [first, *(functional.normalize(torch.randn(rows, 24) ** 7, p=1) for rows in (24, 24, 1))]


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2)])
def test_into_l_infinity_and_the_mirror_image(norm, dual, sort):
    torch.manual_seed(0)
    weights = towards_one_output(functional.normalize(torch.randn(24, 6), p=dual))
    forward, mirrored = stack(weights, SORTS[sort]), stack([w.T for w in weights[::-1]], SORTS[sort])
    assert lipcheck.estimate(forward, norm=norm, input_shape=(1, 6)).network.upper <= 1 + 1e-6
    assert lipcheck.estimate(mirrored, norm=dual, input_shape=(1, 1)).network.upper <= 1 + 1e-6


def test_a_monotone_residual():
    torch.manual_seed(0)
    body = stack(towards_one_output(torch.randn(24, 6).sign()), SORTS["sort"])
    model = Lambda(lambda x, g: g(x) + x.sum(1, keepdim=True), body)
    assert lipcheck.estimate(model, norm=1, input_shape=(1, 6)).network.upper <= 2 + 1e-6


@pytest.mark.parametrize("norm", [1, math.inf])
def test_a_fused_run_beside_a_block(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), Lambda(SORTS["max and min"]))
    upper = lipcheck.estimate(model, norm=norm).network.upper
    assert jacobian_norm(model.double(), torch.zeros(1, 4, dtype=torch.float64), norm=norm) <= upper


@pytest.mark.parametrize("seed", seeds(8))
def test_no_jacobian_is_above_it(seed):
    torch.manual_seed(seed)
    first = [
        nn.Conv1d(2, 4, 3, padding=2, groups=2),
        nn.ConvTranspose1d(2, 6, 3, stride=2, groups=2),
        nn.Conv1d(2, 1, 3, padding=2, padding_mode="replicate"),
        nn.Sequential(nn.Linear(4, 5), nn.MaxPool1d(3, 1)),
    ][seed % 4]
    size = first(torch.zeros(1, 2, 4)).numel()
    # Positive weights, and a last layer that reads one entry or all, come close to each kind of norm.
    lasts = [nn.Linear(size, 1), linear_of([[1.0] + [0.0] * (size - 1)]), nn.Identity()]
    for last in lasts:
        model = nn.Sequential(first, nn.Flatten(), nn.LeakyReLU(0.9), last).requires_grad_(False)
        for weight in model.parameters():
            weight.abs_()
        layerwise, x = layerwise_of(model.float(), (1, 2, 4)), torch.rand(1, 2, 4, dtype=torch.float64)
        for norm in NORMS.values():
            assert (
                jacobian_norm(model.double(), x, norm=norm.order)
                <= float(mixed_bound(layerwise, norm, Decimal("inf"))) + 1e-12
            )
