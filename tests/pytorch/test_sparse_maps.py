"""Scatters, sampling and distances by constants, against torch's own values and Jacobians."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import lipcheck
from tests.models import Lambda
from tests.pytorch.recording import assert_read_exactly, graph_of, network_of, obstacles, points_for, seeded

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

SHAPE, NORMS = (2, 5, 3), (1, 2, math.inf)
TO, FROM = torch.tensor([0, 3, 3, 1, 3, 0]), torch.tensor([1, 1, 2, 4, 0, 3])
EVEN, UNEVEN = TO[:, None].expand(2, 6, 3), seeded(lambda: torch.randint(5, (2, 4, 2)))


def assert_holds(module, shape, slack):
    assert_read_exactly(module, shape)
    # By differences, as torch has no gradient for some forms of scatter.
    (x,), steps = points_for(shape), 2.0**-20 * torch.eye(math.prod(shape)).reshape(-1, *shape)
    matrix = torch.stack([2.0**20 * (module(x + step) - module(x)).flatten() for step in steps], 1)
    for norm in NORMS:
        seen = torch.linalg.matrix_norm(matrix, norm).item()
        assert seen * (1 - 1e-5) <= network_of(module, shape, norm=norm).upper <= slack * seen


@pytest.mark.parametrize(
    "source",
    [
        "torch.zeros_like(x).index_add(1, TO, x[:, FROM])",
        "torch.ones_like(x).index_add_(-2, TO.int(), x[:, FROM], alpha=-0.3)",
        "x.index_add(1, TO, x[:, FROM])",
        "x.index_add(2, TO[:1], x[..., :1])",
        "x.index_add(1, TO[:0], x[:, :0])",
        "x.index_add(1, TO, x.new_ones(2, 6, 3))",
        "x.new_zeros(4).index_add(0, TO, x.flatten()[:6])",
        "x[0, 0, 0].index_add(0, TO[0], x[0, 0, 1])",
        "torch.zeros_like(x).scatter_add(1, EVEN, x[:, FROM])",
        "x.clone().scatter_add_(1, UNEVEN, x)",
        "x.scatter(1, EVEN[:, :2], 2 * x)",
        "x.scatter(1, EVEN[:, :2], 7.0)",
        "x.scatter(1, UNEVEN, 7.0, reduce='add')",
        "x.scatter_reduce(1, UNEVEN, x, 'sum', include_self=False)",
        "x.scatter_reduce(1, EVEN, x[:, FROM], 'mean')",
        "torch.ones_like(x).scatter_reduce(1, UNEVEN, x, 'mean', include_self=False)",
        "x.scatter_reduce(1, EVEN, x[:, FROM], 'amin')",
        "x.new_full((2, 2, 3), -math.inf).scatter_reduce(1, EVEN % 2, x[:, FROM], 'amax')",
        "x.index_reduce(1, TO, x[:, FROM], 'mean', include_self=False)",
        "x[0].index_put((TO,), x[1, FROM], accumulate=True)",
        "x[0].index_put((TO - 5, FROM % 2), x[1, FROM, 0], accumulate=True)",
        "x[0].index_put((TO,), x[1, :1], accumulate=True)",
    ],
)
def test_scatter(source):
    assert_holds(Lambda(eval(f"lambda x: {source}")), SHAPE, 3)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "size"), [*itertools.product(("bilinear", "nearest"), ((4, 5), (3, 1, 4))), ("bicubic", (4, 5))]
)
def test_grid_sample(mode, padding, corners, size):
    grid = seeded(lambda: 1.5 * torch.randn(2, *[3] * len(size), len(size)))
    module = Lambda(lambda x: F.grid_sample(x, grid.to(x), mode, padding, corners))
    assert_holds(module, (2, 2, *size), 1.0001)


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_nearest_sampling_breaks_ties_as_torch_does(padding):
    def shifted(x):
        grid = F.affine_grid(torch.tensor([[[1, 0, 3 / 7], [0, 1, -0.1]]]), x.shape, align_corners=False)
        return F.grid_sample(x, grid, "nearest", padding, False)

    x = torch.arange(70.0).reshape(1, 1, 10, 7)
    assert torch.equal(graph_of(Lambda(shifted), x.shape).run(x)[0], shifted(x))


@pytest.mark.parametrize("count", [4, 30])
@pytest.mark.parametrize("p", [1, 1.5, 2, 3, math.inf])
def test_distances_to_fixed_points(p, count):
    centres = seeded(lambda: torch.randn(count, 3))
    # Far out along a diagonal, or along an axis, every gradient is the same.
    slopes = {1: count, 2: math.sqrt(count * max(1, 3 ** (2 / p - 1))), math.inf: 3 ** (1 / p)}
    for fn in (lambda x: torch.cdist(x, centres.to(x), p), lambda x: torch.cdist(centres.to(x), x, p)):
        assert_read_exactly(Lambda(fn), SHAPE)
        for norm, slope in slopes.items():
            assert slope <= network_of(Lambda(fn), (1, 3), norm=norm).upper <= 1.001 * slope


@pytest.mark.parametrize(
    "source",
    ["torch.cdist(x, x[:1] + 1)", "F.pairwise_distance(x, x[:1], 3)", "F.pairwise_distance(x, 1 - x)"],
)
def test_distances_between_activations(source):
    assert_holds(Lambda(eval(f"lambda x: {source}")), SHAPE, 5)


def test_a_radius_allows_for_distances_by_products():
    """So far from 0, float32 loses the distances, and picks the nearer centre by chance."""
    centres = torch.tensor([[3000.0, 3000.0], [3001.0, 3000.0]])

    def radius(mode):
        model = Lambda(lambda x: -torch.cdist(x, centres, compute_mode=mode))
        data = centres[:1] + 0.1, torch.tensor([0])
        return lipcheck.certify(model, data=data, input_shape=(1, 2), radius=0.1).radii[0]

    assert radius("use_mm_for_euclid_dist_if_necessary") == 0 < radius("donot_use_mm_for_euclid_dist")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("F.grid_sample(x[None], x[None, ..., :2], align_corners=False)", "grid_sampler"),
        ("x.index_add(1, x[0, :, 0].argsort(), x)", "index_add"),
        ("x.scatter(1, UNEVEN, x)", "scatter"),
        ("x.scatter_reduce(1, UNEVEN, x, 'prod')", "scatter_reduce"),
        ("torch.cdist(x, x.new_ones(2, 3), 0.5)", "cdist"),
        ("torch.cdist(x, x + 1, compute_mode='use_mm_for_euclid_dist')", "cdist"),
    ],
)
def test_what_has_no_rule_is_named(source, name):
    assert obstacles(graph_of(Lambda(eval(f"lambda x: {source}")), SHAPE))[name] == "unsupported"
