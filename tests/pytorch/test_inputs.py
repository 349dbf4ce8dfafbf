"""Inputs that are nested, held or tokens; and submodules on their own."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.errors import LipcheckError
from lipcheck.formats.pytorch.record import record_parts
from lipcheck.nn import FixedPoint
from tests.models import Lambda, conv_of, linear_of
from tests.pytorch.recording import network_of

ONE, ZERO = (1, 1), torch.zeros(1, 1)
Point = collections.namedtuple("Point", "a b")


@dataclasses.dataclass
class Batch:
    a: torch.Tensor
    b: torch.Tensor


class Two(nn.Module):
    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x, setting):
        return self.fn(x, setting, *self.layers)


def upper_of(model, **options):
    return lipcheck.estimate(model, **options).network.upper


@pytest.mark.parametrize(
    ("example", "parts"),
    [
        ((ZERO, ZERO), lambda x: x),
        ({"a": ZERO, "rest": [{"b": ZERO}], "tag": "text"}, lambda x: (x.pop("a"), x["rest"][0]["b"])),
        (Point(ZERO, ZERO), lambda x: (x.a, x.b)),
        (Batch(ZERO, ZERO.clone()), lambda x: (x.a, x.b)),
    ],
)
def test_each_tensor_of_an_example_is_an_input(example, parts):
    def fn(x):
        a, b = parts(x)
        return a.mul_(3) + 4 * b + 1

    assert upper_of(Lambda(fn), example_inputs=(example,)) == pytest.approx(5)


def test_an_example_keeps_its_numbers_and_its_dtypes():
    model = Two(lambda x, gain: gain * (x / 255 if x.dtype == torch.uint8 else x))
    report = lipcheck.estimate(model, example_inputs=(torch.tensor([[0, 255]], dtype=torch.uint8), 510))
    assert report.network.upper == pytest.approx(2)
    assert "'setting' is held" in str(report.assumptions) and "--fix x=" in str(report.notices)


def test_what_a_model_adds_to_its_argument_is_an_output():
    model = Two(lambda x, kept: kept.append(4 * x) or 3 * x)
    assert upper_of(model, example_inputs=(ZERO, [])) == pytest.approx(5)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x, s: s * x, {"input_shape": ONE}),
        (lambda x, s: 3 * x if s == 3 else x, {"input_shape": ONE}),
        (lambda x, s: sum(x for _ in range(s)), {"input_shape": ONE}),
        (lambda x, s: F.embedding(s, torch.arange(4.0)[:, None]) * x, {"input_shape": ONE}),
        (lambda x, s: s[:, None] * x, {"input_shape": [ONE, (1,)]}),
        (lambda x, s: s * x, {"example_inputs": (ZERO, 7)}),
        (lambda x, s: s * x, {"example_inputs": (ZERO, ZERO)}),
    ],
)
def test_a_held_input_comes_in_the_form_that_the_model_takes(fn, options):
    report = lipcheck.estimate(Two(fn), fix={"setting": 3}, **options)
    assert report.network.upper == pytest.approx(3)
    assert "'setting' is held at 3" in str(report.assumptions)


def test_a_tensor_inside_an_example_can_be_held():
    model, example = Lambda(lambda x: x["a"] * x["b"]), ({"a": ZERO, "b": ZERO},)
    assert upper_of(model, example_inputs=example, fix={"x.b": 3}) == pytest.approx(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": ONE, "fix": {"other": 1}}, "nothing called 'other'"),
        ({"input_shape": [ONE, ONE], "fix": {"x": 1, "setting": 1}}, "No input is left"),
        ({"example_inputs": (ZERO, ZERO.long()), "fix": {"setting": 0.5}}, "cannot hold"),
        ({"example_inputs": (ZERO,)}, "'setting' has no example"),
        ({"example_inputs": (ZERO, iter([ZERO]))}, "cannot be listed"),
    ],
)
def test_inputs_that_do_not_fit_get_one_clear_error(options, message):
    with pytest.raises(LipcheckError, match=message):
        lipcheck.estimate(Two(torch.add), **options)


@pytest.mark.parametrize(
    "fn",
    [
        lambda h: h.cumsum(0),
        lambda h: h - h.mean(0),
        lambda h: h + (h.roll(1, 0) - 1000).relu(),
        lambda h: h.sum(0),
        lambda h: h * len(h),
    ],
)
def test_no_shape_is_made_up_for_a_model_that_mixes_its_rows(fn):
    model = lipcheck.load(nn.Sequential(linear_of(torch.eye(2)), Lambda(fn)))
    assert model.graph is None and "--input-shape" in model.notices[0]


@pytest.mark.parametrize("fn", [lambda h: h.T, lambda h: h.view(2), lambda h: (h.squeeze(), torch.ones(1))])
def test_rows_that_stay_apart_are_samples(fn):
    assert lipcheck.load(nn.Sequential(linear_of(torch.eye(2)), Lambda(fn))).graph.inputs[0].shape == (1, 2)


def test_a_dynamic_first_axis_that_mixes_is_no_batch():
    model, free = (
        nn.Sequential(linear_of([[1]]), Lambda(lambda h: h.cumsum(0))),
        {0: torch.export.Dim("steps")},
    )
    program = torch.export.export(model, (torch.zeros(4, 1),), dynamic_shapes=[free]).module()
    assert lipcheck.load(program).graph is None


def test_a_policy_that_samples_is_told_its_deterministic_output():
    model = Lambda(lambda x: {"action": x + torch.randn_like(x), "mean": 2 * x})
    assert "--until mean" in str(lipcheck.estimate(model, input_shape=ONE).notices)
    assert upper_of(model, input_shape=ONE, until="mean") == pytest.approx(2)


def tables(fn):
    return Lambda(fn, nn.Embedding(9, 2), nn.Embedding(9, 2))


@pytest.mark.parametrize(
    ("fn", "constant"),
    [
        (lambda t, e, _: e(t) + e(t), 2),
        (lambda t, e, _: e(t) + F.embedding(t.clone().int(), e.weight), 2),
        (lambda t, e, _: e(t) + e(t.flip(1)), 2),
        (lambda t, e, _: e(t.repeat(1, 2)).view(2, -1).sum(0), 2),
        (lambda t, e, _: e(t[:, :2])[:, 1] + e(t[:, 1:])[:, 0], 2),
        (lambda t, e, f: e(t[:, 0]) + f(t[:, 1] + 3), 2**0.5),
        (lambda t, e, _: e(F.pad(t, (1, -1), value=2)), 1),
        (lambda t, e, f: e(t) + f(t.ne(1).cumsum(1)), 2**0.5),
    ],
)
def test_a_token_has_one_embedding_however_often_it_is_looked_up(fn, constant):
    graph = lipcheck.load(tables(fn), input_shape=(1, 3)).graph
    points = tuple(torch.zeros(value.shape) for value in graph.inputs)
    parts = torch.autograd.functional.jacobian(lambda *xs: graph.run(*xs)[0].flatten(), points)
    assert torch.linalg.matrix_norm(torch.cat([part.flatten(1) for part in parts], 1), 2) == pytest.approx(
        constant
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, e, f: e(t) + f(t),
        lambda t, e, _: e(t) + e(t + 1),
        lambda t, e, _: e(t) + e(t.cumsum(1)),
        lambda t, e, _: e(t) + e((t > 0).long()),
        lambda t, e, _: e((t + 1).repeat(2, 1)).sum(0),
    ],
)
def test_other_lookups_that_share_tokens_are_refused(fn):
    network = network_of(tables(fn), (1, 3))
    assert network.status == "unsupported" and "not independent" in str(network.reasons)


def test_two_token_inputs_share_a_table_and_stay_apart():
    model, tokens = Two(lambda a, b, e: e(a) + e(b), nn.Embedding(9, 2)), torch.tensor([[8, 3]])
    assert upper_of(model, example_inputs=(tokens, tokens)) == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    "before", [lambda x: 9 * x, torch.sign, lambda x: torch.from_numpy(x.numpy()), torch.randn_like]
)
def test_a_part_is_bounded_whatever_is_around_it(before):
    model = Lambda(lambda x, part: part(before(x)).argmax(), nn.Sequential(linear_of([[3]]), nn.ReLU()))
    report = lipcheck.estimate(model, input_shape=ONE, module="layers.0")
    assert report.network.upper == pytest.approx(3)
    assert [layer.name for layer in report.layers] == ["layers.0.0", "layers.0.1"]


def test_a_part_covers_each_shape_and_setting_that_it_gets():
    conv = conv_of([1, 1, 1], padding=1)
    model = Lambda(lambda x, part: part(x[..., :1]) + part(x) + part.forward(2 * x), conv)
    assert len(lipcheck.load(model, input_shape=(1, 1, 2)).parts) == 1
    report = lipcheck.estimate(model, input_shape=(1, 1, 2), module="layers.0")
    assert list(report.input_shapes.values()) == [(1, 1, 1), (1, 1, 2)]
    assert 2 <= report.network.upper < 2.3
    scaled = Lambda(lambda x, part: part(x, 1.0) + part(x, setting=50.0), Two(torch.mul))
    assert 50 <= upper_of(scaled, input_shape=ONE, module="layers.0") < 50.1


def test_a_part_with_several_arguments():
    part = Two(lambda a, b: 3 * a + 4 * b)
    assert upper_of(Lambda(lambda x, f: f(x, -x), part), input_shape=ONE, module="layers.0") == pytest.approx(
        5
    )
    assert upper_of(Lambda(lambda x, f: f(x, x), part), input_shape=ONE, module="layers.0") == pytest.approx(
        7
    )


def with_context(x, part):
    part.context = 100 * x
    return part(x, 1.0)


@pytest.mark.parametrize(
    ("call", "step", "reason"),
    [
        (with_context, lambda part, x, _: x + part.context, "besides its arguments"),
        (lambda x, f: f(x, 1.0) + f.kept, lambda f, x, _: setattr(f, "kept", 9 * x) or x + 0, "besides what"),
        (lambda x, f: f(x, 1.0 if x.sum() < 1e6 else 9.0), lambda _, x, gain: gain * x, "settings and masks"),
    ],
)
def test_a_part_that_cannot_be_covered_is_refused(call, step, reason):
    part = Two(lambda x, setting: step(part, x, setting))
    network = lipcheck.estimate(Lambda(call, part), input_shape=ONE, module="layers.0").network
    assert network.status == "unsupported" and reason in str(network.reasons)


def test_the_parts_are_those_that_run_under_each_of_their_names():
    shared, f = linear_of([[2]]), Two(lambda z, x: z / 2 + x)
    model = Lambda(lambda x, a, b, _, deq: deq(a(b(x))), shared, shared, nn.ReLU(), FixedPoint(f))
    loaded = lipcheck.load(model, input_shape=ONE)
    assert loaded.parts == ("layers.0", "layers.1", "layers.3", "layers.3.f")
    parts = record_parts(loaded, ["layers.1", "layers.3.f"])
    assert [upper_of(part) for part in parts.values()] == pytest.approx([2, 1.25**0.5])
    for name, message in (("layers.2", "does not reach"), ("layer.0", "Try one of: layers.0")):
        with pytest.raises(LipcheckError, match=message):
            lipcheck.estimate(model, input_shape=ONE, module=name)
