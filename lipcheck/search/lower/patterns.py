"""Steep inputs of a network with a loop: first the steepest pattern of slopes, and then an input that has it.

A secant's ascent pays for a solve at every step, and so takes few. With the slopes S held, the Jacobian is
D + C (I - S W)^-1 S U, which one factorisation gives. Pabbaraju, Winston and Kolter (2021) derive it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import lu_factor_ex, lu_solve

from lipcheck import budget, deadline
from lipcheck.graph import Graph, run_batch
from lipcheck.ops.implicit.loop import Neurons
from lipcheck.ops.implicit.looped import Looped
from lipcheck.search.loop_region import Region, region_around
from lipcheck.search.lower.domain import Domain, aligned, dual_of, size

_ROUNDS, _POWER_STEPS, _PROJECTIONS, _MOST_STARTS, _KEPT = 30, 6, 100, 32, 2
_LEAST_RISE, _NEAR = 1e-4, 0.005
"""A slope counts as a curve's least or largest within this share of their distance."""


@dataclass(frozen=True)
class _Pieces:
    """Where each neuron's slope is least and largest, as (2, neuron). There w = slope v + intercept."""

    slope: Tensor
    intercept: Tensor
    lo: Tensor
    hi: Tensor


def steep_points(graph: Graph, domain: Domain, work: float) -> list[tuple[Tensor, Tensor, float]]:
    """Each as a row, with its direction and the slope of its pattern, which it may not have.

    There are none unless a loop and all before it can be written out.
    """
    centre = next((node for node in graph.nodes if isinstance(node.op, Looped)), None)
    region = centre and region_around(graph, centre, int((work / _ROUNDS) ** (1 / 3)))
    if not region or region.inputs != graph.inputs or not region.matrix.isfinite().all():
        return []
    pieces = _Pieces(*(torch.cat(each, 1) for each in zip(*map(_pieces, region.neurons), strict=True)))
    each_start = _ROUNDS * (region.count**3 + budget.RUN_ENTRY_WORK * _POWER_STEPS * region.matrix.numel())
    with torch.no_grad():
        found = _climb(region, pieces, domain, int(min(max(work / each_start, 1), _MOST_STARTS)))
        return [
            (_realised(region, pieces, pattern, domain), direction[None].to(domain.lo), slope.item())
            for pattern, direction, slope in zip(*found, strict=True)
        ]


def _pieces(neurons: Neurons) -> tuple[Tensor, ...]:
    """From a grid that is finer near 0. Each piece is the run of points around an extreme slope."""
    half = torch.logspace(-2, 1.5, 60, dtype=torch.float64)
    grid = torch.cat([-half.flip(0), half])
    v = grid.view(-1, *[1] * len(neurons.v.shape)).repeat(1, *neurons.v.shape).requires_grad_()
    w = run_batch(neurons.graph, [v])[0]
    slopes, w = (each.reshape(len(grid), -1) for each in (*torch.autograd.grad(w.sum(), v), w.detach()))
    signed = torch.stack([-slopes, slopes])
    best, place = signed.max(1, keepdim=True)
    runs = (signed < best - _NEAR * best.sum(0)).cumsum(1)
    inside = (runs == runs.gather(1, place)) & (signed >= best - _NEAR * best.sum(0))
    slope, points = slopes.gather(0, place[:, 0]), grid[:, None]
    intercept = w.gather(0, place[:, 0]) - slope * grid[place[:, 0]]
    return slope, intercept, points.where(inside, torch.inf).amin(1), points.where(inside, -torch.inf).amax(1)


def _climb(region: Region, pieces: _Pieces, domain: Domain, starts: int) -> tuple[Tensor, ...]:
    """Each round flips the neurons that gain most to first order, and fewer after a round that lost."""
    count, norm, moves = region.count, domain.norm, (domain.width > 0).cpu()
    (w, u), (c, d) = (rows.tensor_split([count], 1) for rows in region.matrix.tensor_split([count]))
    trial = (domain.uniform(starts, count).cpu() < torch.linspace(1, 0.4, starts)[:, None]).long()
    patterns, best, flips = trial, w.new_full((starts,), -1.0), torch.full((starts, 1), count / 4)
    directions, gains = domain.steepest(domain.normal(starts)).cpu(), torch.zeros_like(trial, dtype=w.dtype)
    for _ in deadline.paced(_ROUNDS, fewest=2):
        slopes, x = pieces.slope.gather(0, trial), directions
        factors = lu_factor_ex(torch.eye(count) - w * slopes[:, None])[:2]
        for _ in range(_POWER_STEPS):
            v = lu_solve(*factors, (x @ u.T)[..., None])[..., 0]
            y = aligned((slopes * v) @ c.T + x @ d.T, dual_of(norm))
            pulled = lu_solve(*factors, (slopes * (y @ c))[..., None], adjoint=True)[..., 0]
            gradient = (pulled @ u + y @ d) * moves
            x = aligned(gradient, norm)
        found = size(gradient, dual_of(norm))
        rose = (found > best * (1 + _LEAST_RISE))[:, None]
        if not (rose | (flips > 1)).any():
            break
        by_flip = (pieces.slope.gather(0, 1 - trial) - slopes) * v * (y @ c + pulled @ w)
        patterns, directions = trial.where(rose, patterns), x.where(rose, directions)
        best, gains = found.where(rose[:, 0], best), by_flip.where(rose, gains)
        ranks = gains.argsort(1, descending=True).argsort(1)
        flips = flips.where(rose, flips.minimum((gains > 0).sum(1, keepdim=True)) / 3)
        trial = patterns ^ ((ranks < flips) & (gains > 0))
    kept = best.topk(min(_KEPT, starts)).indices
    return patterns[kept], directions[kept], best[kept]


def _realised(region: Region, pieces: _Pieces, pattern: Tensor, domain: Domain) -> Tensor:
    """On its pieces v is affine in x. Alternating projections bring it into them, or else near."""
    slope, intercept, lo, hi = (each.gather(0, pattern[None])[0] for each in vars(pieces).values())
    count, opened = region.count, region.opened
    at_zero = opened.run(*(torch.zeros(value.shape, dtype=torch.float64) for value in opened.inputs))
    w, u = region.matrix[:count].tensor_split([count], 1)
    offset = torch.cat([each.flatten() for each in at_zero])[:count] + w @ intercept
    affine = torch.linalg.solve_ex(torch.eye(count) - w * slope, torch.cat([u, offset[:, None]], 1))[0]
    affine, lo, hi = (each.nan_to_num(0.0, 0.0, 0.0).to(domain.lo) for each in (affine, lo, hi))
    rows, spare = affine[:, :-1] * (domain.width > 0), (hi - lo).clamp(max=1) / 10
    gram = rows @ rows.T
    back = torch.linalg.solve_ex(gram + (1e-9 * gram.trace() + 1e-300) * torch.eye(count).to(gram), rows)[0]
    x = domain.project(domain.lo.lerp(domain.hi, 0.5).where(~domain.free, 0.0)[None])
    for _ in range(_PROJECTIONS):
        v = x @ affine[:, :-1].T + affine[:, -1]
        if ((lo <= v) & (v <= hi)).all():
            break
        x = domain.project(x + (v.clamp(lo + spare, hi - spare) - v) @ back)
    return x
