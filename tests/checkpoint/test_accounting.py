"""Whatever a file of weights holds is counted, is explained, or keeps the gate from passing."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

import lipcheck
from lipcheck.errors import ModelError
from tests.checkpoint.helpers import saved, uppers

EYE, ONES = torch.eye(3), torch.ones(3)
LAYER = {"fc.weight": EYE, "fc.bias": ONES}

UNEXPLAINED = {
    "fc.scale": LAYER | {"fc.scale": torch.tensor(20.0)},
    "fc.gain": LAYER | {"fc.gain": 20.0},
    "fc.s": LAYER | {"fc.s": np.full(3, 20.0)},
    "fc_alpha": LAYER | {"fc_alpha": ONES},
    "fc.mask": LAYER | {"fc.mask": EYE.bool()},
    "fc.quant.absmax": LAYER | {"fc.quant.absmax": ONES},
    "fc.quant.step": {"fc": {"weight": EYE, "quant": {"step": ONES}}},
    "fc.up.weight": LAYER | {"fc.up.weight": EYE + 0},
    "fc.weight_orig": LAYER | {"fc.weight_orig": 9 * EYE},
    "fc.weight_mask": LAYER | {"fc.weight_orig": 9 * EYE, "fc.weight_mask": EYE + 0},
    "fc.weight_g": LAYER | {"fc.weight_g": ONES[:, None] + 0, "fc.weight_v": EYE + 0},
    "fc.weight_u": LAYER | {"fc.weight_orig": EYE + 0, "fc.weight_u": ONES + 0, "fc.weight_v": ONES + 0},
    "fc.bias": {"fc.weight": torch.zeros(2, 3, 4), "fc.bias": torch.ones(2, 1, 4)},
    "rnn.weight_hh_l0_raw": {"rnn.weight_hh_l0": EYE, "rnn.weight_hh_l0_raw": 9 * EYE},
    "scale": {"W1": EYE, "b1": ONES, "scale": ONES + 0},
    "q.base_layer": {"q.base_layer.weight": EYE, "q.lora_A.weight": EYE + 0, "q.lora_B.weight": EYE + 0},
    "mixer.kernel": LAYER | {"mixer.kernel": 9 * EYE},
    "value.kernel": LAYER | {"value.kernel": 9 * ONES[:, None]},
    "experts.w1": LAYER | {"experts.w1": torch.ones(2, 3, 3)},
    "fourier.modes": LAYER | {"fourier.modes": torch.ones(2, 2, 2).cfloat()},
    "conv.filters": LAYER | {"conv.filters": 9 * EYE[None]},
    "pool.W": LAYER | {"pool.W": 9 * EYE[None]},
    "pos_enc.B": LAYER | {"pos_enc.B": 9 * EYE},
    "embed_out": LAYER | {"embed_out": 9 * EYE},
    "mask_head": LAYER | {"mask_head": 9 * EYE},
    "weights.0": {"model": LAYER, "weights": [9 * EYE]},
    "lora_A": {"model": LAYER, "extra": {"lora_A": 9 * EYE, "lora_B": EYE + 0}},
    "head.wide_codes": LAYER | {"head.wide_codes": EYE.long()},
    "head.signs": LAYER | {"head.signs": EYE.bool()},
    "head.nibbles": LAYER | {"head.nibbles": ONES.to(torch.uint8)},
    "router.table3": LAYER | {"router.table3": torch.ones(2, 3, 3)},
    "router.gate": LAYER | {"router.gate": 9 * EYE[None]},
    "mix.bias": {"mix.weight": 9 * EYE, "mix.bias": EYE + 0},
    "head.codes": LAYER | {"head.codes": EYE.to(torch.int8)},
}  # fmt: skip


@pytest.mark.parametrize("name", UNEXPLAINED)
def test_an_unexplained_tensor_leaves_the_limit_unproved_by_name(tmp_path, name):
    report = lipcheck.check(saved(tmp_path / "m.pt", UNEXPLAINED[name]), max_layer=2)
    assert {check.verdict for check in report.checks} - {"pass"} == {"unproved"}
    assert report.network.product is None
    assert any(name in notice and "--arch" in notice for notice in report.notices)


def test_a_layer_without_a_bound_is_not_rescaled(tmp_path):
    path = saved(tmp_path / "m.pt", UNEXPLAINED["fc.scale"])
    with pytest.raises(lipcheck.LipcheckError, match="fc"):
        lipcheck.normalize(path, target=0.5, per_layer=True)
    assert list(tmp_path.iterdir()) == [path]


def test_masks_tables_and_norms_still_pass(tmp_path):
    large = 50 * torch.ones(6, 3)
    state = {
        "wte.weight": large,
        "wpe.weight": 50 * EYE,
        "h.0.attn.bias": torch.ones(1, 1, 6, 6).tril(),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
        "h.0.attn.c_proj.weight": EYE,
        "h.0.attn.attn_mask": torch.full((2, 6, 6), -100.0),
        "h.0.attn.relative_position_index": torch.ones(6, 6, dtype=torch.int64),
        "h.0.rotary_emb.cos_cached": large,
        "pos_encoder.pe": large[:, None],
        "visual.positional_embedding": large,
        "visual.class_embedding": ONES,
        "visual.proj": EYE,
        "h.0.attn.rel_pos_w": large,
        "cls_token": large[None],
        "stem.weight": torch.ones(1, 1, 1, 1),
        **{f"stem.norm.{key}": value for key, value in nn.BatchNorm2d(1).state_dict().items()},
        **{
            f"mha.{key}": value
            for key, value in nn.MultiheadAttention(4, 1, add_bias_kv=True).state_dict().items()
        },
        **{f"lstm.{key}": value for key, value in nn.LSTM(2, 2, bidirectional=True).state_dict().items()},
    }
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / "m.safetensors")
    tables = ["w?e", "*cos_cached", "*positional_embedding", "*rel_pos_w"]
    assert lipcheck.check(tmp_path / "m.safetensors", max_layer=4, table=tables).passed
    with pytest.raises(lipcheck.UsageError, match=r"and 4 more: .*--table"):
        lipcheck.check(tmp_path / "m.safetensors", max_layer=4)


@pytest.mark.parametrize("arch", [None, "chain"])
@pytest.mark.parametrize("name", ["embed", "shared", "input_embedding"])
@pytest.mark.parametrize("shape", [(3, 3), (3, 7)])
def test_a_matrix_that_can_feed_the_next_layer_is_no_table(tmp_path, arch, name, shape):
    path = saved(tmp_path / "m.pt", {f"{name}.weight": 50 * torch.eye(*shape)} | LAYER)
    assert uppers(path, arch=arch)[name] == pytest.approx(50, rel=1e-4)


def test_a_chain_starts_after_a_table_that_its_shape_shows(tmp_path):
    path = saved(tmp_path / "m.pt", {"embed.weight": 50 * torch.ones(10, 3)} | LAYER)
    assert lipcheck.check(path, arch="chain", max_bound=1.01).passed


@pytest.mark.parametrize("key", ["input.std", "temperature", "act.beta", "steps"])
def test_a_chain_refuses_any_tensor_that_it_does_not_count(tmp_path, key):
    with pytest.raises(ModelError, match=key):
        lipcheck.load(saved(tmp_path / "m.pt", LAYER | {key: torch.tensor([7])}), arch="chain")


@pytest.mark.parametrize("order", [1, "inf"])
@pytest.mark.parametrize("shapes", [[(8, 1), (1, 1)], [(1, 1), (1, 8)], [(8, 1)], [(1, 8)]])
def test_a_chain_covers_each_side_that_the_shapes_allow(tmp_path, order, shapes):
    path = saved(tmp_path / "m.pt", {f"{n}.weight": torch.ones(shape) for n, shape in enumerate(shapes)})
    assert lipcheck.estimate(path, arch="chain", norm=order).network.upper >= 8


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_power_vectors_that_fit_neither_axis_bound_both(tmp_path, wrap, kind):
    for seed in range(6):
        torch.manual_seed(seed)
        model = nn.Sequential(wrap(kind(3, 3, 1, bias=False))).double().eval()
        for vector in model.buffers():
            vector.normal_()
        truth = torch.linalg.matrix_norm(model(EYE.double()[:, :, None])[:, :, 0], 2).item()
        (layer,) = lipcheck.estimate(saved(tmp_path / "m.pt", model.state_dict())).layers
        assert (layer.lower or 0) <= truth * (1 + 1e-9) <= layer.upper


def test_a_dense_layer_normalised_along_its_other_axis_is_covered(tmp_path):
    torch.manual_seed(0)
    layer = parametrizations.spectral_norm(nn.Linear(24, 24), dim=1)
    assert uppers(saved(tmp_path / "m.pt", nn.Sequential(layer).state_dict()))["0"] >= 1


def test_matrices_outside_the_state_dicts_count(tmp_path):
    path = saved(tmp_path / "m.pt", {"model": LAYER, "centres": 9 * EYE})
    assert uppers(path) == pytest.approx({"fc": 1, "centres": 9})
    assert list(uppers(path, weights="model")) == list(uppers(path, table="centres")) == ["fc"]


@pytest.mark.parametrize("dim", [0, 1])
def test_stale_vectors_leave_both_axes_of_a_dense_layer(tmp_path, dim):
    layer = nn.utils.spectral_norm(nn.Linear(2, 2, bias=False), dim=dim).eval()
    weight = torch.tensor([[1.0, 9], [0, 1]])
    layer.weight_orig.data = weight.T.clone() if dim == 0 else weight
    layer.weight_u.data, layer.weight_v.data = torch.tensor([0.8, 0.6]), torch.tensor([0.28, 0.96])
    truth = torch.linalg.matrix_norm(layer(torch.eye(2)), 2).item()
    assert uppers(saved(tmp_path / "m.pt", nn.Sequential(layer).state_dict()))["0"] >= truth * (1 - 1e-6)


@pytest.mark.parametrize("order", [1, "inf"])
@pytest.mark.parametrize(
    "state",
    [
        {"W1": torch.ones(8, 1)},
        {"a.weight": torch.ones(8, 1)},
        {"a.weight": torch.ones(8, 1), "b.weight": torch.ones(1, 1)},
    ],
)
def test_the_layer_limit_covers_a_matrix_on_either_side(tmp_path, order, state):
    with pytest.raises(lipcheck.UsageError, match="--side"):
        lipcheck.check(saved(tmp_path / "m.pt", state), norm=order, max_layer=2)


def test_no_tensor_hides_another_of_the_same_name(tmp_path):
    with pytest.raises(ModelError, match="same full name"):
        lipcheck.load(saved(tmp_path / "m.pt", {"fc.weight": 9 * EYE, "fc": {"weight": EYE}}))


NOT_TABLES = {
    "last": {"fc.weight": torch.eye(8, 6), "embedding.weight": 50 * torch.eye(3, 8)},
    "flattened": {"conv.weight": torch.zeros(2, 1, 3, 3), "embedding.weight": 50 * torch.eye(3, 18)},
    "coordinates": {"pos_embed.weight": 50 * torch.eye(6, 3), "fc.weight": torch.eye(8, 6)},
    "an array": LAYER | {"W2": 50 * np.eye(3)},
    "arrays": {"actor": LAYER, "critic": {"fc.weight": 50 * np.eye(3)}},
}


@pytest.mark.parametrize("state", NOT_TABLES.values(), ids=NOT_TABLES)
def test_a_dense_layer_counts_whatever_its_name_and_type(tmp_path, state):
    assert max(uppers(saved(tmp_path / "m.pt", state)).values()) == pytest.approx(50)


@pytest.mark.parametrize(
    "shapes", [{"embed": (3, 8), "fc": (8, 8)}, {"embed": (16, 8), "head": (2, 8), "mid": (8, 16)}]
)
def test_a_chain_without_an_order_drops_no_matrix_that_fits_anywhere(tmp_path, shapes):
    state = {f"{name}.weight": 2 * torch.eye(*shape) for name, shape in shapes.items()}
    save_file(state, path := tmp_path / "m.safetensors")
    assert lipcheck.estimate(path, arch="chain").network.upper == pytest.approx(2 ** len(shapes))


def test_the_alphabet_does_not_tell_how_a_matrix_is_applied(tmp_path):
    save_file({"W_head": torch.ones(1, 8), "W_stem": torch.eye(8, 3)}, path := tmp_path / "m.safetensors")
    assert uppers(path, norm="linf")["W_head"] >= 8
