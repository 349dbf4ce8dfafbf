"""The norm of each sample's Jacobian, and the direction that has it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lipcheck import budget, interrupts
from lipcheck.profiling.jacobian import Jacobian
from lipcheck.profiling.trace import Map
from lipcheck.proof.paths import L2, LINF, Norm

ACCURACY = 1e-3
_SETTLED = 30
_NOISE = 1e-12


@dataclass(frozen=True, eq=False)
class Steepest:
    slopes: Tensor
    directions: Tensor
    """Of length 1 in the norm."""
    is_accurate: bool = True


def steepest(jacobian: Jacobian, norm: Norm, risk: float) -> Steepest:
    """`risk` is the chance, at most, that an l2 slope is further than ACCURACY below the truth."""
    inputs, outputs = len(jacobian.units.inputs), len(jacobian.units.outputs)
    if norm is not L2:
        return _by_sums(jacobian, norm, inputs, outputs)
    on_outputs = outputs <= inputs or not jacobian.is_exact
    there, back = (jacobian.adjoint, jacobian.tangent) if on_outputs else (jacobian.tangent, jacobian.adjoint)
    start = jacobian.start if on_outputs else jacobian.random(inputs)
    if start.shape[1] <= (budget.PROFILE_DENSE_SIDE if jacobian.is_exact else budget.PROFILE_BACKWARD_SIDE):
        near, far, converged = *_written_out(there, start), True
    else:
        near, far, converged = _bidiagonalised(there, back, start, risk)
        far = far if jacobian.is_exact else there(near)
    return Steepest(far.norm(dim=1), _unit(far) if on_outputs else near, converged)


def _unit(rows: Tensor) -> Tensor:
    return (rows / rows.norm(dim=1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)


def _axis(index: Tensor | int, like: Tensor, size: int) -> Tensor:
    return one_hot(torch.as_tensor(index, device=like.device).expand(len(like)), size).to(like)


def _top_vector(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(symmetric.nan_to_num(0.0, 0.0, 0.0))
    return values[:, -1], vectors[:, :, -1]


def _written_out(there: Map, like: Tensor) -> tuple[Tensor, Tensor]:
    """The top singular vector on the small side, and its image."""
    matrix = torch.stack([there(_axis(index, like, like.shape[1])) for index in range(like.shape[1])], 1)
    _, near = _top_vector(matrix @ matrix.mT)
    return near, (near[:, None] @ matrix)[:, 0]


def _bidiagonalised(there: Map, back: Map, start: Tensor, risk: float) -> tuple[Tensor, Tensor, bool]:
    """As `_written_out`, by Golub and Kahan's process: Lanczos on [[0, J], [J', 0]], a side at a time.

    A random unit vector in n dimensions has a weight below w on a given axis with a chance of at most
    sqrt(2 n w / pi). A sample stops once a larger singular value would need so low a weight to stay hidden.
    """
    size = start.shape[1]
    least_weight, most = math.pi * risk**2 / (2 * size), min(2 * size - 1, budget.PROFILE_MOST_PASSES)
    basis = start.new_empty(len(start), most // 2 + 1, size, dtype=torch.float32)
    basis[:, 0], images = start, []
    links, weights = start.new_zeros(len(start), most), start.new_zeros(len(start), most + 1)
    values, is_open = links[:, 0].clone(), torch.ones(len(start), dtype=torch.bool, device=start.device)
    before, vector, checked = start, start, 0
    for count in range(1, most + 1):
        interrupts.raise_if_pending()
        if count % 2:
            rest = there(vector) - (links[:, count - 2, None] * before if count > 1 else 0)
            images.append(_unit(rest).float())
        else:  # Keeping one side orthogonal is enough.
            rest = _outside(back(vector), basis[:, : count // 2])
            basis[:, count // 2] = _unit(rest)
        links[:, count - 1], before, vector = rest.norm(dim=1), vector, _unit(rest)
        if count - checked > count // 16 or count == most:
            checked, (value, ritz) = count, _top_vector(links[:, :count].diag_embed(-1))
            values[is_open], weights[is_open, : count + 1] = value[is_open], ritz[is_open]
            # A value that has a low weight itself may still be rising.
            enough = (2 * ritz[:, 0].square() / _SETTLED).clamp(max=least_weight)
            is_open &= _hidden_weight(links[:, :count], value * (1 + ACCURACY)) > enough
            if not is_open.any():
                break
    near = weights[:, None, : count + 1 : 2].float() @ basis[:, : count // 2 + 1]
    far = torch.zeros_like(images[0])
    for weight, image in zip(weights[:, 1::2].T.float(), images, strict=False):
        far += weight[:, None] * image
    is_done = count == 2 * size - 1 or not is_open.any()
    return _unit(near[:, 0].double()), values[:, None] * _unit(far.double()), is_done


def _outside(rows: Tensor, basis: Tensor) -> Tensor:
    """Two passes beat rounding. What is left of a vector inside the span is noise, and counts as 0."""
    length = rows.norm(dim=1, keepdim=True)
    for _ in range(2):
        along = _unit(rows).float()[:, None] @ basis.mT @ basis
        rows = rows - along[:, 0] * rows.norm(dim=1, keepdim=True)
    return rows * (rows.norm(dim=1, keepdim=True) > _NOISE * length)


def _hidden_weight(links: Tensor, level: Tensor) -> Tensor:
    """The start's weight on singular values above `level` is at most 1 / sum of p_k(level)^2.

    The p_k are the Lanczos polynomials of even degree, or those of odd degree, and `level` is above their
    roots (the Chebyshev-Markov-Stieltjes inequality). A link of 0 ends the Krylov space, and gives 0 or NaN.
    """
    before, now, last, sums = 0 * level, torch.ones_like(level), 0 * level, [1 + 0 * level, 0 * level]
    for degree, link in enumerate(links.T, 1):
        before, now, last = now, (level * now - last * before) / link, link
        sums[degree % 2] = sums[degree % 2] + now.square()
    return 1 / torch.maximum(*sums)


def _by_sums(jacobian: Jacobian, norm: Norm, inputs: int, outputs: int) -> Steepest:
    """The largest absolute sum of a row for l-infinity, and of a column for l1. Either is a line here."""
    line, across = (
        (jacobian.adjoint, jacobian.tangent) if norm is LINF else (jacobian.tangent, jacobian.adjoint)
    )
    lines, length = (outputs, inputs) if norm is LINF else (inputs, outputs)
    like, side = jacobian.start, min(inputs, outputs)
    if not jacobian.is_exact and outputs <= budget.PROFILE_EXACT_SIDE:
        side = outputs

    def sizes_along(apply: Map, index: Tensor | int, size: int) -> Tensor:
        interrupts.raise_if_pending()
        return apply(_axis(index, like, size)).abs()

    if side > budget.PROFILE_EXACT_SIDE:
        slopes, best = _climbed(jacobian, line, across, lines, length)
    elif side == lines and (norm is LINF or side != outputs):
        slopes, best = torch.stack([sizes_along(line, each, lines).sum(1) for each in range(lines)], 1).max(1)
    else:
        sums = like.new_zeros(len(like), lines)
        for each in range(length):
            sums += sizes_along(across, each, length)
        slopes, best = sums.max(1)
    chosen = _axis(best, like, lines)
    is_exact = side <= budget.PROFILE_EXACT_SIDE and (jacobian.is_exact or side == outputs)
    return Steepest(slopes, line(chosen).sign() if norm is LINF else chosen, is_exact)


def _climbed(jacobian: Jacobian, line: Map, across: Map, lines: int, length: int) -> tuple[Tensor, Tensor]:
    """Hager's ascent, from the lines that random probes show to be longest. It gives a true line's sum."""
    like, tries = jacobian.start, budget.PROFILE_CLIMBS
    squares = like.new_zeros(len(like), lines)
    for draw in range(1, 1 + tries):
        squares += across(jacobian.random(length, draw)).square()
    slopes, best = like.new_zeros(len(like)), like.new_zeros(len(like), dtype=torch.long)
    for index in squares.nan_to_num().topk(tries).indices.T:
        for _ in range(budget.PROFILE_CLIMB_STEPS):
            interrupts.raise_if_pending()
            entries = line(_axis(index, like, lines))
            best, slopes = (
                index.where(entries.abs().sum(1) > slopes, best),
                slopes.maximum(entries.abs().sum(1)),
            )
            if index.equal(index := across(entries.sign()).abs().argmax(1)):
                break
    return slopes, best
