"""A certificate: the free numbers of a proof as one immutable value, and its file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from lipcheck.errors import UsageError
from lipcheck.files import staged
from lipcheck.graph import Answer, Choices
from lipcheck.npz import DAMAGE, Limit, open_npz

VERSION = 2
LIMIT = Limit(always=2**27, most=2**32)

_AGAIN = "Make it again with `lipcheck estimate MODEL --certificate FILE.npz`."


@dataclass(frozen=True, eq=False)
class Certificate:
    answers: Mapping[str, Answer]
    """The free numbers at each place of the proof. Nothing else is used to find a bound."""
    upper: float = math.inf
    """The claim. It is infinite where there is none, or where only `log10_upper` can hold it."""
    log10_upper: float = math.inf
    made_for: Mapping[str, Any] = field(default_factory=dict)
    """The options of the run that made it. They only serve to explain a failure."""
    version: int = VERSION
    """Version 1 lacks the slopes of linear bounds."""

    def __post_init__(self) -> None:
        frozen = {path: MappingProxyType(dict(answer)) for path, answer in self.answers.items() if answer}
        object.__setattr__(self, "answers", MappingProxyType(frozen))

    def choices(self, device: str = "cpu") -> Choices:
        def look_up(path: str, question: object) -> Answer:
            return {name: array.clone() for name, array in self.answers.get(path, {}).items()}

        return Choices(look_up, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays: dict[str, Any] = {
            f"{place}/{name}": array.detach().cpu().numpy()
            for place, answer in self.answers.items()
            for name, array in answer.items()
        }
        header: dict[str, Any] = {
            "version": np.int64(self.version),
            "made_for": np.str_(json.dumps(self.made_for)),
        }
        header |= {"upper": np.float64(self.upper), "log10_upper": np.float64(self.log10_upper)}
        with staged(Path(path)) as draft, draft.open("wb") as file:
            # A large proof could pack so well that it would be taken for padding.
            large = sum(8 * array.size for array in arrays.values()) > LIMIT.always / 2
            (np.savez if large else np.savez_compressed)(file, **header, **arrays)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Certificate:
        arrays = _read_arrays(Path(path))
        version = _scalar(arrays, "version", "i", path)
        if not 1 <= version <= VERSION:
            raise UsageError(
                f"{path} is of version {version}, and this lipcheck reads 1 to {VERSION}. Upgrade it."
            )
        upper, log10 = (_scalar(arrays, name, "f", path) for name in ("upper", "log10_upper"))
        if not upper >= 0 or math.isnan(log10):
            raise _damaged(path, "its claim is not a number from 0 up")
        made_for = _options(_scalar(arrays, "made_for", "U", path), path)
        answers: dict[str, dict[str, torch.Tensor]] = {}
        for key, array in arrays.items():
            if array.dtype.kind not in "fiu" or array.dtype.itemsize > 8:
                raise _damaged(path, f"'{key}' does not hold real numbers")
            place, _, name = key.rpartition("/")
            if version == 1 and name.endswith((".g", ".multiplier")):
                continue
            wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
            answers.setdefault(place, {})[name] = torch.from_numpy(wide)
        return Certificate(answers, upper, log10, made_for, version)


def _damaged(path: str | os.PathLike[str], why: str) -> UsageError:
    return UsageError(f"{path} is damaged, or is no certificate: {why}. {_AGAIN}")


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with open_npz(path) as archive:
            return archive.read(archive.names, LIMIT)
    except UsageError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (OSError, *DAMAGE) as error:
        raise _damaged(path, str(error)) from error


def _scalar(arrays: dict[str, np.ndarray], name: str, kind: str, path: str | os.PathLike[str]) -> Any:
    array = arrays.pop(name, None)
    if array is None or array.shape or array.dtype.kind != kind:
        raise _damaged(path, f"it has no proper entry '{name}'")
    return array.item()


def _options(text: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(path, "'made_for' is not a JSON object") from error
