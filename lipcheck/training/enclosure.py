"""The multipliers of one `Enclose` step, in a form that is feasible for any weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.proof.ellipsoid.interpreter import Grow
from lipcheck.proof.ellipsoid.steps import Enclose

_LEAST_HEADROOM = 2e-3
_NEGLIGIBLE = 1e-14
_WIDEST_LOG_RATIO = 25.0
_SOFTNESS = 0.02
"""Values within about this share of the largest share its gradient."""
_FREQUENCIES_WITH_GRADIENT = 2
_MEMORY = 0.9


def soft_max(values: Tensor) -> Tensor:
    """The largest value, with the gradient of a smooth maximum: training makes many of them tie."""
    values = values.flatten()
    top = values.detach().max().clamp(min=torch.finfo(values.dtype).tiny)
    shares = (values.detach() / top / _SOFTNESS).softmax(0)
    mean = (shares * values).sum()
    return top * (mean / mean.detach()).nan_to_num(1.0) if mean > 0 else top


def _top_eigenvalue(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Over all frequencies, and without gradients at each one."""
    if len(matrices) > _FREQUENCIES_WITH_GRADIENT and matrices.shape[-1] > 1:
        tops = torch.linalg.eigvalsh(matrices.detach())[:, -1]
        highest = tops.topk(max(_FREQUENCIES_WITH_GRADIENT, len(tops) // 16)).indices
        return soft_max(torch.linalg.eigvalsh(matrices[highest])), tops
    values = torch.linalg.eigvalsh(matrices)
    return soft_max(values), values.detach()[:, -1]


class _SolvedGrowth(torch.autograd.Function):
    """P' A^-1 P for a positive definite A. Its gradient needs two products, and no second solve."""

    @staticmethod
    def forward(ctx: Any, gap: Tensor, rows: Tensor) -> Tensor:
        solved = torch.cholesky_solve(rows, torch.linalg.cholesky(gap))
        ctx.save_for_backward(solved)
        return rows.mH @ solved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (solved,) = ctx.saved_tensors
        by_rows = solved @ (grads[0] + grads[0].mH)
        return by_rows @ solved.mH / -2, by_rows


class TrainedMultiplier(nn.Module):
    """D = s d, with d = exp(`log_ratios`) diag(X) / uncertainty, and s a free factor above the least allowed.

    As d follows diag(X), rescaling a neuron's incoming and outgoing weights leaves the best ratios alone.
    """

    profile: Tensor

    def __init__(self, step: Enclose) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("profile", torch.zeros(step.count))
        self.log_ratios = nn.Parameter(torch.zeros(step.count))
        self.log_headroom = nn.Parameter(
            torch.tensor(math.log(max(1 / step.uncertainty.max().item() - 1, 0.05)))
        )

    def _diagonal(self, joint: Tensor, groups: Tensor) -> Tensor:
        """A few frequencies give a noisy mean, so its shape is averaged over some passes."""
        entries = joint.detach().diagonal(dim1=-2, dim2=-1).real[:, : len(groups)].mean(0)
        diagonal = torch.zeros_like(self.profile).scatter_reduce(0, groups, entries, "amax") + _NEGLIGIBLE
        if len(joint) == 1:
            return diagonal
        self.profile = self.profile.lerp(diagonal / diagonal.mean(), 1 - _MEMORY)
        return self.profile * (diagonal.mean() / self.profile.mean())

    def forward(self, joint: Tensor, note: Callable[[Tensor], None]) -> tuple[Tensor, Grow]:
        """As `Policy.multiplier`. `note` is told how near X comes to D at each frequency."""
        step, like = self.step, self.log_ratios
        ratios = self.log_ratios.clamp(-_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO).exp()
        shape = self._diagonal(joint, step.groups.to(like.device)) * ratios

        def grow(inner: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            top, tops = _top_eigenvalue(inner)
            note(tops)
            if not rows.numel():
                return top + _NEGLIGIBLE, rows.new_zeros(())
            level = (top + _NEGLIGIBLE) * (1 + _LEAST_HEADROOM + self.log_headroom.exp())
            gap = level * torch.eye(inner.shape[-1], dtype=like.dtype, device=like.device) - inner
            return level, _SolvedGrowth.apply(gap, rows)

        return step.natural_roots.to(like) * shape.rsqrt(), grow
