"""Hands the data's arrays to a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from lipcheck.errors import UsageError
from lipcheck.graph import Shape
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.samples import fits, misfit
from lipcheck.profiling.trace import Stacks

Feed = Callable[[int, int], Stacks]
"""The samples from one row up to another, for each input."""


def feed_for(data: Dataset, shapes: Mapping[str, Shape]) -> Feed:
    """From an array under each input's name, or from rows x that hold the inputs end to end."""
    sizes = list(map(math.prod, shapes.values()))
    if shapes.keys() <= data.arrays.keys():
        for name, shape in shapes.items():
            if not fits(data.sample_shape(name), shape):
                raise misfit(data.sample_shape(name), shape, data.advice, name)
        return lambda *rows: {
            name: data.read(name, *rows).reshape(-1, *shape) for name, shape in shapes.items()
        }
    whole = next(iter(shapes.values())) if len(shapes) == 1 else (sum(sizes),)
    if "x" not in data.arrays or (len(shapes) > 1 and not fits(data.sample_shape("x"), whole)):
        raise UsageError(
            f"The model takes {', '.join(f'{name} {shape}' for name, shape in shapes.items())}. Store the "
            "samples under each of these names, or as x with the inputs end to end in each row, or hold "
            "some with --fix."
        )
    if not fits(data.sample_shape("x"), whole):
        raise misfit(data.sample_shape("x"), whole, data.advice)

    def feed(start: int, stop: int) -> Stacks:
        parts = data.read("x", start, stop).reshape(-1, sum(sizes)).split(sizes, 1)
        return {
            name: part.reshape(-1, *shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }

    return feed
