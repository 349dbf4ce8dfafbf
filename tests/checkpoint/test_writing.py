import argparse
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import lipcheck
from lipcheck.errors import RewriteError
from lipcheck.formats.checkpoint.scaling import scaled, scaled_module
from tests.checkpoint.helpers import mlp, rewritten, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*")


@pytest.mark.parametrize("legacy", [False, True])
def test_everything_else_is_kept(tmp_path, legacy):
    state = nn.DataParallel(mlp().half()).cpu().state_dict()
    extras = {
        "args": argparse.Namespace(name="é"),
        "best": np.float32(0.5),
        "dtype": np.dtype(">i4"),
        7: (1, {2}),
    }
    payload = {"model": state, "moments": torch.ones(6, 4), "log": np.eye(2), **extras}
    path = saved(tmp_path / "m.pt", payload, _use_new_zipfile_serialization=not legacy)
    output = rewritten(path, {"0.weight": 0.5})
    new = torch.load(output, weights_only=False)
    assert zipfile.is_zipfile(output) != legacy
    assert list(new) == list(payload)
    assert all(new[key] == value and type(new[key]) is type(value) for key, value in extras.items())
    assert type(new["log"]) is np.ndarray and (new["log"] == np.eye(2)).all()
    assert new["model"]._metadata == state._metadata
    torch.testing.assert_close(new["model"], state | {"module.0.weight": state["module.0.weight"] / 2})
    assert torch.equal(new["moments"], payload["moments"])


def test_safetensors_keep_their_metadata(tmp_path):
    state, path = mlp().bfloat16().state_dict(), tmp_path / "m.safetensors"
    save_file(state, path, {"format": "pt"})
    output = rewritten(path, {"2.bias": 4})
    torch.testing.assert_close(load_file(output), dict(state) | {"2.bias": state["2.bias"] * 4})
    assert safe_open(output, "pt").metadata() == {"format": "pt"}


def test_tied_tensors_are_scaled_once_and_stay_tied(tmp_path):
    weight = torch.randn(3, 2)
    path = saved(tmp_path / "m.pt", {"a.weight": weight, "b.weight": weight.T})
    new = torch.load(rewritten(path, {"a.weight": 0.5, "b.weight": 0.5}))
    assert torch.equal(new["a.weight"], weight / 2)
    assert new["a.weight"].data_ptr() == new["b.weight"].data_ptr()
    with pytest.raises(RewriteError, match="shares its memory"):
        rewritten(path, {"a.weight": 0.5, "b.weight": 0.25})
    overlapping = saved(tmp_path / "o.pt", {"a.weight": weight[:2], "b.weight": weight[1:]})
    with pytest.raises(RewriteError, match="shares its memory"):
        rewritten(overlapping, {"a.weight": 0.5, "b.weight": 0.25})


@pytest.mark.parametrize(
    ("dtype", "factor", "message"),
    [(torch.int8, 0.5, "int8"), (torch.float16, 1e6, "overflow"), (torch.float16, 1e-7, "underflow")],
)
def test_a_tensor_is_not_wrecked(dtype, factor, message):
    with pytest.raises(RewriteError, match=message):
        scaled("w", torch.ones(3, dtype=dtype), factor)


WRAPPERS = {
    "plain": lambda layer: layer,
    "old spectral_norm": nn.utils.spectral_norm,
    "old weight_norm": nn.utils.weight_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "new spectral_norm": parametrizations.spectral_norm,
    "new weight_norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_live_module_is_scaled_in_a_copy(wrapper):
    module, x = nn.Sequential(WRAPPERS[wrapper](nn.Linear(4, 3))).eval(), torch.randn(2, 4)
    before = module(x)
    duplicate = scaled_module(module, {"0.weight": 0.5, "0.bias": 0.5})
    duplicate.load_state_dict(duplicate.state_dict(), strict=True)
    torch.testing.assert_close(duplicate.train()(x), before / 2)
    assert torch.equal(module(x), before)


@pytest.mark.parametrize("wrapper", list(WRAPPERS)[:4])
def test_a_pickled_module_is_scaled(tmp_path, wrapper):
    module, x = nn.Sequential(WRAPPERS[wrapper](nn.Linear(4, 3))), torch.randn(2, 4)
    path = saved(tmp_path / "m.pt", {"model": module, "epoch": 2})
    new = torch.load(rewritten(path, {"0.weight": 0.5, "0.bias": 0.5}), weights_only=False)
    assert new["model"].training and new["epoch"] == 2
    torch.testing.assert_close(new["model"](x), module.eval()(x) / 2)


def test_a_baked_constraint_leaves_a_plain_module(tmp_path):
    module = lipcheck.nn.constrain(nn.Sequential(nn.Linear(3, 3)), layer_target=1.0, input_shape=(1, 3))
    new = scaled_module(module, {"0.weight": 0.5})
    new.train()(torch.ones(2, 3))
    assert lipcheck.check(saved(tmp_path / "m.pt", new), max_layer=0.51)
