"""Whole networks. Every method must be at least the constant, and those that are named must attain it."""

from decimal import Decimal
from fractions import Fraction

import torch

from lipcheck import ops
from lipcheck.graph.choices import NO_CHOICES, Choices
from lipcheck.ops import Taps, Window, activations
from lipcheck.ops.activations import RELU
from lipcheck.proof.ellipsoid.tail import Tail, tail_bound
from lipcheck.proof.paths import L1, L2, LINF, along_paths
from lipcheck.proof.questions.absolute import absolute_jacobian
from lipcheck.proof.questions.bounds import Splits, tree_bound
from lipcheck.proof.questions.gains import SlopeSplits
from lipcheck.proof.ranges import value_ranges
from lipcheck.proof.replay import gains_in, replay
from tests.graphs import const, graph_of
from tests.weakening.answers import proved, tensor
from tests.weakening.build import TURN, box, by_method, chain, layers_of, line, problem_of, relu, turning
from tests.weakening.exact import CLOSE, LOOSE, above, holds, norm, rational, sqrt

L2_METHODS = ("product", "fused product", "weighted product", "ellipsoid", "tuned ellipsoid")
POSITIVE = [[0.1, 0.7], [0.3, 0.9]]
NO_INDEX = torch.zeros(0, dtype=torch.int64)
ROOT_ALONE = {Splits: {"parent": NO_INDEX}}


def _each(problem, choices, truth, *attaining):
    found = by_method(problem, choices)
    yield above([proved(found.get(name)) for name in ("upper", *attaining)], truth, CLOSE)
    yield above([bound for bound in found.values() if bound is not None], truth, LOOSE)


def a_chain_of_rotations(ask):
    graph = graph_of(lambda b, x: chain(b, x, TURN, RELU, TURN), (2,))
    yield from _each(problem_of(graph), ask(), norm(TURN) ** 2, *L2_METHODS)


def the_last_rotations_alone(ask):
    layerwise = layers_of(graph_of(lambda b, x: chain(b, x, TURN, RELU, TURN, RELU, TURN), (2,)), ask())
    so_far = along_paths(layerwise.graph, layerwise.gains, L2, layerwise.graph.inputs)
    bound = tail_bound(layerwise, so_far, ask({Tail: {"first": torch.tensor(2)}}), Decimal("inf"))
    yield above([proved(bound)], norm(TURN) ** 3, CLOSE)


def one_input_and_one_output(ask):
    """All norms agree, and the steepest slope has both neurons active."""
    graph = graph_of(lambda b, x: chain(b, x, [[0.1], [0.7]], RELU, [[0.1, 0.7]]), (1,))
    truth = norm([0.1, 0.7]) ** 2
    yield from _each(problem_of(graph), ask(ROOT_ALONE), truth, *L2_METHODS, "branch and bound")
    for order in (L1, LINF):
        methods = ("entrywise", "from l2", "linear", "branch and bound")
        yield from _each(problem_of(graph, norm=order), ask(ROOT_ALONE), truth, *methods)


def positive_weights(ask):
    graph = graph_of(lambda b, x: chain(b, x, POSITIVE, RELU, POSITIVE), (2,))
    jacobian = rational(POSITIVE) @ rational(POSITIVE)
    for order in (L1, LINF):
        problem = problem_of(graph, box(-1.0, 1.0), norm=order)
        yield from _each(
            problem, ask(ROOT_ALONE), norm(jacobian, order.order), "entrywise", "linear", "branch and bound"
        )


def each_slope(ask):
    graph = graph_of(lambda b, x: chain(b, x, POSITIVE, RELU, POSITIVE), (2,))
    for choices in (ask(), ask({SlopeSplits: {"omitted": torch.tensor(1)}})):
        table = replay(problem_of(graph), choices, entry_gains=True).entry_gains
        yield above(proved(table)[1], rational(POSITIVE) @ rational(POSITIVE))


def what_branching_is_told(_):
    """A search stops at a limit that this meets."""
    told, problem = [], problem_of(graph_of(relu, (1,)))
    choices = Choices(lambda path, question: told.append(question.known) or {})
    tree_bound(problem, value_ranges(problem, NO_CHOICES), Decimal("0.3"), choices)
    yield above(told, Fraction(3, 10))


def ranges_that_intervals_overstate(ask):
    graph = graph_of(lambda b, x: b.sub(b.mul(x, const(3.0)), x), (1,))
    ranges = value_ranges(problem_of(graph, box([-0.3], [0.3])), ask())
    yield holds(ranges.boxes[graph.outputs[0]], -0.6, 0.6)


def each_slope_by_absolute_values(ask):
    for weight in ([[0.1, 0.7]], [[0.1], [0.7]]):
        graph = graph_of(lambda b, x, w=weight: chain(b, x, w), (len(weight[0]),))
        yield above(absolute_jacobian(layers_of(graph, ask())), weight)


def each_slope_by_the_whole_constant(ask):
    """A length has no slope at 0 to branch on, and absolute values lose the rotation."""
    graph = graph_of(lambda b, x: b.apply(ops.Length((0,)), chain(b, x, TURN, TURN)), (2,))
    yield above(proved(replay(problem_of(graph), ask(), entry_gains=True).entry_gains), norm(TURN) ** 2)


def several_inputs(ask):
    graph = graph_of(lambda b, x, y: b.add(b.mul(x, const(0.1)), b.mul(y, const(0.7))), (1,), (1,))
    for order, method in ((L2, "weighted product"), (L1, "entrywise"), (LINF, "entrywise")):
        truth = norm([0.1, 0.7], order.order)
        yield from _each(
            problem_of(graph, norm=order), ask(), truth, "product", *[method] * (order is not L2)
        )
        gains = gains_in(layers_of(graph, ask()), order)[0][graph.nodes[-1]]
        yield above(order.node_bound(graph.nodes[-1], gains), norm([1, 1], order.order))


def single_nodes_in_other_norms(ask):
    cell = ops.Recurrent("rnn_relu", const([[3.0]]), const([[0.0]]))
    absorbing = [[1.0, 2.0**-60], [2.0**-60, 0.0]]
    for build, shape, columns, rows, slack in (
        (lambda b, x: chain(b, x, absorbing), (2,), norm(absorbing, 1), norm(absorbing, 1), CLOSE),
        (lambda b, x: b.expand(x, (3,)), (1,), 3, 1, CLOSE),
        (lambda b, x: b.reduce("mean", x, [0], keep=True), (3,), Fraction(1, 3), 1, CLOSE),
        (lambda b, x: b.apply(ops.Sort((0,)), x), (2,), 1, 1, CLOSE),
        # With its two allowances of 1e-9 for logarithms.
        (lambda b, x: b.apply(cell, x, const([[0.0]])), (1, 1, 1), 3 + 5.99e-9, 3 + 5.99e-9, CLOSE),
    ):
        graph = graph_of(build, shape)
        layerwise = layers_of(graph, ask())
        gains = [proved(gains_in(layerwise, order)[0].get(graph.nodes[-1]))[0] for order in (L1, LINF)]
        yield above(gains, [columns, rows], slack)


def scales_far_apart(ask):
    """The only slope is a product whose first half is too small for a float beside the other entry."""
    scales = [[1.0, 1e-100], [0.0, 1e-250], [1.0, 1e300], [1.0, 1e100]]

    def build(b, x, order):
        for scale in order:
            x = b.mul(x, const(scale))
        return x

    for order, steps in ((L2, scales), (LINF, scales), (L1, scales[::-1])):
        graph = graph_of(lambda b, x, steps=steps: build(b, x, steps), (2,))
        found = by_method(problem_of(graph, norm=order), ask())
        yield above(
            [bound for bound in found.values() if bound is not None], rational(scales)[:, 1].prod(), LOOSE
        )


def the_length_of_two_inputs(ask):
    def build(b, x, y):
        return b.activation(activations.power(0.5), b.add(b.mul(x, x), b.mul(y, y)))

    for order, truth in ((L2, 1), (L1, 1), (LINF, sqrt(2))):
        yield from _each(problem_of(graph_of(build, (1,), (1,)), norm=order), ask(), truth)


def two_readers_with_a_scalar_rule(ask):
    """The length of (0.3 x, 0.3 x)."""

    def build(b, x):
        halves = [chain(b, x, [[0.3]]) for _ in range(2)]
        return chain(b, b.activation(activations.power(0.5), b.add(*(b.mul(y, y) for y in halves))), [[0.7]])

    graph = graph_of(build, (1,))
    yield from _each(problem_of(graph), ask(), rational([0.3, 0.7]).prod() * sqrt(2), "ellipsoid")


def weighted_paths(ask):
    def sliced(b, x):
        halves = [b.move("slice", lambda t, k=k: t[k : k + 1], x) for k in (0, 1)]
        return b.mul(b.concat([relu(b, half) for half in halves], 0), const([0.3, 0.7]))

    def sorted_pair(b, x, y):
        return b.concat([b.extremum("max", x, y), b.mul(b.extremum("min", x, y), const(0.7))], 0)

    def emphasised(b, x):
        return b.mul(relu(b, chain(b, x, POSITIVE)), const([1.0, 0.5]))

    yield from _each(problem_of(graph_of(sliced, (2,))), ask(), 0.7, "weighted product")
    yield from _each(problem_of(graph_of(sorted_pair, (1,), (1,))), ask(), 1, "weighted product")
    truth = norm(rational(POSITIVE) * rational([[1.0], [0.5]]))
    yield from _each(problem_of(graph_of(emphasised, (2,))), ask(), truth, "weighted product")


def sorted_pairs(ask):
    def build(b, x):
        first, second = (b.move("slice", lambda t, k=k: t[k : k + 1], x) for k in (0, 1))
        return b.mul(b.concat([b.extremum(end, first, second) for end in ("max", "min")], 0), const(0.7))

    graph = graph_of(build, (2,))
    yield from _each(problem_of(graph), ask(), 0.7, "fused product by parts", "weighted product by parts")
    yield from _each(problem_of(graph, norm=L1), ask(), 0.7, "entrywise by parts")


def any_size(ask):
    def build(b, x):
        x = relu(b, b.conv(x, const(turning(1.0)), None, line()))
        return b.apply(ops.Resample({2: Taps.averages(Window(3, 3), 6, count_padding=True)}, "average"), x)

    graph = graph_of(build, (1, 2, 6))
    methods = ("product", "weighted product", "ellipsoid", "tuned ellipsoid")
    yield from _each(problem_of(graph, any_size=True), ask(), norm(TURN) / sqrt(3), *methods)
    yield from _each(problem_of(graph, norm=L1, any_size=True), ask(), norm(TURN, 1) / 3, "entrywise")


def copies_at_any_size(ask):
    def resampled(taps):
        return lambda b, x: b.apply(ops.Resample({2: taps}, "resize"), x)

    for build, size, copies in (
        (lambda b, x: b.pad(x, [(0, 0), (0, 0), (2, 0)], "edge"), 4, 3),
        (lambda b, x: b.apply(ops.MaxPool({2: Taps.sums(Window(3, 1), 6)}), x), 6, 3),
        (resampled(Taps.of_matrix(tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]))), 2, 2),
        (resampled(Taps.of_matrix(tensor([[0.5, 0.5]]))), 2, 1),
    ):
        yield from _each(problem_of(graph_of(build, (1, 1, size)), any_size=True), ask(), sqrt(copies))
