"""Backward bounds whose slopes come from a certificate.

A row of slopes has a column for each neuron, which holds what is added to its default g. Then comes one for
each step, with the multiplier of its ellipse. So a row of zeros gives the default bound.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Choices, Unproved
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.program import Program
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.tensors import take

SLOPES = "slopes"


@dataclass(frozen=True, eq=False)
class Tuning:
    """Asks for slopes for each of `keys` (regions, rows), beside those given at that place before."""

    relaxation: Relaxation
    objective: Objective
    keys: Tensor


def row_width(program: Program) -> int:
    return program.width + len(program.steps)


def lower_with(relaxation: Relaxation, objective: Objective, rows: Tensor) -> Tensor:
    """For slopes (regions, rows, width)."""
    program = relaxation.program

    def slopes(variable: int, c: Tensor, default: Tensor) -> tuple[Tensor, Tensor | None]:
        added = take(rows[..., program.spans[variable]], relaxation.envelope(variable).columns)
        return default + added, rows[..., program.width + variable]

    return relaxation.lower(objective, slopes)


def tuned_lower(
    relaxation: Relaxation, objective: Objective, keys: Tensor, choices: Choices | None
) -> Tensor:
    """The better of the bounds with the default slopes and with the proposed ones."""
    parts = relaxation.batches(objective, patches=True)
    bounds = torch.cat([relaxation.lower(objective.rows(rows)) for rows in parts], 1)
    if choices and (answer := choices.ask(Tuning(relaxation, objective, keys))):
        width = row_width(relaxation.program)
        with suppress(Unproved):
            stored = SparseRows.read(answer, SLOPES, width, choices.device)
            for rows in relaxation.batches(objective):
                slopes = stored.rows(keys[:, rows].flatten(), width).unflatten(0, (len(keys), -1))
                if slopes.any():
                    bounds[:, rows] = bounds[:, rows].maximum(
                        lower_with(relaxation, objective.rows(rows), slopes)
                    )
    return bounds
