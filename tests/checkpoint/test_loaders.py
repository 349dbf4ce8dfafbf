"""A folder is read as its own loader reads it."""

import json

import pytest
import torch
from safetensors.torch import save_file

import lipcheck
from lipcheck.errors import ModelError
from tests.checkpoint.helpers import uppers


def folder_of(tmp_path, files):
    """A number stands for a layer of that norm, and a pair also gives its key."""
    for name, content in files.items():
        (path := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text(json.dumps(content))
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            key, norm = content if isinstance(content, tuple) else ("fc.weight", content)
            (save_file if name.endswith(".safetensors") else torch.save)({key: norm * torch.eye(2)}, path)
    return tmp_path / "model"


def index_of(name):
    return {"weight_map": {"fc.weight": name}}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"pytorch_model.bin": 50, "value_head.safetensors": 1}, "value_head.safetensors"),
        ({"model.safetensors": 50, "pytorch_model.bin": 1}, "pytorch_model.bin"),
        ({"pytorch_model.bin": 50, "model.fp16.safetensors": 1}, "model.fp16.safetensors"),
        ({"diffusion_pytorch_model.bin": 50, "ema.safetensors": 1}, "ema.safetensors"),
        (
            {"pytorch_model.bin.index.json": index_of("a.bin"), "a.bin": 50, "b.safetensors": 1},
            "b.safetensors",
        ),
        ({"model.fp16.safetensors": 50, "pytorch_model.fp16.bin": 1}, "model.fp16.safetensors"),
        ({"pytorch_model.fp16.bin": 50}, "pytorch_model.fp16.bin"),
        (
            {"model.safetensors.index.fp16.json": index_of(n := "model.fp16-1-of-1.safetensors"), n: 50},
            "fp16",
        ),
        (
            {
                "config.json": {"transformers_weights": "a.safetensors"},
                "a.safetensors": 50,
                "model.safetensors": 1,
            },
            "a.",
        ),
        ({"mine.safetensors": 50}, "mine.safetensors"),
    ],
)
def test_the_loader_s_choice_is_measured_and_the_rest_is_named(tmp_path, files, named):
    folder = folder_of(tmp_path, files)
    assert uppers(folder) == {"fc": pytest.approx(50, rel=1e-4)}
    assert named in lipcheck.load(folder).notices[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"weights.pt": 50, "head.safetensors": 1}, "several files"),
        ({"tf_model.h5": b"weights", "head.safetensors": 1}, "several files"),
        ({"model.fp16.safetensors": 1, "model.ema.safetensors": 50}, "several files"),
        ({"model-00001-of-00002.safetensors": 1}, "shard index"),
        ({"model.safetensors": 1, "adapter_config.json": {}}, "adapter"),
    ],
)
def test_a_folder_that_leaves_a_choice_is_refused(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        lipcheck.load(folder_of(tmp_path, files))


@pytest.mark.parametrize(
    "files",
    [
        {"modules.json": [{"path": ""}, {"path": "head"}], "model.safetensors": 1},
        {
            "model_index.json": {"a": ["x", "A"], "head": ["x", "B"]},
            "a/model.safetensors": 1,
            "all.safetensors": 1,
        },
    ],
)
def test_the_parts_of_a_pipeline_all_count(tmp_path, files):
    folder = folder_of(tmp_path, files | {"head/pytorch_model.bin": 50})
    assert uppers(folder)["head.fc"] == pytest.approx(50, rel=1e-4)
    lipcheck.normalize(folder, target=2, per_layer=True, output=tmp_path / "out")
    assert 1.9 < torch.load(tmp_path / "out/head/pytorch_model.bin")["fc.weight"].max() <= 2


@pytest.mark.parametrize(
    "part",
    [{"unet/model.onnx": b"x"}, {"unet/config.json": {"_class_name": "U"}}, {"unet/a/model.safetensors": 50}],
)
def test_a_pipeline_is_not_judged_without_one_of_its_models(tmp_path, part):
    index = {"model_index.json": {"vae": ["diffusers", "V"], "unet": ["diffusers", "U"]}}
    with pytest.raises(ModelError, match="also loads 'unet'"):
        lipcheck.check(folder_of(tmp_path, index | {"vae/model.safetensors": 1} | part), max_layer=2)
