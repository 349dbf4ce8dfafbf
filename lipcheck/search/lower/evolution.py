"""Resamples a population around its steepest members, at scales from the whole region down to slivers.

A point is scored by |J' u|, which is at most its Jacobian's norm and costs one backward pass. A child takes
its parent's u, and the parents' are improved by a step of power iteration in each generation.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Graph, run_flat
from lipcheck.search.engine.maximise import maximise
from lipcheck.search.lower.ascent import Secants
from lipcheck.search.lower.domain import Domain, aligned, dual_of, size


def evolve(
    graph: Graph, domain: Domain, seeds: Secants, population: int, generations: int, dtype: torch.dtype
) -> Secants:
    """The steepest one."""
    dual, reach = dual_of(domain.norm), 1e-6 if dtype == torch.float64 else 1e-3
    count = max(2, population // budget.CHILDREN_OF_A_PARENT)
    parents = seeds.best(count)

    def generation(best: Secants, done: float) -> Secants:
        nonlocal parents
        progress = done * (generations - 1) / generations
        with torch.no_grad():
            ends = torch.cat(domain.ends(parents.points, parents.directions, reach)).to(dtype)
            rises = torch.sub(*run_flat(graph, ends).double().chunk(2))
        rises = rises.where(rises.any(-1, keepdim=True), domain.normal(*rises.shape))
        fresh = int(population * (1 - progress) ** 2 * (budget.FRESH_SHARE if done else 1))
        # Squaring favours the steepest parents, and leaves the others a chance.
        lineage = (domain.uniform(max(0, population - fresh))[:, 0] ** 2 * len(rises)).long()
        children = domain.scattered(parents.points[lineage], 1.2 * progress, 2.4)
        points = torch.cat([parents.points, children, domain.starts(fresh)])
        weights = torch.cat([rises, rises[lineage], domain.normal(fresh, rises.shape[1])])
        gradients = _pulled(graph, points.to(dtype), aligned(weights, dual)) * (domain.width > 0)
        slopes = size(gradients, dual).nan_to_num(0.0, 0.0)[:, None]
        parents = Secants(slopes, points, gradients, torch.full_like(slopes, reach)).best(count)
        parents = replace(parents, directions=domain.steepest(parents.directions))
        return parents.best(1)

    start = replace(seeds.best(1), scores=-torch.ones_like(seeds.scores[:1]))
    return maximise(generation, start, generations, task="Searching for a steeper slope")


def _pulled(graph: Graph, points: Tensor, weights: Tensor) -> Tensor:
    probe = points.clone().requires_grad_()
    pairing = (run_flat(graph, probe) * weights.to(probe)).sum()
    return (torch.autograd.grad(pairing, probe)[0] if pairing.requires_grad else 0 * points).double()
