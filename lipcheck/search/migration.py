"""Completes a certificate of version 1, whose slopes were stored by their place in a batch.

Those have no counterpart, so they are searched for again. So are more splits, if its tree falls just short,
and the numbers that were fitted to the ranges of its day, if they no longer fit.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from lipcheck import budget
from lipcheck.graph import Answer, NoBound, Unproved
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.engine.slopes import Tuning
from lipcheck.proof.engine.tree import Tree, replay_tree
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.bounds import Splits
from lipcheck.proof.questions.rows import RowSplits
from lipcheck.proof.replay import Proof, replay
from lipcheck.search.effort import Effort
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.proposer import Proposer
from lipcheck.search.questions.jacobian import SteepestSlope


def replay_version_1(problem: Problem, certificate: Certificate, effort: Effort) -> Proof:
    was_tight = any(path.endswith("/work") or "tuned/" in path for path in certificate.answers)
    effort = replace(effort, tight=was_tight, gap=None, limit=None, claim=certificate.upper)
    proof = replay(problem, _Migration(certificate, effort).choices, entry_gains=effort.gains)
    if "tree" in certificate.answers or not any(box.is_finite for box in problem.region.boxes.values()):
        return proof
    # Tuning and branching are dear, so only a near miss gets them.
    insisting = replace(effort, tight=True, limit=certificate.upper)
    for each, furthest in ((effort, math.inf), (insisting, 1.1 * certificate.upper)):
        if proof.upper and certificate.upper < proof.upper.bound <= furthest:
            refitting = _Migration(certificate, each, refits=True)
            again = replay(problem, refitting.choices, entry_gains=effort.gains)
            proof = again if again.upper and again.upper.bound < proof.upper.bound else proof
    return proof


class _Migration(Proposer):
    def __init__(self, certificate: Certificate, effort: Effort, *, refits: bool = False) -> None:
        super().__init__(effort)
        self.stored, self.refits = certificate.choices().source, refits
        self.rests_on_a_tree = "tree" in certificate.answers

    def __call__(self, path: str, question: object) -> Answer:
        is_missing = isinstance(question, Tuning) or (
            isinstance(question, RowSplits) and not self.rests_on_a_tree
        )
        if is_missing or (self.refits and not path.startswith(("layers/", "gains"))):
            return super().__call__(path, question)
        stored = self.stored(path, question)
        if isinstance(question, Splits) and path == "tree" and stored:
            with suppress(NoBound, Unproved):
                return self._completed(question, stored)
        return stored

    def _completed(self, asked: Splits, stored: Answer) -> Answer:
        question = asked.question()
        if replay_tree(question, stored).item() <= (self.effort.claim or 0.0):
            return stored
        self.effort = replace(self.effort, limit=self.effort.claim)
        return _Completion(asked, self).tree(Tree.read(question, stored)) or stored


class _Completion(SteepestSlope):
    """It gives up soon, since a tree that is far off was made for another problem."""

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        self.work = min(self.work, 3 * work + budget.QUICK_TREE_WORK)
        return super().goes_on(frontier, work, spent)
