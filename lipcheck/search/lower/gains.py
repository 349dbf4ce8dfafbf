"""The slope of each output in each input, as far as it can be observed."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import LipcheckError
from lipcheck.graph import run_flat
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.gains import MOST_GAINS
from lipcheck.report import Gains
from lipcheck.search.engine.maximise import Trials, maximise
from lipcheck.search.lower.domain import Domain
from lipcheck.search.lower.work import has_solver, overhead, pass_work
from lipcheck.search.proposer import Proposer

STEEP_POINTS = "steep points"
"""In a proposer's scratch: inputs at which branching saw a steep entry."""


def gain_table(
    problem: Problem, ends: Tensor | None, proposer: Proposer, observer: Proposer | None
) -> Gains | None:
    """The table for a certified graph, or a notice of why there is none. `ends` is from `slope_bounds`."""
    if ends is None:
        proposer.notes.setdefault("notices", []).append(
            f"--gains needs one size of input, and at most {MOST_GAINS:,} inputs times outputs."
        )
        return None
    upper = ends.amax(0)
    lower = observed_gains(problem, observer).minimum(upper) if observer else torch.zeros_like(upper)
    tables = {"lower": lower, "upper": upper, "min": 0.0 - ends[0], "max": ends[1] + 0.0}
    return Gains(**{name: tuple(map(tuple, table.tolist())) for name, table in tables.items()})


def observed_gains(problem: Problem, proposer: Proposer) -> Tensor:
    """A row for each output and a column for each input. All 0 for a model that does not run."""
    domain = Domain(problem, "cpu", proposer.effort.seed)
    width = (problem.box.hi - problem.box.lo).nan_to_num(posinf=4.0)
    ends, seen, places = extreme_slopes(problem, proposer)
    (slopes, side), none = ends.max(0), torch.zeros_like(ends[0])
    with suppress(LipcheckError):
        secants = (
            _secants(problem, domain, seen, places.gather(0, side[None])[0], slopes, width)
            if len(seen)
            else none
        )
        return slopes.relu().minimum(secants) * (1 - 1e-9)
    return none


@torch.inference_mode(False)
@torch.enable_grad()
def extreme_slopes(
    problem: Problem, proposer: Proposer, wanted: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Estimates of the table of `slope_bounds`, some points, and each figure's row among those.

    It samples, and then resamples around the `wanted` places of the table, or each entry's steeper end.
    """
    graph, domain = problem.graph, Domain(problem, "cpu", proposer.effort.seed)
    shape = 2, sum(value.size for value in graph.outputs), len(problem.box.lo)
    by_columns = shape[1] > 4 * shape[2] + 64 and not has_solver(graph)
    passes, entries = 2 * shape[2] if by_columns else shape[1], shape[1] * shape[2]
    none = torch.zeros(2 * entries, 1, dtype=torch.int64)
    best, seen = Trials(none - torch.tensor(torch.inf, dtype=torch.float64), none), domain.lo[None][:0]
    if domain.is_empty:
        return best.scores.view(shape), seen, best.points.view(shape)
    work = passes * pass_work(graph)
    count = max(2, min(1024, int(budget.GAINS_WORK / budget.GAINS_ROUNDS / (work + 1)), 2**22 // entries))
    known = [*proposer.scratch.get(STEEP_POINTS, {}).values()]
    known += [(proposer.witness.first + proposer.witness.second) / 2] if proposer.witness else []
    batches = [domain.starts(count), *(torch.stack(known).unique(dim=0).split(count) if known else ())]
    round_work = count * work + passes * overhead(graph)

    def sampled(best: Trials, done: float) -> Trials:
        """An entry's point is its row in `seen`."""
        nonlocal seen
        if batches:
            points = domain.project(batches.pop(0))
        else:
            places = (
                torch.arange(entries) + entries * best.scores.view(2, -1).argmax(0)
                if wanted is None
                else wanted
            )
            steepest = best.points[places[torch.randint(len(places), (count,), generator=domain.random)], 0]
            points = domain.scattered(seen[steepest], 0, 3)
        jacobians = _jacobians(problem, points, by_columns).flatten(1)
        slopes, index = torch.cat([-jacobians, jacobians], 1).max(0)
        tried, seen = Trials(slopes[:, None], len(seen) + index[:, None]), torch.cat([seen, points])
        return tried

    turns = max(1, min(len(batches) + budget.GAINS_ROUNDS - 1, int(budget.MOST_GAINS_WORK / round_work)))
    with deadline.share(0.5), suppress(LipcheckError):
        best = maximise(sampled, best, turns, fewest=int(budget.GAINS_WORK / round_work))
    return best.scores.view(shape), seen, best.points.view(shape)


def _jacobians(problem: Problem, points: Tensor, by_columns: bool) -> Tensor:
    """A line for which there is no time stays 0."""
    points = points.clone().requires_grad_()
    outputs = run_flat(problem.graph, points) + 0 * points.sum()
    if by_columns:
        # J' v is linear in v, so its own gradients are the columns of J.
        with suppress(RuntimeError):
            weights = torch.zeros_like(outputs, requires_grad=True)
            (pulled,) = torch.autograd.grad((outputs * weights).sum(), points, create_graph=True)
            return _rows(problem, pulled, weights).mT
    return _rows(problem, outputs, points)


def _rows(problem: Problem, outputs: Tensor, inputs: Tensor) -> Tensor:
    totals, rows = outputs.sum(0), inputs.new_zeros(*outputs.shape, inputs.shape[1])
    each = len(inputs) * pass_work(problem.graph) + overhead(problem.graph)
    count = min(len(totals), max(1, int(10 * budget.MOST_GAINS_WORK / each)))
    for row, _ in enumerate(deadline.paced(count, fewest=int(budget.GAINS_WORK / each))):
        rows[:, row] = torch.autograd.grad(totals[row], inputs, retain_graph=True)[0]
    return rows.nan_to_num(0.0, 0.0, 0.0)


@torch.no_grad()
def _secants(
    problem: Problem, domain: Domain, points: Tensor, places: Tensor, claimed: Tensor, width: Tensor
) -> Tensor:
    """Each entry's steepest short secant from its own point, for the steepest entries first.

    Autograd can be wrong on a kink, and a secant by rounding, so a gain is the lesser of the two.
    """
    (outputs, inputs), graph = places.shape, problem.graph
    pairs, which = (places * inputs + torch.arange(inputs)).unique(return_inverse=True)
    rows = torch.arange(outputs)[:, None].expand_as(which)
    used, origins = (pairs // inputs).unique(return_inverse=True)
    at_starts, slopes = run_flat(graph, points[used]), torch.zeros_like(claimed)
    each = pass_work(graph) + budget.GAINS_INPUT_WORK * inputs
    size = max(1, min(2**20 // max(inputs, outputs), int(budget.GAINS_WORK / each)))
    left = int(2 * budget.MOST_GAINS_WORK / each)
    for reach in (1e-5, -1e-5, 1e-8, -1e-8):
        lacking = claimed.where(slopes < claimed * (1 - 1e-6), 0.0)
        needs = claimed.new_zeros(len(pairs)).scatter_reduce(0, which.flatten(), lacking.flatten(), "amax")
        order = needs.argsort(descending=True, stable=True)[: min(left, int(needs.count_nonzero()))]
        parts, left = order.split(size) if len(order) else (), left - len(order)
        for part, _ in zip(parts, deadline.paced(len(parts)), strict=False):
            start, axis = points[pairs[part] // inputs], (pairs[part] % inputs)[:, None]
            end = start.scatter_add(1, axis, reach * width[axis]).clamp(domain.lo, domain.hi)
            rises = (run_flat(graph, end) - at_starts[origins[part]]) / (end - start).gather(1, axis)
            rises = (
                rises.abs().nan_to_num(0.0, 0.0, 0.0)
                * (domain.contains(start) & domain.contains(end))[:, None]
            )
            place = torch.full((len(pairs),), -1).index_copy(0, part, torch.arange(len(part)))[which]
            slopes = slopes.maximum(rises[place.clamp(min=0), rows] * (place >= 0))
    return slopes
