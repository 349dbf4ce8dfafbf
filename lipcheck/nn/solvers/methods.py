"""The iterations. Each yields (z, residual) without end, and leaves it to `solve` when to stop."""

from collections.abc import Iterator
from itertools import count, islice

import torch
from torch import Tensor

from lipcheck.nn.solvers.problems import Equation, Factors, Map, lengths

Steps = Iterator[tuple[Tensor, Tensor]]

ANDERSON_HISTORY = 8
BROYDEN_HISTORY = 48
NEWTON_ENTRIES, FLOW_ENTRIES, FLOW_WORK = 2**24, 2**27, 2**34
"""For Jacobians that are formed unasked. The flow is a last resort: it may take more room, for more steps."""
HALVINGS = 5
ESCAPE_STEPS = 20


def iterate(problem: Equation, z: Tensor) -> Steps:
    while True:
        image = problem.step(z)
        yield z, image - z
        z = image


def average(problem: Equation, z: Tensor) -> Steps:
    """Half steps, which converge for every nonexpansive map that has a fixed point (Krasnoselskii-Mann)."""
    while True:
        residual = problem.step(z) - z
        yield z, residual
        z = z + residual / 2


def anderson(problem: Equation, z: Tensor, precondition: Map = lambda residual: residual) -> Steps:
    """Step to the mix of recent iterates whose residuals cancel best (Walker and Ni, 2011)."""
    history = min(ANDERSON_HISTORY, z.shape[1])
    changes, moves = z.new_zeros(2, len(z), history, z.shape[1])
    ridge = torch.eye(history, dtype=z.dtype, device=z.device) * torch.finfo(z.dtype).eps ** 0.75
    previous = None
    for index in count():
        residual = problem.step(z) - z
        yield z, residual
        direction = precondition(residual)
        z = target = z + direction
        if previous is not None:
            change = direction - previous[0]
            scale = _reciprocal(lengths(change)[:, None])
            changes[:, index % history] = change * scale
            moves[:, index % history] = (target - previous[1]) * scale
            mix = torch.linalg.solve_ex(changes @ changes.mT + ridge, changes @ direction[..., None])[0]
            z = target - (mix.mT @ moves)[:, 0]
        previous = direction, target


def chord(problem: Equation, z: Tensor) -> Steps:
    """Anderson, preconditioned by one factorisation that the whole batch shares."""
    jacobian = problem.shared_jacobian(z) if z.shape[1] <= 4096 else None
    if jacobian is not None:
        problem.factors = Factors.of(jacobian)
        yield from refine(problem, z)


def refine(problem: Equation, z: Tensor) -> Steps:
    """Anderson, preconditioned by the factors at hand. They may be stale, as residuals are always fresh."""
    if problem.factors is not None:
        yield from anderson(problem, z, problem.factors.solve)


def broyden(problem: Equation, z: Tensor) -> Steps:
    """Broyden's good method, with (I - J)^-1 ~ I + left^T right. A full history starts afresh."""
    left, right = z.new_zeros(2, len(z), BROYDEN_HISTORY, z.shape[1])
    residual = direction = problem.step(z) - z
    for index in count():
        yield z, residual
        used = index % BROYDEN_HISTORY
        if used == 0:
            direction = residual
        move, z = direction, z + direction
        residual = problem.step(z) - z
        guess = _low_rank(residual, right[:, :used], left[:, :used])
        heading = move * _reciprocal(lengths(move)[:, None])
        row = _low_rank(heading, left[:, :used], right[:, :used])
        left[:, used] = guess
        right[:, used] = row * _reciprocal((heading * (move - guess)).sum(1, keepdim=True))
        direction = guess * (1 + (right[:, used] * residual).sum(1, keepdim=True))


def newton(problem: Equation, z: Tensor) -> Steps:
    """Newton's method, damped for each sample: full steps can cycle between the pieces of a ReLU."""
    residual = problem.step(z) - z
    while True:
        yield z, residual
        problem.factors = Factors.of(problem.jacobians(z))
        z, residual = _backtrack(problem, z, residual, problem.factors.solve(residual))


def flow(problem: Equation, z: Tensor) -> Steps:
    """Implicit Euler steps along dz/dt = step(z) - z, each as long as its linear model stays half right.

    That flow reaches the solution of every monotone equation, also where the residual must first grow. Near
    it the steps become Newton's (pseudo-transient continuation; Kelley and Keyes, 1998).
    """
    residual, damping = problem.step(z) - z, z.new_ones(len(z), 1)
    while True:
        yield z, residual
        problem.factors = Factors.of(problem.jacobians(z) / (1 + damping[..., None]))
        move, size = problem.factors.solve(residual) / (1 + damping), lengths(residual)
        z = z + move
        residual = problem.step(z) - z
        error = lengths(residual - damping * move) * _reciprocal(size)
        damping = (damping * (2 * error[:, None]).sqrt().clamp(0.2, 3)).clamp(1e-8, 1e8)


def _backtrack(problem: Equation, z: Tensor, residual: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    size = lengths(residual)[:, None]
    noise = 16 * torch.finfo(z.dtype).eps * lengths(z)[:, None]
    length = torch.ones_like(size)
    for _ in range(HALVINGS):
        trial = z + length * direction
        after = problem.step(trial) - trial
        accepted = lengths(after)[:, None] <= (1 - 1e-4 * length) * size + noise
        if accepted.all():
            return trial, after
        length = torch.where(accepted, length, length / 2)
    # A sample that no step helps sits in a dip of the residual, and half steps can climb out of that.
    escaped, _ = next(islice(average(problem, z), ESCAPE_STEPS, None))
    trial = torch.where(accepted, trial, escaped)
    return trial, problem.step(trial) - trial


def _low_rank(rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return rows + (rows[:, None] @ first.mT @ second)[:, 0]


def _reciprocal(values: Tensor) -> Tensor:
    """1 / values, and 0 for a sample that has stopped moving."""
    return values.reciprocal().nan_to_num(0.0, 0.0, 0.0)
