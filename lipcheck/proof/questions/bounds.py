"""The bound that branching gives on the constant."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial

from lipcheck.graph import Choices, NoBound
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.jacobian import JacobianSize
from lipcheck.proof.ranges import Ranges
from lipcheck.rounding import float_above


@dataclass(frozen=True, eq=False)
class Splits:
    """Asks for a tree, with the arrays that `replay_tree` reads."""

    problem: Problem
    question: Callable[[], JacobianSize]
    """Made on first use. Raises NoBound."""
    known: float
    """What is proved already."""


def tree_bound(problem: Problem, ranges: Ranges, known: Decimal, choices: Choices) -> Decimal | None:
    """Raises Unproved."""
    question = cache(partial(JacobianSize, problem, ranges, problem.norm, choices.device))
    if answer := choices.ask(Splits(problem, question, float_above(known))):
        with suppress(NoBound):
            return Decimal(replay_tree(question(), answer).item())
    return None
