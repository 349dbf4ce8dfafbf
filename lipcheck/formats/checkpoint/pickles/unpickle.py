"""Turns the bytes of a checkpoint into objects: by torch's restricted unpickler, or fully under --trust."""

import io
import pickle
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from lipcheck.errors import LipcheckError, ModelError, TrustError
from lipcheck.formats.checkpoint.pickles.allowed import Skipped, SkippedQueue, is_built_in, meaning_of
from lipcheck.formats.checkpoint.pickles.scan import PastLimit, Scan, scan
from lipcheck.formats.checkpoint.pickles.vet import UnsafePickle, vet
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.checkpoint.user_code import running_user_code
from lipcheck.formats.detect import Format, damaged, require_modest

_LEGACY_PICKLES = 5


@dataclass(frozen=True)
class Unpickled:
    payload: Any
    protocol: int
    skipped: tuple[str, ...] = ()
    """The classes whose objects were left out, so that the payload cannot be saved as it was."""


def needs_trust(path: Path, reason: str) -> TrustError:
    return TrustError(
        f"{path} {reason}, and loading it could run code. If you trust its source, add --trust. Or save "
        "the weights alone, by torch.save(model.state_dict(), ...), and name the model's code with --arch."
    )


def unpickle(stream: IO[bytes], path: Path, kind: Format, *, trust: bool, whole: bool = False) -> Unpickled:
    """With `trust` and `whole`, the objects beside the weights are built too."""
    try:
        found, budget = _scan(stream, path, kind)
        try:
            loaded = _load_restricted(stream, path, kind, found, budget)
            if not (trust and whole and loaded.skipped):
                return loaded
        except Exception:
            if not trust:
                raise
    except LipcheckError:
        raise
    except PastLimit as limit:
        raise ModelError(f"{path} {limit}, which is past the limit. Save only the state dict.") from limit
    except Exception as error:  # a damaged pickle can fail in any way
        raise damaged(path, error) from error
    return Unpickled(_load_trusted(stream, path, kind), found.protocol)


def _scan(stream: IO[bytes], path: Path, kind: Format) -> tuple[Scan, int]:
    """What the pickle uses, and the most bytes of tensors that the file can hold."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if kind in ("pytorch-legacy", "pickle"):
        return scan(stream, 1 if kind == "pickle" else _LEGACY_PICKLES), size
    with zipfile.ZipFile(stream) as archive:
        require_modest(archive, size, path)
        names = [name for name in archive.namelist() if name.lower().partition("/")[2] == "data.pkl"]
        if len(names) != 1:
            raise ValueError("it must hold exactly one data.pkl")
        pickled = io.BytesIO(archive.read(names[0]))
        return scan(pickled, 1), sum(member.file_size for member in archive.infolist())


def _load_restricted(stream: IO[bytes], path: Path, kind: Format, found: Scan, budget: int) -> Unpickled:
    meanings = {name: meaning_of(name) for name in found.names if not is_built_in(name)}
    if reason := _objection(kind, found, meanings):
        raise needs_trust(path, reason)

    def on_cpu(storage: Any, _location: str) -> Any:
        nonlocal budget
        budget -= storage.nbytes()
        if budget < 0:
            raise ValueError("it declares more tensor data than it holds")
        return storage

    stream.seek(0)
    skipped = tuple(name for name, meaning in meanings.items() if meaning in (Skipped, SkippedQueue))
    allowed = [(meaning, name) for name, meaning in meanings.items()]
    try:
        with torch.serialization.safe_globals(list(allowed)), warnings.catch_warnings(action="ignore"):
            payload = torch.load(stream, map_location=on_cpu, weights_only=True, encoding="latin1")
        vet(payload)
    except UnsafePickle as error:
        raise needs_trust(path, str(error)) from error
    except pickle.UnpicklingError as error:
        raise needs_trust(path, "is damaged or holds data that torch's safe loader refuses") from error
    except (TypeError, AttributeError) as error:
        if not skipped:
            raise
        raise needs_trust(path, f"is a pickle that uses {some(skipped)}") from error
    return Unpickled(payload, found.protocol, skipped)


def _objection(kind: Format, found: Scan, meanings: dict[str, Any]) -> str | None:
    if foreign := [name for name, meaning in meanings.items() if meaning is None]:
        return f"is a pickle that uses {some(foreign)}"
    if kind == "pickle":
        return "is a plain pickle, not a file from torch.save"
    if found.protocol > 3:
        return f"uses pickle protocol {found.protocol}, which torch's safe loader cannot read"
    layers = [name for name, it in meanings.items() if isinstance(it, type) and issubclass(it, nn.Module)]
    if constructed := found.called.intersection([*layers, "torch.Tensor"]):
        return f"calls {min(constructed)} as it loads"
    if layers and kind == "pytorch-legacy":
        return f"holds a {layers[0]} in the legacy format, which torch's safe loader cannot read"
    return None


def _load_trusted(stream: IO[bytes], path: Path, kind: Format) -> Any:
    stream.seek(0)
    advice = (
        "Its classes must be importable from the current folder or the file's own. For classes of "
        "a training script (__main__), name that script with --arch FILE.py:FACTORY. To rewrite such a file, "
        "save its state dict first."
    )
    with running_user_code(f"Loading {path}", advice, path.parent, Path.cwd()):
        if kind == "pickle":
            return pickle.load(stream)
        return torch.load(stream, map_location="cpu", weights_only=False)
