"""The differentiable core of an enclosure, with a free scale that cannot leave the feasible set.

For K = D0^-1/2 X_zz D0^-1/2 with eigenvalues k, the ball is s D0, where s is fixed by the *crowding*: a norm
of the numbers k / (s - k). Unlike a multiple of the top eigenvalue, this s stays smooth where eigenvalues
cross, as they do at the optimum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_POWER = 4
"""Lower powers let the bulk of the spectrum push s about; higher ones bring back the kinks."""


@dataclass
class Variables:
    """The free numbers of one step, as places in the vector that is tuned."""

    log_weights: slice
    crowding: int
    start: float | None
    """A headroom from which the next pass sets the crowding."""
    headroom: float = 1.0
    """As of the last pass."""


def _headroom_for(ratios: np.ndarray, crowding: float) -> float:
    """Newton's method on the reciprocal of the crowding, which is concave, climbs to the root from below."""
    below, gap = 1 - ratios, 1 / crowding
    for _ in range(50):
        terms = (ratios / (gap + below) / crowding) ** _POWER
        total = terms.sum()
        change = (total ** (1 / _POWER) - 1) * total / (terms / (gap + below)).sum()
        gap += change
        if change <= 1e-10 * gap:
            break
    return float(1 + gap)


class CrowdedGrowth(torch.autograd.Function):
    """From K, some rows P and the log of the crowding: log s and P' (s I - K)^-1 P."""

    @staticmethod
    def forward(
        ctx: Any, inner: Tensor, rows: Tensor, log_crowding: Tensor, own: Variables
    ) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(inner)
        spectrum = values.double().clamp(min=0).cpu().numpy()
        with np.errstate(all="raise", under="ignore"):
            top = spectrum.max()
            ratios = spectrum / top
            if own.start is not None:
                # Through `data`, or autograd would take the other entries of the point to have changed too.
                log_crowding.data.fill_(np.log(((ratios / (own.start - ratios)) ** _POWER).sum()) / _POWER)
            own.headroom = _headroom_for(ratios, math.exp(log_crowding.item()))
            level, nearness = top * own.headroom, ratios / (own.headroom - ratios)
            pull = nearness ** (_POWER - 1) * (1 + nearness) ** 2
            steepness = (pull * spectrum).sum()
            ctx.level, ctx.rate = float(level), float((nearness**_POWER).sum() * level / steepness)
            inverses, by_values = (
                torch.from_numpy(x).to(values) for x in (1 / (level - spectrum), pull / steepness)
            )
        solved = (vectors * inverses[:, None]) @ vectors.mH @ rows
        ctx.save_for_backward(vectors, solved, by_values)
        return log_crowding.new_tensor(math.log(level)), rows.mH @ solved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        vectors, solved, by_values = ctx.saved_tensors
        by_rows = solved @ (grads[1] + grads[1].mH)
        by_inner = by_rows @ solved.mH / 2
        by_level = grads[0] - ctx.level * by_inner.diagonal(dim1=-2, dim2=-1).real.sum().item()
        by_inner = torch.baddbmm(by_inner, vectors * by_values[:, None], vectors.mH, alpha=by_level.item())
        return by_inner, by_rows, -by_level * ctx.rate, None
