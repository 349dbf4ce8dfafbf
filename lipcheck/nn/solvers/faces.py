"""A quadratic programme on a face of its feasible set, where the chosen inequalities are equalities."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

_EPS = torch.finfo(torch.float64).eps
_REFINEMENTS = 12
_LEAST_PIVOT = 1e-13
"""A squared sine between constraints. Below it the factors are noise, and refinement only seems to end."""


@dataclass(frozen=True)
class Point:
    """A sample in each row."""

    z: Tensor
    equal: Tensor
    unequal: Tensor
    """The multipliers of the equalities and of the inequalities."""

    def plus(self, other: Point) -> Point:
        return Point(self.z + other.z, self.equal + other.equal, self.unequal + other.unequal)


class Programme:
    """z'Qz/2 + x'z with Az = b and Gz <= h, in float64. Q = LL', and the rows of A are independent.

    In w = L'z the objective is round. `rows` are the inequalities there, within the equalities, at length 1.
    """

    def __init__(self, Q: Tensor, A: Tensor, b: Tensor, G: Tensor, h: Tensor) -> None:
        self.Q, self.A, self.b, self.G, self.h = Q, A, b, G, h
        self.factor = torch.linalg.cholesky(Q)
        self.basis, self.triangle = torch.linalg.qr(self.whitened(A).T)
        whole = self.whitened(G)
        self.across = whole @ self.basis
        rows = whole - self.across @ self.basis.T
        self.lengths = lengths = rows.norm(dim=1)
        self.movable = lengths > 1e-14 * whole.norm(dim=1)
        """The other inequalities hold wherever the equalities do, or nowhere."""
        self.scales = torch.where(self.movable, 1 / lengths, 0)
        self.rows = rows * self.scales[:, None]
        self.cosines = self.rows @ self.rows.T
        distances = (torch.cat([b, h]).abs() / torch.cat([A, G]).abs().sum(1)).nan_to_num(0.0, 0.0)
        self.extent = distances.max().item() if len(distances) else 0.0
        """How far from 0 the farthest constraint lies."""

    def whitened(self, rows: Tensor) -> Tensor:
        return solve_triangular(self.factor.T, rows, upper=True, left=False)


class Faces:
    """One face for each sample: `active` has a row of flags for it."""

    def __init__(self, programme: Programme, active: Tensor) -> None:
        self.programme, self.active = programme, active
        count = min(int(active.sum(1).max()), len(programme.Q) - len(programme.A))
        self.places = active.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        self.used = active.gather(1, self.places)
        cosines = programme.cosines[self.places[:, :, None], self.places[:, None, :]]
        cosines.mul_(self.used[:, :, None] & self.used[:, None, :]).diagonal(dim1=1, dim2=2).add_(~self.used)
        self.factors, failed = torch.linalg.cholesky_ex(cosines)
        pivots = self.factors.diagonal(dim1=1, dim2=2).square()
        self.independent = (failed == 0) & (pivots > _LEAST_PIVOT).all(1) & (active.sum(1) <= count)

    def step(self, force: Tensor, equal: Tensor, unequal: Tensor) -> Point:
        """Q z + A' u + G' v = force, A z = equal, and G z = unequal on the face."""
        p = self.programme
        pushed, along = p.whitened(force), solve_triangular(p.triangle, equal, upper=True, left=False)
        held = pushed @ p.basis
        w = pushed - held @ p.basis.T
        excess = w @ p.rows.T + (along @ p.across.T - unequal) * p.scales
        chosen = torch.where(self.used, excess.gather(1, self.places), 0)
        chosen = solve_triangular(self.factors, chosen[..., None], upper=False)
        chosen = solve_triangular(self.factors.mT, chosen, upper=True)[..., 0]
        v = torch.zeros_like(excess).scatter_(1, self.places, chosen)
        z = solve_triangular(p.factor, w - v @ p.rows + along @ p.basis.T, upper=False, left=False)
        v = v * p.scales
        return Point(
            z, solve_triangular(p.triangle.T, held - along - v @ p.across, upper=False, left=False), v
        )

    def _onto(self, point: Point, b: Tensor, h: Tensor) -> Point:
        """A large x leaves its rounding in z. This takes that out of the directions which the face fixes."""
        p = self.programme
        return point.plus(self.step(torch.zeros_like(point.z), b - point.z @ p.A.T, h - point.z @ p.G.T))

    def solve(self, x: Tensor, b: Tensor, h: Tensor) -> tuple[Point, Point]:
        """The minimiser on each face, by iterative refinement, and an estimate of each entry's error.

        The estimate is the last correction, plus the response to errors as large as the residuals' rounding.
        """
        p, last = self.programme, x.new_full((len(x),), torch.inf)
        point = self.step(-x, b.expand(len(x), -1), h)
        for _ in range(_REFINEMENTS):
            force = -x - point.z @ p.Q - point.equal @ p.A - point.unequal @ p.G
            change = self.step(force, b - point.z @ p.A.T, h - point.z @ p.G.T)
            before, point, size = point, point.plus(change), change.z.abs().amax(1)
            if not (self.independent & (size > 1e-13 * point.z.abs().amax(1)) & (size < last / 2)).any():
                break
            last = size
        noise, zero = self._response_to_rounding(point, x, b, h), x.new_zeros(())
        # Only a correction that is more than rounding needs the same again.
        for _ in range(0 if (size <= 1e-13 * point.z.abs().amax(1))[self.independent].all() else 2):
            point = self._onto(point, b, h)
            before = self._onto(before, b, h)
            noise = self._onto(noise, zero, zero)
        spread = self._response_to_rounding(point, None, b, h)
        parts = [(point.z - before.z, noise.z, spread.z), (change.equal, noise.equal, spread.equal)]
        parts.append((change.unequal, noise.unequal, spread.unequal))
        return point, Point(*(torch.stack(part).abs().sum(0) for part in parts))

    def _response_to_rounding(self, point: Point, x: Tensor | None, b: Tensor, h: Tensor) -> Point:
        """In the forces if x is given, else in the constraints. Its direction is fixed, and generic."""
        p, z, generator = self.programme, point.z.abs(), torch.Generator().manual_seed(0)
        if x is None:
            sizes = [0 * z, b.abs() + z @ p.A.abs().T, h.abs() + z @ p.G.abs().T]
        else:
            force = x.abs() + z @ p.Q.abs() + point.equal.abs() @ p.A.abs() + point.unequal.abs() @ p.G.abs()
            sizes = [force, 0 * point.equal, 0 * point.unequal]
        signs = (torch.randn(each.shape[1], generator=generator, device="cpu").to(z) for each in sizes)
        return self.step(*(_EPS * size * sign for size, sign in zip(sizes, signs, strict=True)))


def relative_error(programme: Programme, x: Tensor, point: Point, error: Point, extent: float) -> Tensor:
    """Where z is near 0 because the constraints cancel x, the rounding of x itself is no error.

    It must still be small beside the `extent` of the constraints, unless they all pass through 0.
    """
    inherent = 100 * _EPS * x.abs().amax(1) / programme.Q.abs().max()
    inherent, excess = inherent.clamp_max(1e-9 * extent or torch.inf), error.z.amax(1)
    return torch.where(excess <= inherent, 0, excess / point.z.abs().amax(1)).nan_to_num(torch.inf, torch.inf)
