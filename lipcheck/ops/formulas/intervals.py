"""Interval arithmetic that rounds outward only where an operation is inexact.

So relu(x - 1) and relu(1 - x) are seen to turn at one point, and slopes that cancel leave exactly 0.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck.graph.box import TINY, Box, exact
from lipcheck.rounding import UNIT

ZERO, ONE = Box.of(0.0, 0.0), Box.of(1.0, 1.0)
_LARGEST = 1e308


def _sum_above(a: Tensor, b: Tensor) -> Tensor:
    """Knuth's TwoSum gives what the addition lost."""
    total = a + b
    share = total - a
    lost = (a - (total - share)) + (b - share)
    return total.where(lost <= 0, total.add(total.abs(), alpha=4 * UNIT))


def plus(a: Box, b: Box) -> Box:
    return Box.of(-_sum_above(-a.lo, -b.lo), _sum_above(a.hi, b.hi))


def negated(a: Box) -> Box:
    return Box(-a.hi, -a.lo)


def _ends_in_zeros(x: Tensor, bits: int) -> Tensor:
    return x.view(torch.int64) & (2**bits - 1) == 0


def times(a: Box, b: Box) -> Box:
    """Short of underflow, a product is exact if one factor is a power of two, or both have 26 bits."""
    rank = max(a.lo.dim(), b.lo.dim())
    x, y = (torch.stack([e.lo, e.hi]).reshape(2, *[1] * (rank - e.lo.dim()), *e.lo.shape) for e in (a, b))
    x, y = x[:, None], y[None]
    corners = (x * y).nan_to_num(0.0, torch.inf, -torch.inf)
    is_exact = _ends_in_zeros(x, 52) | _ends_in_zeros(y, 52) | (_ends_in_zeros(x, 27) & _ends_in_zeros(y, 27))
    sizes = corners.abs().clamp(max=_LARGEST)
    spare = (sizes * (4 * UNIT)).masked_fill(is_exact, 0.0)
    spare = spare.masked_fill((sizes < TINY) & (x != 0) & (y != 0), TINY)
    lo, hi = (corners - spare).amin((0, 1)), (corners + spare).amax((0, 1))
    return Box(lo.clamp(max=_LARGEST), hi.clamp(min=-_LARGEST))


def hull(a: Box, b: Box) -> Box:
    return Box(a.lo.minimum(b.lo), a.hi.maximum(b.hi))


def either(condition: Tensor, yes: Box, no: Box) -> Box:
    return Box(yes.lo.where(condition, no.lo), yes.hi.where(condition, no.hi))


def single(value: Tensor | float) -> Box:
    return Box.of(exact(value), exact(value))
