"""The samples that `--data` names."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.graph import Graph, Shape
from lipcheck.options.arrays import LIMIT, as_numbers, read_npz
from lipcheck.options.data.dataset import Dataset

Array = np.ndarray | Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """One row for each sample, in float64."""

    x: Tensor
    y: Tensor | None = None

    def __getitem__(self, rows: Tensor) -> Samples:
        return Samples(self.x[rows], None if self.y is None else self.y[rows])

    def shuffled(self, random: torch.Generator) -> Samples:
        return self[torch.randperm(len(self.x), generator=random)]


def read_stored(data: Any, *, labels: bool) -> tuple[Array, Array | None]:
    """x and any labels in their own dtypes, from a dataset, an .npz path, an (x, y) pair, or x alone."""
    if isinstance(data, Dataset):
        x, y = _whole(data), data.labels()
    elif isinstance(data, str | os.PathLike):
        arrays = read_npz(data, ["x", "y"] if labels else ["x"], ["y"])
        x, y = arrays["x"], arrays.get("y")
    else:
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if labels and y is None:
        raise UsageError(
            "The data has no labels. Give an (x, y) pair, an .npz file with x and y, a table with a column "
            "'label', or images in a folder for each class."
        )
    x = x if isinstance(x, Array) else as_numbers(x, "The data's x")
    if not x.shape or len(x) == 0:
        raise UsageError("The data's x must hold at least one sample.")
    return x, y if isinstance(y, Array | None) else as_numbers(y, "The data's y")


def _whole(data: Dataset) -> Tensor:
    if (size := 8 * math.prod(data.arrays["x"].shape)) > LIMIT.most:
        raise UsageError(
            f"The data has {size >> 20:,} MiB of 8-byte numbers, past the limit of {LIMIT.most >> 20:,} MiB. "
            "Use a part of it. Only `profile` reads it piece by piece."
        )
    return data.read("x", 0, len(data))


def sample_shape(data: Any) -> Shape:
    if isinstance(data, Dataset):
        return data.sample_shape("x")
    return tuple(read_stored(data, labels=False)[0].shape[1:])


def _widened(x: Array) -> Tensor:
    x = as_numbers(x, "The data's x")
    if x.numel() and not torch.stack(x.aminmax()).isfinite().all():
        raise UsageError("The data's x must hold only finite numbers.")
    return x


def read_arrays(data: Any, *, labels: bool) -> tuple[Tensor, Tensor | None]:
    """As `read_stored`, in float64."""
    x, y = read_stored(data, labels=labels)
    return _widened(x), None if y is None else as_numbers(y, "The data's y")


def _without_ones(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def fits(have: Shape, want: Shape) -> bool:
    """Reshaping is harmless only if one side is flat: (H, W, C) into (C, H, W) would scramble an image."""
    have, want = _without_ones(have), _without_ones(want)
    return have == want or (math.prod(have) == math.prod(want) and 1 in (len(have), len(want)))


def misfit(have: Shape, want: Shape, advice: str, key: str = "x") -> UsageError:
    return UsageError(
        f"Each sample of {key} has the shape {have}, and the model takes {want}. "
        f"{advice}, and use an input shape whose batch axis is 1."
    )


def _require_fit(have: Shape, graph: Graph, advice: str = Dataset.advice) -> None:
    if len(graph.inputs) != 1:
        raise UsageError(
            f"--data serves models with one input, and this one has {len(graph.inputs)}. Leave it out."
        )
    if not fits(have, graph.inputs[0].shape):
        raise misfit(have, graph.inputs[0].shape, advice)


def require_suited(data: Any, graph: Graph, *, labelled: bool = True) -> None:
    """Of a table or a folder, in its own terms, and before its images are decoded."""
    if isinstance(data, Dataset):
        _require_fit(data.sample_shape("x"), graph, data.advice)
        if labelled:
            data.require_classes(_classes(graph))


def _classes(graph: Graph) -> int:
    """A single output is the score of class 1 against class 0."""
    return max(2, sum(value.size for value in graph.outputs))


def fitted(x: Tensor, graph: Graph) -> Tensor:
    _require_fit(tuple(x.shape[1:]), graph)
    return x.reshape(len(x), *graph.inputs[0].shape)


def read_inputs(data: Any, graph: Graph) -> Tensor:
    """x alone, whatever else the data holds."""
    require_suited(data, graph, labelled=False)
    if isinstance(data, Dataset):
        data = _whole(data)
    elif isinstance(data, str | os.PathLike):
        data = read_npz(data, ["x"])["x"]
    x, _ = read_stored((data[0] if isinstance(data, tuple) and len(data) == 2 else data, None), labels=False)
    _require_fit(tuple(x.shape[1:]), graph)
    return fitted(_widened(x), graph)


def _whole_numbers(y: Array | None, samples: int) -> Tensor | None:
    """If there is one for each sample."""
    if y is None or math.prod(y.shape) != samples:
        return None
    y = as_numbers(y, "The data's y")
    return y.flatten() if torch.equal(y, y.round()) else None


def read_samples(data: Any, graph: Graph, *, labels: bool) -> Samples:
    """With `labels`, y must be class numbers. Without, it is kept if it looks like them, and checked.

    Every size is checked before x is widened, which can take eight times its memory.
    """
    require_suited(data, graph)
    x, given = read_stored(data, labels=labels)
    _require_fit(tuple(x.shape[1:]), graph)
    classes, y = _classes(graph), _whole_numbers(given, len(x))
    if labels and given is not None and y is None:
        raise UsageError(
            f"y must hold one whole class number for each of the {len(x)} samples, and has the shape "
            f"{tuple(given.shape)}. For one-hot labels, store y.argmax(1)."
        )
    if y is not None:
        require_classes(y, classes)
    return Samples(fitted(_widened(x), graph), None if y is None else y.long())


def require_classes(y: Tensor, classes: int) -> None:
    if y.min() < 0 or y.max() >= classes:
        raise UsageError(
            f"The labels run from {y.min():g} to {y.max():g}, and the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}."
        )
