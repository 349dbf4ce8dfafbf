"""The recursion: one pass over a plan, for the proof, for tuning and for training.

A `Policy` supplies the matrices and the free numbers, and says which way to round. Outward, the pass is in
float64 and allows for its own rounding. To nearest, it proves nothing and keeps gradients.

One lemma covers the rounding. If a Hermitian error E of order n has |E_ij| <= e a_i a_j, then
E <= e n diag(a^2). Tensors are kept near 1 beside a `Decimal` scale, and a floor covers underflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, partial

import torch
from torch import Tensor

from lipcheck.graph import Unproved, Value
from lipcheck.proof.ellipsoid.pullback import matmul
from lipcheck.proof.ellipsoid.spaces import Space
from lipcheck.proof.ellipsoid.steps import Columns, Combine, Enclose, Map, Plan, Pool, Project, Rescale, Share
from lipcheck.rounding import Number, error_of, float_above, ratio, times
from lipcheck.spectral.cholesky import CHUNK_ENTRIES

FLOOR = 1e-100
_ALL = slice(None)


@dataclass(frozen=True)
class Block:
    """scale * tensor. The joint is (frequency, n, n); a ball is its diagonal, and broadcasts to its value."""

    tensor: Tensor
    scale: Decimal

    @property
    def peak(self) -> Decimal:
        return times(self.scale, finite(self.tensor.max().item()))

    @property
    def mean_log(self) -> Tensor:
        """The mean logarithm of its entries, which is what searches and training lower."""
        return self.tensor.double().log().mean() + float((self.scale or Decimal(FLOOR)).ln())


Blocks = dict[Value | None, Block]
"""Each ball by its tensor, and the joint under None."""

Grow = Callable[[Tensor, Tensor], tuple[Tensor | float, Tensor]]
"""From K and some rows P: a level s above K, and P' (s I - K)^-1 P."""


@dataclass(frozen=True)
class Matrix:
    """The T of a `Map`. For each source it is `peaks` times `columns`, which take a span of the fibres."""

    peaks: dict[Value | None, float]
    columns: Callable[[slice], Columns]
    sizes: Columns = field(default_factory=dict)
    """`Map.sizes` over `peaks`, to round outward."""


class Policy:
    """What differs between the uses of the pass."""

    def __init__(self, like: Tensor, *, outward: bool) -> None:
        self.like, self.outward = like, outward

    @cached_property
    def floor(self) -> float:
        """Its square does not underflow."""
        return max(FLOOR, math.sqrt(torch.finfo(self.like.dtype).tiny))

    def matrix(self, step: Map) -> Matrix:
        raise NotImplementedError

    def multiplier(self, step: Enclose, joint: Block) -> tuple[Tensor, Grow]:
        """D is s / roots^2. Gives the free entries of `roots`, and what finds s for K = roots X_zz roots."""
        raise NotImplementedError

    def ratio(self, step: Share) -> Tensor:
        raise NotImplementedError

    def take(self, blocks: Blocks, key: Value | None) -> Block:
        """A block serves one reader. A second needs a `Share`."""
        return blocks.pop(key)

    def largest(self, entries: Tensor) -> Tensor:
        return entries.amax()

    def largest_term(self, terms: Tensor) -> Tensor:
        return self.largest(terms)

    def everywhere(self, space: Space, joint: Tensor) -> Tensor:
        """The joint at each fibre. One that is the same at all may come as one matrix."""
        return joint.expand(space.fibre_count, -1, -1)


def interpret(plan: Plan, policy: Policy) -> Block:
    """The plan's result, which is the bound squared. Raises Unproved."""
    blocks: Blocks = {value: Block(policy.like.new_ones(()), Decimal(1)) for value in plan.inputs}
    take = partial(policy.take, blocks)
    for step in plan.steps:
        match step:
            case Map():
                sources = (*step.balls, None) if step.held else step.balls
                blocks[None] = _mapped(step, {key: take(key) for key in sources}, policy)
            case Pool():
                blocks[None] = _pooled(step, take(None), policy)
            case Enclose():
                blocks |= _enclosed(step, take(None), policy)
            case Share():
                t, ball = policy.ratio(step), take(step.ball)
                for value, factor in ((step.ball, 1 + 1 / t), (step.into, 1 + t)):
                    blocks[value] = _ball(ball.tensor * factor.to(ball.tensor), ball.scale, policy)
            case Rescale():
                ball, peak = take(step.ball), finite(step.factors.max().item()) or 1.0
                squares = (step.factors / peak).square().to(ball.tensor)
                blocks[step.into] = _ball(ball.tensor * squares, times(ball.scale, peak, peak), policy)
            case Combine():
                blocks[step.into] = _combined(step, [take(ball) for ball in step.balls], policy)
            case Project():
                blocks[step.into] = _projected(step, take(None), policy)
    return blocks[plan.result]


def finite(number: float, least: float = 0.0) -> float:
    if not least <= number < math.inf:
        raise Unproved
    return number


def enclosure_error(step: Enclose) -> float:
    return error_of(4 * len(step.groups) + 16) * (len(step.groups) + step.width)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).real


def _spans(count: int, entries: int, policy: Policy) -> list[slice]:
    """A proof works on a few frequencies at a time, to save memory. Autograd would keep them all anyway."""
    length = max(1, CHUNK_ENTRIES // entries)
    return [slice(first, first + length) for first in range(0, count, length)] if policy.outward else [_ALL]


def _at(tensor: Tensor, span: slice) -> Tensor:
    return tensor if span is _ALL else tensor[span]


def _widened(span: slice, factor: int) -> slice:
    return span if span is _ALL else slice(span.start * factor, span.stop * factor)


def _stored(piece: Tensor, whole: Tensor, span: slice, policy: Policy) -> Tensor:
    """The whole, once it has this piece. A proof's is exactly Hermitian."""
    if not policy.outward:
        return piece
    whole[span] = (piece + piece.mH) / 2
    return whole


def _inflate(joint: Tensor, error: float, policy: Policy, floor: float = FLOOR) -> None:
    if policy.outward:
        _diagonal(joint).mul_(1 + error).add_(floor)


def _weights(units: Iterable[Number]) -> tuple[Decimal, list[float]]:
    """The largest, and at least each one's share of it."""
    scale = Decimal(max(units := list(units), default=0))
    if not scale.is_finite():
        raise Unproved
    return scale, [float_above(ratio(unit, scale or 1)) for unit in units]


def _ball(tensor: Tensor, scale: Decimal, policy: Policy, roundings: int = 4) -> Block:
    """At least scale * tensor, for positive entries with that many roundings behind them."""
    top = finite(tensor.max().item()) + policy.floor
    return Block(tensor * ((1 + error_of(roundings + 2)) / top) + policy.floor, times(scale, top))


def _combined(step: Combine, balls: Sequence[Block], policy: Policy) -> Block:
    """|dy|^2 <= the sum of gain^2 max(D), or the largest term if the inputs add as squares."""
    if len(balls) == 1:
        return Block(policy.largest(balls[0].tensor), times(balls[0].scale, *step.gains, *step.gains))
    scale, weights = _weights(times(g, g, ball.scale) for g, ball in zip(step.gains, balls, strict=True))
    terms = [policy.largest(ball.tensor) * weight for ball, weight in zip(balls, weights, strict=True)]
    stack = torch.stack(terms or [policy.like.new_ones(())])
    total = policy.largest_term(stack) if step.orthogonal else stack.sum()
    return _ball(total, scale, policy, len(terms))


def _mapped(step: Map, sources: Blocks, policy: Policy) -> Block:
    """T v (T v)' <= the sum of T X T' over the sources."""
    space, matrix = step.space, policy.matrix(step)
    held = {key: space.largest(block.tensor, key) if key else block.tensor for key, block in sources.items()}
    if step.leaving:
        held[None] = policy.everywhere(step.leaving, held[None])
    scale, shares = _weights(times(x.scale, *[matrix.peaks[key]] * 2) for key, x in sources.items())
    weights = dict(zip(sources, shares, strict=True))

    aliases, widest = math.prod(space.aliases), max(step.width, *(x.shape[-1] for x in held.values()))
    folded, joint = aliases // math.prod(step.stride), policy.like
    if policy.outward:
        dtype = torch.complex128 if space.rank else torch.float64
        joint = joint.new_zeros(space.fibre_count * folded, step.width, step.width, dtype=dtype)
    for fibres in _spans(space.fibre_count, widest**2 * aliases, policy):
        images = []
        for key, columns in matrix.columns(fibres).items():
            x = held[key] if key or step.leaving else _at(held[key], _widened(fibres, aliases))
            image = _image(columns, x, summed=bool(step.leaving))
            images.append(image if weights[key] == 1 else image * weights[key])
        piece = sum(images[1:], images[0])
        # A result that is the same at every frequency comes as one matrix, which is its own average.
        piece = space.folded(piece, step.stride) if len(piece) > 1 else piece
        joint = _stored(piece, joint, _widened(fibres, folded), policy)

    if policy.outward:
        # Entry (i, j) errs by a few roundings of reach_i reach_j.
        terms = sum(x.shape[-1] for x in held.values()) * (step.leaving.fibre_count if step.leaving else 1)
        error = error_of(2 * step.roundings + 8 * terms + math.prod(step.stride) + 16) * step.width
        squares = (weights[key] * _reach_squared(step, matrix.sizes[key], x) for key, x in held.items())
        _diagonal(joint).add_(sum(squares) * error)
    factor = 1 / (finite(_diagonal(joint.detach()).max().item()) + policy.floor)
    _diagonal(joint.mul_(factor)).add_(policy.floor)
    return Block(joint, ratio(scale or FLOOR, factor))


def _image(columns: Tensor, x: Tensor, *, summed: bool) -> Tensor:
    """T X T' for the diagonal of a ball, or for the old joint, whose frequencies may be `summed`."""
    if x.dim() == 1:
        return (columns * x) @ columns.mH
    if summed:
        return torch.tensordot(matmul(columns, x), columns.conj(), ([0, 2], [0, 2])).real[None]
    return matmul(matmul(columns, x), columns.mH)


def _reach_squared(step: Map, sizes: Tensor, x: Tensor) -> Tensor:
    """|X_ij| <= sqrt(X_ii X_jj), so the terms behind entry (i, j) add up to at most reach_i reach_j."""
    if x.dim() == 1:
        return sizes.square() @ x + FLOOR * x.max()
    reaches = (_diagonal(x).sqrt() @ sizes.T).square()
    return (reaches.sum(0) if step.leaving else reaches.amax(0)) + FLOOR * _diagonal(x).max()


def _enclosed(step: Enclose, joint: Block, policy: Policy) -> Blocks:
    """(z, v) fits in diag(D, X + X_.z (D - X_zz)^-1 X_z.), where D = level / roots^2 lies above X_zz.

    An activation then makes z into centre z + radius w, where radius w has the ball radius^2 D.
    """
    free, grow = policy.multiplier(step, joint)
    roots, error = (free[step.groups] if step.into else free).to(policy.like), enclosure_error(step)
    count, first, blocks = len(roots), step.first_kept, Blocks()
    kept = joint.tensor[:, first:, first:]
    for span in _spans(len(kept), step.width**2, policy):
        rows = roots[:, None] * _at(joint.tensor, span)[:, :count]
        level, growth = grow(rows[..., :count] * roots, rows[..., first:])
        kept = _stored(_at(kept, span) + growth, kept, span, policy)
    _inflate(kept, error, policy)
    if step.radius is not None:
        radius, scales, floor = step.radius.to(free), step.scales.to(roots), FLOOR
        noise = (radius / free.where(radius > 0, 1.0)).square() * (level * (1 + error))
        if policy.outward:
            floor *= max(1.0, _diagonal(kept).max().item())
        _diagonal(kept.mul_(scales[:, None] * scales))[:, :count].add_(noise.to(roots))
        _inflate(kept, error, policy, floor)
    if step.into:
        blocks[step.into] = _ball((level / free.square()).reshape(step.shape).to(roots), joint.scale, policy)
    if kept.numel():
        blocks[None] = Block(kept, joint.scale)
    return blocks


def _pooled(step: Pool, joint: Block, policy: Policy) -> Block:
    """X becomes its sum over frequencies, each weighted by the squared response of the sum."""
    assert step.space.torus
    weights = step.weights
    if policy.outward:
        # A response errs by a few roundings of its largest possible value, and so does its square.
        slack = error_of(8 * sum(step.size) + 64 * step.space.rank + 8)
        weights = weights + slack * (math.prod(step.size) / step.divisor) ** 2 * step.space.torus.shares()
    pooled = torch.tensordot(weights.to(policy.like), policy.everywhere(step.space, joint.tensor).real, 1)[
        None
    ]
    pooled = _stored(pooled, pooled, _ALL, policy)
    _inflate(pooled, error_of(len(weights) + 4) * pooled.shape[-1], policy)
    return Block(pooled, joint.scale)


def _projected(step: Project, joint: Block, policy: Policy) -> Block:
    """(d . v)^2 <= d' X d."""
    matrix, peak = joint.tensor[0].double(), finite(step.directions.abs().max().item()) or 1.0
    rows = step.directions.to(matrix) / peak
    squares = (rows @ matrix * rows).sum(1).clamp(min=0)
    if policy.outward:
        squares += (rows.abs() @ matrix.diagonal().sqrt()).square() * error_of(2 * len(matrix) + 8)
    squares = squares + policy.floor * max(1.0, matrix.max().item())
    finite(squares.sum().item())
    return Block(squares, times(joint.scale, peak, peak))
