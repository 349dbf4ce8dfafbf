"""The distances between two sets of points."""

from __future__ import annotations

import math
from functools import partial

from lipcheck.formats.pytorch.converters.reductions import norm
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, converts
from lipcheck.graph import Const
from lipcheck.ops import Operand
from lipcheck.ops.base import largest
from lipcheck.ops.vector import Distance, length

_BY_PRODUCTS, _BY_DIFFERENCES = 1, 2
_MOST_ROWS_BY_DIFFERENCES = 25


@converts("cdist", "_cdist_forward")
def cdist(b: Emitter, x: Operand, y: Operand, p: float, mode: int | None) -> Operand:
    """The norm of each difference. Torch's choice of formula follows the batch, so either is allowed for."""
    rows, columns = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), (*y.shape[:-2], 1, *y.shape[-2:])
    differences = b.sub(rows, b.reshape(y, columns))
    if not math.prod(differences.shape):
        raise NoRule("it has no points, or they have no entries")
    if p != 2 or mode == _BY_DIFFERENCES:
        return b.reshape(norm(b, differences, p, -1, True), b.shape)
    sizes = [largest(length(each.tensor.double(), (-1,))) for each in (x, y) if isinstance(each, Const)]
    if not sizes and (mode == _BY_PRODUCTS or max(b.shape[-2:]) > _MOST_ROWS_BY_DIFFERENCES):
        raise NoRule(
            "both of its arguments vary, and torch's formula can then lose every digit. "
            "Pass compute_mode='donot_use_mm_for_euclid_dist'"
        )
    op = Distance((len(differences.shape) - 1,), min(sizes, default=math.inf))
    return b.reshape(b.apply(op, differences), b.shape)


converts("_euclidean_dist")(partial(cdist, p=2, mode=_BY_PRODUCTS))
