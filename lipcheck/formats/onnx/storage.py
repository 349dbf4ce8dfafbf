"""The bytes of an ONNX file and of its external data. Nothing outside the model's folder is read."""

from __future__ import annotations

import gzip
import zlib
from collections import Counter
from pathlib import Path, PurePosixPath

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from lipcheck.errors import ModelError
from lipcheck.formats.detect import GZIP

MOST_BYTES = 2**31
"""Protobuf's own limit. Larger models keep their weights in external data."""
_MOST_COMPRESSION = 200
_ALWAYS_UNPACKED = 2**24
_MOST_REREADS = 32


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP


def read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if size > MOST_BYTES:
            raise ModelError(f"{path} is past ONNX's limit of 2 GiB. Save its weights as external data.")
        return _unpacked(path, size) if is_gzip(path) else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ModelError(f"Cannot read {path}: {error}. Check the path, or fetch the file again.") from error


def _unpacked(path: Path, size: int) -> bytes:
    limit = min(MOST_BYTES, max(_ALWAYS_UNPACKED, _MOST_COMPRESSION * size))
    with gzip.open(path) as file:
        if file.seek(limit + 1) > limit:
            raise ModelError(
                f"{path} unpacks to more than the limit of {limit:,} bytes for a file of its size. "
                "If it is sound, unpack it with gunzip first."
            )
        file.seek(0)
        return file.read()


def parse(data: bytes, name: str) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"{name} is not a whole ONNX model: it is truncated, damaged, nested too deeply or in another "
            "format. Export or fetch it again."
        ) from error
    if not model.graph.output:
        raise ModelError(f"{name} is empty or holds no ONNX graph with an output. Export or fetch it again.")
    return model


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


class DataFiles:
    """The external data of the model at `path`."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._bytes_read: Counter[Path] = Counter()

    def with_data(self, tensor: TensorProto) -> TensorProto:
        """The tensor with its bytes inside it."""
        if not is_external(tensor):
            return tensor
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = self._find(location, tensor.name)
        offset, size = int(entries.get("offset", 0)), file.stat().st_size
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ModelError(
                f"The external data file '{location}' is too short to hold '{tensor.name}'. Fetch it again; "
                "if it is a Git LFS pointer, with `git lfs pull`."
            )
        if length > MOST_BYTES:
            raise ModelError(
                f"'{tensor.name}' is past the limit of 2 GiB in one tensor. Check a part of the model."
            )
        self._bytes_read[file] += length
        if self._bytes_read[file] > _MOST_REREADS * size:
            raise ModelError(
                f"The model's tensors overlap in '{location}' past the limit of {_MOST_REREADS} times its "
                "size. Export it with each weight stored once."
            )
        with file.open("rb") as handle:
            handle.seek(offset)
            data = handle.read(length)
        return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)

    def _find(self, location: str, tensor: str) -> Path:
        """Beside the model, or beside its target if it is a link. In a hub cache both files are links."""
        outside = ModelError(
            f"'{tensor}' keeps its data in '{location}', which is outside the model's folder and is not "
            "read. Save the model with its external data beside it."
        )
        relative = PurePosixPath(location)
        if self._path is None or relative.is_absolute() or ".." in relative.parts:
            raise outside
        folder, real_folder = self._path.parent.resolve(), self._path.resolve().parent
        for home in (folder, real_folder):
            file = (home / location).resolve()
            if not (file.is_relative_to(home) or file.parent == real_folder):
                raise outside
            if file.is_file():
                return file
        raise ModelError(
            f"The external data file '{location}', which holds '{tensor}', is missing. "
            f"Put it beside {self._path}."
        )
