"""The minimiser of a convex quadratic programme, as a function of its linear term."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lipcheck.errors import ConvergenceError, UsageError
from lipcheck.nn.implicit import ReplaceGradient, SolvedLayer, require_width
from lipcheck.nn.solvers import Convergence
from lipcheck.nn.solvers.active_set import minimise, respond
from lipcheck.nn.solvers.faces import Programme


class ConvexQP(SolvedLayer):
    """The z that minimises `z'Qz/2 + x'z` subject to `Az = b` and `Gz <= h`, in float64.

    An active-set method finds it, and each sample's answer is put to the conditions of optimality.
    Matrices given as `nn.Parameter` are trained; the others become buffers.

    Args:
        Q: A positive definite (n, n) matrix. Only its symmetric part matters.
        A, b: Equality constraints, of shapes (p, n) and (p,).
        G, h: Inequality constraints, of shapes (m, n) and (m,). An entry of h that is +inf sets no limit.
        tol: The largest estimated error of a sample, relative to its z. Default: 1e-6.
        max_iter, strict: As for `FixedPoint`.
    """

    advice = (
        "Check that some z satisfies all the constraints, that none nearly repeats others, and that Q is not "
        "nearly singular."
    )
    Q: Tensor
    A: Tensor | None
    b: Tensor | None
    G: Tensor | None
    h: Tensor | None

    def __init__(
        self,
        Q: Any,
        *,
        A: Any = None,
        b: Any = None,
        G: Any = None,
        h: Any = None,
        tol: float | None = None,
        max_iter: int = 5000,
        strict: bool = True,
    ) -> None:
        super().__init__(solver="auto", tol=tol, max_iter=max_iter, strict=strict)
        for name, value in {"Q": Q, "A": A, "b": b, "G": G, "h": h}.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, None if value is None else _as_floats(value))
        if self.Q.ndim != 2 or self.Q.shape[0] != self.Q.shape[1] or not self.Q.isfinite().all():
            raise UsageError(f"Q must be a finite square matrix; it has shape {tuple(self.Q.shape)}.")
        _require_pair("A", self.A, "b", self.b, len(self.Q))
        _require_pair("G", self.G, "h", self.h, len(self.Q))
        self._terms()

    def tolerance(self, dtype: torch.dtype) -> float:
        return 1e-6 if self.tol is None else self.tol

    def forward(self, x: Tensor) -> Tensor:
        require_width(x, len(self.Q), self)
        dtype = x.dtype if x.is_floating_point() else self.Q.dtype
        if not x.numel():
            return x.to(dtype, copy=True)
        terms, rows, tol = self._terms(), x.reshape(-1, len(self.Q)).double(), self.tolerance(dtype)
        self._require_finite(rows)
        if not terms[-1].isfinite().all():  # A state dict or an optimiser may have changed h.
            raise ConvergenceError(
                f"ConvexQP has no solution for {len(rows)} of {len(rows)} samples, as h holds NaN or -inf. "
                "Only +inf may stand there, for no limit."
            )
        programme = Programme(*(each.detach() for each in terms))
        found = minimise(programme, rows.detach(), self.max_iter)
        self._accept(Convergence(found.errors, found.iterations, tol))
        (Q, A, b, G, h), point = terms, found.point
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in (rows, *terms))):
            return point.z.to(dtype).reshape(x.shape)

        def adjoint(gradient: Tensor, *_: Tensor) -> Tensor:
            force = gradient[:, : len(Q)]
            pulled, errors = respond(programme, found, force)
            # A gradient scaler expects to see its overflow.
            errors = torch.where(force.isfinite().all(1), errors, 0)
            self._require_converged(Convergence(errors, 1, tol), "backward")
            return -pulled

        # The conditions of optimality go on the tape, and the implicit function theorem turns them into z.
        forces = rows + point.z @ Q + point.equal @ A + point.unequal @ G
        conditions = torch.cat([forces, point.z @ A.T - b, point.z @ G.T - h], 1)
        moved = ReplaceGradient.apply(conditions - conditions.detach(), adjoint, *terms)[:, : len(Q)]
        return (point.z + moved).to(dtype).reshape(x.shape)

    def _terms(self) -> list[Tensor]:
        """Q, A, b, G and h in float64, without the constraints that say nothing."""
        Q = (self.Q.double() + self.Q.double().T) / 2
        if torch.linalg.cholesky_ex(Q.detach()).info:
            raise UsageError(
                "Q must be positive definite, or the minimiser is not unique. Add a multiple of I."
            )
        A, b, G, h = 2 * [Q.new_zeros(0, len(Q)), Q.new_zeros(0)]
        if self.A is not None and self.b is not None and len(self.A):
            kept = _independent(self.A.detach(), self.b.detach())
            A, b = self.A.double()[kept], self.b.double()[kept]
        if self.G is not None and self.h is not None:
            G, h = (each.double()[self.h != math.inf] for each in (self.G, self.h))
        return [Q, A, b, G, h]


def _independent(matrix: Tensor, side: Tensor) -> list[int]:
    """The equalities from which the others follow, by a pivoted QR with rows and columns at one scale."""
    from scipy.linalg import qr, solve_triangular

    _require_pair("A", matrix, "b", side, matrix.shape[1])
    A, b = (each.double().cpu().numpy() for each in (matrix, side))
    for axis in (1, 0, 1):
        sizes = np.abs(A).max(axis, keepdims=True)
        scales = np.ldexp(1.0, -np.frexp(sizes)[1])
        A, b = A * scales, b * scales[:, 0] if axis else b
    triangle, order = qr(A.T, mode="r", pivoting=True)
    pivots = np.abs(triangle.diagonal()) / (abs(triangle[0, 0]) or 1)
    rank = int((pivots > (4 + math.sqrt(len(A))) * np.finfo(float).eps).sum())
    if rank and pivots[rank - 1] < 2 * min(torch.finfo(matrix.dtype).eps, torch.finfo(torch.float32).eps):
        raise UsageError(
            f"Row {order[rank - 1]} of A differs from a combination of the others by little more than "
            "rounding. Leave it out if it follows from them, or else subtract that combination from it."
        )
    weights = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:]).T if rank else A[:, :0]
    kept, implied = b[order[:rank]], b[order[rank:]]
    rounding = 1e-6 * (np.abs(weights) @ np.abs(kept)) + 1e-13 * np.abs(kept).max(initial=0)
    if (np.abs(weights @ kept - implied) > rounding).any():
        raise UsageError("No z satisfies Az = b. Remove the equalities that contradict the others.")
    return sorted(order[:rank].tolist())


def _as_floats(value: Any) -> Tensor:
    """A tensor stays on the tape, also inside a list."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in tree_leaves(value)):
        return torch.stack([_as_floats(each) for each in value])
    return torch.as_tensor(value, dtype=torch.float64)


def _require_pair(name: str, matrix: Tensor | None, side_name: str, side: Tensor | None, size: int) -> None:
    if matrix is None and side is None:
        return
    if matrix is None or side is None:
        raise UsageError(f"Give both {name} and {side_name}, or neither.")
    if side.ndim != 1 or matrix.shape != (len(side), size):
        raise UsageError(
            f"{name} must have shape (k, {size}) and {side_name} shape (k,), "
            f"not {tuple(matrix.shape)} and {tuple(side.shape)}."
        )
    if not (matrix.isfinite().all() and (side.isfinite() | ((side > 0) & (side_name == "h"))).all()):
        raise UsageError(f"{name} and {side_name} must be finite. Only h may hold +inf, for no limit.")
