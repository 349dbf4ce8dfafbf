"""Whether autograd's gradient is the slope of the outputs, which a custom gradient need not be."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.profiling.jacobian import gradients, rounding_of, typical_sizes
from lipcheck.profiling.trace import Trace, as_rows, as_stacks
from lipcheck.search.norms.lanczos import noise

CLOSE = 0.05
_POINTS, _STEPS, _FAR_STEPS = 3, (1e-3, 1e-2, 1e-4, 1e-1), (1e0, 1e1, 1e2, 1e3, 1e4)
_JITTER = 0.01
_LARGE = -(2.0**20)


def agreement(first: Trace) -> float:
    """Autograd's slope over a difference quotient: the ratio nearest to 1 among some steps.

    It is taken beside the sample, as data often lies on a kink. It is 1 where the outputs do not move.
    """
    sizes, ratios = typical_sizes(as_rows(first.inputs)), list[float]()
    for seed in range(_POINTS):
        jitter, direction = sizes * noise((2, *sizes.shape), seed, sizes)
        at = partial(_along, first, _JITTER * jitter, direction)
        here, found = at(0), len(ratios)
        for ways in (_near_ratios, _far_ratios):
            for ratio in ways(here, at) if len(ratios) == found else ():
                if abs(ratio - 1) <= CLOSE:
                    return ratio
                ratios.append(ratio)
        if len(ratios) == found:
            return 1.0
    return min(ratios, key=lambda ratio: abs(math.log(ratio)) if ratio else math.inf)


def is_linear(trace: Trace) -> bool:
    """Whether the backward pass is, as every derivative's is. One that clips or normalises is not."""
    weights = noise(as_rows(trace.outputs).shape, 0, as_rows(trace.inputs))
    small, large = (_pulled(trace, scale * weights / weights.norm()) / scale for scale in (1, _LARGE))
    gap = (small - large).nan_to_num(0.0, 0.0, 0.0)
    return bool(gap.abs().max() <= CLOSE * small.nan_to_num(0.0, 0.0, 0.0).abs().max()) or not small.any()


def _along(first: Trace, start: Tensor, direction: Tensor, step: float) -> Trace:
    return first.beside(start + step * direction)


def _near_ratios(here: Trace, at: Callable[[float], Trace]) -> Iterator[float]:
    for step in _STEPS:
        yield from _ratio(here, at(step))


def _far_ratios(here: Trace, at: Callable[[float], Trace]) -> Iterator[float]:
    """Large outputs hide a short step in their rounding. A long one tells where they move in a line."""
    with suppress(ModelError):  # The model need not run so far from its data.
        for step in _FAR_STEPS:
            middle, end = at(step), at(2 * step)
            if here.shapes == middle.shapes == end.shapes:
                change = _change(middle, end)
                if (change - _change(here, middle)).norm() <= CLOSE * change.norm():
                    yield from _ratio(middle, end)


def _ratio(here: Trace, there: Trace) -> Iterator[float]:
    """Nothing, if the step does not show."""
    if there.shapes != here.shapes:
        return
    y, change = as_rows(here.outputs).nan_to_num(0.0, 0.0, 0.0), _change(here, there)
    if change.norm() > rounding_of(here) * y[change != 0].norm():
        moved = as_rows(there.inputs) - as_rows(here.inputs)
        ratio = float((_pulled(here, change / change.norm()) * moved).sum().abs() / change.norm())
        if math.isfinite(ratio):
            yield ratio


def _change(here: Trace, there: Trace) -> Tensor:
    return (as_rows(there.outputs) - as_rows(here.outputs)).nan_to_num(0.0, 0.0, 0.0)


def _pulled(trace: Trace, weights: Tensor) -> Tensor:
    ends, starts = list(trace.outputs.values()), list(trace.inputs.values())
    return as_rows(gradients(ends, starts, as_stacks(weights, trace.outputs)))
