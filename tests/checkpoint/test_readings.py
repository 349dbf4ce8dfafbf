"""Where a file of weights has several readings, a gate passes under all of them or asks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lipcheck
from lipcheck.errors import ModelError, UsageError
from tests.checkpoint.helpers import mlp, norm, saved, uppers

MLP = "tests.checkpoint.helpers:mlp"
EYE = torch.eye(3)
FLOAT8 = {"fc.weight": EYE.to(torch.float8_e4m3fn), "fc.bias": torch.ones(3)}


@pytest.mark.parametrize(
    ("kind", "taps", "size", "geometry"),
    [
        (nn.Conv1d, 3, (3,), {"padding": 2, "padding_mode": "reflect"}),
        (nn.Conv1d, 7, (9,), {"padding": 6, "padding_mode": "replicate"}),
        (nn.Conv1d, 2, (2,), {"padding": 2, "padding_mode": "circular"}),
        (nn.Conv2d, 3, (5, 5), {"padding": 2, "dilation": 2, "padding_mode": "replicate"}),
        (nn.Conv2d, (1, 5), (2, 4), {"padding": (0, 2), "padding_mode": "replicate"}),
        (nn.Conv3d, 3, (3, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
    ],
)
def test_a_kernel_is_bounded_for_each_padding(tmp_path, kind, taps, size, geometry):
    conv = kind(1, 1, taps, bias=False, **geometry).double()
    conv.weight.data.zero_().view(-1)[0] = 1
    x = torch.zeros(1, 1, *size, dtype=torch.float64)
    jacobian = torch.func.jacrev(conv)(x).detach().reshape(-1, x.numel())
    path = saved(tmp_path / "m.pt", nn.Sequential(conv).state_dict())
    assert norm(jacobian) > 1.4
    for order in (2, 1, torch.inf):
        truth = torch.linalg.matrix_norm(jacobian, order).item() * (1 - 1e-12)
        assert lipcheck.estimate(path, norm=order).layers[0].worst_upper >= truth
        if truth > 1.1:
            with pytest.raises(lipcheck.UsageError, match="--padding"):
                lipcheck.check(path, norm=order, max_layer=0.99 * truth)
        assert lipcheck.estimate(path, norm=order, arch="chain").network.upper >= truth
    if (mode := geometry["padding_mode"]) != "circular":
        assert uppers(path, padding=mode)["0"] >= norm(jacobian) * (1 - 1e-12)
    assert uppers(path, padding="zeros")["0"] == pytest.approx(1, rel=1e-2)


def test_a_matrix_takes_no_side_from_one_of_another_name(tmp_path):
    column = torch.zeros(4, 4).index_fill(1, torch.tensor(0), 1.0)
    state = {"in_proj_weight": torch.eye(12, 4), "in_proj_bias": torch.zeros(12), "text_projection": column}
    with pytest.raises(UsageError, match="--side"):
        lipcheck.check(saved(tmp_path / "m.pt", state), max_layer=2, norm="inf")


def test_pointwise_and_transposed_kernels_lose_nothing_to_padding(tmp_path):
    state = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 3, 3)).state_dict()
    path = saved(tmp_path / "m.pt", state)
    assert uppers(path) == uppers(path, padding="zeros")


def times(factor, prefix=""):
    return {prefix + key: factor * value for key, value in mlp().state_dict().items()}


RIVALS = {
    "student": {"student": times(1), "teacher": times(9)},
    "params": {"params_ema": times(9), "params": times(1)},
    ".": times(1) | {"ema": times(9)},
    "state_dict.net": {"state_dict": times(1, "net.") | times(9, "ema.module.")},
    "a": {"a": times(1), "b": {key.replace(".", "_"): each for key, each in times(9).items()}},
    "model": {"model": times(1), "ema": {"shadow_params": list(times(9).values())}},
    "live": {"live": times(1), "ema": {"decay": torch.tensor(0.9), "unfrozen": [times(9)["2.weight"]]}},
    "net": {"net": times(1), "ema": {"2.weight": times(9)["2.weight"]}},
}


@pytest.mark.parametrize("key", RIVALS)
def test_two_sets_of_weights_for_one_model_need_a_choice(tmp_path, key):
    path = saved(tmp_path / "m.pt", RIVALS[key])
    with pytest.raises(UsageError, match="--weights"):
        lipcheck.load(path, arch=MLP)
    module = lipcheck.load(path, arch=MLP, weights=key).to_module()
    assert all(map(torch.equal, module.parameters(), mlp().parameters()))
    limit = 1.01 * max(map(norm, (module[0].weight, module[2].weight)))
    assert not lipcheck.check(path, max_layer=limit).passed
    assert lipcheck.check(path, max_layer=limit, weights=key).passed


def test_copies_optimisers_and_other_models_need_none(tmp_path):
    model = mlp()
    optimiser = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.ones(4)).sum().backward()
    optimiser.step()
    critic = {key: 9 * each for key, each in mlp(1).state_dict().items()}
    for others in ({"best": times(1)}, {"optimizer": optimiser.state_dict()}, {"critic": critic}):
        path = saved(tmp_path / "m.pt", others | {"actor": model.state_dict()})
        assert torch.equal(lipcheck.load(path, arch=MLP).to_module()[2].weight, model[2].weight)


@pytest.mark.parametrize("other", [mlp(), {"shadow": list(times(9).values())}])
def test_a_pickled_model_beside_its_average_is_chosen_by_its_key(tmp_path, other):
    path = saved(tmp_path / "m.pt", {"model": mlp(), "ema": other})
    assert lipcheck.load(path).graph is None
    assert lipcheck.load(path, weights="model").graph
    with pytest.raises(UsageError, match=r"no tensors under 'swa'.*model, ema"):
        lipcheck.load(path, weights="swa")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_file(FLOAT8 | {"q.0": torch.tensor(20.0)}, path),
        lambda path: save_file(FLOAT8 | {"scales.fc.weight": torch.full((3, 1), 20.0)}, path),
        lambda path: save_file(FLOAT8, path, metadata={"scales": json.dumps({"fc": 20})}),
        lambda path: torch.save({"model": FLOAT8, "amax": {"fc": 20.0}}, path),
        lambda path: torch.save({"model": FLOAT8, "amax": {"fc": torch.tensor(20.0)}}, path),
        lambda path: save_file({"fc.weight": torch.ones(9, dtype=torch.uint8), "a.weight": EYE}, path),
    ],
)
def test_a_narrow_weight_is_refused_where_anything_could_be_its_scale(tmp_path, save):
    save(path := tmp_path / "m")
    with pytest.raises(ModelError, match=r"fc\.weight"):
        lipcheck.load(path)


def test_float8_with_nothing_beside_it_stands_as_it_is(tmp_path):
    save_file(FLOAT8, path := tmp_path / "m", metadata={"format": "pt"})
    assert uppers(path) == pytest.approx({"fc": 1})


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8])
def test_code_does_not_explain_a_scale_that_it_does_not_load(tmp_path, dtype):
    state = {key: each.to(dtype) for key, each in times(4).items()}
    path = saved(tmp_path / "m.pt", {"model": state, "steps": {"0": torch.tensor(20.0)}})
    with pytest.raises(ModelError, match=r"steps\.0"):
        lipcheck.load(path, arch=MLP, weights="model")
