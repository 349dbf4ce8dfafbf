"""The lines at one nonlinear step, as a function of free numbers that are good at 0."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.relaxation import Envelope
from lipcheck.proof.engine.tensors import length


class Lines:
    def __init__(self, envelope: Envelope, sides: Tensor | None) -> None:
        self.envelope, self.sides, polygon = envelope, sides, envelope.polygon
        self.lower, self.upper = polygon.slopes()
        runs = polygon.x.diff(dim=0)
        chords = ((polygon.low + polygon.high).diff(dim=0) / 2 / runs).where(
            runs > 1e-6 * runs.sum(0), math.nan
        )
        least, most = chords.nan_to_num(math.inf).amin(0), chords.nan_to_num(-math.inf).amax(0)
        self.bends = most - least > 1e-5 * (most.abs() + least.abs())
        self.least, self.span = least.where(self.bends, 0.0), (most - least).where(self.bends, 0.0)
        self.kinked = len(chords) == 2 and bool(((chords[1] >= chords[0]) | ~self.bends).all())
        """Whether each is convex with a single kink, like ReLU."""
        self.first_multiplier: Tensor | None = None
        self.lowest = ((self.least - self.lower) / self.span).nan_to_num(0.0, 0.0, 0.0)

    @property
    def rates(self) -> list[Tensor]:
        """How fast each free number moves. `project` takes them before they are multiplied by that."""
        columns = self.span.shape[2]
        widths = (columns, columns, 1, 0 if self.sides is None else columns)
        return [
            self.span.new_full((width,), rate)
            for width, rate in zip(widths, budget.TUNING_RATES, strict=True)
        ]

    def __call__(
        self, c: Tensor, below: Tensor, above: Tensor, log_multiplier: Tensor, push: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        positive, negative, upper = c.clamp(min=0), c.clamp(max=0), self.upper
        multiplier, weights = None, self.envelope.ellipse.weights
        if weights is not None:
            losses = (negative if self.kinked else c).detach().abs() * self.span
            if self.first_multiplier is None:
                self.first_multiplier = self._balanced(losses, weights[:, None])
            multiplier = self.first_multiplier * log_multiplier[..., 0].exp()
            if self.kinked:
                upper = self._common_tangent(
                    multiplier[..., None] * weights[:, None].square() / (losses + 1e-30)
                )
        if self.kinked and weights is None:
            above = above.detach()  # The chord cannot be bettered.
        g = positive * torch.addcmul(self.lower, self.span, below) + negative * torch.addcmul(
            upper, self.span, above
        )
        if self.sides is not None:
            g = g + self.sides * push * (c.detach().abs() + c.detach().abs().mean(-1, keepdim=True))
        return g, multiplier

    @torch.no_grad()
    def project(self, below: Tensor, above: Tensor, log_multiplier: Tensor, push: Tensor) -> None:
        """Back to where the numbers can do good."""
        push.clamp_(min=0)
        if self.kinked:
            below.clamp_(self.lowest / budget.TUNING_RATES[0], (self.lowest + 1) / budget.TUNING_RATES[0])

    def _balanced(self, losses: Tensor, weights: Tensor) -> Tensor:
        """The multiplier at which the neurons' worst cases just fill the ellipsoid.

        It is highest if each sits on its kink, and is sought up to 64 times lower.
        """
        multiplier = length((losses / weights).nan_to_num(0.0, 0.0)) / 4 / 8
        if not self.kinked:
            return 2 * multiplier
        lo, kink, hi = self.envelope.polygon.x - self.envelope.ellipse.centre[:, None]
        reach = (losses / (4 * weights.square())).nan_to_num(0.0, 0.0)
        for step in range(1, budget.BISECTIONS + 1):
            far = reach / multiplier[..., None]
            variances = (kink + far).minimum(hi).relu() * (far - kink).minimum(-lo).relu()
            multiplier = multiplier * 8 ** (((variances * weights.square()).sum(-1) - 1).sign() / 2**step)
        return multiplier

    def _common_tangent(self, curvature: Tensor) -> Tensor:
        """The slope of the line that touches relu(x - kink) - curvature (x - centre)^2 on both sides."""
        lo, kink, hi = self.envelope.polygon.x
        reach, centre = 0.25 / curvature.clamp(1e-30, 1e30), self.envelope.ellipse.centre[:, None]
        left, right = (lo - kink).maximum(-reach), (hi - kink).minimum(reach)
        share = right / (right - left + 1e-100) - (2 * (kink - centre) + left + right) / (4 * reach)
        return (self.least + self.span * share.clamp(0, 1)).where(self.bends, self.upper)
