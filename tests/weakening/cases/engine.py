"""Linear bounds and ellipsoids on values, and on the rows of a Jacobian."""

import math

import torch

from lipcheck import ops
from lipcheck.graph.choices import NO_CHOICES
from lipcheck.ops import activations
from lipcheck.ops.activations import RELU
from lipcheck.proof.engine.derivatives import adjoint, tangent
from lipcheck.proof.engine.ellipsoids import _top_eigenvalue
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Objective
from lipcheck.proof.engine.rules import Sector, function
from lipcheck.proof.engine.slopes import SLOPES, Tuning, lower_with, row_width, tuned_lower
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.questions import rows as longest
from lipcheck.proof.questions.margins import MarginShortfall
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import chain, line, relu
from tests.weakening.exact import LOOSE, above, below, holds, norm, rational, sqrt

ENOUGH = 1e9
ROW = [0.1, 0.7]
KEY = torch.zeros(1, 1, dtype=torch.int64)


def _ball(centre, radius, order=L2, lo=-math.inf, hi=math.inf):
    return Regions.balls(tensor([centre]), tensor([radius]), order, tensor(lo), tensor(hi))


def _cube(lo, hi):
    return Regions.boxes(tensor([lo]), tensor([hi]))


def _through(build, regions, allowed=None):
    program = lowered(graph_of(build, (regions.centre.shape[1],)), "cpu", ENOUGH)
    return Propagation(program, regions, allowed or Budget()).advance()


def _narrowed(found):
    found.narrow(found.program.output)
    return found.ranges[found.program.output]


def _negated_output(found):
    return Objective(found.program.output, torch.zeros(1, 1, 1, dtype=torch.int64), tensor([[[-1.0]]]))


def regions(_):
    rows = tensor([[ROW]])
    for order, dual in ((L2, 2), (L1, 1), (LINF, "inf")):
        yield above(_ball([0.0, 0.0], 0.3, order).rise(rows), rational(0.3) * norm(ROW, dual))
    yield above(_cube([-0.3, -0.5], [0.3, 0.5]).rise(rows), rational(ROW) @ rational([0.3, 0.5]))
    clipped = _ball([0.0, 0.0], 1.0, L1, -0.75, 0.75)
    yield above(clipped.rise(rows), rational(ROW) @ rational([0.25, 0.75]))
    yield above(_cube([-0.3] * 3, [0.3] * 3).axes, rational(0.3) * sqrt(3))
    yield above(_ball([0.0], 0.3).axes, 0.3)
    yield above(_ball([-(2.0**-60)], 9.0, L2, -1.0, 1.0).above, 1 + rational(2.0**-60))


def intervals(_):
    found = _through(lambda b, x: b.add(chain(b, x, RELU, [ROW]), const(0.3)), _cube([0.1, 0.2], [0.5, 0.9]))
    ends = rational([[0.1, 0.2], [0.5, 0.9]]) @ rational(ROW) + rational(0.3)
    yield holds(found.ranges[found.program.output], *ends)


def a_constant_that_is_computed(_):
    op = ops.BatchNorm(None, None, const([0.1]), const([4.0]), 0.0)
    found = _through(lambda b, x: b.apply(op, x), _cube([0.0], [0.0]))
    yield holds(found.ranges[1], -rational(0.1) / 2)


def _bent(b, x):
    """|x| / 2, whose chord is level."""
    return b.sub(relu(b, x), b.mul(x, const(0.5)))


def backward_bounds(ask):
    for choices in (None, ask()):
        found = _through(_bent, _cube([-0.3], [0.3]), Budget(backward=ENOUGH, choices=choices))
        yield above(_narrowed(found)[1], 0.15)
    found = _through(lambda b, x: chain(b, x, [ROW]), _ball([0.0, 0.0], 0.5), Budget(backward=ENOUGH))
    yield holds(_narrowed(found), -norm(ROW) / 2, norm(ROW) / 2)


def a_variable_that_is_cut_off(_):
    program = lowered(graph_of(lambda b, x: chain(b, x, [[0.1]], [[0.7]]), (1,)), "cpu", ENOUGH)
    found = Propagation(program, _cube([-0.3], [0.3]), Budget(backward=ENOUGH, ellipsoids=ENOUGH)).advance(1)
    found.end_at(1)
    truth = rational([0.1, 0.7, 0.3]).prod()
    yield below(found.advance().relaxation.lower(_negated_output(found)), -truth)
    yield holds(found.forward.interval(2), -truth, truth)


def polygons(_):
    """The chords of a square lie above it, and below it lies the tangent in the middle of each."""
    square = function(activations.power(2), (1,), "cpu")
    lo, hi = tensor([[1.0]]), tensor([[16.0]])
    yield holds(square.values(lo, hi), 1, 256)
    yield holds(square.slopes(lo, hi), 2, 32)
    polygon = square.polygon(lo, hi)
    yield holds((polygon.low[-1], polygon.high[-1]), 255.5, 256.5)
    rectifier = function(RELU, (1,), "cpu")
    yield holds(rectifier.values(lo, hi), 1, 16)
    yield holds(rectifier.slopes(lo, hi), 1, 1)
    sector = Sector(tensor([[0.1]]), tensor([[0.7]]))
    yield holds(sector.values(tensor([[0.3]]), tensor([[0.9]])), *rational([0.1, 0.7]) * rational([0.3, 0.9]))
    yield holds(sector.slopes(lo, hi), 0.1, 0.7)


def _slopes(found, added=0.0, multiplier=0.0):
    """For a program with one neuron."""
    (step,), program = found.program.neurons, found.program
    row = torch.zeros(1, 1, row_width(program), dtype=torch.float64)
    row[..., program.spans[step]], row[..., program.width + step] = added, multiplier
    return row


def tuned_bounds(ask):
    """relu(x) - x / 2 is at least 0, which only the slope 1/2 shows. The default is 0."""
    found = _through(lambda b, x: b.neg(b.add(_bent(b, x), const(0.1))), _cube([-0.3], [0.2]))
    choices = ask({Tuning: SparseRows.of(KEY[0], _slopes(found, 0.5)[0]).answer(SLOPES)})
    yield below(tuned_lower(found.relaxation, _negated_output(found), KEY, choices), 0.1)


def bounds_with_an_ellipse(_):
    """On the ball of radius 1/2, |x| <= x^2 + 1/4 is an equality at the ends."""
    found = _through(lambda b, x: chain(b, x, activations.ABS), _ball([0.0], 0.5), Budget(ellipsoids=ENOUGH))
    yield below(lower_with(found.relaxation, _negated_output(found), _slopes(found, 0.0, 0.25)), -0.5)
    yield below(found.relaxation.lower(_negated_output(found), lambda _, c, g: (g, None)), -0.5)


def margins_on_cells(_):
    """relu(x) - x / 2 is 0 at its kink, and 0.1 at an end."""
    found = _through(lambda b, x: b.neg(_bent(b, x)), _cube([-0.3], [0.2]))
    question = MarginShortfall(found.relaxation, _negated_output(found), tensor([0.7]))
    tree = {"parent": KEY[0], "variable": KEY[0] + 1, "threshold": tensor([0.0])}
    yield above(replay_tree(question, tree), 0.85)


def patches(_):
    def build(b, x):
        return b.conv(b.reshape(x, (1, 1, 130)), const([[[0.1, -0.7]]]), const([0.3]), line((1, 1)))

    found = _through(build, _cube([-0.5] * 130, [0.5] * 130))
    assert found.program.windows(found.program.output)
    yield below(found.relaxation.lower(_negated_output(found)), -rational(0.7) / 2 - rational(0.3))


def _by_zonotopes(build, regions):
    found = _through(build, regions, Budget(zonotopes=ENOUGH))
    return found.forward.interval(found.program.output)


def zonotopes(_):
    whole = _cube([-0.3], [0.3])
    yield holds(_by_zonotopes(lambda b, x: b.sub(b.mul(x, const(3.0)), x), whole), -0.6, 0.6)
    yield holds(_by_zonotopes(_bent, whole), 0, 0.15)
    yield holds(_by_zonotopes(lambda b, x: chain(b, x, activations.ABS), whole), 0, 0.3)
    leaky = activations.leaky_relu(0.5)
    yield holds(_by_zonotopes(lambda b, x: b.activation(leaky, x), _cube([-0.7], [-0.3])), -0.35, -0.15)
    lost = _by_zonotopes(lambda b, x: b.sub(b.add(x, b.mul(x, const(2.0**-60))), x), _cube([-1.0], [1.0]))
    yield holds(lost, -(2.0**-60), 2.0**-60, LOOSE)
    yield holds(
        _by_zonotopes(lambda b, x: chain(b, x, [ROW]), _ball([0.0, 0.0], 0.5)), -norm(ROW) / 2, norm(ROW) / 2
    )


def roundoff(_):
    """The input may be off by 0.1, whatever is carried forward."""
    program = lowered(graph_of(lambda b, x: chain(b, x, [[0.7]], RELU, [[0.3]]), (1,)), "cpu", ENOUGH)
    program.roundoff[0] = lambda ranges: tensor([[0.1]])
    truth = rational([0.7, 0.3]).prod() * rational([1.0, 0.5, 0.1]).sum()
    for allowed in (Budget(zonotopes=ENOUGH), Budget(ellipsoids=ENOUGH)):
        found = Propagation(program, _ball([1.0], 0.5), allowed).advance()
        yield above([found.ranges[3][1], found.forward.interval(3)[1]], truth)
        yield below(found.relaxation.lower(_negated_output(found)), -truth)


def ellipsoids(_):
    def reach(build, regions):
        found = _through(build, regions, Budget(ellipsoids=ENOUGH))
        return found.forward.interval(found.program.output)[1]

    yield above(
        reach(lambda b, x: chain(b, x, [[0.1]], RELU, [[0.7]]), _ball([0.0], 0.5)), rational(ROW).prod() / 2
    )
    yield above(reach(lambda b, x: chain(b, x, [ROW]), _ball([0.0, 0.0], 0.5)), norm(ROW) / 2)
    # The eigenvalue behind two neurons is only approached, and the second neuron's box is the closer limit.
    yield above(reach(lambda b, x: chain(b, x, RELU, [[1.0, 1.0]]), _ball([0.0, 0.0], 0.5)), sqrt(0.5), 0.05)
    yield above(reach(lambda b, x: chain(b, x, RELU, [[0.0, 1.0]]), _ball([0.0, 0.0], 0.5)), 0.5)
    yield above(_top_eigenvalue(tensor([[[1.0, 2.0], [2.0, 4.0]]]), 1e-15), 5)


def _longest_row(build, slopes, work):
    program = lowered(graph_of(build, (2,)), "cpu", ENOUGH)
    return longest.LongestRow(adjoint(program), tangent(program), slopes, work)


def longest_rows(_):
    """With no work to spend the columns give the bound, and with some the rows themselves."""
    for work in (0.0, ENOUGH):
        question = _longest_row(lambda b, x: chain(b, x, [ROW]), [], work)
        yield above(question.known, rational(ROW).sum())
        question.known += 1
        question.work = ENOUGH
        question.refine(NO_CHOICES)
        yield above(question.known, rational(ROW).sum())


def a_slope_held_at_its_ends(_):
    slopes = [(tensor([[0.3]]), tensor([[0.9]]))]
    question = _longest_row(lambda b, x: chain(b, x, [ROW], RELU), slopes, ENOUGH)
    question.known += 1
    tree = {"parent": KEY[0], "variable": KEY[0] + 1, "threshold": tensor([0.5])}
    yield above(replay_tree(question, tree), rational(ROW).sum() * rational(0.9))


def a_row_whose_intervals_are_the_closer(_):
    found = _through(lambda b, x: b.sub(const(0.7), relu(b, x)), _cube([-1.0], [2.0]))
    yield above(longest._least_sum(found, found.relaxation.lower(longest.total(found))), 0.7)


def ellipsoids_off_the_origin(_):
    found = _through(lambda b, x: chain(b, x, RELU, [ROW]), _ball([1.0, 1.0], 0.5), Budget(ellipsoids=ENOUGH))
    middle = rational(ROW).sum()
    yield holds(_narrowed(found), middle - norm(ROW) / 2, middle + norm(ROW) / 2)


def slopes_that_do_not_fit(ask):
    found = _through(_bent, _cube([-0.3], [0.3]))
    yield below(
        tuned_lower(
            found.relaxation, _negated_output(found), KEY, ask({Tuning: {"slopes_cell": tensor(0.0)}})
        ),
        -0.15,
    )
