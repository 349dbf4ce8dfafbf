"""Implicit layers of one or two entries, which are linear where they are steepest."""

from fractions import Fraction

from lipcheck.nn import ConvexQP
from lipcheck.ops import activations
from lipcheck.ops.implicit import (
    FixedPointSolution,
    MonotoneEquilibrium,
    Nonlinearity,
    OdeSolution,
    QuadraticProgram,
)
from tests.graphs import const, graph_of
from tests.weakening.answers import proved, tensor
from tests.weakening.build import TURN, chain, layers_of, site
from tests.weakening.exact import above, exp, holds, norm, rational


def _gain(op, shape, choices):
    graph = graph_of(lambda b, x: b.apply(op, x), shape)
    return layers_of(graph, choices).gains(graph.nodes[0])


def equilibria(ask):
    for feedback, spare in ((0.0, 0), (0.2, Fraction(999, 10**12))):
        op = MonotoneEquilibrium(
            const([[0.7]]), None, const([[feedback]]), Nonlinearity("hardtanh", (-1.0, 2.0))
        )
        here, truth = site(op, (1,), choices=ask()), rational(0.7) / (1 - rational(op.recurrent.item()))
        yield above(op.gains(here), truth)
        # The absolute sums solve a system whose right side is raised by 1e-9, to leave their check room.
        sums = [proved(op.push_abs(here, tensor([1.0]))), *proved(op.pull_abs(here, tensor([1.0])))]
        yield above(sums, truth * (1 + spare))
        yield holds(op.image(here), -1, 2)


def quadratic_programs(ask):
    op = QuadraticProgram(ConvexQP(tensor([[4.0, 1.0], [1.0, 4.0]])))
    yield above(op.gains(site(op, (2,), choices=ask())), Fraction(1, 3))


def contractions(ask):
    f = graph_of(lambda b, z, x: b.add(b.mul(z, const(0.1)), chain(b, x, TURN)), (2,), (2,))
    yield above(_gain(FixedPointSolution(f), (2,), ask()), norm(TURN) / (1 - rational(0.1)))


def flows(ask):
    def damped(b, z):
        return b.sub(chain(b, z, [[3.0]], activations.RELU, [[0.1]]), b.mul(z, const(2.0)))

    def skew(b, z):
        return b.add(chain(b, z, TURN), z)

    def gated(b, z, t):
        return b.mul(b.mul(z, const(0.7)), b.activation(activations.TANH, t))

    for f, rate in (
        (graph_of(damped, (1,)), 3 * rational(0.1) - 2),
        (graph_of(skew, (2,)), 1 + rational(0.3)),
        (graph_of(gated, (1,), (1,)), rational(0.7)),
    ):
        yield above(_gain(OdeSolution(f, 3.0), f.inputs[0].shape, ask()), exp(3 * rate))
    yield above(_gain(OdeSolution(f, 0.0), (1,), ask()), 1)
