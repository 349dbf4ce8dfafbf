"""Completes a certificate of version 1, whose slopes were stored by their place in a batch.

Those have no counterpart, so they are searched for again. So are more splits, if its tree falls just short.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from lipcheck import budget
from lipcheck.graph import Answer, NoBound, Unproved
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.engine.slopes import Tuning
from lipcheck.proof.engine.tree import Tree, replay_tree
from lipcheck.proof.questions.bounds import Splits
from lipcheck.proof.questions.rows import RowSplits
from lipcheck.search.effort import Effort
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.proposer import Proposer
from lipcheck.search.questions.jacobian import SteepestSlope


class Migration(Proposer):
    def __init__(self, certificate: Certificate, effort: Effort) -> None:
        was_tight = any(path.endswith("/work") for path in certificate.answers)
        claim = certificate.upper
        super().__init__(replace(effort, tight=was_tight, gap=None, limit=claim, claim=claim))
        self.stored = certificate.choices().source
        self.rests_on_a_tree = "tree" in certificate.answers

    def __call__(self, path: str, question: object) -> Answer:
        if isinstance(question, Tuning) or (isinstance(question, RowSplits) and not self.rests_on_a_tree):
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
        return _Completion(asked, self).tree(Tree.read(question, stored)) or stored


class _Completion(SteepestSlope):
    """It gives up soon, since a tree that is far off was made for another problem."""

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        self.work = min(self.work, 3 * work + budget.QUICK_TREE_WORK)
        return super().goes_on(frontier, work, spent)
