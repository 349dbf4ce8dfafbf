"""Multipliers as the searches describe them: relative to the joint, which only the proof computes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Answer
from lipcheck.proof.ellipsoid.check import Multipliers, Ratio
from lipcheck.proof.ellipsoid.interpreter import enclosure_error
from lipcheck.proof.ellipsoid.steps import Enclose, Plan, Share
from lipcheck.spectral.cholesky import CHUNK_ENTRIES, factor_below

_PORTABLE = 1e-10
"""Room for the rounding of logarithms, and of the machine on which a certificate is replayed."""


@dataclass(frozen=True, eq=False)
class Choice:
    """D is exp(-log_weights) / uncertainty, set `headroom` times above X_zz. A Share has t = `headroom`."""

    headroom: float
    log_weights: Tensor | None = None
    dual: Tensor | None = None
    """Vectors g that ask for a D whose least entry is g' X g. Then `headroom` is the least allowed."""

    def headroom_over(self, joint: Tensor, top: float) -> float:
        """A dual that asks for too little is unreliable, and the more so, the nearer 2 is safe."""
        if self.dual is None:
            return self.headroom
        asked = (self.dual.conj() * (joint @ self.dual.to(joint))).real.sum().item() / top
        return max(self.headroom, asked, min(2.0, self.headroom + 3 * (1 - asked)))


Recipe = dict[Enclose | Share, Choice]


def closed_form(plan: Plan) -> Recipe:
    """The choices that are best when X is a multiple of I. On a chain of ReLUs this is ECLipsE-Fast."""
    return {
        step: Choice(1 / step.uncertainty.max().item() if isinstance(step, Enclose) else 1.0)
        for step in plan.steps
        if isinstance(step, Enclose | Share)
    }


def settled(question: Multipliers | Ratio, choice: Choice) -> tuple[Answer, Choice]:
    """The numbers for the proof, and the choice with the headroom that they turned out to have."""
    if isinstance(question, Ratio):
        return {"ratio": torch.tensor(choice.headroom, dtype=torch.float64)}, choice
    step, joint, weights = question.step, question.joint, question.step.uncertainty
    if choice.log_weights is not None:
        weights = weights * (choice.log_weights - choice.log_weights.max()).exp()
    weights = (weights / weights.max()).clamp(min=1e-40).where(step.uncertainty > 0, 0.0)
    roots, count = weights.sqrt().to(joint.tensor.device)[step.groups], len(step.groups)
    chunks = joint.tensor.split(max(1, CHUNK_ENTRIES // step.width**2))
    top = _top_eigenvalue(x[:, :count, :count] * (roots[:, None] * roots) for x in chunks)
    if not 0 < top < math.inf:
        return {}, choice
    headroom = max(choice.headroom_over(joint.tensor, top), 1 + 4 * enclosure_error(step) + _PORTABLE)
    logs = (top * headroom / weights).log() + float(joint.scale.ln())
    return {"log_multipliers": logs}, Choice(headroom, choice.log_weights)


def _top_eigenvalue(chunks: Iterable[Tensor]) -> float:
    """An estimate. Only matrices that beat the best so far are decomposed."""
    top = 0.0
    for matrices in chunks:
        if not matrices.sum().isfinite():
            return math.nan
        above = matrices[factor_below(matrices, top)[1]] if top else matrices
        if len(above):
            try:
                top = max(top, torch.linalg.eigvalsh(above)[:, -1].max().item())
            except torch.linalg.LinAlgError:
                return math.nan
    return top
