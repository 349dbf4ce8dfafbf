"""Climbs |f(x + h v) - f(x - h v)| / |2 h v| over x and v while h shrinks.

A wide secant feels the kinks nearby, which gives a ReLU network, whose Jacobian is locally constant, a
gradient to follow.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.errors import ModelError
from lipcheck.graph import Graph, run_flat
from lipcheck.progress import announce
from lipcheck.search.lower.domain import Domain, size

_WIDEST = 0.3
_TASK = "Searching for a steep slope"


@dataclass(frozen=True, eq=False)
class Secants:
    """One to a row. The slopes are estimates."""

    slopes: Tensor
    points: Tensor
    directions: Tensor
    reaches: Tensor

    def rows(self, chosen: Tensor) -> Secants:
        return Secants(*(part[chosen] for part in vars(self).values()))

    def steepest(self, count: int) -> Secants:
        return self.rows(self.slopes[:, 0].argsort(descending=True, stable=True)[:count])

    def or_steeper(self, other: Secants) -> Secants:
        better = other.slopes > self.slopes
        return Secants(
            *(b.where(better, a) for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def _slopes_and_gradients(
    graph: Graph, domain: Domain, ends: tuple[Tensor, Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    both = torch.cat(ends).to(dtype).requires_grad_()
    rise = size(torch.sub(*run_flat(graph, both).chunk(2)), domain.norm)
    gradients = torch.autograd.grad(rise.sum(), both)[0] if rise.requires_grad else torch.zeros_like(both)
    at_first, at_second = gradients.double().chunk(2)
    slopes = rise.detach().double() / size(torch.sub(*both.detach().double().chunk(2)), domain.norm)
    return slopes.nan_to_num(0.0, 0.0)[:, None], at_first, at_second


def ascend(graph: Graph, domain: Domain, points: Tensor, steps: int, dtype: torch.dtype) -> Secants:
    """The steepest secant that each start met."""
    directions, momentum = domain.steepest(domain.normal(len(points))), torch.zeros_like(points)
    ones, finest = points.new_ones(len(points), 1), 1e-4 if dtype == torch.float64 else 3e-3
    best = Secants(-ones, points, directions, ones)
    # The first direction is random, and the second follows a gradient.
    for done in deadline.paced(steps, fewest=2):
        announce(_TASK, int(done * (steps - 1)), steps)
        reach = _WIDEST * (finest / _WIDEST) ** (done**2)
        ends = domain.ends(points, directions, reach)
        try:
            slopes, at_first, at_second = _slopes_and_gradients(graph, domain, ends, dtype)
        except ModelError:  # A solver failed, and the earlier secants stand.
            if not done:
                raise
            break
        best = best.or_steeper(Secants(slopes, points, directions, reach * ones))
        directions = domain.steepest(at_first - at_second)
        uphill = at_first + at_second
        momentum = momentum * 0.5 + (uphill / uphill.abs().amax(-1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
        points = domain.project(points + momentum * domain.widths_at(points) * reach * 0.25)
    announce(_TASK, steps, steps)
    return best
