"""New values for stored tensors, as training hands them over."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import lipcheck
from lipcheck.errors import RewriteError
from lipcheck.formats.checkpoint.scaling import scaled_module
from tests.checkpoint.helpers import mlp, rewritten, saved

WRAPPERS = {
    "plain": lambda layer: layer,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
VALUE = torch.linspace(-1, 2, 24, dtype=torch.float64).reshape(6, 4).sin()


def wrapped(kind):
    model = mlp()
    WRAPPERS[kind](model[0])
    return model.eval()


def weight_of(model):
    return (model[0](torch.eye(4)) - model[0].bias).T.detach().double()


@pytest.mark.parametrize("kind", [kind for kind in WRAPPERS if "spectral_norm" not in kind])
def test_a_state_dict_takes_a_new_value_and_still_loads(kind, tmp_path):
    path = saved(tmp_path / "w.pt", wrapped(kind).state_dict())
    model = wrapped(kind)
    model.load_state_dict(torch.load(rewritten(path, {"0.weight": VALUE, "2.weight": 0.5})))
    torch.testing.assert_close(weight_of(model), VALUE, atol=1e-5, rtol=0)
    assert torch.equal(model[2].weight, mlp()[2].weight / 2)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_module_shows_its_weight_and_a_copy_takes_a_new_one(kind):
    model = wrapped(kind)
    before = weight_of(model)
    torch.testing.assert_close(lipcheck.load(model).stored("0.weight").double(), before, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(weight_of(scaled_module(model, {"0.weight": VALUE})), VALUE, atol=1e-5, rtol=0)
    assert torch.equal(weight_of(model), before)


def test_a_value_keeps_the_stored_dtype(tmp_path):
    save_file(mlp().half().state_dict(), path := tmp_path / "w.safetensors")
    stored = lipcheck.load(rewritten(path, {"0.weight": VALUE})).stored("0.weight")
    assert torch.equal(stored, VALUE.half())
    for value in (VALUE * 1e9, VALUE.T, VALUE * torch.nan):
        with pytest.raises(RewriteError, match=r"0\.weight"):
            rewritten(path, {"0.weight": value})


@pytest.mark.parametrize("name", ["a.weight", "b.weight"])
def test_a_tied_transpose_follows_the_value(name, tmp_path):
    weight, value = torch.eye(4), VALUE[:4].float()
    path = saved(tmp_path / "w.pt", {"a.weight": weight, "b.weight": weight.T})
    state = torch.load(rewritten(path, {name: value}))
    assert torch.equal(state[name], value)
    assert torch.equal(state["a.weight"], state["b.weight"].T)
