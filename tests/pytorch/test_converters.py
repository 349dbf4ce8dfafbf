"""Each operator, in the forms that torch offers, is read as the function that torch computes."""

import itertools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.models import Lambda
from tests.pytorch.recording import assert_read_exactly, graph_of, layer_names, obstacles, points_for, seeded

IMAGE, SIGNAL, VOLUME, ROWS = (1, 4, 7, 6), (1, 4, 9), (1, 2, 4, 5, 3), (3, 6)
INDEX = torch.tensor([2, 0, 2])
MASK = torch.arange(6) % 3 == 0


def weights(x, *shape):
    return torch.arange(math.prod(shape)).double().sin().reshape(shape).float().to(x)


def shaken(layer):
    """Fresh layers have scales of 1 and shifts of 0, which would hide mistakes."""
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


LAYERS = {
    ROWS: [
        "ReLU(True)", "ReLU6()", "LeakyReLU(-1.5)", "PReLU(6)", "RReLU(0.1, 0.5)", "ELU(2.0)", "SELU()",
        "CELU(0.5)", "GELU()", "GELU('tanh')", "SiLU(True)", "Mish()", "Hardswish()", "Hardsigmoid()",
        "Hardtanh(-0.3, 0.8)", "Sigmoid()", "LogSigmoid()", "Tanh()", "Softsign()", "Softplus(2.0)",
        "Softshrink(0.3)", "Tanhshrink()", "Threshold(0.2, 0.2)", "GLU()", "Softmax(0)", "Softmin(1)",
        "LogSoftmax(-1)", "Dropout()", "AlphaDropout()", "Identity()", "Linear(6, 2, bias=False)",
        "BatchNorm1d(6)", "BatchNorm1d(6, track_running_stats=False)", "LayerNorm(6, bias=False)",
        "RMSNorm(6, 1e-3)", "Unflatten(1, (2, 3))", "RNNCell(6, 2)", "RNNCell(6, 2, nonlinearity='relu')",
        "GRUCell(6, 2, bias=False)", "LSTMCell(6, 2)", "LSTM(6, 2)", "Conv1d(3, 2, 2)", "MaxPool1d(2)",
    ],
    SIGNAL: [
        "Conv1d(4, 2, 4, padding='same', dilation=1)", "Conv1d(4, 6, 3, 2, 2, 2, 2, padding_mode='circular')",
        "ConvTranspose1d(4, 2, 3, 2, 1, 1)", "MaxPool1d(3, 2, 1, 2, ceil_mode=True)",
        "AvgPool1d(2, 2, 1, True)", "AdaptiveAvgPool1d(4)", "AdaptiveMaxPool1d(4)",
        "ReflectionPad1d((3, -1))", "CircularPad1d((2, -1))",
        "InstanceNorm1d(4, affine=True, track_running_stats=True)", "Linear(9, 2)", "Fold((4, 4), 2)",
        "Fold((4, 5), 2, dilation=(1, 2), padding=(1, 0), stride=(2, 1))",
        "RNN(9, 3, 2, nonlinearity='relu', dropout=0.5)",
        "GRU(9, 3, 2, batch_first=True, bidirectional=True)",
        "LSTM(9, 3, 2, bias=False, batch_first=True, bidirectional=True)", "LSTM(9, 3, proj_size=2)",
        "TransformerEncoderLayer(9, 3, 5, batch_first=True)",
        "TransformerEncoderLayer(9, 1, 5, activation='gelu', norm_first=True)",
    ],
    IMAGE: [
        "Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2)", "Conv2d(4, 2, 3, padding='valid')",
        "Conv2d(4, 2, (2, 3), padding='same', padding_mode='reflect')",
        "Conv2d(4, 2, 3, padding=2, padding_mode='replicate')",
        "ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), 2, True, 2)", "MaxPool2d(3, 2, 1)",
        "MaxPool2d((2, 3), ceil_mode=True)", "AvgPool2d(3, 2, 1, True, False)", "AvgPool2d(3, 2, 1, True)",
        "AvgPool2d(2, divisor_override=3)", "AdaptiveAvgPool2d(1)", "AdaptiveAvgPool2d((9, None))",
        "AdaptiveMaxPool2d((3, 4))", "BatchNorm2d(4)", "BatchNorm2d(4, affine=False)", "SyncBatchNorm(4)",
        "GroupNorm(2, 4)", "InstanceNorm2d(4, affine=True)", "LayerNorm((7, 6))", "PReLU(4)",
        "LocalResponseNorm(3)", "ZeroPad2d((1, -1, 2, 0))", "ConstantPad2d(1, 3.5)",
        "ReflectionPad2d((1, 2, 3, 0))", "ReplicationPad2d(2)", "CircularPad2d(2)", "PixelShuffle(2)",
        "ChannelShuffle(2)", "Unfold(2, 2, 1, 2)", "Softmax2d()", "Dropout2d()", "Flatten(1, 2)",
        "UpsamplingBilinear2d(scale_factor=2)",
    ],
    VOLUME: [
        "Conv3d(2, 3, 2, padding=1, padding_mode='reflect')", "ConvTranspose3d(2, 1, 2, 2)",
        "MaxPool3d(2, 1)", "AvgPool3d(2, 1, 1, count_include_pad=False)", "AdaptiveAvgPool3d(2)",
        "AdaptiveMaxPool3d(2)", "BatchNorm3d(2)", "ReplicationPad3d(1)",
    ],
}  # fmt: skip

FUNCTIONS = [
    "2 - x / 0.225", "torch.add(x, x[:1], alpha=-2)", "torch.sub(x, 1, alpha=3)", "-x * x[0]", "x * MASK",
    "1 / (2 + x.sigmoid())", "x ** 3", "2 ** x", "x.square()", "x.abs().sqrt()", "x.exp().log1p().log2()",
    "x.sin() + x.cos() + x.erfc() + x.expm1() + x.atan()", "x.clamp(max=0.3)", "x.clip(x[0], x[1])",
    "x.clamp(weights(x, 6), None)", "torch.max(x, -x[0])", "torch.minimum(x, weights(x, 6))",
    "torch.lerp(x, x[0], 0.3)", "torch.addcmul(x, x, x[0], value=2)", "torch.logaddexp(x, x[0])", "x.sum()",
    "x.sum((0, -1), keepdim=True)", "x.mean(0)", "x.max()", "x.min(1).values", "x.amax(0)",
    "x.aminmax(dim=1)", "x.logsumexp(1)", "x.var(1)", "x.var(0, unbiased=False)", "x.std()",
    "torch.std_mean(x, 1)", "torch.var_mean(x, 0, correction=2)", "x.norm()", "x.norm(1, 0)",
    "torch.linalg.norm(x, torch.inf, 1)", "F.normalize(x)", "F.normalize(x, 1.0, 0)",
    "F.cosine_similarity(x, x[:1])", "x.cumsum(1)", "x.cummax(0)[0]", "x.sort(0, True)[0]",
    "x.sort(stable=True)[0]", "x.topk(2, largest=False)[0]", "x.kthvalue(2)[0]", "x[0, 0].topk(1)[0]",
    "x[0, 0].median(0)[0]", "x[0, 0].kthvalue(1)[0]", "x.median()", "x.median(1)[0]", "x.T.reshape(2, -1)",
    "x.mT.contiguous().view(-1)", "x[None].movedim(0, 2)", "x[1:, ::2]", "x[..., -1]", "x[INDEX]",
    "x[:, MASK]", "x[INDEX, INDEX]", "x[[0, 0]]", "x.index_select(1, INDEX)", "x.gather(1, INDEX[None])",
    "x.masked_select(MASK)", "x.masked_fill(MASK, 2.0)", "torch.where(MASK, x, 2 * x[0])",
    "x.masked_fill(MASK, -torch.inf).softmax(1)", "x.roll((1, 2), (0, 1))", "x.flip(1)", "x.repeat(2, 1, 2)",
    "x.repeat_interleave(2, 1)", "x.tril()", "x.diagonal(1)", "x.unfold(1, 3, 2)",
    "x.as_strided((2, 2), (1, 2), 3)", "x.expand(2, -1, -1)", "x.chunk(4, 1)", "x.split([1, 2])",
    "x.unbind(1)", "x.tensor_split(2)", "x.diff()", "torch.cat([x, torch.ones_like(x), x[:0]])",
    "torch.stack([x, x], -1)", "x.double().float()", "x.detach().data", "F.pixel_unshuffle(x[None, :2], 2)",
    "torch.slice_scatter(x, 2 * x[:1], 0, 1, 2)", "x + x.new_ones(6)", "x @ weights(x, 6, 2)",
    "weights(x, 2, 3) @ x", "x @ weights(x, 6)", "x @ x.T", "x[0].dot(x[1])",
    "torch.addmm(weights(x, 2), x, weights(x, 6, 2), beta=2, alpha=3)",
    "torch.bmm(x[:, None], weights(x, 3, 6, 2))",
    "torch.baddbmm(x[:, None, :2], x[:, None], weights(x, 3, 6, 2))",
    "torch.einsum('ab,cbd->ca', x, weights(x, 2, 6, 4))", "torch.tensordot(x, weights(x, 3, 6, 2))",
    "F.linear(x, x, x[:, 0])", "torch.outer(x[0], x[1])", "F.layer_norm(x, (6,), x[0], x[1])",
    "x.norm(3)", "F.mse_loss(x, x.flip(0))", "F.binary_cross_entropy_with_logits(x, x, reduction='sum')",
    "torch.linalg.solve_triangular(weights(x, 2, 3, 3) + 2, x, upper=True)",
    "torch.linalg.solve_triangular(weights(x, 6, 6), x, upper=True, left=False, unitriangular=True)",
    "F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)",
    "F.scaled_dot_product_attention(x.T, x.T, x.T, MASK[None])",
    "F.scaled_dot_product_attention(x, x, x, x[:, :3])",
    "F.scaled_dot_product_attention(x.expand(4, 3, 6), *[torch.stack([x, -x])] * 2, enable_gqa=True)",
]  # fmt: skip


def function(source):
    return Lambda(eval(f"lambda x: {source}"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("shape", "source"), [(shape, each) for shape in LAYERS for each in LAYERS[shape]])
def test_layer(shape, source):
    assert_read_exactly(seeded(lambda: nn.Sequential(shaken(eval(f"nn.{source}")))), shape)


@pytest.mark.parametrize("source", FUNCTIONS)
def test_function(source):
    assert_read_exactly(function(source), ROWS)


def resizes():
    modes = {
        SIGNAL: ["linear"],
        IMAGE: ["bilinear", "bicubic"],
        VOLUME: ["trilinear"],
        (1, 1, 90, 41): ["bicubic"],
    }
    targets = [{"size": 5}, {"size": 1}, {"scale_factor": 2}, {"scale_factor": 1.7}, {"scale_factor": 0.4}]
    for (shape, smooth), target in itertools.product(modes.items(), targets):
        yield from ((shape, {"mode": mode, **target}) for mode in ("nearest", "nearest-exact", "area"))
        for mode, corners in itertools.product(smooth, (False, True)):
            yield shape, {"mode": mode, "align_corners": corners, **target}
            if len(shape) == 4:
                yield shape, {"mode": mode, "align_corners": corners, "antialias": True, **target}


@pytest.mark.parametrize(("shape", "options"), list(resizes()), ids=str)
def test_resize(shape, options):
    assert_read_exactly(Lambda(lambda x: F.interpolate(x, **options)), shape)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("x.sign()", "unbounded"),
        ("x.round()", "unbounded"),
        ("x.argmax(1)", "unbounded"),
        ("x.max(1).indices", "unbounded"),
        ("(x > 0).float()", "unbounded"),
        ("x.long()", "unbounded"),
        ("x // 2", "unbounded"),
        ("torch.div(x, 2, rounding_mode='trunc')", "unbounded"),
        ("F.hardshrink(x)", "unbounded"),
        ("F.threshold(x, 0.1, 20.0)", "unbounded"),
        ("F.softplus(x, threshold=1)", "unbounded"),
        ("torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)", "unbounded"),
        ("x.cumprod(1)", "unsupported"),
        ("x.norm(0.5)", "unsupported"),
        ("x.topk(3, sorted=False)[0].sum()", "unsupported"),
        ("x.gather(1, x.abs().argsort(1))", "unbounded"),
        ("torch.where(x > 1, x, 2 * x)", "unbounded"),
        ("F.scaled_dot_product_attention(x, x, x, x[:, :3] > -9)", "unsupported"),
    ],
)
def test_an_operator_without_a_bound_is_named_and_still_runs(source, status):
    module, (x,) = function(source), points_for(ROWS)
    graph = graph_of(module, ROWS)
    assert status in obstacles(graph).values()
    torch.testing.assert_close(graph.run(x)[0], module(x).double())


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_convolution_includes_its_own_padding_but_not_a_padding_layer(mode):
    conv = nn.Conv2d(4, 2, 3, padding=1, padding_mode=mode)
    (node,) = graph_of(nn.Sequential(conv), IMAGE).nodes
    assert (node.op.geometry.padding_mode, node.op.geometry.padding) == (mode, ((1, 1), (1, 1)))
    apart = graph_of(nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 2, 3)), IMAGE)
    assert [node.op.label for node in apart.nodes] == ["pad", "conv2d"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_rms_norm_takes_the_eps_that_torch_takes(dtype):
    layer = nn.RMSNorm(4).to(dtype)
    x = torch.full((1, 4), 2.0**-13, dtype=dtype)
    (y,) = graph_of(layer, (1, 4)).run(x.double())
    torch.testing.assert_close(y, layer(x).double(), rtol=0.01, atol=0)


@pytest.mark.parametrize("need_weights", [False, True])
def test_every_projection_of_attention_is_a_layer(need_weights):
    packed = nn.MultiheadAttention(6, 2, batch_first=True)
    apart = nn.MultiheadAttention(6, 2, kdim=4, vdim=4, add_bias_kv=True)
    module = Lambda(
        lambda x, a, b: (a(x, x, x, need_weights=need_weights)[0], b(x, x[..., :4], x[..., 2:])[0]),
        packed,
        apart,
    )
    assert layer_names(assert_read_exactly(module, (1, 3, 6))) == [
        "layers.0.in_proj", "layers.0.out_proj",
        "layers.1.q_proj", "layers.1.k_proj", "layers.1.v_proj", "layers.1.out_proj",
    ]  # fmt: skip


def test_a_decomposed_program_is_read():
    with warnings.catch_warnings(action="ignore"):
        module = seeded(
            lambda: nn.Sequential(
                nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), shaken(nn.BatchNorm2d(4)),
                nn.Hardswish(),
                nn.MaxPool2d(2), shaken(nn.GroupNorm(2, 4)), nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Flatten(), nn.Linear(144, 5), nn.Dropout(), shaken(nn.LayerNorm(5)), nn.LogSoftmax(1),
            ).eval()
        )  # fmt: skip
        (x,) = points_for(IMAGE)
        program = torch.export.export(module, (x.float(),)).run_decompositions()
    graph = graph_of(program.module())
    assert (obstacles(graph), layer_names(graph)) == ({}, ["0", "7"])
    torch.testing.assert_close(graph.run(x.float())[0], module(x.float()), rtol=1e-4, atol=1e-4)
