"""Ranks share work only if they read the same. Each rank is played in turn, in a folder of its own."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
from torch import nn

import lipcheck.cli.command
import lipcheck.ranks
from lipcheck.formats import load_model
from lipcheck.formats.model import Request
from lipcheck.graph.digest import digest_of

pytestmark = pytest.mark.usefixtures("upper_only")


@pytest.fixture
def second_rank(cli, monkeypatch):
    """Runs a line in the folder `first`, and then in `second` against what the first rank said."""
    said = []

    def play(line):
        monkeypatch.setattr(lipcheck.cli.command, "rank_count", lambda: 2)
        monkeypatch.setattr(lipcheck.ranks, "exchange", lambda value: said.append(value) or [value] * 2)
        with chdir("first"):
            assert cli(line).code == 0
        monkeypatch.setattr(lipcheck.ranks, "exchange", lambda value: [said.pop(0), value])
        with chdir("second"):
            return cli(line)

    return play


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: None, None),
        (lambda: flip_a_bit(Path("second/weights.bin")), "model's files"),
        (lambda: np.savez("second/box.npz", lo=0, hi=2), "input range"),
        (lambda: np.savez("second/d.npz", x=np.ones((1, 1, 8, 8))), "data"),
        (lambda: Path("second/lipcheck.yaml").write_text("norm: 1\n"), "norm"),
    ],
    ids=["nothing", "external data", "range", "data", "config"],
)
def test_what_differs_is_named(second_rank, samples, change, named):
    Path("first").mkdir()
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(samples / "mlp.onnx"), "first/m.onnx", **external)
    np.savez("first/box.npz", lo=0, hi=1)
    np.savez("first/d.npz", x=np.zeros((1, 1, 8, 8)))
    shutil.copytree("first", "second")
    change()
    outcome = second_rank("estimate m.onnx --input-range box.npz --data d.npz")
    assert outcome.code == (2 if named else 0)
    assert named is None or f"differ in the {named}" in outcome.err


def test_the_digest_of_a_graph_sees_a_constant_in_the_code():
    def digest(gain):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LeakyReLU(gain))
        nn.init.eye_(model[0].weight)
        return digest_of(load_model(model, Request()).graph)

    assert digest(0.5) == digest(0.5) != digest(3.0)
