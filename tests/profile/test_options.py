"""Which function is measured, in every format."""

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from tests.models import Lambda, linear_of, random_mlp
from tests.profile.oracle import NORMS, jacobians, norms, true_slopes

FORMATS = ["module", "pickle", "onnx", "torchscript", "pt2"]


def close(values):
    return pytest.approx(values, rel=1e-3)


def saved(model, examples, format, **onnx):
    if format == "pickle":
        torch.save(model, "m.pt")
    elif format == "onnx":
        torch.onnx.export(model, examples, "m.onnx", dynamo=False, **onnx)
    elif format == "torchscript":
        torch.jit.trace(model, examples).save("m.pt")
    elif format == "pt2":
        torch.export.save(torch.export.export(model, examples), "m.pt2")
    return {"module": model, "onnx": "m.onnx", "pt2": "m.pt2"}.get(format, "m.pt")


def nested():
    return nn.Sequential(
        nn.Linear(14, 16), random_mlp(16, 20, 15, activation=nn.Tanh), nn.Softplus(), nn.Linear(15, 14)
    )


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_model_and_its_start(format):
    model, x = nested().eval(), torch.randn(4, 14)
    source = saved(model, (x[:1],), format)
    whole = lipcheck.profile(source, data=x, trust=True)
    assert whole.slopes == close(true_slopes(model, x))
    assert [layer.name for layer in whole.layers] == ["0", "1.0", "1.2", "3"]
    start = lipcheck.profile(source, data=x, trust=True, until="1.2")
    assert start.slopes == close(true_slopes(model[:2], x))
    assert [layer.name for layer in start.layers] == ["0", "1.0", "1.2"]


@pytest.mark.parametrize("format", ["module", "onnx"])
def test_a_submodule_at_what_it_gets_or_at_its_own_samples(format):
    model, x = nested().eval(), torch.randn(4, 14)
    source, inner = saved(model, (x[:1],), format), model[0](x).detach()
    for data in (x, inner):
        result = lipcheck.profile(source, data=data, module="1")
        assert result.slopes == close(true_slopes(model[1], inner))
        assert len(result.layers) == 2


def test_a_submodule_that_runs_twice_has_the_larger_slope():
    model, x = Lambda(lambda x, f: f(3 * f(x)), Lambda(torch.square)), torch.tensor([[0.1], [2.0]])
    assert lipcheck.profile(model, data=x, module="layers.0").slopes == close([0.2, 24])
    assert lipcheck.profile(model, data=x, until="layers.0#1").slopes == close([0.2, 4])


def test_until_is_not_spoilt_by_a_later_edit_and_takes_outputs_and_nodes():
    model = nn.Sequential(
        linear_of([[-2.0]]), nn.ReLU(inplace=True), Lambda(lambda x: {"a": 3 * x, "b": 4 * x})
    )
    assert lipcheck.profile(model, data=[[1.0], [-1.0]], until="0").slopes == close([2, 2])
    assert lipcheck.profile(model, data=[[-1.0]], until="b").slopes == close([8])
    assert lipcheck.profile(model, data=[[-1.0]]).slopes == close([10])
    assert lipcheck.profile(Lambda(lambda x: 5 * x.tanh()), data=[[0.0]], until="tanh").slopes == close([1])
    with pytest.raises(lipcheck.SettingError, match="no layer or tensor 'c'"):
        lipcheck.profile(model, data=[[1.0]], until="c")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("format", ["module", "onnx"])
def test_units_and_the_identity(format, norm):
    model, x = nested().eval(), torch.randn(3, 14)
    inputs, outputs = torch.rand(2, 14).double() + 0.5
    result = lipcheck.profile(
        saved(model, (x[:1],), format),
        data=x,
        norm=norm,
        minus_identity=0.1,
        input_scale=inputs,
        output_scale=outputs,
    )
    truth = [(each - 0.1 * torch.eye(14)) * inputs / outputs[:, None] for each in jacobians(model, x)]
    assert result.slopes == close(norms(truth, norm))


class Gated(nn.Module):
    def forward(self, x, gate):
        return x * gate


@pytest.mark.parametrize("format", ["module", "onnx"])
def test_several_inputs_and_held_ones(format):
    x, gate = torch.tensor([[3.0], [0.0]]), torch.tensor([[4.0], [2.0]])
    source = saved(Gated(), (x[:1], gate[:1]), format, input_names=["x", "gate"])
    np.savez("d.npz", x=x, gate=gate, y=[0, 1])
    for data in ("d.npz", {"gate": gate, "x": x}):
        assert lipcheck.profile(source, data=data).slopes == close([5, 2])
        assert lipcheck.profile(source, data=data, fix={"gate": 7}).slopes == close([7, 7])
    assert lipcheck.profile(source, data=x, fix={"gate": 7}).slopes == close([7, 7])
    rows = torch.cat([x, gate], 1)
    assert lipcheck.profile(source, data=rows, input_shape=[(1, 1), (1, 1)]).slopes == close([5, 2])
    with pytest.raises(lipcheck.LipcheckError, match="gate"):
        lipcheck.profile(source, data=x)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(30, 4), nn.Embedding(5, 4), random_mlp(4, 9, 3)

    def embedded(self, rows, mask):
        return self.head(rows + self.places(torch.arange(5))) * mask[..., None]

    def forward(self, tokens, mask):
        return self.embedded(self.words(tokens), mask).sum(1)


@pytest.mark.parametrize("format", ["module", "onnx"])
def test_tokens_are_measured_from_their_embeddings_under_their_own_masks(format):
    model, tokens, mask = (
        Reader().eval(),
        torch.randint(30, (3, 5)),
        torch.ones(3, 5, dtype=torch.long).tril(2),
    )
    source = saved(model, (tokens[:1], mask[:1]), format, input_names=["tokens", "mask"])
    result = lipcheck.profile(source, data={"tokens": tokens, "mask": mask})
    model.double()
    truth = [
        true_slopes(lambda rows, own=own: model.embedded(rows, own).sum(1), model.words(row[None]).detach())[
            0
        ]
        for row, own in zip(tokens, mask, strict=True)
    ]
    assert result.slopes == close(truth)
    assert any("'mask' has whole numbers" in each for each in result.assumptions)


def test_one_token_that_is_looked_up_twice_is_one_input():
    twice = Lambda(lambda tokens, table: table(tokens) + table(tokens), nn.Embedding(9, 3))
    apart = Lambda(lambda tokens, table: table(tokens[:, :2]) + table(tokens[:, 2:]), nn.Embedding(9, 3))
    for tokens in (torch.full((2, 4), 8), torch.full((2, 4), 8.0)):
        assert lipcheck.profile(twice, data=tokens).slopes == close([2, 2])
        assert lipcheck.profile(apart, data=tokens).slopes == close([2**0.5] * 2)


def test_whole_numbers_are_plain_values_for_a_model_without_tables():
    for dtype in (torch.uint8, torch.long):
        x = torch.tensor([[1], [3]], dtype=dtype)
        assert lipcheck.profile(Lambda(lambda x: x.float() ** 2), data=x).slopes == close([2, 6])


def test_the_data_is_reshaped_only_where_that_is_harmless(samples):
    x = np.load(samples / "digits.npz")["x"][:3].reshape(3, 8, 8)
    truth = lipcheck.profile(samples / "cnn.onnx", data=x).slopes
    cnn = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten(), nn.Linear(2, 2))
    assert lipcheck.profile(samples / "cnn.onnx", data=x.reshape(3, 64)).slopes == close(truth)
    assert lipcheck.profile(cnn, data=x).input_shapes == {"input": (1, 1, 8, 8)}
    assert lipcheck.profile(nn.Linear(64, 2), data=x).input_shapes == {"input": (1, 64)}
    with pytest.raises(lipcheck.UsageError, match=r"shape \(4, 16\), and the model takes"):
        lipcheck.profile(samples / "cnn.onnx", data=x.reshape(3, 4, 16))
    with pytest.raises(lipcheck.ModelError, match=r"does not run on input of shape \(1, 64\)"):
        lipcheck.profile(cnn, data=x.reshape(3, 64))


def test_weights_alone_need_their_code_and_a_choice_has_no_slope():
    torch.save(random_mlp(3, 4, 2).state_dict(), "w.pt")
    x = torch.randn(3, 3)
    with pytest.raises(lipcheck.ModelError, match="--arch"):
        lipcheck.profile("w.pt", data=x)
    assert lipcheck.profile("w.pt", data=x, arch="chain:relu").slopes == close(
        true_slopes(random_mlp(3, 4, 2), x)
    )
    with pytest.raises(lipcheck.ModelError, match="--until"):
        lipcheck.profile(Lambda(lambda x: x.argmax(1)), data=x)


def test_a_loaded_model_and_a_stored_implicit_one(samples):
    x = np.load(samples / "digits.npz")["x"][:3]
    swapped = lipcheck.implicit(samples / "mlp.onnx", layer="3", output="i.pt")
    truth = lipcheck.profile(lipcheck.load(samples / "mlp.onnx"), data=x).slopes
    assert lipcheck.profile("i.pt", data=x).slopes == close(truth)
    assert lipcheck.profile(swapped.module, data=x).slopes == close(truth)
