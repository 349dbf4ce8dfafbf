"""A folder of images. Its subfolders, if all the images lie in some, are the classes."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.files import sha256_of
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.data.preprocessing import Preprocessing

_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
"""Pillow knows these formats, and cannot decode them itself."""
_BY_PLUGIN = {".avif", ".heic", ".heif", ".jxl"}
"""Without its plugin such a photo is an error, and is not left out in silence."""
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_images(folder: Path, preprocessing: Callable[[], Callable[[Image.Image], Any]]) -> Dataset:
    if not (names := sorted(_images_in(folder))):
        raise UsageError(f"{folder} holds no images, such as .png or .jpg files. Check the path.")
    files, transform = [folder.joinpath(*name) for name in names], preprocessing()
    modes = set(map(_mode_of, files))
    if isinstance(transform, Preprocessing):
        transform = transform.for_files(all_grey=modes <= {"1", "L", "LA"})
    steps = str(transform) if isinstance(transform, Preprocessing) else "the given function"
    rows = _Images(files, transform)
    classes = sorted({name[0] for name in names}) if min(map(len, names)) > 1 else []
    are_numbers = all(name.isdecimal() and len(name) < 10 for name in classes)
    numbers = {name: int(name) if are_numbers else place for place, name in enumerate(classes)}

    def fingerprint() -> str:
        return hashlib.sha256(" ".join([steps, *map(sha256_of, files)]).encode()).hexdigest()

    def labels() -> np.ndarray | None:
        if classes and _are_splits(names):
            raise UsageError(
                f"The folders in {folder} may be parts of a data set and not its classes. Give one of them, "
                f"such as {folder / classes[-1]}, or put the images straight into a folder for each class."
            )
        return np.array([numbers[name[0]] for name in names]) if classes else None

    return Dataset(
        arrays={"x": rows},
        name_of=lambda index: "/".join(names[index]),
        labels=labels,
        classes=None if are_numbers or _are_splits(names) else len(classes),
        advice="Give the images that size, those channels and that layout with --preprocess",
        assumptions=(f"The images are preprocessed by {steps}.",),
        # Nothing describes a function but all that it makes of the images.
        fingerprint=fingerprint if isinstance(transform, Preprocessing) else None,
    )


def _are_splits(names: Sequence[tuple[str, ...]]) -> bool:
    """As in train/cat, train/dog, val/cat and val/dog: by their names, or as they hold the same folders."""
    inner = Counter(second for _, second in {name[:2] for name in names if len(name) > 2})
    return {name[0].lower() for name in names} <= _SPLITS or sum(count > 1 for count in inner.values()) > 1


def _images_in(folder: Path) -> Iterator[tuple[str, ...]]:
    """Without the hidden files and folders that desktops, archivers and notebooks leave."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error

    formats = Image.registered_extensions()
    suffixes = _BY_PLUGIN | {each for each in formats if formats[each] in Image.OPEN.keys() - _NO_PICTURES}
    for place, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(place)
        around = {here.resolve(), *(each.resolve() for each in here.parents)}
        shown = (name for name in folders if not name.startswith(".") and name != "__MACOSX")
        folders[:] = [name for name in shown if (here / name).resolve() not in around]
        for name in files:
            if Path(name).suffix.lower() in suffixes and not name.startswith("."):
                yield (*here.relative_to(folder).parts, name)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except UsageError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"Cannot read the image {file}: {str(error).rstrip('.')}. Save it again as PNG, or remove it."
        ) from error


def _mode_of(file: Path) -> str:
    with _opened(file) as image:
        return image.mode


def _is_deep(image: Any) -> bool:
    """Pillow opens 16-bit colour in a mode of 8 bits, so only what it tells its decoder shows the depth."""
    return any(
        re.search(r";16[BLN]|SGI16", f"{codec} {args}") or (codec.startswith("ppm") and _is_past_a_byte(args))
        for codec, _, _, args in image.tile
    )


def _is_past_a_byte(args: Any) -> bool:
    return isinstance(args, tuple) and args[-1] > 255


@dataclass(frozen=True, eq=False)
class _Images:
    files: list[Path]
    transform: Callable[[Image.Image], Any]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self._read(self.files[0]).shape

    def __getitem__(self, rows: slice) -> Tensor:
        files = self.files[rows]
        stack = torch.empty(len(files), *self.shape[1:], dtype=torch.float32)
        for row, file in zip(stack, files, strict=True):
            if (pixels := self._read(file)).shape != row.shape:
                raise UsageError(
                    f"{file} gives the shape {tuple(pixels.shape)}, and {self.files[0]} gives "
                    f"{self.shape[1:]}. Add resize=HxW or crop=HxW to --preprocess."
                )
            row.copy_(pixels)
        return stack

    def _read(self, file: Path) -> Tensor:
        with _opened(file) as image:
            is_deep, upright = _is_deep(image), ImageOps.exif_transpose(image)
        # Pillow keeps deep grey whole, for a function to take. The steps would clip it to 255.
        if isinstance(self.transform, Preprocessing) if upright.mode.startswith(("I", "F")) else is_deep:
            raise UsageError(f"{file} has more than 8 bits a channel. Store such images as x in an .npz.")
        return torch.as_tensor(self.transform(upright))
