"""Where to split a cell."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Answer
from lipcheck.proof.engine.polygons import Polygon
from lipcheck.proof.engine.propagation import Propagation
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.proof.questions.jacobian import JacobianQuestion, far_end
from lipcheck.search.engine.branch import agreed
from lipcheck.search.engine.frontier import Frontier

_SHARE_STEPS = 2**40
"""Coarser than float64, whose roundoff would tell how large the centre's entries are."""


def neuron_scores(question: JacobianQuestion, found: Propagation, excess: Tensor | None) -> Tensor:
    """What the range of each neuron's slope adds to the bound, in the first order."""
    y, spans = far_end(found), dict(zip(question.derivative.sectors, question.space.layers, strict=True))
    scores = y.centre.new_zeros(len(y.centre), len(question.space.lo))
    if not spans or found.forward is None:
        return scores
    if excess is None:
        shares = y.radii.norm(dim=1) * y.generators.norm(dim=2)
    else:
        rows, worst = torch.arange(len(scores)), excess.argmax(1) % (excess.shape[1] // 2)
        width = y.centre.shape[2]
        shares = (
            y.radii[rows, worst // width]
            * y.generators.expand(len(rows), -1, -1)[rows, :, worst % width].abs()
        )
    owners = torch.cat([spans[i].start + entries for i, entries in found.forward.owners], 1)
    return scores.scatter(1, owners[:, : shares.shape[1]], shares.nan_to_num(1e100, 1e100))


def line_losses(polygon: Polygon, c: Tensor) -> tuple[Tensor, Tensor]:
    """For each cell and neuron, roughly what its lines lose, and the vertex furthest from the chord."""
    x, y = polygon.x, (polygon.low + polygon.high) / 2
    heights = (y - y[0] - (y[-1] - y[0]) * (x - x[0]) / (x[-1] - x[0])).nan_to_num(0.0, 0.0, 0.0)
    height, vertex = heights.abs().max(0, keepdim=True)
    gaps = c * heights.gather(0, vertex)[0] * (height[0] > 1e-9 * y.abs().amax(0))
    return gaps.maximum(-budget.FREE_SIDE * gaps), x.gather(0, vertex)[0]


def input_scores(space: SplitSpace, cells: CellRanges, scores: Tensor, power: int = 2) -> Tensor:
    """Each neuron's score, shared among t and the inputs by how much of its range is due to each."""
    count = space.inputs.stop
    total = 1e-250 * (cells.hi - cells.lo)[:, :count]
    for z, span in zip(cells.values[1:], space.layers, strict=True):
        parts = (z.generators[:, :count] * z.radii[:, 0, :count, None]).abs() ** power
        total += (parts @ (scores[:, span] / (parts.sum(1) + 1e-200))[..., None])[..., 0]
    return total


def _sharpness(space: SplitSpace, cells: CellRanges) -> Tensor:
    """A cut is blunt where a neuron's range is due to relaxing earlier ones, and not to the input."""
    count = space.inputs.stop
    parts = [(z.radii[..., :count] @ z.generators[:, :count].abs() / z.reach)[:, 0] for z in cells.values]
    return (torch.cat(parts, 1).nan_to_num(1.0) ** 8).clamp(min=0.25)


def thresholds_of(space: SplitSpace, cells: CellRanges) -> tuple[Tensor, Tensor]:
    """Each variable's midpoint, or a kink inside its range; and which are kinks."""
    lo, hi = cells.lo, cells.hi
    # A range without an end is cut ever further out.
    middle = (lo / 2 + hi / 2).where(
        (hi - lo).isfinite(), (2 * lo.abs() + 1).where(lo > -torch.inf, -2 * hi.abs() - 1)
    )
    middle, is_kink = middle.nan_to_num(0.0, 0.0, 0.0), torch.zeros_like(lo, dtype=torch.bool)
    for span, place in _kinks(space):
        inside = (lo[:, span] < place) & (place < hi[:, span])
        middle[:, span] = place.where(inside, middle[:, span])
        is_kink[:, span] |= inside
    return middle, is_kink


def _kinks(space: SplitSpace) -> Iterator[tuple[slice, Tensor]]:
    return (
        (span, place) for rule, span in zip(space.rules, space.layers, strict=True) for place in rule.kinks
    )


def tree_answer(
    frontier: Frontier, needed: Tensor, space: SplitSpace, problem: Problem, roots: int
) -> Answer:
    answer = frontier.answer(roots, needed)
    if problem.region.is_private and not space.is_projective:
        answer = {**answer, **as_shares(space, answer["variable"], answer["threshold"])}
    return agreed(answer)


def as_shares(space: SplitSpace, variable: Tensor, threshold: Tensor) -> Answer:
    """Thresholds as shares of their variables' ranges, as the midpoints of a ball spell out its centre.

    A kink is the model's own number, and must be met exactly.
    """
    lo, hi = space.lo.cpu()[variable], space.hi.cpu()[variable]
    share = ((threshold - lo) / (hi - lo) * _SHARE_STEPS).round() / _SHARE_STEPS
    is_share = (hi - lo).isfinite() & share.isfinite()
    for span, place in _kinks(space):
        at_kink = torch.full_like(space.lo, torch.nan).slice_scatter(place, 0, span.start, span.stop)
        is_share &= threshold != at_kink.cpu()[variable]
    return {"threshold": share.where(is_share, threshold), "is_share": is_share.long()}


def best_split(
    space: SplitSpace, cells: CellRanges, scores: Tensor, gains: Tensor, favour: Tensor
) -> tuple[Tensor, Tensor]:
    """An input where they are few, unless one kink causes much of the loss, which no box could leave."""
    thresholds, is_kink = thresholds_of(space, cells)
    best, variable = gains.max(1)
    if cells.values and space.layers:
        of_inputs = input_scores(space, cells, scores)
        of_input, entry = of_inputs.max(1)
        of_kink, kink = (gains * is_kink * _sharpness(space, cells)).max(1)
        # Among many unstable neurons only a smaller box helps, as a cut leaves the zonotope as it is.
        crowding = (scores.count_nonzero(1) / budget.CROWD).clamp(min=1).square()
        at_kink = favour * of_kink > budget.KINK_SHARE * crowding * of_input
        variable = kink.where(at_kink, entry.where(of_input * 4 >= best, variable))
    threshold = thresholds.gather(1, variable[:, None])
    divides = (cells.lo.gather(1, variable[:, None]) < threshold) & (
        threshold < cells.hi.gather(1, variable[:, None])
    )
    return variable.where(divides[:, 0] & (best > 0), -1), threshold[:, 0]
