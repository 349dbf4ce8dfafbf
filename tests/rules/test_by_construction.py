"""Each construction is proved at 1, and none that is flawed gets a bound below a slope that it has."""

import itertools
import math
from functools import partial

import pytest
import torch

import lipcheck
from lipcheck.ops.decisions import Seam
from tests.graphs import report_of
from tests.rules.layers import LAYERS, Model
from tests.seeds import seeds

NORMS = [2, math.inf, 1]


def made(name, flaw, seed, depth=1):
    torch.manual_seed(seed)
    shape, fn = LAYERS[name](flaw)
    return shape, Model(fn, depth)


def upper_of(model, shape, **options):
    """Infinity where there is no bound."""
    graph = lipcheck.load(model, input_shape=shape).graph
    return report_of(graph, observe=False, **options).network.upper or math.inf


def secants(model, starts, ends, norm):
    rises = torch.vmap(model)(ends) - torch.vmap(model)(starts)
    return (rises.flatten(1).norm(norm, 1) / (ends - starts).flatten(1).norm(norm, 1)).nan_to_num()


def steepest(model, shape, norm, points):
    """Along each Jacobian's steepest direction, and in short steps along a line, which cross its jumps."""
    size = math.prod(shape)
    if size > 200:
        return steepest_by_iteration(model, shape) if norm == 2 else 0.0
    starts = torch.randn(points, size, dtype=torch.float64) * torch.rand(points, 1) * 2
    probes = starts[:, None] + 1e-7 * torch.cat([torch.zeros(1, size), torch.eye(size)]).double()
    values = torch.vmap(model)(probes.reshape(-1, *shape)).reshape(points, size + 1, -1).nan_to_num()
    jacobians = (values[:, 1:] - values[:, :1]).mT
    if norm == 2:
        directions = torch.linalg.svd(jacobians).Vh[:, 0]
    elif norm == 1:
        directions = torch.eye(size).double()[jacobians.abs().sum(1).argmax(1)]
    else:
        directions = jacobians[range(points), jacobians.abs().sum(2).argmax(1)].sign()
    line = torch.lerp(starts[0], -starts[1], torch.linspace(-1, 2, 25 * points).double()[:, None])
    pairs = torch.cat([starts, line[:-1]]), torch.cat([starts + 1e-6 * directions, line[1:]])
    return secants(model, *(each.reshape(-1, *shape) for each in pairs), norm).max().item()


def steepest_by_iteration(linear, shape):
    direction = torch.randn(shape, dtype=torch.float64)
    for _ in range(40):
        direction = (direction / direction.norm()).requires_grad_()
        image = linear(direction)
        (direction,) = torch.autograd.grad(image, direction, image.detach())
    return image.norm().item()


@pytest.mark.parametrize("name", LAYERS)
def test_a_construction_is_proved_at_one_at_any_depth(name):
    shape, model = made(name, 0.0, seed=0, depth=2)
    # The Fourier bound of a zero-padded kernel is the only one with slack.
    limit = 1.02 if name == "skip_and_convolution" else 1.0001
    assert steepest(model, shape, 2, 2) * (1 - 1e-6) <= upper_of(model, shape) <= limit


@pytest.mark.parametrize("name", LAYERS)
def test_no_slope_of_a_flawed_construction_is_above_its_bound(name):
    flaws = itertools.cycle([(1e-3, 2), (0.2, 2), (0.1, 1), (0.1, math.inf), (1e-5, 2), (0.6, 2)])
    for seed, (flaw, norm) in zip(seeds(4), flaws, strict=False):
        shape, model = made(name, flaw, seed)
        assert steepest(model, shape, norm, 12) * (1 - 1e-6) <= upper_of(model, shape, norm=norm)


@pytest.mark.parametrize("name", ["leaky switch", "two masks", "floor by mask", "shifted ramp", "huber"])
def test_a_threshold_that_is_off_by_a_little_leaves_a_jump(name):
    shape, model = made(name, 2e-7, seed=0)
    assert upper_of(model, shape) == math.inf


def test_a_reflection_that_is_off_by_more_than_rounding_leaves_a_jump():
    shape, model = made("householder", 1e-5, seed=0)
    assert upper_of(model, shape) == math.inf


def test_tests_that_nearly_agree_leave_a_sliver_in_which_both_outputs_follow_one_input():
    shape, model = made("group_sort", 1e-12, seed=0)
    assert upper_of(model, shape) >= math.sqrt(2)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["1", "inf"])
@pytest.mark.parametrize("name", ["group_sort_by_abs", "group_sort_by_reduction"])
def test_sorting_is_proved_at_one_in_the_other_norms(name, norm):
    shape, model = made(name, 0.0, seed=0, depth=2)
    assert 1 <= upper_of(model, shape, norm=norm) <= 1.0001


def test_a_masked_write_is_a_switch():
    def write(level, x):
        y = x.clone()
        y[x < level] = 0
        return y

    assert [upper_of(Model(partial(write, level)), (1, 4)) for level in (0, 0.1)] == [1, math.inf]


def test_a_switch_that_meets_only_to_rounding_says_so_and_bounds_its_jump():
    shape, model = made("householder", 0.0, seed=0)
    graph = lipcheck.load(model, input_shape=shape).graph
    x = torch.randn(shape, dtype=torch.float64)
    seen = {graph.inputs[0]: x}
    (y,) = graph.run(x, watch=lambda node, output: seen.update({node.output: output}))
    seams = [node.op for node in graph.nodes if isinstance(node.op, Seam)]
    allowed = sum(op.offset + sum(gap * seen[value].norm() for value, gap in op.gaps) for op in seams)
    assert 0 < (y - model(x)).norm() <= allowed <= 1e-5 * x.norm()
    assert any("switch" in assumption for assumption in graph.assumptions)
    assert not lipcheck.load(made("leaky switch", 0.0, seed=0)[1], input_shape=(1, 6)).graph.assumptions


def test_a_convolution_under_a_root_is_still_a_layer():
    kernel = torch.full((1, 1, 2, 2), 1.0)
    model = Model(lambda x: torch.conv2d(x * x, kernel, stride=2).sqrt())
    assert lipcheck.check(model, input_shape=(1, 1, 4, 4), max_bound=1.001).passed
    assert not lipcheck.check(model, input_shape=(1, 1, 4, 4), max_layer=1.9).passed


def test_a_root_is_flatter_on_a_small_range():
    model = Model(lambda x: (x * x + 99).sqrt())
    for norm in NORMS:
        assert upper_of(model, (1, 3), input_range=(-1, 1), norm=norm) == pytest.approx(0.1)


def test_a_spectrum_whose_frequencies_mix_is_no_convolution():
    model = Model(lambda x: torch.fft.irfft(torch.fft.rfft(x).flip(-1) + torch.fft.rfft(x).conj()))
    assert steepest(model, (1, 8), 2, 2) * (1 - 1e-6) <= upper_of(model, (1, 8)) < math.inf


EXPORTABLE = [name for name in LAYERS if name not in ("hypot", "heaviside", "sort by index")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", EXPORTABLE)
def test_an_export_is_proved_as_the_module_is(name, dynamo, tmp_path):
    if not dynamo and name in ("cayley", "convolutional_sandwich", "all_pass_filter"):
        pytest.skip("the TorchScript exporter has no FFT")
    shape, model = made(name, 0.0, seed=0, depth=2)
    torch.onnx.export(model.eval(), (torch.randn(shape),), tmp_path / "model.onnx", dynamo=dynamo)
    assert upper_of(tmp_path / "model.onnx", shape) == pytest.approx(upper_of(model, shape), rel=1e-4)
