"""The error that a step of an integration may have. Each sample is judged alone, and at its own size."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lipcheck.nn.solvers.runge_kutta import TimeStep

_SHORT = 1e-3
"""As a share of the whole time."""
_SMALL = 1e-3
"""As a share of a sample's largest entry."""
_OWN = 30
"""An entry that starts small has this many times the tolerance, relative to itself alone."""


class StateControl:
    """For a state with a sample in each row. `reach` is a size for each sample that starts at 0."""

    def __init__(self, tol: float, duration: float, start: Tensor, reach: Tensor) -> None:
        self.tol, self.short, self.reach = tol, _SHORT * duration, _SMALL * reach
        self.peaks = start.abs()
        small = (self.peaks > 0) & (_OWN * self.peaks < self.peaks.amax(1, keepdim=True))
        self.small = small if small.any() else None

    def measure(self, step: TimeStep) -> Callable[[Tensor], float]:
        entries = torch.maximum(step.before.abs(), step.after.abs())
        size = entries.amax(1, keepdim=True).maximum(_SMALL * self.reach)
        # Near 0 the rounding inside f can exceed the state, and no step would be short enough.
        if is_short := abs(step.length) <= self.short:
            size = size.maximum(_SMALL * self.peaks.amax(1, keepdim=True))
        # The entries of a large state are still judged one by one, as far as rounding lets them be.
        allowed = entries + (_SMALL * size).clamp_min_(1).minimum(size)
        if self.small is not None and not is_short:
            allowed = torch.where(self.small, allowed.minimum(_OWN * entries.maximum(self.peaks)), allowed)
        allowed.mul_(self.tol).add_(torch.finfo(size.dtype).tiny)
        return lambda errors: _worst_row(errors / allowed).item()

    def accept(self, step: TimeStep) -> None:
        self.peaks = self.peaks.maximum(step.after.abs())


class AdjointControl:
    """For a flat vector: the adjoint state, in rows like `start`, and then gradients of these `sizes`."""

    def __init__(self, tol: float, spacing: float, start: Tensor, sizes: Sequence[int]) -> None:
        self.tol, self.spacing, self.shape, self.sizes = tol, spacing, start.shape, list(filter(None, sizes))
        self.count = start.numel()
        # A row that starts at 0 can only move if f mixes it with the others, so it takes its size from them.
        self.least = ~start.any(1) * (_SMALL * start.abs().max())

    def _largest(self, vector: Tensor) -> Tensor:
        return vector[: self.count].view(self.shape).abs().amax(1)

    def measure(self, step: TimeStep) -> Callable[[Tensor], float]:
        entries = torch.maximum(step.before.abs(), step.after.abs())
        tol, limits = self._tolerances(step), torch.finfo(entries.dtype)
        allowed = [(tol * self._largest(entries).maximum(self.least))[:, None]]
        if len(entries) > self.count:
            # A gradient starts at 0, so its rate gives it a size.
            rates = torch.stack([rate[self.count :] for rate in step.rates]).abs_().amax(0)
            gradients = entries[self.count :].add_(rates, alpha=self.spacing)
            # One that is 0 but for rounding, as of a bias before a normalisation, has no digits to keep.
            rounding = 10 * limits.eps * gradients.max()
            allowed += [tol.median() * part.max() + rounding for part in gradients.split(self.sizes)]

        def share(errors: Tensor) -> float:
            state, *parts = errors.split([self.count, *self.sizes])
            pairs = zip([state.view(self.shape), *(part[None] for part in parts)], allowed, strict=True)
            return (
                torch.stack([_worst_row(error / (most + limits.tiny)) for error, most in pairs]).max().item()
            )

        return share

    def _tolerances(self, step: TimeStep) -> Tensor:
        """At each kink of f the adjoint's rate jumps, and a batch has thousands.

        A step that is short beside the sample's own dynamics has no other error to speak of, and is allowed
        more. The last two stages show those dynamics (Hairer and Wanner, 1996, section IV.2).
        """
        pull = self._largest(step.rates[-1] - step.rates[-2]) * abs(step.length)
        calm = pull <= 0.05 * self._largest(step.after - step.almost)
        calm &= abs(step.length) <= self.spacing
        return torch.full_like(pull, self.tol).masked_fill_(calm, max(self.tol, math.sqrt(self.tol) / 30))

    def accept(self, step: TimeStep) -> None:
        pass


def _worst_row(shares: Tensor) -> Tensor:
    """The largest root mean square. The many entries of a large sample cannot hide one that is far off."""
    return (torch.linalg.vector_norm(shares, dim=1).max() / math.sqrt(shares.shape[1])).maximum(
        shares.max() / 8
    )
