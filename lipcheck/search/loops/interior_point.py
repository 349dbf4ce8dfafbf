"""Solves a `Programme` by a primal-dual method: the HKM direction, with Mehrotra's corrector.

Only the dual matrix X starts infeasible. So every iterate is a multiplier, and a clock can end the run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from lipcheck import budget, deadline
from lipcheck.ops.implicit.monotone import whitened
from lipcheck.search.loops.programme import Programme

_GAP, _LEAST_MARGIN = 2e-4, 1e-6
_WIDEST = 1e8
"""A neuron that no input reaches would take any multiplier, so each pays beyond so many times its start."""
_SHORTENING, _MOST_SHORTENINGS, _TO_THE_BOUNDARY = 0.8, 60, 0.9


def feasible(programme: Programme, work: float) -> Tensor | None:
    """A multiplier whose M is positive definite, which is M + r I >= I for an r below 1."""
    count = programme.p.shape[1]
    margin = Programme(programme.p[..., :count], programme.q[..., :count], torch.eye(count).double(), 0)
    point = torch.ones(count + 1, dtype=torch.float64)
    point[-1] = 2 + _top(-margin.linear_part(point))
    if not 1 - _LEAST_MARGIN < point[-1] < math.inf:
        return point[:-1] if point[-1] < 1 else None
    point[-1] *= 2
    steps = max(budget.LOOP_FEWEST_STEPS, int(work / margin.step_work))
    return next((found[:-1] for found in _path(margin, point, steps, 1 / _WIDEST) if found[-1] < 0.5), None)


def tuned(programme: Programme, start: Tensor, work: float) -> Tensor:
    """From a feasible direction. The result is scaled so that C'C + N U U' N' <= g M with the least g."""
    count, point = programme.first_input, torch.cat([start, start.new_zeros(1)])
    matrix = programme.linear_part(point)
    scale = 2 * _top(whitened(matrix[:, :count, :count], programme.cost[:count, :count]))
    point, matrix = scale * point, scale * matrix - programme.cost
    lower, failed = cholesky_ex(matrix[:, :count, :count])
    crossed = solve_triangular(lower, matrix[:, :count, count:], upper=False)
    point[-1] = _top(crossed.mH @ crossed - matrix[:, count:, count:])
    if failed.any() or not 0 < point[-1] < math.inf:
        return start
    steps, inside = int(work / programme.step_work), torch.cat([point[:-1], 2 * point[-1:]])
    path = _path(programme, inside, steps * (steps >= budget.LOOP_FEWEST_STEPS), _GAP)
    best = min([point, *path], key=lambda each: each[-1].item())
    return best[:-1] / best[-1].sqrt()


def _top(matrices: Tensor) -> float:
    is_usable = matrices.isfinite().all() and matrices.numel()
    return torch.linalg.eigvalsh(matrices).max().item() if is_usable else math.nan


@dataclass(frozen=True)
class _Cone:
    """Z with L, or X with the duals of L > 0, or a move of either."""

    matrix: Tensor
    vector: Tensor

    def along(self, move: _Cone, length: float) -> _Cone:
        return _Cone(self.matrix + length * move.matrix, self.vector + length * move.vector)

    def dot(self, other: _Cone) -> float:
        return ((self.matrix * other.matrix.conj()).real.sum() + self.vector @ other.vector).item()

    def room(self, move: _Cone) -> float:
        """A length that stays well inside, and is at most 1."""
        shrinking = (-move.vector / self.vector).max().item()
        first = 1 / max(shrinking * (1 + 1e-9), _TO_THE_BOUNDARY)
        lengths = (first * _SHORTENING**turn for turn in range(_MOST_SHORTENINGS))
        inside = (each for each in lengths if not cholesky_ex(self.matrix + each * move.matrix)[1].any())
        return _TO_THE_BOUNDARY * next(inside, 0.0)


@dataclass(frozen=True)
class _Newton:
    """The linear system of one step."""

    programme: Programme
    prices: Tensor
    slack: _Cone
    dual: _Cone
    inverse: Tensor

    def moves(self) -> tuple[Tensor, _Cone, _Cone]:
        """Of the point, the slack and the dual. The predictor's progress sets the corrector's aim."""
        slack, dual = self.slack, self.dual
        system = self.programme.schur_complement(dual.matrix, self.inverse)
        system.diagonal()[:-1] += dual.vector / slack.vector
        scales = system.diagonal().rsqrt()
        factor = cholesky_ex(system * scales * scales[:, None] + 1e-13 * torch.eye(len(system)))[0]
        factor = factor / scales[:, None]
        _, of_slack, of_dual = self._towards(_Cone(0 * self.inverse, 0 * dual.vector), factor)
        reached = slack.along(of_slack, slack.room(of_slack)).dot(dual.along(of_dual, dual.room(of_dual)))
        aim = reached**2 / slack.dot(dual) / _order(self.programme)
        matrix = aim * self.inverse - of_dual.matrix @ of_slack.matrix @ self.inverse
        return self._towards(_Cone(matrix, (aim - of_dual.vector * of_slack.vector) / slack.vector), factor)

    def _towards(self, aim: _Cone, factor: Tensor) -> tuple[Tensor, _Cone, _Cone]:
        right = self.programme.pairings(aim.matrix) - self.prices
        right[:-1] += aim.vector
        move, dual = torch.cholesky_solve(right[:, None], factor)[:, 0], self.dual
        of_slack = _Cone(self.programme.linear_part(move), move[:-1])
        matrix = aim.matrix - dual.matrix - dual.matrix @ of_slack.matrix @ self.inverse
        vector = aim.vector - dual.vector * (1 + move[:-1] / self.slack.vector)
        return move, of_slack, _Cone((matrix + matrix.mH) / 2, vector)


def _order(programme: Programme) -> int:
    frequencies, neurons, columns = programme.p.shape
    return frequencies * columns + neurons


def _path(programme: Programme, point: Tensor, steps: int, gap: float) -> Iterator[Tensor]:
    """Each point is strictly feasible. It ends once r is within `gap` of its least, relatively."""
    centre, steps = point[-1].item() / _order(programme), min(steps, budget.LOOP_STEPS)
    prices = torch.cat([centre / (_WIDEST * point[:-1]), point.new_ones(1)])
    dual, infeasibility = None, 1.0
    for _ in deadline.paced(steps, fewest=min(steps, int(budget.LOOP_SURE_WORK / programme.step_work))):
        slack = _Cone(programme.linear_part(point) - programme.cost, point[:-1])
        lower, failed = cholesky_ex(slack.matrix)
        if failed.any() or not point.isfinite().all():
            return
        inverse = torch.cholesky_inverse(lower)
        dual = dual or _Cone(centre * inverse, centre / slack.vector)
        if max(slack.dot(dual) / abs(point[-1].item()), infeasibility) < gap:
            return
        move, of_slack, of_dual = _Newton(programme, prices, slack, dual, inverse).moves()
        length, dual_length = slack.room(of_slack), dual.room(of_dual)
        if not (length and move.isfinite().all()):
            return
        point, dual = point + length * move, dual.along(of_dual, dual_length)
        infeasibility *= 1 - dual_length
        yield point
