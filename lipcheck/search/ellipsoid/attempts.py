"""Decides which plans a model can afford, and offers multipliers for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, replace
from itertools import count
from typing import Any

import torch

from lipcheck import deadline
from lipcheck.graph import Answer, Graph
from lipcheck.ops import Weighted
from lipcheck.progress import announce
from lipcheck.proof.ellipsoid.bounds import MOST_WORK, RESOLUTIONS, WIDEST, Attempt
from lipcheck.proof.ellipsoid.check import Multipliers, Ratio
from lipcheck.proof.ellipsoid.planner import Capacity
from lipcheck.proof.ellipsoid.steps import Plan
from lipcheck.rounding import root
from lipcheck.search.ellipsoid.multipliers import Recipe, closed_form, settled
from lipcheck.search.ellipsoid.search import Search, Trial, frequency_counts, quick_recipes, trial_work
from lipcheck.search.proposer import Proposer, propose

_QUICK = Capacity(width=1024, entries=2**23, unrolled=128)
_QUICK_WORK, _QUICK_WORK_PER_STEP = 4e9, 2e7

_THOROUGH = (
    Capacity(2048, 2**27, 128),
    Capacity(1024, 2**25, 128),
    Capacity(512, 2**22, 128),
    Capacity(128, 2**18, 128),
)
"""Tried in turn until a proof costs at most `MOST_WORK`."""
_UNROLLED = Capacity(width=2048, entries=2**26, unrolled=2048)
_MOST_UNROLLED_WORK = 1.5e11
_COVERING_WORK = 3e11
"""A finer grid than this affords would take off less than a thousandth for each layer."""
_MOST_FREQUENCIES, _MOST_TUNED_FREQUENCIES = 2**18, 2**12
"""On a covering grid. Choices that suit a coarse one also suit a fine one, which then only proves them."""
_FREQUENCY_WORK = 1e5
"""For all the steps of a small plan."""
_SHARE, _SHARE_BEFORE_BRANCHING = 0.6, 0.35
_PROOFS = 3
"""A plan is tried only if the clock leaves time to prove it this often."""

Offer = tuple[Capacity, Callable[[Any], Answer]]
"""A plan, and what answers the questions of its steps."""


@propose.register
def _attempt(question: Attempt, proposer: Proposer, path: str) -> Answer:
    parent = path.rpartition("/")[0]
    if not question.number:
        with torch.inference_mode(False):
            proposer.scratch[parent] = (_tuned if question.tuned else _quick)(question, proposer)
    with torch.inference_mode(False):
        offer = next(proposer.scratch[parent], None)
    if offer is None:
        return {}
    limits, proposer.scratch[path] = offer
    return {"limits": torch.tensor(astuple(limits))}


@propose.register
def _step(question: Multipliers | Ratio, proposer: Proposer, path: str) -> Answer:
    return proposer.scratch[path.rpartition("/")[0]](question)


def _following(recipe: Recipe) -> Callable[[Any], Answer]:
    return lambda question: settled(question, recipe[question.step])[0]


def _repeating(outcome: Trial) -> Callable[[Any], Answer]:
    return lambda question: outcome.answers[question.step]


def _layer_work(graph: Graph) -> float:
    """Less than any plan that carries all the layers costs, and known before planning."""
    layers = [(node.op, node.output) for node in graph.nodes if isinstance(node.op, Weighted)]
    return sum(min(y.shape[op.channel_axis], _QUICK.width) ** 2 * y.size for op, y in layers)


def _quick(question: Attempt, proposer: Proposer) -> Iterator[Offer]:
    """With next to no search, if that takes little time."""
    graph = question.layerwise.graph
    budget = _QUICK_WORK + _QUICK_WORK_PER_STEP * len(graph.nodes)
    if question.any_size:
        plans = _finest(question, _QUICK, budget)
    else:
        plans = _first_within(question, [_QUICK], budget) if _layer_work(graph) <= budget else {}
    for limits, plan in plans.items():
        for recipe in quick_recipes(plan, proposer.effort.device):
            yield limits, _following(recipe)
            if proposer.is_late:
                return


def _first_within(question: Attempt, ladder: Iterable[Capacity], work: float) -> dict[Capacity, Plan]:
    plans = ((limits, question.plan_within(limits)) for limits in ladder)
    return next(({limits: plan} for limits, plan in plans if plan and plan.total_work <= work), {})


def _finest(
    question: Attempt, limits: Capacity, work: float, frequencies: float = _MOST_FREQUENCIES
) -> dict[Capacity, Plan]:
    """The finest covering grid on which the plan is as wide as on the coarsest, and affordable."""
    ladder = [replace(limits, entries=WIDEST.entries, resolution=points) for points in RESOLUTIONS]
    if not (found := _first_within(question, ladder[-1:], work)):
        return {}
    steps = len(found[ladder[-1]].steps)
    for finer in reversed(ladder[:-1]):
        if not (plan := question.plan_within(finer)) or plan.total_work > work or len(plan.steps) != steps:
            break
        if max(frequency_counts(plan)) > frequencies:
            break
        found = {finer: plan}
    return found


def _plans(question: Attempt) -> dict[Capacity, Plan]:
    """By frequency, and also entry by entry if the feature maps are so small that this is cheap."""
    most = min(MOST_WORK, deadline.affordable(2 / _PROOFS))
    if question.any_size:
        works = [min(work, most) for work in (_COVERING_WORK, MOST_WORK)]
        frequencies = min(_MOST_FREQUENCIES, most / _FREQUENCY_WORK)
        ladder = (_finest(question, limits, work, frequencies) for limits in _THOROUGH for work in works)
        return next(filter(None, ladder), {})
    if not (found := _first_within(question, _THOROUGH, most)):
        return {}
    ((limits, plan),) = found.items()
    unrolled = question.plan_within(_UNROLLED) if any(space.rank for space in plan.work) else None
    if unrolled and plan.total_work != unrolled.total_work <= min(_MOST_UNROLLED_WORK, most / 2):
        return {limits: plan, _UNROLLED: unrolled}
    return {limits: plan}


def _tuned(question: Attempt, proposer: Proposer) -> Iterator[Offer]:
    """The best that a search of a fixed length finds for each plan."""
    effort = proposer.effort
    if not proposer.is_worth_tuning() or deadline.has_passed():
        return iter(())
    on_a_range = all(question.layerwise.boxes[x].is_finite for x in question.layerwise.graph.inputs)
    branches = effort.gap is not None or (effort.limit is not None and on_a_range)
    with deadline.share(_SHARE_BEFORE_BRANCHING if branches else _SHARE):
        plans = _plans(question)
        if not (question.any_size and plans):
            return (
                (limits, _repeating(best)) for limits, best in _searched(question, plans, proposer).items()
            )
        ((fine, plan),) = plans.items()
        found = _searched(
            question, _finest(question, fine, plan.total_work, _MOST_TUNED_FREQUENCIES), proposer
        )
    offers: list[Offer] = []
    for limits, best in found.items():
        offers.append((limits, _repeating(best)))
        if limits != fine and len(steps := closed_form(plan)) == len(best.choices):
            offers.append((fine, _following(dict(zip(steps, best.choices.values(), strict=True)))))
    return iter(offers)


def _searched(question: Attempt, plans: dict[Capacity, Plan], proposer: Proposer) -> dict[Capacity, Trial]:
    searches = {limits: Search(plan, proposer.effort.device) for limits, plan in plans.items()}
    task = "Tightening the margins" if question.known is None else "Tightening the bound"
    done, ticks, best = count(), sum(search.ticks for search in searches.values()), question.known

    def show(step: int) -> None:
        announce(task, step, ticks, "" if best is None else f"best so far {best:.4g}")

    for place, search in enumerate(searches.values()):
        # The last trial and the proof come after the search has ended.
        spare = max(0.1, 1 - trial_work(search.plan) / max(1.0, deadline.affordable()))
        with deadline.share(spare / (len(searches) - place)):
            for outcome in search.run(lambda: show(next(done))):
                best = best and min(root(outcome.block.peak), best)
    if searches:
        show(ticks)
    return {limits: search.best for limits, search in searches.items() if search.best}
