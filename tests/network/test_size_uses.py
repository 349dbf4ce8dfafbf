"""Code that does something else at a size that no reading has is refused, and ordinary code is not."""

import math
import warnings

import pytest
import torch
from onnx import TensorProto
from torch import nn
from torch.nn import functional as F

import lipcheck
from tests.gates import gate
from tests.models import Lambda, conv_of
from tests.onnx.building import model_of, node, save

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def small_readings(monkeypatch):
    monkeypatch.setattr("lipcheck.measurement.sizes._LONGEST", 32)


def passes(model, shape=(1, 1, 8, 8), **limits):
    try:
        return gate(model, input_shape=shape, any_size=True, **limits or {"max_bound": 9}).passed
    except lipcheck.LipcheckError as error:
        assert "Leave out --any-size" in str(error)
        return False


def doubled_for_each_tile(x):
    for _ in range(x.size(2) // 4096):
        x = 2 * x
    return x


def behind_a_true_assertion(x):
    if x.shape[2] > 5000:
        assert x.size(2) > 4000
        return 50 * x
    return x


def patched(x):
    y = 50 * x
    y[..., :5000] = x[..., :5000]
    return y


def if_long_enough(x):
    try:
        return 50 * x + 0 * x[0, 0, 5000]
    except IndexError:
        return x


STEEP_ELSEWHERE = {
    "caught error": if_long_enough,
    "same size": lambda x: 50 * x if x.is_same_size(torch.empty(1, 1, 500, 500)) else x,
    "shape as a tensor": lambda x: 50 * x if torch._shape_as_tensor(x)[2] > 5000 else x,
    "fraction": lambda x: 4 * F.interpolate(x, scale_factor=2.0001),
    "threshold": lambda x: 50 * x if x.shape[-1] > 100_000 else x,
    "both axes": lambda x: 50 * x if x.shape[2] > 5000 and x.shape[3] > 5000 else x,
    "area": lambda x: 50 * x if x.flatten(1).shape[1] > 1e9 else x,
    "entries": lambda x: 50 * x if 1e9 < x.numel() else x,  # noqa: SIM300
    "length": lambda x: 50 * x if len(x[0, 0]) == 777 else x,
    "squeezed": lambda x: 50 * x if x.squeeze().shape[-1:] == (777,) else x,
    "remainder": lambda x: 50 * x if x.shape[2] % 64 == 37 else x,
    "aspect": lambda x: 50 * x if x.shape[3] > 7 * x.shape[2] else x,
    "small": lambda x: 50 * x if x.shape[2:] == (5, 5) else x,
    "maximum": lambda x: x * max(1.0, x.shape[2] / 5000),
    "quotient": lambda x: x * (1 + x.shape[2] // 5000),
    "logarithm": lambda x: x * max(1, int(math.log10(x.shape[2]))),
    "as a tensor": lambda x: x * (1 + 49 * (torch.tensor(x.shape[2]) > 5000)),
    "counted": lambda x: x * (1 + 49 * (torch.ones_like(x).sum() > 1e9)),
    "loop": doubled_for_each_tile,
    "assertion": behind_a_true_assertion,
    "slice": patched,
    "tiles": lambda x: torch.cat([50**k * tile for k, tile in enumerate(x.split(5000, -1))], -1),
}


@pytest.mark.parametrize("fn", STEEP_ELSEWHERE.values(), ids=STEEP_ELSEWHERE)
def test_a_use_of_the_size_that_no_reading_shows_is_refused(fn):
    assert not passes(Lambda(lambda x: fn(x.relu())))


@pytest.mark.parametrize("threshold", [20, 5000])
def test_a_layer_that_only_large_inputs_reach_is_not_passed_over(threshold):
    layers = conv_of([[1.0]]), conv_of([[50.0]])
    model = Lambda(lambda x, a, b: b(a(x)) if x.shape[2] > threshold else a(x), *layers)
    assert not passes(model, max_layer=2)


def with_checks(x):
    _, channels, height, width = x.shape
    assert channels == 1 and height % 2 == 0 and width % 2 == 0, f"{x.shape} is odd"
    if min(height, width) < 2 or not x.numel():
        raise ValueError(f"{height:d} is too small")
    if height > 5000:
        warnings.warn("This may be slow.", stacklevel=1)
    return x.relu()


def with_a_skip(x):
    y = x.relu()
    if y.shape != x.shape:
        y = F.interpolate(y, size=x.shape[-2:])
    return torch.cat([x, F.pad(y, [0, x.size(3) - y.size(3)])], 1) + x.new_zeros(x.shape[0], 1, 1, 1)


ORDINARY = {
    "flatten": lambda x: F.avg_pool2d(x, x.size()[2:]).view(x.size(0), -1),
    "resize": lambda x: F.interpolate(x.relu(), size=(x.shape[2] * 2, 2 * x.shape[3])),
    "channels": lambda x: x.permute(0, 2, 3, 1) / x.permute(0, 2, 3, 1).shape[-1],
    "checks": with_checks,
    "skip": with_a_skip,
}


@pytest.mark.parametrize("fn", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_uses_of_the_size_pass(fn):
    assert passes(Lambda(fn))


class Scripted(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold, self.up, self.norm = threshold, nn.Upsample(scale_factor=2.0), nn.BatchNorm2d(1)

    def forward(self, x):
        assert x.size(1) == 1 and x.size(2) > 0
        if self.threshold and x.size(2) > self.threshold:
            x = 50 * x
        return self.up(self.norm(x)).mean((2, 3)).view(x.size(0), -1)


@pytest.mark.parametrize("threshold", [0, 5000])
def test_torchscript_is_read_for_branches(threshold):
    assert passes(torch.jit.script(Scripted(threshold).eval())) == (not threshold)


BY_SHAPE = {
    "comparison": [node("Greater", "n,far", "large"), node("Where", "large,big,one", "gain")],
    "quotient": [
        node("Div", "n,far", "q"),
        node("Cast", "q", "f", to=TensorProto.FLOAT),
        node("Add", "f,one", "gain"),
    ],
    "maximum": [
        node("Max", "n,far", "m"),
        node("Cast", "m", "f", to=TensorProto.FLOAT),
        node("Div", "f,big", "gain"),
    ],
}


@pytest.mark.parametrize("nodes", BY_SHAPE.values(), ids=BY_SHAPE)
def test_an_onnx_file_that_computes_a_gain_from_a_shape_is_refused(nodes, tmp_path):
    nodes = [node("Shape", "x", "n", start=2), *nodes, node("Mul", "x,gain")]
    path = save(model_of(nodes, [1, 1, "length"], {"far": [100], "big": 50.0, "one": 1.0}), tmp_path)
    assert gate(path, input_shape=(1, 1, 8), max_bound=9) and not passes(path, (1, 1, 8))


@pytest.mark.parametrize("scale", [1.0001, 2.0001, 2.0])
def test_an_onnx_file_that_enlarges_by_a_fraction_is_refused(scale, tmp_path):
    graph = model_of([node("Resize", "x,,scales")], [1, 1, "length"], {"scales": [1.0, 1.0, scale]})
    assert passes(save(graph, tmp_path), (1, 1, 8)) == (scale == 2)


@pytest.mark.parametrize("name", ["resize", "channels"])
def test_an_export_with_ordinary_uses_passes(name, tmp_path):
    model = Lambda(lambda x: ORDINARY[name](x.expand(-1, 2, x.shape[2], -1)))
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}, "dynamo": False}
    torch.onnx.export(model, (torch.zeros(1, 1, 8, 8),), tmp_path / "m.onnx", **options)
    assert passes(tmp_path / "m.onnx")


def test_ending_before_a_branch_that_the_readings_show_hides_no_other():
    first = Lambda(STEEP_ELSEWHERE["threshold"])
    model = nn.Sequential(conv_of([[1.0]]), first, Lambda(lambda x: x.relu() if x.shape[2] > 9 else x.tanh()))
    assert not passes(model, max_bound=9, until="1")
