"""A stored matrix that multiplies is under the limit on layers, in both formats. Tables and gains are not."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lipcheck.errors import UsageError
from lipcheck.measurement.models import open_model
from lipcheck.options.settings import Settings
from tests.gates import gate
from tests.models import Lambda, conv_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
MATRIX = 50 + torch.arange(24.0).reshape(6, 4).sin()


class Holding(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.fc, self.W = fn, nn.Linear(4, 4), nn.Parameter(MATRIX.clone())

    def forward(self, x):
        return self.fn(self.fc(x), self.W, self.fc)


def hidden_rows(fn, shape, route, tmp_path):
    """Whether each row that is no node of the graph would fail a limit of 5."""
    model, options = Holding(fn).eval(), {"input_shape": shape}
    if route != "module":
        axes = {"x": {len(shape) - 1: "width"}} if route == "open" else None
        path, options = tmp_path / "model.onnx", {}
        torch.onnx.export(
            model, (torch.ones(shape),), path, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
        model = path
    read = open_model(model, Settings.of(**options))
    layers = read.graph.unplaced if read.graph else read.layers
    return [bool(each.obstacle) or torch.linalg.matrix_norm(each.read(), 2) > 5 for each in layers]


def attend(query, key, value):
    return (query @ key.transpose(-1, -2)).softmax(-1) @ value


def rotated(h, W):
    return h * W.cos() + torch.cat([-h[..., 2:], h[..., :2]], -1) * W.sin()


LAYERS = {
    "einsum": lambda h, W, _: torch.einsum("bi,oi,bi->bo", h, W, h),
    "repeated": lambda h, W, _: (h.repeat(6, 1) * W).tanh(),
    "pooled": lambda h, W, _: F.avg_pool1d(h[:, None] * W, 4),
    "memory": lambda h, W, _: attend(h, torch.cat([W, h]), torch.cat([W, h])),
    "masked by the input": lambda h, W, _: h @ W.masked_fill(h > 0, 0).T,
    "shifted and bent": lambda h, W, _: h[:, None] @ (W[None] + h).tanh().transpose(1, 2),
    "shifted and summed": lambda h, W, _: (h * (W + h.tanh())).sum(-1),
    "rows": lambda h, W, _: torch.stack([(h * W[i]).sum(-1) for i in range(6)]),
    "columns": lambda h, W, _: sum(h[:, i : i + 1] * W[:, i] for i in range(4)),
}
IN_TORCH = {
    "kron": lambda h, W, _: torch.kron(h, W),
    "bag": lambda h, W, _: F.embedding_bag(torch.arange(4)[None], W, per_sample_weights=h, mode="sum"),
    "clamped": lambda h, W, _: h @ torch.maximum(h, W).T,
    "dots": lambda h, W, _: torch.stack([h @ row for row in W]),
}
ORDINARY = {
    "positions": lambda h, W, fc: attend(*[fc(h + W)] * 3),
    "tokens": lambda h, W, _: attend(*[F.layer_norm(torch.cat([W[None], h], 1), (4,))] * 3),
    "relative bias": lambda h, W, _: (h @ h.transpose(1, 2) + W @ W.T).softmax(-1) @ h,
    "rotary": lambda h, W, fc: attend(rotated(h, W), rotated(fc(h), W), h),
    "gain": lambda h, W, _: F.layer_norm(h, (6, 4), W, W).relu().mean(1),
    "channels": lambda h, W, fc: h + W[0] * fc(h + W[1] * (h - W[2])),
}
ROUTES = ["module", "onnx", "open"]


@pytest.mark.parametrize(
    ("kind", "route"), [*product(LAYERS, ROUTES[::2]), ("einsum", "onnx"), ("memory", "onnx")]
)
def test_a_matrix_that_multiplies_has_a_row(kind, route, tmp_path):
    assert any(hidden_rows(LAYERS[kind], (1, 4), route, tmp_path))


@pytest.mark.parametrize("kind", IN_TORCH)
def test_a_matrix_in_one_of_torchs_own_products_has_a_row(kind, tmp_path):
    assert any(hidden_rows(IN_TORCH[kind], (1, 4), "module", tmp_path))


@pytest.mark.parametrize(("kind", "route"), [*product(ORDINARY, ROUTES[::2]), ("rotary", "onnx")])
def test_tables_and_gains_have_none(kind, route, tmp_path):
    assert not any(hidden_rows(ORDINARY[kind], (1, 6, 4), route, tmp_path))


def failed(model, **options):
    return [check.layer for check in gate(model, max_layer=5, **options).checks if check.verdict != "pass"]


@pytest.mark.parametrize("held", [MATRIX, [MATRIX]], ids=["bare", "listed"])
def test_without_a_shape_a_plain_attribute_may_be_a_layer(held):
    model = Lambda(lambda x, conv: conv(x), conv_of([1.0])).eval()
    model.W = held
    assert [name[0] for name in failed(model)] == ["W"]


def test_a_plain_attribute_may_be_a_layer_on_another_branch():
    model = Lambda(lambda x, fc: fc(x) if x.sum() < 1e9 else x @ model.W.T, nn.Linear(4, 4)).eval()
    model.W = MATRIX
    assert failed(model, input_shape=(1, 4)) == ["W"]


def test_without_a_shape_a_table_that_code_can_reach_may_be_a_head():
    layers = nn.Embedding.from_pretrained(MATRIX), nn.Linear(4, 4)
    model = Lambda(lambda x, table, fc: fc(table(x)) @ table.weight.T, *layers).eval()
    with pytest.raises(UsageError, match=r"--table layers\.0"):
        failed(model)
    assert not failed(model, table="layers.0")
    assert not failed(nn.Sequential(*layers).eval())


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (lambda x, w: x @ w.T, []),
        (lambda x, w: x @ (50 * w).T, ["1"]),
        (lambda x, w: x @ w.T + x @ (50 * w).T, ["1"]),
    ],
)
def test_without_a_shape_a_custom_layer_must_apply_its_weight_as_stored(fn, names):
    layer = Lambda(lambda x: fn(x, layer.weight))
    layer.weight = nn.Parameter(MATRIX / 500)
    assert failed(nn.Sequential(conv_of([1.0]), layer).eval()) == names
