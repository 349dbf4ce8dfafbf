import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import lipcheck
from lipcheck.errors import ModelError, UsageError
from tests.checkpoint.helpers import mlp, norm, rewritten, saved, uppers

MLP = "tests.checkpoint.helpers:mlp"

TIED = """
from torch import nn
print("chatter")
def make():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model
"""


def test_the_class_count_and_the_precision_come_from_the_file(tmp_path):
    original = mlp(7).double()
    original[0].weight.data += 1e-12
    state = torch.get_rng_state()
    module = lipcheck.load(saved(tmp_path / "m.pt", original.state_dict()), arch=MLP).to_module()
    assert all(map(torch.equal, module.parameters(), original.parameters()))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_fitting_state_dict_is_found_and_written(tmp_path):
    state = {f"model.module.{key}": value for key, value in mlp().state_dict().items()}
    payload = {"ema": mlp().state_dict(), "D": nn.Linear(2, 2).state_dict(), "state_dict": state}
    path = saved(tmp_path / "m.ckpt", payload)
    options = {"arch": MLP, "weights": "state_dict"}
    assert "Others, such as 'D.weight', are not" in lipcheck.estimate(path, arch=MLP).assumptions[-1]
    new = torch.load(rewritten(path, {"0.weight": 0.5}, **options))
    assert torch.equal(new["state_dict"]["model.module.0.weight"], mlp()[0].weight / 2)
    assert torch.equal(new["ema"]["0.weight"], mlp()[0].weight)


def test_a_file_of_code_with_tied_weights(tmp_path, capsys):
    (tmp_path / "my net.py").write_text(TIED)
    arch, scope = f"{tmp_path / 'my net.py'}:make", {}
    exec(TIED, scope)
    module, path = scope["make"](), tmp_path / "m.safetensors"
    capsys.readouterr()
    save_model(module, path)
    assert uppers(path, arch=arch)["2"] == pytest.approx(norm(module[0].weight), rel=1e-4)
    assert capsys.readouterr().out == ""
    save_file({key: value.clone() for key, value in module.state_dict().items()}, path)
    new = lipcheck.load(rewritten(path, {"0.weight": 0.5}, arch=arch), arch=arch).to_module()
    assert torch.equal(new[2].weight, module[0].weight / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.bias"), r"missing from the file: 2.bias"),
        (lambda state: state.update({"4.weight": torch.ones(2, 3)}), r"not in the code: 4.weight"),
        (lambda state: state.update({"0.weight": torch.ones(6, 5)}), r"0.weight is \(6, 5\) in the file"),
        (lambda state: state["0.weight"].fill_(torch.nan), r"0.weight.*NaN"),
    ],
)
def test_a_mismatch_is_explained(tmp_path, change, message):
    change(state := mlp().state_dict())
    with pytest.raises(ModelError, match=message):
        lipcheck.load(saved(tmp_path / "m.pt", state), arch=MLP)


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ("resnet18", "pkg.mod:factory"),
        ("no_such_package:net", "no_such_package"),
        ("gone.py:net", "does not exist"),
        (f"{MLP}p", "Did you mean mlp"),
        ("builtins:object", "must return an nn.Module"),
        ("tests.checkpoint.helpers:norm", "no arguments"),
    ],
)
def test_a_wrong_arch_is_explained(tmp_path, arch, message):
    with pytest.raises(lipcheck.LipcheckError, match=message):
        lipcheck.load(saved(tmp_path / "m.pt", mlp().state_dict()), arch=arch)


def test_onnx_takes_no_arch(samples):
    with pytest.raises(UsageError, match="own graph"):
        lipcheck.load(samples / "mlp.onnx", arch="chain")


@pytest.mark.slow
def test_libraries_of_architectures(tmp_path):
    import timm
    import torchvision

    for arch, module in {
        "timm:resnet10t": timm.create_model("resnet10t", num_classes=7, in_chans=1),
        "torchvision:mnasnet0_5": torchvision.models.mnasnet0_5(num_classes=2),
        "torchvision:squeezenet1_1": torchvision.models.squeezenet1_1(num_classes=7),
    }.items():
        path = saved(tmp_path / "m.pt", module.state_dict())
        assert all(
            map(torch.equal, lipcheck.load(path, arch=arch).to_module().parameters(), module.parameters())
        )
    with pytest.raises(UsageError):
        lipcheck.load(path, arch="timm:hf-hub:timm/resnet18.a1_in1k")


@pytest.mark.parametrize("tight", [False, True])
def test_a_chain_assumes_nothing_about_its_steps(tmp_path, tight):
    """A swap between these layers is 1-Lipschitz and gives 9. Any entrywise step gives at most 3."""
    state = {
        "a.weight": torch.diag(torch.tensor([3.0, 1.0])),
        "b.weight": torch.diag(torch.tensor([1.0, 3.0])),
    }
    path = saved(tmp_path / "m.pt", state)
    for order in (2, 1, "inf"):
        report = lipcheck.estimate(path, arch="chain", tight=tight, norm=order, input_range=(1, 2))
        assert (report.network.status, report.network.lower) == ("certified", None)
        assert 9 <= report.network.upper < 9.001
        assert "--arch chain" in report.assumptions[0]


@pytest.mark.parametrize("order", [2, 1, "inf"])
def test_a_chain_counts_batch_norm_and_holds_at_every_size(tmp_path, order):
    module = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.ReLU())
    module[0].weight.data.fill_(1 / 3)
    module[1].running_var.fill_(0.25)
    path = saved(tmp_path / "m.pt", module.state_dict())
    assert 6 <= lipcheck.estimate(path, arch="chain", norm=order, padding="zeros").network.upper < 6.03


def test_a_chain_holds_for_every_eps_of_a_batch_norm(tmp_path):
    module = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, eps=1e-12)).eval()
    module[0].weight.data.fill_(1)
    module[1].running_var.fill_(1e-8)
    slope = module(torch.tensor([[0.0], [1]])).diff(dim=0).item()
    path = saved(tmp_path / "m.pt", module.state_dict())
    assert slope <= lipcheck.estimate(path, arch="chain").network.upper < 1.001 * slope
    module[1].running_var.zero_()
    with pytest.raises(ModelError, match="eps"):
        lipcheck.load(saved(path, module.state_dict()), arch="chain")


def test_a_chain_refuses_a_layer_that_it_cannot_count(tmp_path):
    state = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)).state_dict()
    with pytest.raises(ModelError, match=r"1.weight.*LayerNorm"):
        lipcheck.load(saved(tmp_path / "m.pt", state), arch="chain")


@pytest.mark.parametrize("leaf", ["scale", "g", "gamma_1", "layer_scale", "alpha", "W2"])
def test_a_chain_skips_no_stored_scale(tmp_path, leaf):
    state = {"fc.weight": torch.eye(3), f"norm.{leaf}": torch.full((3,), 50.0)}
    with pytest.raises(ModelError, match=f"norm.{leaf}"):
        lipcheck.load(saved(tmp_path / "m.pt", state), arch="chain")


@pytest.mark.parametrize("leaf", ["weight", "gamma", "scale"])
def test_a_chain_counts_the_scale_of_a_batch_norm_under_each_name(tmp_path, leaf):
    state = {"fc.weight": torch.eye(3), f"bn.{leaf}": torch.full((3,), 50.0)}
    state |= {"bn.running_mean": torch.zeros(3), "bn.running_var": torch.ones(3)}
    report = lipcheck.estimate(saved(tmp_path / "m.pt", state), arch="chain")
    assert report.network.upper == pytest.approx(50, rel=1e-4)


@pytest.mark.parametrize("order", [1, "inf"])
def test_a_chain_holds_for_a_bare_matrix_on_either_side(tmp_path, order):
    matrix = torch.tensor([[1.0, 0, 0]] * 3)
    for stored in (matrix, matrix.T):
        path = saved(tmp_path / "m.pt", {"W1": stored, "b1": torch.zeros(3)})
        assert 3 <= lipcheck.estimate(path, arch="chain", norm=order).network.upper < 3.001


def test_a_chain_skips_no_matrix(tmp_path):
    first = {"fc.weight": torch.eye(3)}
    with pytest.raises(ModelError, match=r"mixer\.kernel"):
        lipcheck.load(saved(tmp_path / "m.pt", first | {"mixer.kernel": 9 * torch.eye(3)}), arch="chain")
    projected = saved(tmp_path / "m.pt", first | {"embedding.weight": 9 * torch.eye(3)})
    assert lipcheck.estimate(projected, arch="chain").network.upper == pytest.approx(9)
