"""Bounds the Jacobian on a batch of cells as the proof will, and chooses where each would be split."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.proof.questions.cuts import is_refuted, narrowed
from lipcheck.proof.questions.entries import JacobianEntries
from lipcheck.proof.questions.jacobian import JacobianQuestion
from lipcheck.search.engine.branch import Assessment
from lipcheck.search.questions.feasibility import cuts, deepest_points
from lipcheck.search.questions.lipsdp import sweeps, tuned_bounds
from lipcheck.search.questions.scores import best_split, neuron_scores


def assess(
    question: JacobianQuestion,
    limits: Cells,
    start: Tensor | None,
    targets: Tensor,
    known: Tensor,
    scales: Tensor | None = None,
) -> tuple[Assessment, Tensor]:
    """Also gives a likely (t, x) inside each cell. `start` has its parent's unstable neurons and stalls.

    For entries, `scales` makes their excesses comparable.
    """
    space = question.space
    # Zonotopes loosen with each layer of unstable neurons, and lines around a smooth curve are dear.
    is_deep = len(space.rules) >= budget.BACKWARD_DEPTH and all(rule.kinks for rule in space.rules)
    start = limits.lo.new_tensor([torch.inf, 0]).expand(len(limits.lo), -1) if start is None else start
    backward = (start[:, :1] >= budget.BACKWARD_NEURONS) & (is_deep and space.affords_backward)
    cells = space.enclose(limits.lo, limits.hi, backward)
    lo, hi = narrowed(space, cells)
    is_empty, points = cells.is_empty | (lo > hi).any(1), (lo + hi)[:, space.inputs] / 2
    refutations = torch.zeros_like(lo)
    found = _bounded(question, (lo.minimum(hi), hi), ~is_empty, targets, known, scales)
    exact = {}
    if isinstance(question, JacobianEntries) and scales is not None:
        exact["exact"] = _settle_ties(question, found.bounds, (lo.minimum(hi), hi), targets, scales)
    is_open = (found.bounds > targets).any(1)
    if (
        cells.values
        and (rows := is_open & (cuts(space, limits.lo, limits.hi).any(1) | bool(space.ball))).any()
    ):
        some = some_cells(cells, rows)
        points[rows], multipliers, _ = deepest_points(space, some, (limits.lo[rows], limits.hi[rows]))
        is_empty[rows] = refuted = is_refuted(space, some, multipliers)
        refutations[rows] = multipliers.where(refuted[:, None], 0.0)
    floor = loss_floor(space, cells, found.losses)
    # Where kinks run side by side, a smaller box holds as many of them, and only a cut along one helps.
    stalls = (start[:, 1] + torch.where(found.unstable >= start[:, 0], 1, -budget.STALL_FADING)).clamp(min=0)
    favour = budget.STALL_FAVOUR**stalls
    split = best_split(space, cells, found.losses + floor, found.gains + floor, favour)
    matrices = {"refutation": refutations, "lipsdp": found.multipliers.masked_fill(is_empty[:, None], 0.0)}
    bounds = found.bounds.masked_fill(is_empty[:, None], question.of_empty_cells)
    work = _work(question, found, backward[:, 0])
    matrices["backward"], parents = backward.double(), torch.stack([found.unstable.double(), stalls], 1)
    return Assessment(bounds, *split, matrices | exact, work, found.unstable, parents), points


def excess_of(bounds: Tensor, targets: Tensor, scales: Tensor) -> Tensor:
    return ((bounds - targets) / scales).nan_to_num(-torch.inf)


def _settle_ties(
    question: JacobianEntries, bounds: Tensor, ranges: Interval, targets: Tensor, scales: Tensor
) -> Tensor:
    """Mends the bounds that only rounding keeps from their targets, and marks those cells.

    The others are raised a little, as the replay may differ from the search in the last digits.
    """
    bounds *= 1 + 1e-10 * bounds.sign()
    excess, is_exact = excess_of(bounds, targets, scales), torch.zeros_like(bounds[:, :1])
    is_tied = ((excess > 0) & (excess < 1e-8)).any(1) & (excess < 1e-8).all(1)
    for cell in is_tied.nonzero()[: budget.MOST_EXACT_CELLS, 0].tolist():
        bounds[cell] = bounds[cell].fmin(question.exactly(ranges[0][cell], ranges[1][cell]))
        is_exact[cell] = 1
    return is_exact


def some_cells(cells: CellRanges, rows: Tensor) -> CellRanges:
    def some(z: Zonotope) -> Zonotope:
        return Zonotope(
            z.centre[rows], z.slack[rows], z.generators.expand(len(rows), -1, -1)[rows], z.radii[rows]
        )

    own = (cells.lo, cells.hi, cells.is_cut, cells.is_empty)
    lo, hi, is_cut, is_empty = (each[rows] for each in own)
    return CellRanges(
        lo, hi, is_cut, is_empty, list(map(some, cells.values)), cells.output and some(cells.output)
    )


def loss_floor(space: SplitSpace, cells: CellRanges, losses: Tensor) -> Tensor:
    """A neuron that adds nothing to the bound may still hide that the cell is empty."""
    return (1e-9 * losses.amax(1, keepdim=True) + 1e-200) * _is_unstable(space, cells.lo, cells.hi)


def _is_unstable(space: SplitSpace, lo: Tensor, hi: Tensor) -> Tensor:
    inputs = torch.zeros_like(lo[:, space.inputs], dtype=torch.bool)
    return torch.cat([inputs, *(least < most for least, most in space.slopes(lo, hi))], 1)


@dataclass(frozen=True, eq=False)
class _Bounded:
    bounds: Tensor
    multipliers: Tensor
    losses: Tensor
    """For each variable, what the range of its slope adds to the bound."""
    gains: Tensor
    """What a split at its kink may take off."""
    unstable: Tensor
    """How many neurons have more than one slope, which is what the work depends on."""


def _bounded(
    question: JacobianQuestion,
    ranges: Interval,
    wanted: Tensor,
    targets: Tensor,
    known: Tensor,
    scales: Tensor | None,
) -> _Bounded:
    """By a zonotope, and by LipSDP where many neurons are unstable and it is worth its cost."""
    space, (lo, hi), unstable = question.space, ranges, _is_unstable(question.space, *ranges).sum(1)
    multipliers, losses, gains = targets.new_zeros(3, *lo.shape)
    found = _Bounded(
        targets.new_full((len(wanted), len(targets)), question.of_empty_cells),
        multipliers,
        losses,
        gains,
        unstable,
    )
    has_few_inputs = space.follows_values and len(space.free) <= budget.FEW_INPUTS
    tuned = wanted & (
        unstable >= (budget.LIPSDP_WITH_FEW_INPUTS if has_few_inputs else budget.LIPSDP_NEURONS)
    )
    tuned &= bool(tuned.any() and question.layers)
    if (rows := wanted if has_few_inputs else wanted & ~tuned).any():
        found.bounds[rows], derivatives = question.measure(space.slopes(lo[rows], hi[rows]), int(rows.sum()))
        excess = None if scales is None else excess_of(found.bounds[rows], targets, scales)
        found.losses[rows] = found.gains[rows] = neuron_scores(question, derivatives, excess)
    if has_few_inputs and tuned.any():
        # It gains about a factor of ten, which must close the cell, or matter beside what is known.
        bounds = found.bounds[:, 0]
        tuned &= (bounds > targets) & ((bounds < 10 * targets) | (bounds > known / 10))
    if tuned.any() and question.layers:
        bounds, *by_layer = tuned_bounds(question.layers, space.slopes(lo[tuned], hi[tuned]))
        rows = tuned.clone()
        rows[tuned] = better = (bounds < found.bounds[tuned])[:, 0] | (not has_few_inputs)
        found.bounds[rows] = bounds[better]
        for matrix, parts in zip((found.multipliers, found.losses, found.gains), by_layer, strict=True):
            matrix[rows, space.inputs.stop :] = torch.cat(parts, 1)[better].nan_to_num(0.0)
    return found


def _work(question: JacobianQuestion, found: _Bounded, backward: Tensor) -> float:
    """About how many multiplications these cells took, with the other costs in the same unit."""
    space, cells, layers = question.space, len(found.bounds), len(question.space.layers)
    rows = cells * (4 + 4 * question.direction_count)
    rows += int(found.unstable.clamp(max=budget.DERIVATIVE_SYMBOLS * layers).sum()) // 2
    rows += int(found.multipliers.any(1).sum()) * 4 * sweeps(layers) * budget.LIPSDP_RANK
    rows += int(found.unstable[backward].sum())
    if space.follows_values:
        rows += (
            cells * len(space.free) + int(found.unstable.clamp(max=budget.VALUE_SYMBOLS * layers).sum()) // 2
        )
    each_row = max(sum(question.program.works) / 2 - 60 * len(space.lo), 40 * len(space.lo))
    return rows * each_row + 1e5 * cells + 1e7 * (2 + layers)
