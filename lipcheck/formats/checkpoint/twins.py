"""Whether another file of a folder holds the model's weights once more. Its content tells, not its name."""

import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.scaling import agree
from lipcheck.formats.checkpoint.store import Edits, StateDict, Store, Stored, is_matrix
from lipcheck.formats.detect import require_modest
from lipcheck.formats.model import Change

_SAMPLED_ENTRIES, _LEAST_BYTES, _CHUNK_BYTES = 32, 8, 2**22

Matches = Mapping[Stored, Sequence[Stored]]
"""For tensors of another file, those of the model that have the same entries."""


class Original:
    """The tensors of one model, to look for elsewhere."""

    def __init__(self, store: Store) -> None:
        self.tensors = [each for state in store.groups.values() for each in state.values()]
        self._start = cache(lambda stored: _entries(stored).flatten()[:_SAMPLED_ENTRIES].clone())

    def matches_in(self, state: StateDict) -> Matches | None:
        """None for another version of the model, such as an earlier checkpoint with some frozen layers."""
        found: dict[Stored, list[Stored]] = {}
        for theirs in sorted(state.values(), key=is_matrix, reverse=True):
            if not (found or is_matrix(theirs)):
                break
            alike = [ours for ours in self.tensors if ours.shape == theirs.shape]
            if not alike or not theirs.dtype.is_floating_point:
                continue
            entries, namesakes = _entries(theirs), [ours for ours in alike if ours.name == theirs.name]
            start = entries.flatten()[:_SAMPLED_ENTRIES]
            likely = namesakes or [ours for ours in alike if _are_same(self._start(ours), start)]
            if same := [ours for ours in likely if _are_same(_entries(ours), entries)]:
                found[theirs] = same
            elif namesakes and is_matrix(theirs):
                return None
        return found


def _entries(stored: Stored) -> Tensor:
    return stored.read().to_dense()


def _are_same(one: Tensor, other: Tensor) -> bool:
    """A copy in another dtype differs by its rounding."""
    if one.dtype == other.dtype or not (one.is_floating_point() and other.is_floating_point()):
        return one.dtype == other.dtype and torch.equal(one.float(), other.float())
    limits = torch.finfo(one.dtype), torch.finfo(other.dtype)
    rtol, atol = max(each.eps for each in limits), max(each.eps * each.tiny for each in limits)
    return torch.allclose(one.float(), other.float(), rtol=rtol, atol=atol)


def carried_over(matches: Matches, edits: Edits) -> Edits | None:
    """The model's edits for the other file's tensors. None if it would take only some of them."""
    carried: dict[Hashable, Change] = {}
    covered: set[Hashable] = set()
    for theirs, same in matches.items():
        changes = [_as_seen_by(theirs, ours, edits.get(ours.address, 1.0)) for ours in same]
        if not all(agree(changes[0], each) for each in changes):
            return None
        if same[0].address in edits:
            carried[theirs.address] = changes[0]
            covered.update(ours.address for ours in same)
    return carried if not carried or covered.issuperset(edits) else None


def _as_seen_by(theirs: Stored, ours: Stored, change: Change) -> Change:
    if not isinstance(change, Tensor):
        return change
    return theirs.as_addressed(change.movedim(tuple(range(len(ours.memory_order))), ours.memory_order))


def traces_of(matrices: Sequence[Stored]) -> frozenset[bytes]:
    """Runs of entries of the first and the last matrix, in the orders and dtypes that exports use."""
    traces = set()
    for matrix in map(_entries, {*matrices[:1], *matrices[-1:]}):
        for ordered in matrix, matrix.permute(*range(2, matrix.dim()), 1, 0):
            entries = ordered.flatten()
            first = int((entries[: 2**16].float() != 0).byte().argmax()) if len(entries) else 0
            if (run := entries[first : first + _SAMPLED_ENTRIES].double()).any():
                dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16
                traces |= {run.to(dtype).view(torch.uint8).numpy().tobytes() for dtype in dtypes}
    return frozenset(trace for trace in traces if len(trace) >= _LEAST_BYTES and any(trace))


def has_trace(file: Path, traces: Collection[bytes]) -> bool:
    """For a format that cannot be read as tensors, such as ONNX or HDF5."""
    overlap = max(map(len, traces), default=0)
    with suppress(ModelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        for stream in _streams(file) if traces else ():
            window = b""
            for chunk in iter(partial(stream.read, _CHUNK_BYTES), b""):
                window = window[-overlap:] + chunk
                if any(trace in window for trace in traces):
                    return True
    return False


def _streams(file: Path) -> Iterator[IO[bytes]]:
    with file.open("rb") as stream:
        yield stream
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            require_modest(archive, file.stat().st_size, file)
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    with archive.open(member) as unpacked:
                        yield unpacked
