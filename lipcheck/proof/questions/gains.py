"""The least and the most of each output's slope in each input."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial

import torch
from torch import Tensor

from lipcheck.graph import Answer, Choices, NoBound, Unproved
from lipcheck.graph.choices import entry
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.absolute import absolute_jacobian
from lipcheck.proof.questions.entries import JacobianEntries
from lipcheck.rounding import float_above

MOST_GAINS = 2**16


@dataclass(frozen=True, eq=False)
class SlopeSplits:
    """Asks for a tree, which may name its `rows` or its `columns`. `omitted` spares the root."""

    problem: Problem
    question: Callable[[bool, tuple[int, ...]], JacobianEntries]
    """By rows or not, and for which. Raises NoBound."""
    known: Tensor


def slope_bounds(problem: Problem, layerwise: Layerwise, known: Decimal, choices: Choices) -> Tensor:
    """(2, outputs, inputs): at least minus each slope, and at least the slope.

    No entry of a matrix exceeds its norm, which is `known`. An input that is fixed has no slope.
    """
    is_free, outputs = problem.box.lo < problem.box.hi, sum(value.size for value in problem.graph.outputs)
    sizes = torch.full((outputs, len(is_free)), float_above(known), dtype=torch.float64).where(is_free, 0.0)
    if sizes.numel() <= MOST_GAINS:
        with suppress(OverflowError, NoBound):
            sizes = sizes.fmin(absolute_jacobian(layerwise))
    ends, lazy = sizes.repeat(2, 1, 1), cache(partial(JacobianEntries, problem, layerwise, choices.device))
    if "omitted" not in (answer := choices.ask(SlopeSplits(problem, lazy, ends))):
        with suppress(NoBound, Unproved):
            question = lazy(*lines_of(answer, outputs, int(is_free.sum())))
            places = table_places(question, ends.shape)
            ends.view(-1)[places] = ends.view(-1)[places].fmin(replay_tree(question, answer).cpu())
    return ends


def lines_of(answer: Answer, outputs: int, inputs: int) -> tuple[bool, tuple[int, ...]]:
    """Without a word, all those of the narrower end. Raises Unproved."""
    for name, count in (("rows", outputs), ("columns", inputs)):
        if name in answer:
            lines = entry(answer, name, (-1,), torch.int64).tolist()
            if not lines or lines != sorted(set(lines)) or lines[0] < 0 or lines[-1] >= count:
                raise Unproved
            return name == "rows", tuple(lines)
    if outputs * inputs > MOST_GAINS:
        raise Unproved
    return outputs < inputs, tuple(range(min(outputs, inputs)))


def table_places(question: JacobianEntries, shape: tuple[int, ...]) -> Tensor:
    """Where each of the question's quantities lies in the flattened table."""
    _, outputs, inputs = shape
    free, lines, every = question.space.free, question.lines.cpu(), torch.arange(outputs)
    places = (
        lines[:, None] * inputs + free
        if question.derivative.is_adjoint
        else free[lines, None] + every * inputs
    )
    return torch.stack([places, places + outputs * inputs]).flatten()
