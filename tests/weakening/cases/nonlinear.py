"""Nonlinear operators on several entries. On a box that is one point, the truth is the Jacobian there."""

import math
from fractions import Fraction

import numpy as np

from lipcheck import ops
from lipcheck.ops import Taps, Window, activations
from lipcheck.ops.deviation import OverDeviation
from lipcheck.ops.recurrent import _LOG_ROUNDING
from lipcheck.ops.vector import PowerLength
from tests.graphs import const, graph_of
from tests.weakening.answers import tensor
from tests.weakening.build import box, on, site
from tests.weakening.exact import LOOSE, above, below, exp, holds, mp, norm, rational, real, sqrt


def _absolute(op, here, radii, pushed, weight, pulled):
    yield above(op.push_abs(here, *map(tensor, radii)), pushed)
    yield above([each.expand(here.shape) for each in op.pull_abs(here, tensor(weight))], pulled)


def maxima(_):
    op = ops.Extremum("max")
    here = on(op, box([0.1], [0.7]), box([0.3], [0.5]))
    yield above(op.gains(here), [1, 1])
    yield from _absolute(op, here, [[2.0], [3.0]], 3, [2.0], 2)
    yield holds(op.image(here), 0.3, 0.7)
    op = ops.MaxPool({0: Taps.sums(Window(2, 1), 3)})
    here = on(op, box([0.1, 0.2, 0.3], [0.9, 0.8, 0.7]))
    yield above(op.gains(here), sqrt(2))
    yield above(op.pull_squares(here, tensor(0.5)), 1)
    yield from _absolute(op, here, [[1.0, 2.0, 3.0]], [2, 3], [1.0, 2.0], [[1, 3, 2]])
    yield holds(op.image(here), [0.2, 0.3], [0.9, 0.8])
    op = ops.Sort((0,))
    here = on(op, box([0.3, 0.1], [0.7, 0.9]))
    yield above(op.gains(here), 1)
    yield from _absolute(op, here, [[1.0, 2.0]], 2, [1.0, 3.0], 3)
    yield holds(op.image(here), [0.1, 0.3], [0.7, 0.9])


def products(_):
    op = ops.Mul()
    here = on(op, box([-0.5], [0.25]), box([1.0], [3.0]))
    yield above(op.gains(here), [3, 0.5])
    yield from _absolute(op, here, [[1.0], [2.0]], 4, [2.0], [[6], [1]])
    yield holds(op.image(here), -1.5, 0.75)
    op = ops.MatMul()
    here = on(op, box([[-1.0, -2.0]], [[1.0, 2.0]]), box([[-3.0], [-5.0]], [[3.0], [5.0]]))
    yield above(op.gains(here), [sqrt(34), sqrt(5)])
    yield above(op.push_abs(here, tensor([[1.0, 1.0]]), tensor([[2.0], [2.0]])), 14)
    yield above([each.flatten() for each in op.pull_abs(here, tensor([[1.0]]))], [[3, 5], [1, 2]])
    yield holds(op.image(here), -13, 13)
    yield holds(op.image(on(op, box([[1.0, 2.0**-60]]), box([[1.0], [1.0]]))), 1 + rational(2.0**-60))
    cancelling = on(op, box([[1.0, 2.0**-60, -1.0]]), box([[1.0]] * 3))
    yield holds(op.image(cancelling), 2.0**-60, slack=LOOSE)


def softmax_and_its_relatives(_):
    x = [0.1, 0.9]
    total = exp(x[0]) + exp(x[1])
    shares, log_total = [exp(each) / total for each in x], rational(mp.log(real(total)))
    op, variance = ops.Softmax((0,)), shares[0] * shares[1]
    here = on(op, box(x))
    yield above([*op.gains(here), *op.gains(site(op, (2,)))], [2 * variance, 0.5])
    yield from _absolute(op, here, [[1.0, 1.0]], 2 * variance, [1.0, 1.0], 2 * variance)
    yield holds(op.image(here), shares)
    yield above(op.image(on(op, box([0.0, -800.0]))).hi[1], exp(-800) / (1 + exp(-800)), LOOSE)
    op = ops.LogSoftmax((0,))
    here = site(op, (3,))
    yield above(op.gains(here), sqrt(3))
    yield from _absolute(op, here, [[1.0, 1.0, 1.0]], 2, [1.0, 1.0, 1.0], 2)
    yield holds(op.image(on(op, box(x))), rational(x) - log_total)
    op = ops.LogSumExp((0,))
    yield above(op.gains(here), 1)
    yield from _absolute(op, here, [[1.0, 2.0, 3.0]], 3, [2.0], 2)
    yield holds(op.image(on(op, box(x))), log_total)
    yield holds(op.image(on(op, box([-math.log(2)] * 2))), mp.log(2) - math.log(2), slack=LOOSE)


def lengths(_):
    op = ops.Length((0,))
    yield above(op.push_abs(site(op, (2,)), tensor([3.0, 4.0])), 5)
    for lo, hi in (([1.0, 1.0], [1.0, 2.0**-30]), ([1e-200, 2e-200], [1e200, 3e200])):
        here = on(op, box(np.minimum(lo, hi).tolist(), np.maximum(lo, hi).tolist()))
        yield holds(op.image(here), norm(here.box.lo), norm(here.box.hi))


def lengths_of_other_orders(_):
    op = PowerLength((0,), 1.5)
    yield above([*op.gains(site(op, (64,))), *PowerLength((0,), 3).gains(site(op, (64,)))], [2, 1])
    yield from _absolute(op, site(op, (8,)), [[3.0] * 8], 12, [2.0], 2)
    yield holds(op.image(on(op, box([1.0] * 8, [3.0] * 8))), 4, 12)


def the_least_floats(_):
    least = rational(5e-324)
    mean = ops.Resample({0: Taps.adaptive(2, 1)}, "average")
    for op in (mean, ops.Sum((0,), mean=True)):
        for count in (1, -1, 3):
            yield holds(op.image(on(op, box([count * 5e-324, 0.0]))), count * least / 2, slack=LOOSE)
    op = ops.Length((0,))
    for count in (1, 2):
        yield holds(op.image(on(op, box([count * 5e-324] * 2))), count * least * sqrt(2), slack=LOOSE)
    op = ops.MatMul()
    yield above(op.gains(on(op, box([[5e-324] * 2]), box([[1.0]] * 2)))[1], least * sqrt(2), LOOSE)


def normalisations(_):
    x, eps = [0.1, 0.2, 0.9], 0.3
    centred = rational(x) - rational(x).sum() / 3
    for entries, removes_mean in ((centred, True), (rational(x), False)):
        op = ops.Standardize((0,), eps, removes_mean, "norm")
        divisor = sqrt((entries**2).sum() / 3 + rational(eps))
        here = on(op, box(x))
        yield above([*op.gains(here), *op.gains(site(op, (3,)))], [1 / divisor, 1 / sqrt(eps)])
        yield holds(op.image(here), entries / divisor)
        yield holds(op.image(site(op, (3,))), -sqrt(3 - removes_mean), sqrt(3 - removes_mean))
        yield from _absolute(op, here, [[1.0, 2.0, 2.0]], 3 / divisor, [1.0, 2.0, 2.0], 3 / divisor)
    op = ops.Standardize((0,), 1e-40, True, "norm")
    yield above(op.gains(on(op, box([0.1] * 3))), 1 / sqrt(1e-40))
    op = ops.Standardize((0,), eps, True, "norm")
    here = on(op, box([-2.0, 0.5], [-0.5, 2.0]))
    yield below(op.least_divisor(here), sqrt(0.25 + rational(eps)))
    op = ops.UnitLength((0,), eps)
    yield above([*op.gains(on(op, box(x))), *op.gains(site(op, (3,)))], [1 / norm(x), 1 / rational(eps)])
    yield holds(op.image(site(op, (3,))), -1, 1)
    op = OverDeviation((0,), eps)
    yield above(op.gains(on(op, box(x))), 1 / (norm(centred) / sqrt(3) + rational(eps)))
    yield holds(op.image(site(op, (3,))), -sqrt(3), sqrt(3))


def roots_of_squares(_):
    def root(constant):
        def build(b, x):
            squares = b.dense(b.mul(x, x), const([[0.3, 0.7]]), const([constant]))
            return b.activation(activations.power(0.5), squares)

        return graph_of(build, (2,)).nodes[-1].op

    op, weights = root(0.0), rational([0.3, 0.7])
    here = site(op, (2,))
    yield above(op.gains(here), sqrt(0.7))
    yield from _absolute(op, here, [[1.0, 1.0]], sqrt(weights.sum()), [1.0], [[sqrt(0.3), sqrt(0.7)]])
    op, x = root(0.1), rational([0.2, 0.9])
    here, y = on(op, box([0.2, 0.9])), sqrt(weights @ x**2 + rational(0.1))
    yield holds(op.image(here), y)
    yield above(op.gains(here), sqrt((1 - rational(0.1) / y**2) * weights[1]))
    yield from _absolute(op, here, [[1.0, 1.0]], weights @ x / y, [1.0], [weights * x / y])


def recurrent_cells(ask):
    """The inequalities of the rule for one step, with the two allowances for its logarithms."""
    allowed = (1 + rational(_LOG_ROUNDING)) ** 2 - Fraction(1, 10**13)

    def one_step(label, u, w, *states):
        op = ops.Recurrent(label, const([[each] for each in u]), const([[each] for each in w]))
        return op, on(op, box([[[0.0]]]), *(box([[-state]], [[state]]) for state in states), choices=ask())

    op, here = one_step("rnn_relu", [3.0], [5.0], 1.0)
    yield above(op.gains(here), rational([3, 5]) * allowed)
    op, here = one_step("gru", [1.0, 2.0, 3.0], [4.0, 5.0, 6.0], 2.0)
    yield above(
        op.gains(here), rational([3 * 2 / 4 + 3 + 12 * 1 / 4, 1 + 3 * 5 / 4 + 6 + 12 * 4 / 4]) * allowed
    )
    yield holds(op.image(here), -2, 2)
    op, here = one_step("lstm", [4.0, 8.0, 3.0, 4.0], [8.0, 4.0, 5.0, 8.0], 1.0, 2.0)
    yield above(op.gains(here), rational([norm([9, 8]), norm([11, 9]), sqrt(2)]) * allowed)
    yield holds(op.image(here), [-1, -3], [1, 3])
    op = ops.Recurrent("rnn_relu", const([[3.0]]), const([[5.0]]))
    yield above(
        op.gains(site(op, (2, 1, 1), (1, 1), choices=ask())), [norm([[3, 0], [15, 3]]), norm([5, 25])], 1e-8
    )
