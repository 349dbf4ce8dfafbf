"""Samples from any source, read a few at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.graph import Shape

_DIGESTED_ENTRIES = 2**20


class Rows(Protocol):
    """An array or a tensor, or a file that reads like one. The first axis counts samples."""

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    arrays: Mapping[str, Rows]
    """Under the names of the model's inputs, or as `x`."""
    name_of: Callable[[int], str] = "sample {}".format
    labels: Callable[[], np.ndarray | None] = lambda: None
    """Read late, as a command that needs none should not mind a bad one."""
    classes: int | None = None
    """Where the labels only number some names, how many there are."""
    advice: str = "Store x as (samples, ...) in the model's layout"
    """For samples that do not fit the model."""
    assumptions: tuple[str, ...] = ()
    fingerprint: Callable[[], str] | None = None
    """In place of a digest of the numbers, where those depend on a library's version."""

    def __len__(self) -> int:
        return int(next(iter(self.arrays.values())).shape[0])

    def sample_shape(self, key: str) -> Shape:
        return tuple(self.arrays[key].shape[1:])

    def read(self, key: str, start: int, stop: int) -> Tensor:
        rows = self.arrays[key][start:stop]
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
            rows = torch.from_numpy(rows.astype(rows.dtype.newbyteorder("=")))
        if not isinstance(rows, Tensor) or rows.is_complex():
            raise UsageError(f"The data's {key} must be real numbers, not {rows.dtype}.")
        rows = rows.detach().cpu()
        if len(wrong := (~rows.isfinite()).nonzero()):
            raise UsageError(
                f"The data's {key} must hold only finite numbers, and "
                f"{self.name_of(start + int(wrong[0, 0]))} does not."
            )
        return rows

    def digest(self) -> str:
        """The same for the same samples in the same order, whatever their file or their dtype."""
        if self.fingerprint:
            return self.fingerprint()
        digest = hashlib.sha256()
        for key in sorted(self.arrays):
            step = max(1, _DIGESTED_ENTRIES // max(1, int(np.prod(self.sample_shape(key)))))
            for start in range(0, len(self), step):
                digest.update((self.read(key, start, start + step).float() + 0.0).numpy().tobytes())
        return digest.hexdigest()

    def require_classes(self, count: int) -> None:
        if self.classes not in (None, count):
            raise UsageError(
                f"The data has {self.classes:,} class folders and the model has {count:,} classes, so their "
                "order does not tell the labels. Name each folder by its class number."
            )
