"""Submodules, held inputs and example inputs, through the gate and `normalize`."""

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from tests.models import Lambda


def times(factor):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, factor)
    return layer


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.branch = nn.Sequential(times(factor), nn.ReLU())

    def forward(self, x):
        return x + self.branch(x)


@pytest.fixture
def resnet():
    return nn.Sequential(times(7), Block(0.5), Block(0.75))


def test_each_match_gets_a_verdict(resnet):
    report = lipcheck.check(resnet, max_module={"*.branch": 0.6, "1": 1.5}, output_scale=100)
    verdicts = {check.module: check.verdict for check in report.checks}
    assert verdicts == {"1": "pass", "1.branch": "pass", "2.branch": "violated"} and not report.passed
    assert "Only the network has --output-scale" in " ".join(report.notices)


def test_a_glob_that_matches_nothing_is_an_error(resnet, samples):
    with pytest.raises(lipcheck.SettingError, match=r"matches no submodule.*1\.branch"):
        lipcheck.check(resnet, max_module={"1.brunch": 1})
    with pytest.raises(lipcheck.SettingError, match="no submodules"):
        lipcheck.check(samples / "mlp_state.pt", max_module={"*": 1})


def test_limits_on_submodules_go_with_a_bound_on_one(resnet):
    report = lipcheck.check(resnet, module="1", max_bound=1.5, max_module={"2.branch": 0.7})
    assert [check.verdict for check in report.checks] == ["pass", "violated"]


def test_a_baseline_is_for_one_part(resnet):
    with pytest.raises(lipcheck.SettingError, match="another --module"):
        lipcheck.check(resnet, module="1", baseline=lipcheck.estimate(resnet, module="2"))


@pytest.mark.parametrize("saved", [False, True])
def test_normalize_rescales_one_part_and_keeps_the_rest(saved, tmp_path):
    model = nn.Sequential(times(7), nn.Sequential(times(4), nn.ReLU()))
    torch.save(model, tmp_path / "m.pt")
    result = lipcheck.normalize(tmp_path / "m.pt" if saved else model, module="1", target=2)
    new = lipcheck.load(result.output).to_module() if saved else result.module
    assert new[0].weight == 7 and 1.99 < new[1][0].weight <= 2


def test_a_part_at_every_size():
    model = nn.Sequential(nn.Conv1d(2, 1, 1, stride=2), nn.Conv1d(1, 1, 3, padding=1))
    nn.init.ones_(model[1].weight)
    for shape in ({"input_shape": (1, 2, 8)}, {"example_inputs": (torch.zeros(1, 2, 8),)}):
        report = lipcheck.check(model, max_module={"1": 2.9}, any_size=True, **shape)
        assert 3 <= report.checks[0].upper <= 3.01 and not report.passed
        assert any("at every size, as at 4;" in assumption for assumption in report.assumptions)


class Gated(nn.Module):
    def forward(self, x, rate):
        return x * rate


def test_a_held_input_is_recorded(tmp_path):
    np.save(tmp_path / "rate.npy", [[2.0, -5.0]])
    shapes = {"input_shape": [(1, 2), (1, 2)]}
    report = lipcheck.estimate(Gated(), fix={"rate": tmp_path / "rate.npy"}, **shapes)
    assert report.network.upper == pytest.approx(5) and report.options["fix"] == {"rate": [2, -5]}
    with pytest.raises(lipcheck.SettingError, match="another --fix"):
        lipcheck.check(Gated(), fix={"rate": 1}, baseline=report, **shapes)


def test_an_export_has_the_same_parts(resnet, tmp_path):
    torch.onnx.export(resnet, torch.zeros(1, 1), tmp_path / "m.onnx", dynamo=False)
    (check,) = lipcheck.check(tmp_path / "m.onnx", max_module={"2.branch": 0.8}).checks
    assert check.verdict == "pass" and check.upper == pytest.approx(0.75)


def test_a_match_on_a_path_not_taken_is_not_passed_over():
    gentle, steep = times(1.0), times(50.0)
    model = Lambda(lambda x, f, g: f(x) if x.sum() < 100 else g(x), gentle, steep)
    with pytest.raises(lipcheck.LipcheckError, match=r"does not reach 'layers\.1'"):
        lipcheck.check(model, input_shape=(1, 1), max_module={"layers.*": 2})
    assert lipcheck.check(model, input_shape=(1, 1), max_module={"layers.0": 2}).passed
