"""Checks the nesting of a MAT-file before scipy reads it, as scipy trusts the types and sizes in it.

One wrong bit can crash the process there, and nothing limits what it unpacks.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from lipcheck.errors import ModelError
from lipcheck.formats.matrices.arrays import MOST_BYTES, past_limit
from lipcheck.ops.assembly import MOST_NODES

_INT32, _UINT32, _MATRIX, _COMPRESSED = 5, 6, 14, 15
_DATA_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _STRUCT, _TEXT = 1, 2, 4
_NUMBER_CLASSES = range(6, 16)
_COMPLEX = 0x800
_DEEPEST = 20
PLAIN = "Save cells W, b and act_fcns alone, or write ONNX with exportONNXNetwork."

Element = tuple[int, memoryview]


class NestingCheck:
    """Raises ValueError or struct.error where the file is damaged."""

    def __init__(self, data: bytes, path: Path) -> None:
        self._path, self._order = path, "<" if data[126:128] == b"IM" else ">"
        self._bytes_left, self._arrays_left = MOST_BYTES, MOST_NODES
        # Doubles may be stored as bytes, which scipy widens.
        self._entries_left = MOST_BYTES // 8
        for kind, body in self._elements(memoryview(data)[128:]):
            for variable in self._elements(self._inflated(body)) if kind == _COMPRESSED else [(kind, body)]:
                self._check_array(variable, 0)

    def _inflated(self, body: memoryview) -> memoryview:
        try:
            data = zlib.decompressobj().decompress(body, self._bytes_left + 1)
        except zlib.error as error:
            raise ValueError(str(error)) from error
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise past_limit(self._path)
        return memoryview(data)

    def _elements(self, data: memoryview) -> Iterator[Element]:
        start = 0
        while start < len(data):
            kind, length = struct.unpack_from(f"{self._order}II", data, start)
            if kind >> 16:  # up to four bytes are packed into the tag
                yield kind & 0xFFFF, data[start + 4 : start + 8][: kind >> 16]
                length = 0
            elif start + 8 + length > len(data):
                raise ValueError("it ends inside an array")
            else:
                yield kind, data[start + 8 : start + 8 + length]
            start += 8 + length + (0 if kind == _COMPRESSED else -length % 8)

    def _check_array(self, element: Element, depth: int) -> None:
        kind, body = element
        self._arrays_left -= 1
        if self._arrays_left < 0 or depth > _DEEPEST:
            raise past_limit(self._path)
        if kind != _MATRIX:
            raise ValueError("it holds something that is no array")
        if not body:
            return
        parts = self._elements(body)
        flags, shape, _name = (next(parts, (0, body[:0])) for _ in range(3))
        word, _ = struct.unpack(f"{self._order}II", flags[1])
        if (group := word & 0xFF) not in (_CELL, _STRUCT, _TEXT, *_NUMBER_CLASSES) or word & _COMPLEX:
            what = "a MATLAB object, a string array, or a sparse or complex matrix"
            raise ModelError(f"{self._path} holds {what}. {PLAIN}")
        sizes = struct.unpack(f"{self._order}{len(shape[1]) // 4}I", shape[1])
        if (
            shape[0] not in (_INT32, _UINT32)
            or not 1 < len(sizes) <= 32
            or struct.unpack_from(f"{self._order}II", body) != (_UINT32, 8)
        ):
            raise ValueError("an array has no valid shape")
        count = math.prod(sizes)
        self._entries_left -= count
        if self._entries_left < 0 or max(sizes) > MOST_BYTES // 8 or (group == _STRUCT and count > len(body)):
            raise past_limit(self._path)
        if group == _STRUCT:
            (_, width), (_, names) = (next(parts, (0, body[:0])) for _ in range(2))
            count *= len(names) // max(1, *struct.unpack(f"{self._order}I", width))
        self._check_content(parts, count if group in (_CELL, _STRUCT) else None, depth)

    def _check_content(self, parts: Iterator[Element], arrays: int | None, depth: int) -> None:
        """`arrays` is how many a cell or a struct holds. Any other array has one element of data."""
        found = 0
        for part in parts:
            found += 1
            if arrays is not None:
                self._check_array(part, depth + 1)
            elif part[0] not in _DATA_TYPES:
                raise ValueError("an array has data of no known type")
        if found != (1 if arrays is None else arrays):
            raise ValueError("an array does not hold what it declares")
