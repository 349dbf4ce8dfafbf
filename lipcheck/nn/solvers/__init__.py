"""Solvers for z = step(z), one sample a row. They run off the tape and know no layers."""

from lipcheck.nn.solvers.problems import Adjoint, Equation, Recurrence, RecurrenceAdjoint, Reflection
from lipcheck.nn.solvers.solve import SOLVERS, Convergence, Solution, default_tolerance, solve

__all__ = [
    "SOLVERS", "Adjoint", "Convergence", "Equation", "Recurrence", "RecurrenceAdjoint", "Reflection",
    "Solution", "default_tolerance", "solve",
]  # fmt: skip
