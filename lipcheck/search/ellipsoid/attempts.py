"""Decides which plans a model can afford, and offers multipliers for each."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, replace
from itertools import accumulate, count
from typing import Any

import torch

from lipcheck import budget, deadline
from lipcheck.graph import Answer, Graph
from lipcheck.ops import Weighted
from lipcheck.progress import announce
from lipcheck.proof.ellipsoid.bounds import Attempt
from lipcheck.proof.ellipsoid.check import Multipliers, Ratio
from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.proof.ellipsoid.sectors import SectorGraph
from lipcheck.proof.ellipsoid.steps import Plan
from lipcheck.proof.ellipsoid.tail import Tail, tail_of
from lipcheck.rounding import root
from lipcheck.search.ellipsoid.multipliers import Recipe, closed_form, settled
from lipcheck.search.ellipsoid.search import RecipeTrial, Search, frequency_counts, quick_recipes, trial_work
from lipcheck.search.proposer import Proposer, propose

_QUICK, _UNROLLED = Capacity(*budget.ELLIPSOID_QUICK_CAPACITY), Capacity(*budget.ELLIPSOID_UNROLLED_CAPACITY)
_THOROUGH = [Capacity(*each) for each in budget.ELLIPSOID_CAPACITIES]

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


def _repeating(outcome: RecipeTrial) -> Callable[[Any], Answer]:
    return lambda question: outcome.answers[question.step]


@propose.register
def _tail(question: Tail, proposer: Proposer, path: str) -> Answer:
    """As many of the last layers as the default's work affords, and two at least."""
    works, most = _layer_works(question.layerwise.graph), budget.ELLIPSOID_TAIL_WORK
    from_each = zip(reversed(works), accumulate(reversed(works.values())), strict=True)
    places = [place for place, work in from_each if work <= most][1 : len(works) - 1]

    aside = Proposer(proposer.effort)

    def is_too_dear(first: int) -> bool:
        plan = plan_for(SectorGraph(tail_of(question.layerwise, first), aside.choices), _QUICK)
        return plan is not None and plan.total_work > most

    affordable = bisect_left(places, True, key=is_too_dear)
    return {"first": torch.tensor(places[affordable - 1])} if affordable else {}


def _layer_works(graph: Graph) -> dict[int, int]:
    """By each layer's place. Less than any plan pays to carry it, and known before planning."""
    return {
        place: min(node.output.shape[node.op.channel_axis], _QUICK.width) ** 2 * node.output.size
        for place, node in enumerate(graph.nodes)
        if isinstance(node.op, Weighted)
    }


def _quick(question: Attempt, proposer: Proposer) -> Iterator[Offer]:
    """With next to no search, if that takes little time."""
    graph = question.layerwise.graph
    work = budget.ELLIPSOID_QUICK_WORK + budget.ELLIPSOID_QUICK_WORK_PER_NODE * len(graph.nodes)
    if question.any_size:
        plans = _finest(question, _QUICK, work)
    else:
        plans = _first_within(question, [_QUICK], work) if sum(_layer_works(graph).values()) <= work else {}
    for limits, plan in plans.items():
        for recipe in quick_recipes(plan, proposer.effort.device):
            yield limits, _following(recipe)
            if proposer.is_late:
                return


def _first_within(question: Attempt, ladder: Iterable[Capacity], work: float) -> dict[Capacity, Plan]:
    plans = ((limits, question.plan_within(limits)) for limits in ladder)
    return next(({limits: plan} for limits, plan in plans if plan and plan.total_work <= work), {})


def _finest(
    question: Attempt, limits: Capacity, work: float, frequencies: float = budget.ELLIPSOID_FREQUENCIES
) -> dict[Capacity, Plan]:
    """The finest covering grid on which the plan is as wide as on the coarsest, and affordable."""
    ladder = [
        replace(limits, entries=Capacity(*budget.ELLIPSOID_WIDEST).entries, resolution=points)
        for points in budget.ELLIPSOID_RESOLUTIONS
    ]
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
    most = min(budget.ELLIPSOID_MOST_WORK, deadline.affordable(2 / budget.ELLIPSOID_PROOFS))
    if question.any_size:
        works = [min(work, most) for work in (budget.ELLIPSOID_COVERING_WORK, budget.ELLIPSOID_MOST_WORK)]
        frequencies = min(budget.ELLIPSOID_FREQUENCIES, most / budget.ELLIPSOID_COVERING_FREQUENCY_WORK)
        ladder = (_finest(question, limits, work, frequencies) for limits in _THOROUGH for work in works)
        return next(filter(None, ladder), {})
    if not (found := _first_within(question, _THOROUGH, most)):
        return {}
    ((limits, plan),) = found.items()
    unrolled = question.plan_within(_UNROLLED) if any(space.rank for space in plan.work) else None
    if unrolled and plan.total_work != unrolled.total_work <= min(budget.ELLIPSOID_UNROLLED_WORK, most / 2):
        return {limits: plan, _UNROLLED: unrolled}
    return {limits: plan}


def _tuned(question: Attempt, proposer: Proposer) -> Iterator[Offer]:
    """The best that a search of a fixed length finds for each plan."""
    effort = proposer.effort
    if not proposer.is_worth_tuning() or deadline.has_passed():
        return iter(())
    on_a_range = all(question.layerwise.boxes[x].is_finite for x in question.layerwise.graph.inputs)
    branches = effort.gap is not None or (effort.limit is not None and on_a_range)
    with deadline.share(budget.ELLIPSOID_SHARE_BEFORE_BRANCHING if branches else budget.ELLIPSOID_SHARE):
        plans = _plans(question)
        if not (question.any_size and plans):
            return (
                (limits, _repeating(best)) for limits, best in _searched(question, plans, proposer).items()
            )
        ((fine, plan),) = plans.items()
        found = _searched(
            question, _finest(question, fine, plan.total_work, budget.ELLIPSOID_TUNED_FREQUENCIES), proposer
        )
    offers: list[Offer] = []
    for limits, best in found.items():
        offers.append((limits, _repeating(best)))
        if limits != fine and len(steps := closed_form(plan)) == len(best.choices):
            offers.append((fine, _following(dict(zip(steps, best.choices.values(), strict=True)))))
    return iter(offers)


def _searched(
    question: Attempt, plans: dict[Capacity, Plan], proposer: Proposer
) -> dict[Capacity, RecipeTrial]:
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
