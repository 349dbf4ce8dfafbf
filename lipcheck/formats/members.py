"""Every file that belongs to a saved model, found without loading it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lipcheck.errors import LipcheckError
from lipcheck.formats.detect import detect


def members_of(model: Path) -> list[Path]:
    """A file that cannot be read has no other members here, and its reader says what is wrong."""
    if model.is_dir():
        return sorted(_files_in(model, set()))
    members = [model]
    with suppress(LipcheckError, OSError, ValueError, RecursionError, KeyError, AttributeError, TypeError):
        kind = detect(model)
        if kind == "onnx":
            homes = (model.parent, model.resolve().parent)
            members += [home / name for name in _external_data(model) for home in homes]
        else:
            members.append(model.with_name("config.json"))
        if kind == "shards":
            shards = json.loads(model.read_bytes())["weight_map"].values()
            members += [model.parent / name for name in sorted(set(shards))]
    return [member for member in dict.fromkeys(members) if member.is_file()]


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, as a part of a model may lie behind one."""
    seen.add(folder.resolve())
    with suppress(OSError):
        for child in folder.iterdir():
            if child.is_file():
                yield child
            elif child.is_dir() and child.resolve() not in seen:
                yield from _files_in(child, seen)


def _external_data(path: Path) -> list[str]:
    from lipcheck.formats.onnx.storage import parse, read_bytes
    from lipcheck.formats.onnx.structure import inner_tensors

    model = parse(read_bytes(path), str(path))
    tensors = [*model.graph.initializer, *(tensor for _, tensor in inner_tensors(model))]
    return sorted({e.value for tensor in tensors for e in tensor.external_data if e.key == "location"})
