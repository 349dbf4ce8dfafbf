"""The proof: the pass rounded outward, at every frequency, with free numbers that it asks for and checks.

It trusts nothing about the choices: a bad one gives a loose bound or none.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from lipcheck.graph.choices import Choices, Unproved, entry
from lipcheck.proof.ellipsoid.interpreter import (
    FLOOR,
    Block,
    Grow,
    Matrix,
    Policy,
    enclosure_error,
    finite,
    interpret,
)
from lipcheck.proof.ellipsoid.steps import Columns, Enclose, Map, Plan, Share
from lipcheck.spectral.cholesky import factor_below


@dataclass(frozen=True, eq=False)
class Multipliers:
    """Asks for `log_multipliers`, the natural logarithms of a diagonal D above the joint's first block.

    An entry whose slope is certain is not read.
    """

    step: Enclose
    joint: Block


@dataclass(frozen=True, eq=False)
class Ratio:
    """Asks for the `ratio` t at which a ball is shared."""

    step: Share


def check_plan(plan: Plan, choices: Choices) -> Block:
    """The plan's result. The steps that have free numbers are numbered from 0. Raises Unproved."""
    return interpret(plan, _Checking(choices))


class _Checking(Policy):
    def __init__(self, choices: Choices) -> None:
        super().__init__(torch.zeros((), dtype=torch.float64, device=choices.device), outward=True)
        self.places = map(choices.at, count())

    def matrix(self, step: Map) -> Matrix:
        sizes, numerators = step.sizes(), step.space.fibres()
        peaks = {key: finite(size.max().item()) or 1.0 for key, size in sizes.items()}

        def scaled(columns: Columns) -> Columns:
            return {key: each.to(self.like.device) / peaks[key] for key, each in columns.items()}

        return Matrix(peaks, lambda span: scaled(step.matrices(numerators[span])), scaled(sizes))

    def ratio(self, step: Share) -> Tensor:
        t = entry(next(self.places).ask(Ratio(step)), "ratio", ())
        finite(t.item(), least=FLOOR)
        return t

    def multiplier(self, step: Enclose, joint: Block) -> tuple[Tensor, Grow]:
        """A Cholesky factor of level I - roots X_zz roots proves D = level / roots^2 above X_zz.

        How `level` and `roots` are rounded does not matter: it is they that are checked and used.
        """
        logs = entry(next(self.places).ask(Multipliers(step, joint)), "log_multipliers", (step.count,))
        uncertain = step.uncertainty > 0
        least = logs[uncertain].min()
        level = finite((least - float(joint.scale.ln())).exp().item(), least=FLOOR**2)

        def grow(inner: Tensor, rows: Tensor) -> tuple[float, Tensor]:
            """With L L' <= level I - K and L B = P, [L; -B'] [L; -B']' is semidefinite.

            It equals diag(level I, X + B'B) less the ellipsoid of (roots z, v), up to an error that the
            lemma bounds by `enclosure_error` times that diagonal.
            """
            factors, failed = factor_below(inner, level * (1 - enclosure_error(step)))
            if failed.any():
                raise Unproved
            solved = torch.linalg.solve_triangular(factors, rows, upper=False)
            return level, solved.mH @ solved

        return ((least - logs) / 2).exp().clamp(min=1e-20).where(uncertain, 0.0), grow
