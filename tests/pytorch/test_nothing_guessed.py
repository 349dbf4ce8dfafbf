"""No gate passes on a matrix that is not listed, a value that nobody gave, or the wrong mode."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipcheck
from lipcheck.nn import ConvexQP, Equilibrium, FixedPoint, NeuralODE
from tests.gates import gate, proved
from tests.models import Lambda, conv_of, linear_of

pytestmark = pytest.mark.filterwarnings("ignore")
EYE = torch.eye(2)


class Code(nn.Module):
    """Calls `fn(self, x, state)`. Its parts are attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, x, state=None):
        return self.fn(self, x, state)


def rows(model, **options):
    return {layer.name: layer for layer in proved(model, **options).layers if layer.kind == "linear"}


def norm_of(matrix, norm=2):
    return pytest.approx(torch.linalg.matrix_norm(matrix.detach().double(), norm).item(), rel=1e-3)


def twice(self, x, _):
    return self.rnn(x[:, 1], self.rnn(x[:, 0]))


RECURRENT = {
    "stack": lambda: Code(lambda m, x, _: m.rnn(x)[0], rnn=nn.GRU(2, 3, 2, bidirectional=True)),
    "projection": lambda: Code(lambda m, x, _: m.rnn(x)[0], rnn=nn.LSTM(2, 3, proj_size=2)),
    "cell": lambda: Code(twice, rnn=nn.LSTMCell(2, 3)),
}


@pytest.mark.parametrize("build", RECURRENT.values(), ids=RECURRENT)
def test_every_matrix_of_a_recurrent_layer_has_its_norm_in_a_row(build):
    torch.manual_seed(0)
    model = build().eval()
    found = rows(model, input_shape=(3, 2, 2))
    for weight in (each for each in model.parameters() if each.dim() == 2):
        assert any(row.upper == norm_of(weight) for row in found.values())
    model.rnn.get_parameter(next(n for n, _ in model.rnn.named_parameters() if "hh" in n)).data *= 100
    assert not gate(model, input_shape=(3, 2, 2), max_layer={"rnn": 9})


@pytest.mark.parametrize("size", [3, "steps"])
def test_the_matrices_of_an_exported_lstm_count_in_both_directions(size, tmp_path):
    torch.manual_seed(0)
    model, path = (
        Code(lambda m, x, _: m.rnn(x)[0], rnn=nn.LSTM(2, 2, bidirectional=True)),
        tmp_path / "m.onnx",
    )
    model.rnn.weight_hh_l0_reverse.data *= 100
    axes = {"x": {0: size, 1: "batch"}} if size == "steps" else None
    torch.onnx.export(
        model, (torch.zeros(3, 1, 2),), path, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    assert max(row.upper for row in rows(path).values()) == norm_of(model.rnn.weight_hh_l0_reverse)
    assert not gate(path, max_layer={"rnn": 9})


@pytest.mark.parametrize("norm", [2, 1, float("inf")])
@pytest.mark.parametrize("shape", [(1, 2), None])
def test_an_equilibrium_shows_both_its_matrices(norm, shape):
    torch.manual_seed(0)
    layer = Equilibrium(2, 3, activation="relu")
    layer.feedback.data = torch.randn(3, 3)
    model = nn.Sequential(layer) if shape else nn.Sequential(conv_of([1.0]), layer)
    found = rows(model, input_shape=shape, norm=norm)
    name = str(len(model) - 1)
    assert found[f"{name}.input"].upper == norm_of(layer.input.weight, norm)
    assert found[f"{name}.recurrent_weight"].upper == norm_of(layer.recurrent_weight, norm)


def contracting(gain):
    return Code(lambda m, z, x: m.w(z).tanh() + m.u(x), w=linear_of(EYE / 2), u=linear_of(gain * EYE))


def summed(m, x, _):
    return (x[:, None] * m.w).sum(-1)


HIDDEN = {
    "fixed point": lambda gain: FixedPoint(contracting(gain)),
    "flow": lambda gain: NeuralODE(nn.Sequential(linear_of(gain * EYE), nn.Tanh()), t1=0.01),
    "programme": lambda gain: ConvexQP(gain * EYE),
    "attention": lambda gain: Code(lambda m, x, _: m.a(x, x, x)[0], a=attention(gain)),
    "einsum": lambda gain: Code(lambda m, x, _: torch.einsum("bi,oi->bo", x, m.w), w=gain * EYE),
    "sum of products": lambda gain: Code(summed, w=gain * EYE),
}


def attention(gain):
    layer = nn.MultiheadAttention(2, 1)
    layer.in_proj_weight.data, layer.out_proj.weight.data = torch.cat([EYE, gain * EYE, EYE]), EYE.clone()
    return layer


@pytest.mark.parametrize("build", HIDDEN.values(), ids=HIDDEN)
def test_the_layer_limit_follows_a_matrix_wherever_it_acts(build):
    for gain, passes in ((1, True), (50, False)):
        model = nn.Sequential(linear_of(EYE), build(gain)).eval()
        assert gate(model, input_shape=(1, 2), max_layer=2).passed == passes


UNREADABLE = {
    "bilinear": lambda m, x, _: F.bilinear(x, x, m.w.expand(2, 2, 2)),
    "bilinear, one row": lambda m, x, _: F.bilinear(x[:, :1], x, m.w[None, :1]),
    "gated": lambda m, x, _: x @ (m.w * x.sigmoid()),
    "shifted": lambda m, x, _: F.linear(x, m.w + x.tanh()),
    "picked": lambda m, x, _: x @ torch.stack([m.w, m.w])[x.argmax(1)],
}


@pytest.mark.parametrize("fn", UNREADABLE.values(), ids=UNREADABLE)
def test_a_matrix_whose_use_has_no_bound_is_unproved(fn):
    model = nn.Sequential(linear_of(EYE), Code(fn, w=50 * EYE)).eval()
    assert not gate(model, input_shape=(1, 2), max_layer=2)


def test_a_convolution_inside_a_fixed_point_is_measured_at_its_size():
    f = Code(lambda m, z, x: m.conv(z).relu() + x, conv=conv_of([0.2, 0.2, 0.2], padding=1))
    assert rows(nn.Sequential(FixedPoint(f)), input_shape=(1, 1, 2))["0.f.conv"].upper == pytest.approx(0.4)


def test_a_recurrent_layer_past_the_end_is_not_limited():
    model = Code(lambda m, x, _: m.rnn(m.fc(x))[0], fc=linear_of(EYE), rnn=nn.RNN(2, 2)).eval()
    assert list(rows(model, input_shape=(1, 3, 2), until="fc")) == ["fc"]


HELD = {
    "dense": (lambda m, x, s: m.fc(x) + m.part(s), lambda gain: linear_of(gain * EYE)),
    "matmul": (lambda m, x, s: m.fc(x) + s.tanh() @ m.part, lambda gain: gain * EYE),
    "kernel": (lambda m, x, s: m.fc(x) + m.part(s), lambda gain: conv_of([gain])),
}


@pytest.mark.parametrize(("fn", "part"), HELD.values(), ids=HELD)
@pytest.mark.parametrize("exported", [False, True])
def test_a_layer_that_only_a_held_input_feeds_is_limited(fn, part, exported, tmp_path):
    x, options = (
        torch.zeros(1, 1, 2),
        {"input_shape": {"x": (1, 1, 2), "state": (1, 1, 2)}, "fix": {"state": 0}},
    )
    for gain, passes in ((1.5, True), (50, False)):
        model = Code(fn, fc=linear_of(EYE), part=part(gain)).eval()
        if exported:
            torch.onnx.export(
                model, (x, x + 1), tmp_path / "m.onnx", input_names=["x", "state"], dynamo=False
            )
        assert gate(tmp_path / "m.onnx" if exported else model, max_layer=2, **options).passed == passes


def test_a_held_input_counts_however_it_meets_its_matrix():
    x, parts = torch.zeros(1, 2), {"fc": linear_of(EYE), "big": linear_of(50 * EYE), "w": 50 * EYE}
    number = Code(lambda m, x, t: m.fc(x) + m.big(torch.full((1, 2), t)), **parts)
    assert not gate(number, example_inputs=(x, 3.0), max_layer=2)
    spelt = Code(lambda m, x, state: m.fc(x) + summed(m, state, None), **parts)
    assert not gate(spelt, example_inputs=(x, x), fix={"state": 1}, max_layer=2)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 2), linear_of(EYE)

    def forward(self, ids, attention_mask):
        kept = attention_mask[..., None].float()
        return self.head((self.embed(ids) * kept).sum(1) / kept.sum(1).clamp(min=1))


def test_a_mask_is_free_until_it_is_held():
    model, ones = Pooled().eval(), torch.ones(1, 16, dtype=torch.long)
    for inputs in ({"input_shape": [(1, 16), (1, 16)]}, {"example_inputs": (ones, ones)}):
        report = gate(model, max_bound=0.5, max_layer=2, **inputs)
        assert [check.verdict == "pass" for check in report.checks] == [False, True]
        assert "--fix attention_mask=" in str(report.notices)
        assert gate(model, max_bound=0.26, fix={"attention_mask": 1}, **inputs)
        with pytest.raises(lipcheck.LipcheckError, match="--fix attention_mask="):
            gate(model, max_bound=0.5, input_range=(-0.01, 0.01), **inputs)


def test_a_submodule_is_not_bounded_for_the_one_mask_that_a_branch_gave_it():
    def outer(m, x, _):
        return m.part(x) if (x > -99).all() else m.part(x, 50 * x)

    part = Code(lambda m, x, state: x.relu() if state is None else state)
    assert not gate(Code(outer, part=part).eval(), input_shape=(1, 2), module="part", max_bound=2)


def partly_training():
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(2)).eval()
    model[1].train()
    return model


DIFFERENT = {
    "batch norm": lambda: nn.BatchNorm1d(2),
    "one submodule": partly_training,
    "dropout": lambda: nn.Dropout(1e-9),
    "rrelu": nn.RReLU,
    "instance norm": lambda: nn.InstanceNorm1d(2, track_running_stats=True),
    "own code": lambda: Code(lambda m, x, _: x.clamp(max=1e6) if m.training else x),
    "inside a solver": lambda: FixedPoint(Code(lambda m, z, x: m.drop(z) / 2 + x, drop=nn.Dropout())),
}


@pytest.mark.parametrize("build", DIFFERENT.values(), ids=DIFFERENT)
def test_no_gate_passes_a_module_that_acts_differently_in_training(build):
    model, shape = nn.Sequential(linear_of(EYE), build()), {"input_shape": (1, 2, 2)}
    state, modes = copy.deepcopy(model.state_dict()), [each.training for each in model.modules()]
    with pytest.raises(lipcheck.LipcheckError, match=r"\.eval\(\)"):
        gate(model, max_bound=9, **shape)
    assert modes == [each.training for each in model.modules()]
    assert all(tensor.equal(model.state_dict()[key]) for key, tensor in state.items())
    assert gate(model.eval(), max_bound=9, **shape)


def test_a_module_that_acts_alike_passes_in_training_mode():
    parts = nn.Dropout(0.0), nn.InstanceNorm1d(2), nn.LayerNorm(2), Equilibrium(2, 2, activation="relu")
    blocks = Lambda(
        lambda x, rnn, block: block(rnn(x)[0]), nn.GRU(2, 2), nn.TransformerEncoderLayer(2, 1, 2, 0.0)
    )
    assert gate(nn.Sequential(*parts, blocks), input_shape=(1, 2, 2), max_layer=99)


def test_estimate_reads_a_training_module_in_eval_mode_and_says_so(tmp_path):
    model, proof = nn.Sequential(linear_of(EYE), nn.BatchNorm1d(2)), tmp_path / "proof.npz"
    report = lipcheck.estimate(model, certificate=proof)
    assert report.network.upper == pytest.approx(1, rel=1e-4) and "training mode" in str(report.assumptions)
    with pytest.raises(lipcheck.LipcheckError, match=r"\.eval\(\)"):
        lipcheck.verify(model, certificate=proof)
    with pytest.raises(lipcheck.LipcheckError, match=r"\.eval\(\)"):
        lipcheck.certify(model, data=(EYE, torch.arange(2)), radius=0.1)
    torch.save(model, tmp_path / "m.pt")
    assert lipcheck.verify(tmp_path / "m.pt", certificate=proof)
