"""Another device gives the CPU's figures. A stand-in checks where tensors are placed when there is no GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.measurement.measure import measure
from lipcheck.options.settings import Settings
from tests.random_models import random_model
from tests.second_device import second_device

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = [second_device, pytest.param(lambda: nullcontext("cuda"), marks=needs_cuda, id="cuda")]


def large_maps():
    torch.manual_seed(0)
    depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, padding_mode="reflect")
    layers = [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), depthwise, nn.Conv2d(32, 100, 1)]
    return nn.Sequential(*layers).eval()


CASES = {
    "large maps": lambda: (large_maps(), (1, 16, 24, 24), {}),
    "no shape": lambda: (large_maps(), None, {}),
    "l2": lambda: (*random_model(12), {}),
    "l1 on a range": lambda: (*random_model(19, products=True), {"norm": 1, "input_range": (-1, 1)}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_figures_do_not_depend_on_the_device(case, device):
    module, shape, options = CASES[case]()
    model, settings = lipcheck.load(module, input_shape=shape), Settings.of(device="cpu", **options)
    here = measure(model, settings).report
    with device() as name:
        there = measure(model, replace(settings, device=name)).report
    assert (there.network.upper or 0) == pytest.approx(here.network.upper or 0, rel=1e-3)
    assert [layer.upper for layer in there.layers] == pytest.approx([x.upper for x in here.layers], rel=1e-4)


@needs_cuda
def test_tf32_does_not_reach_a_proof():
    layer, before = nn.Linear(2048, 2048), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        upper = lipcheck.estimate(layer, device="cuda").network.upper
    finally:
        torch.set_float32_matmul_precision(before)
    truth = torch.linalg.matrix_norm(layer.weight.double(), 2).item()
    assert truth <= upper <= truth * 1.0001
