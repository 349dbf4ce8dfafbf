"""Reads arrays from an .npz, once their headers show that they will not fill the memory."""

from __future__ import annotations

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from lipcheck.errors import UsageError

DAMAGE = (
    ValueError, TypeError, SyntaxError, TokenError, EOFError, MemoryError, OverflowError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip
"""What numpy and zipfile raise for a damaged file."""
GROWTH = 100
"""Real data shrinks far less than this when it is packed, and zeros shrink a thousand times."""
_LONGEST_HEADER = 2**14


@dataclass(frozen=True)
class Limit:
    """In bytes, at 8 for each number, as each is widened to that."""

    always: int
    most: int

    def for_file(self, size: int) -> int:
        return min(max(self.always, GROWTH * size), self.most)


@dataclass(frozen=True)
class RowReader:
    """Slices of an array's first axis. In a packed file, going back means starting again."""

    stream: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.stream.seek(self.offset + start * width)
        content = self.stream.read((stop - start) * width)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])


class Archive:
    def __init__(self, path: Path, members: zipfile.ZipFile) -> None:
        self._path, self._zip = path, members
        self._members = {each.filename.removesuffix(".npy"): each for each in members.infolist()}
        self.names = list(self._members)

    def read(self, names: Iterable[str], limit: Limit) -> dict[str, np.ndarray]:
        members = {name: self._members[name] for name in names}
        size = sum(map(self._widened, members.values()))
        # Arrays that are not read do not count, so that padding buys no room.
        packed = min(sum(each.compress_size for each in members.values()), self._path.stat().st_size)
        if size > (most := limit.for_file(packed)):
            advice = "Use a part of it" if size > limit.most else "If that is meant, save it with numpy.savez"
            raise UsageError(
                f"{self._path} unpacks to {size >> 20:,} MiB of 8-byte numbers, past the limit of "
                f"{most >> 20:,} MiB for a file of its size. {advice}."
            )
        return {name: array_of(self._zip, member) for name, member in members.items()}

    def rows(self, name: str, limit: Limit) -> RowReader | np.ndarray:
        """Only an array that is stored column by column has to be read whole."""
        member = self._members[name]
        size = self._widened(member)
        shape, dtype, length = header_of(self._zip, member)
        stream = self._zip.open(member)
        if not shape or size > limit.always * shape[0] or _header(stream)[1]:
            stream.close()
            return self.read([name], limit)[name]
        if dtype.hasobject or min(shape) < 0 or length != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"'{name}' does not hold the numbers that it declares")
        return RowReader(stream, member.file_size - length, shape, dtype)

    def _widened(self, member: zipfile.ZipInfo) -> int:
        # zipfile unpacks other methods without a limit on the result.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"'{member.filename}' is not packed as numpy packs")
        shape, dtype, _ = header_of(self._zip, member)
        return abs(math.prod(shape)) * max(dtype.itemsize, 8)


def header_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape and type that a member declares, and how many bytes follow its header."""
    with archive.open(member) as stream:
        shape, _, dtype, length = _header(stream)
    return shape, dtype, member.file_size - length


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    start = io.BytesIO(stream.read(_LONGEST_HEADER))
    read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    return *read_header(start), start.tell()


def array_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        return npy.read_array(stream, allow_pickle=False)


@contextmanager
def open_npz(path: str | os.PathLike[str]) -> Iterator[Archive]:
    with zipfile.ZipFile(path) as members:
        yield Archive(Path(path), members)
