"""How far each operator's computed result can be from its exact result at the same inputs.

Below, u is the unit of the node's dtype, gamma_n is that of a sum of n terms, and lib that of a library
function. Every tensor has a first axis of samples, and a size is a bound on an absolute value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, singledispatch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Box, Const, Graph, NoBound, Node, Op, Site, Value
from lipcheck.graph.arithmetic import Arithmetic
from lipcheck.graph.box import exact
from lipcheck.graph.op import Near
from lipcheck.ops import (
    Activation,
    Add,
    Affine,
    BatchNorm,
    Constant,
    Conv,
    Copying,
    Diagonal,
    Entrywise,
    Extremum,
    Length,
    Linear,
    MatMul,
    MaxPool,
    Mul,
    Resample,
    Softmax,
    Sort,
    Sum,
    UnitLength,
    Weighted,
    activations,
)
from lipcheck.ops.base import count, largest
from lipcheck.ops.formulas import Compound
from lipcheck.ops.fourier import Circulant, Fourier
from lipcheck.ops.normalization import Normalizing
from lipcheck.ops.pooling import Sparse
from lipcheck.ops.roots import RootOfSquares
from lipcheck.ops.vector import AlongAxes, Distance, PowerLength, length
from lipcheck.proof.floats.precision import Precision, casts

_SECOND_ORDER = 32
"""Each rule adds up first-order terms. This many units more of their sum cover products of them."""


def peak(sizes: Tensor, like: Tensor) -> Tensor:
    """Each sample's largest entry, shaped to broadcast to `like`."""
    return sizes.reshape(len(sizes), -1).amax(1).reshape(-1, *[1] * (like.dim() - 1))


def _size(const: Const | None) -> Tensor:
    return exact(const.tensor if const else 0.0).abs()


@dataclass(frozen=True, eq=False)
class Step:
    """One node on a batch. The boxes hold its inputs, and `result` is the size of its exact output."""

    graph: Graph
    node: Node
    precision: Precision
    boxes: Sequence[Box]
    result: Tensor
    known_terms: Tensor | None = None
    near: Near | None = None

    @cached_property
    def sizes(self) -> list[Tensor]:
        return [box.magnitude for box in self.boxes]

    @property
    def terms(self) -> Tensor:
        """For an affine operator, |W| |x|."""
        return self.push(*self.sizes) if self.known_terms is None else self.known_terms

    @cached_property
    def batched(self) -> tuple[Op, Site]:
        """The operator and its site, with the samples as one more axis."""
        op = self.node.op
        if isinstance(op, AlongAxes):
            op = replace(op, axes=tuple(axis + 1 for axis in op.axes))
        return op, Site(
            tuple(box.lo.shape for box in self.boxes), tuple(self.boxes), self.result.shape, near=self.near
        )

    def push(self, *radii: Tensor) -> Tensor:
        """At least the sum of |J_i| radius_i, and infinite where no rule says."""
        node, pushed = self.node, None
        try:
            if isinstance(node.op, Entrywise | AlongAxes | MatMul):
                op, site = self.batched
                pushed = op.push_abs(site, *radii)
            elif node.inputs:
                shapes = tuple(value.shape for value in node.inputs)
                push = partial(node.op.push_abs, Site(shapes, (EVERYTHING,) * len(shapes), node.output.shape))
                is_known = isinstance(node.op, Linear | MaxPool | RootOfSquares)
                pushed = torch.vmap(push)(*radii) if is_known else None
            else:
                pushed = exact(0.0)
        except NoBound:
            pass
        return (exact(math.inf) if pushed is None else pushed).expand_as(self.result)


Rule = Callable[[Step], Tensor]


class Roundoff:
    """The allowance for each node of a graph."""

    def __init__(self, graph: Graph, arithmetic: Arithmetic) -> None:
        self.graph, self.arithmetic = graph, arithmetic

    def precision(self, value: Value) -> Precision:
        return Precision.of(self.arithmetic.of(value)[0])

    def is_exact(self, node: Node) -> bool:
        has_casts = any(self._casts(node)) or self._at_the_end(node.output)
        return _only_picks(node.op) and not has_casts and node.output not in self.arithmetic.spellings

    def _casts(self, node: Node) -> list[Precision | None]:
        return [casts(self.arithmetic, value, self.arithmetic.of(node.output)[:1]) for value in node.inputs]

    def _at_the_end(self, value: Value) -> Precision | None:
        return casts(self.arithmetic, value) if value in self.graph.outputs else None

    def of_input(self, size: Tensor) -> Tensor:
        """A point is rounded on its way in."""
        return Precision.of(*self.arithmetic.of(self.graph.inputs[0])).rounding(size)

    def step(
        self, node: Node, box_of: Callable[[Value], Box], result: Tensor, near: Near | None = None
    ) -> Step:
        """Its boxes also hold the inputs as they are after any cast."""
        boxes = [box_of(value) for value in node.inputs]
        for place, cast in enumerate(self._casts(node)):
            boxes[place] = boxes[place].widened(cast.unit, cast.tiny) if cast else boxes[place]
            if cast and near and not place:
                moved = length(cast.rounding(boxes[0].magnitude), range(1, near.radius.dim()))
                near = replace(near, radius=near.radius + 2 * moved)
        return Step(self.graph, node, self.precision(node.output), boxes, result, near=near)

    def of_casts(self, step: Step) -> list[Tensor] | None:
        """Each reader is charged for a cast, as the others may read the value as it was."""
        found = self._casts(step.node)
        pairs = zip(found, step.sizes, strict=True)
        return [cast.rounding(size) if cast else 0 * size for cast, size in pairs] if any(found) else None

    def of(self, step: Step, box_of: Callable[[Value], Box], rule: Rule | None = None) -> Tensor:
        """For each entry, without the casts of the inputs. Infinite where the result can overflow.

        A value that the model spells out in k steps is allowed k u (scale |sources| + scale offset) more.
        """
        node, p = step.node, step.precision
        lost = exact(0.0) if _only_picks(node.op) else (rule or partial(_rule, node.op))(step) + p.tiny
        if (spelling := self.arithmetic.spellings.get(node.output)) and not is_in_l2(node.op):
            sources = sum(peak(box_of(value).magnitude, step.result) for value in spelling.sources)
            lost = lost + spelling.steps * p.rounding(exact(spelling.scale * (sources + spelling.offset)))
        lost = (lost * (1 + _SECOND_ORDER * p.unit)).where(step.result + lost <= p.largest, math.inf)
        if cast := self._at_the_end(node.output):
            lost = lost + cast.rounding(step.result + lost)
        return lost.nan_to_num(math.inf, math.inf).expand_as(step.result)

    def whole(self, node: Node, box_of: Callable[[Value], Box], result: Tensor) -> Tensor:
        """With the casts of the inputs."""
        step = self.step(node, box_of, result)
        if (rounded := self.of_casts(step)) is None:
            return self.of(step, box_of)
        moved = step.push(*rounded)
        return moved + self.of(replace(step, result=result + moved), box_of)


def is_in_l2(op: Op) -> bool:
    """Whether its allowance for one entry also holds for the l2 length of all of them."""
    return isinstance(op, Fourier | Circulant)


def _only_picks(op: Op) -> bool:
    if isinstance(op, Activation):
        return op.curve is activations.RELU or op.curve is activations.ABS
    return isinstance(op, Copying | Extremum | MaxPool | Sort)


@singledispatch
def _rule(op: Op, step: Step) -> Tensor:
    return exact(math.inf)


@_rule.register
def _one_rounding(op: Add | Mul | Constant, step: Step) -> Tensor:
    """u |y|. A scatter adds its n terms onto the other side one by one, for gamma_n of that side."""
    lost = step.precision.unit * step.result + _flushed(step)
    for value, other in zip(step.node.inputs if isinstance(op, Add) else (), step.sizes[::-1], strict=False):
        if (before := step.graph.producers.get(value)) and isinstance(before.op, Sparse):
            lost = lost + _in_turn(step.precision, before.op) * other
    return lost


def _in_turn(p: Precision, op: Sparse) -> float:
    """gamma_(n+2) in the dtype itself, as a scatter keeps no wider sum. Capped where it says nothing."""
    return math.expm1(min(700.0, (op.terms + 2) * p.unit))


def _flushed(step: Step, terms: Tensor | float = 1.0) -> Tensor:
    """Each term can underflow, and so can one of its factors."""
    sizes = sum((peak(size, step.result) for size in step.sizes), exact(2.0))
    return step.precision.working.tiny * terms * sizes


def _fan_in(op: Op) -> int:
    """At least the products in one entry of a layer's result. Adding a 0 loses nothing."""
    return _weights(op)[0] if isinstance(op, Weighted) else 0


_WEIGHTS: WeakKeyDictionary[Weighted, tuple[int, float]] = WeakKeyDictionary()


def _weights(op: Weighted) -> tuple[int, float]:
    """The most in one row that are not 0, and the largest."""
    if op not in _WEIGHTS:
        used = op.weight.tensor != 0
        if isinstance(op, Conv):
            used = (used.transpose(0, 1) if op.geometry.transposed else used).flatten(1)
        _WEIGHTS[op] = int(largest(used.sum(-1))), largest(op.weight.tensor.abs())
    return _WEIGHTS[op]


def _scales(op: Op) -> bool:
    return isinstance(op, BatchNorm) or (isinstance(op, Affine) and op.scale is not None)


@_rule.register
def _layer(op: Weighted, step: Step) -> Tensor:
    """With T = |W| |x| + |b|, the terms of one sign add up to at most (T + |y|) / 2. So does any partial sum.

    The sums lose gamma_(n+1) of that, and the products gamma_1 T. A narrower dtype rounds the result before
    and after the bias. Each weight is rounded once more where it was computed, or where a runtime may fold
    the next scale into it. A transposed convolution may round after each place of its kernel.
    """
    p, n, terms = step.precision, _fan_in(op), step.terms
    bias = _size(op.bias).reshape(-1, *[1] * (step.result.dim() - 3 if isinstance(op, Conv) else 0))
    lost = p.gamma(n + 1) / 2 * (terms + bias + step.result.minimum(terms + bias)) + p.gamma(1) * terms
    lost = lost + _flushed(step, n + n * _weights(op)[1])
    folded = any(_scales(reader.op) for reader in step.graph.consumers[step.node.output])
    roundings = 4 * folded + 2 * (torch.finfo(_float_type(op.weight)).eps < p.unit)
    if p.working is p:
        return (lost + roundings * p.unit * (terms + bias)).where(terms + bias <= p.largest, math.inf)
    if isinstance(op, Conv) and op.geometry.transposed:
        roundings += 2 * math.prod(op.weight.shape[2:])
    if roundings:
        lost = (
            lost
            + math.expm1(roundings * p.unit) * (terms + bias)
            + p.tiny * n * (1 + peak(step.sizes[0], lost))
        )
    lost = lost + p.unit * step.result + (p.rounding(step.result + bias) if op.bias else 0.0)
    return lost.where(terms + bias <= (p if roundings else p.working).largest, math.inf)


def _float_type(const: Const) -> torch.dtype:
    return const.tensor.dtype if const.tensor.is_floating_point() else torch.float64


def _joins_the_sum(step: Step, offset: Tensor) -> Tensor:
    """A runtime may start the sum of the layer before at this offset: gamma_n |offset|."""
    node: Node | None = step.node
    while node and isinstance(node.op, Diagonal | Copying) and len(node.inputs) == 1:
        node = step.graph.producers.get(node.inputs[0])
    if node and isinstance(node.op, Sparse):
        return _in_turn(step.precision, node.op) * offset
    return step.precision.gamma(_fan_in(node.op) if node else 0) * offset


@_rule.register
def _affine(op: Affine, step: Step) -> Tensor:
    """u (2 |s x| + |t| + |y|): the constants are rounded to the dtype, and so are the product and the sum."""
    p, (x,), scale = step.precision, step.sizes, op.slope.abs()
    lost = exact(0.0)
    if op.scale:
        lost = p.rounding(scale) * x + p.rounding(scale * x)
        # The model may divide by the reciprocal, which can underflow or overflow.
        share = scale * p.tiny
        lost = lost + scale * x * (share / (1 - share).clamp(min=0)).where(scale * p.largest >= 1, 1.0)
    if op.shift:
        lost = (
            lost + p.rounding(_size(op.shift)) + p.unit * step.result + _joins_the_sum(step, _size(op.shift))
        )
    return lost + _flushed(step, 1 + scale)


@_rule.register
def _batch_norm(op: BatchNorm, step: Step) -> Tensor:
    """6 u (|s| (|x| + |mean|) + |beta|), whether the mean is taken off before the scale s or after it."""
    p, slope = step.precision, op.slope.abs()
    offset = slope * _size(op.mean) + _size(op.beta)
    size = slope * step.sizes[0] + offset
    in_variance = p.tiny / (_size(op.var) + op.eps - p.tiny).clamp(min=0)
    lost = 6 * p.rounding(size) + in_variance * size + p.tiny * (step.sizes[0] + _size(op.mean) + slope)
    return lost + _joins_the_sum(step, offset)


@_rule.register
def _sum(op: Sum | MatMul, step: Step) -> Tensor:
    """gamma_(n+1) times the sum of the terms' sizes, and 2 u |y| for the result and any division."""
    p, shape = step.precision, step.node.inputs[0].shape
    n = count(shape, op.axes) if isinstance(op, Sum) else shape[-1]
    terms = step.terms if isinstance(op, Sum) else step.sizes[0] @ step.sizes[1]
    lost = p.gamma(n + 1) * terms + 2 * p.unit * step.result + _flushed(step, n)
    return lost.where(n * terms <= p.working.largest, math.inf)


@_rule.register
def _resample(op: Resample, step: Step) -> Tensor:
    """(gamma_(n+2) + 2 u for each axis) |W| |x|. A resize also rounds coordinates as large as its axes."""
    p, axes = step.precision, op.axes.values()
    n = math.prod(taps.index.shape[1] for taps in axes)
    places = sum(taps.size for taps in axes if taps.window is None)
    lost = (p.gamma(n + 2) + 2 * len(axes) * p.unit) * step.terms + _flushed(step, n)
    shifted = 8 * p.gamma(places) + 4 * p.unit * bool(places)
    lost = lost + shifted * peak(step.sizes[0], lost)
    return lost.where(n * step.terms <= p.working.largest, math.inf)


@_rule.register
def _sparse(op: Sparse, step: Step) -> Tensor:
    """gamma_(n+2) |W| |x|. A coordinate c is within 4 u c, and the weights' slopes add up to under 8.

    That also covers the rounding of the weights, and of terms that the matrix has merged.
    """
    p = step.precision
    lost = _in_turn(p, op) * step.terms + _flushed(step, op.terms)
    if op.reach:
        lost = lost + 32 * p.unit * (op.reach + op.terms) * peak(step.sizes[0], lost)
    return lost.where(op.terms * step.terms <= p.largest, math.inf)


@_rule.register
def _transforms(op: Fourier | Circulant, step: Step) -> Tensor:
    """An FFT of n points errs by at most 8 u log2(2 n) of its result's l2 length (Higham, theorem 24.2).

    A convolution takes two, and between them sums over its c channels, for gamma_(c+4) of the largest
    Frobenius norm of its symbol. This bounds the length of the whole error.
    """
    p, (x,) = step.precision, step.sizes
    if isinstance(op, Fourier):
        share = 8 * math.log2(2 * math.prod(op.size)) * p.unit
        gain, bias = op.scale * math.sqrt(2 * math.prod(op.size)), 0.0
    else:
        symbol = torch.fft.rfftn(op.weight.tensor.double(), dim=tuple(range(2, x.dim() - 1)))
        share = 16 * math.log2(2 * math.prod(x.shape[3:])) * p.unit + (x.shape[2] + 4) * p.unit
        gain = largest(length(symbol.abs(), (0, 1)))
        bias = largest(_size(op.bias)) * math.sqrt(step.node.output.size)
    size = peak(length(x.flatten(1), (1,)), step.result) * gain + bias
    fits = size * math.sqrt(x[0].numel()) / min(1.0, gain or 1.0) <= p.largest
    return (share * size + _flushed(step, x[0].numel() ** 2)).where(fits, math.inf)


@_rule.register
def _activation(op: Activation, step: Step) -> Tensor:
    """lib + u |y| for tanh and sigmoid, and 2 u |y| for straight pieces through 0 or up to a limit.

    Any other formula is within (lib + 2 u) (1 + |y| + (1 + |f'|) |x|), as its terms may cancel.
    """
    p, curve, (x,) = step.precision, op.curve, step.sizes
    if isinstance(curve, Compound):  # Only the nodes as they were written tell how it rounds.
        return exact(math.inf)
    if curve is activations.SIGMOID or curve is activations.TANH:
        return p.library + p.unit * step.result
    if curve.homogeneous or "lo" in curve.parameters:
        return 2 * p.unit * step.result + p.tiny * x
    if curve.parameters.get("exponent") in (2, -1, 0.5):
        return 2 * p.unit * step.result + step.push(torch.full_like(x, p.working.tiny))
    # A small beta stretches softplus, and torch's version jumps by 2e-9 / beta at its threshold.
    stretch = 1 / abs(float(curve.parameters.get("beta", math.inf)))
    jump = float(curve.parameters.get("jump", 2.1e-9 * stretch))
    return (p.library + 2 * p.unit) * (1 + stretch + step.result + x + step.push(x)) + jump


@_rule.register
def _exponentials(op: AlongAxes, step: Step) -> Tensor:
    """(gamma_n + lib + 4 u) (1 + |y|), and outside a softmax as much again of the peak that is taken off."""
    p, n = step.precision, count(step.node.inputs[0].shape, op.axes)
    size = 1 + step.result + (0.0 if isinstance(op, Softmax) else peak(step.sizes[0], step.result))
    return (p.gamma(n) + 2 * p.library + 4 * p.unit) * size


@_rule.register
def _root(op: Length | RootOfSquares, step: Step) -> Tensor:
    """No term is negative, so (gamma_n + 4 u) |y|, and the root of what the squares lose to underflow."""
    p, n = step.precision, sum(value.size for value in step.node.inputs)
    lost = (p.gamma(n + 1) + 4 * p.unit) * step.result + math.sqrt(p.tiny)
    lost = lost + step.push(*(torch.full_like(size, math.sqrt(p.tiny)) for size in step.sizes))
    widest = sum((peak(size, step.result) for size in step.sizes), step.result)
    return lost.where(widest.square() <= p.largest, math.inf)


@_rule.register
def _distance(op: Distance, step: Step) -> Tensor:
    """The square is within e = gamma_(2n+4) of its terms' sizes, so the root within sqrt(e), and e / y."""
    p, n = step.precision, count(step.node.inputs[0].shape, op.axes)
    terms = op.terms(step.result)
    square = (p.gamma(2 * n + 4) + 4 * p.unit) * terms + 4 * n * p.tiny
    least = length(step.boxes[0].least_magnitude, (-1,))
    return (_root(op, step) + square.sqrt().fmin(square / least)).where(terms <= p.largest, math.inf)


@_rule.register
def _power_root(op: PowerLength, step: Step) -> Tensor:
    """The sum of powers is within gamma_n + lib of itself, and loses n tiny to underflow.

    The root adds lib, and rounding p and 1 / p moves y by 2 u |log y| of itself.
    """
    p, n = step.precision, count(step.node.inputs[0].shape, op.axes)
    share = p.gamma(n + 1) + 2 * p.library + 4 * p.unit * (1 - math.log(p.working.tiny))
    lost = share * step.result + ((n + 1) * p.tiny) ** (1 / op.order)
    return lost.where(step.result**op.order <= p.largest, math.inf)


@_rule.register
def _normalization(op: Normalizing, step: Step) -> Tensor:
    """With k the size of x over the divisor, the mean costs (gamma_n + 4 u) k in each entry.

    The divisor has the relative error d = (gamma_n + 4 u) (1 + k) + 2 gamma_n k^2, where the last term is
    for a variance computed as mean(x^2) - mean(x)^2. For d <= 1/8 the result is within 2 d |y| more.
    """
    p, n = step.precision, count(step.node.inputs[0].shape, op.axes)
    batched, site = step.batched
    assert isinstance(batched, Normalizing)
    divisor, whole = batched.least_divisor(site), length(step.sizes[0], batched.axes)
    is_centred = not isinstance(op, UnitLength) and getattr(op, "centred", True)
    k = whole / divisor / math.sqrt(n) if is_centred else exact(0.0)
    share = p.gamma(n + 2) + 4 * p.unit
    d = share * (1 + k) + 2 * p.gamma(n + 2) * k.square() + (n + 1) * p.tiny / divisor.square()
    fits = (d <= 1 / 8) & (whole.square() <= p.largest)
    return (2 * share * k + 2 * d * step.result).where(fits, math.inf)
