"""Units, regions and held entries, on maps whose constants are known."""

import inspect
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.measurement.measure import measure
from lipcheck.measurement.problem import problem_of
from lipcheck.options.settings import Settings


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


class Square(nn.Module):
    def forward(self, x):
        return x**2


@pytest.mark.parametrize(
    ("norm", "inputs", "outputs"), [(1, [1, 0.01], 10), (math.inf, 3, [2, 7]), (2, [5, 0.1], [0.3, 9])]
)
def test_units_give_the_norm_of_the_scaled_matrix(norm, inputs, outputs):
    rows = np.array([[3.0, 400], [-20, 1]])
    exact = np.linalg.norm(rows * inputs / np.reshape(outputs, (-1, 1)), norm)
    network = lipcheck.estimate(
        linear(*rows.tolist()), input_scale=inputs, output_scale=outputs, norm=norm
    ).network
    assert exact * 0.99 <= network.lower <= exact * (1 + 1e-12)
    assert exact * (1 - 1e-12) <= network.upper <= min(exact * 1.001, network.product)


def test_regions_and_witnesses_are_in_the_models_units(tmp_path):
    lo, hi, scale = np.array([1.0, 100, 7]), np.array([2.0, 300, 7]), np.array([3, 0.1, 50])
    options = {"input_shape": (1, 3), "input_range": (lo, hi), "input_scale": scale}
    network = lipcheck.estimate(Square(), witness=tmp_path / "w.npz", **options).network
    assert 59 < network.lower <= 60 <= network.upper < 60.001
    x1, x2 = (np.load(tmp_path / "w.npz")[name] for name in ("x1", "x2"))
    assert all(((lo <= x) & (x <= hi)).all() for x in (x1, x2))
    assert np.linalg.norm(x1**2 - x2**2) / np.linalg.norm((x1 - x2) / scale) >= network.lower * (1 - 1e-6)


def test_boxes_and_quotients_are_rounded_outward():
    random = np.random.default_rng(0)
    lo, scale, centre = random.normal(size=50), random.uniform(0.1, 9, 50), random.normal(size=50)
    model = lipcheck.load(Square(), input_shape=(1, 50))
    scaled = problem_of(model, Settings.of(input_range=(lo, lo + 1), input_scale=scale, output_scale=scale))
    ball, slopes = (
        problem_of(model, Settings.of(around=centre, within=0.1)),
        scaled.graph.nodes[-1].op.slopes(),
    )
    for i, (start, unit, middle) in enumerate(
        zip(lo, map(Fraction, scale), map(Fraction, centre), strict=True)
    ):
        assert scaled.box.lo[i].item() <= Fraction(start) / unit
        assert scaled.box.hi[i].item() >= Fraction(start + 1) / unit
        assert slopes.lo[i].item() <= 1 / unit <= slopes.hi[i].item()
        assert ball.box.lo[i].item() <= middle - Fraction(0.1)
        assert ball.box.hi[i].item() >= middle + Fraction(0.1)


@pytest.mark.parametrize(("norm", "constant"), [(1, 4), (2, 5), (math.inf, 7)])
def test_a_held_entry_adds_no_slope(norm, constant):
    network = lipcheck.estimate(linear([3, 4, 12]), input_range=([-1, -1, 2], [1, 1, 2]), norm=norm).network
    assert constant <= network.upper <= constant * 1.001


def test_a_held_entry_keeps_its_value():
    model = nn.Sequential(linear([1, 1]), Square())
    assert 22 <= lipcheck.estimate(model, input_range=([0, 10], [1, 10])).network.upper <= 22.001


@pytest.mark.parametrize(
    ("options", "constant"), [({}, 7), ({"input_range": (0, 3.25)}, 6.5), ({"input_scale": 2}, 14)]
)
def test_a_ball(options, constant):
    network = lipcheck.estimate(Square(), input_shape=(1, 2), around=[1, 3], within=0.5, **options).network
    assert 0.9 * constant < network.lower <= constant <= network.upper < 1.001 * constant


def test_a_union_of_boxes_is_bounded_on_its_hull(tmp_path):
    path = tmp_path / "p.vnnlib"
    path.write_text(
        "(declare-const X_0 Real)\n(assert (or (and (>= X_0 0) (<= X_0 1)) (and (>= X_0 2) (<= X_0 3))))\n"
    )
    report = lipcheck.estimate(Square(), input_shape=(1, 1), input_range=path)
    assert 6 <= report.network.upper < 6.001 and "hull" in " ".join(report.assumptions)
    with pytest.raises(lipcheck.UsageError, match="The property has 1 inputs, and the model takes 2"):
        lipcheck.estimate(Square(), input_shape=(1, 2), input_range=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_range": (1, 0)}, "reversed"),
        ({"input_range": ([0, 2], [1, 1])}, "reversed at entry 1"),
        ({"input_range": (1, 1)}, "single point"),
        ({"input_range": ([], [])}, "empty"),
        ({"input_range": ([0] * 3, [1] * 3)}, "must fit"),
        ({"input_range": "a,b"}, "must be numbers"),
        ({"gap": 0}, "--gap must be a positive"),
        ({"gap": math.nan}, "--gap must be a finite"),
        ({"gap": 0.1, "timeout": -1}, "--timeout must be a positive"),
        ({"input_scale": "1,0"}, "--input-scale must be positive"),
        ({"output_scale": -2}, "--output-scale must be positive"),
        ({"output_scale": math.inf}, "--output-scale must be positive"),
        ({"input_scale": [1, 1, 1]}, "must fit"),
        ({"around": [0, 0]}, "Give both"),
        ({"within": 1}, "Give both"),
        ({"around": [0, 0], "within": 0}, "--within must be a positive"),
        ({"around": [[0, 0], [1, 1]], "within": 1}, "takes one sample"),
        ({"around": [5, 5], "within": 1, "input_range": (0, 1)}, "outside"),
        ({"around": [0, 0], "within": 1, "input_scale": [1, 2]}, "is no ball"),
        ({"any_size": True, "gains": True}, "cannot go with --any-size"),
        ({"minus_identity": math.inf}, "finite"),
        ({"padding": "same"}, "zeros, circular, reflect, replicate"),
        ({"table": 3}, "glob"),
        ({"units": "raw"}, "no .nnet header"),
        ({"weights": "ema"}, "is one model"),
        ({"fix": {"x": "fast"}}, "must be numbers"),
        ({"example_inputs": [torch.zeros(1, 2)]}, "is a tuple"),
    ],
)
def test_a_wrong_option_gets_one_clear_error(options, message):
    with pytest.raises(lipcheck.UsageError, match=message):
        lipcheck.estimate(linear([3, 4]), **options)


def test_a_range_for_each_pixel_means_nothing_at_another_size():
    with pytest.raises(lipcheck.UsageError, match="differs from place to place"):
        lipcheck.estimate(Square(), input_shape=(1, 1, 1, 2), input_range=(0, [1, 2]), any_size=True)


@pytest.mark.parametrize(
    "options", [{"output_scale": 2}, {"minus_identity": 1}, {"gains": True}, {"certificate": "c.npz"}]
)
def test_weights_alone_take_no_option_that_needs_a_graph(options, samples):
    with pytest.raises(lipcheck.UsageError, match="needs a graph"):
        lipcheck.estimate(samples / "mlp_state.pt", **options)


def test_labels_that_are_not_used_are_not_read(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((2, 2)), y=np.array(["cat", None]))
    measured = measure(lipcheck.load(linear([3, 4])), Settings.of(), data=tmp_path / "d.npz", observe=False)
    assert measured.report.network.upper == pytest.approx(5, rel=1e-3)


def test_signatures_spell_out_the_shared_options():
    shared = inspect.signature(Settings.of).parameters.keys()
    assert inspect.signature(lipcheck.estimate).parameters.keys() > shared
    assert all(f"{name}:" in lipcheck.estimate.__doc__ + lipcheck.load.__doc__ for name in shared)
    with pytest.raises(TypeError, match="gap"):
        lipcheck.implicit(linear([1]), gap=0.1)


def test_the_device_is_the_cpu_unless_another_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (Settings.of().device, Settings.of(device="auto").device) == ("cpu", "cuda")


def test_every_exported_name_is_what_it_says():
    assert all(getattr(lipcheck, name).__name__.endswith(name) for name in lipcheck.__all__)


class Blurred(nn.Module):
    """x + blur(x). The blur's norm rises towards 3 with the size."""

    def __init__(self):
        super().__init__()
        self.blur = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        nn.init.ones_(self.blur.weight)

    def forward(self, x):
        return x + self.blur(x)


def test_every_size_goes_with_units_a_range_and_a_cancelled_skip():
    full = torch.ones(1, 1, 4)
    options = {"minus_identity": 1, "output_scale": 2 * full, "input_range": (-full, full), "any_size": True}
    report = lipcheck.estimate(Blurred(), input_shape=full.shape, **options)
    assert 1.5 <= report.network.upper <= 1.51 and "at every size" in report.assumptions[-1]


@pytest.mark.parametrize("asked", [{"norm": 1}, {"gains": True}])
@pytest.mark.parametrize("changed", [{"input_scale": [1, 1, 2, 3]}, {"input_range": ([0] * 4, [1, 1, 1, 0])}])
def test_an_unread_input_may_have_units_or_a_held_entry(asked, changed):
    class First(torch.nn.Module):
        def forward(self, a, b):
            return a.abs()

    report = lipcheck.estimate(First(), input_shape=[(1, 2), (1, 2)], **asked, **changed)
    assert report.network.upper == pytest.approx(1)
