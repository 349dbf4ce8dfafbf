"""Files that users have saved. The fixtures are never written again: a new layout gets new ones."""

import math
from pathlib import Path

import pytest
import torch
from onnx import AttributeProto, ModelProto, helper
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import lipcheck
from lipcheck import LipcheckError
from lipcheck.formats.implicit.skeleton import Skeleton
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from tests.implicit.swapping import reopened
from tests.onnx.building import model_of, node, save
from tests.onnx.hostile import calling

STORED = Path(__file__).parents[1] / "fixtures" / "stored" / "implicit"
LAYERS = {
    "equilibrium": lambda: Equilibrium(4, 3, activation="tanh"),
    "fixed_point": lambda: FixedPoint(nn.Bilinear(4, 4, 4)),
    "neural_ode": lambda: NeuralODE(nn.Sequential(nn.Linear(4, 4), nn.Tanh())),
    "convex_qp": lambda: ConvexQP(torch.eye(4), A=torch.ones(1, 4), b=[0], G=torch.eye(4), h=torch.ones(4)),
}


@pytest.fixture(scope="module")
def expected():
    """The input `x`, and what each file gave for it when it was saved."""
    return torch.load(STORED / "outputs.pt")


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_state_dict_keeps_its_meaning(name, expected):
    layer = LAYERS[name]()
    layer.load_state_dict(torch.load(STORED / f"{name}_state.pt"))
    assert_close(layer(expected["x"]), expected[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sequential", "graph_v1"])
def test_a_swapped_model_keeps_its_meaning(name, expected):
    assert_close(reopened(STORED / f"{name}.pt")(expected["x"]), expected[name], atol=1e-4, rtol=0)
    assert lipcheck.estimate(STORED / f"{name}.pt").network.status == "certified"


def test_the_graph_form_is_found_in_a_checkpoint_and_in_safetensors(expected, tmp_path):
    state = torch.load(STORED / "graph_v1.pt")
    torch.save({"epoch": 3, "model": state}, tmp_path / "run.pt")
    save_file(state, tmp_path / "m.safetensors")
    for path in tmp_path / "run.pt", tmp_path / "m.safetensors":
        assert_close(reopened(path)(expected["x"]), expected["graph_v1"], atol=1e-4, rtol=0)
        with pytest.raises(LipcheckError, match="bare state dict"):
            lipcheck.normalize(path, target=1e-3)


@pytest.mark.parametrize(
    ("key", "edit", "message"),
    [
        ("lipcheck_implicit", lambda version: version + 1, "version 2 .* Upgrade lipcheck"),
        ("onnx", lambda data: data[:100], "truncated"),
        ("onnx", lambda _: None, "lacks 'onnx'"),
        ("layers.1.feedback", lambda _: None, "lacks 'layers.1.feedback'"),
        ("layers.0.feedback", lambda feedback: feedback[1:], "do not fit"),
        ("layers.0.feedback", lambda feedback: feedback * math.nan, "NaN"),
        ("layers.0.input.weight", lambda weight: weight[:, 1:], "'fc1' cannot"),
        ("layers.0.input.bias", lambda bias: bias.long(), "floating-point"),
    ],
)
def test_a_damaged_or_newer_file_is_named_as_such(key, edit, message, tmp_path):
    state = torch.load(STORED / "graph_v1.pt")
    torch.save(state | {key: edit(state[key])}, tmp_path / "m.pt")
    with pytest.raises(LipcheckError, match=message):
        lipcheck.load(tmp_path / "m.pt")


def test_the_stored_graph_passes_the_guards_of_any_onnx_file(tmp_path):
    state = torch.load(STORED / "graph_v1.pt")
    data = state["onnx"].numpy().tobytes().replace(b"Gemm", b"Gem\xff")
    model = ModelProto.FromString(state["onnx"].numpy().tobytes())
    model.graph.initializer.add(name=model.graph.initializer[0].name)
    for damaged, message in (data, "not UTF-8"), (model.SerializeToString(), "two weights"):
        torch.save(state | {"onnx": torch.tensor(list(damaged), dtype=torch.uint8)}, tmp_path / "m.pt")
        with pytest.raises(LipcheckError, match=message):
            lipcheck.load(tmp_path / "m.pt")


def test_a_file_to_swap_has_its_functions_inlined_as_the_reader_does(tmp_path):
    leaky = node("LeakyRelu")
    leaky.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT))
    function = helper.make_function(
        "local", "Act", ["x"], ["y"], [leaky], [helper.make_opsetid("", 18)],
        attribute_protos=[helper.make_attribute("alpha", 0.5)],
    )  # fmt: skip
    path = save(model_of(node("Act", domain="local"), [1], functions=[function]), tmp_path)
    assert Skeleton.of_file(path).model.graph.node[0].attribute[0].f == 0.5
    with pytest.raises(LipcheckError, match="call themselves"):
        Skeleton.of_file(save(calling([[node("f0", domain="local")]]), tmp_path))
