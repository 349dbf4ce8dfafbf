"""Loops of one neuron, z = act(w z + 0.7 x), which are steepest where the activation is."""

from fractions import Fraction

from lipcheck.ops import activations
from lipcheck.ops.implicit import FixedPointSolution
from lipcheck.ops.implicit.monotone import LoopMultiplier, holds, loop_gain
from lipcheck.ops.implicit.scattering import dense_scattering, diagonal_scattering, scattered
from lipcheck.proof.floats import solvers
from tests.graphs import const, graph_of
from tests.weakening.answers import proved, tensor
from tests.weakening.build import chain, layers_of, site
from tests.weakening.exact import above, rational, sqrt

U = rational(0.7)


def _loop(w, curve=activations.RELU, after=None):
    def f(b, z, x):
        image = b.activation(curve, b.add(chain(b, z, [[w]]), chain(b, x, [[0.7]])))
        return b.mul(image, const(after)) if after else image

    return FixedPointSolution(graph_of(f, (1,), (1,)))


def _graph(op):
    return graph_of(lambda b, x: b.apply(op, x), (1,))


def monotone_loops(ask):
    for after in (None, 0.3):
        graph, slope = _graph(_loop(-5.0, after=after)), rational(after or 1.0)
        answer = {"multiplier": tensor([1 / 0.7 / float(slope)])}
        answer["gain"] = tensor(float(slope * U / (1 + 5 * slope)) * (1 + 1e-11))
        gains = layers_of(graph, ask({LoopMultiplier: answer})).gains(graph.nodes[0])
        yield above(gains, slope * U / (1 + 5 * slope))


def least_gains_that_hold(ask):
    system, truth = _loop(-5.0).written((1,)).dense, U / 6
    ladder = (float(truth) * (1 + step) for step in (-1e-10, -1e-12, -1e-13, -1e-15, 1e-13, 1e-11))
    yield above(proved(next((g for g in ladder if holds(system, tensor([1 / 0.7]), g)), None)), truth)


def slopes_of_both_signs(ask):
    """The constant is 0.7, which only an infinite multiplier gives. The truth here is the rule's own."""
    answer, g = {"multiplier": tensor([1.0]), "gain": tensor(0.75)}, Fraction(3, 4)
    system = _loop(0.0, activations.ABS).written((1,)).dense
    yield above(loop_gain(system, ask({LoopMultiplier: answer})), sqrt(g * g + 2 * g * U * U))


def residuals(ask):
    """The second bound is a sum of two parts, each of which is attained."""
    yield above(solvers._residual_gain(_loop(0.1), ask()), 1 / (1 - rational(0.1)))
    yield above(solvers._residual_gain(_loop(-5.0), ask()), 1 + Fraction(5, 6))


def scatterings(ask):
    graph, multiplier = _graph(_loop(-5.0)), tensor([1.0])
    written = graph.nodes[0].op.written((1,))
    by = dense_scattering(written.dense, multiplier)
    nodes = scattered(graph.nodes[0], written.loop, -1, by)
    (spread,) = next(node.op for node in nodes if node.op.label == "loop").gains(site(nodes[0].op, (1,)))
    yield above(rational(by.back.tensor.item()) ** 2 * (1 + rational(spread)), Fraction(1, 6))
    factor = diagonal_scattering(written.dense, multiplier, 0.3).back.tensor
    yield above(rational(factor.item()) ** 2, rational(0.3) / 2)
