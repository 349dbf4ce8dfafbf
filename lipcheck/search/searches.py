"""Gathers every search, each of which registers the type of question that it answers."""

from lipcheck.search import norms, pilot
from lipcheck.search.effort import Effort
from lipcheck.search.ellipsoid import attempts
from lipcheck.search.engine import tune
from lipcheck.search.loops import multipliers
from lipcheck.search.proposer import Proposer
from lipcheck.search.questions import entries, jacobian, rows

__all__ = [
    "attempts",
    "entries",
    "jacobian",
    "multipliers",
    "norms",
    "pilot",
    "proposer_for",
    "rows",
    "tune",
]


def proposer_for(effort: Effort) -> Proposer:
    return Proposer(effort)
