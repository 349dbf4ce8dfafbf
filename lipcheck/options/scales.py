"""The units that `--input-scale` and `--output-scale` give."""

from __future__ import annotations

import os
from typing import Any

from torch import Tensor

from lipcheck.config.values import number_if_spelt
from lipcheck.errors import SettingError
from lipcheck.options.arrays import as_numbers, read_npz, split_numbers

_LEAST, _MOST = 1e-100, 1e100
"""The quotient of two scales can then neither overflow nor underflow."""
_FORMS = "Give one number, one for each entry as in 1,1/255, or an .npz file with one array."


def read_scale(given: Any, name: str) -> Tensor | None:
    """None for a scale that changes nothing."""
    if given is None:
        return None
    flag = f"--{name.replace('_', '-')}"
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".npz")):
        given = read_npz(given, [name], any_name=True)[name]
    scale = as_numbers(
        _with_fractions(split_numbers(given) if isinstance(given, str) else given), flag, _FORMS
    )
    if not scale.numel():
        raise SettingError(f"{flag} is empty. {_FORMS}", name)
    if len(wrong := scale[(scale < _LEAST) | (scale > _MOST)]):
        raise SettingError(f"{flag} must be positive, from {_LEAST:g} to {_MOST:g}, not {wrong[0]:g}.", name)
    return None if scale.numel() == 1 and scale == 1 else scale


def _with_fractions(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_with_fractions(part) for part in given]
    return number_if_spelt(given)
