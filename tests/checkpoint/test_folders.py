import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lipcheck
from lipcheck.errors import ModelError, RewriteError, UsageError
from lipcheck.files import staged
from tests.checkpoint.helpers import rewritten, uppers

INDEX = "model.safetensors.index.json"
HALVED = {"h.2.weight": 0.5, "h.10.weight": 0.5}


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "model"
    (path / "pooling").mkdir(parents=True)
    (path / "pooling" / "config.json").write_text("{}")
    files = {"h.10.weight": "a.safetensors", "h.2.weight": "b.safetensors"}
    for key, name in files.items():
        save_file({key: 2 * torch.eye(3)}, path / name)
    (path / INDEX).write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": files}))
    return path


def assert_layers_at(path, value):
    assert list(uppers(path).items()) == [(name, pytest.approx(value, rel=1e-4)) for name in ("h.2", "h.10")]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_written_with_its_other_files(folder):
    before, output = contents(folder), rewritten(folder, HALVED)
    assert_layers_at(output, 1)
    assert contents(folder) == before
    changed = {path.name for path in before if contents(output)[path] != before[path]}
    assert changed == {"a.safetensors", "b.safetensors"}
    assert lipcheck.load(folder).source.sha256 != lipcheck.load(output).source.sha256


def test_a_new_index_leaves_the_old_shards_alone(folder):
    output = rewritten(folder / INDEX, HALVED)
    assert_layers_at(output, 1)
    assert_layers_at(folder / INDEX, 2)
    assert json.loads(output.read_text())["metadata"] == {"total_size": 72}


def test_a_folder_is_rewritten_in_place(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with staged(folder) as draft:
        lipcheck.load(".").write(HALVED, draft)
        assert_layers_at(".", 2)
    assert_layers_at(".", 1)
    assert list(folder.parent.iterdir()) == [folder]


def test_another_folder_is_never_replaced(folder, tmp_path):
    (other := tmp_path / "thesis").mkdir()
    (other / "draft.tex").write_text("years of work")
    with pytest.raises(UsageError, match=r"draft\.tex"), staged(other) as draft:
        lipcheck.load(folder).write(HALVED, draft)
    assert [path.name for path in other.iterdir()] == ["draft.tex"]


def test_entries_are_read_only_when_asked_for(folder):
    first, _ = lipcheck.load(folder).layers
    save_file({"h.2.weight": 5 * torch.eye(3)}, folder / "b.safetensors")
    assert first.read()[0, 0] == 5


@pytest.mark.parametrize("name", ["../outside.safetensors", "ABSOLUTE", "link.safetensors"])
def test_shards_stay_inside_the_folder(folder, name):
    outside = (folder / "a.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "link.safetensors").symlink_to(outside)
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {"h.10.weight": name.replace("ABSOLUTE", str(outside))}})
    )
    with pytest.raises(ModelError, match="leads outside"):
        lipcheck.load(folder)


def test_a_hub_cache_is_followed_and_other_links_are_not(folder, tmp_path):
    repository = tmp_path / "models--org--name"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for blob, name in enumerate([INDEX, "a.safetensors", "b.safetensors"]):
        (folder / name).rename(repository / "blobs" / str(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (snapshot / "notes").symlink_to(folder / "pooling" / "config.json")
    assert_layers_at(snapshot / INDEX, 2)
    output = rewritten(snapshot, HALVED)
    assert [path.name for path in output.iterdir() if path.is_symlink()] == ["notes"]
    assert load_file(output / "a.safetensors")["h.10.weight"][0, 0] == 1
    assert_layers_at(snapshot, 2)


def test_a_missing_shard_is_named(folder):
    (folder / "b.safetensors").unlink()
    with pytest.raises(ModelError, match=r"b\.safetensors does not exist"):
        lipcheck.load(folder)


WEIGHTS = {
    name: 3 * torch.randn(shape, generator=torch.Generator().manual_seed(len(name)))
    for name, shape in {"a.weight": (6, 8), "a.bias": (6,), "last.weight": (2, 6)}.items()
}


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "hub" / "more").mkdir(parents=True)
    save_file(WEIGHTS, tmp_path / "hub" / "model.safetensors")
    return tmp_path / "hub"


def rescaled(hub, in_place):
    output = None if in_place else hub.parent / "deeper" / "out"
    (hub.parent / "deeper").mkdir()
    return lipcheck.normalize(hub, target=1, per_layer=True, in_place=in_place, output=output).output


@pytest.mark.parametrize("in_place", [False, True])
def test_files_without_the_weights_stay_and_copies_of_them_follow(hub, in_place):
    (hub / ".git").mkdir()
    save_file(WEIGHTS, hub / ".git" / "object")
    save_file(WEIGHTS | {"last.weight": 1.001 * WEIGHTS["last.weight"]}, hub / "more" / "earlier.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.ones(6, 8)}}}, hub / "moments.pt")
    for name in "vocabulary.bin", "more/decoder.onnx", "stats.npz", ".hidden":
        (hub / name).write_bytes(name.encode())
    (hub.parent / "licence").write_text("free")
    (hub / "licence").symlink_to("../licence")
    before = contents(hub)
    (hub / "latest").symlink_to("model.safetensors")
    torch.save({key: each.half() for key, each in WEIGHTS.items()}, hub / "pytorch_model.bin")
    save_file({f"net.{key}": each for key, each in WEIGHTS.items()}, hub / "more" / "backup")
    output = rescaled(hub, in_place)
    assert [path.name for path in before if contents(output).get(path) != before[path]] == [
        "model.safetensors"
    ]
    new = load_file(output / "model.safetensors")
    assert torch.linalg.matrix_norm(new["a.weight"], 2) <= 1 and (output / "latest").is_symlink()
    for key, each in new.items():
        assert torch.allclose(torch.load(output / "pytorch_model.bin")[key].float(), each, atol=1e-3)
        assert torch.equal(load_file(output / "more" / "backup")[f"net.{key}"], each)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_bytes(b"header" + WEIGHTS["a.weight"].T.half().numpy().tobytes()),
        lambda path: np.savez_compressed(path, WEIGHTS["last.weight"].numpy()),
        lambda path: save_file({"first": WEIGHTS["a.weight"]}, path),
    ],
    ids=["an export", "an archive", "some of them"],
)
def test_a_copy_that_cannot_follow_is_refused(hub, save):
    save(hub / "more" / "copy.npz")
    before = contents(hub.parent)
    with pytest.raises(RewriteError, match=r"more/copy\.npz"):
        rescaled(hub, False)
    assert contents(hub.parent) == before
