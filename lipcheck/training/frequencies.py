"""The frequencies at which a training step looks at a run of convolutions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lipcheck.ops.stencil import grid
from lipcheck.proof.ellipsoid.spaces import Torus

_EARLIER, _LOWER = 0.8, 0.7
"""How much less a frequency matters for each step before the last, and each place below the top."""


def _all_angles(torus: Torus) -> Tensor:
    return math.pi * grid(torus.numerators()) / torch.tensor(torus.points)


class Sampler:
    """All of a torus's fibres if they are few. Else a coarse lattice, and the worst of the last pass.

    A mean over positions sees little but the lowest frequency, so that is added for a `pooled` torus.
    """

    def __init__(self, torus: Torus, count: int, *, any_size: bool, pooled: bool) -> None:
        self.torus, self.count = torus, count
        self.takes_all = torus.fibre_count <= count and not any_size
        self.always = _all_angles(torus)[: int(pooled)]
        self.angles, self.worst = _all_angles(torus) if self.takes_all else self.always, torch.zeros(0)

    def draw(self, random: torch.Generator) -> Tensor:
        """The fibres for one pass, as in `Space.fibres`. They need not lie on the grid."""
        if not self.takes_all:
            kept = self.worst.topk(min(len(self.worst), self.count // 2)).indices
            lattice = _lattice(len(self.torus.points), self.count - len(kept), random)
            self.angles = torch.cat([self.angles[kept], lattice, self.always])
            self.worst = torch.zeros(len(self.angles))
        return self.angles * torch.tensor(self.torus.points) / math.pi

    def spread(self, joint: Tensor) -> Tensor:
        """For each fibre of the torus, the matrix of the nearest that was drawn."""
        gaps = (_all_angles(self.torus)[:, None] - self.angles).cos().sum(-1)
        return joint.expand(len(self.angles), -1, -1)[gaps.argmax(1).to(joint.device)]

    def note(self, tops: Tensor) -> None:
        """Takes the top eigenvalue at each frequency. Later steps count for more: the last is the bound."""
        if len(tops) > 1 and not self.takes_all:
            ranks = tops.cpu().reshape(len(self.angles), -1).amax(1).argsort(descending=True).argsort()
            self.worst = torch.maximum(self.worst * _EARLIER, _LOWER**ranks)


def _lattice(rank: int, count: int, random: torch.Generator) -> Tensor:
    """About `count` angles, shifted at random. Half the first axis will do: the rest are conjugates."""
    side = max(2, round((2 * count) ** (1 / rank)))
    counts = torch.tensor([max(1, round(count / side ** (rank - 1))), *[side] * (rank - 1)])
    places = grid([torch.arange(each) for each in counts]) + torch.rand(rank, generator=random)
    return places / counts * torch.tensor([math.pi, *[2 * math.pi] * (rank - 1)])
