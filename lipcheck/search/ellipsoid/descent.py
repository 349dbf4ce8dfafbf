"""L-BFGS for a function that also knows its own diagonal curvature. It counts evaluations, not seconds."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lipcheck import budget


@dataclass(frozen=True)
class Sample:
    point: np.ndarray
    value: float
    """Infinite where the function could not be evaluated."""
    gradient: np.ndarray
    curvature: np.ndarray


Pair = tuple[np.ndarray, np.ndarray]


def descend(evaluate: Callable[[np.ndarray], Sample], best: Sample) -> Iterator[Sample]:
    """Yields the best sample so far after each evaluation, until no step helps."""
    history: deque[Pair] = deque(maxlen=budget.LBFGS_MEMORY)
    while math.isfinite(best.value):
        direction = _direction(best, history)
        slope = float(direction @ best.gradient)
        length = min(1.0, budget.LBFGS_LONGEST_STEP / max(np.abs(direction).max(), 1e-300))
        for _ in range(budget.LBFGS_TRIALS * (slope < 0)):
            trial = evaluate(best.point + length * direction)
            excess = trial.value - best.value - slope * length
            if trial.value <= best.value + 1e-3 * slope * length:
                move, change = trial.point - best.point, trial.gradient - best.gradient
                if move @ change > -1e-6 * slope * length:
                    history.append((move, change))
                best = trial
                yield best
                break
            length *= min(0.5, max(0.1, -slope * length / (2 * excess)))
            yield best
        else:
            if not history:
                return
            history.clear()


def _direction(at: Sample, history: deque[Pair]) -> np.ndarray:
    vector, amounts = at.gradient, []
    for move, change in reversed(history):
        amounts.append(move @ vector / (move @ change))
        vector = vector - amounts[-1] * change
    vector = vector / at.curvature
    if history:
        move, change = history[-1]
        vector = vector * (move @ change / (change @ (change / at.curvature)))
    for (move, change), amount in zip(history, reversed(amounts), strict=True):
        vector = vector + (amount - change @ vector / (move @ change)) * move
    return -vector
