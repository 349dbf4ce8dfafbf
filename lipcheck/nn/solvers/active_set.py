"""Finds the face on which a quadratic programme has its minimiser, by the conditions of optimality."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lipcheck.nn.solvers.faces import Faces, Point, Programme, relative_error

_EPS = torch.finfo(torch.float64).eps
_SPLITTINGS = 40
_ROUNDS = 10
_ROOMS = (1e-12, 1e-15, 1e-9, 1e-13, 1e-7)
"""A guess moves each inequality out by up to this share, so that no more meet at a point than must."""
_AT_ONCE = 2**23


@dataclass
class Minimisers:
    """A sample in each row. `errors` are relative, and infinite where no face met the conditions."""

    point: Point
    active: Tensor
    tight: Tensor
    """The inequalities that hold with equality. Only the `active` ones were needed to find the point."""
    errors: Tensor
    iterations: int = 0


def batches(programme: Programme, rows: Tensor) -> tuple[Tensor, ...]:
    """Each sample has a matrix of its own, and memory is not to grow with all of them."""
    return rows.split(max(1, _AT_ONCE // max(1, min(programme.G.shape)) ** 2)) if len(rows) else ()


def minimise(programme: Programme, x: Tensor, max_iter: int) -> Minimisers:
    """Exchanges mend a cheap guess of each face. Where they fail, a surer guess follows."""
    free = Point(*(x.new_zeros(len(x), len(each)) for each in (programme.Q, programme.A, programme.G)))
    guess = _by_splitting(programme, x)
    found = Minimisers(free, guess, guess.clone(), x.new_full((len(x),), torch.inf))
    _exchange(programme, x, found, torch.arange(len(x), device=x.device), max_iter)
    for room in _ROOMS:
        left = (found.errors.isinf() & x.isfinite().all(1)).nonzero()[:, 0]
        if not len(left) or not programme.movable.any():
            break
        found.active[left] = _least_distance(programme, x[left], room, max_iter)
        _exchange(programme, x, found, left, max_iter)
    return found


def _exchange(programme: Programme, x: Tensor, found: Minimisers, left: Tensor, max_iter: int) -> None:
    """The primal-dual active set method (Hintermueller, Ito and Kunisch, 2002), for the samples `left`."""
    for _ in range(min(_ROUNDS, max_iter - found.iterations)):
        if not len(left):
            return
        found.iterations += 1
        left = torch.cat([_round(programme, x[part], found, part) for part in batches(programme, left)])


def _round(p: Programme, x: Tensor, found: Minimisers, samples: Tensor) -> Tensor:
    """Adds the inequalities that are violated, and drops those that pull. Returns the samples that go on."""
    faces = Faces(p, found.active[samples])
    point, error = faces.solve(x, p.b, p.h)
    rounding = 4 * error.z @ p.G.abs().T + 4 * _EPS * (point.z.abs() @ p.G.abs().T + p.h.abs())
    rounding += _EPS * (point.z @ p.factor).norm(dim=1, keepdim=True) * p.lengths
    excess = point.z @ p.G.T - p.h
    holds, found.tight[samples] = excess <= rounding, excess >= -16 * rounding
    wrong = torch.where(faces.active, ~(point.unequal >= -4 * error.unequal), ~holds)
    optimal = faces.independent & ~wrong.any(1) & holds.all(1)
    found.errors[samples] = torch.where(optimal, relative_error(p, x, point, error, p.extent), torch.inf)
    for name in ("z", "equal", "unequal"):
        getattr(found.point, name)[samples] = getattr(point, name)
    changes = wrong & p.movable & faces.independent[:, None]
    found.active[samples] ^= changes
    return samples[changes.any(1)]


def _on_equalities(p: Programme, x: Tensor) -> Tensor:
    return Faces(p, x.new_zeros(len(x), len(p.G), dtype=torch.bool)).step(-x, p.b.expand(len(x), -1), p.h).z


def _by_splitting(p: Programme, x: Tensor) -> Tensor:
    """A few steps of ADMM on y = (I - M) relu(y) + excess, whose relu(y) are the multipliers."""
    if not len(p.G):
        return x.new_zeros(len(x), 0, dtype=torch.bool)
    resolvent = torch.linalg.inv(p.cosines + torch.eye(len(p.G), dtype=x.dtype, device=x.device))
    y = excess = (_on_equalities(p, x) @ p.G.T - p.h) * p.scales
    for _ in range(_SPLITTINGS):
        y = torch.addmm(y.clamp_max(0), y.abs() + excess, resolvent)
    return y > 0


def _least_distance(p: Programme, x: Tensor, room: float, max_iter: int) -> Tensor:
    """The active inequalities, kept independent (Lawson and Hanson, 1974, chapter 23)."""
    from scipy.optimize import nnls

    z = _on_equalities(p, x)
    shares = room * x.new_tensor(np.random.default_rng(0).uniform(0.5, 1, len(p.G)))
    excess = (z @ p.G.T - p.h) * p.scales
    excess -= shares * (excess.abs() + (z @ p.factor).norm(dim=1, keepdim=True))
    scaled = (excess / excess.amax(1, keepdim=True).abs()).nan_to_num(0.0).clamp(-1e30, 1).cpu().numpy()
    matrix = np.vstack([-p.rows.T.cpu().numpy(), scaled[:1]])
    active, target = np.zeros(scaled.shape, bool), np.eye(1, len(matrix), len(matrix) - 1)[0]
    for flags, row in zip(active, scaled, strict=True):
        matrix[-1] = row
        with suppress(RuntimeError, np.linalg.LinAlgError):
            flags[:] = nnls(matrix, target, maxiter=max_iter)[0] > 0
    return torch.from_numpy(active).to(x.device)


def respond(p: Programme, found: Minimisers, force: Tensor) -> tuple[Tensor, Tensor]:
    """z and its multipliers, side by side, for this force where all sides are 0; and the relative errors."""
    pulled, errors = _respond_on(p, found.active, force)
    if (idle := found.tight & ~found.active).any():
        # An inequality that the response runs along would change nothing.
        across = (pulled[:, : len(p.Q)] @ p.G.T).abs() * p.scales
        left = (idle & (across > 1e-13 * p.whitened(force).norm(dim=1, keepdim=True))).any(1)
        if left.any():
            kinds, places = torch.stack([found.active, idle], 1)[left].unique(dim=0, return_inverse=True)
            faces = torch.stack([_with_implied(p, *kind) for kind in kinds])
            pulled[left], errors[left] = _respond_on(p, faces[places], force[left])
    return pulled, errors


def _with_implied(p: Programme, active: Tensor, idle: Tensor) -> Tensor:
    """Adds the idle inequalities that z cannot leave on this face, and keeps the face independent.

    Those are the ones with a positive combination that vanishes there. The rest mark a kink of the layer.
    """
    from scipy.optimize import nnls

    active = active.clone()
    while True:
        basis = torch.linalg.qr(p.rows[active].T).Q
        rows = p.rows - p.rows @ basis @ basis.T
        places = (idle & (rows.norm(dim=1) > 1e-9)).nonzero()[:, 0]
        if not len(places):
            return active
        matrix = np.vstack([normalize(rows[places]).T.cpu().numpy(), np.ones(len(places))])
        weights, missed = nnls(matrix, np.eye(1, len(matrix), len(matrix) - 1)[0], maxiter=100 * len(places))
        if missed > 1e-9:
            return active
        weights[weights.argmax()] = 0  # this one follows from the others
        active[places[weights > 1e-9]] = True


def _respond_on(programme: Programme, active: Tensor, force: Tensor) -> tuple[Tensor, Tensor]:
    zero, results, errors = force.new_zeros(1), [], []
    for flags, x in zip(batches(programme, active), batches(programme, -force), strict=True):
        faces = Faces(programme, flags)
        point, error = faces.solve(x, zero.expand(len(programme.A)), zero)
        results.append(torch.cat([point.z, point.equal, point.unequal], 1))
        errors.append(
            torch.where(faces.independent, relative_error(programme, x, point, error, 0.0), torch.inf)
        )
    return torch.cat(results), torch.cat(errors)
