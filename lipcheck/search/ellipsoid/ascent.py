"""Finds good choices from the dual side, with vectors alone. Nothing here needs to be right.

A few difference vectors run through the plan together. Wherever a step allows any vector of a given length,
they turn towards the gradient of the result. This climbs the dual of the semidefinite program that the best
choices solve. At the top, coordinates with length n and a share s of the result have the ball n^2 / s.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Value
from lipcheck.proof.ellipsoid.spaces import Space
from lipcheck.proof.ellipsoid.steps import (
    Combine,
    Enclose,
    Map,
    Plan,
    Pool,
    Project,
    Rescale,
    Share,
)
from lipcheck.search.ellipsoid.linear import LOG_ZERO, Carrier, LogScaled, cast, log_of, spread_rows
from lipcheck.search.ellipsoid.multipliers import Choice, Recipe

_NEGLIGIBLE = 1e-12


def _lengths(vectors: Tensor, groups: Tensor | None) -> Tensor:
    """For vectors (frequency, coordinate, column), the length of each coordinate or group of them."""
    squares = (
        (torch.view_as_real(vectors).flatten(2) if vectors.is_complex() else vectors).square().sum(0).sum(1)
    )
    if groups is not None:
        squares = squares.new_zeros(int(groups.max()) + 1).index_add(0, groups, squares)
    return (squares + torch.finfo(squares.dtype).tiny ** 0.8).sqrt()


class _Heading:
    """Vectors of length 1 in each group.

    Some of the noise that they start from is stirred into every turn. That keeps all directions alive, and so
    keeps the balls clear of X in those that the result hardly depends on.
    """

    def __init__(self, noise: Tensor, groups: Tensor | None) -> None:
        self.groups = groups
        self.unit = self.noise = self.scaled(noise, 1 / _lengths(noise, groups))

    def scaled(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        return vectors * (lengths if self.groups is None else lengths[self.groups])[:, None]

    def turn(self, gradient: Tensor, stir: float) -> Tensor:
        slopes = _lengths(gradient, self.groups)
        ahead = self.scaled(gradient, (1 + budget.ELLIPSOID_OVERSHOOT) / slopes)
        ahead.sub_(self.unit, alpha=budget.ELLIPSOID_OVERSHOOT).add_(self.noise, alpha=stir)
        self.unit = self.scaled(ahead, 1 / _lengths(ahead, self.groups))
        return slopes


class _Follow(torch.autograd.Function):
    """Vectors of given lengths along a heading. The backward pass turns it before it goes on."""

    @staticmethod
    def forward(ctx: Any, lengths: Tensor, heading: _Heading, stir: float) -> Tensor:
        ctx.heading, ctx.stir = heading, stir
        return heading.scaled(heading.unit, lengths)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.heading.turn(grads[0], ctx.stir), None, None


@dataclass(frozen=True)
class _LogLengths:
    """The length of each group, and fixed factors on the entries. Both are logarithms, and broadcast."""

    lengths: Tensor
    factors: Tensor

    @property
    def groups(self) -> Tensor:
        return torch.arange(self.lengths.numel()).reshape(self.lengths.shape)

    def total(self) -> Tensor:
        groups, factors = (x.flatten() for x in torch.broadcast_tensors(self.groups, self.factors))
        largest = factors.new_zeros(self.lengths.numel()).scatter_reduce(
            0, groups, factors, "amax", include_self=False
        )
        return _log_hypot(self.lengths.flatten() + largest)


def _log_hypot(logs: Tensor) -> Tensor:
    return (2 * logs.flatten()).logsumexp(0) / 2


class Ascent:
    """The joint is (frequency, coordinate, column), kept near 1 beside the logarithm of its scale."""

    def __init__(self, plan: Plan, columns: int, like: Tensor) -> None:
        self.plan, self.columns, self.like = plan, columns, like
        self.carriers = {step: Carrier(step, like) for step in plan.steps if isinstance(step, Map)}
        self.headings: dict[object, _Heading] = {}
        self.random = torch.Generator().manual_seed(0)

    @torch.enable_grad()
    def climb(self, stir: float) -> float:
        """One pass each way. Returns the logarithm of a figure that the plan's bound cannot go below."""
        self.start = start = torch.zeros((), dtype=torch.float64, requires_grad=True)
        self.stir, inputs = stir, torch.zeros(len(self.plan.inputs), dtype=torch.long)
        heading = self.headings.setdefault(None, _Heading(start.new_ones(1, len(inputs), 1), inputs))
        lengths = log_of(_Follow.apply(start.exp()[None], heading, stir).flatten().abs())
        self.balls = {
            x: _LogLengths(n, start.new_zeros(())) for x, n in zip(self.plan.inputs, lengths, strict=True)
        }
        self.joint, self.scale = self.like, 0.0
        self.marks: dict[Enclose | Share, tuple[Tensor, Tensor]] = {}
        for step in self.plan.steps:
            match step:
                case Map():
                    self._map(step)
                case Pool():
                    weights = cast(step.weights.sqrt(), self.like)
                    self.joint = torch.tensordot(weights, self.joint.real, 1)[None]
                case Enclose():
                    self._enclose(step)
                case Share():
                    ball = self.balls[step.ball]
                    self.marks[step] = kept, given = ball.lengths.clone(), ball.lengths.clone()
                    self.balls |= {
                        step.ball: _LogLengths(kept, ball.factors),
                        step.into: _LogLengths(given, ball.factors),
                    }
                case Rescale():
                    ball = self.balls.pop(step.ball)
                    self.balls[step.into] = _LogLengths(ball.lengths, ball.factors + log_of(step.factors))
                case Combine():
                    self._combine(step)
                case Project():
                    images = cast(spread_rows(step.directions), self.like) @ self.joint[0]
                    nuclear_norm = torch.linalg.svdvals(images.nan_to_num(0.0, 0.0, 0.0)).sum()
                    self._keep(step.into, log_of(nuclear_norm) + self.scale)
        result = self.balls[self.plan.result].lengths
        marked = [tensor for pair in self.marks.values() for tensor in pair]
        slopes = torch.autograd.grad(result, [start, *marked], materialize_grads=True)[1:]
        self.slopes = dict(zip(self.marks, zip(slopes[::2], slopes[1::2], strict=True), strict=True))
        return result.item()

    @torch.no_grad()
    def choices(self, least_headroom: float) -> Recipe:
        """As of the last pass."""
        return {
            step: _enclosing_choice(step, *self.marks[step], *slopes, least_headroom)
            if isinstance(step, Enclose)
            else Choice((slopes[0].sum() / slopes[1].sum()).nan_to_num(1.0).clamp(1e-9, 1e9).item())
            for step, slopes in self.slopes.items()
        }

    def _keep(self, value: Value, lengths: Tensor) -> None:
        self.balls[value] = _LogLengths(lengths, lengths.new_zeros(()))

    def _follow(self, key: object, lengths: Tensor, space: Space, groups: Tensor | None = None) -> Tensor:
        if key not in self.headings:
            shape = (space.frequency_count, len(lengths if groups is None else groups), self.columns)
            dtype = torch.complex128 if space.rank else torch.float64
            noise = cast(torch.randn(shape, dtype=dtype, generator=self.random), self.like)
            self.headings[key] = _Heading(noise, None if groups is None else groups.to(noise.device))
        return _Follow.apply(lengths, self.headings[key], self.stir)

    def _map(self, step: Map) -> None:
        sources: dict[Value | None, LogScaled] = {key: self._admitted(step, key) for key in step.balls}
        if step.held:
            sources[None] = self.joint, self.scale
        joint, scale = self.carriers[step].push(sources)
        peak = joint.detach().real.abs().max().item() or 1.0
        self.joint, self.scale = joint * (1 / peak), scale + math.log(peak)

    def _admitted(self, step: Map, value: Value) -> LogScaled:
        ball, space = self.balls.pop(value), step.space
        lengths, groups = ball.lengths.flatten(), space.largest(ball.groups, value)
        if not groups.equal(-space.largest(-ball.groups, value)):
            lengths, groups = _log_hypot(lengths)[None], torch.zeros_like(groups)
        factors = space.largest(ball.factors, value)
        longest, largest = lengths.max().item(), factors.max().item()
        vectors = self._follow((step, value), cast((lengths - longest).exp(), self.like), space, groups)
        return vectors * cast((factors - largest).exp(), self.like)[:, None], longest + largest

    def _enclose(self, step: Enclose) -> None:
        joint, count = self.joint, len(step.groups)
        enclosed = joint[:, :count]
        lengths = _lengths(enclosed, step.groups.to(joint.device) if step.into else None)
        self.marks[step], self.joint = (joint, lengths), joint[:, count:]
        if step.into:
            self._keep(step.into, log_of(lengths).reshape(step.shape) + self.scale)
        elif step.centre is not None and step.radius is not None:
            noise = self._follow(step, lengths * cast(step.radius, self.like), step.space)
            self.joint = torch.cat([enclosed * cast(step.centre, self.like)[:, None] + noise, self.joint], 1)

    def _combine(self, step: Combine) -> None:
        terms = [self.start + LOG_ZERO * len(self.plan.steps)]
        for ball, gain in zip(step.balls, step.gains, strict=True):
            terms.append(self.balls.pop(ball).total() + (float(gain.ln()) if gain else LOG_ZERO))
        logs = torch.stack(terms)
        self._keep(step.into, _log_hypot(logs) if step.orthogonal else logs.logsumexp(0))


def _enclosing_choice(
    step: Enclose, joint: Tensor, lengths: Tensor, by_joint: Tensor, by_lengths: Tensor, least_headroom: float
) -> Choice:
    """At the top X g = v, for the vectors v and the gradient g. So g' X g / g' v says how far X has grown."""
    lengths, uncertain = lengths.double().cpu(), step.uncertainty > 0
    squares, shares = lengths.square(), lengths * by_lengths.double().cpu()
    if not shares.any():
        return Choice(1 / step.uncertainty.max().item())
    balls = (squares + _NEGLIGIBLE * squares.mean()) / (shares + _NEGLIGIBLE * shares.mean())
    log_weights = -(balls * step.uncertainty).log()
    log_weights = log_weights.where(uncertain, log_weights[uncertain].min())
    if step.first_kept == step.width:
        return Choice(1.0, log_weights)
    dual = (
        by_joint * (balls[uncertain].min() / (by_joint.conj() * joint).real.sum().item()).abs().sqrt().item()
    )
    return Choice(least_headroom, log_weights, dual)
