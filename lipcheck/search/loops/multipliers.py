"""Proposes the multiplier of a loop: for the loop alone, and for the network around it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.graph.box import exact
from lipcheck.ops.implicit.monotone import LoopMultiplier, System, holds, whitened
from lipcheck.proof.ellipsoid.loops import JointMultiplier
from lipcheck.search.loop_region import region_around
from lipcheck.search.loops.interior_point import feasible, tuned
from lipcheck.search.loops.programme import Programme, step_work
from lipcheck.search.proposer import Proposer, propose
from lipcheck.spectral.cholesky import factor_below

_ROOM = (1e-10, 1e-8, 1e-6, 1e-4, 1e-2)
"""For the proof's own rounding, and that of the machine on which a certificate is replayed."""
_ROUNDS, _NEAR = 4, 2e-3


def _work(proposer: Proposer) -> float:
    return budget.LOOP_TIGHT_WORK if proposer.effort.tight else budget.LOOP_WORK


@propose.register
def _own(question: LoopMultiplier, proposer: Proposer, path: str) -> Answer:
    known = proposer.scratch.setdefault("loops", WeakKeyDictionary())
    if (system := question.system) not in known:
        with deadline.share(0.5):
            known[system] = best_of(system, _candidates(system, _work(proposer)))
    return known[system]


def best_of(system: System, candidates: Iterable[tuple[Tensor, float]]) -> Answer:
    for multiplier, gain in sorted(
        (each for each in candidates if each[1] < math.inf), key=lambda each: each[1]
    ):
        for room in _ROOM:
            if holds(system, multiplier, gain * (1 + room)):
                return {"multiplier": multiplier, "gain": exact(gain * (1 + room))}
    return {}


def _candidates(system: System, work: float) -> Iterator[tuple[Tensor, float]]:
    """A few frequencies stand for all, and each round adds those that its multiplier suits worst."""
    count, inward = len(system.lo), system.inward.values
    outward = torch.eye(system.states, count + inward.shape[1], dtype=torch.float64)
    affordable = int(work / budget.LOOP_USUAL_STEPS / (4 * step_work(1, count, 2 * count)))
    batch = max(budget.LOOP_FEWEST_FREQUENCIES, min(budget.LOOP_MOST_FREQUENCIES, affordable // _ROUNDS))
    chosen = torch.linspace(0, system.count - 1, min(batch, system.count)).long()
    work /= 1 if len(chosen) == system.count else _ROUNDS
    for turn in range(_ROUNDS):
        programme = Programme.of(system.feedback(chosen), inward, outward, system.lo, system.hi)
        if (start := feasible(programme, work)) is None:
            return
        multiplier = tuned(programme, start, work)
        gains = least_gains(system, multiplier, chosen)
        yield multiplier, gains.max().item()
        if gains.max() <= (1 + _NEAR) * gains[chosen].max() or (
            deadline.has_passed() and gains.max() < math.inf
        ):
            return
        if not turn:  # The start may suit the other frequencies better than what was tuned without them.
            plain = tuned(programme, start, 0.0)
            yield plain, least_gains(system, plain, chosen).max().item()
        chosen = torch.cat([chosen, gains.topk(min(batch, system.count)).indices]).unique()


def least_gains(system: System, multiplier: Tensor, first: Tensor) -> Tensor:
    """The least g with I + BB' <= g M at the `first` frequencies, and at the others where it is larger."""
    gains, floor = torch.zeros(system.count, dtype=torch.float64), 0.0
    for chosen in (first, *system.chunks()) if len(first) < system.count else (first,):
        margin, driven = system.sides(system.feedback(chosen), multiplier)
        supply = system.supply(driven).to(margin).expand_as(margin)
        if floor and not (is_above := factor_below(supply - floor * margin, 0.0)[1]).all():
            chosen, margin, supply = chosen[is_above], margin[is_above], supply[is_above]
        ratios = whitened(margin, supply)
        is_definite = ratios.isfinite().flatten(1).all(1)
        tops = torch.linalg.eigvalsh(ratios.where(is_definite[:, None, None], 0.0))[:, -1]
        gains[chosen] = tops.where(is_definite, math.inf)
        floor = floor or gains.max().item()
    return gains


@propose.register
def _joint(question: JointMultiplier, proposer: Proposer, path: str) -> Answer:
    """A loop that is too wide to tune among its neighbours keeps its own multiplier."""
    system, node, work = question.system, question.node, _work(proposer)
    if len(system.lo) > budget.LOOP_WIDEST_SCATTERED:
        return {}
    known: dict[object, Tensor] = proposer.scratch.setdefault("joint loops", {})
    most = int((work / budget.LOOP_USUAL_STEPS / (step_work(1, 1000, 2000) / 1e9)) ** (1 / 3))
    if (node.output, node.op) not in known and (region := region_around(question.graph, node, most)):
        count, matrix = region.count, region.matrix
        programme = Programme.of(
            matrix[None, :count, :count], matrix[:count, count:], matrix[count:], *region.sector
        )
        with deadline.share(0.3):
            if (start := feasible(programme, work)) is not None:
                multiplier = tuned(programme, start, work)
                known |= {
                    (each.output, each.op): multiplier[span] for each, span in region.spans.items()
                } | known
    if (found := known.get((node.output, node.op))) is not None and len(found) == len(system.lo):
        return {"multiplier": found / found.log().mean().exp()}
    own = _own(LoopMultiplier(system), proposer, path)
    return {"multiplier": own["multiplier"] / own["multiplier"].log().mean().exp()} if own else {}
