"""Lets a search leave out or shorten a method that it has no time for."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal

from lipcheck import budget
from lipcheck.graph import Choices, Unproved
from lipcheck.graph.choices import entry
from lipcheck.proof.paths import Norm


@dataclass(frozen=True)
class Method:
    """Tells the best bound so far. An answer with `omitted` passes over the next method."""

    known: Decimal
    norm: Norm


class Time:
    """Asks for the most `work` that a method may spend. No answer sets no limit."""


class Allowance:
    """Answered by `work`, the count that linear bounds may spend."""


def allowance(choices: Choices) -> float:
    try:
        return entry(choices.at("work").ask(Allowance()), "work", ()).clamp(0, budget.TIGHT_WORK).item()
    except Unproved:
        return budget.DEFAULT_WORK


def within_time(work: float, choices: Choices) -> float:
    try:
        return min(work, max(0.0, entry(choices.at("time").ask(Time()), "work", ()).item()))
    except Unproved:
        return work


def is_omitted(name: str, known: Decimal, norm: Norm, choices: Choices) -> bool:
    return "omitted" in choices.at("methods", name).ask(Method(known, norm))
