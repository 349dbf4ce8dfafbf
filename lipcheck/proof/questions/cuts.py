"""What the limits on some neurons say about the others, and about whether a cell holds any input at all."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from lipcheck import budget
from lipcheck.proof.engine.tensors import FLOOR, Interval, highest, take
from lipcheck.proof.engine.zonotopes import Zonotope, interval
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.rounding import error_of


def gathered(space: SplitSpace, cells: CellRanges, variables: Tensor) -> Zonotope:
    """Some variables of each cell. The slack allows for the rounding of sums of them."""
    radii, places = max((z.radii for z in cells.values), key=lambda r: r.shape[2]), variables[:, None]
    generators = radii.new_zeros(len(radii), radii.shape[2], variables.shape[1])
    for z, span in zip(cells.values, space.program.spans.values(), strict=True):
        here, symbols = (places >= span.start) & (places < span.stop), z.generators.shape[1]
        index = ((places - span.start) * here).expand(-1, symbols, -1)
        generators[:, :symbols].addcmul_(z.generators.expand(len(radii), -1, -1).gather(2, index), here)
    centre, slack, magnitude = (
        torch.cat(parts, 2).gather(2, places)
        for parts in zip(*((z.centre, z.slack, z.magnitude) for z in cells.values), strict=True)
    )
    return Zonotope(centre, slack.add(magnitude, alpha=2 * space.program.error), generators, radii)


def _interval(space: SplitSpace, cells: CellRanges, z: Zonotope) -> Interval:
    return interval(z, space.regions(cells.lo, cells.hi), space.program.error)


def is_refuted(space: SplitSpace, cells: CellRanges, multipliers: Tensor) -> Tensor:
    """Farkas: a cell is empty if the sum of m_i z_i cannot reach the least that its limits allow."""
    return most_within_limits(space, cells, multipliers) < 0


def most_within_limits(
    space: SplitSpace, cells: CellRanges, multipliers: Tensor, wanted: Zonotope | None = None
) -> Tensor:
    """At least one number, or 0, on each cell. Adding m_i z_i less its least in the limits only raises it."""
    variables, error = highest(multipliers.abs(), multipliers.shape[1]), space.program.error
    factors, lo, hi = (each.gather(1, variables) for each in (multipliers, cells.lo, cells.hi))
    total = gathered(space, cells, variables).times(factors[..., None])
    if wanted:
        room = (0, 0, 0, wanted.generators.shape[1] - total.generators.shape[1])
        slack = total.slack + wanted.slack + error * (total.magnitude + wanted.magnitude)
        total = Zonotope(
            total.centre + wanted.centre, slack, wanted.generators + pad(total.generators, room), wanted.radii
        )
    terms = (factors * lo.where(factors > 0, hi)).where(factors != 0, 0.0)
    most = _interval(space, cells, total)[1][:, 0]
    return most - terms.sum(1) + error * (terms.abs().sum(1) + most.abs())


def outputs_at(space: SplitSpace, cells: CellRanges, index: Tensor) -> Zonotope:
    """Some outputs of each cell, with all the symbols of its variables. The slack allows for sums of them."""
    y = cells.output
    radii = max((z.radii for z in (*cells.values, cells.output) if z), key=lambda r: r.shape[2])
    assert y is not None
    slack = take(y.slack + 2 * (space.program.error + error_of(index.shape[1])) * y.magnitude, index)
    generators = pad(take(y.generators, index), (0, 0, 0, radii.shape[2] - y.generators.shape[1]))
    return Zonotope(take(y.centre, index), slack, generators, radii)


def narrowed(space: SplitSpace, cells: CellRanges) -> Interval:
    """Narrower ranges for the unstable neurons, from those that the tree has cut."""
    lo, hi, first = cells.lo, cells.hi, space.inputs.stop
    if not cells.values or not cells.is_cut[:, first:].any():
        return lo, hi
    reach = torch.cat([z.reach[:, 0] for z in cells.values[1:]], 1)
    kept = (hi - lo)[:, first:] / (2 * reach)
    cut_off = (0.9 - kept).nan_to_num(0.0).clamp(min=0) * cells.is_cut[:, first:]
    losses = torch.cat([most - least for least, most in space.slopes(lo, hi)], 1) * reach
    cut, unstable = highest(cut_off, budget.REGRESSED_CUTS), highest(losses, budget.REGRESSED_NEURONS)
    ends = _by_regression(space, cells, first + cut, cut_off.gather(1, cut) > 0, first + unstable)
    # Padding is left alone, so that a cell's bound does not depend on its batch.
    least, most = (end.where(losses.gather(1, unstable) > 0, torch.nan) for end in ends)
    places = first + unstable
    least, most = lo.gather(1, places).fmax(least), hi.gather(1, places).fmin(most)
    return lo.scatter(1, places, least), hi.scatter(1, places, most)


def _by_regression(
    space: SplitSpace, cells: CellRanges, cut: Tensor, is_used: Tensor, others: Tensor
) -> Interval:
    """For any B, z = (z - c B) + c B. A regression of z on the cut neurons c makes both parts narrow."""
    both = gathered(space, cells, torch.cat([cut, others], 1))
    count = cut.shape[1]
    error = space.program.error
    middle, radius = (((cells.hi + sign * cells.lo) / 2).gather(1, cut)[:, None] for sign in (1, -1))
    scaled = both.generators * both.radii.mT
    products = (scaled[..., :count] * is_used[:, None]).mT @ scaled
    ridge = budget.RIDGE * radius[:, 0].square() + 1e-9 * products.diagonal(0, 1, 2) + FLOOR
    gram = products[..., :count] * is_used[:, None] + ridge.diag_embed()
    factors = torch.linalg.solve_ex(gram, products[..., count:]).result
    units = torch.eye(others.shape[1]).to(factors).expand(len(factors), -1, -1)
    least, most = _interval(space, cells, both.times(torch.cat([-factors, units], 1)))
    shift = (middle @ factors)[:, 0]
    spread = ((radius + 2 * error * (radius + middle.abs())) @ factors.abs())[:, 0]
    spread = spread + error * (least.abs() + most.abs())
    return least + shift - spread, most + shift + spread
