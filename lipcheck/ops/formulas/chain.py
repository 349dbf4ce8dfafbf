"""The chain rule for secants, in interval arithmetic, on a formula in one variable."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Box, Graph, NoBound, Node, Site, Value
from lipcheck.ops import activations
from lipcheck.ops.curves import REALS, Curve
from lipcheck.ops.decisions import Comparison, Selection
from lipcheck.ops.entrywise import Activation, Add, Diagonal, Extremum, Mul
from lipcheck.ops.formulas.intervals import ONE, ZERO, either, hull, negated, plus, single, times

_THROUGH = {activations.EXP: (0.0, 1.0), activations.TANH: (0.0, 0.0), activations.LOG: (1.0, 0.0)}
"""Rising curves, each with a point of its graph at which pieces commonly meet."""
_ANCHOR = 63 / 128
"""Near the middle, so short that sums stay exact, and so odd that it seldom hits a kink."""


@dataclass(frozen=True, eq=False)
class Enclosure:
    """Holds every value of a function on an interval, and the slope of every secant."""

    values: Box
    slopes: Box

    def within(self, other: Enclosure) -> Enclosure:
        pairs = (self.values, other.values), (self.slopes, other.slopes)
        return Enclosure(*(mine.within(theirs.lo, theirs.hi) for mine, theirs in pairs))

    def where(self, condition: Tensor, other: Enclosure | None = None) -> Enclosure:
        """Elsewhere the other, or nothing is known."""
        other = other or Enclosure(EVERYTHING, EVERYTHING)
        pairs = (self.values, other.values), (self.slopes, other.slopes)
        return Enclosure(*(either(condition, *pair) for pair in pairs))


def shift_of(op: Diagonal) -> Box:
    return op.constant_term(Site(((),), (ZERO,), ())) or ZERO


def of_curve(curve: Curve, box: Box) -> tuple[Enclosure, Tensor]:
    """Also where the curve is surely defined. Elsewhere nothing is known."""
    is_defined = curve.is_defined(box)
    inside = either(is_defined, box, ONE)
    try:
        values, slopes = (curve.values if curve.noise else curve.extremes)(inside), curve.slopes(inside)
    except NoBound:
        return Enclosure(EVERYTHING, EVERYTHING), torch.tensor(False)
    if curve in _THROUGH:
        x, y = _THROUGH[curve]
        values = Box(values.lo.where(box.lo != x, y), values.hi.where(box.hi != x, y))
    if curve.domain != REALS:  # It may be infinite at an end.
        is_defined = is_defined & slopes.magnitude.isfinite()
    return Enclosure(values, slopes).where(is_defined), is_defined


class Chain:
    """Follows each node on some cells, and at an anchor c in each.

    A secant of a b is b da + a db, and one of f(a) is a secant of f times da. Where branches meet, the values
    also lie in f(c) + slopes (x - c), which sees what cancels.

    A comparison that is decided inside a cell keeps that outcome up to its ends. The cell counts only if the
    formula then gives exactly its true value at both ends, so that it cannot jump there.
    """

    def __init__(self, formula: Graph, cells: Box) -> None:
        lo, hi = cells.lo, cells.hi
        anchor = lo + _ANCHOR * (hi - lo)
        anchor = anchor.where(
            anchor.isfinite(), (2 * torch.zeros_like(lo).clamp(lo, hi)).clamp(-1e300, 1e300)
        )
        anchor = anchor.clamp(lo, hi)
        ends = [end.where(end.isfinite(), anchor) for end in (lo, hi)]
        # The ends come once with the cell's outcomes, and once with their own.
        points = [anchor, *ends * 2] if any(isinstance(n.op, Comparison) for n in formula.nodes) else [anchor]
        x = Box(torch.stack([lo, *points]), torch.stack([hi, *points]))
        self._shape, self._offsets = x.lo.shape, plus(cells, single(-anchor))
        self._known = {formula.inputs[0]: Enclosure(x, ONE)}
        self._is_defined, self._differs = torch.tensor(True), torch.tensor(False)
        for node in formula.nodes:
            self._known[node.output] = self._through(node)
            if len(node.inputs) > 1:
                self._known[node.output] = self._centred(node.output)
        (output,) = formula.outputs
        self.meets = torch.tensor(True)
        if self._differs.any():
            kept, own = (self._rows(self._known[output].values, rows) for rows in (slice(2, 4), slice(4, 6)))
            # An end's own outcome can lead to a pole, which a factor of 0 would hide.
            agrees = (kept.lo == own.hi) & (kept.hi == own.lo) & self._is_defined.expand(self._shape)[4:]
            self.meets = (~self._differs | agrees).all(0)
        self.result = self.at(output).where(self.meets & self._is_defined.expand(self._shape).all(0))
        self.at_anchors = self.at(output, 1)

    def _rows(self, box: Box, rows: int | slice) -> Box:
        return Box(box.lo.expand(self._shape)[rows], box.hi.expand(self._shape)[rows])

    def at(self, value: Value, row: int = 0) -> Enclosure:
        """It holds if the formula is defined, and `meets`."""
        known = self._known[value]
        return Enclosure(self._rows(known.values, row), self._rows(known.slopes, row))

    def _centred(self, value: Value) -> Enclosure:
        cell, known = self.at(value), self._known[value]
        around = plus(self.at(value, 1).values, times(cell.slopes, self._offsets))
        narrow, rest = cell.values.within(around.lo, around.hi), self._rows(known.values, slice(1, None))
        values = Box(torch.cat([narrow.lo[None], rest.lo]), torch.cat([narrow.hi[None], rest.hi]))
        return Enclosure(values, known.slopes)

    def _through(self, node: Node) -> Enclosure:
        op, given = node.op, [self._known[value] for value in node.inputs]
        a, b = given[0], given[-1]
        match op:
            case Diagonal():
                scale = op.slopes()
                return Enclosure(plus(times(a.values, scale), shift_of(op)), times(a.slopes, scale))
            case Add():
                return _sum(a, b, op.subtract)
            case Mul():
                slopes = plus(times(a.values, b.slopes), times(a.slopes, b.values))
                return Enclosure(times(a.values, b.values), slopes)
            case Activation():
                outer, is_defined = of_curve(op.curve, a.values)
                self._is_defined = self._is_defined & is_defined
                return Enclosure(outer.values, times(outer.slopes, a.slopes))
            case Extremum():
                lead = self._difference(node, a, b).values
                lead = lead if op.label == "max" else negated(lead)
                values = Box(op.run(a.values.lo, b.values.lo), op.run(a.values.hi, b.values.hi))
                both = Enclosure(values, hull(a.slopes, b.slopes))
                return a.where(lead.lo >= 0, b.where(lead.hi <= 0, both))
            case Comparison():
                other = b if op.threshold is None else Enclosure(single(op.threshold), ZERO)
                return self._outcome(op, self._difference(node, a, other))
        assert isinstance(op, Selection)
        rest = iter(given[1:])
        yes, no = (next(rest) if side is None else Enclosure(single(side), ZERO) for side in op.sides)
        both = Enclosure(hull(yes.values, no.values), EVERYTHING)
        return yes.where(a.values.least_magnitude > 0, no.where(a.values.magnitude == 0, both))

    def _difference(self, node: Node, a: Enclosure, b: Enclosure) -> Enclosure:
        self._known[node.output] = _sum(a, b, True)
        return self._centred(node.output)

    def _outcome(self, op: Comparison, test: Enclosure) -> Enclosure:
        """A test that keeps its sign and is strictly monotone can be 0 only at an end of the cell."""
        lo, hi = test.values.lo, test.values.hi
        is_zero = (lo <= 0) & (hi >= 0)
        touches = ((lo == 0) ^ (hi == 0))[0] & (self._rows(test.slopes, 0).least_magnitude > 0)
        is_zero[0] &= ~touches
        cases = zip((lo < 0, is_zero, hi > 0), op.outcomes, strict=True)
        none = Box(*torch.tensor([math.inf, -math.inf], dtype=torch.float64))
        values = reduce(hull, (either(occurs, single(outcome), none) for occurs, outcome in cases))
        is_decided = values.lo[0] == values.hi[0]
        for ends in (values.lo, values.hi):
            ends[1:4] = ends[0].where(is_decided, ends[1:4])
            self._differs = self._differs | (touches & (ends[4:] != ends[0]))
        return Enclosure(values, either(values.lo == values.hi, ZERO, EVERYTHING))


def _sum(a: Enclosure, b: Enclosure, subtract: bool) -> Enclosure:
    values, slopes = (negated(box) if subtract else box for box in (b.values, b.slopes))
    return Enclosure(plus(a.values, values), plus(a.slopes, slopes))
