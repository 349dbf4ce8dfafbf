"""What reports and certificates say of a region, and that stored ones still compare."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lipcheck
from lipcheck.render import render
from lipcheck.render.report import report_document

STORED = Path(__file__).parents[1] / "fixtures/stored/gate"
REGION = {"around": [[0.5, -1.25]], "within": 0.25, "input_range": ([[0, -math.inf]], [[1, 5]])}


@pytest.fixture
def chain():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[2].weight.data = torch.tensor([2.0, 1]).diag(), torch.tensor([3.0, 1]).diag()
    return model


def test_a_stored_sample_and_a_digested_box_still_compare(chain):
    assert lipcheck.check(chain, baseline=STORED / "region.json", **REGION)
    replayed = lipcheck.verify(chain, certificate=STORED / "region.npz", **REGION)
    assert replayed and not replayed.notices


@pytest.mark.parametrize("other", [{"around": [[0.5, -1.0]]}, {"input_range": ([[0, -9]], [[1, 5]])}])
def test_another_region_is_told_apart(chain, other):
    for baseline in (STORED / "region.json", lipcheck.estimate(chain, **REGION)):
        with pytest.raises(lipcheck.SettingError, match="another") as refusal:
            lipcheck.check(chain, baseline=baseline, **REGION | other)
        assert "1.25" not in str(refusal.value)


@pytest.mark.parametrize("sample", [[61.40625, 87.28125, 43.65625], [61.40625] * 3], ids=["plain", "flat"])
@pytest.mark.parametrize("norm", [2, "inf"])
def test_a_sample_cannot_be_read_from_what_is_committed(tmp_path, sample, norm):
    """Nor from where the branching cut its ball."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    model[0].bias.data = -model[0].weight.data @ torch.tensor(sample)
    options = {"around": [sample], "within": 0.5, "norm": norm, "gap": 0.02}
    report = lipcheck.estimate(model, certificate=tmp_path / "c.npz", **options)
    with np.load(tmp_path / "c.npz") as saved:
        text = json.dumps(report.to_dict()) + saved["made_for"].item()
        reals = np.concatenate([saved[name].ravel() for name in saved if saved[name].dtype.kind == "f"])
    assert "61.4" not in text
    assert np.abs(reals[:, None] - np.array(sample)).min() > 0.5


def test_a_box_of_twenty_entries_is_shown_entry_by_entry():
    lo = np.arange(20) + 0.125
    report = lipcheck.estimate(nn.Linear(20, 1), input_range=(lo[None], lo[None] + 0.5))
    assert report.to_dict()["options"]["input_range"] == [lo.tolist(), (lo + 0.5).tolist()]
    for format in ("text", "markdown", "html", "junit"):
        page = render([report_document(report)], format)
        assert all(f"{end}" in page for end in (*lo, *(lo + 0.5))), format
