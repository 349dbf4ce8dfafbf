"""Tunes the free numbers of the dual on l2 balls, in float32, and splits neurons where that falls short."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.proof.engine.dual import Dual, dual, free_widths, read_from
from lipcheck.proof.engine.segments import Segments
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.engine.tree import Cells
from lipcheck.proof.questions.round_margins import FREE, RoundMargins, RoundShortfall
from lipcheck.search.engine.branch import Assessment, Goal, branch
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.engine.tune import adam_step

_CLEAR = 1e-4
"""Beyond what float32 can get wrong."""


def _first_guess(margins: RoundMargins) -> Tensor:
    """A neuron's worst deviation is about c / l, so its slope is the chord's over that much."""
    spheres, program, like = margins.spheres, margins.spheres.program, margins.room
    steps = like.new_tensor([budget.FIRST_LOG, 0.9]).repeat(len(like), len(program.steps))
    free = torch.cat([like.new_zeros(len(like), program.width), steps], 1)
    reaches = {i: each.segments[-1].end / 4 for i, each in spheres.segments.items()}
    for turn in range(2):
        if turn:
            found = dual(spheres, margins.rows, read_from(program, free)).steps
            reaches = {i: c.abs() / weight + 1e-6 * reaches[i] for i, (c, _, weight, _) in found.items()}
        for variable, reach in reaches.items():
            segments = spheres.segments[variable].segments
            runs = torch.stack(
                [each.end.minimum(reach) - each.start.maximum(-reach) for each in segments]
            ).relu()
            rises = runs * torch.stack([each.slope for each in segments])
            free[:, program.spans[variable]] = (rises.sum(0) / runs.sum(0)).nan_to_num(0.0, 0.0, 0.0)
    return free


@dataclass(frozen=True, eq=False)
class _Ascent:
    """What is left of it, for the pairs that go on."""

    pairs: Tensor
    free: Tensor
    mean: Tensor
    square: Tensor

    def __getitem__(self, rows: Tensor) -> _Ascent:
        return _Ascent(*(each[rows] for each in vars(self).values()))


@torch.inference_mode(False)
def tuned(
    margins: RoundMargins,
    steps: int,
    *,
    aims: Tensor | None = None,
    start: Tensor | None = None,
    limits: Mapping[int, Interval] | None = None,
    gives_up: bool = False,
) -> Tensor:
    """Free numbers for the largest share of each radius, up to `aims`. Else for the whole region."""
    program, every = margins.spheres.program, torch.arange(len(margins.room), device=margins.room.device)
    own = RoundMargins(margins.spheres.map(Tensor.float), margins.rows.float(), margins.room.float())
    free = _first_guess(own) if start is None else start.float().clone()
    state, kept = _Ascent(every, free, torch.zeros_like(free), torch.zeros_like(free)), free.clone()
    best = torch.full_like(own.room[:, 0], -math.inf)
    rates = free.new_full(free.shape[1:], budget.DUAL_RATES[0])
    rates[program.width :: 2], rates[program.width + 1 :: 2] = budget.DUAL_RATES[1:]
    rates *= 1.0 if start is None else budget.WARM_RATE
    widths = free_widths(program)
    cuts = limits and {i: (lo.float(), hi.float()) for i, (lo, hi) in limits.items()}
    for step, done in enumerate(deadline.paced(steps + 1)):
        with torch.enable_grad():
            # A leaf for each step, as the gradient of a slice would fill the whole row.
            probes = [part.detach().requires_grad_() for part in state.free.split(widths, 1)]
            found = dual(own.spheres, own.rows, read_from(program, probes), cuts)
            score, loss = _score(own, found, None if aims is None else aims[state.pairs])
        better = score > best[state.pairs]
        kept[state.pairs[better]], best[state.pairs[better]] = state.free[better], score[better]
        goes_on = best[state.pairs] < 1 + _CLEAR
        if gives_up:
            goes_on &= best[state.pairs] > 1 - budget.DUAL_HOPE / (1 + step) ** 2 - 0.01
        if done == 1 or not goes_on.any() or not loss.requires_grad:
            break
        gradient = torch.cat(torch.autograd.grad(loss, probes, materialize_grads=True), 1)
        adam_step(
            state.free, gradient.nan_to_num_(0.0, 0.0, 0.0), state.mean, state.square, step, rates * 0.1**done
        )
        state.free[:, program.width + 1 :: 2].clamp_(0, 1)
        if goes_on.float().mean() <= 0.8:
            rows = goes_on.nonzero()[:, 0]
            state = state[rows]
            own = own[rows]
            cuts = cuts and {i: (lo[rows], hi[rows]) for i, (lo, hi) in cuts.items()}
    return kept.double().nan_to_num(0.0, 0.0, 0.0)


def _score(margins: RoundMargins, found: Dual, aims: Tensor | None) -> tuple[Tensor, Tensor]:
    """Above 1 once a pair is done. The share grows as the fall at that share shrinks."""
    regions, rows = margins.spheres.regions, -found.at_input[:, None]
    if aims is None:
        fall = found.fall(regions.rise(rows))
        return (2 - fall.detach() / margins.room)[:, 0].nan_to_num(-math.inf), fall.sum()
    rise = regions.in_ball(rows)
    share = found.share_within(margins.room, rise).detach()
    fall = found.fall(rise, share.minimum(aims[:, None].float()).clamp(min=0.05))
    return (share - 1e-3 * fall.detach().tanh() * (share == 0))[:, 0] / aims.float(), fall.sum()


def round_tree(question: RoundShortfall, start: Tensor, work: float) -> Answer | None:
    """None unless it proves every margin."""
    frontier = branch(goal := _NoShortfall(question, start, work))
    if frontier is None or (frontier.upper > goal.targets).any():
        return None
    return frontier.answer(len(start), goal.targets)


class _NoShortfall(Goal):
    question: RoundShortfall

    def __init__(self, question: RoundShortfall, start: Tensor, work: float) -> None:
        self.question, self.start, self.work = question, start, work

    @property
    def targets(self) -> Tensor:
        return -1e-9 * self.question.margins.room.amax(0)

    def urgency(self, bounds: Tensor) -> Tensor:
        return bounds[:, 0]

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        return bool(frontier.settled <= self.targets)

    def assess(self, cells: Cells, start: Tensor | None) -> Assessment:
        margins, limits = self.question.margins[cells.root], self.question.limits(cells)
        program, steps = margins.spheres.program, budget.CELL_DUAL_STEPS
        free = tuned(margins, steps, start=self.start[cells.root] if start is None else start, limits=limits)
        found = dual(margins.spheres, margins.rows, read_from(program, free), limits)
        bounds = margins.shortfall(found)
        gains = torch.zeros_like(cells.lo)
        thresholds = torch.zeros_like(cells.lo)
        for i, numbers in found.steps.items():
            segments, span = margins.spheres.segments[i], program.spans[i]
            for kink in segments.kinks:
                gain = _gain_of_a_split(segments, numbers, limits[i], kink)
                thresholds[:, span] = kink.where(gain > gains[:, span], thresholds[:, span])
                gains[:, span] = gains[:, span].maximum(gain)
        best, variable = gains.max(1)
        work = (steps + 4) * (len(bounds) * sum(program.works) + budget.TUNING_STEP_WORK)
        threshold = thresholds.gather(1, variable[:, None])[:, 0]
        multipliers = {FREE: free.where(bounds <= self.targets, 0.0)}
        return Assessment(
            bounds, variable.where(best > 0, -1), threshold, multipliers, work, start=free.float()
        )


def _gain_of_a_split(segments: Segments, numbers: Sequence[Tensor], limits: Interval, kink: Tensor) -> Tensor:
    """The relaxation mixes the lowest points on a kink's two sides if they are about as low."""
    (c, g, before, after), (lo, hi) = numbers, limits
    left, _, below = segments.lowest(c, g, before, after, (lo, kink))
    right, _, above = segments.lowest(c, g, before, after, (kink, hi))
    mixed = before * (right - kink) * (kink - left) / 2 + 1e-12 * c.abs() * (right - left)
    gain = mixed * (mixed / (mixed + (below - above).abs())) ** 4
    return gain.where((lo < kink) & (kink < hi), 0.0).nan_to_num(0.0, 0.0, 0.0)
