"""Limits on one slope or one output, and what becomes of them."""

import math
from dataclasses import dataclass

from lipcheck.report import Verdict


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """`lo <= y[output] <= hi`, or with an `input` the same for dy[output] / dx[input]. Entries are flattened.

    A slope is in the units of `--input-scale` and `--output-scale`, and an output in the model's own.
    """

    output: int
    input: int | None
    lo: float
    hi: float


@dataclass(frozen=True, kw_only=True)
class Violation:
    """Inputs that the model's dtype can hold, and what the model itself gives there, in its own units.

    There is a row for each: two for a slope, and otherwise one.
    """

    inputs: tuple[tuple[float, ...], ...]
    outputs: tuple[tuple[float, ...], ...]
    value: float | None = None
    """The slope or the output that breaks the limit. None for a property."""


@dataclass(frozen=True, kw_only=True)
class Decision:
    verdict: Verdict
    least: float = -math.inf
    most: float = math.inf
    """The proved ends. The search stops at the verdict, so they need not be close."""
    violation: Violation | None = None
    obstacle: str | None = None
    """Why more time would not decide it, as a clause that follows "as"."""
