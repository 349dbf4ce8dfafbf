"""Each cell's bounds hold at sampled points of that cell, by autograd on the graph itself."""

from fractions import Fraction
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from lipcheck import budget
from lipcheck.graph import run_flat
from lipcheck.graph.choices import NO_CHOICES
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.questions.cuts import is_refuted, narrowed
from lipcheck.proof.questions.entries import JacobianEntries
from lipcheck.proof.questions.jacobian import JacobianSize
from lipcheck.proof.ranges import value_ranges
from lipcheck.search.questions.lipsdp import tuned_bounds
from tests.engine.growing import problem_of, replayed, sampled_jacobians
from tests.models import Lambda, linear_of

CELLS, SAMPLES = 24, 12


def image(x):
    return x.reshape(1, 1, 2, 3)


MIDDLES = {
    "relu": nn.ReLU,
    "prelu": lambda: nn.PReLU(6, init=-0.5),
    "hardtanh": lambda: nn.Hardtanh(-0.3, 0.4),
    "gelu": nn.GELU,
    "sin": lambda: Lambda(torch.sin),
    "skip": lambda: Lambda(lambda x: x - 2 * x.relu().flip(1)),
    "max and min": lambda: Lambda(lambda x: torch.maximum(x, -x.flip(1)) - torch.minimum(x, x.roll(1, 1))),
    "product": lambda: Lambda(lambda x: x.tanh() * x.flip(1)),
    "sort": lambda: Lambda(lambda x: image(x).sort(3).values.sort(2, descending=True).values.flatten(1)),
    "softmax": lambda: nn.Softmax(1),
    "max pool": lambda: Lambda(lambda x: functional.max_pool2d(image(x), 3, 1, 1).flatten(1)),
    "long sort": lambda: Lambda(lambda x: torch.cat([x, x.relu()], 1)[:, :11].sort(1).values[:, 3:9]),
    "log softmax": lambda: nn.LogSoftmax(1),
    "layer norm": lambda: nn.LayerNorm(6, eps=0.5),
    "rms norm": lambda: nn.RMSNorm(6, eps=0.5),
    "normalize": lambda: Lambda(lambda x: functional.normalize(x + 4)),
    "length": lambda: Lambda(lambda x: x * torch.linalg.vector_norm(x + 4, dim=1, keepdim=True)),
    "hypot": lambda: Lambda(lambda x: (x.square() + x.flip(1).square() + 1).sqrt()),
    "matrix product": lambda: Lambda(lambda x: (x[:, :4].reshape(2, 2) @ x.reshape(2, 3)).reshape(1, 6)),
    "convolution": lambda: nn.Sequential(
        Lambda(image), nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.ELU(), nn.Flatten()
    ),
}


def sampled_cells(middle, outputs=2):
    """Cells whose limits, on inputs and on neurons, are drawn tightly around a cluster of points."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 6), MIDDLES[middle](), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, outputs)]
    problem = problem_of(nn.Sequential(*layers).eval(), (1, 3), (-2, 2))
    question = partial(JacobianSize, problem, value_ranges(problem, NO_CHOICES), device="cpu")
    space = question(L2).space
    spread = torch.randn(CELLS, SAMPLES, 3) * torch.logspace(-3, 0, CELLS)[:, None, None]
    x = (torch.randn(CELLS, 1, 3) + spread).clamp(-2, 2).double()
    values = space.program.run(functional.pad(x, (1, 0), value=1.0))
    variables = torch.cat([values[0], *(values[step.source] for step in space.program.neurons.values())], 2)
    is_cut = torch.rand(CELLS, len(space.lo)) < 0.3
    is_cut[:, 1:4] = torch.rand(CELLS, 3) < 0.8
    lo = (variables.amin(1) - 1e-12).where(is_cut, -torch.inf).maximum(space.lo)
    hi = (variables.amax(1) + 1e-12).where(is_cut, torch.inf).minimum(space.hi)
    sampled = sampled_jacobians(problem, x.flatten(0, 1)).view(CELLS, SAMPLES, outputs, 3)
    torch.testing.assert_close(
        values[space.program.output].flatten(0, 1), run_flat(problem.graph, x.flatten(0, 1))
    )
    return question, (lo, hi), variables, sampled


@pytest.mark.parametrize(("middle", "symbols"), [*((name, 64) for name in MIDDLES), ("skip", 1), ("gelu", 1)])
def test_bounds_hold_inside_each_cell(middle, symbols, monkeypatch):
    monkeypatch.setattr(budget, "TINY_CONVOLUTION", 0)
    monkeypatch.setattr(budget, "VALUE_SYMBOLS", symbols)
    monkeypatch.setattr(budget, "DERIVATIVE_SYMBOLS", symbols)
    question, limits, variables, sampled = sampled_cells(middle)
    space = question(L2).space
    found = space.enclose(*limits, torch.arange(CELLS)[:, None] % 2 == 0)
    lo, hi = narrowed(space, found)
    assert not found.is_empty.any() and not is_refuted(space, found, torch.randn_like(lo)).any()
    assert (lo <= variables.amin(1) + 1e-12).all() and (variables.amax(1) - 1e-12 <= hi).all()
    for norm in (L2, L1, LINF):
        sizes = torch.linalg.matrix_norm(sampled, norm.order)[..., None]
        ratios = sizes.amax(1) / question(norm).measure(space.slopes(lo, hi), CELLS)[0]
        assert 0.95 < ratios.max() <= 1
    for by_rows, lines in ((True, sampled), (False, sampled.mT)):
        entries = JacobianEntries(*question.args, "cpu", by_rows, tuple(range(lines.shape[2])))
        room = entries.measure(space.slopes(lo, hi), CELLS)[0] - torch.stack([-lines, lines], 2).flatten(
            2
        ).amax(1)
        assert -1e-15 <= room.min() < 1e-3


@pytest.mark.parametrize(("middle", "outputs"), [("skip", 4), ("skip", 2), ("gelu", 2), ("convolution", 4)])
def test_any_multipliers_give_a_true_bound_or_none(middle, outputs):
    question, limits, _, sampled = sampled_cells(middle, outputs)
    space, layers = question(L2).space, question(L2).layers
    found, steepest = space.enclose(*limits), torch.linalg.matrix_norm(sampled, 2).amax(1, keepdim=True)
    slopes = space.slopes(found.lo, found.hi)
    bounds, multipliers, *_ = tuned_bounds(layers, slopes)
    assert bounds.isfinite().all() and 0.95 < (steepest / bounds).max() <= 1
    for noise in (0.01, 1.0, 100.0):
        damaged = [each * (1 + noise * torch.randn_like(each)) for each in multipliers]
        assert (layers.bound(slopes, damaged) >= steepest).all()


@pytest.mark.parametrize("norm", [L2, L1, LINF], ids=lambda norm: norm.name)
@pytest.mark.parametrize("between", [nn.Identity, nn.ReLU], ids=["one matrix", "two layers"])
def test_a_slope_that_rounding_cancels_is_still_covered(norm, between):
    """In float64, (1 + d)(1 - d) - 1 is 0."""
    d = 2.0**-30
    layers = [nn.Linear(1, 2, bias=False).double(), between(), nn.Linear(2, 1, bias=False).double()]
    layers[0].weight.data = torch.tensor([[1 + d], [1]], dtype=torch.float64)
    layers[2].weight.data = torch.tensor([[1 - d, -1]], dtype=torch.float64)
    problem = problem_of(nn.Sequential(*layers), (1, 1), (1, 2), norm)
    assert Fraction(d) ** 2 <= replayed(problem, {"parent": torch.zeros(0, dtype=torch.int64)}) < 1e-9


def test_a_neuron_that_only_rounding_keeps_off_is_unstable():
    """z = x + 1 - 1 passes 0, though float64 makes it 0 or less on the whole range."""
    model = nn.Sequential(linear_of([[1]], [1]), nn.ReLU(), linear_of([[1]], [-1]), nn.ReLU())
    assert (
        replayed(problem_of(model, (1, 1), (-0.5, 2.0**-60)), {"parent": torch.zeros(0, dtype=torch.int64)})
        >= 1
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_bound_does_not_hang_on_rounding_where_the_jacobian_lacks_rank(seed):
    """Another batch or machine rounds otherwise, and must replay the same claim."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    problem = problem_of(model, (1, 4), (-1, 1))
    question = JacobianSize(problem, value_ranges(problem, NO_CHOICES), L2, "cpu")
    middle = (torch.arange(8) < 2) * (1 + 1e-15 * torch.randn(CELLS, 8, dtype=torch.float64))
    bounds, _ = question.measure([(middle - 0.25, middle + 0.25)], CELLS)
    assert bounds.max() <= bounds.min() * (1 + 1e-9)
