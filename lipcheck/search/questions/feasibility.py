"""Whether any input has a cell's pattern: one small linear programme for each cell, solved side by side."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from lipcheck import budget
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.paths import L2
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.proof.questions.cuts import gathered

Curved = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""A concave constraint: its value, gradient and the diagonal of its negated Hessian."""


def deepest_points(
    space: SplitSpace, cells: CellRanges, limits: Interval, positive: Zonotope | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell, (t, x) as far inside the neurons' limits as its zonotope allows, and the dual solution.

    Where no point is inside, the dual solution is what `is_refuted` needs. `positive` has more numbers that
    must not fall below 0, whose multipliers come last.
    """
    inputs, start, count = space.inputs, cells.values[0], len(space.lo)
    is_cut = cuts(space, *limits)
    used, places = is_cut.float().topk(max(1, int(is_cut.sum(1).max())))
    variable, sign = places % count, (1 - 2 * (places // count)) * used.to(cells.lo)
    z = gathered(space, cells, variable)
    radii, limit = z.radii[:, 0], torch.cat(limits, 1).gather(1, places).where(used > 0, 0.0)
    rows = z.generators.mT * radii[:, None] * sign[..., None]
    room = sign * (z.centre[:, 0] - limit) + z.slack[:, 0]
    used, cut = sign != 0, sign.shape[1]
    if positive:
        radii = positive.radii[:, 0]
        rows = torch.cat(
            [pad(rows, (0, radii.shape[1] - rows.shape[2])), positive.generators.mT * radii[:, None]], 1
        )
        room = torch.cat([room, (positive.centre + positive.slack)[:, 0]], 1)
        used = pad(used, (0, room.shape[1] - cut), value=True)
    scale = (rows.norm(dim=2) + 1e-3 * room.abs() + 1e-30).reciprocal()
    ball = _ball(space, start.centre[:, 0], radii) if space.ball else None
    symbols, weights, at_walls = _most_room(rows * scale[..., None], (room * scale).where(used, 1e3), ball)
    multipliers = torch.zeros_like(cells.lo).scatter_add(1, variable, (weights * scale)[:, :cut] * sign)
    if ball:
        multipliers[:, 1 : inputs.stop] = (at_walls / radii)[:, 1 : inputs.stop].nan_to_num(0.0, 0.0, 0.0)
    points = ((cells.lo + cells.hi)[:, : inputs.stop] / 2).addcmul(
        radii[:, : inputs.stop], symbols[:, : inputs.stop]
    )
    return points, multipliers, (weights * scale)[:, cut:]


def cuts(space: SplitSpace, lo: Tensor, hi: Tensor) -> Tensor:
    """Which lower limits, and then which upper limits, a tree has set on neurons."""
    cut = torch.stack([lo > space.lo, hi < space.hi], 1)
    cut[..., : space.inputs.stop] = False
    return cut.flatten(1)


def _ball(space: SplitSpace, centre: Tensor, radii: Tensor) -> Curved:
    ball, inputs = space.ball, space.inputs
    assert ball is not None
    rate, offset = torch.zeros_like(radii), torch.zeros_like(radii)
    rate[:, inputs], offset[:, inputs] = radii[:, inputs] / ball.radius, (centre - ball.centre) / ball.radius
    smoothing = 0.01 / len(space.free)

    def constraint(symbols: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = offset + rate * symbols
        if ball.norm is L2:
            return 1 - y.square().sum(1), -2 * y * rate, 2 * rate.square()
        size = (y.square() + smoothing**2).sqrt()
        return 1 - (size - smoothing).sum(1), -y / size * rate, rate.square() / size

    return constraint


def _most_room(rows: Tensor, room: Tensor, curved: Curved | None) -> tuple[Tensor, Tensor, Tensor]:
    """Maximise m with rows e + room >= m and |e| <= 1, by a primal-dual interior-point method.

    Returns e, the rows' multipliers, and those of the walls e = -1 less those of e = 1.
    """
    (cells, count, width), total = rows.shape, rows.shape[1] + bool(curved)
    e, margin = rows.new_zeros(cells, width), room.amin(1, keepdim=True).clamp(max=1) - 1
    gaps = torch.cat([room - margin, rows.new_ones(cells, total - count + 2 * width)], 1)
    duals = (gaps * gaps[:, :total].reciprocal().sum(1, keepdim=True)).reciprocal()
    for _ in range(budget.FEASIBILITY_STEPS):
        # Only the sign of m matters, and the system grows singular near the optimum.
        undecided = (gaps * duals).sum(1, keepdim=True) > 0.3 * margin.abs() + 1e-6
        if not undecided.any():
            break
        aim = budget.CENTRING * (gaps * duals).mean(1, keepdim=True) / gaps
        ratios = duals / gaps
        stiffness = ratios[:, total:].unflatten(1, (2, -1)).sum(1)
        pull = torch.sub(*aim[:, total:].chunk(2, 1))
        a, values = rows, (rows @ e[..., None])[..., 0] + room
        if curved:
            value, gradient, curvature = curved(e)
            a, values = torch.cat([a, gradient[:, None]], 1), torch.cat([values, value[:, None]], 1)
            stiffness = stiffness + duals[:, count:total] * curvature
        residual, scaled = values - margin - gaps[:, :total], a / stiffness[:, None]
        system = scaled @ a.mT + torch.diag_embed(ratios[:, :total].reciprocal())
        side = aim[:, :total] / ratios[:, :total] - residual - (scaled @ pull[..., None])[..., 0]
        sides = torch.stack([side, torch.ones_like(side)], 2)
        free, unit = torch.cholesky_solve(sides, torch.linalg.cholesky_ex(system).L).unbind(2)
        rise = (1 - free.sum(1, keepdim=True)) / unit.sum(1, keepdim=True)
        move = ((free + rise * unit)[:, None] @ scaled)[:, 0] + pull / stiffness
        widen = torch.cat([(a @ move[..., None])[..., 0] - rise + residual, move, -move], 1)
        shift = aim - duals - ratios * widen
        usable = undecided & shift.isfinite().all(1, keepdim=True)
        primal, dual = _step(gaps, widen), _step(duals, shift)
        e, margin, gaps, duals = (
            (old + length * change).where(usable, old)
            for old, length, change in (
                (e, primal, move), (margin, primal, rise), (gaps, primal, widen), (duals, dual, shift)
            )
        )  # fmt: skip
    return e, duals[:, :count], torch.sub(*duals[:, total:].chunk(2, 1))


def _step(positive: Tensor, change: Tensor) -> Tensor:
    return 0.98 / (-change / positive).amax(1, keepdim=True).clamp(min=0.98)
