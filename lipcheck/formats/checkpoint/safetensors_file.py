"""Safetensors files, read and written one tensor at a time.

The safetensors library maps the whole file, which counts against a cap on address space.
"""

import json
import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.files import sha256_of
from lipcheck.formats.checkpoint.naming import natural_order
from lipcheck.formats.checkpoint.scaling import changed
from lipcheck.formats.checkpoint.store import Edits, Stored
from lipcheck.formats.detect import damaged
from lipcheck.ops.assembly import MOST_NODES
from lipcheck.progress import track

MOST_JSON_BYTES = 2**26

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._spans: dict[str, tuple[int, int]] = {}
        try:
            self._tensors = self._read_header()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise damaged(path, error) from error
        self.groups = {"": self._tensors}

    def sha256(self) -> str:
        return sha256_of(self.path)

    def write(self, edits: Edits, destination: Path) -> None:
        """Every byte outside the edited tensors stays as it was."""
        shutil.copyfile(self.path, destination)
        with destination.open("rb+") as handle:
            for name in track(f"Writing {self.path.name}", [name for name in self._tensors if name in edits]):
                handle.seek(self._spans[name][0])
                handle.write(_bytes_of(changed(name, self._read(name), edits[name])))

    def _read_header(self) -> dict[str, Stored]:
        with self.path.open("rb") as handle:
            length = int.from_bytes(handle.read(8), "little")
            if length > MOST_JSON_BYTES:
                raise ValueError(f"its header is past the limit of {MOST_JSON_BYTES:,} bytes")
            header = json.loads(handle.read(length))
        if len(header) > MOST_NODES:
            raise ValueError(f"it is past the limit of {MOST_NODES:,} tensors")
        metadata = header.pop("__metadata__", None) or {}
        # save_model stores a shared tensor once, and lists its other names here.
        ties = {name: kept for name, kept in metadata.items() if kept in header and name not in header}
        annotated = bool(metadata.keys() - {"format", *ties})
        tensors = {name: self._entry(name, entry, 8 + length, annotated) for name, entry in header.items()}
        tensors |= {name: replace(tensors[kept], name=name) for name, kept in ties.items()}
        position = 8 + length
        for start, end in sorted(self._spans.values()):
            if start != position:
                raise ValueError("its tensors overlap or leave a gap")
            position = end
        if position != (size := self.path.stat().st_size):
            raise ValueError(f"its header declares {position:,} bytes, and it has {size:,}")
        # The format keeps no order.
        return {name: tensors[name] for name in sorted(tensors, key=lambda name: (natural_order(name), name))}

    def _entry(self, name: str, entry: Any, data_start: int, annotated: bool) -> Stored:
        if entry["dtype"] not in _DTYPES:
            raise ModelError(
                f"'{name}' in {self.path} has the dtype {entry['dtype']}, which lipcheck cannot read. "
                "Use float weights."
            )
        shape, dtype, (start, end) = tuple(entry["shape"]), _DTYPES[entry["dtype"]], entry["data_offsets"]
        counts = all(type(number) is int and 0 <= number < 2**62 for number in (*shape, start, end))
        if not counts or len(shape) > 64 or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the shape of '{name}' does not match its bytes")
        self._spans[name] = data_start + start, data_start + end
        return Stored(name, name, shape, dtype, partial(self._read, name), annotated=annotated)

    def _read(self, name: str) -> Tensor:
        stored, (start, end) = self._tensors[name], self._spans[name]
        tensor = torch.empty(stored.shape, dtype=stored.dtype)
        try:
            with self.path.open("rb") as handle:
                handle.seek(start)
                if end > start and handle.readinto(_bytes_of(tensor)) != end - start:
                    raise EOFError("it changed while it was being read")
        except (OSError, EOFError) as error:
            raise damaged(self.path, error) from error
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
