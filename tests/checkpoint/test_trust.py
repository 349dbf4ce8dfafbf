import importlib.util
import pickle
import random
import sys
from collections import deque
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import lipcheck
from lipcheck.errors import ModelError, TrustError
from tests.checkpoint.helpers import mlp, norm, rewritten, saved, uppers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Call:
    """Pickles as a call of a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


ALLOWED = {
    "mlp": (mlp, (1, 4)),
    "cnn": (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU()), (1, 1, 5, 5)),
    "spectral_norm": (lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3))), (1, 4)),
    "weight_norm": (lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3))), (1, 4)),
    "pruned": (lambda: nn.Sequential(prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5)), (1, 4)),
    "data parallel": (lambda: nn.DataParallel(mlp()), (1, 4)),
    "implicit": (lambda: nn.Sequential(lipcheck.nn.Equilibrium(4, 3)), (1, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), (2, 1, 4)),
    "recurrent": (lambda: nn.RNN(4, 3), (2, 1, 4)),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_pickles_of_known_classes_need_no_flag(tmp_path, name):
    make, shape = ALLOWED[name]
    module, x = make(), torch.randn(shape)
    model = lipcheck.load(saved(tmp_path / "m.pt", {"model": module, "epoch": 3}), input_shape=shape)
    assert model.graph is not None
    torch.testing.assert_close(model.to_module()(x), module.eval().cpu()(x))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda payload, path: torch.save(payload, path, _use_new_zipfile_serialization=False),
        lambda payload, path: torch.save(payload, path, pickle_protocol=4),
        lambda payload, path: path.write_bytes(pickle.dumps(payload)),
    ],
)
def test_code_runs_only_under_trust(tmp_path, save):
    path, marker = tmp_path / "m.pt", tmp_path / "ran"
    save({"model": mlp().state_dict(), "extra": Call(exec, f"open({str(marker)!r}, 'w').close()")}, path)
    with pytest.raises(TrustError, match=r"builtins.exec.*--trust.*state_dict.*--arch"):
        lipcheck.load(path)
    assert not marker.exists()
    assert list(uppers(path, trust=True)) == ["0", "2"]
    assert marker.exists()


def test_a_custom_class_is_named(samples):
    with pytest.raises(TrustError, match=r"sample_models\.architectures\.\w+"):
        lipcheck.load(samples / "cnn.pt")
    assert lipcheck.load(samples / "cnn.pt", trust=True, input_shape=(1, 1, 8, 8)).graph


@pytest.mark.parametrize(
    "tamper",
    [
        lambda layer: layer.register_forward_hook(nn.Identity()),
        lambda layer: layer.register_forward_pre_hook(nn.functional.relu),
        lambda layer: vars(layer).update(forward=nn.Identity()),
        lambda layer: vars(layer).update(helpers=[{"build": nn.Linear}]),
        lambda layer: vars(layer.weight).update(detach=torch.Size),
        lambda layer: vars(layer).update(twin=Call(nn.Linear, 2, 2)),
        lambda layer: vars(layer).update(log=np.array([None])),
    ],
)
def test_allowed_parts_cannot_be_put_together_into_code(tmp_path, tamper):
    module = mlp()
    tamper(module[0])
    with pytest.raises(TrustError):
        lipcheck.load(saved(tmp_path / "m.pt", module))


def test_loading_leaves_the_safe_globals_as_they_were(tmp_path):
    with torch.serialization.safe_globals([nn.Linear]):
        before = set(torch.serialization.get_safe_globals())
        lipcheck.load(saved(tmp_path / "m.pt", mlp()))
        assert set(torch.serialization.get_safe_globals()) == before


def test_a_class_that_is_gone_gets_advice(tmp_path):
    path = saved(tmp_path / "m.pt", {"model": Call(print)}, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"__builtin__\nprint", b"__main__\nNet"))
    with pytest.raises(ModelError, match=r"Net.*--arch"):
        lipcheck.load(path, trust=True)


def test_torchscript(tmp_path):
    path = tmp_path / "m.pt"
    torch.jit.save(torch.jit.script(mlp()), path, {"note": "kept"})
    with pytest.raises(TrustError, match=r"TorchScript.*--trust"):
        lipcheck.load(path)
    extras = {"note": ""}
    new = torch.jit.load(rewritten(path, {"0.weight": 0.5}, trust=True, input_shape=(1, 4)), None, extras)
    assert norm(new.state_dict()["0.weight"]) == pytest.approx(norm(mlp()[0].weight) / 2)
    assert extras == {"note": b"kept"}


def test_an_exported_program(tmp_path):
    path = tmp_path / "m.pt2"
    torch.export.save(torch.export.export(mlp(), (torch.ones(1, 4),)), path, extra_files={"note": "kept"})
    with pytest.raises(TrustError, match=r"pt2.*--trust"):
        lipcheck.load(path)
    new, extras = rewritten(path, {"0.weight": 0.5}, trust=True), {"note": ""}
    assert uppers(new, trust=True)["0"] == pytest.approx(norm(mlp()[0].weight) / 2, rel=1e-4)
    assert lipcheck.estimate(new, trust=True).network.status == "certified"
    torch.export.load(new, extra_files=extras)
    assert extras == {"note": "kept"}


def test_the_corpus_script_needs_trust(corpus):
    with pytest.raises(TrustError):
        lipcheck.load(corpus / "unitree_g1_torchscript.pt")
    assert uppers(corpus / "unitree_g1_torchscript.pt", trust=True)


def test_files_beside_an_untrusted_model_cannot_be_imported(tmp_path, monkeypatch):
    """Libraries try optional imports while they build or run a model."""
    (tmp_path / "optional_speedups.py").write_text("")
    monkeypatch.chdir(tmp_path)
    found = set()

    def forward(_, x):
        found.add(importlib.util.find_spec("optional_speedups") is not None)
        return x.relu()

    def create_model(*_, **__):
        forward(None, torch.ones(1))
        return mlp()

    monkeypatch.setattr(nn.ReLU, "forward", forward)
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(is_model=bool, create_model=create_model))
    lipcheck.load(saved(tmp_path / "m.pt", mlp()))
    lipcheck.load(saved(tmp_path / "w.pt", mlp().state_dict()), arch="timm:any")
    assert found == {False}
    lipcheck.load(tmp_path / "m.pt", trust=True)
    assert found == {False, True}


def test_a_training_loop_s_other_state_needs_no_flag(tmp_path):
    others = {"losses": deque([1.0], 5), "log": b"", "buffer": bytearray(b"a"), "none": np.zeros(0)}
    generators = {"numpy": np.random.RandomState(0).get_state(), "python": random.Random(0).getstate()}
    assert list(uppers(saved(tmp_path / "m.pt", {"model": mlp().state_dict(), **others, **generators}))) == [
        "0",
        "2",
    ]


def test_a_model_pickled_by_its_training_script_is_read_through_arch(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(2, 2)\n"
        "    def forward(self, x): return 3 * super().forward(x)\n"
    )
    main = ModuleType("__main__")
    exec(script.read_text(), vars(main))
    with monkeypatch.context() as training:
        training.setitem(sys.modules, "__main__", main)
        path = saved(tmp_path / "m.pt", model := main.Net())
    with pytest.raises(TrustError):
        lipcheck.load(path, arch=f"{script}:Net")
    with pytest.raises(ModelError, match=r"name that script with --arch"):
        lipcheck.load(path, trust=True)
    report = lipcheck.estimate(path, arch=f"{script}:Net", trust=True)
    assert report.network.upper == pytest.approx(3 * norm(model.weight))


def test_pickle_protocol_3_needs_no_flag(tmp_path):
    assert list(uppers(saved(tmp_path / "m.pt", mlp().state_dict(), pickle_protocol=3))) == ["0", "2"]
