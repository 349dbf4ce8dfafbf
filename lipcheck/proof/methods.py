"""Lets a search leave out a method for which there is no time. The bound is the least of the others."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal

from lipcheck.graph import Choices
from lipcheck.proof.paths import Norm


@dataclass(frozen=True)
class Method:
    """Tells the best bound so far. An answer with `omitted` passes over the next method."""

    known: Decimal
    norm: Norm


def is_omitted(name: str, known: Decimal, norm: Norm, choices: Choices) -> bool:
    return "omitted" in choices.at("methods", name).ask(Method(known, norm))
