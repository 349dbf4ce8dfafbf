"""The chain rule far from 0, where intervals alone give infinity times 0.

On a cell whose nearer end is T, each value and each derivative is an interval times a product of powers of
some bases. The first base is t = x / T, and each exponential that grows adds one. No base is below 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Box, Graph, Node
from lipcheck.ops import activations as curves
from lipcheck.ops.activations import COSH, EXP, LOG, SIGMOID, SINH, power
from lipcheck.ops.curves import Curve
from lipcheck.ops.decisions import Comparison, Selection
from lipcheck.ops.entrywise import Activation, Add, Diagonal, Extremum, Mul
from lipcheck.ops.formulas.chain import Chain, Enclosure, of_curve, shift_of
from lipcheck.ops.formulas.intervals import ONE, ZERO, either, hull, negated, plus, single, times

_FAST = 16
_FADING = {curves.TANH: _FAST, curves.ERF: _FAST, curves.ATAN: 2, curves.SOFTSIGN: 2, curves.ASINH: 1}
_VANISHING = (EXP, curves.SILU, curves.GELU, curves.GELU_TANH, curves.MISH)
_GROWING = (EXP, SINH, COSH, SIGMOID)
_GRAIN = 2.0**10
"""Powers are multiples of its reciprocal, and smaller than it, so that their arithmetic is exact."""


def fading(curve: Curve) -> tuple[int, bool]:
    """n with |f'(u)| <= (n / |u|)^n for |u| >= n, or 0. If true, that is for u < 0, and bounds |f| too."""
    return (_FAST, True) if curve in _VANISHING else (_FADING.get(curve, 0), False)


@dataclass(frozen=True, eq=False)
class _Term:
    factor: Box
    powers: Tensor
    """The bases are on the first axis."""

    def __mul__(self, other: _Term) -> _Term:
        return _Term(times(self.factor, other.factor), self.powers + other.powers)

    def scaled(self, factor: Box) -> _Term:
        return _Term(times(self.factor, factor), self.powers)

    def where(self, condition: Tensor, other: _Term) -> _Term:
        return _Term(either(condition, self.factor, other.factor), self.powers.where(condition, other.powers))


_Pair = tuple[_Term, _Term]
"""A function and its derivative."""


def on_tails(formula: Graph, cells: Box, chain: Chain) -> Enclosure:
    """The formula is continuous where this says anything, so its secants are means of its derivative."""
    return _Tails(formula, cells, chain).result


class _Tails:
    def __init__(self, formula: Graph, cells: Box, chain: Chain) -> None:
        used = [node.op.curve for node in formula.nodes if isinstance(node.op, Activation)]
        count = 1 + sum(curve in _GROWING or "beta" in curve.parameters for curve in used)
        self.chain, self.none = chain, cells.lo.new_zeros(count, *cells.lo.shape)
        self.orders = self.none.clone()
        """Each base is at least t to this power."""
        self.orders[0] = 1
        self.exponents: list[tuple[_Term, Tensor]] = []
        """For each later base exp(u - c), the u and the c."""
        self.is_defined = chain.meets
        nearest = torch.zeros_like(cells.lo).clamp(cells.lo, cells.hi)
        x = _Term(single(nearest), self.orders.clone()).where(nearest != 0, self.flat(cells))
        self.known = {formula.inputs[0]: (x, self.flat(ONE))}
        for node in formula.nodes:
            (value, slope), plain = self.through(node), chain.at(node.output)
            self.known[node.output] = self.better(value, plain.values), self.better(slope, plain.slopes)
        self.result = Enclosure(*map(self.box, self.known[formula.outputs[0]])).where(self.is_defined)

    def flat(self, box: Box) -> _Term:
        return _Term(box, self.none)

    def order(self, powers: Tensor) -> Tensor:
        """The product is at least t to this power."""
        return (powers * self.orders).sum(0).where((powers[1:] >= 0).all(0), -math.inf)

    def box(self, term: _Term) -> Box:
        rises, falls = (self.order(powers) >= 0 for powers in (term.powers, -term.powers))
        return times(term.factor, Box(rises.double(), 1 / falls.double()))

    def better(self, term: _Term, plain: Box) -> _Term:
        grains, is_flat = term.powers * _GRAIN, (term.powers == 0).all(0)
        is_exact = ((grains == grains.round()) & (term.powers.abs() < _GRAIN)).all(0)
        # A factor that holds 0 is what is left where the leading terms cancel.
        has_cancelled = (term.factor.least_magnitude == 0) & (own := self.box(term)).magnitude.isinf()
        is_kept = is_exact & ~is_flat & ~(has_cancelled & plain.magnitude.isfinite())
        return term.where(is_kept, self.flat(either(is_exact, plain.within(own.lo, own.hi), plain)))

    def sum(self, a: _Term, b: _Term) -> _Term:
        """Over the powers of the term that grows faster, or else over some that outgrow both."""
        first, second = (term.powers.clamp(min=0) for term in (a, b))
        for powers, term in ((first, a), (second, b)):
            powers[0] = term.powers[0] + (term.powers.clamp(max=0) * self.orders)[1:].sum(0)
        top = first.maximum(second)
        top = a.powers.where(self.order(a.powers - b.powers) >= 0, top)
        top = b.powers.where(self.order(b.powers - a.powers) >= 0, top)
        top = a.powers.where(b.factor.magnitude == 0, b.powers.where(a.factor.magnitude == 0, top))
        return _Term(plus(*(self.box(_Term(term.factor, term.powers - top)) for term in (a, b))), top)

    def through(self, node: Node) -> _Pair:
        op, plain = node.op, self.chain.at(node.output)
        (a, da), (b, db) = (self.known[node.inputs[place]] for place in (0, -1))
        value, slope = self.flat(plain.values), self.flat(plain.slopes)
        match op:
            case Diagonal():
                return self.sum(a.scaled(op.slopes()), self.flat(shift_of(op))), da.scaled(op.slopes())
            case Add():
                sign = negated(ONE) if op.subtract else ONE
                return self.sum(a, b.scaled(sign)), self.sum(da, db.scaled(sign))
            case Mul():
                return a * b, self.sum(a * db, da * b)
            case Activation():
                own, known = self.box(a), self.chain.at(node.inputs[0]).values
                value, slope = self.of_curve(op.curve, a, own.within(known.lo, known.hi))
                return value, slope * da
            case Extremum():
                lead = self.sum(a, b.scaled(negated(ONE))).factor
                lead = lead if op.label == "max" else negated(lead)
                wins, loses = lead.lo >= 0, lead.hi <= 0
                return a.where(wins, b.where(loses, value)), da.where(wins, db.where(loses, slope))
            case Comparison():
                self.is_defined = self.is_defined & (plain.slopes.magnitude == 0)
                return value, slope
        assert isinstance(op, Selection)
        mask = self.chain.at(node.inputs[0]).values
        holds, rest = mask.least_magnitude > 0, (self.known[each] for each in node.inputs[1:])
        self.is_defined = self.is_defined & (holds | (mask.magnitude == 0))
        yes, no = (next(rest) if side is None else (value, slope) for side in op.sides)
        return yes[0].where(holds, no[0]), yes[1].where(holds, no[1])

    def of_curve(self, curve: Curve, u: _Term, box: Box) -> _Pair:
        """f(u) and f'(u), where the box holds u too."""
        if abs(exponent := float(curve.parameters.get("exponent", math.inf))) < _GRAIN:
            return self.of_power(exponent, u, box)
        if curve is LOG:
            return self.of_log(u, box)
        if curve is SIGMOID:  # Its logarithm needs to know how small it is not.
            inverse, rate = self.of_curve(EXP, u.scaled(negated(ONE)), negated(box))
            total = self.sum(inverse, self.flat(ONE))
            value, slope = self.of_power(-1, total, self.box(total))
            return value, (slope * rate).scaled(negated(ONE))
        plain, is_defined = of_curve(curve, box)
        self.is_defined = self.is_defined & is_defined
        # By the mean value theorem, f(u) = f(c) - s c + s u.
        c, slopes = single(torch.zeros_like(box.lo).clamp(box.lo, box.hi)), plain.slopes
        start = plus(of_curve(curve, c)[0].values, negated(times(slopes, c)))
        is_straight = plain.values.magnitude.isinf() | (2 * slopes.least_magnitude > slopes.magnitude)
        value = self.sum(self.flat(start), u.scaled(slopes)).where(is_straight, self.flat(plain.values))
        slope, least = self.flat(slopes), u.factor.least_magnitude.where(self.order(u.powers) > 0, 0.0)
        if "beta" in curve.parameters:
            return self.of_softplus(single(curve.parameters["beta"]), u, box, (value, slope))
        n, vanishes = fading(curve)
        if n:
            size = ((n / least.clamp(n, 1e15)) ** n) * (1 + 1e-12)
            fades = (least >= n) & ((u.factor.hi < 0) | (not vanishes))

            def faded(term: _Term, signs: Box) -> _Term:
                factor = Box(-size * (signs.lo < 0), size * (signs.hi > 0))
                return _Term(factor, -n * u.powers).where(fades, term)

            value, slope = faded(value, plain.values) if vanishes else value, faded(slope, slopes)
        if curve in _GROWING:
            grows = (least > 0) & ((u.factor.lo > 0) | (curve is not EXP))
            sign = single(u.factor.lo.sign())
            base = self.new_base(curve, u.scaled(sign), least.clamp(max=128))
            value = base.scaled(sign if curve is SINH else ONE).where(grows, value)
            slope = base.scaled(sign if curve is COSH else ONE).where(grows, slope)
        return value, slope

    def of_softplus(self, beta: Box, u: _Term, box: Box, otherwise: _Pair) -> _Pair:
        """Its slope is s = sigmoid(beta u). For z = exp(beta u) <= 1, s <= log(1 + z) <= z <= 2 s."""
        inner = times(box, beta)
        gate, is_small = self.of_curve(SIGMOID, u.scaled(beta), inner)[0], inner.hi <= 0
        value = gate.scaled(times(Box.of(1.0, 2.0), power(-1).values(beta)))
        return value.where(is_small, otherwise[0]), gate.where(is_small, otherwise[1])

    def new_base(self, curve: Curve, u: _Term, c: Tensor) -> _Term:
        """For u >= c t^r, exp(u - c) >= t^(c r). Over that, sinh u and cosh u lie in [sinh c, cosh c]."""
        self.exponents.append((u, c))
        powers, place = self.none.clone(), len(self.exponents)
        self.orders[place] = (c * self.order(u.powers).clamp(min=0) * (1 - 1e-12)).floor().clamp(max=_GRAIN)
        powers[place] = 1
        ends = (EXP,) * 2 if curve is EXP else (SINH, COSH)
        return _Term(hull(*(each.values(single(c)) for each in ends)), powers)

    def _on_factor(self, curve: Curve, u: _Term, box: Box) -> tuple[Enclosure, Tensor]:
        """The curve on u's factor, and u's powers. A factor that could reach a pole gives way to the box."""
        u = u.where(of_curve(curve, u.factor)[1], self.flat(box))
        found, is_defined = of_curve(curve, u.factor)
        self.is_defined = self.is_defined & is_defined
        return found, u.powers

    def of_power(self, exponent: float, u: _Term, box: Box) -> _Pair:
        """(f m)^p = f^p m^q m^(p - q), for a q just above p that keeps the powers exact."""
        found, powers = self._on_factor(power(exponent), u, box)
        above = math.ceil(exponent * 32) / 32
        rest = ONE if above == exponent else self.box(_Term(ONE, -powers))
        value, slope = _Term(found.values, above * powers), _Term(found.slopes, (above - 1) * powers)
        return value.scaled(rest), slope.scaled(rest)

    def of_log(self, u: _Term, box: Box) -> _Pair:
        """The logarithm of a later base is its exponent, and that of t is not negative."""
        found, powers = self._on_factor(LOG, u, box)
        start, rest = plus(found.values, times(single(powers[0]), Box.of(0.0, math.inf))), self.flat(ZERO)
        for share, (exponent, c) in zip(map(single, powers[1:]), self.exponents, strict=False):
            start, rest = plus(start, times(share, single(-c))), self.sum(rest, exponent.scaled(share))
        # The slopes of LOG itself have an absolute error, which a large factor would magnify.
        return self.sum(self.flat(start), rest), self.of_power(-1, u, box)[0]
