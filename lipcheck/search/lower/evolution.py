"""Resamples a population around its steepest members, at scales from the whole region down to slivers.

A point is scored by |J' u|, which is at most its Jacobian's norm and costs one backward pass. A child takes
its parent's u, and the parents' are improved by a step of power iteration in each generation.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.graph import Graph, run_flat
from lipcheck.progress import announce
from lipcheck.search.lower.ascent import Secants
from lipcheck.search.lower.domain import Domain, aligned, dual_of, size

_PARENT_SHARE, _FRESH_SHARE = 16, 4
_DECADES = 3
_TASK = "Searching for a steeper slope"


def evolve(
    graph: Graph, domain: Domain, seeds: Secants, population: int, generations: int, dtype: torch.dtype
) -> Secants:
    dual, reach = dual_of(domain.norm), 1e-6 if dtype == torch.float64 else 1e-3
    count, parents = max(2, population // _PARENT_SHARE), seeds
    for generation, done in enumerate(deadline.paced(generations)):
        progress = done * (generations - 1) / generations
        announce(_TASK, int(progress * generations), generations)
        parents = parents.steepest(count)
        with torch.no_grad():
            ends = torch.cat(domain.ends(parents.points, parents.directions, reach)).to(dtype)
            rises = torch.sub(*run_flat(graph, ends).double().chunk(2))
        rises = rises.where(rises.any(-1, keepdim=True), domain.normal(*rises.shape))
        fresh = int(population * (1 - progress) ** 2) // (_FRESH_SHARE if generation else 1)
        # Squaring favours the steepest parents, and leaves the others a chance.
        lineage = (domain.uniform(max(0, population - fresh))[:, 0] ** 2 * len(rises)).long()
        origins = parents.points[lineage]
        scales = 10 ** (-_DECADES * (progress / 2 + domain.uniform(len(lineage))) / 1.25)
        children = domain.project(origins + domain.normal(len(lineage)) * scales * domain.widths_at(origins))
        points = torch.cat([parents.points, children, domain.starts(fresh)])
        weights = torch.cat([rises, rises[lineage], domain.normal(fresh, rises.shape[1])])
        gradients = _pulled(graph, points.to(dtype), aligned(weights, dual)) * (domain.width > 0)
        slopes = size(gradients, dual).nan_to_num(0.0, 0.0)[:, None]
        parents = Secants(slopes, points, gradients, torch.full_like(slopes, reach)).steepest(count)
        parents = Secants(
            parents.slopes, parents.points, domain.steepest(parents.directions), parents.reaches
        )
    announce(_TASK, generations, generations)
    return parents


def _pulled(graph: Graph, points: Tensor, weights: Tensor) -> Tensor:
    probe = points.clone().requires_grad_()
    pairing = (run_flat(graph, probe) * weights.to(probe)).sum()
    return (torch.autograd.grad(pairing, probe)[0] if pairing.requires_grad else 0 * points).double()
