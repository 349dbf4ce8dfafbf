"""Completes a certificate of version 1, whose slopes were stored by their place in a batch.

Those have no counterpart, so they are searched for again. So are more splits, if its tree falls just short,
and the numbers that were fitted to the ranges and the equilibrium gains of its day, if they no longer fit.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from lipcheck import budget
from lipcheck.graph import Answer, NoBound, Unproved
from lipcheck.graph.choices import entry
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.ops.implicit.monotone import LoopMultiplier, System
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.engine.slopes import Tuning
from lipcheck.proof.engine.tree import Tree, replay_tree
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.bounds import Splits
from lipcheck.proof.questions.rows import RowSplits
from lipcheck.proof.replay import Proof, replay
from lipcheck.search.effort import Effort
from lipcheck.search.engine.frontier import Frontier
from lipcheck.search.loops.multipliers import best_of, least_gains
from lipcheck.search.proposer import Proposer
from lipcheck.search.questions.jacobian import SteepestSlope


def replay_version_1(problem: Problem, certificate: Certificate, effort: Effort) -> Proof:
    was_tight = any(path.endswith("/work") or "tuned/" in path for path in certificate.answers)
    effort = replace(effort, tight=was_tight, gap=None, limit=None, claim=certificate.upper)
    proof = replay(problem, _Migration(certificate, effort).choices, entry_gains=effort.gains)
    has_loops = any(isinstance(node.op, MonotoneEquilibrium) for node in problem.graph.nodes)
    has_ranges = any(box.is_finite for box in problem.region.boxes.values())
    if "tree" in certificate.answers or not (has_ranges or has_loops):
        return proof
    # Tuning and branching are dear, so only a near miss gets them.
    insisting = replace(effort, tight=True, limit=certificate.upper)
    for each, furthest in ((effort, math.inf), (insisting, 1.1 * certificate.upper)):
        if proof.upper and certificate.upper < proof.upper.bound <= (math.inf if has_loops else furthest):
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
        if isinstance(question, LoopMultiplier) and stored:
            return _rescaled(question.system, entry(stored, "multiplier", (len(question.system.lo),)))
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


def _rescaled(system: System, multiplier: Tensor) -> Answer:
    """Version 1 divided U by the power of two above its norm, and checked its gain with some room."""
    size = matrix_norm(system.hi[:, None] * system.inward.values, 2).item()
    candidates = [multiplier / 2.0 ** (math.frexp(size)[1] + more) for more in (0, 1)]
    return best_of(
        system, ((each, least_gains(system, each, torch.tensor([0])).item()) for each in candidates)
    )


class _Completion(SteepestSlope):
    """It gives up soon, since a tree that is far off was made for another problem."""

    def goes_on(self, frontier: Frontier, work: float, spent: float) -> bool:
        self.work = min(self.work, 3 * work + budget.QUICK_TREE_WORK)
        return super().goes_on(frontier, work, spent)
