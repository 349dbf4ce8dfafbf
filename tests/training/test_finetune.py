import json

import onnx
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.progress import listen
from lipcheck.render import render
from lipcheck.render.finetune import finetuning_document
from tests.models import linear_of
from tests.training.zoo import ZOO, Wired, filters, made, residual

slow = pytest.mark.slow


def slack_model(input_scale=1.0):
    """Two of its units cancel, so the bound is several times its slope. Training can remove that for free."""
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1))
    model[0].weight.data = torch.tensor([[1.0, 0.2], [0.1, 3], [0.1, 3]]) / input_scale
    model[0].bias.data = torch.tensor([0.1, 0.3, 0.3])
    model[2].weight.data, model[2].bias.data = torch.tensor([[1.0, 2, -2]]), torch.zeros(1)
    return model


def inputs(*shape, count=400):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


def relative_error(new, old, x):
    return ((new(x) - old(x)).norm() / (old(x) - old(x).mean(0)).norm()).item()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    weights = {"w": slack_model()[0].weight.T, "b": slack_model()[0].bias, "v": slack_model()[2].weight / 2}
    make = onnx.helper
    nodes = [
        make.make_node("MatMul", ["x", "w"], ["z"]),
        make.make_node("Add", ["z", "b"], ["shifted"]),
        make.make_node("Relu", ["shifted"], ["h"]),
        make.make_node("Gemm", ["h", "v"], ["y"], transB=1, alpha=2.0),
    ]
    ends = [[make.make_tensor_value_info(name, 1, [1, size])] for name, size in (("x", 2), ("y", 1))]
    stored = [onnx.numpy_helper.from_array(tensor.detach().numpy(), name) for name, tensor in weights.items()]
    graph = make.make_graph(nodes, "slack", *ends, stored)
    onnx.save(
        make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), folder / "m.onnx"
    )
    options = {"data": inputs(2), "steps": 150, "certificate": folder / "proof.npz"}
    return folder, lipcheck.finetune(folder / "m.onnx", target=1.2, **options)


def test_the_written_file_passes_the_gate_and_keeps_its_outputs(written):
    folder, result = written
    assert result.output == folder / "m.finetuned.onnx" and result.before.upper > 6
    assert lipcheck.check(result.output, max_bound=1.2, tight=True).passed
    assert lipcheck.verify(result.output, certificate=folder / "proof.npz", max_bound=1.2).passed
    error = relative_error(lipcheck.load(result.output).to_module(), slack_model(), inputs(2))
    assert error < 0.15 and result.error == pytest.approx(error, rel=0.5) and result.warning is None
    assert [tensor.name for tensor in onnx.load(result.output).graph.initializer] == ["w", "b", "v"]


def test_the_report_has_the_figures_and_a_plot(written):
    document = finetuning_document(written[1])
    data = json.loads(render([document], "json"))
    assert data["after"]["upper"] <= 1.2 < data["before"]["upper"] and data["error"] == written[1].error
    assert "Error against the bound" in render([document], "html")
    assert "Proved at most 1.2" in render([document], "markdown")


def test_a_model_that_meets_the_target_is_left_alone(written):
    folder, _ = written
    result = lipcheck.finetune(folder / "m.onnx", target=100, output=folder / "same.onnx")
    assert not result.changed and onnx.load(result.output) == onnx.load(folder / "m.onnx")
    assert "already meets" in render([finetuning_document(result)], "markdown")


def test_an_interrupt_leaves_the_files_as_they_were(written):
    def interrupt(task, *_):
        if task == "Training":
            raise KeyboardInterrupt

    folder, _ = written
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with listen(interrupt), pytest.raises(KeyboardInterrupt):
        lipcheck.finetune(folder / "m.onnx", target=1.2, input_range=(-1, 1), in_place=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_a_target_below_the_data_s_slope_is_named_and_a_seed_repeats(caplog):
    model = nn.Linear(2, 1)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    first, second = (lipcheck.finetune(model, target=2, data=inputs(2), steps=10, seed=3) for _ in range(2))
    assert first.slope == pytest.approx(5) and "below a slope of 5" in caplog.text
    assert first.module.weight.norm() <= 2 and torch.equal(first.module.weight, second.module.weight)
    assert model.weight.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs inputs to train on"),
        ({"data": inputs(3)}, "Each sample of x"),
        ({"data": inputs(2, count=1)}, "3 samples"),
        ({"data": (inputs(2), torch.zeros(5))}, "for each of the 400 samples"),
        ({"data": inputs(2), "steps": 0}, "--steps"),
        ({"data": inputs(2), "keep": "all"}, "--keep"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(lipcheck.UsageError, match=message):
        lipcheck.finetune(nn.Linear(2, 2), target=1e-3, **options)


def two_way():
    """Its outputs have opposite signs and are seldom close, like a classifier's."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh(), nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.tensor([[5.0, 0], [0, 1]])
    model[2].weight.data = torch.tensor([[8.0, 1], [-8, 1]])
    return model


@pytest.mark.parametrize(
    ("softmax", "labels", "keep"),
    [
        (False, None, "outputs"),
        (True, None, "outputs"),
        (False, "zeros", "outputs"),
        (False, "own", "decisions"),
    ],
)
def test_decisions_are_kept_only_for_class_labels(softmax, labels, keep):
    model, x = nn.Sequential(two_way(), *[nn.Softmax(1)] * softmax), inputs(2)
    y = {None: None, "zeros": torch.zeros(len(x)), "own": model(x).argmax(1)}[labels]
    assert lipcheck.finetune(model, target=1000, data=(x, y)).keep == keep


@pytest.mark.slow
def test_training_does_not_fall_far_below_its_target():
    model, x = two_way(), inputs(2)
    result = lipcheck.finetune(model, target=40, data=x, steps=150)
    assert 36 < result.after.upper <= 40 and relative_error(result.module, model, x) < 0.15


@pytest.mark.parametrize("options", [{"in_place": True}, {"keep": "decisions"}], ids=str)
def test_a_constant_is_not_written(options, tmp_path):
    torch.save(nn.Sequential(linear_of([[3.0, 0], [0, 2]], [0.0, 0])), path := tmp_path / "m.pt")
    before = path.read_bytes()
    with pytest.raises(lipcheck.RewriteError, match="more than a constant"):
        lipcheck.finetune(path, target=1e-6, data=inputs(2), steps=10, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@slow
@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 300)])
def test_the_defaults_suit_inputs_of_any_scale(scale, offset):
    model, x = slack_model(scale), inputs(2) * scale + offset
    model[0].bias.data -= model[0].weight.data.sum(1) * offset
    result = lipcheck.finetune(model, target=1.2 / scale, data=x, steps=150)
    assert result.after.upper <= 1.2 / scale and relative_error(result.module, model, x) < 0.15


@slow
@pytest.mark.parametrize("maker", ZOO)
def test_every_kind_of_model_comes_down(maker):
    model, shape = made(maker)
    target, x = 0.7 * lipcheck.estimate(model, input_shape=shape).network.upper, inputs(*shape[1:], count=64)
    result = lipcheck.finetune(model, target=target, data=x, input_shape=shape, steps=100)
    assert lipcheck.check(result.module, input_shape=shape, max_bound=target, tight=True).passed
    assert relative_error(result.module, model, x) < 0.3  # Which is what rescaling would cost.


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "inf"},
        {"norm": 1},
        {"until": "parts.b"},
        {"input_range": (-0.5, 0.5)},
        {"input_scale": [1, 2, 3, 4, 5], "output_scale": [0.1, 2]},
    ],
    ids=str,
)
def test_the_options_of_the_gate_are_honoured(options):
    model, shape = made(residual)
    options = {"input_shape": shape, **options}
    target = 0.7 * lipcheck.estimate(model, **options).network.upper
    result = lipcheck.finetune(model, target=target, data=inputs(5) / 8, steps=100, **options)
    assert 0.9 * target <= lipcheck.estimate(result.module, tight=True, **options).network.upper <= target


@slow
def test_a_residual_denoiser_at_any_size():
    noise, shape = made(filters)
    model = Wired(lambda x, noise: x - noise(x), noise=noise)
    options = {"input_shape": shape, "any_size": True, "minus_identity": 1}
    result = lipcheck.finetune(model, target=0.4, data=inputs(*shape[1:], count=32), steps=60, **options)
    assert lipcheck.check(result.module, max_bound=0.4, tight=True, **options).passed


@slow
def test_a_skip_connection_is_trained_beside_and_limits_the_target():
    torch.manual_seed(0)
    model = Wired(lambda x, a, b: x + 4 * b(a(x).relu()), a=nn.Linear(3, 2), b=nn.Linear(2, 3))
    options = {"data": inputs(3), "input_shape": (1, 3), "steps": 150}
    assert lipcheck.finetune(model, target=1.1, **options).after.upper <= 1.1
    with pytest.raises(lipcheck.RewriteError, match="did not bring the bound"):
        lipcheck.finetune(model, target=0.5, **options)


@slow
def test_several_inputs_come_by_name():
    model = Wired(lambda a, b, net: net(torch.cat([a, b], 1)), net=slack_model())
    shapes = [(1, 1), (1, 1)]
    names = lipcheck.estimate(model, input_shape=shapes).input_shapes
    data = dict(zip(names, inputs(2).split(1, 1), strict=True))
    assert lipcheck.finetune(model, target=1.2, data=data, input_shape=shapes, steps=150).error < 0.15


@slow
def test_labels_give_accuracy_and_certified_accuracy(samples, tmp_path):
    data = {"data": samples / "digits_train.npz", "holdout": samples / "digits.npz", "radius": 0.25}
    result = lipcheck.finetune(samples / "mlp.onnx", target=10, output=tmp_path / "m.onnx", steps=400, **data)
    assert result.keep == "decisions" and min(result.after.accuracy, result.agreement) > 0.95
    assert result.after.certified_accuracy > max(0.8, result.before.certified_accuracy)
