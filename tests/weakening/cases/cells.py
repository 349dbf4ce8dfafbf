"""What holds in one cell of a tree, and the bounds of its leaves."""

import torch

from lipcheck.ops import activations
from lipcheck.ops.activations import RELU
from lipcheck.proof.engine.tree import replay_tree
from lipcheck.proof.paths import L1, L2
from lipcheck.proof.problem import Ball
from lipcheck.proof.questions import jacobian
from lipcheck.proof.questions.cuts import is_refuted, narrowed
from lipcheck.proof.ranges import Ranges
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import box, chain, problem_of, relu
from tests.weakening.exact import above, holds, norm, rational

CLIP = activations.clip(-9.0, 9.0)


def _question(build, size, ball=None, order=L2):
    """On [-1, 1], with ranges by intervals alone."""
    problem = problem_of(graph_of(build, (size,)), box(-1.0, 1.0), ball=ball)
    ranges = Ranges(problem.graph, dict(problem.region.boxes))
    for node in problem.graph.nodes:
        ranges.boxes[node.output] = node.op.image(ranges.site(node))
    return jacobian.JacobianSize(problem, ranges, order, "cpu")


def _space(*arguments):
    return _question(*arguments).space


def _cell(space, **limits):
    """`v3=(lo, hi)` limits the variable 3. The first, t, is 1, and the inputs follow it."""
    lo, hi = space.lo[None].clone(), space.hi[None].clone()
    for name, ends in limits.items():
        lo[0, int(name[1:])], hi[0, int(name[1:])] = ends
    return space.enclose(lo, hi)


def _last(lo, hi):
    return lo[0, -1], hi[0, -1]


def values_in_a_cell(_):
    def build(b, x):
        bent = b.sub(relu(b, x), b.mul(x, const(0.5)))
        return chain(b, b.add(chain(b, bent, CLIP), const(0.1)), CLIP)

    cells = _cell(_space(build, 1), v1=(-0.3, 0.3))
    yield holds(_last(cells.lo, cells.hi), 0.1, rational([0.1, 0.15]).sum())


def values_in_a_ball(_):
    space = _space(
        lambda b, x: relu(b, b.dense(x, const([[0.1, 0.7]]), const([1.0]))),
        2,
        Ball(tensor([0.0, 0.0]), 0.5, L2),
    )
    cells = _cell(space)
    yield holds(_last(cells.lo, cells.hi), 1 - norm([0.1, 0.7]) / 2, 1 + norm([0.1, 0.7]) / 2)
    for least, is_reached in ((0.5, 1), (0.5 + 1e-7, 0)):
        yield above((~_cell(space, v1=(least, 1.0)).is_empty).double(), is_reached)


def cells_that_are_refuted(_):
    """x + y and x - y cannot both be above 1/2 where x is at most 1/2."""
    space = _space(lambda b, x: chain(b, x, [[1.0, 1.0], [1.0, -1.0]], RELU), 2)
    for least, is_reached in ((0.5, 1), (0.5 + 1e-7, 0)):
        cells = _cell(space, v1=(-1.0, 0.5), v3=(least, 2.0), v4=(least, 2.0))
        yield above((~is_refuted(space, cells, tensor([[0.0, 0.0, 0.0, 1.0, 1.0]]))).double(), is_reached)


def neurons_narrowed_by_a_cut(_):
    space = _space(lambda b, x: chain(b, x, [[1.0, 1.0], [0.7, 0.7]], RELU), 2)
    lo, hi = narrowed(space, _cell(space, v3=(0.3, 0.3)))
    # The regression's ridge leaves 1e-9 of the second neuron to the first one's uncut range.
    left = 0.999e-9
    yield holds(_last(lo, hi), 0.7 * (0.3 - 2.3 * left), 0.7 * (0.3 + 1.7 * left))
    lo, hi = narrowed(space, _cell(space, v3=(0.3, 0.9)))
    yield holds(_last(lo, hi), *rational([0.3, 0.9]) * rational(0.7), 0.1)


def _indices(*numbers):
    return torch.tensor(numbers, dtype=torch.int64)


def _at_the_root(build, size, order, answer=None):
    return replay_tree(_question(build, size, None, order), answer or {})


def jacobians_at_the_root(_):
    def build(b, x):
        return chain(b, b.add(x, const(0.1)), [[0.1], [0.7]], RELU, [[0.1, 0.7]])

    for order in (L1, L2, None):
        yield above(_at_the_root(build, 1, order), norm([0.1, 0.7]) ** 2)
    # Each column of this Jacobian has two entries whose signs are open.
    yield above(
        _at_the_root(lambda b, x: chain(b, x, activations.ABS, [[0.1], [0.7]]), 1, L1),
        norm([0.1, 0.7], "inf"),
    )
    yield above(
        _at_the_root(lambda b, x: chain(b, x, activations.SIN, [[0.1], [0.7]]), 1, L2), norm([0.1, 0.7])
    )


def the_walk_back(_):
    question = _question(lambda b, x: chain(b, b.add(x, const(0.1)), [[0.3]], RELU, [[0.7]]), 1)
    space = question.space
    _, found = question.measure(space.slopes(space.lo[None], space.hi[None]), 1)
    direction = found.regions.centre.view(1, 1, 1, 1)
    yield above(jacobian.support(found, direction), rational([0.3, 0.7]).prod())


def jacobians_of_two_layers(_):
    def shifted(b, x):
        return b.sub(chain(b, b.sub(relu(b, b.add(x, const(0.1))), const(0.2)), RELU), b.mul(x, const(0.25)))

    for order in (L1, L2):
        yield above(_at_the_root(shifted, 1, order), 0.75)


def a_semidefinite_leaf(_):
    answer = {
        "lipsdp_cell": _indices(0),
        "lipsdp_variable": _indices(2),
        "lipsdp_value": tensor([2 * 0.7**2]),
    }
    found = _at_the_root(lambda b, x: chain(b, b.add(x, const(0.1)), [[0.3]], RELU, [[0.7]]), 1, L2, answer)
    yield above(found, rational([0.3, 0.7]).prod())
