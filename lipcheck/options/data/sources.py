"""Picks the reader for what `--data` names."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.gate.names import read_names
from lipcheck.npz import RowReader, open_npz
from lipcheck.options.arrays import LIMIT, as_numbers, reading
from lipcheck.options.data import tables
from lipcheck.options.data.dataset import Dataset, Rows
from lipcheck.ranks import rank_count, require_alike

MOST_SAMPLES = 10**7

_ADVICE = "Write it with numpy.savez(path, x=x), or give a .csv file or a folder of images."


def with_datasets(options: Mapping[str, Any], arch: str | None, module: object = None) -> dict[str, Any]:
    """The options with a `Dataset` for each table or folder of images, and without `preprocess`."""
    found = {name: value for name, value in options.items() if name != "preprocess"}
    for name in (name for name in ("data", "holdout") if isinstance(found.get(name), str | os.PathLike)):
        path = Path(os.path.expanduser(found[name]))  # noqa: PTH111 - never raises
        if os.path.isdir(path):  # noqa: PTH112 - never raises
            from lipcheck.options.data.images import read_images
            from lipcheck.options.data.preprocessing import preprocessing_for

            found[name] = read_images(
                path, partial(preprocessing_for, options.get("preprocess"), arch, module)
            )
            if rank_count() > 1:  # The command line compares files, and not folders.
                require_alike({name: found[name].digest()})
        elif path.suffix.lower() in tables.SUFFIXES:
            found[name] = tables.read_table(path, read_names(options.get("input_names"), "input"))
    return found


@contextmanager
def streamed(data: Any, inputs: Collection[str]) -> Iterator[Dataset]:
    """The arrays named as these inputs, or else `x`, without reading a file whole."""
    if isinstance(data, Dataset):
        yield data
        return
    with ExitStack() as stack:
        if isinstance(data, str | os.PathLike):
            path = Path(os.path.expanduser(data))  # noqa: PTH111 - never raises
            with reading(path, ".npz", _ADVICE):
                archive = stack.enter_context(open_npz(path))
                keys = _keys(archive.names, inputs, str(path))
                arrays: dict[str, Rows] = {key: _Guarded(path, archive.rows(key, LIMIT)) for key in keys}
        else:
            is_pair = isinstance(data, tuple) and len(data) == 2
            given = data if isinstance(data, Mapping) else {"x": data[0] if is_pair else data}
            arrays = {key: _in_memory(key, given[key]) for key in _keys(list(given), inputs, "The data")}
        counts = {tuple(each.shape[:1]) for each in arrays.values()}
        if len(counts) > 1 or not all(each.shape and math.prod(each.shape) for each in arrays.values()):
            shapes = ", ".join(f"{key} {tuple(each.shape)}" for key, each in arrays.items())
            raise UsageError(f"The data has {shapes}. Give equally many samples of each, and at least one.")
        if len(dataset := Dataset(arrays=arrays)) > MOST_SAMPLES:
            raise UsageError(f"The data is past the limit of {MOST_SAMPLES:,} samples. Use a part of it.")
        yield dataset


def _keys(stored: list[str], inputs: Collection[str], subject: str) -> list[str]:
    if named := [key for key in stored if key in inputs or str(key).partition(".")[0] in inputs]:
        return named if named != ["y"] or "x" not in stored else ["x"]
    if "x" not in stored:
        raise UsageError(
            f"{subject} has no array 'x', nor one named as an input, only {stored[:20]}. {_ADVICE}"
        )
    return ["x"]


def _in_memory(key: str, given: Any) -> Rows:
    if isinstance(given, np.ndarray | Tensor):
        return given
    numbers = as_numbers(given, f"The data's {key}")
    return numbers.long() if np.asarray(given).dtype.kind in "iu" else numbers


@dataclass(frozen=True)
class _Guarded:
    """Damage may show only in a late row."""

    path: Path
    rows: RowReader | np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self.path, ".npz", _ADVICE):
            return self.rows[rows]
