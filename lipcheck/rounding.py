"""Arithmetic on upper bounds that rounds up and cannot overflow or underflow.

A product of layer norms leaves the range of a float in either direction, so whole-network figures are
`Decimal`s. Results that fit the precision stay exact: 2 times 3 is 6, and meets a limit of 6.
"""

import math
from collections.abc import Iterable
from decimal import MAX_EMAX, MIN_EMIN, ROUND_CEILING, Context, Decimal
from functools import reduce

Number = float | Decimal

UNIT = 2.0**-53
"""The relative error of one float64 operation."""

_UP = Context(prec=120, rounding=ROUND_CEILING, Emax=MAX_EMAX, Emin=MIN_EMIN)
_SHORT = Context(prec=24, Emax=MAX_EMAX, Emin=MIN_EMIN)  # for logarithms, which are slow and end as floats


def error_of(operations: int) -> float:
    """At least n u / (1 - n u), the relative error of n float64 operations in a row, with room to use it."""
    return 2 * (operations + 2) * UNIT


def times(*factors: Number) -> Decimal:
    return reduce(_UP.multiply, map(Decimal, factors), Decimal(1))


def total(terms: Iterable[Number]) -> Decimal:
    return reduce(_UP.add, map(Decimal, terms), Decimal(0))


def ratio(numerator: Number, denominator: Number) -> Decimal:
    return _UP.divide(Decimal(numerator), Decimal(denominator))


def root(value: Number) -> Decimal:
    # Decimal rounds square roots to nearest whatever the context says.
    nearest = _UP.sqrt(Decimal(value))
    exact = Context(prec=2 * _UP.prec, Emax=MAX_EMAX, Emin=MIN_EMIN).multiply(nearest, nearest) == value
    return nearest if exact else _UP.next_plus(nearest)


def exp(value: Number) -> Decimal:
    return _UP.next_plus(_UP.exp(Decimal(value))) if value else Decimal(1)


def power_of_ten(exponent: float) -> Decimal:
    if abs(exponent) >= MAX_EMAX:
        return Decimal("inf") if exponent > 0 else _UP.next_plus(Decimal(0))
    power = _UP.power(10, Decimal(exponent))
    return power if exponent == int(exponent) else _UP.next_plus(power)


def hypot(terms: Iterable[Number]) -> Decimal:
    return root(total(times(term, term) for term in terms))


def float_above(value: Number) -> float:
    """The least float that is not below `value`; infinity past the largest."""
    nearest = float(value)
    return math.nextafter(nearest, math.inf) if nearest < value else nearest


def log10_above(value: Number) -> float | None:
    """The base-10 logarithm, rounded up; None for 0, which has none."""
    if not value:
        return None
    return 0.0 if value == 1 else float_above(_SHORT.next_plus(_SHORT.log10(Decimal(value))))
