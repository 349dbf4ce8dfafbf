"""LipSDP's multipliers for many cells, from a low-rank solution of the dual programme.

In the dual each neuron carries a vector u, and passes on c u + r |u| e for any unit vector e. Forward and
backward passes take turns to point each e along the neuron's adjoint p. The multiplier is |p| / (r |u|).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.questions.semidefinite import DenseLayers


def sweeps(layers: int) -> int:
    return min(30, 2 * layers)


def _lengths(vectors: Tensor, noise: float = budget.LIPSDP_NOISE) -> Tensor:
    squares = vectors.square().sum(1, keepdim=True)
    return (squares + (noise**2 * squares.mean(2, keepdim=True) + 1e-30)).sqrt()


def _dual(layers: DenseLayers, slopes: Sequence[Interval]) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's u and p, as (cells, rank, width) in float32."""
    weights = [{j: weight.float() for j, (weight, _) in blocks.items()} for blocks in layers.weights]
    centres = [((lo + hi) / 2).float()[:, None] for lo, hi in layers.in_order(slopes)]
    radii = [((hi - lo) / 2).float()[:, None] for lo, hi in layers.in_order(slopes)]
    random = torch.Generator().manual_seed(0)
    shapes = [(1, budget.LIPSDP_RANK, like.shape[-1]) for like in (weights[0][0].T, *centres)]
    start, *adjoints = (torch.randn(s, generator=random, dtype=torch.float32).to(radii[0]) for s in shapes)
    aims = list(adjoints)
    for sweep in range(sweeps(len(centres))):
        passed, vectors = [start / start.norm(dim=(1, 2), keepdim=True)], []
        for k, blocks in enumerate(weights):
            vectors.append(u := _sum([passed[j] @ weight for j, weight in blocks.items()]))
            if k < len(centres):
                passed.append((centres[k] * u).addcmul_(radii[k] * _lengths(u) / _lengths(aims[k]), aims[k]))
        pending = {len(weights): [u / (u.norm(dim=(1, 2), keepdim=True) + 1e-30)]}
        for k in reversed(range(len(weights))):
            p = _sum(pending.pop(k + 1))
            if k < len(centres):
                aims[k] = p.lerp(adjoints[k], -budget.LIPSDP_MOMENTUM) if sweep > 1 else p
                adjoints[k], u = p, vectors[k]
                p = (centres[k] * p).addcmul_(radii[k] * _lengths(p) / _lengths(u), u)
            for j, weight in weights[k].items():
                pending.setdefault(j, []).append(p @ weight.T)
        start = _sum(pending[0]) + 1e-20
    size = vectors[-1].norm(dim=(1, 2), keepdim=True)
    return [*layers.in_order(vectors[:-1])], [p * size for p in layers.in_order(adjoints)]


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def tuned_bounds(
    layers: DenseLayers, slopes: Sequence[Interval]
) -> tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]:
    """Each cell's bound and, layer by layer, the multipliers, and two scores for each neuron.

    They are what its slope's range adds to the bound, and how much of that is the relaxation's alone.
    """
    optimal, losses, slacks = [], [], []
    for u, p, (lo, hi) in zip(*_dual(layers, slopes), slopes, strict=True):
        radius = (hi - lo)[:, None] / 2
        floor = budget.LIPSDP_STIFFEST * torch.maximum(-lo, hi)[:, None].amax(2, keepdim=True) + 1e-20
        optimal.append((_lengths(p) / _lengths(u) / radius.maximum(floor))[:, 0])
        losses.append((radius * _lengths(u, 0.0) * _lengths(p, 0.0))[:, 0])
        slacks.append((losses[-1] - radius[:, 0] * (u * p).sum(1).abs()).clamp(min=0))
    bounds = torch.full_like(slopes[0][0][:, :1], torch.inf)
    best = [torch.zeros_like(each) for each in optimal]
    rows = torch.arange(len(bounds), device=bounds.device)
    for inflation in budget.LIPSDP_INFLATIONS:
        # The optimum is on the edge of what is feasible, so each layer gets some room against the later ones.
        trial = [
            _short(t[rows] * (1 + inflation / len(optimal)) ** later)
            for later, t in zip(layers.in_order(range(len(optimal), 0, -1)), optimal, strict=True)
        ]
        found = layers.bound([(lo[rows], hi[rows]) for lo, hi in slopes], trial)
        better = (found < bounds[rows])[:, 0]
        for kept, t in zip(best, trial, strict=True):
            kept[rows[better]] = t[better]
        bounds[rows[better]] = found[better]
        if not len(rows := rows[bounds[rows, 0].isinf()]):
            break
    return bounds, best, losses, slacks


def _short(numbers: Tensor) -> Tensor:
    """With 16 significant bits, so that a certificate packs well."""
    fraction, exponent = numbers.nan_to_num(1.0, 1.0).frexp()
    return (fraction * 2**16).ceil() * (exponent.to(numbers) - 16).exp2()
