"""Proposes choices and tries them. Counts of work set the length of a search, and a timeout cuts it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lipcheck import budget, deadline
from lipcheck.graph import Answer, Choices, Unproved
from lipcheck.proof.ellipsoid.check import check_plan
from lipcheck.proof.ellipsoid.interpreter import Block
from lipcheck.proof.ellipsoid.steps import Enclose, Map, Plan, PlanStep, Project
from lipcheck.search.ellipsoid.ascent import Ascent
from lipcheck.search.ellipsoid.multipliers import Recipe, closed_form, settled
from lipcheck.search.ellipsoid.tuning import Tuner


@dataclass(frozen=True)
class RecipeTrial:
    """A trial of the proof, by which the search compares recipes."""

    block: Block
    choices: Recipe
    """As the trial settled them."""
    answers: Mapping[PlanStep, Answer]

    @property
    def score(self) -> float:
        """The mean logarithm of the bounds."""
        return self.block.mean_log.item() / 2


def frequency_counts(plan: Plan) -> list[int]:
    return [step.space.frequency_count for step in plan.steps if isinstance(step, Map | Enclose)]


def trial_work(plan: Plan) -> float:
    return plan.total_work + budget.ELLIPSOID_FREQUENCY_WORK * sum(frequency_counts(plan))


def _climbing(plan: Plan) -> tuple[int, int]:
    """The columns and the climbs. A column holds every tap's input at every frequency."""
    columns, climbs = next(effort for most, *effort in budget.ELLIPSOID_ASCENTS if plan.total_work <= most)
    entries = sum(
        step.space.frequency_count * len(link.stencil.offsets) * step.space.width(link.node.inputs[0])
        for step in plan.steps
        if isinstance(step, Map)
        for link in step.links
        if link.stencil
    )
    most = budget.ELLIPSOID_CLIMBING_ENTRIES + plan.total_work / budget.ELLIPSOID_WORK_PER_ENTRY
    allowed = most / max(1, entries)
    columns = max(budget.ELLIPSOID_FEWEST_COLUMNS, min(columns, int(allowed / climbs)))
    return columns, max(budget.ELLIPSOID_FEWEST_CLIMBS, min(climbs, int(allowed / columns)))


def trial(
    plan: Plan, recipe: Recipe, device: str, tick: Callable[[], None] = lambda: None
) -> RecipeTrial | None:
    found: Recipe = {}
    answers: dict[PlanStep, Answer] = {}

    def answer(path: str, question: Any) -> Answer:
        tick()
        answers[question.step], found[question.step] = settled(question, recipe[question.step])
        return answers[question.step]

    try:
        return RecipeTrial(check_plan(plan, Choices(answer, device)), found, answers)
    except Unproved:
        return None


def quick_recipes(plan: Plan, device: str) -> Iterator[Recipe]:
    """The closed form, and a few climbs if cheap. Both scale exactly as the weights do."""
    plain = closed_form(plan)
    yield plain
    most = budget.ELLIPSOID_QUICK_CLIMB_WORK + budget.ELLIPSOID_QUICK_CLIMB_WORK_PER_STEP * len(plan.steps)
    if len(plain) > 1 and plan.total_work <= most:
        like = torch.zeros((), dtype=torch.float64, device=device)
        ascent = Ascent(plan, budget.ELLIPSOID_QUICK_COLUMNS, like)
        for _ in range(budget.ELLIPSOID_QUICK_CLIMBS):
            ascent.climb(budget.ELLIPSOID_QUICK_STIR)
        yield ascent.choices(budget.ELLIPSOID_QUICK_HEADROOM)
        if any(isinstance(step, Enclose) and not step.uncertainty.all() for step in plain):
            yield ascent.choices(budget.ELLIPSOID_NARROWED_HEADROOM)


class Search:
    """Climbs the dual, proves what that suggests, and polishes the best if passes over the plan are cheap."""

    def __init__(self, plan: Plan, device: str) -> None:
        self.plan, self.device, work = plan, device, plan.total_work
        dtype = torch.float32 if work > budget.ELLIPSOID_SINGLE_PRECISION_WORK else torch.float64
        self.like = torch.zeros((), dtype=dtype, device=device)
        self.columns, climbs = _climbing(plan)
        self.climbs = climbs if len(closed_form(plan)) > 1 else 1
        self.least_headrooms = budget.ELLIPSOID_LEAST_HEADROOMS[
            : max(1, int(budget.ELLIPSOID_ALL_PROOFS_WORK / work))
        ]
        affordable = int(budget.ELLIPSOID_POLISH_WORK / trial_work(plan))
        evaluations = min(affordable, budget.ELLIPSOID_MOST_EVALUATIONS)
        self.barriers = (
            budget.ELLIPSOID_BARRIERS if evaluations >= budget.ELLIPSOID_FEWEST_EVALUATIONS else ()
        )
        self.evaluations = evaluations // len(budget.ELLIPSOID_BARRIERS)
        proofs = len(self.least_headrooms) + len(self.barriers) + 1
        self.ticks = self.climbs + proofs * len(closed_form(plan)) + self.evaluations * len(self.barriers)
        self.best: RecipeTrial | None = None
        self.floor = -math.inf

    def run(self, tick: Callable[[], None]) -> Iterator[RecipeTrial]:
        for choices in self._proposals(tick):
            if outcome := trial(self.plan, choices, self.device, tick):
                yield outcome
                if self.best is None or outcome.score < self.best.score:
                    self.best = outcome
                if self.best.score <= self.floor + budget.ELLIPSOID_CLOSE_ENOUGH:
                    return
            if self.best and deadline.has_passed():
                return

    def _proposals(self, tick: Callable[[], None]) -> Iterator[Recipe]:
        yield from self._climbed(tick)
        if self.best is None:
            yield closed_form(self.plan)
        if self.best is None or not self.best.choices or not self.barriers:
            return
        tuner = Tuner(self.plan, self.best.choices, self.like)
        for barrier in self.barriers:
            recent: deque[float] = deque(maxlen=budget.ELLIPSOID_PATIENCE)
            for value in tuner.descend(barrier, self.evaluations):
                tick()
                recent.append(value)
                stalled = len(recent) == recent.maxlen and recent[0] - value < budget.ELLIPSOID_LEAST_GAIN
                if stalled or deadline.has_passed():
                    break
            yield tuner.choices

    def _climbed(self, tick: Callable[[], None]) -> list[Recipe]:
        ascent, height = Ascent(self.plan, self.columns, self.like), -math.inf
        with deadline.share(budget.ELLIPSOID_CLIMBING_SHARE):
            for done in deadline.paced(self.climbs):
                height = ascent.climb(
                    budget.ELLIPSOID_FIRST_STIR
                    * (budget.ELLIPSOID_LAST_STIR / budget.ELLIPSOID_FIRST_STIR)
                    ** (done * (1 - 1 / self.climbs))
                )
                tick()
        if not isinstance(self.plan.steps[-1], Project):
            self.floor = height
        return [ascent.choices(least) for least in self.least_headrooms]
