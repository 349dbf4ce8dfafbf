"""Stored certificates keep proving their claims. All but that of the requirements are of version 1."""

from pathlib import Path

import numpy as np
import pytest

import lipcheck
from lipcheck import budget

STORED = Path(__file__).parents[1] / "fixtures/stored/certificates"


@pytest.mark.parametrize(
    ("model", "certificate", "options"),
    [
        ("mlp.onnx", "mlp.npz", {"max_bound": 78.2}),
        ("cnn.onnx", "cnn.npz", {}),
        ("controller.pt", "controller.npz", {"input_range": (-1, 1), "max_bound": 9.6}),
    ],
)
def test_a_stored_certificate_verifies(model, certificate, options, samples):
    assert lipcheck.verify(samples / model, certificate=STORED / certificate, **options).passed


@pytest.mark.parametrize(
    ("model", "certificate", "options"),
    [
        ("small.pt", "projective.npz", {}),
        ("small.pt", "gains.npz", {"gains": True, "input_range": (-2, 2), "norm": "inf"}),
        ("small.pt", "ball.npz", {"around": STORED / "point.npz", "within": 1.0}),
        ("wide.pt", "lipsdp.npz", {}),
        ("spelt.pt", "spelt.npz", {"input_range": (-1, 1), "input_shape": (1, 2)}),
    ],
)
def test_a_stored_tree_proves_its_claim_with_no_new_split(model, certificate, options, monkeypatch):
    monkeypatch.setattr("lipcheck.search.migration._Completion", None)
    report = lipcheck.verify(STORED / model, certificate=STORED / certificate, **options)
    assert report.passed and report.network.method == "branch and bound"


def test_a_stored_certificate_of_equilibrium_layers_verifies_for_its_own_weights_only():
    options = {"certificate": STORED / "equilibria.npz"}
    assert lipcheck.verify(STORED / "equilibria.pt", **options).passed
    assert not lipcheck.verify(STORED / "equilibria.pt", output_scale=0.1, **options).passed


REQUIREMENTS = {
    "input_range": (-1, 1),
    "output_range": {"0": (-2.2, 2.2)},
    "slope_range": {"0/0": (-8.6, 8.6)},
    "property": STORED / "torque.vnnlib",
}


def test_stored_proofs_of_requirements_verify(samples):
    def passed(name):
        checks = lipcheck.verify(samples / "controller.pt", certificate=STORED / name, **REQUIREMENTS).checks
        return [check.verdict == "pass" for check in checks[1:]]

    assert passed("requirements.npz") == [True] * 3 and passed("controller.npz") == [False] * 3


def test_a_stored_tree_that_falls_short_is_grown(monkeypatch, samples):
    monkeypatch.setattr(budget, "DERIVATIVE_SYMBOLS", 2)
    options = {"certificate": STORED / "controller.npz", "input_range": (-1, 1)}
    assert lipcheck.verify(samples / "controller.pt", **options).passed
    monkeypatch.setattr(budget, "TREE_WORK", 1)
    assert not lipcheck.verify(samples / "controller.pt", **options).passed


def test_stored_slopes_are_found_again(samples):
    digit = np.load(samples / "digits.npz")["x"][:1]
    for model, certificate, options in [
        (samples / "mlp.onnx", "slopes.npz", {"norm": "inf", "input_range": (digit - 0.1, digit + 0.1)}),
        (STORED / "small.pt", "held_slopes.npz", {"norm": 1}),
        (STORED / "wide.pt", "tuned_ranges.npz", {"norm": "inf", "input_range": (0, 0.1)}),
    ]:
        report = lipcheck.verify(model, certificate=STORED / certificate, **options)
        assert report.passed and report.network.method == "linear", certificate


def test_a_stored_certificate_proves_no_steeper_function(samples):
    options = {
        "certificate": STORED / "slopes.npz",
        "norm": "inf",
        "input_range": (0, 1),
        "output_scale": 0.2,
    }
    assert not lipcheck.verify(samples / "mlp.onnx", **options).passed


def test_multipliers_that_no_longer_fit_their_ranges_are_found_again(tmp_path):
    options = {"input_range": (0, 0.1), "certificate": tmp_path / "proof.npz"}
    assert lipcheck.estimate(STORED / "wide.pt", **options).network.method == "ellipsoid"
    with np.load(options["certificate"]) as stored:
        unfit = {name: array - 1 if "log_multipliers" in name else array for name, array in stored.items()}
    for version in (1, 2):
        np.savez(options["certificate"], **unfit | {"version": np.int64(version)})
        assert lipcheck.verify(STORED / "wide.pt", **options).passed == (version == 1)
