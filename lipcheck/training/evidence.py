"""What the samples say before training: how steep the model is there, and how far apart classes lie."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.graph import run_flat
from lipcheck.proof.cost import multiplications
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.proof.problem import Problem

_PAIR_WORK, _MOST_PAIRED, _MOST_WORK = 1e9, 1000, 2.5e8
_POWER_STEPS, _STEP = 6, 1e-4


def _few(points: Tensor) -> int:
    """As many samples as can be compared in pairs."""
    return min(_MOST_PAIRED, max(2, math.isqrt(int(_PAIR_WORK / points.shape[1]))))


def _distances(points: Tensor, norm: Norm) -> Tensor:
    points = points.double()
    return torch.cdist(points - points[0], points - points[0], p=norm.order)


def steepest(gradients: Tensor, norm: Norm) -> Tensor:
    """For each row, the unit vector along which it is largest in magnitude."""
    if norm is L2:
        return torch.nn.functional.normalize(gradients, eps=1e-300)
    if norm is LINF:
        return gradients.sign()
    return torch.zeros_like(gradients).scatter(1, gradients.abs().argmax(1, keepdim=True), 1.0)


def slope_on_samples(problem: Problem, points: Tensor, random: torch.Generator) -> float:
    """The steepest secant between two samples, or from one to a point just beside it, within the region."""
    graph, norm, box, ball = problem.graph, problem.norm, problem.box, problem.region.ball
    inside = ((points >= box.lo) & (points <= box.hi)).all(1)
    if ball:
        inside &= (points - ball.centre).norm(ball.norm.order, 1) <= ball.radius
    count = max(2, min(_few(points), int(_MOST_WORK / sum(map(multiplications, graph.nodes)))))
    x = points[inside][:count].double().requires_grad_()
    if not len(x):
        return 0.0
    y = run_flat(graph, x)
    step = _STEP * (x.detach().std(0, correction=0).max().item() or 1.0)
    runs = _distances(x.detach(), norm)
    slopes = [(_distances(y.detach(), norm) / runs)[runs > step]]
    pull = torch.randn(y.shape, generator=random, dtype=y.dtype)
    for _ in range(_POWER_STEPS if y.requires_grad else 0):
        (gradients,) = torch.autograd.grad(y, x, pull, retain_graph=True, materialize_grads=True)
        with torch.no_grad():
            beside = (x + step * steepest(gradients, norm)).clamp(box.lo, box.hi)
            rises, runs = run_flat(graph, beside) - y, (beside - x).norm(norm.order, 1)
            slopes.append((rises.norm(norm.order, 1) / runs)[runs > step / 2])
            pull = rises if norm is L2 else rises.sign() if norm is not LINF else _largest_entry(rises)
    return torch.cat([*slopes, y.new_zeros(1)]).nan_to_num(0, 0, 0).max().item()


def _largest_entry(rows: Tensor) -> Tensor:
    return rows * (rows.abs() == rows.abs().amax(1, keepdim=True))


def class_distance(points: Tensor, classes: Tensor, norm: Norm) -> float | None:
    """The median distance from a sample to its nearest of another class. None without two classes."""
    points, classes = points[: _few(points)], classes[: _few(points)]
    nearest = _distances(points, norm).where(classes[:, None] != classes, math.inf).amin(1).median().item()
    return nearest if 0 < nearest < math.inf else None
