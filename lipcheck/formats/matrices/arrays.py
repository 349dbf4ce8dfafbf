"""What the formats share that are read whole into numpy arrays."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from lipcheck.errors import ModelError
from lipcheck.files import sha256_of
from lipcheck.formats.checkpoint.scaling import changed
from lipcheck.formats.checkpoint.store import Edits, StateDict, Stored

MOST_BYTES = 2**28
"""Of the arrays in memory, where whole numbers take eight bytes each."""


def past_limit(path: Path) -> ModelError:
    return ModelError(
        f"{path} holds more than the limit of {MOST_BYTES:,} bytes for its format, once unpacked. "
        "Use safetensors or ONNX."
    )


class Arrays:
    """A store of named arrays. A format says how to save it again with some of them replaced."""

    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self.arrays = path, arrays
        tensors = {name: self._tensor(name) for name in arrays}
        self.groups: Mapping[str, StateDict] = {
            "": {name: Stored(name, name, tuple(t.shape), t.dtype, t.detach) for name, t in tensors.items()}
        }

    def sha256(self) -> str:
        return sha256_of(self.path)

    def write(self, edits: Edits, destination: Path) -> None:
        edited = [stored for name, stored in self.groups[""].items() if name in edits]
        self.save({s.name: changed(s.name, s.read(), edits[s.name]).numpy() for s in edited}, destination)

    def save(self, replaced: Mapping[str, np.ndarray], destination: Path) -> None:
        raise NotImplementedError

    def _tensor(self, name: str) -> torch.Tensor:
        """Whole numbers that were typed in count as reals, but small integer types are quantised."""
        array = self.arrays[name]
        if array.dtype.kind not in "biufc" or array.itemsize > (16 if array.dtype.kind == "c" else 8):
            raise ModelError(f"'{name}' in {self.path} has the type {array.dtype}. Store it as float64.")
        typed = array.dtype.kind == "i" and array.itemsize >= 4 and np.abs(array).max(initial=0) < 2**53
        dtype = np.float64 if typed else array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"]))
