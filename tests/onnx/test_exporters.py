"""What PyTorch's two exporters write gives the bound and the layer names of the module itself."""

import pytest
import torch
from torch import nn

import lipcheck

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same", groups=2), nn.BatchNorm2d(4), nn.SiLU())
        self.up = nn.ConvTranspose2d(4, 2, 2, stride=2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = nn.functional.hardswish(self.stem((x - 0.5) / 0.225))
        x = nn.functional.max_pool2d(x + self.body(x), 3, 2, 1)
        x = nn.functional.interpolate(self.up(x), scale_factor=2.0, mode="bilinear")
        x = nn.functional.avg_pool2d(x, 6)
        return self.head(x.view(x.size(0), -1)).log_softmax(1)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wide, self.narrow = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(4, 4)

    def forward(self, x):
        first, second = nn.functional.gelu(self.wide(self.norm(x))).chunk(2, -1)
        return (x + self.narrow(first - second)).mean(1)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(4, 2, batch_first=True), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x):
        heads = self.qkv(x).unsqueeze(1).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(*heads, is_causal=True)


SHAPES = {Block: (1, 2, 6, 6), Mixer: (1, 3, 4), Reader: (1, 3, 3), Attention: (1, 3, 4)}
EXPORTS = [
    *((kind, False, 17) for kind in SHAPES),
    (Block, False, 11),
    (Mixer, False, 9),
    (Mixer, False, 20),
    *(pytest.param(kind, True, opset, marks=pytest.mark.slow) for kind in SHAPES for opset in (None, 23)),
]


@pytest.mark.parametrize(("kind", "dynamo", "opset"), EXPORTS)
def test_an_export_matches_its_module(kind, dynamo, opset, tmp_path):
    torch.manual_seed(0)
    module, x, path = kind().eval(), torch.randn(SHAPES[kind]), tmp_path / "model.onnx"
    open_batch = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    example = (torch.cat([x, x]),)
    torch.onnx.export(
        module,
        example,
        path,
        input_names=["x"],
        dynamo=dynamo,
        opset_version=opset,
        verbose=False,
        **open_batch,
    )
    torch.testing.assert_close(lipcheck.load(path).to_module()(x), module(x), rtol=1e-4, atol=1e-5)
    options = {"input_range": (-1, 1) if kind is Attention else None}
    ours, theirs = (
        lipcheck.estimate(path, **options),
        lipcheck.estimate(module, input_shape=x.shape, **options),
    )
    assert ours.network.status == "certified" and not ours.assumptions
    assert theirs.network.lower <= ours.network.upper <= 1.5 * theirs.network.upper
    linear = [[layer for layer in report.layers if layer.kind == "linear"] for report in (ours, theirs)]
    names = [{layer.name for layer in layers if not layer.inside} for layers in linear]
    inner = [sorted(layer.upper for layer in layers if layer.inside) for layers in linear]
    assert names[0] == names[1] and inner[0] == pytest.approx(inner[1], rel=1e-3)


@pytest.mark.slow
def test_a_published_token_model():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    report = lipcheck.estimate(path, input_shape={"input_ids": (1, 8)}, fix={"attention_mask": 1})
    layers = [layer for layer in report.layers if layer.kind == "linear"]
    assert len(layers) == 36 and all(0 < layer.lower <= layer.upper < 100 for layer in layers)
    assert layers[0].name.startswith("encoder.layer.0.attention.self.")
    assert any("embeddings" in assumption for assumption in report.assumptions)
    assert not any("onnxruntime" in assumption for assumption in report.assumptions)
