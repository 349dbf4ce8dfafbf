"""Which entries of a derivative can be positive, and which negative. No rounding can blur that."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from lipcheck.proof.engine.program import AffineStep, Program
from lipcheck.proof.engine.tensors import Interval


def possible_signs(program: Program, x: Tensor, ranges: Mapping[int, Interval]) -> tuple[Tensor, Tensor]:
    """Whether each output can be below 0, and above, for a derivative's program at the points x.

    A product is negative only if one factor is and the other is positive, and a sum only if a term is.
    `ranges` holds the sources of the elementwise steps.
    """
    signs = {0: (x < 0, x > 0)}
    for variable, step in list(enumerate(program.steps))[1:]:
        if isinstance(step, AffineStep):
            negative = positive = x.new_zeros(len(x), program.sizes[variable])
            for operator, source in step.terms:
                (reverses, keeps), (below, above) = operator.parts, (each.to(x) for each in signs[source])
                negative = negative + keeps.apply(below) + reverses.apply(above)
                positive = positive + keeps.apply(above) + reverses.apply(below)
            below, above = negative != 0, positive != 0
        else:
            assert step
            (lo, hi), (below, above) = ranges[step.source], signs[step.source]
            below, above, (least, most) = below & ~(lo >= 0), above & ~(hi <= 0), step.rule.slopes(lo, hi)
            reverses_it, keeps_it = ~(least >= 0), ~(most <= 0)
            below, above = below & keeps_it | above & reverses_it, above & keeps_it | below & reverses_it
        if sources := program.monotone.get(variable):
            given = (torch.cat(side, 1) for side in zip(*(signs[i] for i in sources), strict=True))
            below, above = (
                own & side.any(1, keepdim=True) for own, side in zip((below, above), given, strict=True)
            )
        signs[variable] = below, above
    return signs[program.output]
