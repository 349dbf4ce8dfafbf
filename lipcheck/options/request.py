"""What the options ask of the loader."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lipcheck.errors import SettingError, UsageError
from lipcheck.graph import Shape
from lipcheck.options.arrays import as_numbers, read_npy, split_numbers


def read_shapes(given: Any) -> tuple[tuple[str | None, Shape], ...]:
    """One shape, a list of them or a mapping from names. A shape may be text, as in `NAME=1,3`."""
    if isinstance(given, Mapping):
        return tuple((str(name), _shape(shape)) for name, shape in given.items())
    several = isinstance(given, list | tuple) and all(isinstance(s, str | list | tuple) for s in given)
    return tuple(map(_named_shape, () if given is None else given if several else [given]))


def _shape(given: Any) -> Shape:
    try:
        if isinstance(given, str):
            shape = tuple(int(part) for part in re.split(r"\s*[,xX\u00d7]\s*|\s+", given.strip("[](), ")))
        else:
            shape = tuple(map(operator.index, given))
    except (TypeError, ValueError):
        shape = ()
    if not shape or min(shape) < 1:
        raise UsageError(
            f"The input shape {given!r} is not a list of positive whole numbers. "
            "Include the batch axis, as in 1,3,224,224."
        )
    return shape


def _named_shape(given: Any) -> tuple[str | None, Shape]:
    if isinstance(given, str) and "=" in given:
        name, shape = given.rsplit("=", 1)
        return name.strip(), _shape(shape)
    return None, _shape(given)


def read_examples(given: Any) -> tuple[Any, ...] | None:
    """A lone tensor is one argument. Any other container could be one argument or several."""
    if given is None or isinstance(given, tuple):
        return given
    if isinstance(given, Tensor):
        return (given,)
    raise UsageError(
        f"`example_inputs` is a tuple of the arguments of one call, not a {type(given).__name__}. "
        "For a single argument, write (argument,)."
    )


def read_fixed(given: Mapping[str, Any] | None) -> tuple[tuple[str, Tensor], ...]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(
            f"`fix` maps each input's name to its value, as in {{'rate': 16000}}, not {given!r}."
        )
    return tuple((str(name), _fixed_value(str(name), value)) for name, value in (given or {}).items())


def _fixed_value(name: str, given: Any) -> Tensor:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".npy")):
        given = read_npy(given)
    elif isinstance(given, str):
        given = {"true": 1, "false": 0}.get(given.strip().lower(), split_numbers(given))
    what = f"The value of --fix {name}"
    value = as_numbers(given, what, "Give a number, or an .npy file.")
    if not value.numel() or not value.isfinite().all():
        raise SettingError(f"{what} must be finite numbers.", "fix", name)
    return value


def read_globs(given: Any) -> tuple[str, ...] | None:
    """Sorted, as their order means nothing to a baseline."""
    globs = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(globs, list | tuple | set) or not all(isinstance(glob, str) for glob in globs):
        raise SettingError(f"`table` is a glob or a list of them, such as 'wte', not {given!r}.", "table")
    return tuple(sorted(set(globs))) or None


def read_choice(given: Any, name: str, *choices: str) -> str | None:
    spellings = {choice.lower(): choice for choice in choices}
    choice = spellings.get(str(given).lower().replace("normalised", "normalized"))
    if given is not None and choice is None:
        raise SettingError(f"--{name} takes one of {', '.join(choices)}, not {given!r}.", name)
    return choice
