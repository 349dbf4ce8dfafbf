"""Functions of one variable in several nodes, and products that change their norm."""

import math
from decimal import Decimal

from lipcheck.graph import EVERYTHING
from lipcheck.ops import activations
from lipcheck.ops.activations import EXP, LOG, RELU, SIN, power
from lipcheck.ops.formulas import Compound, Formula
from lipcheck.ops.formulas.chain import Chain
from lipcheck.ops.formulas.intervals import plus, times
from lipcheck.ops.formulas.periods import period_of
from lipcheck.ops.formulas.subdivision import subdivided
from lipcheck.ops.formulas.tails import on_tails
from lipcheck.proof.mixed import mixed_bound
from lipcheck.proof.paths import L1, L2, LINF
from tests.graphs import const, graph_of
from tests.weakening.answers import proved
from tests.weakening.build import box, by_method, chain, layers_of, problem_of, relu
from tests.weakening.exact import LOOSE, above, exp, holds, mp, norm, rational, sqrt


def _formula(build):
    return Formula(graph_of(build, (1,))).graph


def _bump(b, x):
    return chain(b, b.neg(b.mul(x, x)), EXP)


def _shrinkage(b, x):
    return b.mul(b.sub(*(relu(b, b.sub(y, const(0.3))) for y in (x, b.neg(x)))), const(0.7))


def sums_and_products(_):
    for a, b in ((0.1, 0.7), (0.1, -0.3), (1.0, 2.0**-60), (3.0, 0.1), (1e-200, 1e-200), (3.0, 0.5)):
        yield holds(plus(box(a), box(b)), rational([a, b]).sum())
        yield holds(times(box(a), box(b)), rational([a, b]).prod(), slack=LOOSE if a < 1e-99 else 1e-10)


def by_the_chain_rule(_):
    found = Chain(_formula(_bump), box(0.1, 0.3)).result
    near, far = (exp(-(rational(x) ** 2)) for x in (0.1, 0.3))
    yield holds(found.values, far, near)
    yield holds(found.slopes, -2 * rational(0.3) * near, -2 * rational(0.1) * far)


def by_subdivision(_):
    found, steepest = subdivided(_formula(_bump), EVERYTHING, 100_000), sqrt(2 / exp(1))
    yield holds(found.slopes, -steepest, steepest, 1e-2)
    yield holds(found.values, 0, 1)
    found = subdivided(_formula(_shrinkage), box(-1.0, 1.0), 1000)
    top = (1 - rational(0.3)) * rational(0.7)
    yield holds(found.slopes, 0, 0.7)
    yield holds(found.values, -top, top)


def far_from_zero(_):
    def on(build, start):
        formula, cell = _formula(build), box(start, math.inf)
        return on_tails(formula, cell, Chain(formula, cell))

    found = on(lambda b, x: b.div(x, b.add(x, const(0.1))), 3.0)
    yield holds(found.values, 3 / (3 + rational(0.1)), 1)
    found = on(lambda b, x: chain(b, b.add(chain(b, x, EXP), const(1.0)), LOG), 3.0)
    yield holds(found.slopes, 1 / (1 + exp(-3)), 1)
    found = on(lambda b, x: b.mul(x, chain(b, b.neg(x), EXP)), 32.0)
    yield holds(found.values, 0, 32 * exp(-32), LOOSE)
    yield holds(found.slopes, -31 * exp(-32), 0, LOOSE)
    found = on(lambda b, x: b.div(x, chain(b, x, activations.COSH)), 3.0)
    yield holds(found.values, 0, 6 / (exp(3) + exp(-3)), 1e-2)
    found = on(lambda b, x: chain(b, b.neg(x), activations.softplus(0.5), LOG), 64.0)
    yield holds(found.slopes, -0.5, -0.49, LOOSE)


def a_period(_):
    period, _ = period_of(_formula(lambda b, x: chain(b, b.mul(x, const(0.3)), SIN, power(3))))
    yield above(period, 2 * rational(+mp.pi) / rational(0.3))


def as_one_curve(_):
    formula, region = Formula(graph_of(_bump, (2,))), box([0.1, 0.2], [0.2, 0.3])
    yield holds(formula.pooled(region, 1), 0.1, 0.3)
    yield holds(formula.pooled(region, 2), [0.1, 0.2], [0.2, 0.3])
    curve = Compound.of(formula, region, formula.by_chain_rule(region))
    yield holds(curve.values(box(0.5, 0.75)), exp(-0.5625), exp(-0.25))


def in_a_network(ask):
    graph = graph_of(lambda b, x: _shrinkage(b, chain(b, x, [[0.1]])), (1,))
    yield above([proved(by_method(problem_of(graph), ask()).get("upper"))], rational([0.1, 0.7]).prod())


def changes_of_norm(ask):
    """Each layer's best input is one that the layer before gives."""
    row, column, ones = [[0.1, 0.7]], [[0.1], [0.7]], [[1.0, 1.0], [1.0, 1.0]]
    for layers, order, truth in (
        ([[[0.3, 0.3], [0.3, 0.3]], ones, row], L1, rational(0.3) * 2 * norm(row, math.inf)),
        ([row * 2, ones, row], L2, norm(row) * 2 * norm(row, math.inf)),
        ([column, ones, [[0.1, 0.1], [0.7, 0.7]]], L2, norm(row) * 2 * norm(row, math.inf)),
        ([column, ones, [[0.3, 0.3], [0.3, 0.3]]], LINF, rational(0.3) * 2 * norm(row, math.inf)),
    ):
        steps = [step for layer in layers for step in (layer, RELU)]
        graph = graph_of(lambda b, x, steps=steps: chain(b, x, *steps), (len(layers[0][0]),))
        yield above([proved(mixed_bound(layers_of(graph, ask()), order, Decimal("inf")))], truth)
    graph = graph_of(lambda b, x, y: b.add(b.mul(x, const(0.1)), b.mul(y, const(0.7))), (1,), (1,))
    yield above([proved(mixed_bound(layers_of(graph, ask()), L1, Decimal("inf")))], 0.7)
