"""Finds the period of a formula's slope, if x reaches it only through sines, cosines and a straight term."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor

from lipcheck.graph import Box, Graph
from lipcheck.graph.box import exact
from lipcheck.ops.curves import Wave
from lipcheck.ops.entrywise import Activation, Add, Diagonal
from lipcheck.ops.formulas.intervals import ONE, ZERO, negated, plus, times


def period_of(formula: Graph) -> tuple[Tensor, Box]:
    """At least some P > 0 with f(x + P) = f(x) + drift P, or infinity. Also the drift."""
    drifts, rates = {formula.inputs[0]: ONE}, []
    for node in formula.nodes:
        op, given, drift = node.op, [drifts[value] for value in node.inputs], ZERO
        if isinstance(op, Diagonal):
            drift = times(given[0], op.slopes())
        elif isinstance(op, Add):
            drift = plus(given[0], negated(given[1]) if op.subtract else given[1])
        elif any(each.magnitude.any() for each in given):
            if not (isinstance(op, Activation) and isinstance(op.curve, Wave)):
                return exact(math.inf), ONE
            rates.append(given[0])
        drifts[node.output] = drift
    if len(rates) == 1:
        rate = rates[0].least_magnitude
    else:
        rate = reduce(
            _divisor, (each.magnitude.where(each.lo == each.hi, math.nan) for each in rates), ZERO.lo
        )
    return (math.tau / rate.nan_to_num(0.0) * (1 + 1e-12)), drifts[formula.outputs[0]]


def _divisor(a: Tensor, b: Tensor) -> Tensor:
    """The greatest common one, or NaN. Euclid's remainders are exact, and a long period is of no use."""
    for _ in range(8):
        a, b = torch.where(b == 0, a, b), torch.where(b == 0, b, a.fmod(b))
    return a.where(b == 0, math.nan)
