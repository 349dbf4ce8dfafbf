"""No output lands on a file that the run reads, or on another output."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

import lipcheck

pytestmark = pytest.mark.usefixtures("upper_only")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def workspace(cli, save_chain, samples):
    torch.save(save_chain().state_dict(), "w.pt")
    save_chain("m.pth")
    save_chain("m.normalized.pt")
    os.link("m.pt", "twin.pt")
    Path("net.py").write_text("raise SystemExit\n")
    np.savez("d.npz", x=np.zeros((1, 2)))
    np.save("state.npy", np.zeros(2))
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(samples / "mlp.onnx"), "m.onnx", **external)
    Path("lm").mkdir()
    Path("lm/config.json").write_text("{}")
    Path("lm/vocab.txt").write_text("a\n")
    save_file({"fc.weight": torch.eye(2)}, "lm/part.safetensors")
    index = {"weight_map": {"fc.weight": "part.safetensors"}}
    Path("lm/model.safetensors.index.json").write_text(json.dumps(index))
    Path("link.json").symlink_to("lm/config.json")
    Path("both.yaml").write_text("models: [m.pt, m.pth]\nlayer: '0'\n")
    Path("chained.yaml").write_text("models: [m.pt, m.normalized.pt]\ntarget: 1\n")
    Path("twice.yaml").write_text("models: [m.pt, twin.pt]\ntarget: 1\nin_place: true\n")


@pytest.mark.parametrize(
    "line",
    [
        "estimate lm -o lm/config.json",
        "estimate lm -o lm/vocab.txt",
        "estimate lm -o link.json",
        "estimate lm/part.safetensors -o lm/config.json",
        "estimate lm/model.safetensors.index.json -o lm/part.safetensors",
        "normalize lm/model.safetensors.index.json --target 1 -o lm/part.safetensors",
        "estimate m.onnx -o weights.bin",
        "estimate m.onnx --witness weights.bin",
        "implicit m.onnx --layer '*' -o weights.bin",
        "estimate m.pt -o twin.pt",
        "estimate w.pt --arch net.py:net -o net.py",
        "estimate w.pt --arch net:net --certificate net.py",
        "estimate m.pt --fix state=state.npy -o state.npy",
        "finetune m.pt --target 1 --holdout d.npz --certificate d.npz",
        "check m.pt --baseline b.json --update-baseline -o b.json",
        "normalize m.pt --target 1 --certificate m.normalized.pt",
        "normalize lm --target 1 -o .",
        "implicit --config both.yaml",
        "normalize --config chained.yaml",
        "normalize --config twice.yaml",
        "estimate --config both.yaml -o both.yaml",
    ],
)
def test_a_clash_is_refused(cli, workspace, line):
    before, outcome = files(), cli(line)
    assert outcome.code == 2 and "written" in outcome.err, outcome.err
    assert files() == before


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("m.onnx", {"certificate": "weights.bin"}),
        ("m.pt", {"around": "d.npz", "within": 1, "certificate": "d.npz"}),
        ("m.pt", {"data": Path("d.npz"), "witness": "d.npz"}),
        ("m.pt", {"certificate": "new.npz", "witness": "./new.npz"}),
    ],
)
def test_python_refuses_the_same(workspace, model, options):
    before = files()
    for given in (model, lipcheck.load(model)):
        with pytest.raises(lipcheck.UsageError, match="written"):
            lipcheck.estimate(given, **options)
    assert files() == before


@pytest.mark.parametrize("name", ["report.json", "report.txt", "report.html", "report.xml", "report.md"])
def test_a_report_in_the_model_s_folder_can_be_renewed(cli, workspace, name):
    assert [cli(f"estimate lm -o lm/{name}").code for _ in range(2)] == [0, 0]
