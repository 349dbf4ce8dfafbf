"""Holding an input, choosing a submodule, and finding the deterministic output of a policy."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, ValueInfoProto, helper
from torch import nn

import lipcheck
from lipcheck import LipcheckError
from tests.onnx.building import model_of, node, save, two_layers, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def upper(path, **options):
    return lipcheck.estimate(path, **options).network.upper


def with_setting(folder, name="rate", dtype=TensorProto.INT64):
    gentle, steep = (
        helper.make_graph([node("Mul", f"x,{gain}", "out")], gain, [], [ValueInfoProto(name="out")])
        for gain in ("two", "fifty")
    )
    nodes = [
        node("Cast", name, "on", to=TensorProto.BOOL),
        node("If", "on", "h", then_branch=steep, else_branch=gentle),
        node("Mul", "h,state"),
    ]
    inputs = {name: (dtype, []), "state": ["batch", 3], "x": ["batch", 3]}
    return save(model_of(nodes, inputs, {"two": 2.0, "fifty": 50.0}), folder)


def test_a_fixed_input_is_a_constant(tmp_path):
    path = with_setting(tmp_path)
    assert upper(path, fix={"rate": 0, "state": 1}) == pytest.approx(2)
    assert upper(path, fix={"rate": 8, "state": np.array([1, -3, 2])}, input_shape=(4, 3)) == pytest.approx(
        150
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("rate", TensorProto.INT64), ("position", TensorProto.INT64), ("mask", TensorProto.BOOL)],
)
def test_a_setting_is_not_guessed_and_the_notice_points_to_fix(name, dtype, tmp_path):
    report = lipcheck.estimate(with_setting(tmp_path, name, dtype), fix={"state": 1})
    assert report.network.status != "certified" and any(f"--fix {name}=" in each for each in report.notices)


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        ({"rat": 1}, "inputs are 'rate', 'state', 'x'"),
        ({"rate": 0.5}, "int64, cannot hold"),
        ({"state": 1e60}, "float, cannot hold"),
        ({"state": np.ones(2)}, "takes 1,3"),
        ({"rate": 1, "state": 1, "x": 1}, "every input"),
    ],
)
def test_a_value_that_does_not_fit_is_explained(fix, message, tmp_path):
    with pytest.raises(LipcheckError, match=message):
        upper(with_setting(tmp_path), fix=fix)


NOISY = [node("RandomNormalLike", "mean", "noise"), node("Add", "noise,mean", "action")]


@pytest.mark.parametrize(
    ("nodes", "outputs", "steady"),
    [
        (
            [*NOISY, node("Tanh", "mean", "best"), node("ReduceSum", "x", "value")],
            "action,value,best",
            "best",
        ),
        (NOISY, "action", "mean"),
        ([node("Multinomial", "mean", "action")], "action", "mean"),
    ],
)
def test_a_policy_that_samples_is_told_its_deterministic_output(nodes, outputs, steady, tmp_path):
    model = model_of([node("MatMul", "x,w", "mean"), *nodes], [1, 4], {"w": weights(4, 2)}, outputs=outputs)
    path = save(model, tmp_path)
    assert lipcheck.estimate(path).notices[0].endswith(f"give --until {steady}.")
    assert upper(path, until=steady) == pytest.approx(np.linalg.norm(weights(4, 2), 2), rel=1e-3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 4)
        self.branch, self.twice = (nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in "ab")

    def forward(self, x):
        x = self.stem(x)
        return self.twice(self.twice(x + self.branch(x))).sign()


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_submodule_of_an_export_has_the_bound_of_the_submodule(dynamo, tmp_path):
    torch.manual_seed(0)
    module, path = Residual().eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.zeros(1, 2, 3),), path, dynamo=dynamo, verbose=False)
    assert {"stem", "branch", "branch.0"} <= set(lipcheck.load(path).parts)
    report = lipcheck.estimate(path, module="branch")
    assert report.network.upper == pytest.approx(upper(module.branch, input_shape=(1, 2, 4)), rel=1e-3)
    assert not any("onnxruntime" in assumption for assumption in report.assumptions)
    with pytest.raises(LipcheckError, match="more than once"):
        upper(path, module="twice")
    with pytest.raises(LipcheckError, match="Try one of: branch"):
        upper(path, module="brunch")


def test_a_file_without_scopes_has_no_submodules(tmp_path):
    with pytest.raises(LipcheckError, match="does not record"):
        upper(save(two_layers(), tmp_path), module="a")


def test_a_glob_cannot_pass_over_a_submodule_whose_record_is_lost(tmp_path):
    nodes = [
        node("MatMul", "x,w", "a", name="/blocks.0/MatMul"),
        node("Relu", "a", "b", name="/Relu"),
        node("MatMul", "b,steep", name="fused"),
    ]
    path = save(model_of(nodes, [1, 1], {"w": [[1.0]], "steep": [[50.0]]}), tmp_path)
    assert upper(path, module="blocks.0") == pytest.approx(1)
    with pytest.raises(LipcheckError):
        lipcheck.check(path, max_module={"blocks.*": 2})
