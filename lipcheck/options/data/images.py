"""A folder of images. Its subfolders, if all the images lie in some, are the classes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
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

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip
"""With those that Pillow opens only through a plugin, so that no photo is left out in silence."""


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
        # Nothing describes a function, so what it makes of the first image stands for it.
        first = steps if isinstance(transform, Preprocessing) else str(rows[:1].double().std().half())
        return hashlib.sha256(" ".join([first, *map(sha256_of, files)]).encode()).hexdigest()

    return Dataset(
        arrays={"x": rows},
        name_of=lambda index: "/".join(names[index]),
        labels=lambda: np.array([numbers[name[0]] for name in names]) if classes else None,
        classes=None if are_numbers else len(classes),
        advice="Give the images that size, those channels and that layout with --preprocess",
        assumptions=(f"The images are preprocessed by {steps}.",),
        fingerprint=fingerprint,
    )


def _images_in(folder: Path) -> Iterator[tuple[str, ...]]:
    """Without the hidden files and folders that desktops, archivers and notebooks leave."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error

    for place, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(place)
        around = {here.resolve(), *(each.resolve() for each in here.parents)}
        shown = (name for name in folders if not name.startswith(".") and name != "__MACOSX")
        folders[:] = [name for name in shown if (here / name).resolve() not in around]
        for name in files:
            if Path(name).suffix.lower() in SUFFIXES and not name.startswith("."):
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
            upright = ImageOps.exif_transpose(image)
        if not isinstance(self.transform, Preprocessing):
            return torch.as_tensor(self.transform(upright))
        if upright.mode.startswith(("I", "F")):  # Pillow would clip them to 255.
            raise UsageError(f"{file} has more than 8 bits for a pixel. Store such images as x in an .npz.")
        return self.transform(upright)
