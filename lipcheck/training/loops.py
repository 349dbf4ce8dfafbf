"""The explicit nodes of `ops.implicit.scattering` at the present weights, with trained multipliers."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from lipcheck import budget
from lipcheck.graph import Choices, Const, Graph, Node
from lipcheck.graph.constants import Constants, every_constant, op_with
from lipcheck.ops.implicit.monotone import System, whitened
from lipcheck.ops.implicit.scattering import Scattering, diagonal_scattering, inverse_root
from lipcheck.proof.ellipsoid.loops import proved_scattering, scatterable, with_loops_scattered
from lipcheck.proof.layerwise import Layerwise

_LEAST_MARGIN, _PENALTY = 1e-3, 10.0
"""For the eigenvalues of M beside L, which are 2 at W = 0. Below the first, the bound's logarithm rises by
the second for each unit, which leads a step that went too far back to a well-posed loop."""


class _TrainedLoop(nn.Module):
    def __init__(self, node: Node, system: System, first: Scattering, random: torch.Generator) -> None:
        super().__init__()
        self.node, self.axis, self.first, self.random = node, system.axis, first, random
        self.log_multiplier = nn.Parameter(first.multiplier.log().float())
        self.worst = torch.zeros(1, dtype=torch.long)

    def forward(self, constants: Constants) -> tuple[Constants, Tensor]:
        """What takes the place of the first scattering's constants, and the penalty."""
        node = replace(self.node, op=op_with(self.node.op, constants))
        system = next(each for _, _, each in scatterable(node) if each.axis == self.axis)
        multiplier, chosen = (
            self.log_multiplier.to("cpu", torch.float64).exp(),
            self._frequencies(system.count),
        )
        margin, driven = system.sides(system.feedback(chosen), multiplier)
        penalty = _lacking(margin * (multiplier[:, None] * multiplier).rsqrt())
        margin = margin + penalty * multiplier.diag()
        if self.axis == 1:
            gains = torch.linalg.eigvalsh(whitened(margin, system.supply(driven)))[:, -1]
            self.worst = chosen[gains.topk((len(gains) + 1) // 2).indices]
            now = diagonal_scattering(system, multiplier, gains.max())
        else:
            now = Scattering.of(system, multiplier, inverse_root(margin[0]))
        return dict(zip(self.first.constants, now.constants, strict=True)), _PENALTY * penalty

    def _frequencies(self, count: int) -> Tensor:
        """The worst of the last pass, and others at random."""
        fresh = torch.randperm(count, generator=self.random)[: budget.LOOP_TRAINED_FREQUENCIES]
        return torch.cat([self.worst, fresh]).unique()


def _lacking(margin: Tensor) -> Tensor:
    shifted = margin - _LEAST_MARGIN * torch.eye(margin.shape[-1])
    if not torch.linalg.cholesky_ex(shifted.detach())[1].any() or not shifted.isfinite().all():
        return torch.zeros((), dtype=torch.float64)
    return -torch.linalg.eigvalsh(shifted).min()


class TrainedLoops(nn.Module):
    """`layerwise` has explicit nodes for every loop that has a multiplier, even one whose W is still 0."""

    def __init__(self, layerwise: Layerwise, choices: Choices, seed: int) -> None:
        super().__init__()
        self.loops, random = nn.ModuleList(), torch.Generator().manual_seed(seed)
        self.followed: set[Const] = set()
        """The constants of those loops."""

        def scatter(graph: Graph, node: Node, system: System, choices: Choices) -> Scattering:
            first = proved_scattering(graph, node, system, choices)
            self.loops.append(_TrainedLoop(node, system, first, random))
            self.followed.update(every_constant(node.op))
            return first

        graph = with_loops_scattered(layerwise.graph, choices.at("loops"), scatter)
        self.layerwise = layerwise.extended_to(graph, choices.at("nodes"))

    def forward(self, constants: Constants) -> tuple[Constants, Tensor | float]:
        """With the constants of the explicit nodes. Raises Unproved if a weight is not finite."""
        found = [loop(constants) for loop in self.loops]
        derived = {old: new for each, _ in found for old, new in each.items()}
        return {**constants, **derived}, sum(penalty for _, penalty in found)
