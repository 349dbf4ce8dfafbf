"""Claims that compare a proved figure with the truth, in exact arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import mpmath
import numpy as np
import torch

CLOSE = 1e-10
"""How far, relatively, a figure may be from a truth that its rule attains."""
LOOSE = math.inf

mp = mpmath.MPContext()
mp.dps = 160
_IRRATIONAL = Fraction(1, 10**150)
"""More than mpmath's error, and far less than the last place of a `Decimal` bound."""


def _fraction(number):
    if isinstance(number, mp.mpf):
        return Fraction(*map(int, mpmath.libmp.to_rational(number._mpf_)))
    return float(number) if number in (math.inf, -math.inf) else Fraction(number)


def rational(numbers):
    """A number, nested lists or a tensor as fractions. Infinities stay."""
    if isinstance(numbers, list | tuple):
        return np.array([rational(each) for each in numbers], dtype=object)
    if isinstance(numbers, torch.Tensor):
        numbers = numbers.tolist()
    return np.frompyfunc(_fraction, 1, 1)(np.array(numbers, dtype=object))


def real(number):
    number = rational(number)
    return mp.mpf(number.numerator) / number.denominator


def sqrt(number):
    return rational(mp.sqrt(real(number)))


def exp(number):
    return rational(mp.exp(real(number)))


def norm(matrix, order=2):
    """The operator norm."""
    matrix = np.atleast_2d(rational(matrix))
    if order != 2:
        return abs(matrix).sum(0 if order == 1 else 1).max()
    gram = matrix @ matrix.T if len(matrix) < len(matrix.T) else matrix.T @ matrix
    return _root_of_top_eigenvalue(tuple(map(tuple, gram)))


@cache
def _root_of_top_eigenvalue(gram):
    values = mp.eigsy(mp.matrix([[real(entry) for entry in row] for row in gram]), eigvals_only=True)
    return rational(mp.sqrt(max(values)))


@dataclass(frozen=True)
class Claim:
    """Each figure is at least its truth. A lower bound has both negated."""

    figures: list
    truths: list
    slack: float

    def check(self):
        for figure, truth in zip(self.figures, self.truths, strict=True):
            if figure != truth:
                excess = (figure - truth) / (abs(truth) or 1)
                assert excess >= -_IRRATIONAL, f"on the wrong side of the truth by {float(-excess):.3g} of it"
                assert excess <= self.slack, f"looser than the truth by {float(excess):.3g} of it"


def _claim(figures, truths, slack):
    pair = np.broadcast_arrays(*(np.array(each, dtype=object) for each in (figures, truths)))
    return Claim(*(each.flatten().tolist() for each in pair), slack)


def above(figure, truth, slack=CLOSE):
    return _claim(rational(figure), rational(truth), slack)


def below(figure, truth, slack=CLOSE):
    return _claim(-rational(figure), -rational(truth), slack)


def holds(ends, lo, hi=None, slack=CLOSE):
    """For a box, or a pair of ends. Without `hi` the truth is one point."""
    low, high = ends if isinstance(ends, tuple | list) else (ends.lo, ends.hi)
    first, second = below(low, lo, slack), above(high, lo if hi is None else hi, slack)
    return Claim(first.figures + second.figures, first.truths + second.truths, slack)


def image(matrix, lo, hi, shift=0):
    """The ends of the least box around an affine map's values on a box."""
    matrix, lo, hi = map(rational, (matrix, lo, hi))
    middle, reach = matrix @ (lo + hi) / 2 + rational(shift), abs(matrix) @ (hi - lo) / 2
    return middle - reach, middle + reach
