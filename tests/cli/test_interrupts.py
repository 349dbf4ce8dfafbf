"""Ctrl-C is never lost, and costs no earlier result."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lipcheck.measurement.measure
from lipcheck import interrupts

ON_IMPORT = """
import os, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.{number})

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
from lipcheck.cli import main
main()
"""

SWALLOWING = """
import signal
from torch import nn

def net():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        pass
    return nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
"""


@pytest.mark.parametrize(("module", "number"), [("numpy", "SIGINT"), ("typer", "SIGTERM")])
def test_a_signal_during_an_import(cli, save_chain, module, number):
    save_chain()
    before = Path("m.pt").read_bytes()
    program = ON_IMPORT.format(module=module, number=number)
    command = [sys.executable, "-c", program, "normalize", "m.pt", "--target", "1", "--in-place"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (2, "error: Interrupted.\n")
    assert Path("m.pt").read_bytes() == before


@pytest.fixture
def listening():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupts.remember_signals()
    yield
    interrupts.heed()
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_signal_that_the_model_s_code_swallows(cli, save_chain, listening):
    torch.save(save_chain().state_dict(), "w.pt")
    Path("swallowing.py").write_text(SWALLOWING)
    before = Path("w.pt").read_bytes()
    outcome = cli("normalize w.pt --arch swallowing.py:net --target 1 --in-place")
    assert (outcome.code, outcome.err) == (2, "error: Interrupted.\n")
    assert Path("w.pt").read_bytes() == before


@pytest.fixture
def interrupt(monkeypatch):
    """From the call on, every analysis ends as one that Ctrl-C cut short."""
    analyse = lipcheck.measurement.measure.analyse

    def cut_short(*args, **kwargs):
        return replace(analyse(*args, **kwargs), interrupted=True)

    return lambda: monkeypatch.setattr(lipcheck.measurement.measure, "analyse", cut_short)


def test_an_unfinished_run_replaces_only_what_is_worse(cli, save_chain, interrupt):
    outputs = "--certificate c.npz --witness w.npz -o r.json"
    save_chain()
    assert cli(f"estimate m.pt {outputs}").code == 0
    certificate, witness, report = (Path(name).read_bytes() for name in ("c.npz", "w.npz", "r.json"))
    interrupt()
    save_chain(second=(4.0, 1.0))
    outcome = cli(f"estimate m.pt {outputs}")
    assert outcome.code == 2 and outcome.json["network"]["upper"] == pytest.approx(8)
    assert (Path("c.npz").read_bytes(), Path("r.json").read_bytes()) == (certificate, report)
    assert Path("w.npz").read_bytes() != witness
    save_chain(second=(2.0, 1.0))
    assert cli(f"estimate m.pt {outputs}").code == 2
    assert (np.load("c.npz")["upper"], np.load("w.npz")["slope"]) == pytest.approx((4, 8))


@pytest.mark.parametrize("line", ["normalize --target 1", "finetune --target 5 --input-range 0,1 --steps 5"])
def test_a_remedy_stops_when_its_search_is_interrupted(cli, save_chain, interrupt, line):
    save_chain()
    before = Path("m.pt").read_bytes()
    interrupt()
    assert cli(f"{line} m.pt --in-place").code == 2
    assert Path("m.pt").read_bytes() == before
