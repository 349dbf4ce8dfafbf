"""Intervals in decimals that are long enough to be exact, for a limit that is met with equality.

In floats, twice a tanh passes 2 by a rounding, and 1 - 1 may be negative.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, Context, Decimal
from functools import reduce

from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.program import AffineStep, Program
from lipcheck.proof.engine.rules import Sector
from lipcheck.proof.engine.tensors import Interval
from lipcheck.rounding import float_above

_UP = Context(prec=2000, rounding=ROUND_CEILING, Emax=MAX_EMAX, Emin=MIN_EMIN)

Ends = tuple[list[Decimal], list[Decimal]]
"""Upper bounds on -x and on x, so that everything rounds up."""


def exact_ranges(program: Program, known: Mapping[int, Interval]) -> dict[int, Interval]:
    """Narrows what is known on one region, which must include the input. The last steps come first."""
    found, ends, chosen = dict(known), dict[int, Ends](), _affordable(program)
    like = known[0][0]

    def floats(variable: int) -> Interval:
        far = like.new_full((1, program.sizes[variable]), math.inf)
        return found.get(variable, (-far, far))

    def decimals(variable: int) -> Ends:
        return ends.get(variable) or _ends(*floats(variable))

    for variable, step in enumerate(program.steps):
        if variable in chosen and isinstance(step, AffineStep):
            new = _affine(step, [decimals(source) for _, source in step.terms], program.sizes[variable])
        elif variable in chosen and step and not isinstance(step, AffineStep):
            box = floats(step.source)
            if isinstance(step.rule, Sector):
                new = _product(_ends(*step.rule.slopes(*box)), decimals(step.source))
            else:
                new = _ends(*step.rule.values(*box))
        else:
            continue
        old = decimals(variable)
        ends[variable] = below, above = list(map(min, old[0], new[0])), list(map(min, old[1], new[1]))
        lo, hi = (like.new_tensor([list(map(float_above, side))]) for side in (below, above))
        found[variable] = -lo, hi
    return found


def _affordable(program: Program) -> set[int]:
    chosen, left = set(), budget.EXACT_ENTRIES
    for variable, step in reversed(list(enumerate(program.steps))):
        counts = [operator.exact_count for operator, _ in step.terms] if isinstance(step, AffineStep) else []
        if (work := sum(counts) + program.sizes[variable]) <= left:
            chosen.add(variable)
            left -= int(work)
    return chosen


def _decimals(row: Tensor) -> list[Decimal]:
    return list(map(Decimal, row.nan_to_num(math.inf, math.inf, -math.inf).flatten().tolist()))


def _ends(lo: Tensor, hi: Tensor) -> Ends:
    return _decimals(-lo), _decimals(hi)


def _times(a: Decimal, b: Decimal) -> Decimal:
    return _UP.multiply(a, b) if a and b else Decimal(0)


def _affine(step: AffineStep, sources: list[Ends], size: int) -> Ends:
    """w x <= w hi for w > 0, and |w| (-lo) otherwise."""
    terms: list[list[list[Decimal]]] = [[[] for _ in range(size)] for _ in range(2)]
    for side, sign in enumerate((-1, 1)) if step.bias else ():
        assert step.bias
        terms[side] = list(
            map(list, zip(_decimals(sign * step.bias[0]), _decimals(step.bias[1]), strict=True))
        )
    for (operator, _), source in zip(step.terms, sources, strict=True):
        for row, column, weight in zip(
            *(each.tolist() for each in operator.exact_entries(size)), strict=True
        ):
            for side in (0, 1):
                terms[side][row].append(_times(Decimal(abs(weight)), source[side ^ (weight < 0)][column]))
    below, above = ([reduce(_UP.add, row, Decimal(0)) for row in side] for side in terms)
    return below, above


def _product(a: Ends, b: Ends) -> Ends:
    """It is extreme at a corner."""
    below, above = [], []
    for minus_s, s, minus_x, x in zip(*a, *b, strict=True):
        corners = [(p, q) for p in (minus_s.copy_negate(), s) for q in (minus_x.copy_negate(), x)]
        below.append(max(_times(p.copy_negate(), q) for p, q in corners))
        above.append(max(_times(p, q) for p, q in corners))
    return below, above
