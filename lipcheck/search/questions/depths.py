"""Bounds the cases' depths on a batch of cells as the proof will, and chooses where each would be split."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.slopes import SLOPES
from lipcheck.proof.engine.tensors import Interval, take
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.cases import CaseDepth, Cases, as_mix
from lipcheck.proof.questions.cells import CellRanges, SplitSpace
from lipcheck.proof.questions.cuts import outputs_at
from lipcheck.search.engine.branch import Assessment
from lipcheck.search.engine.tune import Family, tune
from lipcheck.search.questions.assess import loss_floor, some_cells
from lipcheck.search.questions.feasibility import deepest_points
from lipcheck.search.questions.scores import input_scores, line_losses, thresholds_of


def assess_depths(question: CaseDepth, cells: Cells, targets: Tensor, *, keeps_open: bool) -> Assessment:
    """`targets` has one for each cell. Without `keeps_open`, only cells within theirs get multipliers."""
    space, cases, output = question.space, question.cases[cells.root], question.space.program.output
    found = question.enclosed(cells)
    lo, hi = found.lo, found.hi
    relaxation, seen = question.relaxed(lo, hi), dict[int, Tensor]()
    given, step = _shares(question, cases, relaxation)
    shares = as_mix(given)[:, None]
    at_centre, c = relaxation.line(cases.mixed(output, shares), seen)
    depths = cases.depth(shares, at_centre - relaxation.regions.rise(-c), question.sizes)[:, 0]
    depths, losses = _raised(depths).masked_fill(found.is_empty, -torch.inf), _losses(space, (lo, hi), seen)
    points = (
        relaxation.regions.centre[:, None]
        + torch.stack([-c[:, 0].sign(), step], 1) * relaxation.regions.reach[:, None]
    )
    slopes, on_limits = lo.new_zeros(len(lo), question.multipliers[SLOPES]), torch.zeros_like(lo)
    sides = (cells.hi < space.hi).double() - (cells.lo > space.lo).double()
    is_cut, unstable = found.is_cut[:, space.inputs.stop :].any(1), losses.count_nonzero(1)
    is_near = (depths - targets < budget.TUNING_REACH * losses.sum(1)) | (not found.values)
    # A step of tuning costs the same for a few cells as for many, and a split of few inputs gains more.
    has_few_inputs = bool(found.values) and len(space.free) <= budget.FEW_INPUTS
    fewest = max(1, min(budget.FEWEST_TUNED_CELLS, question.batch // 8) * has_few_inputs)
    if (tuned := (depths > targets) & is_near).sum() >= fewest:
        own = question.relaxed(lo[tuned], hi[tuned], found.is_cut[tuned])
        better, mix, tilts = _tuned(question, cases[tuned], own, shares[tuned], sides[tuned], targets[tuned])
        rows = tuned.masked_scatter(tuned, is_better := _raised(better) < depths[tuned])
        depths[rows], given[rows], slopes[rows] = (each[is_better] for each in (_raised(better), mix, tilts))
    if (
        found.output
        and (rows := (depths > targets) & (is_cut | (unstable <= budget.PROGRAMME_NEURONS))).any()
    ):
        limits = cells.lo[rows], cells.hi[rows]
        better, points[rows, 1], mix, multipliers = _solved(
            question, cases[rows], some_cells(found, rows), limits, targets[rows]
        )
        is_better = _raised(better) < depths[rows]
        rows = rows.masked_scatter(rows, is_better)
        depths[rows], given[rows], on_limits[rows] = (
            each[is_better] for each in (_raised(better), mix, multipliers)
        )
    is_kept = ((depths <= targets) | keeps_open)[:, None]
    matrices = {SLOPES: slopes, "shares": given * (given.shape[1] > 1), "limits": on_limits}
    split = _split(space, found, losses)
    y = space.program.run(points)[output]
    reached, best = (
        torch.stack([cases.values(each).amin(1) for each in y.unbind(1)]).nan_to_num(-torch.inf).max(0)
    )
    finding = cells.root.cpu(), reached.cpu(), points[torch.arange(len(best)), best, 1:].cpu()
    return Assessment(
        question.spread(cells.root, depths),
        *split,
        {name: matrix.where(is_kept, 0.0) for name, matrix in matrices.items()},
        _work(question, losses, int(tuned.sum())),
        unstable,
        finding=finding,
    )


def _raised(depths: Tensor) -> Tensor:
    """The replay may differ from the search in the last digits."""
    return depths * (1 + 1e-10 * depths.sign()) + 1e-12


def _shares(question: CaseDepth, cases: Cases, relaxation: Relaxation) -> tuple[Tensor, Tensor]:
    """The mix of a case's conditions whose line stays lowest on the box, by multiplicative weights.

    Also the mean of the corners at which the mixes were highest, which comes near to meeting all conditions.
    """
    cells, count = cases.constants.shape
    units, regions = torch.eye(count).to(cases.constants).expand(cells, -1, -1), relaxation.regions
    if count == 1:
        return units[:, 0].clone(), torch.zeros_like(regions.centre)
    at_centre, c = relaxation.line(cases.mixed(question.space.program.output, units))
    levels = (cases.constants - at_centre).nan_to_num(1e100, 1e100)
    rows = (c * regions.reach[:, None]).nan_to_num(0.0, 0.0, 0.0)
    sizes = rows.abs().sum(2)
    least, place = (levels + sizes).min(1, keepdim=True)
    best, scales = torch.zeros_like(levels).scatter(1, place, 1.0), sizes + levels.abs() + 1e-90
    logits, mean = -2 * (levels + sizes) / scales, torch.zeros_like(regions.centre)
    for step in range(budget.MIXING_STEPS):
        shares = as_mix((logits - scales.log()).softmax(1))
        row = shares[:, None] @ rows
        values = levels + (rows @ row.sign().mT)[..., 0]
        depth = (shares * values).sum(1, keepdim=True)
        best, least = shares.where(depth < least, best), least.minimum(depth)
        logits = logits - (values - depth) / scales * (budget.MIXING_RATE / (1 + step) ** 0.5)
        mean = mean.lerp(row[:, 0].sign(), 2 / (step + 2))
    return best, mean


def _losses(space: SplitSpace, ranges: Interval, seen: dict[int, Tensor]) -> Tensor:
    lo, hi = ranges
    losses = torch.zeros_like(lo)
    for variable, c in seen.items():
        span, rule = space.program.spans[variable], space.program.neurons[variable].rule
        losses[:, span] = line_losses(rule.polygon(lo[:, span], hi[:, span]), c[:, 0])[0]
    return losses.nan_to_num(0.0, 1e100)


def _tuned(
    question: CaseDepth, cases: Cases, relaxation: Relaxation, shares: Tensor, sides: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The depths, and the shares and slopes that give them."""
    program, pushed = relaxation.program, None
    if sides[:, question.space.inputs.stop :].any():
        envelopes = relaxation.envelopes(program.output).items()
        pushed = {i: take(sides[:, program.spans[i]], each.columns)[:, None] for i, each in envelopes}

    def mix(free: Tensor) -> Tensor:
        return (shares.add(0.01).log() + free).softmax(2)

    def mixed(free: Tensor) -> tuple[Objective, Tensor]:
        own = mix(free)
        return cases.mixed(program.output, own), -(own * cases.constants[:, None]).sum(2)

    objective, enough = cases.mixed(program.output, shares), (1e-9 * (1 + targets.abs()) - targets)[:, None]
    family = Family(shares.shape[2], budget.MIX_TUNING_RATE, mixed)
    tuned = tune(relaxation, objective, budget.CASE_TUNING_STEPS, enough=enough, sides=pushed, family=family)
    best = mix(tuned.member)
    least = tuned.bound + (best * cases.constants[:, None]).sum(2)
    return cases.depth(best, least, question.sizes)[:, 0], best[:, 0], tuned.slopes[:, 0]


def _solved(
    question: CaseDepth, cases: Cases, cells: CellRanges, limits: Interval, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """By a linear programme, which is exact once no neuron is unstable: depths, points, and multipliers."""
    units = torch.eye(cases.constants.shape[1]).to(targets).expand(len(targets), -1, -1)
    values = outputs_at(question.space, cells, cases.index.flatten(1)).times(
        -cases.mixed(0, units).weights.mT
    )
    excess = replace(values, centre=values.centre + (cases.constants - targets[:, None])[:, None])
    points, multipliers, shares = deepest_points(question.space, cells, limits, excess)
    total = shares.sum(1, keepdim=True) + 1e-90
    shares, multipliers = ((each / total).nan_to_num(0.0, 0.0, 0.0) for each in (shares, multipliers))
    return (
        question.within_limits(cases, cells, as_mix(shares)[:, None], multipliers),
        points,
        shares,
        multipliers,
    )


def _split(space: SplitSpace, cells: CellRanges, losses: Tensor) -> tuple[Tensor, Tensor]:
    """Halving an input narrows every neuron a little, and a cut settles one."""
    thresholds, _ = thresholds_of(space, cells)
    losses = losses + loss_floor(space, cells, losses)
    gains = budget.NEURON_FAVOUR * losses
    if cells.values:
        gains[:, space.inputs] = input_scores(space, cells, losses, power=1)
    best, variable = gains.where((cells.lo < thresholds) & (thresholds < cells.hi), 0.0).max(1)
    return variable.where(best > 0, -1), thresholds.gather(1, variable[:, None])[:, 0]


def _work(question: CaseDepth, losses: Tensor, tuned: int) -> float:
    space, cells = question.space, len(losses)
    rows = cells * (4 + question.cases.constants.shape[1]) + 6 * tuned * budget.CASE_TUNING_STEPS
    rows += (cells * len(space.free) + int(losses.count_nonzero())) * space.follows_values
    return rows * sum(space.program.works) / 2 + 1e7 * (2 + len(space.layers))
