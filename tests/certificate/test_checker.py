"""The independent checker of the docs agrees with `verify`."""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck

ROOT = Path(__file__).parents[2]
CHECKER = ROOT / "docs/examples/check_certificate.py"
checker = runpy.run_path(str(CHECKER))


def exported(folder, *layers):
    torch.onnx.export(nn.Sequential(*layers), (torch.zeros(1, 4),), folder / "m.onnx", dynamo=False)
    return folder / "m.onnx"


def chain(folder, activation):
    torch.manual_seed(0)
    return exported(folder, nn.Linear(4, 9), activation(), nn.Linear(9, 7), activation(), nn.Linear(7, 2))


def verdicts(model, path):
    return checker["main"](model, path), lipcheck.verify(model, certificate=path).passed


def test_it_is_short_and_uses_none_of_lipcheck():
    text = CHECKER.read_text()
    nodes = list(ast.walk(ast.parse(text)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported == {"math", "sys", "numpy", "onnx"} and len(text.splitlines()) < 300


@pytest.mark.parametrize(
    ("activation", "tight"),
    [
        (nn.ReLU, False),
        (nn.ReLU, True),
        (nn.Tanh, False),
        (nn.Sigmoid, False),
        (nn.LeakyReLU, False),
    ],
)
def test_both_accept_the_claim_and_refuse_a_lower_one(activation, tight, tmp_path):
    model, path = chain(tmp_path, activation), tmp_path / "c.npz"
    upper = lipcheck.estimate(model, tight=tight, certificate=path).network.upper
    entries = dict(np.load(path))
    with np.errstate(all="ignore"):
        found = checker["proved_bound"](checker["read_chain"](model), np.load(path))
    assert found == pytest.approx(upper, rel=1e-8)
    assert verdicts(model, path) == (0, True)
    np.savez(path, **entries | {"upper": entries["upper"] * (1 - 1e-6)})
    assert verdicts(model, path) == (1, False)
    np.savez(path, **entries | {key: value - 2 for key, value in entries.items() if "multipliers" in key})
    assert verdicts(model, path) == (1, False)


def test_the_sample_model(tmp_path):
    model = ROOT / "sample_models/mlp.onnx"
    lipcheck.estimate(model, certificate=tmp_path / "c.npz")
    assert verdicts(model, tmp_path / "c.npz") == (0, True)


def test_what_it_does_not_cover_is_no_pass(tmp_path):
    model = exported(tmp_path, nn.Linear(4, 4), nn.Softmax(1))
    lipcheck.estimate(model, certificate=tmp_path / "c.npz")
    assert checker["main"](model, tmp_path / "c.npz") == 2
