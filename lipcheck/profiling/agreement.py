"""Whether autograd's gradient is the slope of the outputs, which a custom gradient need not be."""

from __future__ import annotations

import math

import torch

from lipcheck.profiling.jacobian import gradients, typical_sizes
from lipcheck.profiling.trace import Stacks, Subject, Trace, as_rows, as_stacks
from lipcheck.search.norms.lanczos import noise

CLOSE = 0.05
_POINTS, _STEPS = 3, (1e-3, 1e-2, 1e-4, 1e-1)
_JITTER = 0.01
_ABOVE_ROUNDING = 100


def agreement(subject: Subject, sample: Stacks, first: Trace) -> float:
    """Autograd's slope over a difference quotient: the ratio nearest to 1 among some steps.

    It is taken beside the sample, as data often lies on a kink. It is 1 where the outputs do not move.
    """
    sizes, ratios = typical_sizes(as_rows(first.inputs)), list[float]()
    rounding = _ABOVE_ROUNDING * max(torch.finfo(each.dtype).eps for each in first.outputs.values())
    for seed in range(_POINTS):
        jitter, direction = sizes * noise((2, *sizes.shape), seed, sizes)
        here = Trace.of(subject, sample, as_stacks(_JITTER * jitter, first.inputs))
        y, found = as_rows(here.outputs).nan_to_num(0.0, 0.0, 0.0), len(ratios)
        for step in _STEPS:
            there = Trace.of(subject, sample, as_stacks(_JITTER * jitter + step * direction, first.inputs))
            if there.shapes != here.shapes:
                continue
            change = (as_rows(there.outputs) - as_rows(here.outputs)).nan_to_num(0.0, 0.0, 0.0)
            if not change.norm() > rounding * y[change != 0].norm():
                continue
            weights = as_stacks(change / change.norm(), here.outputs)
            pulled = as_rows(gradients(list(here.outputs.values()), list(here.inputs.values()), weights))
            moved = as_rows(there.inputs) - as_rows(here.inputs)
            if math.isfinite(ratio := float((pulled * moved).sum().abs() / change.norm())):
                ratios.append(ratio)
                if abs(ratio - 1) <= CLOSE:
                    return ratio
        if len(ratios) == found:
            return 1.0
    return min(ratios, key=lambda ratio: abs(math.log(ratio)) if ratio else math.inf)
