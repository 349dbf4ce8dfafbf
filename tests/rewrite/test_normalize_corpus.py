"""`normalize` and then `check` on files that other people trained, with onnxruntime as the judge."""

import csv
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph

import lipcheck
from lipcheck.cli import run
from lipcheck.errors import RewriteError

pytestmark = pytest.mark.slow


def files(expect):
    folder = os.environ.get("LIPCHECK_CORPUS")
    if not folder:
        return []
    with (Path(folder) / "INDEX.tsv").open() as index:
        return [row["file"] for row in csv.DictReader(index, delimiter="\t") if row["expect"] == expect]


def outputs(path):
    session, generator = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    (given,) = session.get_inputs()
    shape = [length if isinstance(length, int) and length else 1 for length in given.shape]
    samples = generator.random((16, *shape)).astype("f8" if "double" in given.type else "f4")
    return np.stack([session.run(None, {given.name: x})[0].ravel() for x in samples]).astype("f8")


@pytest.mark.parametrize("file", [file for file in files("certified") if file != "cgan_32.onnx"])
def test_a_certified_model_passes_the_gate_with_its_predictions(file, corpus, tmp_path):
    result = lipcheck.normalize(corpus / file, target=1.0, output=tmp_path / file)
    assert run(["check", str(result.output), "--max-bound", "1.0", *["--tight"] * result.needs_tight]) == 0
    try:
        old = outputs(corpus / file)
    except (Fail, InvalidGraph):
        pytest.skip("The gate passed, but onnxruntime does not run the original")
    new = outputs(result.output)
    if not result.logits:
        assert np.linalg.norm(new / result.alpha - old) <= 1e-4 * np.linalg.norm(old)
    if old.shape[1] > 1:
        assert (new.argmax(1) == old.argmax(1)).all()


@pytest.mark.parametrize("file", files("weights-only"))
def test_a_weights_only_file_passes_the_layer_gate(file, corpus, tmp_path, capsys):
    output = str(tmp_path / file)
    if run(["normalize", str(corpus / file), "--target", "1.0", "--per-layer", "-o", output]):
        assert "is under spectral_norm" in capsys.readouterr().err and not list(tmp_path.iterdir())
    else:
        assert run(["check", output, "--max-layer", "1.0"]) == 0


@pytest.mark.parametrize(
    ("file", "options"),
    [("sklearn_mlp.onnx", {"until": "probabilities"}), ("vit_pgd.onnx", {"input_range": (0, 1)})],
)
def test_a_model_that_needs_a_cut_or_a_range_passes_the_gate_there(file, options, corpus, tmp_path):
    result = lipcheck.normalize(corpus / file, target=1.0, output=tmp_path / file, **options)
    assert lipcheck.check(result.output, max_bound=1.0, **options)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        # Its angles are outputs and also feed a sine, so they can neither change nor stay.
        ("ml4acopf_14.onnx", {}, "No rescaling"),
        ("cgan_32.onnx", {}, "more than a constant"),
        ("ultraface_rfb320.onnx", {"until": "scores"}, "would underflow"),
    ],
)
def test_a_certified_model_that_no_factor_serves_is_refused(file, options, message, corpus, tmp_path):
    with pytest.raises(RewriteError, match=message):
        lipcheck.normalize(corpus / file, target=1.0, output=tmp_path / file, **options)
    assert not list(tmp_path.iterdir())
