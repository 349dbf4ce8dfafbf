"""Balls around a program's variables, and the dual on them."""

from fractions import Fraction

import torch

from lipcheck.graph import Box
from lipcheck.graph.linear import DenseMatrix
from lipcheck.graph.op import Near
from lipcheck.ops import Softmax, Sort, UnitLength
from lipcheck.ops.activations import RELU
from lipcheck.proof.engine.dual import dual, free_widths, read_from
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.round_lowering import lowered_for_balls
from lipcheck.proof.engine.rules import function
from lipcheck.proof.engine.segments import Segments
from lipcheck.proof.engine.spheres import Spheres
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.paths import L2
from lipcheck.proof.problem import Ball
from lipcheck.proof.questions.round_margins import RoundMargins, RoundShortfall
from lipcheck.proof.radii import Radii
from lipcheck.proof.replay import bound_layers
from lipcheck.proof.round_radii import RoundBalls
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import TURN, box, chain, layers_of, on, problem_of, relu
from tests.weakening.cases import margins
from tests.weakening.exact import above, below, holds, norm, rational, sqrt


def _spheres(ask, build, centre, radius=0.5):
    graph = graph_of(build, (len(centre),))
    program, far = lowered_for_balls(layers_of(graph, ask()), (), "cpu", 1e9), tensor(torch.inf)
    return Spheres(program, Regions.balls(tensor([centre]), tensor([radius]), L2, -far, far))


def _free(spheres, slope=1.0, log=-40.0, kept=1.0):
    program = spheres.program
    row = torch.full((1, sum(free_widths(program))), slope, dtype=torch.float64)
    row[:, program.width :: 2], row[:, program.width + 1 :: 2] = log, kept
    return row


def _fall(spheres, row, **free):
    found = dual(spheres, tensor([row]), read_from(spheres.program, _free(spheres, **free)))
    return RoundMargins(spheres, tensor([row]), tensor([[0.0]])).shortfall(found)


def _radius(spheres):
    return spheres.radii[spheres.program.output]


def radii_of_variables(ask):
    yield above(_radius(_spheres(ask, lambda b, x: chain(b, x, TURN, RELU), [1.0, 2.0])), norm(TURN) / 2)
    yield above(
        _radius(_spheres(ask, lambda b, x: b.add(x, b.mul(relu(b, x), const(0.3))), [1.0])),
        (1 + rational(0.3)) / 2,
    )
    yield above(_radius(_spheres(ask, lambda b, x: b.apply(Sort((0,)), x), [1.0, 2.0, 3.0])), 0.5)


def reaches_of_neurons(ask):
    spheres = _spheres(
        ask, lambda b, x: chain(b, x, [[0.3, 0.4], [0.1, 0.0]], RELU, [[0.0, 0.7]], RELU), [1.0, 2.0]
    )
    first, second = (each.segments[-1].end for each in spheres.segments.values())
    yield above(first, [norm([0.3, 0.4]) / 2, rational(0.1) / 2])
    yield above(second, rational([0.1, 0.7]).prod() / 2)


def segments(_):
    found = Segments.around(function(RELU, (1,), "cpu"), tensor([[0.1]]), tensor([[0.3]]))
    yield below(found.segments[0].start, -0.3)
    yield above(found.segments[-1].end, 0.3)
    yield above(found.error, 0)


def a_linear_fall(ask):
    yield above(
        _fall(_spheres(ask, lambda b, x: chain(b, x, [[0.1, 0.7]]), [1.0, 2.0]), [1.0]), norm([0.1, 0.7]) / 2
    )


def a_fall_to_a_kink(ask):
    """relu(x) falls from 0.1 to 0, and minus it by the whole radius."""
    spheres = _spheres(ask, relu, [0.1])
    yield above(_fall(spheres, [1.0], slope=0.0), 0.1)
    yield above(_fall(spheres, [-1.0], slope=0.6), 0.5)


def a_fall_by_norms_alone(ask):
    """With no slope, the multiplier |c| / R gives the product of the norms."""
    spheres = _spheres(ask, lambda b, x: chain(b, x, TURN, RELU), [9.0, -1.0])
    yield above(_fall(spheres, [1.0, 0.0], slope=0.0, log=0.0), norm(TURN) / 2)


def a_fall_by_the_ball_of_an_opaque_step(ask):
    spheres = _spheres(ask, lambda b, x: b.apply(Softmax((0,)), x), [0.0, 0.0])
    yield above(_fall(spheres, [0.6, -0.8]), norm([0.6, 0.8]) / 4)


def a_normalisation(ask):
    """Across (3, 4), the slope is 1/5 at the centre, and at most 1/4.5 in the ball."""
    x = tensor([[3.0, 4.0]])
    found = UnitLength((0,), 1e-9).expansion(Near(Box(x, x), tensor([[0.5]])))
    yield above(found.gain, Fraction(2, 9))
    yield above(found.bend(tensor([[0.0, 1.0]])), 4 / (81 * sqrt(3)))
    yield above(found.error, 0)
    spheres = _spheres(ask, lambda b, x: b.apply(UnitLength((0,), 1e-9), x), [3.0, 4.0])
    yield above(_radius(spheres), Fraction(1, 9))
    yield above(_fall(spheres, [-4.0, 3.0]), Fraction(1, 2) + 5 / (81 * sqrt(3)))
    yield above(_fall(spheres, [-4.0, 3.0], kept=0.0), Fraction(5, 9))


def a_ball_through_layers(ask):
    graph = graph_of(lambda b, x: b.apply(UnitLength((0,), 1e-9), b.mul(x, const(3.0))), (2,))
    problem = problem_of(graph, box(-9.0, 9.0), ball=Ball(tensor([3.0, 4.0]), 0.1, L2))
    yield above(bound_layers(problem, ask()).gains(graph.nodes[-1]), 1 / (15 - 3 * rational(0.1)))


def shares_of_a_radius(ask):
    spheres = _spheres(ask, lambda b, x: chain(b, x, [[0.1, 0.7]]), [1.0, 2.0])
    pair = RoundMargins(spheres, tensor([[1.0]]), tensor([[0.1]]))
    yield below(pair.share_of_radius(_free(spheres)), 2 * rational(0.1) / norm([0.1, 0.7]))
    yield above(replay_tree(RoundShortfall(pair), {}), norm([0.1, 0.7]) / 2 - rational(0.1))


def the_room_of_a_margin(ask):
    classifier, layerwise = margins._classifier(margins._linear, L2, ask)
    radii = Radii(classifier, margins.X, margins.Y, margins.EXACT_SCORES, tensor([[torch.inf, 0.0]]))
    program = lowered_for_balls(layerwise, (), "cpu", 1e9)
    found = GlobalMargins(classifier, layerwise, margins.Y, ask())
    found.roundoff = lambda x, *_: (torch.zeros(len(x), 2, dtype=torch.float64), [])
    yield below(RoundBalls(radii, found, program, margins.Y, tensor([8.0])).room[0, 1], margins.MARGIN)


def what_the_centres_are_off_by(ask):
    """Each is 0 in real arithmetic."""
    for first in (
        lambda b, x: b.add(x, const(0.1)),
        lambda b, x: b.apply(Softmax((0,)), x),
        lambda b, x: b.apply(UnitLength((0,), 1e-9), x),
    ):
        spheres = _spheres(ask, lambda b, x, f=first: relu(b, f(b, x)), [3.0, 4.0])
        yield above(spheres.slips[spheres.program.output], 0)
        yield above(spheres.map(torch.clone).segments[spheres.program.output].error, 0)


def rows_of_a_matrix_of_sums(_):
    yield above(DenseMatrix(tensor([[0.3, 0.4]]), tensor([[0.3, 0.4]])).row_lengths, norm([0.3, 0.4]))


def a_unit_vector(_):
    op = UnitLength((0,), 1e-9)
    yield holds(op.image(on(op, box([0.1, 0.7]))), rational([0.1, 0.7]) / norm([0.1, 0.7]))
