"""`lipcheck normalize` on files, which the user's own code must then load."""

import argparse
import gzip
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lipcheck
from lipcheck.cli import run
from lipcheck.errors import RewriteError
from sample_models import architectures

SHAPE = ["--input-shape", "1,1,8,8"]


@pytest.fixture
def folder(tmp_path, monkeypatch, samples):
    for name in "mlp.onnx", "mlp.pt", "mlp_state.pt", "digits.npz":
        shutil.copy(samples / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def as_half(model, kind=onnx.TensorProto.FLOAT16):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = kind
    del model.graph.value_info[:]
    return model


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_onnx_samples_pass_the_gate_and_keep_their_predictions(name, dtype, samples, folder):
    model = onnx.load(samples / f"{name}.onnx")
    onnx.save(as_half(model) if dtype == "f2" else model, "a.onnx")
    assert run(["normalize", "a.onnx", "--target", "1.0"]) == 0
    assert run(["check", "a.normalized.onnx", "--max-bound", "1.0"]) == 0
    x = np.load("digits.npz")["x"].astype(dtype)
    assert (run_onnx("a.normalized.onnx", x).argmax(1) == run_onnx("a.onnx", x).argmax(1)).all()
    assert onnx.load("a.normalized.onnx").graph.node == model.graph.node


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_onnx_samples_in_bfloat16(name, samples, folder):
    onnx.save(as_half(onnx.load(samples / f"{name}.onnx"), onnx.TensorProto.BFLOAT16), "a.onnx")
    result = lipcheck.normalize("a.onnx", target=1, data="digits.npz")
    assert run(["check", "a.normalized.onnx", "--max-bound", "1.0"]) == 0
    assert result.drift.agreement == 1 and result.drift.error == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("whole", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_torch_samples_pass_the_gate_and_keep_their_predictions(name, whole, dtype, samples, folder):
    old, new = (getattr(architectures, name)().eval().to(dtype) for _ in range(2))
    old.load_state_dict(torch.load(samples / f"{name}_state.pt"))
    torch.save(old if whole else old.state_dict(), "a.pt")
    flags = [*SHAPE, *(["--trust"] if whole else ["--arch", f"sample_models.architectures:{name}"])]
    assert run(["normalize", "a.pt", "--target", "1.0", *flags]) == 0
    assert run(["check", "a.normalized.pt", "--max-bound", "1.0", *flags]) == 0
    saved = torch.load("a.normalized.pt", weights_only=False)
    state = saved.state_dict() if whole else saved
    assert [t.dtype for t in state.values()] == [t.dtype for t in old.state_dict().values()]
    new.load_state_dict(state, strict=True)
    x = torch.from_numpy(np.load("digits.npz")["x"]).to(dtype)
    assert torch.equal(new(x).argmax(1), old(x).argmax(1))


def test_the_report_says_what_changed_and_what_did_not(folder, capsys):
    assert run(["normalize", "mlp.onnx", "--target", "1", "--data", "digits.npz"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for words in "Before", "After", "not the robustness", "400 predictions are unchanged", "Accuracy":
        assert words in text


@pytest.mark.parametrize("format", ["markdown", "html", "junit", "json"])
def test_a_dry_run_writes_nothing(format, folder, capsys):
    before = contents(folder)
    assert run(["normalize", "mlp.onnx", "--target", "1", "--dry-run", "--format", format]) == 0
    assert "mlp.onnx" in capsys.readouterr().out
    assert contents(folder) == before


def test_the_json_describes_the_file_that_was_written(folder, capsys):
    assert run(["normalize", "mlp.onnx", "--target", "2", "-o", "out.onnx", "--format", "json"]) == 0
    data, fresh = json.loads(capsys.readouterr().out), lipcheck.estimate("out.onnx").to_dict()
    assert data["output"] == "out.onnx"
    assert data["after"]["model"] == fresh["model"]
    assert data["after"]["network"]["upper"] == pytest.approx(fresh["network"]["upper"], rel=1e-6)


def test_a_config_names_the_model_and_in_place_replaces_it(folder):
    (folder / "lipcheck.yaml").write_text("model: mlp.onnx\nmax_bound: 1.0\n")
    names = set(folder.iterdir())
    assert run(["check"]) == 1
    assert run(["normalize", "--target", "1.0", "--in-place"]) == 0
    assert run(["check"]) == 0
    assert set(folder.iterdir()) == names


def test_a_refusal_after_a_trial_leaves_no_trace(folder):
    before = contents(folder)
    for options in {"in_place": True}, {}:
        with pytest.raises(RewriteError, match="underflow"):
            lipcheck.normalize("mlp.onnx", target=1e-60, **options)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --target"),
        (["--target", "1", "-o", "./mlp.pt"], "--in-place"),
        (["--target", "1", "-o", "x.pt", "--in-place"], "one of them"),
        (["--target", "1", "-o", "x.onnx"], "keeps the format"),
        (["--target", "1", "-o", "digits.npz"], "keeps the format"),
        (["--target", "1", "-o", "notes.py"], "is not replaced"),
        (["--target", "1", "-o", "missing/x.pt"], "Cannot write"),
        (["--target", "1", "-o", "."], "is a folder"),
    ],
)
def test_wrong_destinations(flags, message, folder, capsys):
    (folder / "notes.py").write_text("work = 1")
    before = contents(folder)
    assert run(["normalize", "mlp.pt", *SHAPE, *flags]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert contents(folder) == before


def test_weights_alone_are_rescaled_layer_by_layer_and_the_wrapper_stays(folder):
    state = {f"module.{key}": tensor for key, tensor in torch.load("mlp_state.pt").items()}
    optimiser = {"state": {0: {"exp_avg": torch.ones(48, 64)}}, "param_groups": [{"lr": 0.1}]}
    torch.save({"state_dict": state, "optimizer": optimiser, "args": argparse.Namespace(a=1)}, "run.pth.tar")
    assert run(["normalize", "run.pth.tar", "--target", "1", "--per-layer"]) == 0
    assert run(["check", "run.normalized.pth.tar", "--max-layer", "1"]) == 0
    saved = torch.load("run.normalized.pth.tar", weights_only=False)
    assert saved["args"].a == 1
    assert saved["optimizer"]["state"][0]["exp_avg"].eq(1).all()
    sigma = torch.linalg.matrix_norm(state["module.1.weight"], 2)
    for key in "module.1.weight", "module.1.bias":
        assert torch.allclose(saved["state_dict"][key], state[key] / sigma, rtol=1e-3)


def test_arch_chain_scales_only_the_last_layer(folder):
    result = lipcheck.normalize("mlp_state.pt", target=1, arch="chain")
    old, new = torch.load("mlp_state.pt"), torch.load(result.output)
    assert 0.99 < result.after.network.upper <= 1
    assert [key for key in old if not torch.equal(old[key], new[key])] == ["7.weight", "7.bias"]


def test_a_bias_in_its_own_onnx_node_is_scaled_with_its_layer(folder):
    text = """g (float[1,1] x) => (float[1,1] y) <float[1,1] w = {4}, float[1] b = {2}>
        {z = MatMul(x, w) y = Add(z, b)}"""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    (folder / "a.ONNX.gz").write_bytes(gzip.compress(model.SerializeToString()))
    assert lipcheck.normalize("a.ONNX.gz", target=1, per_layer=True).output.name == "a.normalized.ONNX.gz"
    saved = gzip.decompress((folder / "a.normalized.ONNX.gz").read_bytes())
    assert run_onnx(saved, np.ones((1, 1), "f4")).item() == pytest.approx(1.5, rel=1e-3)


@pytest.mark.parametrize("flags", [["--in-place"], ["-o", "b.onnx"]])
def test_external_data_stays_external(flags, folder):
    onnx.save(onnx.load("mlp.onnx"), "a.onnx", save_as_external_data=True, location="a.data")
    assert run(["normalize", "a.onnx", "--target", "3", *flags]) == 0
    path = folder / ("b.onnx" if "-o" in flags else "a.onnx")
    x = np.load("digits.npz")["x"]
    assert path.stat().st_size < (folder / "mlp.onnx").stat().st_size / 2
    assert (run_onnx(path, x).argmax(1) == run_onnx("mlp.onnx", x).argmax(1)).all()
    assert run(["check", str(path), "--max-bound", "3"]) == 0


@pytest.mark.parametrize("given", ["hub", "hub/model.safetensors.index.json"])
def test_shards_are_rescaled_and_embeddings_are_not(given, folder):
    generator = torch.Generator().manual_seed(0)
    names = ["embed_tokens.weight", *(f"layers.{i}.weight" for i in range(6))]
    tensors = {name: torch.randn(5, 4, generator=generator).bfloat16() for name in names}
    files = {name: f"part{i % 2}.safetensors" for i, name in enumerate(names)}
    (folder / "hub").mkdir()
    for file in set(files.values()):
        save_file({name: tensors[name] for name in names if files[name] == file}, folder / "hub" / file)
    (folder / "hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    output = lipcheck.normalize(given, target=1, per_layer=True, norm="inf", table="embed_tokens").output
    index = output / "model.safetensors.index.json" if output.is_dir() else output
    assert str(output) in ("hub.normalized", "hub/model.normalized.safetensors.index.json")
    files = json.loads(index.read_text())["weight_map"]
    saved = {name: load_file(index.with_name(file))[name] for name, file in files.items()}
    assert torch.equal(saved.pop("embed_tokens.weight"), tensors["embed_tokens.weight"])
    either_way = (max(torch.linalg.matrix_norm(w.double(), p) for p in (1, np.inf)) for w in saved.values())
    assert all(0.97 < norm <= 1 for norm in either_way)
    assert len(list(index.parent.glob("*.safetensors"))) == (2 if output.is_dir() else 4)


def test_a_model_that_meets_the_target_is_not_rewritten_in_place(folder):
    before = (folder / "mlp.pt").stat()
    result = lipcheck.normalize("mlp.pt", target=1000, in_place=True, input_shape=(1, 1, 8, 8))
    assert not result.changed and result.output is None
    assert (folder / "mlp.pt").stat().st_ino == before.st_ino


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--tight"], marks=pytest.mark.slow),
        ["--norm", "inf"],
        ["--norm", "1"],
        ["--input-range", "0,1"],
    ],
)
def test_the_gate_passes_under_the_same_options(flags, folder, capsys):
    assert run(["normalize", "mlp.onnx", "--target", "2", "--format", "json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["after"]["network"]["upper"] > 1.97
    assert run(["check", "mlp.normalized.onnx", "--max-bound", "2", *flags]) == 0


@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.spectral_norm, torch.nn.utils.parametrizations.spectral_norm]
)
def test_a_state_dict_under_spectral_norm_is_refused(wrap, folder):
    torch.save(torch.nn.Sequential(wrap(torch.nn.Linear(2, 2))).state_dict(), "a.pt")
    before = contents(folder)
    for options in {"per_layer": True}, {}, {"arch": "chain"}:
        with pytest.raises(RewriteError, match="training mode would undo"):
            lipcheck.normalize("a.pt", target=0.5, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("per_layer", [False, True])
def test_a_matrix_without_a_bound_is_not_passed_over(per_layer, folder):
    torch.save({"a.weight": 3 * torch.eye(2), "mixer": 3 * torch.eye(2)}, "a.pt")
    with pytest.raises(RewriteError, match="mixer"):
        lipcheck.normalize("a.pt", target=1, per_layer=per_layer)


@pytest.mark.parametrize(
    ("options", "norms"),
    [
        ({"target": 3}, [3, 2, 0.5]),
        ({"target": 0.5}, [1, 1, 0.5]),
        ({"target": 9}, [8, 2, 0.5]),
        ({"target": 64, "exact": True}, [16, 4, 1]),
    ],
)
def test_the_product_of_weights_alone_comes_to_the_target(options, norms, folder):
    save_file({f"fc{n}.weight": norm * torch.eye(2) for n, norm in enumerate([8, 2, 0.5])}, "a.safetensors")
    result = lipcheck.normalize("a.safetensors", **options)
    found = [weight[0, 0].item() for _, weight in sorted(load_file(result.output).items())]
    assert found == pytest.approx(norms, rel=1e-3) and np.prod(found) <= options["target"]
    assert not result.per_layer


@pytest.mark.parametrize(("file", "target"), [("mlp_state.pt", 1), ("mlp.onnx", 1e-6)])
def test_a_model_that_may_be_lost_is_not_replaced(file, target, folder):
    before = contents(folder)
    with pytest.raises(lipcheck.LipcheckError, match="not replaced"):
        lipcheck.normalize(file, target=target, in_place=True)
    assert contents(folder) == before


@pytest.mark.parametrize("options", [{}, {"padding": "zeros"}], ids=str)
def test_rescaled_kernels_pass_the_gate_under_the_same_reading(options, folder):
    torch.save({"conv.weight": torch.ones(2, 1, 3, 3)}, "a.pt")
    result = lipcheck.normalize("a.pt", target=1, per_layer=True, **options)
    assert lipcheck.check(result.output, max_layer=1, **options)
    assert (result.after.layers[0].upper > 0.99) == bool(options)


def test_tied_weights_and_metadata_survive(folder):
    weight = 3 * torch.eye(2)
    torch.save({"a.weight": weight, "b.weight": weight}, "a.pt")
    saved = torch.load(lipcheck.normalize("a.pt", target=1).output)
    assert saved["a.weight"].data_ptr() == saved["b.weight"].data_ptr()
    assert torch.allclose(saved["b.weight"], torch.eye(2), atol=1e-4)
    save_file({"a.weight": weight}, "a.safetensors", {"format": "pt"})
    with safe_open(lipcheck.normalize("a.safetensors", target=1).output, "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.slow
@pytest.mark.parametrize("program", ["torchscript", "pt2"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_programs_run_again_in_torch(program, folder):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()).eval(), torch.ones(1, 3)
    if program == "pt2":
        torch.export.save(torch.export.export(model, (x,)), path := "a.pt2")
    else:
        torch.jit.trace(model, x).save(path := "a.pt")
    result = lipcheck.normalize(path, target=0.01, trust=True, input_shape=(1, 3))
    saved = torch.export.load(result.output).module() if program == "pt2" else torch.jit.load(result.output)
    assert torch.allclose(saved(x), result.alpha * model(x))
