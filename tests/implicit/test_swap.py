import copy
import io

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.testing import assert_close

import lipcheck
from lipcheck import LipcheckError
from lipcheck.nn import ConvexQP, Equilibrium
from tests.implicit.swapping import (
    Custom,
    chain,
    equilibria,
    export,
    randn,
    reopened,
    run_onnx,
    seeded,
    steepest_secant,
    with_feedback,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = randn(7, 4)
ACTIVATIONS = [
    nn.ReLU,
    nn.ReLU6,
    nn.Tanh,
    nn.Sigmoid,
    nn.ELU,
    lambda: nn.LeakyReLU(0.2),
    lambda: nn.Softplus(2),
    lambda: nn.Hardtanh(-0.5, 2),
]


@pytest.fixture
def custom(tmp_path):
    """A stored model of the graph form, and the module that it came from."""
    module = seeded(Custom)
    return lipcheck.implicit(module, layer="fc*", output=tmp_path / "new.pt").output, module


def test_lists_each_layer_with_its_obstacle():
    model = nn.Sequential(
        nn.Conv1d(1, 1, 1), nn.ReLU(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.GELU(), nn.Linear(5, 2)
    )
    result = lipcheck.implicit(model, input_shape=(1, 1, 4))
    assert [(each.name, each.activation, each.obstacle) for each in result.candidates] == [
        ("0", None, "it is a convolution"),
        ("2", "tanh", None),
        ("4", None, "an Equilibrium cannot take this gelu"),
        ("6", None, "no activation follows it"),
    ]
    assert result.module is result.output is None


def test_a_layer_whose_output_is_read_twice_is_no_candidate():
    class Forked(Custom):
        def forward(self, x):
            hidden = self.fc1(x)
            return self.fc2(hidden.relu()) + hidden

    with pytest.raises(LipcheckError, match="also used before the activation"):
        lipcheck.implicit(Forked(), layer="fc1")


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_keeps_its_function_and_unrolls(activation, tmp_path):
    original = chain(activation)
    module = lipcheck.implicit(original, layer="0").module
    assert torch.equal(module(X), original(X))
    result = lipcheck.implicit(with_feedback(module, 0.05), output=tmp_path / "new.onnx")
    onnx.checker.check_model(result.output, full_check=True)
    assert_close(run_onnx(result.output, X), module(X), atol=1e-4, rtol=0)
    assert steepest_secant(lambda x: run_onnx(result.output, x), 4) <= result.after.network.upper


def test_a_sequential_stays_one_and_trains_throughout(tmp_path):
    torch.save(chain(), tmp_path / "m.pt")
    result = lipcheck.implicit(tmp_path / "m.pt", layer="*")
    module = reopened(tmp_path / "m.implicit.pt")
    assert type(module) is nn.Sequential and len(equilibria(module)) == 2
    assert result.parameters == tuple(sum(p.numel() for p in each.parameters()) for each in (chain(), module))
    module(X).square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_zero_feedback_keeps_the_network_bound_and_other_feedback_does_not():
    result = lipcheck.implicit(chain(), layer="*")
    before = result.before.network
    assert result.after.network.upper == pytest.approx(before.upper) and before.upper < 0.95 * before.product
    for layer in equilibria(result.module):
        layer.feedback.data.fill_diagonal_(2)
    trained = lipcheck.estimate(result.module).network
    assert before.upper < trained.lower <= trained.upper


def test_the_original_module_is_left_alone(tmp_path):
    original = seeded(Custom).train()
    state = copy.deepcopy(original.state_dict())
    lipcheck.implicit(original, layer="fc*", output=tmp_path / "new.pt")
    assert all(each.training for each in original.modules()) and not equilibria(original)
    assert_close(original.state_dict(), state, atol=0, rtol=0)


def test_a_shared_activation_module_still_serves_its_other_layer(tmp_path):
    tanh = nn.Tanh()
    original = seeded(lambda: nn.Sequential(nn.Linear(4, 4), tanh, nn.Linear(4, 4), tanh))
    for name in ("0", "2"):
        lipcheck.implicit(original, layer=name, output=tmp_path / "new.pt")
        assert_close(reopened(tmp_path / "new.pt")(X), original(X))


def test_one_call_of_a_layer_that_runs_twice(tmp_path):
    layer = nn.Linear(4, 4)
    original = nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh())
    result = lipcheck.implicit(original, layer="0#2", output=tmp_path / "new.pt")
    assert [each.op for each in result.after.layers[:3]] == ["linear", "tanh", "equilibrium"]
    assert_close(reopened(result.output)(X), original(X))


def test_an_equilibrium_that_runs_twice_unrolls_twice(tmp_path):
    layer = seeded(lambda: Equilibrium(4, 4, activation="softsign"))
    result = lipcheck.implicit(nn.Sequential(layer, layer), output=tmp_path / "new.onnx")
    assert_close(run_onnx(result.output, X), layer(layer(X)), atol=1e-4, rtol=0)
    result.module(X).sum().backward()
    assert all(parameter.grad.any() for parameter in result.module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_dtype_is_kept(dtype, tmp_path):
    original = chain().to(dtype)
    module = reopened(lipcheck.implicit(original, layer="*", output=tmp_path / "new.pt").output)
    assert torch.equal(module(X.to(dtype)), original(X.to(dtype)))


def test_a_custom_class_is_stored_without_its_code(custom):
    path, original = custom
    assert torch.load(path, weights_only=True)["lipcheck_implicit"] == 1
    assert_close(reopened(path)(X), original(X))
    assert_close(reopened(path)(X[:1]), original(X[:1]))
    assert {each.name for each in lipcheck.estimate(path).layers} >= {"fc1", "fc2", "head"}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["arch", "pickle", "torchscript"])
def test_every_way_to_a_custom_class(route, tmp_path):
    original, path = seeded(Custom), tmp_path / "m.pt"
    if route == "torchscript":
        torch.jit.trace(original, X).save(path)
    else:
        torch.save(original.state_dict() if route == "arch" else original, path)
    options = {"arch": "tests.implicit.swapping:Custom"} if route == "arch" else {"trust": True}
    module = reopened(lipcheck.implicit(path, layer="*", **options).output)
    assert len(equilibria(module)) == 2
    assert_close(module(X), original(X))


def test_an_exported_program(tmp_path):
    original = seeded(Custom)
    torch.export.save(torch.export.export(original, (X[:1],)), tmp_path / "m.pt2")
    assert_close(
        reopened(lipcheck.implicit(tmp_path / "m.pt2", layer="*", trust=True).output)(X), original(X)
    )


def test_parametrized_weights_are_stored_as_they_act(tmp_path):
    original = seeded(Custom)
    for layer in original.fc1, original.head:
        nn.utils.parametrizations.spectral_norm(layer).eval()
    keys = list(original.state_dict())
    lipcheck.implicit(original, layer="fc1", output=tmp_path / "new.pt")
    assert_close(reopened(tmp_path / "new.pt")(X), original(X))
    assert list(original.state_dict()) == keys


def test_a_token_model_with_a_transformer_layer(tmp_path):
    original = seeded(
        lambda: nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    )
    result = lipcheck.implicit(original, layer="1.linear1", input_shape=(1, 3), output=tmp_path / "new.onnx")
    tokens = torch.tensor([[3, 1, 8]])
    assert_close(run_onnx(result.output, tokens), original(tokens))


@pytest.mark.parametrize("name", ["new.pt", "new.onnx"])
def test_until_a_replaced_function_call(name, tmp_path):
    result = lipcheck.implicit(seeded(Custom), layer="*", until="relu", output=tmp_path / name)
    assert result.after.network.upper == pytest.approx(result.before.network.upper)


def test_several_inputs_and_outputs(tmp_path):
    class Pair(Custom):
        def forward(self, x, *, shift):
            hidden = self.fc1(x).relu()
            return {"hidden": hidden, "scores": self.head(hidden + shift)}

    original, shift = seeded(Pair), randn(7, 6)
    shapes = {"x": (1, 4), "shift": (1, 6)}
    lipcheck.implicit(original, layer="fc1", input_shape=shapes, output=tmp_path / "new.pt")
    assert_close(reopened(tmp_path / "new.pt")(X, shift), tuple(original(X, shift=shift).values()))


def test_the_graph_form_trains_and_its_state_dict_is_a_model(custom, tmp_path):
    module = reopened(custom[0])
    optimiser = torch.optim.SGD(module.parameters(), lr=0.5)
    module(X).square().mean().backward()
    optimiser.step()
    assert all(layer.feedback.any() for layer in equilibria(module))
    torch.save(module.state_dict(), tmp_path / "trained.pt")
    assert torch.equal(reopened(tmp_path / "trained.pt")(X), module(X))
    upper = lipcheck.estimate(tmp_path / "trained.pt").network.upper
    assert steepest_secant(module, 4) <= upper == lipcheck.estimate(module).network.upper


def test_the_graph_form_copies_and_pickles(custom):
    module, stream = with_feedback(reopened(custom[0])), io.BytesIO()
    torch.save(module, stream)
    stream.seek(0)
    expected, copies = module(X), [copy.deepcopy(module), torch.load(stream, weights_only=False)]
    with_feedback(module, 0)
    assert all(torch.equal(each(X), expected) for each in copies)


def test_a_hook_on_the_graph_form_counts(custom):
    module = reopened(custom[0])
    plain = lipcheck.estimate(module).network
    module.layers[0].register_forward_hook(lambda _layer, _inputs, z: 100 * z)
    assert lipcheck.estimate(module, input_shape=(1, 4)).network.lower > 10 * plain.upper


@pytest.mark.slow
def test_normalize_and_check_take_the_graph_form(tmp_path):
    module = lipcheck.implicit(export(chain(), tmp_path / "m.onnx", X), layer="*").module
    torch.save(with_feedback(module).state_dict(), tmp_path / "trained.pt")
    result = lipcheck.normalize(tmp_path / "trained.pt", target=0.01)
    assert lipcheck.check(result.output, max_bound=0.01).passed
    expected = result.alpha * module(X)
    assert_close(reopened(result.output)(X), expected, atol=1e-6, rtol=1e-4)
    module.load_state_dict(torch.load(result.output))
    assert_close(module(X), expected, atol=1e-6, rtol=1e-4)


def test_a_second_swap_keeps_the_first(tmp_path):
    first = lipcheck.implicit(export(chain(), tmp_path / "m.onnx", X), layer="2").module
    torch.save(with_feedback(first).state_dict(), tmp_path / "first.pt")
    second = reopened(lipcheck.implicit(tmp_path / "first.pt", layer="0").output)
    assert len(equilibria(second)) == 2
    assert_close(second(X), first(X))


def test_onnx_with_external_data_and_an_open_axis(tmp_path):
    path, x = tmp_path / "m.onnx", randn(1, 5, 4)
    model = onnx.load(export(chain(), path, x))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    result = lipcheck.implicit(path, layer="*", input_shape=(1, 5, 4))
    (tmp_path / "weights").unlink()
    assert_close(reopened(result.output)(x), chain()(x))
    assert_close(reopened(result.output, input_shape=(1, 2, 4))(x[:, :2]), chain()(x[:, :2]))


def test_onnx_of_an_old_version(tmp_path):
    """Opset 6 broadcasts only on request, and IR 3 lists every weight as an input."""
    weight = numpy_helper.from_array(randn(4, 3).numpy(), "w")
    x, w, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in {"x": (1, 4), "w": (4, 3), "y": (1, 3)}.items()
    )
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    graph = helper.make_graph(nodes, "old", [x, w], [y], [weight])
    onnx.save(
        helper.make_model(graph, ir_version=3, opset_imports=[helper.make_opsetid("", 6)]),
        tmp_path / "m.onnx",
    )
    module = lipcheck.implicit(tmp_path / "m.onnx", layer="*").module
    assert_close(module(X), torch.tanh(X @ randn(4, 3)))
    result = lipcheck.implicit(with_feedback(module, 0.05), output=tmp_path / "new.onnx")
    onnx.checker.check_model(result.output, full_check=True)
    assert_close(reopened(result.output)(X), module(X), atol=1e-4, rtol=0)


def test_until_stops_the_report_and_not_the_model(tmp_path):
    path = export(chain(), tmp_path / "m.onnx", X)
    result = lipcheck.implicit(path, layer="*", until="1")
    assert [each.name for each in result.layers] == [each.name for each in result.after.layers[:1]] == ["0"]
    assert_close(reopened(result.output)(X), chain()(X))


def test_few_iterations_are_another_function_with_a_bound_of_its_own(tmp_path):
    module = with_feedback(lipcheck.implicit(chain(), layer="*").module, 1.0)
    result = lipcheck.implicit(module, iterations=1, holdout=X, output=tmp_path / "new.onnx")
    assert result.iterations == {"0": 1, "2": 1} and result.drift.change > 0.01
    assert result.after.network.upper == lipcheck.estimate(result.output).network.upper
    assert result.after.network.upper != result.before.network.upper


def test_other_implicit_layers_stay_in_a_pt_and_refuse_onnx(tmp_path):
    original = seeded(lambda: nn.Sequential(nn.Linear(4, 2), nn.ReLU(), ConvexQP(torch.eye(2))))
    assert_close(
        reopened(lipcheck.implicit(original, layer="0", output=tmp_path / "a.pt").output)(X), original(X)
    )
    with pytest.raises(LipcheckError, match=r"'2' \(convex_qp\) has no ONNX form"):
        lipcheck.implicit(original, layer="0", output=tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


def test_a_model_that_torch_cannot_export_is_refused_quietly(tmp_path, capfd):
    class Fourier(Custom):
        def forward(self, x):
            return torch.fft.fft(self.fc1(x).relu()).real

    with pytest.raises(LipcheckError, match="Export the model to ONNX yourself"):
        lipcheck.implicit(Fourier(), layer="fc1", input_shape=(1, 4), output=tmp_path / "new.pt")
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().out


def test_an_export_that_computes_something_else_is_caught(tmp_path):
    class TwoFaced(Custom):
        def forward(self, x):
            return super().forward(x) * (2 if torch.onnx.is_in_onnx_export() else 1)

    with pytest.raises(LipcheckError, match="does not compute what it should"):
        lipcheck.implicit(TwoFaced(), layer="fc1", output=tmp_path / "new.pt")
    assert not list(tmp_path.iterdir())
