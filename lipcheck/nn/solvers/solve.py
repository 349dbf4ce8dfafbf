"""The loop that all methods share: each sample's convergence, and when to try the next method."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle

import torch
from torch import Tensor

from lipcheck.nn.solvers import methods
from lipcheck.nn.solvers.problems import Equation, lengths
from lipcheck.nn.solvers.sweeps import sweep

# A residual is relative to |z|, but to at most this many times the first |z|: otherwise a state that
# runs away, as in z = z + 1, would pass for converged.
GROWTH = 1000


@dataclass(frozen=True)
class Phase:
    """A method. With a `window`, it is dropped unless that many steps shrink the residual by `factor`."""

    method: Callable[[Equation, Tensor], methods.Steps]
    window: int = 0
    factor: float = 1.0


def _newton_if_small(problem: Equation, z: Tensor) -> methods.Steps:
    if z.numel() * z.shape[1] <= methods.NEWTON_ENTRIES:
        yield from methods.newton(problem, z)


def _flow_if_small(problem: Equation, z: Tensor) -> methods.Steps:
    if z.numel() * z.shape[1] <= min(methods.FLOW_ENTRIES, methods.FLOW_WORK / z.shape[1]):
        yield from methods.flow(problem, z)


def _automatic() -> Iterator[Phase]:
    """Cheap methods first. Half steps close each round, so a nonexpansive map is sure to be solved."""
    opening = [Phase(methods.refine, 4, 0.5), Phase(sweep, 2, 0.55), Phase(methods.chord, 8, 0.3)]
    fast = [Phase(methods.anderson, 25, 0.5), Phase(_newton_if_small, 6, 0.5)]
    return chain(
        opening, fast, [Phase(_flow_if_small, 100, 0.5)], cycle([Phase(methods.average, 60, 0.5), *fast])
    )


SOLVERS: dict[str, Callable[[], Iterable[Phase]]] = {
    "auto": _automatic,
    "newton": lambda: [Phase(methods.newton)],
    "anderson": lambda: cycle([Phase(methods.anderson, 50, 0.9), Phase(methods.average, 10, 0.5)]),
    "broyden": lambda: cycle([Phase(methods.broyden, 50, 0.9), Phase(methods.average, 10, 0.5)]),
    "iterate": lambda: [Phase(methods.iterate)],
}


def default_tolerance(dtype: torch.dtype) -> float:
    """Three quarters of the digits: 6e-6 in float32 and 2e-12 in float64."""
    return torch.finfo(dtype).eps ** 0.75


class Convergence:
    """How near a solve came, for each sample."""

    def __init__(self, residuals: Tensor, iterations: int, tol: float) -> None:
        self.residuals, self.iterations = residuals, iterations
        self.tol = residuals.new_tensor(
            tol
        ).item()  # rounded, so that tensors and floats compare with it alike
        self.worst = residuals.max().item() if len(residuals) else 0.0

    @property
    def converged(self) -> bool:
        return self.worst <= self.tol


class Solution(Convergence):
    """Each sample's best state so far. A sample that has converged keeps the state it had then."""

    def __init__(self, start: Tensor, tol: float, unit: Tensor) -> None:
        super().__init__(torch.full_like(unit, math.inf), 0, tol)
        self.z, self._distances = start, self.residuals
        self._least = unit.clamp_min(torch.finfo(unit.dtype).tiny)
        self._most = (GROWTH * self._least).clamp_max(torch.finfo(unit.dtype).max)
        self._absorbing = self._least / (16 * torch.finfo(unit.dtype).eps)

    def relative(self, z: Tensor, distance: Tensor) -> Tensor:
        """Each row's distance relative to its state; infinite where rounding in a large z hides a step."""
        size = lengths(z)
        return (distance / size.clamp(self._least, self._most)).masked_fill_(
            size >= self._absorbing, math.inf
        )

    def record(self, z: Tensor, residual: Tensor) -> None:
        distances = lengths(residual)
        residuals = self.relative(z, distances)
        better = (distances < self._distances) & (self.residuals > self.tol)
        if not better.all():
            z = torch.where(better[:, None], z, self.z)
            distances = torch.where(better, distances, self._distances)
            residuals = torch.where(better, residuals, self.residuals)
        self.z, self._distances, self.residuals = z, distances, residuals
        self.worst = residuals.max().item()
        self.iterations += 1

    def confirm(self, residual: Tensor) -> None:
        """Withdraw convergence where a fresh residual is worse than rounding explains."""
        fresh = self.relative(self.z, lengths(residual)).nan_to_num(math.inf, math.inf)
        self.residuals = torch.where(fresh > 2 * self.tol, fresh, self.residuals)
        self.worst = self.residuals.max().item()


@torch.no_grad()
def solve(
    problem: Equation,
    start: Tensor,
    *,
    solver: str,
    tol: float,
    max_iter: int,
    unit: Tensor | None = None,
) -> Solution:
    """Iterate until every row has |step(z) - z| <= tol max(|z|, unit), or `max_iter` steps are spent.

    `unit` is the size of a typical state, by default that of the start.
    """
    solution = Solution(start, tol, lengths(start) if unit is None else unit)
    for stage in SOLVERS[solver]():
        if solution.converged or solution.iterations >= max_iter:
            break
        recent: deque[float] = deque(maxlen=stage.window)
        for z, residual in stage.method(problem, solution.z):
            solution.record(z, residual)
            stalled = 0 < stage.window == len(recent) and not solution.worst < stage.factor * recent[0]
            if stalled or solution.converged or solution.iterations >= max_iter:
                break
            recent.append(solution.worst)
    return solution
