"""Gathers every search, each of which registers the type of question that it answers."""

from lipcheck.search import equilibrium, norms, pilot
from lipcheck.search.branching import growth
from lipcheck.search.effort import Effort
from lipcheck.search.ellipsoid import attempts
from lipcheck.search.linear import slopes
from lipcheck.search.proposer import Proposer

__all__ = ["attempts", "equilibrium", "growth", "norms", "pilot", "proposer_for", "slopes"]


def proposer_for(effort: Effort) -> Proposer:
    return Proposer(effort)
