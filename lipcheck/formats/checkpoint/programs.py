"""TorchScript and .pt2 files. torch runs code to load either, so both need --trust."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import RewriteError
from lipcheck.files import sha256_of
from lipcheck.formats.checkpoint.pickles.unpickle import needs_trust
from lipcheck.formats.checkpoint.scaling import scale_tensors, stored_in
from lipcheck.formats.checkpoint.user_code import running_user_code
from lipcheck.formats.detect import Format
from lipcheck.formats.model import Change, Model, Request
from lipcheck.formats.pytorch.record import record_module
from lipcheck.report import Source


def read_program(path: Path, kind: Format, request: Request) -> Model:
    if not request.trust:
        raise needs_trust(
            path, "is TorchScript" if kind == "torchscript" else "is an exported program (.pt2)"
        )
    program, _ = _load(path, kind)
    module = program.eval() if kind == "torchscript" else program.module()
    model = record_module(module, request, Source(path=str(path), sha256=sha256_of(path), format=kind))
    return replace(model, write=partial(_write, path, kind), stored=partial(stored_in, module))


def _load(path: Path, kind: Format) -> tuple[Any, dict[str, Any]]:
    """The program, and the extra files that were saved with it."""
    advice = "It may be damaged, or from another version of torch: export it again."
    with running_user_code(f"Loading {path}", advice, path.parent, Path.cwd()), path.open("rb") as stream:
        with zipfile.ZipFile(path) as archive:
            inner = {name.partition("/")[2]: name for name in archive.namelist()}
            extras = {
                name.removeprefix("extra/"): archive.read(member)
                for name, member in inner.items()
                if name.startswith("extra/")
            }
        program = torch.jit.load(stream, "cpu") if kind == "torchscript" else torch.export.load(stream)
        return program, extras


def _write(path: Path, kind: Format, changes: Mapping[str, Change], destination: Path) -> None:
    program, extras = _load(path, kind)
    buffer = BytesIO()
    try:
        if kind == "torchscript":
            scale_tensors(program.state_dict(), changes)
            torch.jit.save(program, buffer, extras)
        else:
            constants = {key: each for key, each in program.constants.items() if isinstance(each, Tensor)}
            scale_tensors(program.state_dict | constants, changes)
            torch.export.save(
                program, buffer, extra_files={key: data.decode() for key, data in extras.items()}
            )
    except RuntimeError as error:
        raise RewriteError(
            f"torch cannot save {path} again ({error}). Rescale its state dict instead."
        ) from error
    destination.write_bytes(buffer.getbuffer())
