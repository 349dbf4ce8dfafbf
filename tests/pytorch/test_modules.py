"""Inputs, outputs, names and sources, and the promise that a module comes back unchanged."""

import copy
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import lipcheck
from lipcheck.errors import ModelError
from tests.models import Lambda, linear_of
from tests.pytorch.recording import (
    assert_read_exactly,
    graph_of,
    layer_names,
    network_of,
    obstacles,
    points_for,
    seeded,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IMAGE = (1, 2, 6, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")
        self.norm, self.act, self.drop = nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Dropout()

    def forward(self, x):
        return x + self.drop(self.act(self.norm(self.conv(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(72, 3)

    def forward(self, image):
        return F.softmax(self.head(self.block(image).flatten(1)), 1)


class Pair(nn.Module):
    def forward(self, left, bias=None, right=None, *, extra=None):
        return {
            "sum": 3 * left + sum(4 * each for each in (bias, right, extra) if each is not None),
            "own": None,
        }


def test_steps_are_named_after_modules():
    graph = graph_of(Net(), IMAGE)
    names = ["block.conv", "block.norm", "block.act", "block.add", "flatten", "head", "softmax"]
    assert [node.name for node in graph.nodes] == names
    assert [value.name for value in graph.inputs] == ["image"]
    assert graph.names["block"] == (graph.nodes[3].output,)
    assert graph.names["block.norm"] == (graph.nodes[1].output,)


def test_until_a_layer_includes_its_hooks():
    module = nn.Sequential(linear_of(torch.eye(2)), nn.Sigmoid())
    module[0].register_forward_hook(lambda _, __, output: 10 * output)
    assert network_of(module, until="0").upper == pytest.approx(10)


@pytest.mark.parametrize("how", ["script", "trace", "freeze", "export"])
def test_programs_give_the_same_graph_with_layers_named_from_their_weights(how):
    module, (x,) = seeded(Net).eval(), points_for(IMAGE)
    program = {
        "script": lambda: torch.jit.script(module),
        "trace": lambda: torch.jit.trace(module, x.float()),
        "freeze": lambda: torch.jit.freeze(torch.jit.script(module)),
        "export": lambda: torch.export.export(module, (x.float(),)).module(),
    }[how]()
    graph = graph_of(program) if how == "export" else graph_of(program, IMAGE)
    torch.testing.assert_close(graph.run(x.float())[0], module(x.float()))
    assert layer_names(graph) == (["conv2d", "linear"] if how == "freeze" else ["block.conv", "head"])
    assert graph.nodes[0].op.geometry.padding_mode == "reflect"


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        (lambda x: {"args": (x,)}, (2, 2, 6, 6)),
        (lambda x: {"args": (), "kwargs": {"image": x}}, (2, 2, 6, 6)),
        (lambda x: {"args": (x,), "dynamic_shapes": [{0: torch.export.Dim("batch")}]}, IMAGE),
    ],
)
def test_an_exported_file_tells_its_inputs_and_has_its_modules_bound(arguments, shape, tmp_path):
    module, path = seeded(Net).eval(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(module, **arguments(torch.zeros(2, 2, 6, 6))), path)
    report = lipcheck.estimate(path, trust=True)
    assert report.input_shapes == {"image": shape}
    assert report.network.upper == pytest.approx(network_of(module, shape).upper)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_file_saved_in_training_mode_is_certified_only_if_its_mode_can_change(tmp_path):
    module, path = seeded(Net), tmp_path / "model.pt"
    torch.jit.script(module).save(path)
    assert network_of(path, IMAGE, trust=True).upper == pytest.approx(network_of(module, IMAGE).upper)
    torch.jit.trace(module, torch.ones(IMAGE), check_trace=False).save(path)
    (reason,) = network_of(path, IMAGE, trust=True).reasons
    assert reason.startswith("dropout") and "eval()" in reason


def test_a_layer_under_vmap_is_listed():
    module = Lambda(lambda x, layer: torch.vmap(layer)(x), nn.Linear(2, 2))
    assert layer_names(assert_read_exactly(module, (3, 2))) == ["layers.0"]


def test_scripted_recurrent_and_attention_layers_are_seen_whole():
    graph = graph_of(torch.jit.script(nn.Sequential(nn.GRU(4, 3, bidirectional=True))), (5, 1, 4))
    assert [node.name for node in graph.nodes if node.op.kind == "recurrent"] == ["0.l0", "0.l0_reverse"]
    graph = graph_of(torch.jit.script(nn.TransformerEncoderLayer(4, 2, 3, batch_first=True)), (1, 3, 4))
    assert layer_names(graph) == ["self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2"]


def test_a_module_comes_back_unchanged():
    module = seeded(lambda: nn.Sequential(Net(), parametrizations.spectral_norm(nn.Linear(3, 3))))
    nn.utils.spectral_norm(module[0].head)
    module[0].block.drop.eval()
    state, attributes = copy.deepcopy(module.state_dict()), [dict(vars(part)) for part in module.modules()]
    hooks = [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in module.modules()]
    generators = torch.get_rng_state(), random.getstate()
    assert network_of(module, IMAGE).status == "certified"
    with pytest.raises(ModelError):
        network_of(module, (1, 2, 5, 5))
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    for part, before in zip(module.modules(), attributes, strict=True):
        assert vars(part).keys() == before.keys() and all(vars(part)[name] is before[name] for name in before)
    assert hooks == [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in module.modules()]
    assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[1]
    assert all(tensor.requires_grad and tensor.grad is None for tensor in module.parameters())
    pickle.dumps(module[0].block)


def test_generators_come_back_unchanged_from_a_model_that_draws():
    def draws():
        return torch.rand(()).item(), torch.rand((), generator=own).item(), random.random(), np.random.rand()

    def seed():
        for each in (torch.manual_seed, own.manual_seed, random.seed, np.random.seed):
            each(0)

    own = torch.Generator()
    seed()
    expected = draws()
    seed()
    assert network_of(Lambda(lambda x: x + sum(draws())), (1, 2)).status == "unsupported"
    assert draws() == expected


def test_weights_that_eval_mode_merges_are_measured_and_put_back():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0 if mode else 4 * torch.eye(2)
            return super().train(mode)

    layer = Merging(2, 2)
    layer.weight.data = torch.eye(2)
    assert network_of(layer).upper == pytest.approx(5)
    assert layer.training and layer.weight.equal(torch.eye(2))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.no_grad])
def test_the_callers_context_changes_nothing(context):
    module = seeded(Net)
    with context():
        graph = graph_of(module, IMAGE)
    assert graph.nodes[0].op.weight.tensor.equal(module.block.conv.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shapes", [[IMAGE], []])
def test_a_model_made_in_inference_mode_is_measured_like_any_other(dtype, shapes):
    def build():
        order = torch.tensor([0, 0, 0])
        return Lambda(lambda x, net: net(x)[:, order], seeded(Net).to(dtype))

    with torch.inference_mode():
        frozen = build()
    assert network_of(frozen, *shapes) == network_of(build(), *shapes)


@pytest.mark.parametrize("name", ["mlp.onnx", "mlp.pt"])
def test_a_file_loaded_in_inference_mode_holds_ordinary_tensors(samples, name):
    with torch.inference_mode():
        graph = lipcheck.load(samples / name).graph
    weights = [node.op.weight.tensor for node in graph.nodes if node.op.kind == "linear"]
    assert weights and not any(map(torch.is_inference, weights))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_give_the_bound_of_their_stored_weights(dtype):
    module = seeded(Net).to(dtype)
    upper = network_of(module, IMAGE).upper
    assert graph_of(module, IMAGE).nodes[0].op.weight.tensor.dtype == dtype
    assert upper == pytest.approx(network_of(module.double(), IMAGE).upper)


@pytest.mark.parametrize(
    ("shapes", "names"),
    [
        ([(1, 2), (1, 2)], ["left", "bias"]),
        ({"right": (1, 2), "left": (1, 2)}, ["left", "right"]),
        (["extra=1,2", "1,2"], ["left", "extra"]),
    ],
)
def test_several_inputs_are_named_after_forwards_parameters(shapes, names):
    assert [value.name for value in lipcheck.load(Pair(), input_shape=shapes).graph.inputs] == names
    assert lipcheck.estimate(Pair(), input_shape=shapes, until="sum").network.upper == pytest.approx(5)


@pytest.mark.parametrize(
    ("module", "shapes", "message"),
    [
        (Net(), (1, 3, 6, 6), r"does not run on image of shape \(1, 3, 6, 6\).*channels.*--input-shape"),
        (Net(), (1, 2, 7, 7), "does not run.*--input-shape"),
        (Net(), {"x": IMAGE}, "takes image, and nothing called 'x'"),
        (Net(), [IMAGE, IMAGE], "2 shapes were given"),
        (Net(), (1, 2, 99999, 99999), "limit"),
        (nn.Sequential(nn.ConstantPad1d(10**12, 0.0)), (1, 4), "'0' has the shape.*limit"),
        (nn.Sequential(nn.Upsample(scale_factor=4e5)), IMAGE, "'0' has the shape.*limit"),
        (nn.Sequential(nn.Conv2d(2, 2, 1, padding=10**6)), IMAGE, "'0' has the shape.*limit"),
        (nn.Sequential(nn.Linear(1, 10**6)), (10**6, 1), "'0' has the shape.*limit"),
        (Pair(), {"right": (1, 2)}, "'left' has no shape"),
        (nn.ReLU(), None, "--input-shape"),
        (nn.ModuleList([nn.Linear(2, 2)]), (1, 2), "no forward"),
        (nn.Sequential(nn.LazyLinear(2)), (1, 2), "'0.weight' has no values"),
        (nn.Sequential(linear_of([[float("nan")]])), (1, 1), "'0.weight'.*NaN"),
        (nn.Sequential(linear_of([[float("inf")]])), None, "'0.weight'.*NaN"),
        (Lambda(lambda x: None), (1, 2), "returns no real tensor"),
    ],
)
def test_a_model_that_cannot_be_recorded_gets_one_clear_error(module, shapes, message):
    with pytest.raises(ModelError, match=message) as error:
        lipcheck.load(module, input_shape=shapes)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.Flatten(), nn.Linear(6, 2)),
        nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2)),
        Lambda(lambda x, last, first: last(first(x.view(-1, 6))), nn.Linear(3, 2), nn.Linear(6, 3)),
    ],
)
def test_a_leading_linear_tells_the_input_shape(module):
    assert graph_of(module).inputs[0].shape == (1, 6)


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Linear(4, 2)),
        nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)),
        nn.TransformerEncoderLayer(4, 2, 3),
        nn.LSTM(4, 2),
    ],
)
def test_no_shape_is_made_up_for_a_model_that_takes_many(module):
    model = lipcheck.load(module)
    assert model.graph is None and model.layers


def test_without_a_shape_the_layers_are_listed_with_their_geometry():
    module = nn.Sequential(Net(), nn.LayerNorm((2, 2)), nn.ConvTranspose1d(2, 3, 2, stride=2, bias=False))
    model = lipcheck.load(module)
    assert [(layer.name, layer.op, layer.sources) for layer in model.layers] == [
        ("0.block.conv", "conv2d", ("0.block.conv.weight", "0.block.conv.bias")),
        ("0.head", "linear", ("0.head.weight", "0.head.bias")),
        ("2", "conv_transpose1d", ("2.weight",)),
    ]
    assert model.layers[0].geometry.padding_mode == "reflect"
    assert "--input-shape" in model.notices[0]
    assert lipcheck.estimate(module).network.status == "weights-only"


@pytest.mark.parametrize(
    ("weight_of", "source"),
    [
        (lambda w: w.T.contiguous().double().float(), "layers.0.weight"),
        (lambda w: torch.eye(2) * w / 3, "layers.0.weight"),
        (lambda w: w / w.norm(), None),
        (lambda w: w * w, None),
        (lambda w: w + 1, None),
        (lambda w: w.clone().exp_(), None),
    ],
)
def test_a_constant_has_a_source_only_if_it_is_proportional_to_it(weight_of, source):
    module = Lambda(lambda x, layer: x @ weight_of(layer.weight), nn.Linear(2, 2))
    assert graph_of(module, (1, 2)).nodes[0].op.weight.source == source


def test_tied_weights_share_a_key_and_neighbours_in_one_storage_do_not():
    module, flat = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3))), torch.ones(2, 2, 2)
    module[0].weight.data, module[1].weight.data, module[2].weight = *flat, module[0].weight
    found = [(node.name, node.op.weight.source) for node in graph_of(module).nodes]
    assert found == [("0", "0.weight"), ("1", "1.weight"), ("2", "0.weight")]


@pytest.mark.parametrize("cast", [lambda x: x, lambda x: x.long().T.T])
def test_a_token_model_is_measured_from_its_embeddings(cast):
    def fn(x, words, places, head):
        return head(words(cast(x)) + places(torch.arange(x.shape[1])))

    module = Lambda(fn, nn.Embedding(9, 2), nn.Embedding(5, 2), linear_of(3 * torch.eye(2)))
    graph = graph_of(module, (1, 5))
    assert [(value.name, value.shape) for value in graph.inputs] == [("layers.0", (1, 5, 2))]
    assert [layer.name for layer in graph.unplaced] == ["layers.0"]
    assert "embeddings" in graph.assumptions[0] and len(graph.assumptions) == 1
    assert network_of(module, (1, 5)).upper == pytest.approx(3)


def test_tokens_and_codes_are_never_taken_for_constants():
    table = nn.Embedding(9, 2)
    scaled = Lambda(lambda x, words: words(x) * x[..., None], table)
    quantised = Lambda(lambda x, codes: codes(x.argmax(1)), table)
    assert "unsupported" in obstacles(graph_of(scaled, (1, 5))).values()
    assert "unbounded" in obstacles(graph_of(quantised, (1, 5))).values()


@pytest.mark.parametrize("table", [nn.EmbeddingBag(5, 2), nn.Embedding(5, 2, max_norm=0.01)])
def test_a_table_that_is_no_plain_lookup_is_unsupported_and_left_as_it_was(table):
    before = table.weight.clone()
    report = lipcheck.estimate(nn.Sequential(table, linear_of(3 * torch.eye(2))), input_shape=(1, 4))
    assert report.network.status == "unsupported" and "tokens" in str(report.network.reasons)
    assert [layer.upper for layer in report.layers if layer.kind == "linear"] == [pytest.approx(3)]
    assert table.weight.equal(before)


def test_an_implicit_layer_is_one_node():
    layers = [nn.Linear(3, 4), lipcheck.nn.Equilibrium(4, 2, activation="tanh"), nn.Linear(2, 2)]
    graph = assert_read_exactly(nn.Sequential(*layers), (1, 3))
    assert [(node.name, node.op.kind) for node in graph.nodes] == [
        ("0", "linear"),
        ("1", "implicit"),
        ("2", "linear"),
    ]
    assert "forward" not in vars(layers[1])


def test_activations_are_not_kept_alive():
    def fn(x):
        first = x + 1
        memory, x = weakref.ref(first.untyped_storage()), first.relu()
        del first
        alive.append(memory() is not None)
        return x

    alive = []
    graph_of(Lambda(fn), (1, 2))
    assert alive and not any(alive)


@pytest.mark.slow
def test_recording_does_not_import_the_compiler():
    code = (
        "import sys, lipcheck; from torch import nn; "
        "model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1)); "
        "lipcheck.load(model, input_shape=(1, 3, 224, 224)); "
        "print('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
