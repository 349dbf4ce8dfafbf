"""What a model does with the size of its input, beyond what readings at a few sizes can show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BRANCHES = "branches on the size"
STEPS = "rounds or limits the size in a way that no reading shows"
CUTS = "cuts the map at a place that only a larger one has"

_ENDLESS = 2**31 - 1


@dataclass(frozen=True)
class SizeUse:
    place: str
    what: str
    steers: bool = False
    """Whether it may choose other layers, and not only other numbers."""


def is_out_of_reach(bound: int, lengths: Sequence[int]) -> bool:
    """Whether a slice's fixed bound lies past the end in every reading. Exporters write none as 2^31 - 1."""
    return max(lengths) <= abs(bound) < _ENDLESS


def enlarges_by_a_fraction(scales: Iterable[float]) -> bool:
    """Small readings round such a factor to a whole one."""
    return any(scale > 1 and scale % 1 for scale in scales)
