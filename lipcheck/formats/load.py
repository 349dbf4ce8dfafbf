"""Picks the reader for a module, a file or a folder."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lipcheck.errors import ModelError, SettingError, UsageError
from lipcheck.formats.detect import detect
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import READING, Model, Request
from lipcheck.report import Source


@torch.inference_mode(False)
def load_model(source: str | os.PathLike[str] | nn.Module | Model, request: Request) -> Model:
    """Each reader is imported when it is needed, as start-up time is much of a small run."""
    if isinstance(source, Model):
        return _as_requested(source, request)
    if isinstance(source, nn.Module):
        return _read_module(source, request)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"A model is a path or an nn.Module, not a {type(source).__name__}. "
            "Load a state dict into its module, or save it with torch.save and pass the path."
        )
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    try:
        return _read_path(path, request)
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


def _as_requested(model: Model, request: Request) -> Model:
    """A loaded model is read again only if the request adds to, or differs from, its own."""
    before = vars(model.request)
    asked = {name: value for name, value in vars(request).items() if value}
    plain = ("input_shapes", "arch", "module", *READING)
    # Whatever holds tensors counts as the same only if it is the same object.
    if all(
        value == before[name] if name in plain else value is before[name]
        for name, value in asked.items()
        if name not in ("trust", "code_only")
    ):
        return model
    return load_model(model.source.path or model.to_module(), replace(model.request, **asked))


def _read_module(module: nn.Module, request: Request) -> Model:
    from lipcheck.formats.checkpoint.scaling import stored_in
    from lipcheck.formats.pytorch.record import record_module

    if request.arch:
        raise UsageError("A module has its own code, so `arch` does not apply. Leave it out.")
    _require_choice("A module", "module", request)
    source = Source(path=None, sha256=None, format="module")
    if hasattr(module, VERSION_KEY):
        from lipcheck.formats.implicit.stored import is_as_stored, read_module

        if is_as_stored(module):
            return read_module(module, request, source)
    return replace(record_module(module, request, source), stored=partial(stored_in, module))


def _require_choice(subject: Path | str, kind: str, request: Request) -> None:
    """These two choose a function, so they cannot be passed over where there is only one."""
    if request.units and kind != "nnet":
        raise SettingError(
            f"{subject} has no .nnet header, so --units does not apply. Leave it out.", "units"
        )
    if request.weights and kind in ("module", "onnx", "torchscript", "pt2", "nnet", "matlab"):
        raise SettingError(f"{subject} is one model, so --weights does not apply. Leave it out.", "weights")


def _read_path(path: Path, request: Request) -> Model:
    kind = detect(path)
    if request.arch and kind in ("onnx", "torchscript", "pt2", "nnet"):
        raise UsageError(f"{path} holds its own graph, so --arch does not apply. Leave it out.")
    _require_choice(path, kind, request)
    if kind == "onnx":
        from lipcheck.formats.onnx.reader import read_onnx

        return read_onnx(path, request)
    if kind in ("nnet", "matlab", "npz"):
        from lipcheck.formats.matrices.read import read_matrices

        return read_matrices(path, kind, request)
    from lipcheck.formats.checkpoint.read import read_checkpoint

    return read_checkpoint(path, kind, request)
