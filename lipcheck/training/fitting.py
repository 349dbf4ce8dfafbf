"""Trains until the stored model is proved at the target: the steering bound is only near the proved one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from lipcheck import deadline
from lipcheck.errors import RewriteError
from lipcheck.progress import announce
from lipcheck.training.layout import Values
from lipcheck.training.trainer import Reading, Trainer

Prove = Callable[[Values], float]
"""Stores the values, reads the model back, and returns log(proved bound / target)."""

# Differences of logarithms, and so shares of the bound.
_MARGIN = 0.002
_BETWEEN_FREQUENCIES = 0.018
"""Kept clear where steps look at a few frequencies only. A miss costs a second proof, which is slow there."""
_MOST_SHORTFALL, _MOST_SHRINKING = 0.025, 0.015
_LARGE_MISS = 0.4
_MOST_REVISIONS, _MOST_PROOFS = 3, 8
_FEWEST_STEPS, _STAGES = 100, 50
_TUNING_SHARE, _TRAINING_SHARE = 0.1, 0.5
"""Of the time that is left."""


@dataclass(frozen=True)
class Stage:
    """Means over some steps, on their batches. The bound is the one that steers, and no proof."""

    step: int
    bound: float
    error: float


@dataclass
class Fitting:
    trainer: Trainer
    target: float
    steps: int
    stages: list[Stage] = field(default_factory=list)
    done: int = 0

    def run(self, excess: float, prove: Prove) -> None:
        """From the original's excess. The last values that `prove` gets meet the target, or this raises."""
        allowed = deadline.remaining()
        with deadline.share(_TUNING_SHARE):
            goal, start = math.log(self.target), self.trainer.tune()
        # The proof can be far tighter, as it is on a small region.
        lead = start - goal - excess if start - goal - excess > _LARGE_MISS else 0.0
        room = _BETWEEN_FREQUENCIES * self.trainer.bound.ellipsoid.is_sampled
        level, revisions = self._train("Training", self.steps, start, goal + lead - room - _MARGIN, 1.0), 0
        for attempt in range(_MOST_PROOFS):
            excess = prove(self.trainer.values())
            is_hurried = deadline.remaining() < allowed / 2
            may_revise = revisions < _MOST_REVISIONS and attempt < _MOST_PROOFS - 3 and not is_hurried
            if excess <= 0 and (
                excess + room > -_MOST_SHORTFALL or not may_revise or not self.trainer.is_limited
            ):
                return
            if not math.isfinite(excess):
                break
            # Beside a skip connection the proof follows the steering bound only in part.
            cut = (excess + (_MOST_SHORTFALL if is_hurried else _MARGIN / 2)) * 2 ** (attempt - revisions)
            if excess > 0 and (excess < _MOST_SHRINKING or not may_revise) and self.trainer.shrink(cut):
                level -= cut
                continue
            if revisions > _MOST_REVISIONS:
                break
            size, revisions = min(max(abs(excess) / _LARGE_MISS, 0.2), 1.0), revisions + 1
            steps = max(math.ceil(self.steps * size / 2), min(self.steps, _FEWEST_STEPS))
            level = self._train("Adjusting", steps, level, level - excess - _MARGIN, size)
        raise RewriteError(
            f"Training did not bring the bound to {self.target:g}: it ended at {_spelt(goal + excess)}. "
            "A skip connection, or a layer that is not trained, may keep it there. Choose a higher target, "
            f"or give {'a longer --timeout' if deadline.is_set() else 'more --steps'}."
        )

    def _train(self, task: str, steps: int, start: float, goal: float, boldness: float) -> float:
        """Returns the logarithm of the steering bound at the end."""
        readings: list[Reading] = []
        every = math.ceil(self.steps / _STAGES)
        with deadline.share(_TRAINING_SHARE):
            for step, reading in enumerate(self.trainer.run(steps, start, goal, boldness), 1):
                readings.append(reading)
                recent, self.done = readings[-every:], self.done + 1
                log_bound = fmean(each.log_bound for each in recent)
                error = math.sqrt(fmean(each.error**2 for each in recent))
                announce(task, step, steps, f"bound about {_spelt(log_bound)}, error {error:.2%}")
                stage = Stage(self.done, math.exp(min(log_bound, 700)), error)
                if step % every == 0:
                    self.stages.append(stage)
        if step % every:
            self.stages.append(stage)
        return fmean(each.log_bound for each in readings[-math.ceil(step / 50) :])


def _spelt(log_bound: float) -> str:
    return f"{math.exp(log_bound):.4g}" if log_bound < 700 else "more than 1e300"
