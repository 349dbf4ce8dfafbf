"""What the fixed-point layers share: solve off the tape, then differentiate by the adjoint system."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.errors import ConvergenceError, LipcheckError, UsageError
from lipcheck.nn.solvers import (
    SOLVERS,
    Convergence,
    Equation,
    Recurrence,
    RecurrenceAdjoint,
    Solution,
    default_tolerance,
    solve,
)
from lipcheck.nn.solvers.problems import Factors, Map, slopes_at

MAX_ITER = 1000


class DoubleBackwardError(LipcheckError, NotImplementedError):
    """Second derivatives of an implicit layer were asked for."""


def refuse_second_derivative() -> None:
    """Call at the start of a backward pass."""
    if torch.is_grad_enabled():
        raise DoubleBackwardError(
            "Implicit layers have first derivatives only, and create_graph=True would give wrong second "
            "ones. For a gradient penalty, use finite differences of the layer's output."
        )


class ReplaceGradient(torch.autograd.Function):
    """The identity, whose backward pass is `replace(gradient, *kept)`. It refuses a second derivative."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, replace: Callable[..., Tensor], *kept: Tensor) -> Tensor:
        ctx.replace = replace
        ctx.save_for_backward(*kept)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        kept = ctx.saved_tensors
        return ctx.replace(gradient, *kept), None, *(None for _ in kept)


def require_tolerance(tol: float | None) -> None:
    if tol is not None and not 0 <= tol < math.inf:
        raise UsageError(f"tol must be a finite number of at least 0, not {tol}.")


class SolvedLayer(nn.Module):
    """A layer whose output comes from a solver. It keeps the figures of its latest forward solve."""

    advice = "Raise max_iter or tol."

    def __init__(self, *, solver: str, tol: float | None, max_iter: int, strict: bool) -> None:
        super().__init__()
        if solver not in SOLVERS:
            raise UsageError(f"There is no solver {solver!r}. Choose from {', '.join(SOLVERS)}.")
        if max_iter < 1:
            raise UsageError(f"max_iter must be at least 1, not {max_iter}.")
        require_tolerance(tol)
        self.solver, self.tol, self.max_iter, self.strict = solver, tol, max_iter, strict
        self.iterations = 0
        self.residual = math.inf
        self.converged: Tensor | None = None

    def tolerance(self, dtype: torch.dtype) -> float:
        """The relative residual at which a solve in this dtype stops."""
        return default_tolerance(dtype) if self.tol is None else self.tol

    def _require_finite(self, rows: Tensor) -> None:
        if self.strict and not (rows.sum().isfinite() or rows.isfinite().all()):
            raise ConvergenceError(f"{type(self).__name__} met NaN or infinity. Check its input and weights.")

    def _solve(self, problem: Equation, start: Tensor, tol: float) -> Solution:
        self._require_finite(start)
        return solve(problem, start, solver=self.solver, tol=tol, max_iter=self.max_iter)

    def _accept(self, solution: Convergence) -> None:
        # Plain attributes: nn.Module's __setattr__ costs as much as a step of a small layer.
        vars(self).update(
            iterations=solution.iterations,
            residual=solution.worst,
            converged=solution.residuals <= solution.tol,
        )
        self._require_converged(solution, "forward")

    def _require_converged(self, solution: Convergence, direction: str) -> None:
        if solution.converged:
            return
        failed = ~(solution.residuals <= solution.tol)
        message = (
            f"The {direction} solve of {type(self).__name__} did not converge for "
            f"{int(failed.sum())} of {len(failed)} samples: residual "
            f"{solution.worst:.2g} after {solution.iterations} iterations, tol {solution.tol:.2g}. "
            f"{self.advice}"
        )
        if self.strict:
            raise ConvergenceError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _solve_adjoint(
        self, pose: Callable[[Tensor], Equation], gradient: Tensor, factors: Factors | None, tol: float
    ) -> Tensor:
        """Solve the linear problem `pose(gradient)` with the same relative accuracy at any loss scale."""
        scale = gradient.abs().amax(1, keepdim=True)
        # A sample whose gradient has overflowed comes back as NaN, which a gradient scaler expects to see.
        scaled = (gradient / scale).nan_to_num_(0.0)
        problem = pose(scaled)
        problem.factors = factors and factors.transpose()
        start = torch.zeros_like(scaled) if isinstance(problem, Recurrence) else scaled
        unit = torch.linalg.vector_norm(scaled, dim=1)
        solution = solve(
            problem, start, solver="auto", tol=tol, max_iter=max(self.max_iter, MAX_ITER), unit=unit
        )
        self._require_converged(solution, "backward")
        return solution.z * scale

    def _settle(self, problem: Recurrence, tol: float, tape: Map) -> tuple[Tensor, Solution]:
        """`tape(z)` gives W z + injection on the tape. That is returned, with the gradient of the solve."""
        activation = problem.activation
        solution = self._solve(problem, activation(problem.injection.clone()), tol)
        factors = problem.factors

        def adjoint(gradient: Tensor, weight: Tensor, total: Tensor) -> Tensor:
            slopes = slopes_at(activation, total)
            fed_back = self._solve_adjoint(
                lambda v: RecurrenceAdjoint(weight, slopes, v), gradient, factors, tol
            )
            return torch.addcmul(gradient, slopes, fed_back)

        total = tape(solution.z)
        return ReplaceGradient.apply(total, adjoint, problem.weight, total), solution


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision has neither the digits nor the factorisations that solvers need."""
    return torch.promote_types(dtype, torch.float32)


def require_width(x: Tensor, width: int, layer: nn.Module) -> None:
    if x.shape[-1:] != (width,):
        raise UsageError(
            f"{type(layer).__name__} takes inputs whose last axis has {width} entries, "
            f"not shape {tuple(x.shape)}."
        )


@torch.no_grad()
def count_samples(f: Map, point: Tensor, image: Tensor, move: Tensor) -> int:
    """The size of the leading axes that f does not mix, found by moving every other slice of the point."""
    for axis in range(point.ndim - 1):
        if point.shape[axis] == 1:
            continue
        moved = point.clone()
        moved.movedim(axis, 0)[::2] += move.movedim(axis, 0)[::2]
        after, before = (each.movedim(axis, 0)[1::2] for each in (f(moved), image))
        if not (after.equal(before) or after.nan_to_num().equal(before.nan_to_num())):
            return math.prod(point.shape[:axis])
    return math.prod(point.shape[:-1])
