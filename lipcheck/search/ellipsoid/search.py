"""Proposes choices and tries them. Counts of work set the length of a search, and a timeout cuts it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lipcheck import deadline
from lipcheck.graph import Answer, Choices, Unproved
from lipcheck.proof.ellipsoid.check import check_plan
from lipcheck.proof.ellipsoid.interpreter import Block
from lipcheck.proof.ellipsoid.steps import Enclose, Map, Plan, PlanStep, Project
from lipcheck.search.ellipsoid.ascent import Ascent
from lipcheck.search.ellipsoid.multipliers import Recipe, closed_form, settled
from lipcheck.search.ellipsoid.tuning import Tuner

_QUICK_CLIMBS, _QUICK_COLUMNS, _QUICK_STIR, _QUICK_HEADROOM = 6, 6, 0.03, 1.45
_NARROWED_HEADROOM = 1.15
"""Where ranges fix some slopes, a few climbs come nearer the top, and less headroom is often better."""
_QUICK_WORK, _QUICK_WORK_PER_STEP = 1e9, 1e7

_EFFORTS = ((2e9, 16, 120), (1e11, 8, 120), (1e12, 4, 90), (math.inf, 3, 60))
"""For plans up to this much work, the columns and the climbs of the ascent."""
_CLIMBING_ENTRIES, _WORK_PER_ENTRY = 1.5e8, 8
"""All climbs together may fill this many entries, and one more for so much of the plan's work."""
_FEWEST_COLUMNS, _FEWEST_CLIMBS = 2, 30
_FREQUENCY_WORK = 15_000
"""What a step costs at each frequency, however few the channels."""
_FIRST_STIR, _LAST_STIR = 0.1, 0.01
_LEAST_HEADROOMS = (1.25, 1.1, 1.02)
"""Tried in turn. A high one is safe where the ascent is still far from the top; a low one loses less."""
_ALL_PROOFS_WORK = 6e12
_SINGLE_PRECISION_WORK = 2e9

_POLISH_WORK = 1.2e11
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 12, 450
_BARRIERS = (3e-3, 5e-4, 1e-4)
_PATIENCE, _LEAST_GAIN = 30, 2e-4
_CLOSE_ENOUGH = 1e-3
"""A search ends this near to the figure that the ascent shows to be out of reach."""


@dataclass(frozen=True)
class Trial:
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
    return plan.total_work + _FREQUENCY_WORK * sum(frequency_counts(plan))


def _climbing(plan: Plan) -> tuple[int, int]:
    """The columns and the climbs. A column holds every tap's input at every frequency."""
    columns, climbs = next(effort for most, *effort in _EFFORTS if plan.total_work <= most)
    entries = sum(
        step.space.frequency_count * len(link.stencil.offsets) * step.space.width(link.node.inputs[0])
        for step in plan.steps
        if isinstance(step, Map)
        for link in step.links
        if link.stencil
    )
    allowed = (_CLIMBING_ENTRIES + plan.total_work / _WORK_PER_ENTRY) / max(1, entries)
    columns = max(_FEWEST_COLUMNS, min(columns, int(allowed / climbs)))
    return columns, max(_FEWEST_CLIMBS, min(climbs, int(allowed / columns)))


def trial(plan: Plan, recipe: Recipe, device: str, tick: Callable[[], None] = lambda: None) -> Trial | None:
    found: Recipe = {}
    answers: dict[PlanStep, Answer] = {}

    def answer(path: str, question: Any) -> Answer:
        tick()
        answers[question.step], found[question.step] = settled(question, recipe[question.step])
        return answers[question.step]

    try:
        return Trial(check_plan(plan, Choices(answer, device)), found, answers)
    except Unproved:
        return None


def quick_recipes(plan: Plan, device: str) -> Iterator[Recipe]:
    """The closed form, and a few climbs if cheap. Both scale exactly as the weights do."""
    plain = closed_form(plan)
    yield plain
    if len(plain) > 1 and plan.total_work <= _QUICK_WORK + _QUICK_WORK_PER_STEP * len(plan.steps):
        ascent = Ascent(plan, _QUICK_COLUMNS, torch.zeros((), dtype=torch.float64, device=device))
        for _ in range(_QUICK_CLIMBS):
            ascent.climb(_QUICK_STIR)
        yield ascent.choices(_QUICK_HEADROOM)
        if any(isinstance(step, Enclose) and not step.uncertainty.all() for step in plain):
            yield ascent.choices(_NARROWED_HEADROOM)


class Search:
    """Climbs the dual, proves what that suggests, and polishes the best if passes over the plan are cheap."""

    def __init__(self, plan: Plan, device: str) -> None:
        self.plan, self.device, work = plan, device, plan.total_work
        dtype = torch.float32 if work > _SINGLE_PRECISION_WORK else torch.float64
        self.like = torch.zeros((), dtype=dtype, device=device)
        self.columns, climbs = _climbing(plan)
        self.climbs = climbs if len(closed_form(plan)) > 1 else 1
        self.least_headrooms = _LEAST_HEADROOMS[: max(1, int(_ALL_PROOFS_WORK / work))]
        evaluations = min(int(_POLISH_WORK / trial_work(plan)), _MOST_EVALUATIONS)
        self.barriers = _BARRIERS if evaluations >= _FEWEST_EVALUATIONS else ()
        self.evaluations = evaluations // len(_BARRIERS)
        proofs = len(self.least_headrooms) + len(self.barriers) + 1
        self.ticks = self.climbs + proofs * len(closed_form(plan)) + self.evaluations * len(self.barriers)
        self.best: Trial | None = None
        self.floor = -math.inf

    def run(self, tick: Callable[[], None]) -> Iterator[Trial]:
        for choices in self._proposals(tick):
            if outcome := trial(self.plan, choices, self.device, tick):
                yield outcome
                if self.best is None or outcome.score < self.best.score:
                    self.best = outcome
                if self.best.score <= self.floor + _CLOSE_ENOUGH:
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
            recent: deque[float] = deque(maxlen=_PATIENCE)
            for value in tuner.descend(barrier, self.evaluations):
                tick()
                recent.append(value)
                if (len(recent) == _PATIENCE and recent[0] - value < _LEAST_GAIN) or deadline.has_passed():
                    break
            yield tuner.choices

    def _climbed(self, tick: Callable[[], None]) -> list[Recipe]:
        ascent, height = Ascent(self.plan, self.columns, self.like), -math.inf
        with deadline.share(0.7):
            for done in deadline.paced(self.climbs):
                height = ascent.climb(
                    _FIRST_STIR * (_LAST_STIR / _FIRST_STIR) ** (done * (1 - 1 / self.climbs))
                )
                tick()
        if not isinstance(self.plan.steps[-1], Project):
            self.floor = height
        return [ascent.choices(least) for least in self.least_headrooms]
