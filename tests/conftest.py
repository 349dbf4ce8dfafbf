import gc
import os
from pathlib import Path

import pytest

# Tests import onnxruntime as an oracle, and its wheel would otherwise report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_collection_finish():
    """Each full collection would otherwise walk all that torch and the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def corpus():
    """A folder of models that other people published, with their expected results in INDEX.tsv."""
    folder = os.environ.get("LIPCHECK_CORPUS")
    if not folder:
        pytest.skip("LIPCHECK_CORPUS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parent.parent / "sample_models"
