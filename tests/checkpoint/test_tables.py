"""A name does not take a matrix out of the layer limit unseen."""

import json
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import lipcheck
from lipcheck.errors import ModelError
from tests.checkpoint.helpers import norm, saved, uppers

LAYER = {"fc.weight": torch.eye(3), "fc.bias": torch.ones(3)}
BIG = 50 * torch.eye(7, 5)
ANGLES = torch.outer(torch.arange(6.0), torch.tensor([1, 0.1, 0.01]))


@pytest.mark.parametrize(
    "name", ["freqs", "grid", "emb_matrix", "W_emb", "to_bias", "mask", "cos", "pos_enc.freqs", "pos_matrix"]
)
def test_a_vague_name_does_not_exempt_a_matrix(tmp_path, name):
    state = {"fc.weight": torch.eye(3), name if "." in name else f"net.{name}": BIG}
    with pytest.raises(lipcheck.UsageError, match=f"--table {list(state)[1]}"):
        lipcheck.check(saved(tmp_path / "m.pt", state), max_layer=2)


def test_an_array_named_as_a_table_is_a_layer(tmp_path):
    np.savez(path := tmp_path / "m.npz", embed=BIG.numpy(), w1=np.eye(3))
    assert uppers(path)["embed"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("rope.freqs", ANGLES),
        ("stft.cos", torch.ones(9, 9)),
        ("attn.relative_position_bias_table", BIG),
        ("positional_embedding", BIG),
        ("latents", BIG),
        ("pool.query", 50 * torch.ones(1, 3)),
    ],
)
def test_a_bare_matrix_counts_as_a_layer_until_it_is_called_a_table(tmp_path, name, matrix):
    path = saved(tmp_path / "m.pt", LAYER | {name: matrix})
    assert uppers(path)[name] == pytest.approx(norm(matrix), rel=1e-4)
    assert lipcheck.check(path, max_layer=2, table=name).passed
    with pytest.raises(ModelError, match="--table"):
        lipcheck.load(path, arch="chain")
    for arch in ("chain", "chain:relu"):
        assert lipcheck.check(path, arch=arch, max_bound=2, table=name).passed


def test_masks_and_tables_that_broadcast_pass_and_each_is_named_as_an_assumption(tmp_path):
    tables = {
        "causal_mask": torch.full((6, 6), -torch.inf).triu(1),
        "attn.mask": torch.ones(6, 6).tril(),
        "pos_embed": BIG[None],
    }
    report = lipcheck.check(saved(tmp_path / "m.pt", LAYER | tables), max_layer=2)
    assert report.passed
    assert all(name in " ".join(report.assumptions) for name in tables)


@pytest.mark.parametrize(
    ("save", "shapes", "is_table"),
    [
        (torch.save, {"wte": (10, 4), "fc": (4, 4)}, True),
        (save_file, {"wte": (10, 4), "fc": (3, 4)}, False),
        (torch.save, {"action_embed": (16, 4), "fc": (3, 12 + 16)}, False),
        (torch.save, {"fc": (4, 4), "word_embedding": (10, 4)}, False),
        (torch.save, {"token_embedding": (10, 4), "fc": (3, 10)}, False),
        (torch.save, {"wpe": (4, 4), "fc": (3, 4)}, False),
        (torch.save, {"wte": (10, 4), "fc": (3, 5)}, False),
    ],
)
def test_a_table_is_one_only_if_no_dense_layer_fits_its_place(tmp_path, save, shapes, is_table):
    state = {f"{name}.weight": torch.eye(*s) * (1 if name == "fc" else 50) for name, s in shapes.items()}
    save(state, path := tmp_path / "m")
    with nullcontext() if is_table else pytest.raises(lipcheck.UsageError, match="--table"):
        assert lipcheck.check(path, max_layer=2).passed
    assert lipcheck.check(path, max_bound=2, arch="chain").passed == is_table
    assert lipcheck.check(path, max_layer=2, table=[*shapes.keys() - {"fc"}]).passed


def test_a_table_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(lipcheck.UsageError, match=r"wte matches no tensor.*fc.weight"):
        lipcheck.load(saved(tmp_path / "m.pt", LAYER), table="wte")


@pytest.mark.parametrize("arch", [None, "chain"])
def test_an_unnamed_vector_may_be_a_scale(tmp_path, arch):
    np.savez(path := tmp_path / "m.npz", np.eye(2, 3), np.full(2, 50.0))
    with suppress(ModelError):
        assert not lipcheck.check(path, arch=arch, max_layer=2).passed
    assert lipcheck.check(path, arch=arch, max_layer=2, side="Wx").passed
    np.savez(path, np.eye(2, 3), np.full(2, 0.5))
    assert lipcheck.check(path, arch=arch, max_layer=2).passed


def test_an_unnamed_vector_that_fits_no_side_is_no_bias(tmp_path):
    np.savez(path := tmp_path / "m.npz", np.eye(3), np.full(1, 50.0))
    assert not lipcheck.check(path, max_layer=2).passed


def language_model(folder, architecture, stored=None, **config):
    folder.mkdir()
    state = {
        "wte.weight": 50 * torch.eye(7, 3),
        "wpe.weight": 90 * torch.eye(7, 3),
        **LAYER,
        **(stored or {}),
    }
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"architectures": [architecture], "vocab_size": 7} | config)
    )
    return folder


@pytest.mark.parametrize(
    ("architecture", "config", "head", "expected"),
    [
        ("GPT2LMHeadModel", {}, None, [1, 50]),
        ("BertForMaskedLM", {"tie_word_embeddings": True, "vocab_size": 5}, None, [1, 50, 90]),
        ("GemmaForCausalLM", {"tie_word_embeddings": True}, 50, [1, 50]),
        ("GemmaForCausalLM", {"tie_word_embeddings": True}, 2, [1, 2, 50]),
        ("LlamaForCausalLM", {"tie_word_embeddings": False}, 2, [1, 2]),
        ("LlamaModel", {"tie_word_embeddings": False}, None, [1]),
        ("Own", {}, None, [1, 50]),
        ("Own", {}, 2, [1, 2, 50]),
        ("Own", {"tie_word_embeddings": False, "tie_embeddings": True}, None, [1, 50]),
        ("Own", {"tie_word_embeddings": False, "text_config": {"vocab_size": 7}}, None, [1, 50]),
        ("Own", {"tie_word_embeddings": False, "a": {"b": {"tie_word_embeddings": True}}}, None, [1, 50]),
        ("GPT2Model", {"model_type": "gpt2", "tie_word_embeddings": True}, None, [1, 50]),
        ("XLMModel", {"model_type": "xlm"}, None, [1]),
        ("XLMModel", {"model_type": "xlm", "auto_map": {}}, None, [1, 50]),
        ("BertForSequenceClassification", {"model_type": "bert"}, None, [1]),
    ],
)
def test_a_table_that_is_also_the_output_layer_counts(tmp_path, architecture, config, head, expected):
    stored = head and {"lm_head.weight": head * torch.eye(7, 3)}
    folder = language_model(tmp_path / "m", architecture, stored, **config)
    assert sorted(uppers(folder).values()) == pytest.approx(expected, rel=1e-4)


def test_a_tied_output_layer_is_rescaled_and_is_no_chain(tmp_path):
    folder = language_model(tmp_path / "m", "GPT2LMHeadModel")
    assert not lipcheck.check(folder, max_layer=2).passed
    lipcheck.normalize(folder, target=2, per_layer=True, output=tmp_path / "out")
    assert uppers(tmp_path / "out")["lm_head"] == pytest.approx(2, rel=1e-2)
    with pytest.raises(ModelError, match="output layer"):
        lipcheck.load(folder, arch="chain")


@pytest.mark.parametrize("name", ["model.safetensors", "index.json", "pytorch_model.bin"])
def test_a_named_file_is_read_with_the_config_beside_it(tmp_path, name):
    folder = language_model(tmp_path / "m", "Own")
    (folder / "index.json").write_text(json.dumps({"weight_map": {"fc.weight": "model.safetensors"}}))
    torch.save({"wte.weight": 50 * torch.eye(7, 3)} | LAYER, folder / "pytorch_model.bin")
    assert uppers(folder / name) == pytest.approx({"fc": 1, "lm_head": 50})
    assert list(uppers(folder / name, table="wte")) == ["fc"]
    result = lipcheck.normalize(folder / name, target=2, per_layer=True, dry_run=True)
    assert max(layer.upper for layer in result.after.layers if layer.kind == "linear") <= 2


def test_the_digest_of_a_folder_covers_the_config_that_decides_its_layers(tmp_path):
    folders = [language_model(tmp_path / str(tie), "Own", tie_word_embeddings=tie) for tie in (True, False)]
    assert len({lipcheck.load(folder).source.sha256 for folder in folders}) == 2


def test_another_program_s_config_is_no_obstacle(tmp_path):
    path = saved(tmp_path / "m.pt", {"wte.weight": 50 * torch.eye(7, 3)} | LAYER)
    for text in ("// no JSON", '{"port": 80}'):
        (tmp_path / "config.json").write_text(text)
        assert lipcheck.check(path, max_layer=2).passed


def test_another_program_s_config_shows_no_table(tmp_path):
    """Nor would it tell of the head that safetensors has dropped."""
    save_file({"wte.weight": 50 * torch.eye(7, 3)} | LAYER, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"n_ctx": 7}')
    with pytest.raises(lipcheck.UsageError, match="--table"):
        lipcheck.check(tmp_path, max_layer=2)


def test_a_head_that_safetensors_stores_as_its_table_counts_and_is_rescaled(tmp_path):
    model = nn.ModuleDict({"embedding": nn.Embedding(7, 5), "fc": nn.Linear(5, 7)})
    model.fc.weight = model.embedding.weight = nn.Parameter(BIG.clone())
    save_model(model, path := tmp_path / "m.safetensors")
    assert not lipcheck.check(path, max_layer={"f*": 2}, table="embedding").passed
    new = lipcheck.normalize(path, target=2, per_layer=True, table="embedding").output
    assert lipcheck.check(new, max_layer=2).passed
