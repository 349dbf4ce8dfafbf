"""Runs code that the user has named or trusted."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from lipcheck import opened
from lipcheck.errors import LipcheckError, ModelError


@contextmanager
def running_user_code(task: str, advice: str, *folders: Path) -> Iterator[None]:
    """Its prints stay out of the report, its random numbers are repeatable and its own, and its failure is
    one ModelError.

    It can import from `folders`. Give none unless the user has named or trusted the code: torch and timm try
    optional imports, which a file beside a stranger's model could answer.
    """
    added = [str(folder.absolute()) for folder in folders]
    sys.path.extend(added)
    try:
        with (
            redirect_stdout(sys.stderr),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            opened.watched(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    except LipcheckError:
        raise
    except (Exception, SystemExit) as error:
        detail = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise ModelError(f"{task} failed with {type(error).__name__}: {detail}. {advice}") from error
    finally:
        for folder in added:
            if folder in sys.path:
                del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
