import math
from fractions import Fraction

import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.linalg import vector_norm

import lipcheck
from lipcheck import budget
from lipcheck.graph import Choices, run_flat
from lipcheck.ops import Curve, activations
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective
from lipcheck.proof.engine.rules import function
from lipcheck.proof.engine.slopes import SLOPES, tuned_lower
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.questions.margins import MarginShortfall
from lipcheck.search.engine.tune import tune
from lipcheck.search.questions.margins import margin_tree
from tests.models import Lambda, linear_of, random_mlp
from tests.random_models import random_model
from tests.seeds import seeds

CURVES = [each for each in vars(activations).values() if isinstance(each, Curve)]
CURVES += [
    activations.clip(-1, 0.5),
    activations.leaky_relu(-0.3),
    activations.hard_sigmoid(),
    activations.power(3),
]
FAR = torch.tensor(math.inf)


def numbers(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def ball(centre, radius, norm, lo=-FAR, hi=FAR):
    return Regions.balls(centre, centre.new_full((len(centre),), radius), norm, lo, hi)


def both_sides(program, graph):
    """Each output, and then minus each."""
    size = graph.outputs[0].size
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat_interleave(size)
    return Objective(
        program.variables[graph.outputs[0]], torch.arange(size).repeat(2)[None, :, None], signs[None, :, None]
    )


def relaxed(model, shape, regions, forward="ellipsoids"):
    graph = lipcheck.load(model, input_shape=shape).graph
    program = lowered(graph, "cpu", budget.DEFAULT_WORK)
    return (
        graph,
        Propagation(program, regions, Budget(backward=1e10, **{forward: 1e10})).advance(),
        both_sides(program, graph),
    )


def least_seen(graph, regions, objective):
    """Of each row, along a descent that jumps between extreme points of the region."""
    index, signs = objective.index[0], objective.weights[0]
    points, least = regions.centre.expand(len(index), -1), FAR
    for step in range(8):
        points = points.detach().requires_grad_()
        values = (run_flat(graph, points).gather(1, index) * signs)[:, 0]
        corners = regions.centre + regions.steepest(-torch.autograd.grad(values.sum(), points)[0][None])[0]
        points, least = points.lerp(corners, 2 / (step + 2)), values.detach().minimum(least)
    return least


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.name)
def test_lines_and_secants_hold_a_curve(curve):
    ends = (numbers(0, 2, 1, 60) * torch.logspace(-2, 1, 60)).sort(0).values
    if curve.domain != (-math.inf, math.inf):
        ends = max(curve.domain[0], -0.9) + 0.01 + 0.8 * ends.sigmoid()
    rule, x = (
        function(curve, (60,), "cpu"),
        ends[0].lerp(ends[1], torch.linspace(0, 1, 401).double()[:, None]),
    )
    polygon, y = rule.polygon(*ends), curve.fn(x)
    spare = 1e-12 * y.abs().amax(0) + 1e-15
    slope = numbers(1, 1, 60)
    assert ((polygon.low - slope * polygon.x).amin(0) <= y - slope * x + spare).all()
    assert ((polygon.high - slope * polygon.x).amax(0) >= y - slope * x - spare).all()
    (lower, below), (upper, above) = rule.lines(*ends)
    assert ((lower * x + below - spare <= y) & (y <= upper * x + above + spare)).all()
    slope, offset, radius = rule.band(*ends)
    assert ((y - slope * x - offset).abs() <= radius + spare).all()
    _, least, most = rule.secants(x[100:101], *ends)
    ends = torch.stack([least * (x - x[100]), most * (x - x[100])])
    assert ((ends.amin(0) - spare <= y - y[100]) & (y - y[100] <= ends.amax(0) + spare)).all()


@pytest.mark.parametrize("norm", [L1, L2, LINF], ids=lambda norm: norm.name)
def test_a_linear_function_rises_as_far_as_a_solver_takes_it(norm):
    rows, below, above = numbers(0, 1, 4, 6), numbers(1, 1, 6).relu() / 2, numbers(2, 1, 6).abs() / 2
    regions = ball(torch.zeros_like(below), 0.6, norm, -below, above)
    limits = [(0, min(end, 0.6)) for end in torch.cat([above, below], 1)[0].tolist()]
    inside = {
        "type": "ineq",
        "fun": lambda d: 1.0 if norm is LINF else 0.6**norm.order - (d**norm.order).sum(),
    }
    for row, rise, step in zip(rows[0], regions.rise(rows)[0], regions.steepest(rows)[0], strict=True):
        gain = torch.cat([row, -row]).numpy()
        best = -minimize(lambda d, gain=gain: -gain @ d, [0.0] * 12, bounds=limits, constraints=inside).fun
        assert rise == pytest.approx(best, rel=1e-3) and row @ step == pytest.approx(best, rel=1e-3)
        assert row @ step <= rise and vector_norm(step, norm.order) <= 0.6 + 1e-12


@pytest.mark.parametrize("seed", seeds(12))
def test_no_descent_gets_below_a_bound(seed):
    model, shape = random_model(seed, products=seed % 2 == 1)
    centre = numbers(seed, 1, math.prod(shape))
    limits = (centre - numbers(1, *centre.shape).relu(), centre + 1) if seed % 5 < 2 else ()
    regions = ball(centre, 0.5 * 5.0 ** -(seed % 4), (L2, LINF, L1)[seed % 3], *limits)
    graph, found, objective = relaxed(model, shape, regions, ("ellipsoids", "zonotopes")[seed // 3 % 2])
    found.narrow(objective.variable, backward=False)
    lo, hi = found.ranges[objective.variable]
    least = least_seen(graph, regions, objective) + 1e-12
    assert (torch.cat([lo, -hi], 1) <= least).all() and (found.relaxation.lower(objective) <= least).all()
    assert (tune(found.relaxation, objective, 3).bound <= least).all()


def test_ellipsoids_close_most_of_the_gap_that_lines_leave_in_l2():
    regions = ball(0.1 * numbers(0, 1, 40), 1.0, L2)
    graph, found, objective = relaxed(random_mlp(40, 80, 80, 2), (1, 40), regions)
    least, plain = least_seen(graph, regions, objective), found.relaxation.lower(objective)
    joined = tune(found.relaxation, objective, 10).bound
    assert (joined <= least).all() and (least - joined < 0.4 * (least - plain)).all()


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e17, 1e308, math.inf, math.nan])
def test_forged_slopes_give_a_true_bound(size):
    regions = ball(numbers(0, 1, 4), 1.0, L2)
    graph, found, objective = relaxed(random_mlp(4, 8, 8, 2), (1, 4), regions)
    keys, least = torch.arange(4)[None], least_seen(graph, regions, objective)
    honest = SparseRows.of(keys[0], tune(found.relaxation, objective, 5).slopes[0]).answer(SLOPES)
    plain = found.relaxation.lower(objective)
    assert (tuned_lower(found.relaxation, objective, keys, Choices(lambda *_: honest)) > plain).any()
    for name, tensor in honest.items():
        for forged in (tensor + size * numbers(1, len(tensor)), -size * tensor, tensor[1:], tensor.flip(0)):
            choices = Choices(lambda *_, answer=honest | {name: forged}: answer)
            bound = tuned_lower(found.relaxation, objective, keys, choices)
            assert (plain <= bound).all() and (bound <= least).all()


def test_rounding_is_allowed_for():
    """Pulled back in float64, the middle weight is lost, and the output seems to be 0."""
    model = nn.Sequential(linear_of([[1], [1], [1]]), nn.ReLU(), linear_of([[2.0**60, -1, -(2.0**60)]]))
    _, found, objective = relaxed(model, (1, 1), ball(torch.full((1, 1), 3.0).double(), 1.0, L2))
    lo, hi = found.ranges[objective.variable]
    bounds = [*found.relaxation.lower(objective)[0].tolist(), lo.item(), -hi.item()]
    assert all(Fraction(bound) <= exact for bound, exact in zip(bounds, (-4, 2, -4, 2), strict=True))


@pytest.mark.parametrize(("norm", "radius"), [(LINF, 1.5), (L2, 2.2), (L1, 3.1)], ids=["box", "l2", "l1"])
def test_splits_prove_what_is_true_and_nothing_else(norm, radius):
    """Each ball holds the box that cuts it."""
    regions = ball(torch.zeros(1, 2).double(), radius, norm, -1.5 * FAR.sign(), 1.5 * FAR.sign())
    graph, found, objective = relaxed(random_mlp(2, 12, 1, seed=3), (1, 2), regions)
    least = run_flat(graph, torch.cartesian_prod(*[torch.linspace(-1.5, 1.5, 301).double()] * 2)).min().item()
    gap = least - tune(found.relaxation, objective, 30).bound[0, 0].item()
    assert gap > 0.01
    true, false = (
        MarginShortfall(
            found.relaxation, objective.rows(slice(1)), torch.tensor([level], dtype=torch.float64)
        )
        for level in (least - gap / 3, least + 1e-9)
    )
    tree = margin_tree(true, 1e10)
    assert replay_tree(true, tree) < 0 <= replay_tree(false, tree) and margin_tree(false, 3e9) is None


CONVOLUTIONS = {
    "strides": lambda: [nn.Conv2d(2, 3, 3, 2, 1), nn.ReLU(), nn.Conv2d(3, 2, (2, 3), (1, 2), (0, 2))],
    "groups": lambda: [nn.Conv2d(2, 4, 2, dilation=2, groups=2), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 3, 1, 2)],
    "skip": lambda: [
        nn.Conv2d(2, 2, 1),
        nn.Tanh(),
        Lambda(
            lambda x, f: x - f(x),
            nn.Sequential(nn.Conv2d(2, 2, 3, 1, 1), nn.ReLU(), nn.Conv2d(2, 2, 3, 1, 1)),
        ),
    ],
    "after a pool": lambda: [nn.AvgPool2d(2, 1), nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Conv2d(2, 1, 2)],
    "one axis": lambda: [nn.Flatten(2), nn.Conv1d(2, 2, 5, 3, 4), nn.ReLU(), nn.Conv1d(2, 2, 3, 2)],
}


@pytest.mark.parametrize("norm", [L1, L2, LINF], ids=lambda norm: norm.name)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_patches_give_the_bounds_of_whole_rows(name, norm):
    torch.manual_seed(0)
    shape = (1, 2, 15, 14)
    regions = ball(numbers(0, 2, math.prod(shape)).tanh(), 0.3, norm, -FAR.sign(), FAR.sign())
    _, found, objective = relaxed(nn.Sequential(*CONVOLUTIONS[name]()).eval(), shape, regions, "zonotopes")
    rows = torch.zeros(
        *objective.index.shape[:2], found.program.sizes[objective.variable], dtype=torch.float64
    )
    whole = Objective(objective.variable, None, rows.scatter(2, objective.index, objective.weights))
    assert found.program.windows(objective.variable)
    torch.testing.assert_close(
        found.relaxation.lower(objective), found.relaxation.lower(whole), rtol=1e-5, atol=1e-6
    )
