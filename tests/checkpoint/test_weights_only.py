import argparse
import csv
import hashlib
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import lipcheck
from lipcheck.errors import ModelError, RewriteError
from tests.checkpoint.helpers import mlp, norm, rewritten, saved, uppers

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*")


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_measures(path, model, tolerance=1e-4):
    found = uppers(path)
    assert list(found) == ["0", "2"]
    for name, upper in found.items():
        assert norm(model[int(name)].weight) <= upper <= norm(model[int(name)].weight) * (1 + tolerance)


WRAPPERS = {
    "bare": lambda state: state,
    "data parallel": lambda state: prefixed("module.", state),
    "compiled": lambda state: {"model": prefixed("_orig_mod.module.", state)},
    "namespace": lambda state: {"net": state, "args": argparse.Namespace(lr=0.1, out=Path("runs"))},
    "numpy": lambda state: {"net": state, "best": np.float64(0.9), "step": np.int64(3), "log": np.eye(2)},
    "list": lambda state: {"state_dict": [state]},
    "twice": lambda state: {"last": state, "best": dict(state)},
    "history": lambda state: {"state_dict": state, "losses": defaultdict(list, train=[1.0])},
    "optimiser": lambda state: {"model": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(6, 4)}}}},
}


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_state_dicts(tmp_path, wrapper, legacy):
    payload = WRAPPERS[wrapper](mlp().state_dict())
    assert_measures(saved(tmp_path / "m.pt", payload, _use_new_zipfile_serialization=not legacy), mlp())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_the_content_tells_the_format(tmp_path, dtype, save):
    path, model = tmp_path / "modèle final.ONNX", mlp().to(dtype)
    save(model.state_dict(), path)
    assert_measures(path, model)
    assert lipcheck.load(path).source.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_file_saved_on_cuda(tmp_path):
    path = saved(tmp_path / "m.pt", mlp().state_dict(), _use_new_zipfile_serialization=False)
    on_cuda = path.read_bytes().replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3")
    assert b"cuda:3" in on_cuda
    path.write_bytes(on_cuda)
    assert_measures(path, mlp())


def test_several_state_dicts_are_all_listed(tmp_path):
    path = saved(tmp_path / "gan.pt", {"G": mlp().state_dict(), "D": mlp(1).state_dict()})
    assert list(uppers(path)) == ["G.0", "G.2", "D.0", "D.2"]
    assert "several state dicts (G, D)" in lipcheck.load(path).notices[0]


def test_tables_masks_and_norms_are_not_layers(tmp_path):
    state = {
        "pos_embed": torch.randn(1, 5, 4),
        "W_g": torch.randn(2, 2),
        "W_v": torch.randn(2, 2),
        "wte.weight": torch.randn(9, 4),
        "attn.bias": torch.full((1, 1, 5, 5), -torch.inf),
        "attn.c_attn.weight": torch.randn(4, 12),
        "attn.c_attn.bias": torch.randn(12),
        "patch_embed.proj.weight": torch.randn(4, 3, 2, 2),
        **prefixed("up.", nn.ConvTranspose1d(2, 3, 2).state_dict()),
        **prefixed("ln.", nn.LayerNorm((2, 3)).state_dict()),
        **prefixed("rnn.", nn.RNN(2, 3).state_dict()),
    }
    path = saved(tmp_path / "m.pt", state)
    report = lipcheck.estimate(path, table="wte")
    assert {layer.name: layer.op for layer in report.layers} == {
        "W_g": "linear",
        "W_v": "linear",
        "wte": "embedding",
        "attn.c_attn": "linear",
        "patch_embed.proj": "conv2d",
        "up": "conv_transpose1d",
        "rnn.weight_ih_l0": "linear",
        "rnn.weight_hh_l0": "linear",
    }
    counted = [layer.upper for layer in report.layers if layer.name != "wte"]
    assert report.network.product == pytest.approx(np.prod(counted))
    assert "pos_embed; attn.bias" in report.assumptions[-1]
    row_sum = state["attn.c_attn.weight"].abs().sum(0).max().item()
    assert uppers(path, norm="inf")["attn.c_attn"] == pytest.approx(row_sum)


def pruned(layer, name="weight"):
    return prune.l1_unstructured(layer, name, 0.5)


LAYOUTS = {
    "old spectral_norm": nn.utils.spectral_norm,
    "new spectral_norm": parametrizations.spectral_norm,
    "old weight_norm": nn.utils.weight_norm,
    "old weight_norm, whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "new weight_norm": parametrizations.weight_norm,
    "new weight_norm, dim 1": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "pruned": lambda layer: pruned(pruned(layer), "bias"),
    "pruned weight_norm": lambda layer: prune.identity(parametrizations.weight_norm(layer), "bias"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("make", [lambda: nn.Linear(24, 5), lambda: nn.ConvTranspose1d(24, 24, 2)])
def test_the_effective_weight_is_read_and_scaled(tmp_path, layout, make):
    def build():
        return nn.Sequential(LAYOUTS[layout](make())).double()

    model, x = build(), torch.randn(2, 24, 24).double()
    for _ in range(3):
        model(x)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(3).add_(0.001)
    before = model.eval()(x)
    path = saved(tmp_path / "m.pt", model.state_dict())
    (layer,) = lipcheck.load(path).layers
    assert layer.name == "0"
    torch.testing.assert_close(layer.read(), model[0].weight)

    if "spectral_norm" in layout:
        with pytest.raises(RewriteError, match="would undo"):
            rewritten(path, dict.fromkeys(layer.sources, 0.25))
        return
    fresh = build().eval()
    fresh.load_state_dict(torch.load(rewritten(path, dict.fromkeys(layer.sources, 0.25))), strict=True)
    torch.testing.assert_close(fresh(x), before / 4)


def test_a_weight_that_training_computes_afresh_is_not_rescaled(tmp_path):
    state = {"weight_orig": 4 * torch.eye(2), "weight_u": torch.tensor([1.0, 0.0]), "weight": torch.eye(2)}
    with pytest.raises(RewriteError, match="would undo"):
        rewritten(saved(tmp_path / "m.pt", state), {"weight": 0.5})


def test_stale_power_vectors_count_as_stored(tmp_path):
    vector = torch.tensor([0.0, 1.0])
    state = {
        "weight_orig": torch.diag(torch.tensor([4.0, 2.0])),
        "weight_u": vector,
        "weight_v": vector.clone(),
    }
    (layer,) = lipcheck.estimate(saved(tmp_path / "m.pt", prefixed("fc.", state))).layers
    assert 1.9999 < layer.lower <= 2 <= layer.upper < 2.0001


def test_an_unknown_parametrization_is_not_taken_for_the_weight(tmp_path):
    state = parametrizations.orthogonal(nn.Linear(3, 3)).state_dict()
    with pytest.raises(ModelError, match=r"fc.weight.*parametrization.*--arch"):
        lipcheck.load(saved(tmp_path / "m.pt", prefixed("fc.", state)))


def test_a_stable_baselines_zip_keeps_its_other_members(tmp_path):
    path = tmp_path / "ppo.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", '{"policy_class": {":serialized:": "never decoded"}}')
        archive.write(saved(tmp_path / "policy.pth", mlp().state_dict()), "policy.pth")
    assert_measures(path, mlp())
    new = rewritten(path, {"0.weight": 0.5})
    assert uppers(new)["0"] == pytest.approx(uppers(path)["0"] / 2, rel=1e-4)
    assert zipfile.ZipFile(new).read("data") == zipfile.ZipFile(path).read("data")


def test_a_pickled_optimiser_is_skipped_and_written_only_under_trust(tmp_path):
    model, optimiser = mlp(), object.__new__(torch.optim.SGD)
    vars(optimiser).update(defaults={}, state=defaultdict(dict), param_groups=[])
    path = saved(tmp_path / "m.pt", {"model": model.state_dict(), "optimizer": optimiser})
    assert_measures(path, model)
    with pytest.raises(RewriteError, match=r"torch.optim.*--trust"):
        rewritten(path, {"0.weight": 0.5})


def test_the_corpus(corpus):
    with (corpus / "INDEX.tsv").open() as index:
        rows = [row for row in csv.DictReader(index, delimiter="\t") if row["expect"] == "weights-only"]
    models = {row["file"]: lipcheck.load(corpus / row["file"]) for row in rows}
    assert all(model.graph is None and len(model.layers) >= 4 for model in models.values())
    lander = lipcheck.estimate(models["neural_lander_lip16.pth"])
    assert lander.network.product == pytest.approx(15.8747, rel=1e-4)
    denoiser = uppers(models["pnp_realsn_simplecnn.pth"], padding="zeros")
    assert all(1.003 < upper < 1.02 for upper in denoiser.values())
