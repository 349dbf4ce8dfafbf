"""Radii within which a linear classifier keeps its class. The truth is a margin over a dual norm."""

from fractions import Fraction

import torch

from lipcheck.graph.arithmetic import Arithmetic
from lipcheck.nn import ConvexQP
from lipcheck.ops.activations import RELU, TANH
from lipcheck.ops.decisions import Seam
from lipcheck.ops.implicit import QuadraticProgram
from lipcheck.proof.classifier import Classifier, Scores
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.propagation import Budget
from lipcheck.proof.floats.ties import Ties
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.radii import Balls, Radii
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.proof.scores import Scoring
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import chain, problem_of
from tests.weakening.exact import above, below, norm, rational

HEAD = [[0.25, 0.5], [-0.5, 0.125]]
GAP = rational(HEAD)[0] - rational(HEAD)[1]
X, Y = tensor([[1.0, 2.0]]), torch.tensor([0])
EXACT_SCORES = Scores(X @ tensor(HEAD).T, tensor([[0.0]]), tensor([[0.0, 0.0]]))
NO_TIES = Ties((), Arithmetic((torch.float32,)))
MARGIN = GAP @ rational(X[0])


def _classifier(build, order, ask, size=2):
    problem = problem_of(graph_of(build, (size,)), norm=order)
    layerwise = bound_layers(problem, ask())
    return Classifier(problem, gains_in(layerwise, order)[0], "cpu", NO_TIES), layerwise


def _linear(b, x):
    return chain(b, x, HEAD)


def by_the_last_layer(ask):
    margins = GlobalMargins(*_classifier(_linear, LINF, ask), Y, ask())
    yield above(margins.constants(Y)[0, 1], norm(GAP, "inf"))
    yield below(margins.exact_radii(EXACT_SCORES, Y)[0, 1], MARGIN / norm(GAP, "inf"))


def by_pairs_of_classes(ask):
    """A final scale hides the last layer."""
    even = [[0.3, 0.3], [-0.1, -0.1]]
    for order in (L2, LINF):
        margins = GlobalMargins(*_classifier(lambda b, x: b.neg(chain(b, x, even)), order, ask), Y, ask())
        yield above(margins.constants(Y)[0, 1], norm(rational(even)[0] - rational(even)[1], order.order))


def by_the_whole_constant(ask):
    classifier, layerwise = _classifier(lambda b, x: chain(b, b.mul(x, const(0.3)), RELU), L2, ask)
    yield above(GlobalMargins(classifier, layerwise, Y, ask()).constants(Y).max(), norm([0.3, 0.3]))


def _local_radius(build, allowed, scores=EXACT_SCORES, x=X):
    problem = problem_of(graph_of(build, (x.shape[1],)))
    radii = Radii(Classifier(problem, {}, "cpu", NO_TIES), x, Y, scores, tensor([[torch.inf, 0.0]]))
    Balls(radii, lowered(problem.graph, "cpu", 1e9), Y, tensor([8.0]), allowed)
    return radii.proved


def by_lines(_):
    yield below(_local_radius(_linear, Budget()), MARGIN / norm(GAP))


def by_local_slopes(_):
    """The scores are 1/2 and relu(x). The chord of relu on the whole ball proves nothing."""

    def build(b, x):
        return b.dense(chain(b, x, RELU), const([[0.0], [1.0]]), const([0.5, 0.0]))

    scores = Scores(tensor([[0.5, 0.0]]), tensor([[0.0]]), tensor([[0.0, 0.0]]))
    yield below(_local_radius(build, Budget(ellipsoids=1e9), scores, tensor([[0.0]])), 0.5)


def in_floats(ask):
    """The scores 3 x and 2 go through tanh in float16. They meet 1/3 from the sample."""
    graph = graph_of(
        lambda b, x: b.activation(TANH, b.dense(x, const([[3.0], [0.0]]), const([0.0, 2.0]))), (1,)
    )
    scoring = Scoring.at(graph.nodes[-1].inputs[0], graph)
    problem, x = problem_of(scoring.graph), tensor([[1.0]])
    layerwise, ties = bound_layers(problem, ask()), Ties(scoring.last_steps, Arithmetic((torch.float16,)))
    classifier = Classifier(problem, gains_in(layerwise, L2)[0], "cpu", ties)
    margins, scores = GlobalMargins(classifier, layerwise, Y, ask()), classifier.scores(x)
    yield below(margins.radii(x, scores, Y)[0][0, 1], Fraction(1, 3), 0.1)
    radii = Radii(classifier, x, Y, scores, tensor([[torch.inf, 0.0]]))
    Balls(
        radii,
        lowered(problem.graph, "cpu", 1e9, roundoff=margins.deviations.roundoff),
        Y,
        tensor([0.5]),
        Budget(ellipsoids=1e9),
    )
    yield below(radii.proved, Fraction(1, 3), 0.1)


def scores_of_a_solver(ask):
    """Its tolerance counts once for the solution, and once more for the forward pass."""
    solver = QuadraticProgram(ConvexQP(tensor([[1.0]])))
    classifier, _ = _classifier(lambda b, x: b.apply(solver, x), L2, ask, 1)
    yield above(classifier.scores(tensor([[2.0]])).errors / solver.precision, 4 - 1e-6, 1e-6)


def scores(ask):
    """They are allowed 1e-9 of the largest for the forward pass, and so are the jumps at a seam."""
    allowed = Fraction(999, 10**12)
    classifier, _ = _classifier(_linear, L2, ask)
    yield below(classifier.scores(X).margins(Y)[0, 1], MARGIN - 2 * allowed * Fraction(5, 4))
    classifier, _ = _classifier(
        lambda b, x: chain(b, b.apply(Seam((1,), ((x, 0.5),), 0.25), x), [[3.0]]), L2, ask, 1
    )
    yield above(classifier.scores(tensor([[2.0]])).drift, rational([[3.75, 1.5]]) * (1 + allowed))
