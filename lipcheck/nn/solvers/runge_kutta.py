"""The Dormand-Prince pair of orders 5 and 4, with step control and its interpolant (Hairer et al., 1993)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from lipcheck.errors import ConvergenceError

Field = Callable[[float, Tensor], Tensor]

MAX_STEPS = 20_000
_LEAST_PULSE = 30
"""In tolerances. The interpolant is less exact than the step, so less than this is no sign of a pulse."""

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_DENSE = (
    (1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
    (0.0, 0.0, 131558114200 / 32700410799, -1754552775 / 470086768,
     127303824393 / 49829197408, -282668133 / 205662961, 40617522 / 29380423),
    (0.0, 0.0, -68118460800 / 10900136933, 14199869525 / 1410260304,
     -318862633887 / 49829197408, 2019193451 / 616988883, -110615467 / 29380423),
    (0.0, 0.0, 87487479700 / 32700410799, -10690763975 / 1880347072,
     701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423),
)  # fmt: skip
"""Shampine's interpolant, in the first rate and the others' differences from it."""


@dataclass(frozen=True)
class TimeStep:
    start: float
    end: float
    before: Tensor
    after: Tensor
    rates: Sequence[Tensor]
    almost: Tensor
    """The state of the last stage but one, which is at the end too."""

    @staticmethod
    def take(field: Field, start: float, end: float, state: Tensor, rate: Tensor | None = None) -> TimeStep:
        """`rate` is the field at the start, where the step before has left it."""
        rates, length, after = [field(start, state) if rate is None else rate], end - start, state
        for node, weights in zip(_NODES, _STAGES, strict=True):
            almost, after = after, _combined(weights, rates, length).add_(state)
            rates.append(field(end if node == 1 else start + node * length, after))
        return TimeStep(start, end, state, after, rates, almost)

    @property
    def length(self) -> float:
        return self.end - self.start

    def error(self) -> Tensor:
        """Of each entry."""
        return _combined(_ERROR, self.rates, self.length).abs_()

    def _polynomial(self) -> Tensor:
        """The coefficients of s to s^4 in the change of the state, at the share s of the step.

        Products with them are taken in place, which autocast leaves alone.
        """
        rates = torch.stack(list(self.rates)).flatten(1)
        rates[1:] -= rates[0]
        return torch.zeros_like(rates[:4]).addmm_(rates.new_tensor(_DENSE), rates, alpha=self.length)

    def interpolant(self) -> Callable[[float], Tensor]:
        polynomial, start, length, before = self._polynomial().T, self.start, self.length, self.before

        def state_at(time: float) -> Tensor:
            s = (time - start) / length
            powers = before.new_tensor([s, s**2, s**3, s**4])
            return before.flatten().clone().addmv_(polynomial, powers).view(before.shape)

        return state_at

    def defect(self, field: Field, times: Sequence[float]) -> Tensor:
        """How far the field is from the interpolant's slope at these times, at most, for each entry."""
        polynomial, before, worst = self._polynomial().T, self.before.flatten(), torch.zeros_like(self.before)
        shares = [(time - self.start) / self.length for time in times]
        powers = before.new_tensor([[s, s**2, s**3, s**4] for s in shares])
        slopes = before.new_tensor([[1, 2 * s, 3 * s**2, 4 * s**3] for s in shares]) / self.length
        for time, power, slope in zip(times, powers, slopes, strict=True):
            rate = field(time, before.clone().addmv_(polynomial, power).view(worst.shape))
            missed = rate.flatten().addmv_(polynomial, slope, alpha=-1)
            torch.maximum(worst, missed.abs_().view(worst.shape), out=worst)
        return worst


class Control(Protocol):
    def measure(self, step: TimeStep) -> Callable[[Tensor], float]:
        """Gives the errors of the entries in this step as one share of what is allowed."""

    def accept(self, step: TimeStep) -> None: ...


@dataclass
class Stepper:
    """Keeps its step length from one stretch to the next."""

    control: Control
    spacing: float
    """The field is looked at this often in time, or a long step could pass over a pulse."""
    length: float
    tries: int = MAX_STEPS
    """How many are left."""

    def steps(
        self, field: Field, start: float, end: float, state: Tensor, probe: Field | None = None
    ) -> Iterator[TimeStep]:
        """`probe` is a cheaper way to call the field."""
        rate = field(start, state)
        while start != end:
            is_last = self.length >= abs(end - start)
            until = end if is_last else start + math.copysign(self.length, end - start)
            self.tries -= 1
            if until == start or self.tries < 0:
                raise ConvergenceError(f"its steps became too small at t = {start:.4g}")
            step = TimeStep.take(field, start, until, state, rate)
            error = self._error(step, probe or field)
            length = abs(until - start) * min(10.0, max(0.2, 0.9 * max(error, 1e-10) ** -0.2))
            self.length = max(length, self.length) if is_last and error <= 1 else length
            if error <= 1:
                self.control.accept(step)
                start, state, rate = until, step.after, step.rates[-1]
                yield step

    def _error(self, step: TimeStep, field: Field) -> float:
        if not step.after.abs().max() < math.inf:
            return math.inf
        share = self.control.measure(step)
        error = share(step.error())
        if error <= 1 and (times := self._unseen(step)):
            error = max(share(step.defect(field, times) * (self.spacing / _LEAST_PULSE)), error)
        # A jump in the field cannot be placed more exactly than the time is known.
        if error < math.inf and abs(step.length) <= 2 * torch.finfo(step.after.dtype).eps * abs(step.start):
            return min(error, 0.1)
        return error if error < math.inf else math.inf

    def _unseen(self, step: TimeStep) -> list[float]:
        """The widest gap between a step's own stages is half its length."""
        if abs(step.length) <= 2 * self.spacing:
            return []
        first, last = sorted((step.start / self.spacing, step.end / self.spacing))
        return [place * self.spacing for place in range(math.floor(first) + 1, math.ceil(last))]


def replayed_backwards(field: Field, times: Sequence[float], state: Tensor) -> Iterator[TimeStep]:
    """The steps between these times, last first. Each is run forwards again, from a state kept on the way.

    Halving keeps log2(n) states for n steps, and repeats each step about log2(n) / 2 times.
    """
    if len(times) <= 2:
        yield from (TimeStep.take(field, start, end, state) for start, end in pairwise(times))
        return
    half = len(times) // 2
    yield from replayed_backwards(field, times[half:], _advanced(field, times[: half + 1], state))
    yield from replayed_backwards(field, times[: half + 1], state)


def _advanced(field: Field, times: Sequence[float], state: Tensor) -> Tensor:
    rate = None
    for start, end in pairwise(times):
        step = TimeStep.take(field, start, end, state, rate)
        state, rate = step.after, step.rates[-1]
    return state


def _combined(weights: Sequence[float], rates: Sequence[Tensor], length: float) -> Tensor:
    total = rates[0] * (weights[0] * length)
    for weight, rate in zip(weights[1:], rates[1:], strict=True):
        total.add_(rate, alpha=weight * length)
    return total
