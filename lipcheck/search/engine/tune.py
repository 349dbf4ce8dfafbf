"""Tunes the slopes of backward bounds by gradient ascent, each row on its own (alpha- and beta-CROWN)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.graph.box import exact
from lipcheck.proof.engine.multipliers import SparseRows
from lipcheck.proof.engine.relaxation import Objective, Relaxation
from lipcheck.proof.engine.slopes import SLOPES, Tuning, row_width
from lipcheck.proof.methods import Allowance
from lipcheck.search.engine.lines import Lines
from lipcheck.search.proposer import Proposer, propose


@propose.register
def _allowance(question: Allowance, proposer: Proposer, path: str) -> Answer:
    return {"work": exact(budget.TIGHT_WORK)} if proposer.effort.tight and not deadline.has_passed() else {}


@propose.register
def _slopes(question: Tuning, proposer: Proposer, path: str) -> Answer:
    """The ranges take many rows, and are tuned only with `tight`. A sum over a whole variable takes one."""
    relaxation, objective, tight = question.relaxation, question.objective, proposer.effort.tight
    program, earlier = relaxation.program, proposer.answers.get(path, {})
    if objective.index is None:
        steps = budget.FEWEST_TUNING_STEPS * (2 if tight else 1)
    else:
        steps = tight and min(budget.TUNING_STEPS, int(budget.TUNING_WORK // (4 * program.backward_work + 1)))
    if steps < budget.FEWEST_TUNING_STEPS or not relaxation.envelopes(objective.variable):
        return earlier
    steps *= 1 if proposer.effort.claim is None else 2  # To pass the search that made the claim.
    found = [SparseRows.read(earlier, SLOPES, row_width(program), program.device)]
    for rows in relaxation.batches(objective):
        if not deadline.has_passed():
            slopes = tune(relaxation, objective.rows(rows), steps).slopes
            found.append(SparseRows.of(question.keys[:, rows].flatten(), slopes.flatten(0, 1)))
    return SparseRows.joined(found).answer(SLOPES)


@torch.no_grad()
def adam_step(
    free: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, rate: Tensor | float
) -> None:
    """In place, and downhill. torch's own takes neither a rate for each column nor rows that drop out."""
    mean.lerp_(gradient, 0.4)
    square.mul_(0.9).addcmul_(gradient, gradient, value=0.1)
    pace = (1 - 0.9 ** (step + 1)) ** 0.5 / (1 - 0.6 ** (step + 1))
    free.addcdiv_(mean * rate, square.sqrt().add_(1e-30), value=-pace)


@dataclass(frozen=True, eq=False)
class Family:
    """Objectives of one shape, any of which will do. Some more free numbers choose among them."""

    width: int
    rate: float
    member: Callable[[Tensor], tuple[Objective, Tensor]]
    """From (regions, rows, width): the objective, and a constant that is added to it."""


@dataclass(frozen=True, eq=False)
class Tuned:
    """For each region and row."""

    bound: Tensor
    slopes: Tensor
    """Those that gave the bound."""
    end: Tensor
    """Where the ascent stopped."""
    coefficients: Mapping[int, Tensor]
    """On each elementwise step's columns, at the end."""
    member: Tensor
    """The numbers of a family that gave the bound."""


@torch.inference_mode(False)
def tune(
    relaxation: Relaxation,
    objective: Objective,
    steps: int,
    *,
    enough: Tensor | float = math.inf,
    start: Tensor | None = None,
    sides: Mapping[int, Tensor] | None = None,
    family: Family | None = None,
) -> Tuned:
    """Stops once every row exceeds `enough`. `sides` is 1 for a neuron split off below, and -1 above."""
    program, envelopes = relaxation.program, relaxation.envelopes(objective.variable)
    lines = {i: Lines(each, sides[i] if sides else None) for i, each in envelopes.items()}
    regions = max(len(objective.weights), len(relaxation.regions.centre))
    best = objective.weights.new_full((regions, objective.weights.shape[1]), -math.inf)
    rates = [rate for each in lines.values() for rate in each.rates]
    rates.append(best.new_full((family.width,), family.rate) if family else best[0, :0])
    pace, widths = torch.cat(rates), [len(rate) for rate in rates]
    # Adam moves every number equally fast, so the lines read them through their own rates.
    free = best.new_zeros(*best.shape, len(pace)) if start is None else start.clone()
    mean, square = torch.zeros_like(free), torch.zeros_like(free)
    member = best.new_zeros(*best.shape, widths[-1])
    coefficients, used, kept = dict[int, Tensor](), dict[int, Tensor](), dict[int, Tensor]()

    def slopes(variable: int, c: Tensor, default: Tensor) -> tuple[Tensor, Tensor | None]:
        g, multiplier = lines[variable](c, *parts[variable])
        last = c.new_zeros(*best.shape, 1) if multiplier is None else multiplier[..., None]
        coefficients[variable], used[variable] = c.detach(), torch.cat([g - default, last], 2).detach()
        return g, multiplier

    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps and bool(lines)):
            probe = free.detach().requires_grad_()
            pieces = (probe * pace).split(widths, 2)
            parts = {i: pieces[4 * k : 4 * k + 4] for k, i in enumerate(lines)}
            own, constant = family.member(pieces[-1]) if family else (objective, 0.0)
            bound = relaxation.lower(own, slopes) + constant
            total = bound.sum()
        better, best = (bound > best)[..., None], best.maximum(bound.detach())
        kept = {i: new.where(better, kept.get(i, new)) for i, new in used.items()}
        member = pieces[-1].detach().where(better, member)
        if not bound.requires_grad or (best > enough).all() or deadline.has_passed():
            break
        gradient = torch.autograd.grad(total, probe)[0].nan_to_num(0.0, 0.0, 0.0)
        with torch.no_grad():
            adam_step(free, -gradient, mean, square, step, 0.1 ** (step / steps))
            for k, each in enumerate(lines.values()):
                each.project(*free.split(widths, 2)[4 * k : 4 * k + 4])
    rows = best.new_zeros(*best.shape, row_width(program))
    for i, numbers in kept.items():
        # Ranges that are only rounding would fill the certificate.
        spans = (envelopes[i].polygon.x[-1] - envelopes[i].polygon.x[0]).nan_to_num(0.0, 0.0)
        numbers[..., :-1] *= spans > 1e-9 * spans.amax(2, keepdim=True)
        columns = program.spans[i].start + envelopes[i].columns
        places = torch.cat([columns, torch.full_like(columns[:, :1], program.width + i)], 1)
        rows.scatter_(2, places[:, None].expand_as(numbers), numbers.nan_to_num(0.0, 0.0, 0.0))
    return Tuned(best, rows, free, coefficients, member)
