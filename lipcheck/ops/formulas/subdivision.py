"""Cuts an interval into cells until the chain rule's enclosure is close to slopes that the formula has.

A secant's slope is a mean of those in the cells that it crosses. Samples only choose which cells to cut.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import EVERYTHING, Box, Graph
from lipcheck.graph.box import exact
from lipcheck.ops.formulas.chain import Chain, Enclosure
from lipcheck.ops.formulas.intervals import either
from lipcheck.ops.formulas.periods import period_of
from lipcheck.ops.formulas.tails import on_tails

_PIECES = 8
_FURTHEST = 2.0**40
_STEPS = torch.arange(1, _PIECES, dtype=torch.float64)
_FIRST_CUTS = torch.cat([-(2 ** (_STEPS - 1)).flip(0), exact([0.0]), 2 ** (_STEPS - 1)])


def subdivided(formula: Graph, box: Box, cells: int) -> Enclosure:
    """For each entry of a box to which the constants broadcast, with about so many cells in all."""
    period, drift = period_of(formula)
    repeats = box.hi - box.lo > period
    found = _refined(formula, either(repeats, Box.of(0.0, period), box), cells)
    values = either(repeats & (drift.magnitude > 0), EVERYTHING, found.values)
    return Enclosure(values, found.slopes).where(box.lo < box.hi)


def _refined(formula: Graph, box: Box, cells: int) -> Enclosure:
    """A row of the table is a cell's ends, then at least -slope, slope, -value and value on it."""
    shape, left = box.lo.shape, min(cells // box.lo.numel(), 4 * budget.FORMULA_CELLS)
    rounds = max(1, min(budget.FORMULA_ROUNDS, cells // budget.ROUND_CELLS))
    cuts = _FIRST_CUTS if left >= 2 * _PIECES else exact([0.0])
    parents = torch.stack([box.lo, box.hi, *[torch.full_like(box.lo, math.inf)] * 4])[:, None]
    cuts, table = cuts.reshape(-1, 1, *[1] * len(shape)), parents[:, :0]
    seen = torch.full_like(parents[2:, 0], -math.inf)
    for turn in range(rounds):
        children, attained = _children(formula, parents, cuts, tails=not turn)
        table, left = torch.cat([table, children], 1), left - children.shape[1]
        # Nothing can get below a cell that cannot be cut.
        lo, hi, ends = table[0], table[1], table[2:]
        is_final = (hi <= lo.nextafter(hi)) | ((hi - lo).isinf() & (Box(lo, hi).least_magnitude > _FURTHEST))
        seen = seen.maximum(attained).maximum(ends.where(is_final, -math.inf).amax(1))
        excess, order = _excess(ends, seen[:, None]).sort(dim=0, descending=True, stable=True)
        count = min(int((excess > budget.FORMULA_GAP).sum(0).max()), math.ceil(left / _PIECES / 6))
        if count <= 0 or turn + 1 == rounds:
            break
        table = table.gather(1, order.expand_as(table))
        parents, table = table[:, :count], table[:, count:]
        cuts = _cuts(parents[0], parents[1])
    most = table[2:].amax(1)
    return Enclosure(Box.of(-most[2], most[3]), Box.of(-most[0], most[1]))


def _excess(ends: Tensor, seen: Tensor) -> Tensor:
    """How much each cell overstates. The steepest slope counts most, and values only if they have a bound."""
    steepest = seen[:2].amax(0).abs()
    values = (ends[2:] - seen[2:]) / (steepest + seen[2:].abs())
    lesser = torch.cat(
        [(ends[:2] - seen[:2]) / steepest, values.where(ends[2:].amax(1, True) < math.inf, 0.0)]
    )
    return torch.cat([ends[:2] / steepest - 1, lesser / 16]).nan_to_num(0.0).amax(0)


def _cuts(lo: Tensor, hi: Tensor) -> Tensor:
    """At multiples of a power of two, so that a kink at any float is met exactly in the end."""
    steps, step = _STEPS.reshape(-1, *[1] * lo.dim()), ((hi - lo) / _PIECES).log2().ceil().exp2()
    outward = Box(lo, hi).least_magnitude.clamp(min=0.5) * steps.exp2()
    far = outward.where(hi > -lo, -outward.flip(0))
    return far.where(step.isinf(), ((lo / step).floor() + steps) * step)


def _children(formula: Graph, parents: Tensor, cuts: Tensor, *, tails: bool) -> tuple[Tensor, Tensor]:
    """Their rows, and what the formula attains in them. Whatever the cuts are, they cover the parents."""
    lo, hi = parents[0], parents[1]
    edges = torch.cat([lo[None], cuts.fmax(lo).fmin(hi).clamp(-1e308, 1e308).clamp(lo, hi), hi[None]])
    cells = Box(edges[:-1].flatten(0, 1), edges[1:].flatten(0, 1))
    chain = Chain(formula, cells)
    found = chain.result
    if tails or not cells.is_finite:
        found = found.within(on_tails(formula, cells, chain))
    inherited = parents[2:, None].expand(-1, len(cuts) + 1, *lo.shape).flatten(1, 2)
    is_cell = cells.lo < cells.hi
    ends = _ends(found, "lo", "hi").minimum(inherited).where(is_cell, -math.inf)
    attained = _ends(chain.at_anchors, "hi", "lo").where(is_cell, -math.inf).amax(1)
    return torch.cat([cells.lo[None], cells.hi[None], ends]), attained


def _ends(found: Enclosure, first: str, second: str) -> Tensor:
    boxes = (found.slopes, found.values)
    return torch.stack([end for box in boxes for end in (-getattr(box, first), getattr(box, second))])
