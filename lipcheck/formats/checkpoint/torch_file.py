"""Files from torch.save, old and new, alone or inside a Stable-Baselines3 zip."""

import io
import pickle
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from lipcheck.errors import RewriteError
from lipcheck.files import sha256_of
from lipcheck.formats.checkpoint.naming import MATRIX
from lipcheck.formats.checkpoint.pickles.unpickle import Unpickled, unpickle
from lipcheck.formats.checkpoint.scaling import scale_in_place, scale_module
from lipcheck.formats.checkpoint.store import Edits, in_memory
from lipcheck.formats.checkpoint.user_code import running_user_code
from lipcheck.formats.detect import POLICY, Format, damaged
from lipcheck.formats.model import Change


class TorchFile:
    """The state dicts and the whole modules in a file, however they are wrapped."""

    def __init__(self, path: Path, kind: Format, *, trust: bool) -> None:
        self.path, self.kind, self.trust = path, kind, trust
        payload = self._load(whole=False).payload
        self.modules, tensors = _contents(payload, path)
        values = (
            each for _, item in _containers(payload) if isinstance(item, Mapping) for each in item.values()
        )
        annotated = not all(isinstance(each, Tensor | Mapping) for each in values)
        self.groups = in_memory(tensors, annotated=annotated)

    def sha256(self) -> str:
        return sha256_of(self.path)

    def write(self, edits: Edits, destination: Path) -> None:
        loaded = self._load_for_writing()
        scale_in_place(in_memory(_contents(loaded.payload, self.path)[1]).values(), edits)
        self._save(loaded, destination)

    def write_module(self, place: str, changes: Mapping[str, Change], destination: Path) -> None:
        loaded = self._load_for_writing()
        scale_module(_contents(loaded.payload, self.path)[0][place], changes)
        self._save(loaded, destination)

    def _load(self, *, whole: bool) -> Unpickled:
        stream, kind = (
            self._policy() if self.kind == "stable-baselines3" else (self.path.open("rb"), self.kind)
        )
        with stream:
            return unpickle(stream, self.path, kind, trust=self.trust, whole=whole)

    def _policy(self) -> tuple[IO[bytes], Format]:
        """The other members hold cloudpickled code, and are never opened."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                data = archive.read(POLICY)
        except Exception as error:  # each compression method has errors of its own
            raise damaged(self.path, error) from error
        return io.BytesIO(data), "pytorch" if data.startswith(b"PK") else "pytorch-legacy"

    def _load_for_writing(self) -> Unpickled:
        loaded = self._load(whole=True)
        if loaded.skipped:
            raise RewriteError(
                f"{self.path} also holds {loaded.skipped[0]}, which can be written back only by running its "
                "code. If you trust the file, add --trust. Or save the state dict alone."
            )
        return loaded

    def _save(self, loaded: Unpickled, destination: Path) -> None:
        if self.kind != "stable-baselines3":
            with destination.open("wb") as stream:
                _dump(loaded, stream, self.kind)
            return
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(destination, "w") as new:
            new.comment = old.comment
            for member in old.infolist():
                with old.open(member) as source, new.open(member, "w", force_zip64=True) as sink:
                    if member.filename == POLICY:
                        _dump(loaded, sink, self._policy()[1])
                    else:
                        shutil.copyfileobj(source, sink)


def _dump(loaded: Unpickled, stream: IO[bytes], kind: Format) -> None:
    try:
        if kind == "pickle":
            pickle.dump(loaded.payload, stream, loaded.protocol)
        else:
            zipped, protocol = kind == "pytorch", loaded.protocol
            torch.save(
                loaded.payload, stream, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
            )
    except (RuntimeError, TypeError, AttributeError, pickle.PicklingError) as error:
        # On a full disk, torch fails a second time as it closes the archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        if str(error).startswith("write()"):  # how the legacy format reports it
            raise OSError(str(error)) from error
        raise RewriteError(f"torch cannot save the model again ({error}). Nothing was changed.") from error


def _contents(payload: Any, path: Path) -> tuple[dict[str, nn.Module], dict[str, dict[str, Tensor]]]:
    """The modules and the named tensors in a payload, each under its place there."""
    modules, groups = {}, dict[str, dict[str, Tensor]]()
    for place, item in _containers(payload):
        while place in groups:
            place += "'"
        if isinstance(item, nn.Module):
            with running_user_code(f"Listing the weights of {path}", "Save the model again."):
                modules[place] = _unwrapped(item)
                item = modules[place].state_dict()
        groups[place] = _tensors_in(item)
    return modules, {place: tensors for place, tensors in groups.items() if tensors}


def _tensors_in(mapping: Mapping[Any, Any]) -> dict[str, Tensor]:
    """With the matrices in lists. Arrays count under a weight's name, and so do numbers beside a weight."""
    named = {key: value for key, value in mapping.items() if isinstance(key, str)}
    for key, value in list(named.items()):
        if isinstance(value, list | tuple):
            named |= {f"{key}.{n}": each for n, each in enumerate(value) if getattr(each, "ndim", 0) > 1}
    weights = {key for key, value in named.items() if isinstance(value, Tensor) or _is_matrix(key, value)}
    return {
        key: torch.as_tensor(value)
        for key, value in named.items()
        if key in weights or (weights and "." in key and _is_numeric(value))
    }


def _is_matrix(key: str, value: Any) -> bool:
    return any(map(MATRIX.fullmatch, key.split("."))) and _is_numeric(value) and np.ndim(value) > 1


def _is_numeric(value: Any) -> bool:
    array = np.asarray(value) if isinstance(value, int | float | np.ndarray | np.number) else None
    return array is not None and array.dtype.kind in "fi" and array.dtype.isnative and array.itemsize <= 8


def _containers(payload: Any) -> Iterator[tuple[str, Mapping[Any, Any] | nn.Module]]:
    seen, pending = set(), [("", payload)]
    while pending:
        place, item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Mapping | nn.Module):
            yield place, item
        if isinstance(item, Mapping | list | tuple):
            entries = item.items() if isinstance(item, Mapping) else enumerate(item)
            pending += [
                (f"{place}.{key}" if place else str(key), value)
                for key, value in entries
                if isinstance(value, Mapping | list | tuple | nn.Module)
            ][::-1]


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of DataParallel and torch.compile, which name the devices it was trained on."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
