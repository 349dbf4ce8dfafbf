"""Matrices in a numpy archive, as ECLipsE stores them."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from lipcheck.errors import LipcheckError, ModelError
from lipcheck.formats.checkpoint.naming import family_of, natural_order
from lipcheck.formats.detect import damaged
from lipcheck.formats.matrices.arrays import MOST_BYTES, Arrays, past_limit
from lipcheck.npz import array_of, header_of
from lipcheck.ops.assembly import MOST_NODES


class Npz(Arrays):
    def __init__(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
                if len(members) > MOST_NODES or sum(_bytes(archive, m, path) for m in members) > MOST_BYTES:
                    raise past_limit(path)
                self._all = {member.filename[:-4]: array_of(archive, member) for member in members}
                if len(self._all) != len(members):
                    raise ValueError("two arrays have one name")
        except LipcheckError:
            raise
        except Exception as error:  # each compression method has errors of its own
            raise damaged(path, error) from error
        names = [name for name, array in self._all.items() if array.dtype.kind not in "US"]
        super().__init__(path, {name: self._all[name] for name in _in_order(names, self._all)})

    def save(self, replaced: Mapping[str, np.ndarray], destination: Path) -> None:
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(destination, "w") as new:
            for member, array in zip(old.infolist(), (self._all | dict(replaced)).values(), strict=True):
                with new.open(member, "w") as stream:
                    npy.write_array(stream, array, allow_pickle=False)


def _in_order(names: list[str], arrays: Mapping[str, np.ndarray]) -> list[str]:
    """As stored, unless the matrices are numbered."""
    families = {family_of(name) for name in names if sum(length > 1 for length in arrays[name].shape) > 1}
    return names if len(families) > 1 else sorted(names, key=natural_order)


def _bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> int:
    """Once widened. numpy reserves what a header declares before it reads, so all are checked first."""
    shape, dtype, stored = header_of(archive, member)
    if dtype.hasobject:
        raise ModelError(
            f"'{member.filename[:-4]}' in {path} holds pickled objects, which are never loaded. "
            "Save each matrix as an array of its own: np.savez(file, w1=..., w2=...)."
        )
    if math.prod(shape) * dtype.itemsize != stored:
        raise ValueError(f"the shape of {member.filename} does not match its bytes")
    return math.prod(shape) * max(dtype.itemsize, 4 if dtype.kind == "f" else 8)
