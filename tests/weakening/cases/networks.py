"""Ellipsoids, ranges and edits of the problem."""

from fractions import Fraction

from lipcheck import ops
from lipcheck.graph import EVERYTHING
from lipcheck.ops.activations import RELU
from lipcheck.proof.ellipsoid.bounds import direction_bounds, ellipsoid_bound
from lipcheck.proof.identity import minus_identity
from lipcheck.proof.paths import L2, product_bound
from lipcheck.proof.problem import Ball, Region
from lipcheck.proof.replay import replay
from lipcheck.proof.transforms import with_input_units, with_output_units, within_ball
from tests.graphs import const, graph_of
from tests.weakening.answers import proved, tensor
from tests.weakening.build import TURN, box, chain, layers_of, line, problem_of, relu, turning
from tests.weakening.exact import above, holds, norm, rational, sqrt


def _ellipsoid(build, shape, ask):
    return proved(ellipsoid_bound(layers_of(graph_of(build, shape), ask()), ask(), None))


def an_ellipsoid_through_activations(ask):
    yield above(_ellipsoid(lambda b, x: chain(b, x, RELU, TURN, RELU, TURN), (2,), ask), norm(TURN) ** 2)


def an_ellipsoid_through_scalar_rules(ask):
    def build(b, x):
        return chain(b, b.add(b.apply(ops.Sort((0,)), x), b.apply(ops.Sort((0,)), x)), TURN)

    yield above(_ellipsoid(build, (2,), ask), 2 * norm(TURN))


def an_ellipsoid_at_each_frequency(ask):
    def build(b, x):
        return b.reduce("mean", relu(b, b.conv(x, const(turning(1.0)), None, line())), [2], keep=True)

    def pooled(b, x):
        return b.apply(
            ops.MaxPool({2: ops.Taps.sums(ops.Window(2, 1), 3)}), b.conv(x, const(turning(1.0)), None, line())
        )

    yield above(_ellipsoid(build, (1, 2, 3), ask), norm(TURN) / sqrt(3))
    yield above(_ellipsoid(pooled, (1, 2, 3), ask), norm(TURN) * sqrt(2))


def an_ellipsoid_in_some_directions(ask):
    layerwise = layers_of(graph_of(lambda b, x: chain(b, x, TURN), (2,)), ask())
    found = direction_bounds(layerwise, tensor([[1.0, -1.0], [0.0, 3.0]]), ask(), tuned=False)
    yield above(proved(found), [norm(TURN) * sqrt(2), norm(TURN) * 3])


def other_units(ask):
    graph = graph_of(relu, (1,))
    (x,) = graph.inputs
    yield above(
        replay(problem_of(with_output_units(graph, 1.0, [tensor(3.0)])), ask()).upper.product, Fraction(1, 3)
    )
    _, region = with_input_units(graph, Region({x: box([-1.0], [1.0])}), {x: tensor(3.0)})
    yield holds(*region.boxes.values(), Fraction(-1, 3), Fraction(1, 3))
    region = within_ball(graph, {}, Ball(tensor([1.0]), 2.0**-60, L2))
    yield holds(region.boxes[x], 1 - rational(2.0**-60), 1 + rational(2.0**-60))
    yield holds(problem_of(graph, box(0.3, 0.7)).box, 0.3, 0.7)


def less_the_identity(ask):
    def build(b, x):
        return b.add(b.mul(b.div(x, const(3.0)), const(3.0)), b.mul(relu(b, x), const(0.7)))

    def doubled(b, x):
        return b.reshape(b.mul(b.div(b.add(x, b.div(x, const(3.0))), const(5.0)), const(5.0)), (1, 1))

    for each, truth in ((build, 0.7), (doubled, Fraction(1, 3))):
        graph = minus_identity(graph_of(each, (1,)), 1.0)
        layerwise = layers_of(graph, ask())
        yield above(product_bound(graph, layerwise.gains, L2, graph.inputs), truth)
    (curve,) = (n.op.curve for n in graph.nodes if isinstance(n.op, ops.Activation))
    most = rational(curve.slopes(EVERYTHING).hi)
    yield holds(curve.values(box(3.0)), -3 * most, 3 * most)
