"""What the text of a setting stands for."""

import math
import os
import re
from contextlib import suppress
from typing import Any


def is_built_in(arch: str) -> bool:
    """Whether an architecture is a chain, or one of an installed library's, and so not the user's code."""
    library, _, name = arch.partition(":")
    return library == "chain" or (library in ("timm", "torchvision") and not {":", "/"} & set(name))


def names_a_file(value: str) -> bool:
    """For a setting that holds either numbers or the file that they are in."""
    return re.search(r"\.[a-z]{2,}\w*$", value, re.IGNORECASE) is not None and not value.endswith(".inf")


def is_a_path(text: str) -> bool:
    return names_a_file(text) or os.path.isfile(text)  # noqa: PTH113 - never raises


def as_number(text: str) -> float:
    """Also a fraction such as 24/255, and YAML's .inf. Raises ValueError."""
    top, slash, bottom = text.replace("\u2212", "-").lower().replace(".inf", "inf").partition("/")
    if slash and not float(bottom):
        raise ValueError(f"{text} divides by 0")
    return float(top) / float(bottom) if slash else float(top)


def number_if_spelt(value: Any) -> Any:
    """Text that is no number stays, for the error to quote."""
    with suppress(ValueError):
        return as_number(value) if isinstance(value, str) else value
    return value


def as_interval(given: Any) -> tuple[float, float]:
    """From a pair, or from `LO,HI`. The ValueError's message follows the setting's name."""
    try:
        parts = given.strip("[]() ").split(",") if isinstance(given, str) else given
        if isinstance(parts, dict | set | bytes) or any(isinstance(part, bool) for part in parts):
            raise TypeError
        lo, hi = (as_number(part) if isinstance(part, str) else float(part) for part in parts)
    except (TypeError, ValueError, OverflowError):
        lo = hi = math.nan
    if math.isnan(lo) or math.isnan(hi):
        raise ValueError(f"takes two numbers LO,HI, such as 0,1 or 0,inf, not {given!r:.60}")
    if lo > hi or lo == math.inf or hi == -math.inf:
        raise ValueError(f"is empty, as no number lies from {lo:g} to {hi:g}. Give the lower end first")
    return lo, hi
