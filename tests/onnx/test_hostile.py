"""Input past a limit is refused quickly, and a damaged file gives no traceback, hang or unproved pass."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.seeds import seeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")


def results(*arguments):
    process = subprocess.run(
        [sys.executable, "-m", "tests.onnx.hostile", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, (process.stdout[-300:], process.stderr[-3000:])
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.slow
def test_a_bomb_is_refused_by_a_stated_limit():
    refusals = results("bombs")
    assert len(refusals) > 25
    for refusal in refusals:
        assert "limit" in refusal["message"] or "nested too deeply" in refusal["message"], refusal


def test_a_mutant_is_refused_or_soundly_bounded():
    count = len(seeds(40))
    mutants = results("mutants", str(count))
    passed = [mutant for mutant in mutants if mutant.get("passed")]
    assert len(mutants) == count and 0.1 * count < len(passed) < 0.9 * count
    for mutant in passed:
        assert mutant["status"] == "certified" and (mutant["secant"] or 0) <= mutant["upper"], mutant
