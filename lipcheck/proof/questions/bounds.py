"""The bounds that branching gives: on the constant, and on each output's slope in each input."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial

import torch
from torch import Tensor

from lipcheck.graph import Choices, NoBound, Unproved
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.absolute import absolute_jacobian
from lipcheck.proof.questions.jacobian import JacobianSize
from lipcheck.proof.ranges import Ranges
from lipcheck.rounding import float_above

MOST_GAINS = 2**16


@dataclass(frozen=True, eq=False)
class Splits:
    """Asks for a tree, with the arrays that `replay_tree` reads. For gains, `omitted` spares the root."""

    problem: Problem
    question: Callable[[], JacobianSize]
    """Made on first use. Raises NoBound."""
    known: Tensor
    """What is proved already: the constant as a scalar, or the gains as a matrix."""


def tree_bound(problem: Problem, ranges: Ranges, known: Decimal, choices: Choices) -> Decimal | None:
    """Raises Unproved."""
    question = cache(partial(JacobianSize, problem, ranges, problem.norm, choices.device))
    if answer := choices.ask(
        Splits(problem, question, torch.tensor(float_above(known), dtype=torch.float64))
    ):
        with suppress(NoBound):
            return Decimal(replay_tree(question(), answer).item())
    return None


def gain_bounds(problem: Problem, layerwise: Layerwise, known: Decimal, choices: Choices) -> Tensor | None:
    """A row for each output and a column for each input, or None past MOST_GAINS entries.

    No entry of a matrix exceeds its norm, which is `known`. An input that is fixed has no slope.
    """
    is_free, outputs = problem.box.lo < problem.box.hi, sum(value.size for value in problem.graph.outputs)
    if problem.any_size or not 0 < outputs * len(is_free) <= MOST_GAINS:
        return None
    gains = torch.full((outputs, len(is_free)), float_above(known), dtype=torch.float64).where(is_free, 0.0)
    with suppress(OverflowError, NoBound):
        gains = gains.fmin(absolute_jacobian(layerwise))
    lazy = cache(partial(JacobianSize, problem, layerwise, None, choices.device))
    if "omitted" in (answer := choices.ask(Splits(problem, lazy, gains))):
        return gains
    with suppress(NoBound, Unproved):
        question = lazy()
        entries = replay_tree(question, answer)
        entries = entries.view(outputs, -1) if question.derivative.is_adjoint else entries.view(-1, outputs).T
        gains[:, is_free] = gains[:, is_free].fmin(entries)
    return gains
