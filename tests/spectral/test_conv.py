import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from lipcheck import budget
from lipcheck.errors import ModelError
from lipcheck.graph import ConvGeometry
from lipcheck.search.norms import observed
from lipcheck.spectral import conv
from tests.norms import conv_norm, size_free_conv_norm

MODES = ["zeros", "circular", "reflect", "replicate"]


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def geometry(rank=2, stride=1, padding=1, dilation=1, **options):
    return ConvGeometry((stride,) * rank, ((padding, padding),) * rank, (dilation,) * rank, **options)


def true_norm(weight, layout, size):
    channels = len(weight) if layout.transposed else weight.shape[1] * layout.groups
    basis = torch.eye(channels * math.prod(size), dtype=torch.float64).view(-1, channels, *size)
    matrix = layout.apply(basis, weight.double()).flatten(1).numpy()
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return math.sqrt(np.linalg.eigvalsh(gram)[-1])


def sampled_supremum(weight, points):
    symbols = np.fft.rfftn(weight.numpy(), [points] * (weight.ndim - 2), range(2, weight.ndim))
    return np.linalg.svd(np.moveaxis(symbols, (0, 1), (-2, -1)), compute_uv=False).max()


def assert_encloses(bound, truth, slack=math.inf):
    assert (bound.lower or 0) <= truth * (1 + 1e-13)
    assert truth * (1 - 1e-13) <= bound.upper
    if slack < math.inf:
        assert truth * (1 - slack) <= bound.lower <= bound.upper <= truth * (1 + slack)


@pytest.fixture
def by_frequency(monkeypatch):
    """Send even small maps, whose truth is cheap, the way that large ones go."""
    for module in (conv, observed):
        monkeypatch.setattr(module, "is_small", lambda *_: False)
    monkeypatch.setattr(conv, "_short_axis", lambda *_: None)


def random_case(seed):
    pick = random.Random(seed)
    rank, transposed, groups = pick.choice([1, 1, 2, 2, 3]), pick.random() < 0.25, pick.choice([1, 1, 2])
    mode = "zeros" if transposed else pick.choice(["zeros", *MODES])
    while True:
        size = [pick.randint(1, (20, 6, 3)[rank - 1]) for _ in range(rank)]
        taps = [pick.randint(1, (7, 4, 2)[rank - 1]) for _ in range(rank)]
        stride, dilation = (tuple(pick.choice([1, 1, 2, 3, 4]) for _ in range(rank)) for _ in range(2))
        limits = [{"circular": n, "reflect": n - 1}.get(mode, 5) for n in size]
        padding = tuple((pick.randint(0, most), pick.randint(0, most)) for most in limits)
        extra = tuple(map(pick.randrange, stride)) if transposed else ()
        layout = ConvGeometry(stride, padding, dilation, groups, mode, transposed, extra)
        result = layout.output_size(size, taps)
        if min(result) > 0 and math.prod(result) < 200:
            break
    outputs, inputs = pick.choice([(1, 1), (2, 1), (2, 3), (5, 5)])
    weight = gaussian(groups * outputs, inputs, *taps, seed=seed) + pick.choice([0, 0, 1])
    return weight * (gaussian(*taps, seed=seed) > pick.choice([-9, -9, 0])), layout, size


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_small_maps_are_exact(first):
    for case in map(random_case, range(first, first + 60)):
        assert_encloses(conv_norm(*case), true_norm(*case), slack=1e-7)


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_maps_are_enclosed_by_frequency(by_frequency, first):
    for case in map(random_case, range(first, first + 60)):
        assert_encloses(conv_norm(*case), true_norm(*case))


def test_short_axes_move_into_the_channels(monkeypatch):
    for module in (conv, observed):
        monkeypatch.setattr(module, "is_small", lambda *_: False)
    for case in map(random_case, range(400, 460)):
        assert_encloses(conv_norm(*case), true_norm(*case))
    case = gaussian(2, 2, 3, 3), geometry(), (3, 80)
    assert_encloses(conv_norm(*case), true_norm(*case), slack=1e-3)


def test_random_maps_are_below_the_size_free_bounds():
    for weight, layout, size in map(random_case, range(300, 360)):
        if len(size) < 3:
            truth = true_norm(weight, layout, size)
            assert_encloses(size_free_conv_norm(weight, layout), truth)
            if layout.padding_mode == "zeros":
                assert_encloses(size_free_conv_norm(weight), truth)


THIRDS = torch.full((1, 1, 3, 3), 1 / 3, dtype=torch.float64)
SHIFT = torch.eye(9)[0].view(1, 1, 3, 3)
EDGES = torch.tensor([1.0, 0, -1]).outer(torch.tensor([1.0, 0, -1]))[None, None]


@pytest.mark.parametrize(
    ("weight", "layout", "size", "truth"),
    [
        (THIRDS, geometry(), (8, 8), 2.763620),
        (THIRDS, geometry(), (32, 32), 2.981915),
        (THIRDS, geometry(), (100, 100), (1 + 2 * math.cos(math.pi / 101)) ** 2 / 3),
        (THIRDS, geometry(padding_mode="circular"), (8, 8), 3),
        (THIRDS, geometry(padding_mode="circular"), (100, 100), 3),
        (torch.ones(1, 1, 2, 2), geometry(stride=2, padding=0), (4, 4), 2),
        (torch.ones(1, 1, 2, 2), geometry(padding=0), (4, 4), 3.414214),
        (torch.ones(1, 1, 2), ConvGeometry((1,), ((0, 1),), (1,)), (2,), 1.618034),
        (SHIFT, geometry(padding_mode="reflect"), (8, 8), 2),
        (SHIFT, geometry(padding_mode="replicate"), (50, 50), 2),
        (torch.ones(1, 1, 1), geometry(1, padding_mode="circular"), (5,), math.sqrt(2)),
        (EDGES, geometry(), (6, 6), 3.246980),
    ],
)
def test_known_norms(weight, layout, size, truth):
    bound = conv_norm(weight, layout, size)
    assert (bound.lower, bound.upper) == pytest.approx((truth, truth), rel=2e-6)


@pytest.mark.parametrize(
    ("weight", "layout", "size"),
    [
        (gaussian(6, 6, 3), geometry(1), (100,)),
        (gaussian(3, 3, 3), geometry(1, dilation=3, padding=3), (200,)),
        (gaussian(8, 2, 7), geometry(1, stride=2, padding=3), (250,)),
        (gaussian(6, 3, 4), geometry(1, stride=2, transposed=True), (100,)),
        (gaussian(6, 1, 3), geometry(1, groups=6), (100,)),
        (gaussian(2, 2, 3, 3) + 0.5, geometry(), (18, 18)),
        (gaussian(5, 5, 3, 3), geometry(stride=2, padding_mode="circular"), (10, 10)),
        (gaussian(5, 5, 3), geometry(1, dilation=2, padding=2, padding_mode="circular"), (12,)),
    ],
)
def test_larger_maps_are_tight(by_frequency, weight, layout, size):
    assert_encloses(conv_norm(weight, layout, size), true_norm(weight, layout, size), slack=5e-3)


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv1d(2, 4, 4, padding="same", dilation=3, padding_mode="replicate"),
        nn.Conv2d(4, 2, (2, 3), padding="valid", stride=(2, 1), groups=2),
        nn.Conv2d(2, 2, 3, padding=(2, 1), padding_mode="reflect"),
        nn.Conv3d(2, 2, 2, padding=1, padding_mode="circular"),
        nn.ConvTranspose1d(4, 2, 3, stride=3, output_padding=2, groups=2),
        nn.ConvTranspose2d(2, 3, 3, stride=2, padding=(2, 0), output_padding=(1, 0), dilation=2),
    ],
    ids=str,
)
def test_geometry_runs_as_the_module_does(module):
    size = (5,) * len(module.stride)
    x, layout = gaussian(2, module.in_channels, *size).float(), ConvGeometry.of(module)
    torch.testing.assert_close(layout.apply(x, module.weight, module.bias), module(x))
    assert layout.output_size(size, module.kernel_size) == module(x).shape[2:]


@pytest.mark.parametrize("mode", MODES)
def test_identity_kernel_carries_no_margin(mode):
    bound = conv_norm(nn.init.dirac_(torch.empty(8, 8, 3, 3)), geometry(padding_mode=mode), (500, 500))
    assert bound.lower == bound.upper == 1


def test_shifts_and_averages_carry_no_margin():
    shifts = torch.eye(9).view(9, 1, 3, 3)
    assert conv_norm(shifts, geometry(groups=9), (64, 64)).upper == 1
    assert size_free_conv_norm(torch.ones(1, 1, 3, 3) / 4).upper == 9 / 4


def test_patches_have_the_norm_of_the_flattened_kernel():
    weight = gaussian(10, 3, 16, 16)
    truth = np.linalg.norm(weight.flatten(1).numpy(), 2)
    assert_encloses(conv_norm(weight, geometry(stride=16, padding=0), (224, 224)), truth, slack=1e-9)


def test_refining_takes_the_dense_route_on_a_larger_map():
    weight, layout, size = gaussian(2, 40, 3, 3), geometry(), (14, 14)
    usual, refined = (conv_norm(weight, layout, size, refine=refine) for refine in (False, True))
    assert usual.lower <= refined.lower <= refined.upper < usual.upper
    assert refined.upper / refined.lower < 1 + 1e-9


def test_refined_lower_finds_the_best_group(by_frequency):
    case = gaussian(12, 1, 3, 3), geometry(groups=12), (5, 5)
    assert conv_norm(*case, refine=True).lower == pytest.approx(true_norm(*case), rel=1e-7)


@pytest.mark.parametrize(
    ("shape", "points"),
    [((1, 1, 2), 4096), ((2, 3, 8), 4096), ((7, 7, 4), 2048), ((2, 2, 3, 2), 128), ((6, 5, 3, 3), 128)],
)
def test_size_free_bound_is_the_supremum(shape, points):
    weight = gaussian(*shape)
    sampled = sampled_supremum(weight, points)
    assert sampled <= size_free_conv_norm(weight).upper <= sampled * 1.002


def test_a_coarse_covering_is_still_above_the_supremum(monkeypatch):
    monkeypatch.setattr(
        budget, "USUAL_GRID", budget.GridLimits(resolution=64, entries=1, flops=1, overshoot=1)
    )
    for seed in range(40):
        weight = gaussian(1 + seed % 5, 4, 2 + seed % 7, seed=seed)
        sampled = sampled_supremum(weight, 512)
        assert sampled <= size_free_conv_norm(weight).upper * (1 + 1e-13) <= sampled * 1.15


@pytest.mark.parametrize("flops", [1e5, 1e6])
def test_a_costly_grid_gives_way_to_a_covering_one(by_frequency, monkeypatch, flops):
    monkeypatch.setattr(budget, "USUAL_GRID", budget.GridLimits(64, 2**22, flops, overshoot=1e-3))
    weight = gaussian(8, 8, 3, 3)
    bound = conv_norm(weight, geometry(), (60, 60))
    assert bound.lower <= sampled_supremum(weight, 64) <= bound.upper <= bound.lower * 1.1


def test_refined_size_free_bound():
    weight = gaussian(4, 4, 3)
    sampled = sampled_supremum(weight, 2**14)
    assert sampled <= size_free_conv_norm(weight, refine=True).upper <= sampled * (1 + 1e-6)


def test_size_free_lower_is_given_only_where_size_cannot_matter():
    weight = gaussian(4, 3, 1, 1)
    assert_encloses(size_free_conv_norm(weight, geometry(padding=0)), sampled_supremum(weight, 1), slack=1e-9)
    assert size_free_conv_norm(weight).lower is None
    assert size_free_conv_norm(gaussian(4, 3, 3, 3), geometry()).lower is None


@pytest.mark.parametrize(
    ("weight", "layout", "size"),
    [
        (gaussian(4, 4, 3), geometry(1), (10**9,)),
        (gaussian(4, 4, 3, 3), geometry(), (10**5, 10**5)),
        (gaussian(4, 4, 3, 3), geometry(), (3, 10**6)),
        (gaussian(4, 4, 3, 3), geometry(padding=10**6), (40, 40)),
        (gaussian(4, 4, 3, 3), geometry(padding=500, dilation=500), (1000, 1000)),
        (gaussian(3, 1, 251), geometry(1, padding=0), (16_000,)),
    ],
)
def test_huge_geometries_stay_cheap_and_tight(weight, layout, size):
    bound = conv_norm(weight, layout, size)
    assert bound.lower <= bound.upper <= bound.lower * 1.06


@pytest.mark.parametrize("scale", [1e-200, 1e-3, 1e200])
@pytest.mark.parametrize("size", [(4, 4), (30, 30)])
def test_scales_with_the_weight(scale, size):
    weight = gaussian(5, 5, 3, 3)
    plain, scaled = (conv_norm(w, geometry(), size) for w in (weight, weight * scale))
    assert (scaled.lower / scale, scaled.upper / scale) == pytest.approx((plain.lower, plain.upper), rel=1e-5)


@pytest.mark.parametrize("weight", [torch.zeros(2, 2, 3, 3), torch.zeros(0, 2, 3, 3)])
def test_zero_and_empty_kernels(weight):
    assert conv_norm(weight, geometry(), (50, 50)).upper == size_free_conv_norm(weight).upper == 0


def test_bad_input_is_refused():
    weight = gaussian(2, 2, 3, 3)
    with pytest.raises(ModelError, match="does not fit"):
        conv_norm(weight, geometry(padding=0), (2, 2))
    weight[1, 0, 0, 0] = math.nan
    for measure in (lambda: conv_norm(weight, geometry(), (1, 1)), lambda: size_free_conv_norm(weight)):
        with pytest.raises(ModelError, match="NaN or infinite"):
            measure()


def test_repeats_and_leaves_everything_untouched():
    weight, layout = gaussian(6, 6, 3, 3), geometry()
    before, state = weight.clone(), torch.get_rng_state()
    first = conv_norm(weight, layout, (30, 30))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert conv_norm(weight.clone(), layout, (30, 30)) == first
    skipped = conv_norm(weight, layout, (30, 30), lower=False)
    assert (skipped.lower, skipped.upper) == (None, first.upper)
    assert weight.equal(before)
    assert torch.get_rng_state().equal(state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("first", [0, 60])
def test_cuda_encloses_the_truth_with_tf32_allowed(by_frequency, monkeypatch, first):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for weight, layout, size in map(random_case, range(first, first + 60)):
        assert_encloses(conv_norm(weight.cuda(), layout, size), true_norm(weight, layout, size))
