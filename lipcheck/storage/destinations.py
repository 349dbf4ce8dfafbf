"""Where a new model goes. A name that would mislead about its format is refused at the start."""

from __future__ import annotations

import filecmp
from contextlib import suppress
from pathlib import Path

from lipcheck.errors import ModelError, UsageError
from lipcheck.files import File
from lipcheck.formats.checkpoint.loaders import holds_weights
from lipcheck.formats.detect import detect
from lipcheck.formats.model import Model
from lipcheck.storage.footprint import default_output

_TORCH = ("pytorch", "pytorch-legacy", "pickle", "torchscript", "pt2")
_FORMATS_OF_EXTENSION = {
    ".onnx": ("onnx",), ".safetensors": ("safetensors",), ".json": ("shards",), ".pt": _TORCH, ".pth": _TORCH,
    ".npz": ("npz",), ".mat": ("matlab",), ".nnet": ("nnet",),
    ".yaml": (), ".yml": (), ".html": (), ".md": (), ".xml": (), ".txt": (),
}  # fmt: skip
_TO_ONNX = " For ONNX, pass lipcheck.load(NEW_FILE).to_module() to torch.onnx.export."


def destination_for(command: str, model: Model, output: File | None, in_place: bool) -> Path | None:
    """For a model that keeps its format. The default is NAME.label.EXT, and None for a module."""
    if in_place and output is not None:
        raise UsageError("-o and --in-place both say where to write. Give one of them.")
    if model.source.path is None:
        if in_place or output is not None:
            raise UsageError(
                "A module is never changed in place or saved. Take the new copy from the result's "
                "`module`, and save that."
            )
        return None
    source = Path(model.source.path)
    if output is not None:
        return _in_format(Path(output).expanduser(), source, model.source.format)
    return source if in_place else default_output(command, source)


def _in_format(output: Path, source: Path, format: str) -> Path:
    extension = output.suffix.lower()
    if extension and extension == source.suffix.lower():
        return output
    if format not in _FORMATS_OF_EXTENSION.get(extension, (format,)):
        raise UsageError(
            f"-o is the new model, which keeps the format {format}, so {output.name} would mislead. "
            f"Rename it.{_TO_ONNX * (extension == '.onnx')}"
        )
    if _holds_something_else(output, format):
        raise UsageError(
            f"{output} exists and does not look like an earlier {format} model, so it is not replaced. "
            "Choose another name."
        )
    return output


def _holds_something_else(output: Path, format: str) -> bool:
    if not output.is_file() or not output.stat().st_size:
        return False
    if format == "onnx":  # It has no signature by which to tell it from its data.
        return not output.name.lower().endswith((".onnx", ".onnx.gz"))
    with suppress(ModelError):
        return detect(output) != format
    return True


def require_older_version(model: Model, folder: Path | None) -> None:
    """A folder is replaced only where nothing but its weights tells it from the model's own."""
    if folder is None or model.source.path is None or not folder.is_dir():
        return
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        own = Path(model.source.path) / file.relative_to(folder)
        if not (own.is_file() and (_can_be_rewritten(own) or filecmp.cmp(own, file, shallow=False))):
            raise UsageError(
                f"{file} would be overwritten or lost, as {model.source.path} holds no such file, or another "
                "version of it. Name a new folder with -o."
            )


def _can_be_rewritten(file: Path) -> bool:
    with suppress(ModelError):
        return holds_weights(file) and detect(file) in ("safetensors", "pytorch", "pytorch-legacy")
    return False


def implicit_destination(model: Model, output: File | None) -> Path | None:
    """A .pt or .onnx file, whatever the model's format was. None for a module that is not to be saved."""
    if output is None:
        return default_output("implicit", Path(model.source.path)) if model.source.path else None
    path = Path(output).expanduser()
    formats = _FORMATS_OF_EXTENSION.get(path.suffix.lower(), ("pytorch",))
    if {"pytorch", "onnx"}.isdisjoint(formats) or path.suffix.lower() in (".gz", ".pt2"):
        raise UsageError(f"-o is the new model, so {path.name} would mislead. End it in .pt or .onnx.")
    return path
