"""f(x) - S x, against the Jacobians of the model itself."""

from fractions import Fraction
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.graph import Box, Const
from lipcheck.measurement.measure import measure
from lipcheck.ops import Activation, Affine
from lipcheck.options.settings import Settings
from lipcheck.proof.identity import minus_identity
from tests.graphs import const, graph_of

SHAPE = (1, 2, 4, 4)
STD = torch.tensor([0.3, 0.7]).reshape(2, 1, 1)


class Spelt(nn.Module):
    """A function of x and of a branch g, whose constant is 1/4."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling

    def forward(self, x):
        return self.spelling(x, lambda z: torch.tanh(z) / 4)


def coupling(x, g):
    kept, moved = x.chunk(2, 1)
    return torch.cat([kept, moved + g(kept)], 1)


# Each with the multiple that cancels its skip, and the constant that is left.
SPELLINGS = {
    "sum": (lambda x, g: x + g(x), 1, 0.25),
    "branch first": (lambda x, g: g(x) + x, 1, 0.25),
    "difference": (lambda x, g: x - g(x), 1, 0.25),
    "negated": (lambda x, g: -(g(x) - x), 1, 0.25),
    "negative skip": (lambda x, g: g(x) - x, -1, 0.25),
    "average": (lambda x, g: (x + g(x)) / 2, 0.5, 0.125),
    "third": (lambda x, g: (x + g(x)) / 3, 1 / 3, 0.25 / 3),
    "twice": (lambda x, g: x + g(x) + x + 1, 2, 0.25),
    "relaxed": (lambda x, g: x + 0.5 * (g(x) - x), 0.5, 0.125),
    "flattened": (lambda x, g: (x.flatten(1) + g(x).flatten(1)).reshape(x.shape), 1, 0.25),
    "channels last": (lambda x, g: ((z := x.permute(0, 2, 3, 1)) + g(z)).permute(0, 3, 1, 2), 1, 0.25),
    "padded": (lambda x, g: ((z := F.pad(x, (1, 1, 1, 1))) - g(z))[..., 1:-1, 1:-1], 1, 0.25),
    "standardised": (lambda x, g: ((z := (x - 0.5) / STD) - g(z)) * STD + 0.5, 1, 0.25),
    "coupling": (coupling, 1, 0.25),
    "two blocks": (lambda x, g: (z := x + g(x)) + g(z), 1, 0.5625),
}


@cache
def model_of(name):
    return lipcheck.load(Spelt(NEAR_MISSES.get(name) or SPELLINGS[name][0]), input_shape=SHAPE)


def jacobian(graph, x):
    return torch.func.jacrev(lambda x: graph.run(x)[0])(x).reshape(x.numel(), -1)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_skip_cancels(name):
    _, multiple, constant = SPELLINGS[name]
    network = measure(model_of(name), Settings.of(minus_identity=multiple), observe=False).report.network
    assert network.upper == pytest.approx(constant, rel=1e-6)
    assert network.product <= constant * (STD.max() / STD.min() if name == "standardised" else 1) * 1.000001


NEAR_MISSES = {
    "flipped": lambda x, g: x.flip(-1) + g(x),
    "flipped and straight": lambda x, g: x.flip(-1) + x + g(x),
    "cropped": lambda x, g: F.pad(x[..., 1:], (1, 0)) + g(x),
    "shifted": lambda x, g: F.pad(x[..., 1:], (0, 1)) + g(x),
    "scaled by channel": lambda x, g: torch.cat([2 * x[:, :1], x[:, 1:] * 3], 1).transpose(2, 3).mT - g(x),
    "no skip": lambda x, g: g(x),
    "only a skip": lambda x, g: x * 1,
}


@pytest.mark.parametrize("name", [*SPELLINGS, *NEAR_MISSES])
def test_the_jacobian_is_the_models_less_the_multiple(name):
    graph = model_of(name).graph
    x = torch.randn(SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for multiple in (1.0, -0.3):
        expected = jacobian(graph, x) - multiple * torch.eye(x.numel(), dtype=torch.float64)
        torch.testing.assert_close(jacobian(minus_identity(graph, multiple), x), expected, atol=1e-12, rtol=0)


def test_what_a_rounded_quotient_leaves_is_kept():
    """x / 3 - S x is not 0 for the float S nearest to 1/3, although its computed slope is."""
    graph = minus_identity(graph_of(lambda b, x: b.div(x, const(3.0)), (1, 1)), 1 / 3)
    (rounding,) = [node.op.curve for node in graph.nodes if isinstance(node.op, Activation)]
    left, box = abs(Fraction(1, 3) - Fraction(1 / 3)), Box.of(-2.0, 2.0)
    assert -rounding.slopes(box).lo.item() == rounding.slopes(box).hi.item() >= left > 0
    assert rounding.values(box).hi.item() >= 2 * left
    assert (
        lipcheck.estimate(Spelt(lambda x, g: x / 3), input_shape=(1, 1), minus_identity=1 / 3).network.upper
        >= left
    )


def test_a_difference_that_no_float_holds_is_marked_as_rounded():
    graph = minus_identity(graph_of(lambda b, x: b.apply(Affine(Const(torch.ones(()))), x), (1, 1)), -1e-20)
    assert Fraction(graph.nodes[-1].op.slopes().hi.item()) >= 1 + Fraction(1e-20)


def test_outputs_of_another_shape_are_refused():
    with pytest.raises(lipcheck.UsageError, match="--minus-identity needs an output of the input's shape"):
        lipcheck.estimate(nn.Linear(3, 2), minus_identity=1)
