"""Tells a file's format from its content, and refuses what is no model."""

import gzip
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Literal

from lipcheck.errors import ModelError
from lipcheck.formats.tensorflow import refuse_keras_archive, refuse_saved_model, refuse_tensorflow

Format = Literal[
    "onnx", "pytorch", "pytorch-legacy", "pickle", "stable-baselines3", "torchscript", "pt2",
    "safetensors", "shards", "folder", "nnet", "matlab", "npz",
]  # fmt: skip

MOST_INFLATION = 20
FREE_INFLATED_BYTES = 2**28

POLICY = "policy.pth"

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
GZIP, _ONNX_VERSION_FIELD = b"\x1f\x8b", b"\x08"
_ZIP, _SAFETENSORS = b"PK\x03\x04", b"\0\0\0\0{"
_NNET = re.compile(r'[\s,;"]*(//|([0-9]+[,;" \t]+){3}[0-9]+[,;" \t]*([\r\n]|//))')
"""A comment, or the four counts of the first line."""
_SUPPORTED = "lipcheck reads ONNX, safetensors, files from torch.save, .nnet, .mat and .npz"


def detect(path: Path) -> Format:
    if path.is_dir():
        refuse_saved_model(path)
        return "folder"
    head = _head(path)
    refuse_tensorflow(path, head)
    if head.startswith(b"MATLAB ") and head[126:128] in (b"IM", b"MI", b""):
        return "matlab"
    if head[4:9] == _SAFETENSORS:
        return "safetensors"
    if head.startswith(_ZIP):
        return _archive_format(path)
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pytorch-legacy" if _LEGACY_MAGIC in head[:32] else "pickle"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.")
    if text.startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{path} is a web page, not a model. Download the raw file.")
    if text.startswith(b"{"):
        return "shards"
    if _NNET.match(decoded(head)):
        return "nnet"
    if head.startswith(GZIP) and _is_packed_checkpoint(path):
        raise ModelError(f"{path} is compressed, and only ONNX is read that way. Unpack it first.")
    if head.startswith((_ONNX_VERSION_FIELD, GZIP)) or ".onnx" in path.name.lower():
        return "onnx"
    if path.suffix.lower() == ".nnet":
        return "nnet"  # so that its reader names the line that is wrong
    if path.suffix.lower() == ".mat":
        raise ModelError(f"{path} is no MAT-file of version 5 to 7. Save it again with save(FILE, '-v7').")
    raise ModelError(
        f"{path} is not a model file of a known kind: {_SUPPORTED}. Export the model to one of those."
    )


def decoded(data: bytes) -> str:
    """UTF-8, or what a byte order mark says. Only comments can hold other bytes, so they do no harm."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_packed_checkpoint(path: Path) -> bool:
    try:
        with gzip.open(path) as unpacked:
            head = unpacked.read(262)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, error) from error
    is_tar = head[257:] == b"ustar"
    return is_tar or head.startswith((_ZIP, b"\x80", b"//", b"MATLAB ")) or head[4:9] == _SAFETENSORS


def damaged(path: Path, cause: object) -> ModelError:
    detail = str(cause).strip().partition("\n")[0][:160].rstrip(".") or type(cause).__name__
    return ModelError(f"{path} is truncated or damaged ({detail}). Download or save it again.")


def _head(path: Path) -> bytes:
    if not path.exists():
        raise ModelError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise ModelError(f"{path} is a device or a pipe. Save the model to a file first.")
    with path.open("rb") as handle:
        head = handle.read(2**12)
    if not head:
        raise ModelError(f"{path} is empty. Download or save it again.")
    return head


def require_modest(archive: zipfile.ZipFile, size: int, path: Path) -> None:
    """Weights hardly compress, so an archive that swells is a bomb."""
    inflated = sum(member.file_size for member in archive.infolist())
    if inflated > max(FREE_INFLATED_BYTES, MOST_INFLATION * size):
        raise ModelError(
            f"{path} would unpack to {inflated:,} bytes, past the limit of {MOST_INFLATION} times its size. "
            "If it is sound, save it again without compression."
        )


def _archive_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            require_modest(archive, path.stat().st_size, path)
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise damaged(path, "its zip directory cannot be read") from error
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        return "torchscript"
    if "archive_format" in inner or "serialized_exported_program.json" in names:
        return "pt2"
    if "data.pkl" in inner:
        return "pytorch"
    if POLICY in names:
        return "stable-baselines3"
    if names and all(name.endswith(".npy") for name in names):
        return "npz"
    refuse_keras_archive(path, names)
    raise ModelError(
        f"{path} is a zip archive with no PyTorch model in it: {_SUPPORTED}. "
        "Unpack the model, or export it to one of those."
    )
