"""Every rule of every operator, against dense Jacobians at points of random boxes."""

import math

import pytest
import torch

from lipcheck import ops
from lipcheck.graph import Const, ConvGeometry
from lipcheck.ops import Box, Site, Taps, Window, activations
from lipcheck.ops.vector import PowerLength
from tests.graphs import const, random_const
from tests.norms import searching
from tests.oracles import jacobian


def conv(mode="zeros", transposed=False):
    geometry = ConvGeometry((2, 1), ((1, 1), (1, 1)), (1, 1), 2, mode, transposed, (1, 0) * transposed)
    return ops.Conv(random_const(4, 2, 3, 2), random_const(4), geometry), [(1, 4, 4, 3)]


def recurrent(cell, gates, **options):
    weights = [
        random_const(2 * gates, 3),
        random_const(2 * gates, 2, seed=1),
        random_const(2 * gates, seed=2),
    ]
    op = ops.Recurrent(cell, *weights, random_const(2 * gates, seed=3), **options)
    return op, [(3, 1, 3), (1, 2), (1, 2)][: 3 if cell == "lstm" else 2]


WINDOW = Window(3, 2, (1, 1), ceil_mode=True)
CASES = {
    "dense": (ops.Dense(random_const(3, 4), random_const(3)), [(2, 4)]),
    "batched_dense": (ops.Dense(random_const(2, 3, 4), None), [(2, 2, 4)]),
    "conv": conv(),
    "reflect_conv": conv("reflect"),
    "conv_transpose": conv(transposed=True),
    "affine": (ops.Affine(random_const(3, 1), random_const(2)), [(3, 2)]),
    "batch_norm": (
        ops.BatchNorm(const([1, -3]), const([1, 2]), const([2, 1]), const([1, 0.25]), 1e-5),
        [(3, 2)],
    ),
    "prelu": (ops.Activation(activations.leaky_relu(torch.tensor([-2.0, 0.5]))), [(3, 2)]),
    "sub": (ops.Add(subtract=True), [(4,), (4,)]),
    "max": (ops.Extremum("max"), [(4,), (4,)]),
    "mul": (ops.Mul(), [(4,), (4,)]),
    "matmul": (ops.MatMul(), [(2, 2, 3), (2, 3, 2)]),
    "gather": (ops.Move(lambda x: x[:, [0, 0, 2, 0]], "gather"), [(2, 3)]),
    "reshape": (ops.Reshape((3, 2)), [(2, 3)]),
    "expand": (ops.Expand((2, 3, 4)), [(3, 1)]),
    "concat": (ops.Concat(1), [(2, 1), (2, 3)]),
    "average": (ops.Resample({1: Taps.averages(WINDOW, 6, count_padding=False)}, "avg_pool"), [(2, 6)]),
    "signed_resize": (ops.Resample({0: Taps.of_matrix(random_const(5, 3).tensor)}, "resize"), [(3, 2)]),
    "sum": (ops.Sum((0, 2), mean=False), [(2, 2, 3)]),
    "mean": (ops.Sum((1,), mean=True), [(2, 3)]),
    "max_pool": (ops.MaxPool({0: Taps.sums(WINDOW, 4), 1: Taps.adaptive(5, 3)}), [(4, 5)]),
    "softmax": (ops.Softmax((1,)), [(2, 3)]),
    "log_softmax": (ops.LogSoftmax((0, 1)), [(2, 3)]),
    "log_sum_exp": (ops.LogSumExp((1,)), [(2, 3)]),
    "length": (ops.Length((1,)), [(2, 3)]),
    "lp_length": (PowerLength((1,), 1.5), [(2, 3)]),
    "high_lp_length": (PowerLength((0, 1), 5), [(2, 3)]),
    "sort": (ops.Sort((1,), descending=True), [(2, 3)]),
    "layer_norm": (ops.Standardize((1,), 0.01, True, "layer_norm"), [(2, 4)]),
    "rms_norm": (ops.Standardize((1,), 0.01, False, "rms_norm"), [(2, 4)]),
    "normalize": (ops.UnitLength((1,), 0.1), [(2, 4)]),
    "rnn_tanh": recurrent("rnn_tanh", 1),
    "rnn_relu": recurrent("rnn_relu", 1),
    "gru": recurrent("gru", 3),
    "gru_reset_first": recurrent("gru", 3, reset_after=False),
    "lstm": recurrent("lstm", 4),
}


def at_most(seen, bound):
    return bool((seen <= torch.as_tensor(bound, dtype=torch.float64) * (1 + 1e-12) + 1e-13).all())


def norm_over_gains(op, blocks, gains):
    """The claim |dy| <= sum of gain_i |dx_i|, or its root-sum-square form, as a number that must be <= 1."""
    scaled = [block / max(float(gain), 1e-300) for block, gain in zip(blocks, gains, strict=True)]
    return max(torch.linalg.matrix_norm(m, 2) for m in ([torch.cat(scaled, 1)] if op.orthogonal else scaled))


@pytest.mark.parametrize("width", [1e-3, 0.5, 5.0])
@pytest.mark.parametrize("name", CASES)
def test_rules_hold_at_points_of_the_box(name, width):
    op, shapes = CASES[name]
    random = torch.Generator().manual_seed(1)

    def uniform(shape):
        return torch.rand(shape, dtype=torch.float64, generator=random)

    boxes = [Box(lo := 2 * uniform(shape) - 1 - width / 2, lo + width * uniform(shape)) for shape in shapes]
    site = Site(tuple(shapes), tuple(boxes), op.shape_for(*shapes), searching().choices)
    weight, radii = uniform(site.output_shape) ** 3, [uniform(shape) for shape in shapes]
    image, gains, weighted = op.image(site), op.gains(site), op.weighted_gains(site, weight)
    squares, pushed, pulled = (
        op.pull_squares(site, weight),
        op.push_abs(site, *radii),
        op.pull_abs(site, weight),
    )
    for corner in (False, True, False):
        point = [
            b.lo.lerp(b.hi, 0.999 * uniform(s).round() if corner else uniform(s))
            for b, s in zip(boxes, shapes, strict=True)
        ]
        output, matrix = op.run(*point), jacobian(op.run, *point)
        blocks = matrix.split([math.prod(shape) for shape in shapes], 1)
        emphasised = [weight.flatten().sqrt()[:, None] * block for block in blocks]
        assert output.shape == site.output_shape
        assert (image.lo <= output).all() and (output <= image.hi).all()
        assert at_most(norm_over_gains(op, blocks, gains), 1)
        assert weighted is None or at_most(norm_over_gains(op, emphasised, weighted), 1)
        if squares is not None:
            roots = [
                w.expand(s).flatten().sqrt().clamp(min=1e-300) for w, s in zip(squares, shapes, strict=True)
            ]
            assert at_most(norm_over_gains(op, list(map(torch.div, emphasised, roots)), [1] * len(shapes)), 1)
        if pushed is not None:
            assert at_most(
                (matrix.abs() @ torch.cat([r.flatten() for r in radii])).reshape(output.shape), pushed
            )
            for block, shape, bound in zip(blocks, shapes, pulled, strict=True):
                assert at_most((weight.flatten() @ block.abs()).reshape(shape), bound)


@pytest.mark.parametrize("name", [name for name, (op, _) in CASES.items() if op.for_stacks()])
def test_a_stack_runs_as_its_samples_do(name):
    op, (shape,) = CASES[name]
    stack = random_const(shape[0], *shape).tensor
    torch.testing.assert_close(op.for_stacks()(stack), torch.stack([op.run(x) for x in stack]))


def test_a_large_weight_is_widened_in_blocks():
    weight, bias, x = (
        random_const(1100, 1000).tensor.float(),
        random_const(1100),
        random_const(2, 1000).tensor,
    )
    output = ops.Dense(Const(weight), bias).run(x)
    torch.testing.assert_close(output, x @ weight.double().T + bias.tensor, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", CASES)
def test_images_of_partly_infinite_boxes_hold(name):
    op, shapes = CASES[name]
    point = [random_const(*shape, seed=4).tensor * 30 for shape in shapes]
    boxes = [Box(x.where(x > -20, -math.inf), x.where(x < 10, math.inf)) for x in point]
    image = op.image(Site(tuple(shapes), tuple(boxes), op.shape_for(*shapes), searching().choices))
    output = op.run(*point)
    assert (image.lo <= output).all() and (output <= image.hi).all()
