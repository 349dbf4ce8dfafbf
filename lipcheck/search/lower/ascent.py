"""Climbs |f(x + h v) - f(x - h v)| / |2 h v| over x and v while h shrinks.

A wide secant feels the kinks nearby, which gives a ReLU network, whose Jacobian is locally constant, a
gradient to follow.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Graph, run_flat
from lipcheck.search.engine.maximise import Trials, maximise
from lipcheck.search.lower.domain import Domain, size


@dataclass(frozen=True, eq=False)
class Secants(Trials):
    directions: Tensor
    reaches: Tensor


def ascend(graph: Graph, domain: Domain, points: Tensor, steps: int, dtype: torch.dtype) -> Secants:
    """The steepest secant that each start met."""
    directions, momentum = domain.steepest(domain.normal(len(points))), torch.zeros_like(points)
    ones, finest = points.new_ones(len(points), 1), 1e-4 if dtype == torch.float64 else 3e-3

    def step(best: Secants, done: float) -> Secants:
        nonlocal points, directions, momentum
        reach = budget.WIDEST_SECANT * (finest / budget.WIDEST_SECANT) ** (done**2)
        both = torch.cat(domain.ends(points, directions, reach)).to(dtype).requires_grad_(done < 1)
        rise = size(torch.sub(*run_flat(graph, both).chunk(2)), domain.norm)
        slopes = rise.detach().double() / size(torch.sub(*both.detach().double().chunk(2)), domain.norm)
        tried = Secants(slopes.nan_to_num(0.0, 0.0)[:, None], points, directions, reach * ones)
        if rise.requires_grad and both.requires_grad:
            at_first, at_second = torch.autograd.grad(rise.sum(), both)[0].double().chunk(2)
            directions, uphill = domain.steepest(at_first - at_second), at_first + at_second
            momentum = momentum / 2 + (uphill / uphill.abs().amax(-1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
            points = domain.project(points + momentum * domain.widths_at(points) * reach / 4)
        return tried

    # The first direction is random, and the second follows a gradient.
    start = Secants(-ones, points, directions, ones)
    return maximise(step, start, steps, fewest=2, task="Searching for a steep slope")
