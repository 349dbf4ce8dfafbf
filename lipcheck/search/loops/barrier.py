"""Newton's method on the barrier of a semidefinite programme in which each neuron has one variable.

    minimise r, with Z = P'LQ + Q'LP + r E - C'C positive definite and the diagonal L positive.

The columns are the neurons and then the inputs, and E picks the inputs. Each neuron's matrix has rank 2, so
the Hessian is a few entrywise products, and a step costs what a factorisation of Z does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck import budget, deadline

_SHRINKING, _CENTRED, _GAP = 8.0, 2.0, 2e-4
_FIRST_GAP, _LEAST_GAP = 1.0, 1e-9
_WIDEST = 1e8
"""A neuron that no input reaches would take any multiplier, so each pays beyond so many times its start."""


@dataclass(frozen=True, eq=False)
class Programme:
    """`p` and `q` are (frequency, neuron, column), and `cost` is C'C."""

    p: Tensor
    q: Tensor
    cost: Tensor
    first_input: int

    @staticmethod
    def of(feedback: Tensor, inward: Tensor, outward: Tensor, lo: Tensor, hi: Tensor) -> Programme:
        """v = feedback w + inward x, and y = outward (w, x). Directions of x that nothing reads go."""
        count = len(lo)
        read = torch.cat([inward, outward[:, count:][outward[:, count:].any(1)]])
        basis = torch.linalg.qr(read.T).Q if read.shape[1] > len(read) else torch.eye(read.shape[1]).to(read)
        totals = torch.cat([feedback, (inward @ basis).to(feedback).expand(len(feedback), -1, -1)], 2)
        outputs = torch.cat([outward[:, :count], outward[:, count:] @ basis], 1)
        own = torch.eye(*totals.shape[1:]).to(totals)
        return Programme(own - lo[:, None] * totals, own - hi[:, None] * totals, outputs.T @ outputs, count)

    @property
    def step_work(self) -> float:
        return step_work(*self.p.shape) * (4 if self.p.is_complex() else 1)

    def matrix(self, multiplier: Tensor, r: float) -> Tensor:
        mixed = self.p.mH @ (multiplier[:, None] * self.q)
        matrix = mixed + mixed.mH - self.cost
        matrix.diagonal(0, 1, 2)[:, self.first_input :] += r
        return matrix


def step_work(frequencies: int, neurons: int, columns: int) -> float:
    return (
        frequencies * columns * (3 * neurons * (neurons + columns) + columns**2 / 2) + budget.LOOP_STEP_WORK
    )


def feasible(programme: Programme, work: float) -> Tensor | None:
    """A multiplier whose M is positive definite, which is M + r I >= I for an r below 1."""
    count = programme.p.shape[1]
    p, q = programme.p[..., :count], programme.q[..., :count]
    margin = Programme(p, q, torch.eye(count, dtype=torch.float64), 0)
    multiplier = torch.ones(count, dtype=torch.float64)
    r = _top(-margin.matrix(multiplier, 0.0))
    if r < 1 - _LEAST_GAP or not math.isfinite(r):
        return multiplier if r < 1 else None
    steps = min(budget.LOOP_STEPS, max(budget.LOOP_FEWEST_STEPS, int(work / margin.step_work)))
    return next((found for found, r in _path(margin, multiplier, 2 * r, steps, _LEAST_GAP) if r < 0.5), None)


def tuned(programme: Programme, start: Tensor, work: float) -> Tensor:
    """From a feasible direction. The result is scaled so that C'C + N U U' N' <= g M with the least g."""
    count = programme.first_input
    margin = replace(programme, cost=0 * programme.cost).matrix(start, 0.0)[:, :count, :count]
    multiplier = 2 * start * _top(_between(margin, programme.cost[:count, :count]))
    matrix = programme.matrix(multiplier, 0.0)
    lower, failed = torch.linalg.cholesky_ex(matrix[:, :count, :count])
    crossed = torch.linalg.solve_triangular(lower, matrix[:, :count, count:], upper=False)
    r = _top(crossed.mH @ crossed - matrix[:, count:, count:])
    if failed.any() or not 0 < r < math.inf:
        return start
    best, steps = (r, multiplier), min(budget.LOOP_STEPS, int(work / programme.step_work))
    for found, level in _path(
        programme, multiplier, 1.5 * r, steps * (steps >= budget.LOOP_FEWEST_STEPS), _GAP
    ):
        best = (level, found) if level < best[0] else best
    return best[1] / math.sqrt(best[0])


def _top(matrices: Tensor) -> float:
    return (
        torch.linalg.eigvalsh(matrices).max().item()
        if matrices.isfinite().all() and matrices.numel()
        else math.nan
    )


def _between(margin: Tensor, supply: Tensor) -> Tensor:
    """M^(-1/2) S M^(-1/2), up to a rotation."""
    lower = torch.linalg.cholesky_ex(margin)[0]
    half = torch.linalg.solve_triangular(lower, supply.to(lower), upper=False)
    return torch.linalg.solve_triangular(lower, half.mH, upper=False)


def _path(
    programme: Programme, multiplier: Tensor, r: float, steps: int, gap: float
) -> Iterator[tuple[Tensor, float]]:
    """Each point is strictly feasible. On the central path, r is within `order` / `weight` of its least."""
    point, order = (
        torch.cat([multiplier, multiplier.new_tensor([r])]),
        sum(programme.p.shape[1:]) * len(programme.p),
    )
    prices, weight = 1 / (_WIDEST * point), order / (_FIRST_GAP * r)

    def barrier(point: Tensor) -> tuple[float, Tensor]:
        lower, failed = torch.linalg.cholesky_ex(programme.matrix(point[:-1], point[-1].item()))
        value = -2 * lower.diagonal(0, 1, 2).real.log().sum() - len(lower) * point[:-1].log().sum()
        return math.inf if failed.any() else value.item(), lower

    value, lower = barrier(point)
    for _ in deadline.paced(
        steps if math.isfinite(value) else 0,
        fewest=min(steps, int(budget.LOOP_SURE_WORK / programme.step_work)),
    ):
        gradient, hessian = _derivatives(programme, lower, point[:-1])
        scales = hessian.diagonal().rsqrt()
        factor = torch.linalg.cholesky_ex(hessian * scales * scales[:, None] + 1e-13 * torch.eye(len(point)))[
            0
        ]
        while True:
            prices[-1] = weight
            move = -scales * torch.cholesky_solve((scales * (gradient + prices))[:, None], factor)[:, 0]
            if not (decrement := -(gradient + prices) @ move) < _CENTRED * len(lower):
                break
            if order / weight < gap * abs(point[-1]):
                return
            weight *= _SHRINKING
        for length in (0.6**turn for turn in range(40)):
            trial = point + length * move
            found, factored = barrier(trial) if (trial[:-1] > 0).all() else (math.inf, lower)
            if found - value + length * (prices @ move) < -0.05 * length * decrement:
                break
        else:
            return
        point, value, lower = trial, found, factored
        yield point[:-1], point[-1].item()


def _derivatives(programme: Programme, lower: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    """Of -log det Z - sum of log L, in L and then r."""
    p, q = (
        torch.linalg.solve_triangular(lower, each.mH, upper=False).mH for each in (programme.p, programme.q)
    )
    first, frequencies = programme.first_input, len(lower)
    corner = lower[:, first:, first:]
    inverse = torch.linalg.solve_triangular(corner, torch.eye(corner.shape[1]).to(corner), upper=False)
    crossed = p @ q.mH
    hessian = multiplier.new_zeros(len(multiplier) + 1, len(multiplier) + 1)
    hessian[:-1, :-1] = 2 * ((p @ p.mH).mT * (q @ q.mH) + crossed * crossed.mT).real.sum(0)
    hessian[:-1, :-1] += (frequencies / multiplier.square()).diag()
    p, q = p[..., first:] @ inverse, q[..., first:] @ inverse
    hessian[-1, :-1] = hessian[:-1, -1] = 2 * (p * q.conj()).real.sum((0, 2))
    hessian[-1, -1] = (inverse.mH @ inverse).abs().square().sum()
    by_neuron = 2 * crossed.diagonal(0, 1, 2).real.sum(0) + frequencies / multiplier
    return -torch.cat([by_neuron, inverse.abs().square().sum()[None]]), hessian
