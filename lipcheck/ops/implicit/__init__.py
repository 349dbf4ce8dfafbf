"""The layers of `lipcheck.nn`, each as one operator whose bound holds for its exact solution."""

from lipcheck.ops.implicit.equilibrium import MonotoneEquilibrium, with_explicit_layers
from lipcheck.ops.implicit.fixed_point import FixedPointSolution
from lipcheck.ops.implicit.nested import Body, Nested, OdeSolution
from lipcheck.ops.implicit.nonlinearity import Nonlinearity
from lipcheck.ops.implicit.quadratic import QuadraticProgram
from lipcheck.ops.implicit.solved import Solved

__all__ = [
    "Body",
    "FixedPointSolution",
    "MonotoneEquilibrium",
    "Nested",
    "Nonlinearity",
    "OdeSolution",
    "QuadraticProgram",
    "Solved",
    "with_explicit_layers",
]
