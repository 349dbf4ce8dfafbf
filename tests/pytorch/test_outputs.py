"""Whatever leaves a model, or the module at which it is cut, is an output."""

import collections
import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.errors import LipcheckError, ModelError
from lipcheck.formats.pytorch.converters import table
from lipcheck.ops import activations
from tests.models import Lambda, linear_of
from tests.pytorch.recording import assert_read_exactly, graph_of, network_of

ONE = (1, 1)


def gain_of(module, shape=ONE, until=None):
    """The exact constant of a linear model's graph."""
    graph = graph_of(module, shape)
    graph = graph.ending_at(graph.names[until]) if until else graph

    def run(x):
        return torch.cat([y.flatten() for y in graph.run(x)])

    jacobian = torch.autograd.functional.jacobian(run, torch.ones(shape)).flatten(1)
    return torch.linalg.matrix_norm(jacobian, 2).item()


class Slotted:
    __slots__ = ("__private",)

    def __init__(self, value):
        self.__private = value


@dataclasses.dataclass
class Fields:
    first: object = None


class Entries(dict):
    pass


def with_attribute(holder, y):
    holder.extra = y
    return holder


def nested(y):
    for _ in range(20):
        y = [y]
    return y


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: {"y": y}.values(),
        lambda y: {"y": y}.items(),
        lambda y: {y: None},
        lambda y: {1: y, "1": 0 * y},
        lambda y: collections.deque([y]),
        lambda y: collections.UserDict(y=y),
        lambda y: {y},
        lambda y: SimpleNamespace(y=y, act=F.relu, dtype=y.dtype),
        lambda y: with_attribute(Fields(), y),
        lambda y: with_attribute(Entries(), y),
        lambda y: with_attribute(Entries(extra=y), y),
        lambda y: with_attribute(torch.zeros(1), y),
        lambda y: torch.distributions.Normal(y, 1.0, validate_args=False),
        Slotted,
        nested,
    ],
)
def test_a_tensor_counts_once_in_any_container(hide):
    assert gain_of(Lambda(lambda x: (3 * x, hide(4 * x)))) == pytest.approx(5)


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: (100 * each for each in [y]),
        lambda y: iter([y]),
        lambda y: lambda: 100 * y,
        lambda y: y.exp,
        lambda y: with_attribute(nn.Identity(), y),
        lambda y: torch.view_as_complex(torch.stack([y, y], -1)),
    ],
)
def test_a_container_that_cannot_be_walked_is_refused(hide):
    network = network_of(Lambda(lambda x: (x + 0, hide(4 * x))), ONE)
    assert network.status == "unsupported" and "Return a tuple" in str(network.reasons)


def heads(pack):
    return Lambda(lambda x, a, b: pack(a(x), b(x)), linear_of([[3]]), linear_of([[4]]))


@pytest.mark.parametrize("use", [lambda a, b: a + b, lambda a, b: a, lambda a, b: b])
def test_until_covers_the_results_that_the_model_drops(use):
    model = Lambda(lambda x, encoder: use(*encoder(x)), heads(lambda a, b: (a, b)))
    assert network_of(model, ONE, until="layers.0").upper == pytest.approx(5)


def test_until_a_module_that_returns_a_generator_is_refused():
    model = Lambda(lambda x, encoder: sum(encoder(x)), heads(lambda a, b: (each for each in (a, b))))
    assert network_of(model, ONE).upper == pytest.approx(7)
    assert network_of(model, ONE, until="layers.0").status == "unsupported"


@pytest.mark.parametrize("call", [lambda layer, x: layer(x), lambda layer, x: layer.forward(x)])
def test_until_covers_every_call(call):
    model = Lambda(lambda x, layer: layer(3 * x) + call(layer, 4 * x), Lambda(lambda x: x + 0))
    found = [gain_of(model, until=name) for name in ("layers.0", "layers.0#1", "layers.0#2")]
    assert found == pytest.approx([5, 3, 4])


def test_until_covers_what_a_module_hands_on_by_an_attribute():
    def encode(x):
        encoder.penalty, encoder.log = 4 * x, 100 * x
        return 3 * x

    encoder = Lambda(encode)
    assert gain_of(
        Lambda(lambda x, part: part(x) + part.penalty, encoder), until="layers.0"
    ) == pytest.approx(5)


def test_a_view_of_a_result_is_no_second_result():
    model = nn.Sequential(Lambda(lambda x: (2 * x).flatten()), Lambda(lambda x: x.view(2, 2) + 1))
    assert gain_of(model, (2, 2), until="0") == pytest.approx(2)


def test_until_an_operator_covers_all_its_results():
    model = Lambda(lambda x, layer: sum(layer(x).chunk(2, 1)), linear_of([[3], [4]]))
    assert gain_of(model, until="chunk") == pytest.approx(5)


class Amplifying(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 1))

    def forward(self, x):
        return 50 * F.linear(x, self.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_module_is_not_cut_at_its_weight():
    model = torch.jit.script(nn.Sequential(linear_of([[2]]), Amplifying()))
    assert gain_of(model, until="0") == pytest.approx(2)
    with pytest.raises(LipcheckError, match="'1'"):
        network_of(model, ONE, until="1")


@pytest.mark.parametrize(
    ("shape", "factor", "dtype", "layout"),
    [
        ((1, 1, 70, 70), 1.01, torch.float32, torch.contiguous_format),
        ((1, 1, 30, 30), 1.03, torch.float32, torch.contiguous_format),
        ((1, 4, 70, 70), 1.01, torch.float32, torch.channels_last),
        ((1, 2, 40, 300), (2.02, 0.7), torch.bfloat16, torch.contiguous_format),
        ((1, 2, 90, 50), 1.1, torch.float64, torch.contiguous_format),
        ((1, 2, 30), 2.03, torch.float32, torch.contiguous_format),
        ((1, 1, 9, 9, 9), 1.1, torch.float32, torch.channels_last_3d),
    ],
)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_upsampling_copies_what_torch_copies(shape, factor, dtype, layout, mode):
    model = Lambda(lambda x: F.interpolate(x.to(dtype, memory_format=layout), scale_factor=factor, mode=mode))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert graph_of(model, shape).run(x.double())[0].equal(model(x).double())


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_smooth_resizing_by_a_factor_that_keeps_one_size(mode, antialias):
    model = Lambda(lambda x: F.interpolate(x, scale_factor=(1.01, 1.3), mode=mode, antialias=antialias))
    assert_read_exactly(model, (1, 1, 70, 60))


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x: torch.relu(x.abs() - 1000), {}),
        (lambda x: torch.relu(x.abs() - 1000) * x.sum().item(), {}),
        (lambda x: (2000 - x).abs(), {"input_range": (3000, 4000)}),
    ],
)
def test_a_misreading_is_caught_behind_a_relu_before_an_escape_and_inside_the_range(fn, options, monkeypatch):
    def misread(b, x):
        return b.activation(activations.clip(lo=torch.zeros(())), x)

    monkeypatch.setitem(table._TABLE, "abs", (misread, None))
    with pytest.raises(ModelError, match=r"differs.*abs"):
        lipcheck.estimate(Lambda(fn), input_shape=(1, 600), **options)


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.stats, self.plain = step, 0, {"calls": 0}, torch.zeros(())
        self.register_buffer("kept", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.stats["calls"] += 1
        self.plain += 1
        self.kept += 1
        return self.step(self, x)


@pytest.mark.parametrize(
    "steer",
    [
        lambda self: self.calls > 1e6,
        lambda self: self.calls == 1e6,
        lambda self: self.calls // 1000,
        lambda self: self.stats["calls"] > 1e6,
        lambda self: bool(self.plain > 1e6),
        lambda self: self.kept > 1e6,
    ],
)
def test_a_counter_matters_only_if_it_is_read(steer):
    assert network_of(Counting(lambda self, x: x * (1 + 99 * steer(self))), ONE).status == "unsupported"


def test_a_counter_that_only_counts_is_harmless_and_is_put_back():
    model = Counting(lambda self, x: math.pi * x)
    assert network_of(model, ONE).upper == pytest.approx(math.pi)
    assert (model.calls, model.stats, model.plain, model.kept) == (0, {"calls": 0}, 0, 0)
