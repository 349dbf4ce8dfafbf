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
from lipcheck.proof.branching.absolute import absolute_jacobian
from lipcheck.proof.branching.jacobians import runs_backward
from lipcheck.proof.branching.lowering import Unbranchable, lower
from lipcheck.proof.branching.network import Network
from lipcheck.proof.branching.tree import replay_tree
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.problem import Problem
from lipcheck.proof.ranges import Ranges
from lipcheck.rounding import float_above

MOST_GAINS = 2**16


@dataclass(frozen=True, eq=False)
class Splits:
    """Asks for a tree, with the arrays that `replay_tree` reads. For gains, `omitted` spares the root."""

    problem: Problem
    network: Callable[[], Network]
    """Made on first use. Raises Unbranchable."""
    known: Tensor
    """What is proved already: the constant as a scalar, or the gains as a matrix."""


def tree_bound(problem: Problem, ranges: Ranges, known: Decimal, choices: Choices) -> Decimal | None:
    """Raises Unproved."""
    network = cache(partial(lower, problem, ranges, choices.device))
    if answer := choices.ask(Splits(problem, network, torch.tensor(float_above(known), dtype=torch.float64))):
        with suppress(Unbranchable):
            return Decimal(replay_tree(network(), problem.norm, answer).item())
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
    lowered = cache(partial(lower, problem, layerwise, choices.device))
    if "omitted" in (answer := choices.ask(Splits(problem, lowered, gains))):
        return gains
    with suppress(Unbranchable, Unproved):
        network = lowered()
        entries = replay_tree(network, None, answer)
        entries = entries.view(outputs, -1) if runs_backward(network, None) else entries.view(-1, outputs).T
        gains[:, network.free] = gains[:, network.free].fmin(entries)
    return gains
