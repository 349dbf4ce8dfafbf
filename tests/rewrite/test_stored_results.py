"""Results that earlier releases pickled, by command. A pickle names each class by its module of that time."""

import pickle
from pathlib import Path

import pytest

import lipcheck

STORED = Path(__file__).parent.parent / "fixtures" / "stored" / "results"
TYPES = {
    "check": "Report", "certify": "Certification", "normalize": "Normalization", "implicit": "Conversion",
    "finetune": "Finetuning",
}  # fmt: skip


@pytest.mark.parametrize("release", ["96da7c6", "fcddd12"])
def test_pickled_results_open(release):
    for command, result in pickle.loads((STORED / f"{release}.pkl").read_bytes()).items():
        assert type(result) is getattr(lipcheck, TYPES[command])
        assert result.to_dict()["schema"] == 1
