"""The solution of z = f(z, x), for any module f."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lipcheck.errors import UsageError
from lipcheck.nn.implicit import MAX_ITER, ReplaceGradient, SolvedLayer, count_samples, working_dtype
from lipcheck.nn.recognise import Parts, watch
from lipcheck.nn.solvers import Adjoint, Equation, Recurrence, default_tolerance
from lipcheck.nn.solvers.problems import Map, lengths


class FixedPoint(SolvedLayer):
    """The z that satisfies `z = f(z, x)`, found from z = 0 and differentiated by the adjoint system.

    Memory does not grow with the iterations. After a call, `iterations` and `residual` (the worst
    sample's) describe the solve, and `converged` has one flag for each sample.

    Args:
        f: A module called as `f(z, x)`. It must give the same result each time, so no active dropout.
        solver: `"auto"`, `"newton"`, `"anderson"`, `"broyden"` or `"iterate"`.
        tol: Each sample stops at `|f(z, x) - z| <= tol |z|`. Default: 6e-6 in float32, 2e-12 in float64.
        max_iter: The most iterations of one solve.
        state_shape: The trailing axes of z, where they differ from those of x. The leading axes are x's.
        strict: Whether failing to converge raises `ConvergenceError`. Otherwise it warns.
    """

    advice = (
        "Raise max_iter or tol, try another solver, or check that f has a fixed point and no active dropout."
    )

    def __init__(
        self,
        f: nn.Module,
        *,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = MAX_ITER,
        state_shape: Sequence[int] = (),
        strict: bool = True,
    ) -> None:
        super().__init__(solver=solver, tol=tol, max_iter=max_iter, strict=strict)
        self.f = f
        self.state_shape = tuple(state_shape)

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}"

    def zero_state(self, x: Tensor) -> Tensor:
        """The state from which the solve for this input starts."""
        return x.new_zeros(*x.shape[: x.ndim - len(self.state_shape)], *self.state_shape)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):  # its rounding would exceed any useful tolerance
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x.to(working_dtype(x.dtype)))

        def f(z: Tensor) -> Tensor:
            return self.f(z, x)

        start, parts = self._start(f, self.zero_state(x))
        if start.numel() == 0:
            return start
        z = self._solve_recurrence(f, parts) if parts and start.dtype == working_dtype(start.dtype) else None
        if z is not None:
            return z
        first = start.detach()
        return self._solve_black_box(f, start, count_samples(f, torch.zeros_like(first), first, first + 0.5))

    def _start(self, f: Map, zeros: Tensor) -> tuple[Tensor, Parts | None]:
        hint = "If z and x differ in shape, give FixedPoint the trailing axes of z as state_shape."
        try:
            start, parts = watch(f, zeros, zeros)
        except RuntimeError as error:
            raise UsageError(
                f"f(z, x) failed for z of shape {tuple(zeros.shape)}: {error}. {hint}"
            ) from error
        if start.shape != zeros.shape:
            raise UsageError(
                f"f(z, x) turned z of shape {tuple(zeros.shape)} into {tuple(start.shape)}. {hint}"
            )
        return start, parts

    def _solve_recurrence(self, f: Map, parts: Parts) -> Tensor | None:
        """The fixed point by way of f's parts, or None if f itself does not confirm it."""
        shape = parts.injection.shape
        tol = self.tolerance(parts.injection.dtype)
        weight, injection = parts.weight, parts.injection.reshape(-1, shape[-1])
        problem = Recurrence(weight.detach(), injection.detach(), parts.activation)
        total, solution = self._settle(problem, tol, lambda z: torch.addmm(injection, z, weight.T))
        z = parts.activation(total.clone())
        with torch.no_grad():
            image, again = watch(f, solution.z.reshape(shape), total.reshape(shape) - parts.injection)
            mismatch = lengths(image.reshape_as(z) - z)
        if again is None or not solution.relative(solution.z, mismatch).max() <= default_tolerance(z.dtype):
            return None
        # A term that is 0 for now leaves the value right, but has a gradient that the parts do not give.
        if z.requires_grad and again.hide_code(parts):
            return None
        self._accept(solution)
        return z.reshape(shape)

    def _solve_black_box(self, f: Map, start: Tensor, samples: int) -> Tensor:
        shape, dtype, tol = start.shape, start.dtype, self.tolerance(start.dtype)

        def step(rows: Tensor) -> Tensor:
            return f(rows.reshape(shape).to(dtype, copy=True)).reshape_as(rows).to(rows.dtype)

        rows = start.detach().reshape(samples, -1).to(working_dtype(dtype))
        problem = Equation(step)
        solution = self._solve(problem, rows, tol)
        state = solution.z.detach().requires_grad_(start.requires_grad)
        image = step(state)
        looked_solved = solution.converged
        solution.confirm(image.detach() - solution.z)
        if looked_solved and not solution.converged and samples > 1:  # f mixes them after all
            return self._solve_black_box(f, start, 1)
        self._accept(solution)
        factors = problem.factors

        def adjoint(gradient: Tensor, state: Tensor, image: Tensor) -> Tensor:
            pose = partial(Adjoint, state, image)
            found = self._solve_adjoint(pose, gradient, factors, tol)
            # Each sample was solved at a scale of its own, which is wrong if f mixes them after all.
            missed = lengths(pose(gradient).step(found) - found)
            allowed = 4 * max(tol, default_tolerance(found.dtype)) * (lengths(found) + lengths(gradient))
            if samples > 1 and (missed > allowed).any():
                found = self._solve_adjoint(pose, gradient.reshape(1, -1), None, tol)
            return found.reshape_as(gradient)

        return ReplaceGradient.apply(image, adjoint, state, image).reshape(shape).to(dtype)
