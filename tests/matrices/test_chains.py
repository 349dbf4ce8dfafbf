"""`--arch chain:ACTIVATION`, on .npz files and state dicts."""

import io
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import lipcheck
from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.matrices import mat_layout
from lipcheck.formats.matrices import npz as npz_file
from tests.matrices.networks import cell, layers, numbered, points, run, save_mat

WEIGHTS, BIASES = layers()


def state_of(names, weights=WEIGHTS, biases=BIASES):
    pairs = zip(names, weights, biases, strict=True)
    return {
        f"{name}.{leaf}": torch.tensor(array)
        for name, weight, bias in pairs
        for leaf, array in (("weight", weight), ("bias", bias))
    }


def npz(path, *unnamed, **arrays):
    with path.open("wb") as stream:
        np.savez_compressed(stream, *unnamed, **arrays)


SAVERS = {
    "numbered": lambda path: npz(path, **dict(reversed(numbered(WEIGHTS, BIASES).items()))),
    "on the right": lambda path: npz(path, **numbered([w.T for w in WEIGHTS], [b[None] for b in BIASES])),
    "from keras": lambda path: npz(
        path, *(a for w, b in zip(WEIGHTS, BIASES, strict=True) for a in (w.T, b))
    ),
    "big-endian": lambda path: npz(path, **numbered([w.astype(">f8") for w in WEIGHTS], BIASES), note="text"),
    "state dict": lambda path: torch.save({"model": state_of("cba")}, path),
    "unordered": lambda path: save_file(state_of(["in", "hidden", "head"]), path),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_the_layers_run_in_order_and_are_written_back(tmp_path, saver):
    SAVERS[saver](path := tmp_path / "net")
    module = lipcheck.load(path, arch="chain:relu").to_module()
    torch.testing.assert_close(module(points()), run(WEIGHTS, BIASES, points()))
    lipcheck.normalize(path, arch="chain:relu", target=2, output=(out := tmp_path / "out"))
    before, after = module(points()), lipcheck.load(out, arch="chain:relu").to_module()(points())
    torch.testing.assert_close(after / after.norm(), before / before.norm())
    assert lipcheck.check(out, arch="chain:relu", max_bound=2).passed


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("Tanh", torch.tanh),
        ("gelu", functional.gelu),
        ("leaky_relu", nn.LeakyReLU()),
        ("elu:.5", nn.ELU(0.5)),
    ],
)
def test_other_activations(tmp_path, name, step):
    SAVERS["numbered"](path := tmp_path / "net")
    module = lipcheck.load(path, arch=f"chain:{name}").to_module()
    torch.testing.assert_close(module(points()), run(WEIGHTS, BIASES, points(), step))


@pytest.mark.parametrize(
    ("name", "order", "tight"),
    [("relu", 2, True), ("relu", "inf", True), ("tanh", 1, False), ("gelu", 2, False)],
)
def test_without_biases_the_bound_holds_for_every_bias(tmp_path, name, order, tight):
    """With biases of 0 no unit would have a slope on this range, and with others all have."""
    npz(path := tmp_path / "net", w1=np.full((3, 1), -2.0), w2=np.ones((2, 3)), w3=np.ones((1, 2)))
    report = lipcheck.estimate(path, arch=f"chain:{name}", norm=order, input_range=(20, 21), tight=tight)
    assert report.network.lower is None
    assert 12 <= report.network.upper < 16
    assert any("no bias for w1, w2, w3" in each for each in report.assumptions)


@pytest.mark.parametrize("missing", ["b1", "b3"])
def test_without_a_bias_there_are_no_outputs_to_certify(tmp_path, missing):
    npz(path := tmp_path / "net", **{k: v for k, v in numbered(WEIGHTS, BIASES).items() if k != missing})
    np.savez(tmp_path / "data.npz", x=points().numpy(), y=np.zeros(40, dtype=int))
    with pytest.raises(ModelError, match="lacks biases"):
        lipcheck.certify(path, arch="chain:relu", data=tmp_path / "data.npz", radius=0.1)
    with pytest.raises(ModelError, match="lacks biases"):
        lipcheck.load(path, arch="chain:relu").to_module()


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: save_file(state_of("abc", *layers((2, 2, 2, 2))), path), "several orders"),
        (lambda path: npz(path, w1=np.ones((2, 3)), w2=np.ones((4, 5))), "do not follow"),
        (lambda path: npz(path, w1=np.ones((2, 3)), std=np.ones(3)), "std"),
        (lambda path: npz(path, w1=np.ones((2, 3), dtype=np.int8)), "quantised"),
        (lambda path: npz(path, weights=np.array([{}], dtype=object)), "pickled"),
        (lambda path: torch.save(nn.Conv1d(1, 1, 2).state_dict(), path), "no plain dense layer"),
        (
            lambda path: torch.save(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).state_dict(), path),
            "1.weight",
        ),
    ],
)
def test_what_is_no_chain_of_dense_layers_is_refused(tmp_path, save, message):
    save(path := tmp_path / "net")
    with pytest.raises(ModelError, match=message):
        lipcheck.load(path, arch="chain:relu")


@pytest.mark.parametrize("arch", ["chain:", "chain:rleu", "chain:relu:2", "chain:elu:nan", "chain:a.py:f"])
def test_an_unknown_activation_is_never_imported(tmp_path, arch):
    SAVERS["state dict"](path := tmp_path / "net")
    with pytest.raises(UsageError, match="relu, tanh"):
        lipcheck.load(path, arch=arch)


def test_an_array_that_declares_more_than_it_holds_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 2}
    )
    with zipfile.ZipFile(path := tmp_path / "net.npz", "w") as archive:
        archive.writestr("w1.npy", header.getvalue())
    with pytest.raises(ModelError, match="damaged"):
        lipcheck.load(path)


SQUARE = {
    "npz": lambda path, ws, bs: npz(path, **numbered(ws, bs)),
    "mat": lambda path, ws, bs: save_mat(path, W=cell(ws), b=cell(bs)),
    "state dict": lambda path, ws, bs: torch.save(state_of("ab", ws, bs), path),
}


@pytest.mark.parametrize("order", [2, 1, np.inf])
@pytest.mark.parametrize("saver", SQUARE)
def test_square_matrices_are_bounded_on_both_sides_until_one_is_named(tmp_path, saver, order):
    weights, biases = [np.array([[0.2, 7], [0, 0.3]]), np.array([[0.1, 0], [0.5, 2]])], [np.ones(2)] * 2
    SQUARE[saver](path := tmp_path / "net", weights, biases)
    report = lipcheck.estimate(path, arch="chain:relu", norm=order, input_range=(0, 1), tight=order == 2)
    assert report.network.lower is None and "--side" in report.notices[-1]
    for side, (first, second) in {"Wx": weights, "xW": [each.T for each in weights]}.items():
        assert report.network.upper >= np.linalg.norm(second @ first, order)
        module = lipcheck.load(path, arch="chain:relu", side=side).to_module()
        torch.testing.assert_close(module(points()), run([first, second], biases, points()))
    with pytest.raises(ModelError, match="--side"):
        lipcheck.load(path, arch="chain:relu").to_module()


def test_oblong_matrices_may_fit_both_sides_too(tmp_path):
    npz(path := tmp_path / "net", w1=np.array([[1.0, 0, 0], [1, 0, 0]]), w2=np.eye(3, 2)[::-1] * [0, 1])
    assert "--side" in lipcheck.load(path, arch="chain:relu").notices[-1]


def test_a_symmetric_matrix_has_one_reading(tmp_path):
    SQUARE["npz"](path := tmp_path / "net", [np.eye(2)] * 2, [np.ones(2)] * 2)
    assert lipcheck.estimate(path, arch="chain:relu").network.lower == pytest.approx(1)


@pytest.mark.parametrize("save", [npz, partial(save_mat, compressed=True)])
def test_arrays_are_counted_as_they_will_be_widened(tmp_path, monkeypatch, save):
    for module in (mat_layout, npz_file):
        monkeypatch.setattr(module, "MOST_BYTES", 10_000)
    save(path := tmp_path / "net", **{f"w{n}": np.zeros((30, 30), np.int8) for n in (1, 2)})
    with pytest.raises(ModelError, match="limit"):
        lipcheck.load(path)
