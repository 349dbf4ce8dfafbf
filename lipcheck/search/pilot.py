"""Leads the searches of one analysis: which are still worth their time, and how ranks agree on that."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Answer
from lipcheck.graph.box import exact
from lipcheck.ops.implicit.monotone import LoopMultiplier
from lipcheck.proof.ellipsoid.bounds import Attempt
from lipcheck.proof.ellipsoid.check import Multipliers, Ratio
from lipcheck.proof.ellipsoid.loops import JointMultiplier
from lipcheck.proof.engine.slopes import Tuning
from lipcheck.proof.methods import Allowance, Method, Time
from lipcheck.proof.problem import Problem
from lipcheck.rounding import float_above
from lipcheck.search.effort import Effort
from lipcheck.search.lower import SlopeSearch
from lipcheck.search.proposer import Proposer, led, propose

_TIMED = (Method, Time, Allowance, Tuning, Attempt, Multipliers, Ratio, LoopMultiplier, JointMultiplier)
"""Questions that every rank asks, and whose answers depend on the clock."""


@propose.register
def _method(question: Method, proposer: Proposer, path: str) -> Answer:
    is_needless = path.endswith("methods/linear") and proposer.is_close  # The others cost little.
    return {"omitted": torch.tensor(1)} if proposer.is_late or is_needless else {}


@propose.register
def _time(question: Time, proposer: Proposer, path: str) -> Answer:
    return {"work": exact(max(budget.DEFAULT_WORK, deadline.affordable(0.5)))} if deadline.is_set() else {}


class Pilot(Proposer):
    def __init__(self, problem: Problem, effort: Effort, data: Tensor | None = None) -> None:
        """`data` holds flat starting points."""
        super().__init__(effort)
        self.problem = problem
        self.slopes = SlopeSearch(problem, effort, data) if effort.observe else None
        self.lone_layer = self.slopes.lone_layer() if self.slopes else None
        if self.lone_layer is None:
            self._observe()
        self.left_after_ranges = (1 - budget.RANGES_SHARE) * deadline.remaining()

    def _observe(self) -> None:
        place, self.lone_layer = self.lone_layer, None
        if search := self.slopes:
            top = self.notes.get(f"layers/{place}")
            find = (
                search.quick
                if place is None or not top
                else partial(search.along_singular_vector, place, top.vector)
            )
            with deadline.share(budget.QUICK_SHARE):
                self.witness = led(find)

    def __call__(self, path: str, question: object) -> Answer:
        if isinstance(question, Method) and self.lone_layer is not None:  # The layers are proved by now.
            self.gather()
            self._observe()
        if isinstance(question, Method) and question.norm is self.problem.norm:
            self.upper = min(self.upper, float_above(question.known))
        if isinstance(question, Attempt) and question.tuned and self.effort.tight and self.must_decide:
            self.search_longer()  # A violation would spare the tuning.
        if not isinstance(question, _TIMED):
            return super().__call__(path, question)
        self.answers[path] = led(lambda: self._answer(path, question))
        return self.answers[path]

    def _answer(self, path: str, question: object) -> Answer:
        if isinstance(question, Tuning) and path.startswith("ranges/") and deadline.is_set():
            with deadline.within(deadline.remaining() - self.left_after_ranges):
                return propose(question, self, path)
        if isinstance(question, Allowance):
            if (
                work := deadline.affordable(budget.LINEAR_SHARE)
            ) <= budget.DEFAULT_WORK or not self.is_worth_tuning():
                return {}
            return {name: most.clamp(max=work) for name, most in propose(question, self, path).items()}
        return propose(question, self, path)
