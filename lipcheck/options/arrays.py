"""Reads the arrays that users hand in, from a file or from memory, and fits them to a graph's values."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.graph import Shape, Value
from lipcheck.npz import DAMAGE, Limit, open_npz

LIMIT = Limit(always=2**28, most=2**32)


@contextmanager
def reading(path: str | os.PathLike[str], kind: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except DAMAGE as error:
        raise UsageError(f"{path} is not an {kind} file of numbers ({error}). {advice}") from error


def read_npz(
    path: str | os.PathLike[str],
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    any_name: bool = False,
) -> dict[str, Any]:
    """With `any_name`, a file's only array is the required one, whatever it is called."""
    advice = f"Write it with numpy.savez(path, {', '.join(f'{key}={key}' for key in required)})."
    with reading(path, ".npz", advice), open_npz(path) as archive:
        if any_name and len(archive.names) == 1:
            return {required[0]: archive.read(archive.names, LIMIT)[archive.names[0]]}
        if missing := [key for key in required if key not in archive.names]:
            raise UsageError(f"{path} has no array '{missing[0]}', only {archive.names[:20]}. {advice}")
        return archive.read([key for key in (*required, *optional) if key in archive.names], LIMIT)


def read_npy(path: str | os.PathLike[str]) -> np.ndarray:
    with reading(path, ".npy", "Write it with numpy.save(path, array)."):
        array = np.lib.format.open_memmap(path, mode="r")
    if 8 * array.size > LIMIT.always:
        raise UsageError(
            f"{path} holds {array.size:,} numbers, past the limit of {LIMIT.always // 8:,}. "
            "Give an array for one sample."
        )
    return array


def split_numbers(text: str) -> str | list[str]:
    """The parts of `1,2,3`, or the one number that the text is."""
    parts = text.strip("[](), ").replace("\u2212", "-").split(",")
    return parts if len(parts) > 1 else parts[0]


def as_numbers(array: Any, what: str, advice: str = "") -> Tensor:
    """A float64 tensor on the CPU, without NaN."""
    try:
        if array.is_complex() if isinstance(array, Tensor) else np.iscomplexobj(array):
            raise TypeError("these are complex")
        given = (
            array.detach()
            if isinstance(array, Tensor)
            else torch.from_numpy(np.array(array, dtype=np.float64))
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{what} must be numbers ({error}). {advice}".strip()) from error
    if given.isnan().any():
        raise UsageError(f"{what} holds NaN. Give real numbers.")
    return given.to("cpu", torch.float64)


def broadcasts(tensor: Tensor, shape: Shape) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)


def one_for_each(tensor: Tensor, values: Sequence[Value], what: str) -> list[Tensor]:
    """The tensor broadcasts to every value, lists all their entries, or else lists the channels of one."""
    if all(broadcasts(tensor, value.shape) for value in values):
        return [tensor] * len(values)
    sizes = [value.size for value in values]
    first = values[0].shape
    if len(values) == 1 and len(first) > 2 and tensor.shape == first[1:2] and tensor.numel() != sizes[0]:
        return [tensor.view(-1, *[1] * (len(first) - 2))]
    if tensor.numel() != sum(sizes) or sum(length > 1 for length in tensor.shape) > 1:
        raise UsageError(
            f"{what} has the shape {tuple(tensor.shape)}, and must fit {shapes_of(values)}. Give a flat "
            f"list of {sum(sizes):,} entries, or an array that broadcasts, such as (3, 1, 1) for 3 channels."
        )
    return [part.reshape(v.shape) for part, v in zip(tensor.flatten().split(sizes), values, strict=True)]


def shapes_of(values: Sequence[Value]) -> str:
    return ", ".join(str(value.shape) for value in values)
