"""Zonotopes whose symbols also keep to ellipsoids, run by run.

Linear bounds let every neuron take its worst case at once. But the neurons of a layer move together within
an ellipsoid, and so do the errors of the lines that stand in for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Ellipse
from lipcheck.proof.engine.rules import Rule
from lipcheck.proof.engine.tensors import FLOOR, Interval, length, places, take
from lipcheck.proof.engine.zonotopes import Zonotope, Zonotopes
from lipcheck.proof.paths import LINF

_NEGLIGIBLE = 1e-100
"""A narrower range would weigh so much that the allowance for underflow filled the ellipsoid."""


class Ellipsoids(Zonotopes):
    """A centre stays close to the variable's value at the region's centre."""

    def __init__(self, regions: Regions, error: float, groups: int) -> None:
        super().__init__(regions, error, groups, each_step=0, most=0)
        self.runs: list[tuple[slice, Tensor | None]] = []
        """Some symbols e, and semi-axes with |e / axes|_2 <= 1. Without those they are roundoff."""
        self.excess = torch.zeros_like(regions.radius)
        """Within t times the radius, each run has |e / axes|_2 <= t + excess."""

    def _runs(self, z: Zonotope, *, round: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The generators, radii and axes of the runs that have axes, or of the others."""
        for span, axes in self.runs:
            if span.start < z.generators.shape[1] and (axes is not None) == round:
                yield (
                    z.generators[:, span],
                    self.radii[..., span],
                    self.radii[..., span] if axes is None else axes,
                )

    def _fixed(self, z: Zonotope) -> Tensor:
        """What does not shrink with the region."""
        return sum((radii @ generators.abs() for generators, radii, _ in self._runs(z, round=False)), z.slack)

    @staticmethod
    def _in_ellipsoid(generators: Tensor, axes: Tensor) -> Tensor:
        return ((axes + FLOOR).square() @ generators.square()).sqrt() + FLOOR * (1 + length(axes)[..., None])

    def interval(self, variable: int) -> Interval:
        z = self.forms[variable]
        rest = self._fixed(z)
        for generators, radii, axes in self._runs(z, round=True):
            rest = rest + (radii @ generators.abs()).fmin(self._in_ellipsoid(generators, axes))
        fall = rise = rest = (rest + self.error * z.magnitude).flatten(0, 1)
        if self.inputs:
            rows = z.generators[:, : self.inputs].mT
            rise = self.regions.rise(rows) + rest
            fall = rise if self.regions.is_whole_ball else self.regions.rise(-rows) + rest
        return z.centre.flatten(0, 1) - fall, z.centre.flatten(0, 1) + rise

    def share_of_radius(self, z: Zonotope, room: Tensor) -> Tensor:
        """The local Lipschitz bound: within this share of a ball's radius, no entry moves by its `room`.

        The centre is within the slack of the true one, so that counts twice.
        """
        if not self.inputs or (self.regions.norm is LINF and not self.regions.is_whole_ball):
            return torch.zeros_like(room)  # The ellipsoid around a clipped cube does not shrink with it.
        spread = self.regions.in_ball(z.generators[:, : self.inputs].mT)
        for generators, _, axes in self._runs(z, round=True):
            spread = spread + self._in_ellipsoid(generators, axes)[:, 0]
        room = room - 2 * self._fixed(z)[:, 0] * (1 + self.error)
        return room / spread * (1 - 2 * self.error) - 2 * self.excess

    def elementwise(self, variable: int, source: int, rule: Rule, lo: Tensor, hi: Tensor) -> Ellipse | None:
        """With the secants through an anchor a in m +- s, f(x) = f(a) + m (x - a) + r, and |r| <= s |x - a|.

        Regions that share generators but not slopes get no form here.
        """
        z = self.forms[source]
        centre, columns = z.centre.flatten(0, 1), places(rule.varies(lo, hi))
        anchor, least, most = rule.secants(centre, lo, hi)
        slope, spread = least / 2 + most / 2, (most - least) / 2 + self.error * (least.abs() + most.abs())
        width = (hi - anchor).maximum(anchor - lo) * (1 + self.error)
        own = columns.repeat_interleave(len(lo) // len(columns), 0)
        spread = spread.repeat_interleave(len(lo) // len(spread), 0)
        weights = self._enclosed(
            z, own, take(spread / (width + _NEGLIGIBLE), own).sqrt(), (centre - anchor).abs()
        )
        if len(slope) <= self.groups:
            axes = (take(spread, own) / weights * (1 + self.error)).nan_to_num(0.0, 0.0)
            radius, (low, high) = spread * width, rule.values(anchor, anchor)
            radii = take(radius, own).where(axes > 0, 0.0)
            rest = radius.scatter(1, own, take(radius, own) - radii) + (high - low)
            self.runs.append((slice(self.symbols, self.symbols + own.shape[1]), self._grouped(axes)))
            offset = low / 2 + high / 2 - (self._grouped(anchor) * slope[:, None]).flatten(0, 1)
            self._banded(variable, z, slope, offset, columns, *map(self._grouped, (radii, rest)))
        return Ellipse(own, take(anchor, own), weights)

    def keep_signs(self, variable: int, lo: Tensor, hi: Tensor) -> None:
        """Slack grows as intervals do, so roundoff gets symbols before it counts beside the range."""
        z, entries = self.forms[variable], lo.shape[1]
        held = sum(span.stop - span.start for span, axes in self.runs if axes is None)
        is_large = (length(z.slack.flatten(0, 1)) > budget.MOST_SLACK * length(hi - lo)).any()
        if (
            (held + entries) * lo.numel() <= budget.FORM_ENTRIES // 4
            and is_large
            and z.slack.isfinite().all()
        ):
            self.runs.append((slice(self.symbols, self.symbols + entries), None))
            every, none = torch.arange(entries, device=lo.device)[None], torch.zeros_like(z.slack)
            self._banded(
                variable, replace(z, slack=none), torch.ones_like(lo[:1]), None, every, z.slack, none
            )

    def _enclosed(self, z: Zonotope, columns: Tensor, weights: Tensor, offset: Tensor) -> Tensor:
        """The weights, scaled so that the form plus or minus `offset` has at most the length 1.

        For shares p that sum to 1, |sum of G_j' e_j| is at most the norm of the G_j / sqrt(p_j), stacked.
        """
        weights, copies = weights.nan_to_num(0.0, 0.0), len(weights) // len(z.generators)
        runs = [(z.generators[:, : self.inputs], self.regions.axes)] * bool(self.inputs)
        runs += [(generators, axes.flatten(0, 1)) for generators, _, axes in self._runs(z, round=True)]
        blocks = []
        for generators, axes in runs:
            rows = generators.repeat_interleave(copies, 0) if 1 < copies < len(weights) else generators
            blocks.append((take(rows, columns) * weights[:, None]).mul_(axes[..., None]))
        error = self.error * (sum(block.shape[1] for block in blocks) + columns.shape[1])
        largest = fixed = length(take(self._fixed(z).flatten(0, 1) + offset, columns) * weights)
        if blocks:
            samples = (block[:, :, :: 1 + block.shape[2] // 64] for block in blocks)
            shares = torch.stack([length(_gram(sample).flatten(1)).sqrt() for sample in samples])
            for block, share in zip(blocks, shares, strict=True):
                block *= (shares.sum(0) / share).sqrt()[:, None, None]
            largest = _top_eigenvalue(_gram(torch.cat(blocks, 1)), error).sqrt() + fixed
        largest = largest * (1 + error)
        self.excess = self.excess + (fixed / largest).nan_to_num(0.0)[:, None] + error
        return (weights / largest[:, None]).nan_to_num(0.0, 0.0)


def _gram(matrix: Tensor) -> Tensor:
    return matrix @ matrix.mT if matrix.shape[1] < matrix.shape[2] else matrix.mT @ matrix


def _top_eigenvalue(gram: Tensor, error: float) -> Tensor:
    """|M|^2 = |M' M| <= |M' M|_F, closer with each squaring. Rounding moves it by error |M|_F^2."""
    sizes = []
    for _ in range(budget.SQUARINGS):
        sizes.append(length(gram.flatten(1)))
        gram = gram / sizes[-1][:, None, None]
        gram = gram.mT @ gram
    top = length(gram.flatten(1))
    for size in reversed(sizes):
        top = ((top + error).sqrt() + error) * size
    return top
