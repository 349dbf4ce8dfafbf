"""A bound for every size is never below a Jacobian at any size, and is refused where size matters."""

import random
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from tests.models import Lambda
from tests.oracles import jacobian


def everywhere(model, shape, **options):
    return lipcheck.estimate(model, input_shape=shape, any_size=True, **options).network


def conv_of(*rows, **options):
    weight = torch.tensor(rows, dtype=torch.float32)
    layer = nn.Conv1d(weight.shape[1], len(weight), weight.shape[2], bias=False, **options)
    layer.weight.data = weight
    return layer


def random_filters(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def conv(**options):
        return nn.Conv1d(2, 2, rng.randint(1, 4), padding=rng.randint(2, 3), **options)

    blocks = [
        conv,
        conv,
        lambda: conv(dilation=2, groups=2, stride=rng.randint(1, 2)),
        lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode=rng.choice(["replicate", "circular"])),
        lambda: nn.ConvTranspose1d(2, 2, 3, 2),
        lambda: Lambda(lambda x, f, g: x - g(f(x).relu()), *(nn.Conv1d(2, 2, 3, padding=1) for _ in "fg")),
        lambda: Lambda(lambda x: F.pad(x, (1, 2), "replicate")),
        lambda: rng.choice([nn.MaxPool1d, nn.AvgPool1d])(3, rng.randint(1, 2), 1),
        lambda: nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        lambda: nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "linear"])),
        lambda: nn.LeakyReLU(0.9),
    ]
    return nn.Sequential(conv(), *(rng.choice(blocks)() for _ in range(3))).double()


@pytest.mark.parametrize("seed", range(12))
def test_no_jacobian_at_any_size_is_steeper(seed):
    model, norm = random_filters(seed), [2, 2, 1, float("inf")][seed % 4]
    network = everywhere(model, (1, 2, 8), norm=norm)
    assert network.status == "certified", network.reasons
    for size in (3, 4, 9, 60):
        slopes = jacobian(model, torch.randn(1, 2, size, dtype=torch.float64))
        assert torch.linalg.matrix_norm(slopes, norm) <= network.upper * (1 + 1e-12)


def test_a_blur_reaches_its_supremum_only_on_an_endless_input():
    blur = conv_of([[1, 1, 1]], padding=1)
    assert lipcheck.estimate(blur, input_shape=(1, 1, 4)).network.upper < 2.7
    assert 3 <= everywhere(blur, (1, 1, 4)).upper <= 3.001


def test_the_ellipsoid_covers_frequencies_between_its_own():
    low, high = conv_of([[1, 1, 0]], padding=1), conv_of([[1, -0.5, 0]], padding=1)
    model = nn.Sequential(low, nn.LeakyReLU(0.999), high).double()
    network = everywhere(model, (1, 1, 6), tight=True)
    truth = torch.linalg.matrix_norm(jacobian(model, torch.ones(1, 1, 300, dtype=torch.float64)), 2)
    assert truth <= network.upper < 0.95 * network.product


def test_the_crop_between_two_convolutions_counts():
    first, second = conv_of([[0, 0, 1]], [[0, 1, 0]], padding=1), conv_of([[1, 0, 0], [0, -1, 0]], padding=1)
    assert everywhere(nn.Sequential(first, second), (1, 1, 16), tight=True).upper >= 1


@pytest.mark.parametrize("norm", [1, 2, float("inf")])
@pytest.mark.parametrize(
    "joined",
    [
        lambda x: torch.cat([x, torch.full_like(x, 0.1)], 1),
        lambda x: torch.cat([x, torch.ones_like(x[:, :1]) * 0.1], 1),
        lambda x: torch.cat([x, x.new_full((1, 1, x.shape[2]), 0.1)], 1),
        lambda x: torch.cat([x, torch.tensor(0.1).expand(x.shape)], 1),
        lambda x: torch.cat([x, torch.tensor([0.1]).repeat(len(x), 1, x.size(2))], 1),
        lambda x: torch.stack([x[:, 0], torch.ones_like(x[:, 0])], 1),
        lambda x: F.pad(x, (0, 0, 0, 1), value=0.1),
    ],
)
def test_a_channel_of_one_number_is_no_obstacle(joined, norm):
    model = nn.Sequential(Lambda(joined), conv_of([[1, 1, 1], [0, 0.1, 0]], padding=1), nn.ReLU())
    assert 3 <= everywhere(model, (1, 1, 4), norm=norm).upper <= 3.11


def test_the_value_of_such_a_channel_is_not_relied_on():
    levels = torch.cat([torch.zeros(5000), torch.ones(1)])
    model = Lambda(lambda x: torch.cat([x, levels[: x.shape[2]].expand_as(x)], 1))
    model = nn.Sequential(model, conv_of([[1], [9]]), nn.Hardtanh(5, 20))
    assert everywhere(model, (1, 1, 4), input_range=(0, 1)).upper >= 1


def test_a_scatter_has_a_bound_across_channels_only():
    index = torch.tensor([0, 0])
    across = Lambda(lambda x: torch.zeros_like(x).index_add(1, index, x))
    assert everywhere(across, (1, 2, 8)).upper == pytest.approx(2**0.5)
    grid = torch.tensor([[[[-0.5, 0.0], [0.5, 0.0]]]])
    sampling = Lambda(lambda x: F.grid_sample(x, grid, "nearest", align_corners=False))
    assert everywhere(sampling, (1, 1, 8, 8)).status == "unsupported"


def test_a_global_mean_counts_as_at_the_smallest_size():
    model = nn.Sequential(conv_of([[2]]), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Identity())
    assert everywhere(model, (1, 1, 100)).upper == pytest.approx(2)


@pytest.mark.parametrize(
    ("model", "status", "words"),
    [
        (Lambda(lambda x: x.sum(2)), "unbounded", "grows"),
        (Lambda(lambda x: x + x.mean(2, keepdim=True)), "unbounded", "grows"),
        (Lambda(lambda x: x.log_softmax(2)), "unbounded", "grows"),
        (Lambda(lambda x: x * x.shape[2]), "unsupported", "change with the size"),
        (Lambda(lambda x: x.relu() if x.shape[2] < 500 else 9 * x), "unsupported", "other operators"),
        (Lambda(lambda x: F.interpolate(x, size=8, mode="linear") * 2), "unsupported", "every size"),
        (nn.AdaptiveAvgPool1d(4), "unsupported", "every size"),
        (nn.Sequential(nn.Flatten(), nn.Linear(8, 2)), "unsupported", "1 (linear): this dense layer"),
    ],
)
def test_where_size_matters_the_node_is_named(model, status, words):
    network = everywhere(model, (1, 1, 8))
    assert network.status == status and words in network.reasons[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[..., :3].mean(2),
        lambda x: x[..., [0, -1]],
        lambda x: F.avg_pool1d(x, min(3, x.shape[2])),
        lambda x: F.pad(x, (0, max(0, 3 - x.shape[2])), "replicate"),
        lambda x: F.pad(x, (0, -x.shape[2] % 8), "replicate"),
    ],
)
def test_what_is_steeper_on_the_smallest_maps_is_not_missed(fn):
    truth = torch.linalg.matrix_norm(jacobian(fn, torch.ones(1, 1, 1, dtype=torch.float64)), 2)
    with suppress(lipcheck.LipcheckError):
        assert not lipcheck.check(Lambda(fn), input_shape=(1, 1, 8), any_size=True, max_bound=0.999 * truth)


def test_a_crop_that_takes_the_whole_map_at_one_size_is_no_obstacle():
    assert everywhere(Lambda(lambda x: x[..., :2].mean(2)), (1, 1, 8)).upper == pytest.approx(1)


@pytest.mark.parametrize("size", [2, 4])
def test_a_map_that_shrinks_to_one_entry_is_no_obstacle(size):
    model = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert everywhere(model, (1, 1, size, size)).upper == pytest.approx(1)


@pytest.mark.parametrize(
    ("fn", "size"), [(lambda x: F.pad(x, (1, 1), "reflect"), 3), (lambda x: x.transpose(1, 2).sum(1), 9)]
)
def test_a_file_of_one_size_gains_nothing_from_lengths_that_coincide(fn, size, tmp_path):
    torch.onnx.export(Lambda(fn), (torch.zeros(1, 2, 2),), tmp_path / "m.onnx", dynamo=False)
    network = lipcheck.estimate(tmp_path / "m.onnx", any_size=True).network
    truth = torch.linalg.matrix_norm(jacobian(fn, torch.ones(1, 2, size, dtype=torch.float64)), 2)
    assert network.upper >= truth * (1 - 1e-12)


def test_a_certificate_for_one_size_does_not_serve_for_all(tmp_path):
    model, path = nn.Sequential(conv_of([[1, 1, 1]], padding=1), nn.ReLU()), tmp_path / "c.npz"
    lipcheck.estimate(model, input_shape=(1, 1, 4), certificate=path)
    assert not lipcheck.verify(model, input_shape=(1, 1, 4), any_size=True, certificate=path).passed
    lipcheck.estimate(model, input_shape=(1, 1, 4), any_size=True, certificate=path)
    assert lipcheck.verify(model, input_shape=(1, 1, 4), any_size=True, certificate=path).passed
