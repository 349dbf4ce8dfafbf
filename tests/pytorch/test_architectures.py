"""Real architectures are recorded with a rule for every node and with every layer listed."""

import math

import pytest
from torch import nn

import lipcheck
from tests.pytorch.architectures import UNet, assert_certified_with_every_layer
from tests.pytorch.recording import assert_read_exactly, seeded


def test_a_u_net_is_certified():
    module, shape = seeded(lambda: UNet(1)), (1, 3, 5, 4)
    assert_read_exactly(module, shape)
    assert_certified_with_every_layer(lipcheck.estimate(module, input_shape=shape), module)


def test_attention_on_free_inputs_is_the_obstacle_and_a_range_lifts_it():
    module = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 3, batch_first=True))
    report = lipcheck.estimate(module, input_shape=(1, 3, 4))
    assert report.network.upper == math.inf
    assert all(reason.startswith("self_attn") and "attention" in reason for reason in report.network.reasons)
    assert sum(layer.kind == "linear" for layer in report.layers) == 4
    assert lipcheck.estimate(module, input_shape=(1, 3, 4), input_range=(-1, 1)).network.status == "certified"


TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "options", "shapes"),
    [
        ("vit", {"image_size": 8, "patch_size": 4}, [(1, 3, 8, 8)]),
        ("bert", {"vocab_size": 9}, [(1, 5)]),
        ("roberta", {"vocab_size": 9}, [(1, 5)]),
        ("bert", {"vocab_size": 9}, [(1, 5), (1, 5), (1, 5)]),
    ],
)
def test_small_transformers(kind, options, shapes, attention):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(kind, **TINY, **options)
    module = AutoModel.from_config(config, attn_implementation=attention)
    model = lipcheck.load(module, input_shape=shapes, fix={"attention_mask": 1} if shapes[1:] else None)
    assert {"last_hidden_state", "pooler_output"} <= set(model.graph.names)
    report = lipcheck.estimate(model)
    assert_certified_with_every_layer(report, module)
    assert any("attention" in notice for notice in report.notices)
