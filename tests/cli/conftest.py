import json
import shlex
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch import nn

from lipcheck.cli import run
from lipcheck.options.settings import Settings


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: Outcome(run(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def save_chain(tmp_path):
    """Saves diag(first), ReLU, diag(second). Its constant is the largest product of two matching entries."""

    def save(name="m.pt", first=(2.0, 1.0), second=(3.0, 1.0)):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
        model.load_state_dict(
            {"0.weight": torch.tensor(first).diag(), "2.weight": torch.tensor(second).diag()}
        )
        torch.save(model, tmp_path / name)
        return model

    return save


@pytest.fixture
def upper_only(monkeypatch):
    """For tests of what surrounds the analysis, in which the searches would take nearly all the time."""
    effort = Settings.effort

    def least(settings, **given):
        return replace(effort(settings, **given), observe=False, tight=False, gap=None)

    monkeypatch.setattr(Settings, "effort", least)
