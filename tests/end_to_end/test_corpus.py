"""Files that other people trained and published behave as their index says."""

import csv
import os
from pathlib import Path

import pytest

import lipcheck
from lipcheck.errors import TrustError


def index():
    folder = os.environ.get("LIPCHECK_CORPUS")
    if not folder:
        return []
    with (Path(folder) / "INDEX.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


STATUSES = {
    "certified": {"certified"},
    "unbounded": {"unbounded", "unsupported"},
    "either": {"certified", "unbounded", "unsupported"},
    "weights-only": {"weights-only"},
}


@pytest.mark.parametrize("row", index(), ids=lambda row: row["file"])
def test_file_behaves_as_the_index_says(row, corpus):
    if row["expect"] == "needs-trust":
        with pytest.raises(TrustError, match="--trust"):
            lipcheck.estimate(corpus / row["file"])
        return
    network = lipcheck.estimate(corpus / row["file"]).network
    assert network.status in STATUSES[row["expect"]]
    if network.status != "certified":
        assert network.reasons
        return
    assert float(row["floor"] or 0) <= network.upper <= float(row["product"] or "inf") * 1.005
    assert 0 < network.lower <= network.upper <= network.product
    assert network.lower >= float(row["floor"] or 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("sklearn_mlp.onnx", {"until": "probabilities"}),
        ("ultraface_rfb320.onnx", {"until": "scores"}),
        ("vit_pgd.onnx", {"input_range": (0, 1)}),
        ("ml4acopf_14.onnx", {"input_range": (0, 1)}),
        ("lsnc_quadrotor.onnx", {"input_range": (-1, 1)}),
    ],
)
def test_a_cut_or_a_range_gives_a_certificate(file, options, corpus):
    network = lipcheck.estimate(corpus / file, **options).network
    assert network.status == "certified" and 0 < network.lower <= network.upper


def test_layers_of_a_spectrally_normalised_denoiser_exceed_one(corpus):
    layers = lipcheck.estimate(corpus / "pnp_realsn_simplecnn.pth").layers
    assert len(layers) == 4 and all(1.003 < layer.upper < 1.02 for layer in layers)
