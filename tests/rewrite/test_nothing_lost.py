"""A write that is stopped at any step leaves the old model or the whole new one, in every file layout."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from safetensors.torch import save_file

import lipcheck
from lipcheck.errors import UsageError

WEIGHT = 3 * torch.eye(20)
STEPS = {"os.mkdir", "os.rename", "os.chmod", "os.remove", "os.rmdir", "shutil.copyfile"}
WATCHERS = []


def audit(event, arguments):
    if WATCHERS and (event in STEPS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        watch = WATCHERS.pop()  # Its own work is not watched.
        watch()
        WATCHERS.append(watch)


@pytest.fixture(scope="module", autouse=True)
def audited():
    sys.addaudithook(audit)


@contextmanager
def before_each_step(watch):
    """Calls `watch` before each change to the disk, until it raises."""
    WATCHERS.append(watch)
    try:
        yield
    finally:
        WATCHERS.clear()


def state_dict(folder):
    torch.save({"a.weight": WEIGHT}, folder / "model.pt")
    return folder / "model.pt"


def external_data(folder):
    text = "g (float[1,20] x) => (float[1,20] y) {y = MatMul(x, w)}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(WEIGHT), "w"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return folder / "model.onnx"


def shard_index(folder):
    files = {f"{name}.weight": f"{name}.safetensors" for name in "ab"}
    for key, file in files.items():
        save_file({key: WEIGHT}, folder / file)
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return index


def shard_folder(folder):
    (folder / "hub").mkdir()
    return shard_index(folder / "hub").parent


def visible(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {file: (folder / file).read_bytes() for file in files if not str(file).startswith(".lipcheck-")}


class Write:
    """One run of `normalize`, with the files before it and after it."""

    def __init__(self, layout, in_place, folder):
        self.layout, self.in_place, self.folder = layout, in_place, folder
        self.reset()
        self.old = visible(folder)
        self.run()
        self.new = visible(folder)
        assert self.new != self.old
        self.reset()

    def reset(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.model = self.layout(self.folder)

    def run(self):
        lipcheck.normalize(self.model, target=1, per_layer=True, in_place=self.in_place)

    def assert_untouched(self):
        assert visible(self.folder) == self.old
        assert not list(self.folder.glob(".*"))

    def assert_whole(self, files):
        """Before the commit, whole data files under new names may already stand beside the old version."""
        if files != self.new:
            assert self.old.items() <= files.items()
            for file in files.keys() - self.old.keys():
                assert files[file] == self.new[file]
                assert len(file.parts) == 1 and file.suffix in (".data", ".safetensors")


@pytest.fixture(params=[state_dict, external_data, shard_index, shard_folder])
def layout(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["in place", "beside"])
def write(request, layout, tmp_path):
    return Write(layout, request.param, tmp_path / "models")


def test_the_disk_is_whole_at_every_step_where_a_kill_could_land(write):
    states = []
    with before_each_step(lambda: states.append(visible(write.folder))):
        write.run()
    assert write.old in states and write.new in states
    for files in states:
        write.assert_whole(files)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_ctrl_c_or_a_full_disk_at_any_step_changes_all_or_nothing(write, error):
    for last in count():
        steps = count()

        def fail(steps=steps, last=last):
            if next(steps) == last:
                raise error

        try:
            with before_each_step(fail):
                write.run()
        except UsageError as refusal:
            assert "No space left on device. Nothing was changed" in str(refusal)
            write.assert_untouched()
        except KeyboardInterrupt:
            if visible(write.folder) == write.new:
                break
            write.assert_untouched()
        else:
            break
    assert last > 2
    assert visible(write.folder) == write.new


def test_a_disk_that_fills_halfway_through_a_file_changes_nothing(write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UsageError, match="Nothing was changed"):
            write.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write.assert_untouched()


SIGNALLED = """
import os, signal, sys
from lipcheck.cli import main
number, model = int(sys.argv.pop(1)), sys.argv[2]
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda name, args: name == "os.rename" and args[1] == model and signal.raise_signal(number))
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_real_signal_between_the_data_and_the_model(number, tmp_path):
    write = Write(external_data, True, tmp_path.resolve() / "models")
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), "normalize", write.model]
    code = subprocess.run(
        [*command, "--target", "1", "--per-layer", "--in-place"], capture_output=True
    ).returncode
    if number == signal.SIGKILL:
        assert code == -number
        write.assert_whole(visible(write.folder))
        write.run()
        assert visible(write.folder) == write.new
        assert not list(write.folder.glob(".*"))
    else:
        assert code == 2
        write.assert_untouched()


def test_the_output_cannot_replace_the_data_of_its_model(tmp_path):
    model = external_data(tmp_path)
    before = visible(tmp_path)
    with pytest.raises(UsageError, match="belongs to the model"):
        lipcheck.normalize(model, target=1, output=tmp_path / "model.onnx.data")
    assert visible(tmp_path) == before


def test_a_linked_model_is_not_parted_from_its_new_data(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    external_data(blobs)
    for blob in blobs.iterdir():
        (tmp_path / blob.name).symlink_to(blob)
    before = visible(tmp_path)
    with pytest.raises(UsageError, match="links into another folder"):
        lipcheck.normalize(tmp_path / "model.onnx", target=1, in_place=True)
    assert visible(tmp_path) == before
