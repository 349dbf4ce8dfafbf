"""Carries each variable forward as an affine function of symbols that all variables share.

Intervals forget that x - x is 0, so they widen with every layer. Values and derivatives both travel this way.
Regions come in groups that share their generators, as the directions of a derivative in one cell do.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lipcheck.proof.engine.program import AffineStep
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.relaxation import Ellipse
from lipcheck.proof.engine.rules import Rule
from lipcheck.proof.engine.tensors import FLOOR, Interval, highest
from lipcheck.proof.paths import LINF


@dataclass(frozen=True, eq=False)
class Zonotope:
    """centre + sum of e_k generator_k + d, with |e| <= radii and |d| <= slack.

    The slack also holds the rounding of the run of affine steps that follows.
    """

    centre: Tensor
    """(groups, regions of each, entries), like `slack`."""
    slack: Tensor
    generators: Tensor
    """(groups, symbols, entries). Those of later symbols are 0."""
    radii: Tensor
    """(groups, regions of each, symbols)."""

    @cached_property
    def reach(self) -> Tensor:
        """How far an entry can be from the centre, but for the rounding of this sum."""
        return (self.radii @ self.generators.abs()).add_(self.slack)

    @cached_property
    def magnitude(self) -> Tensor:
        return self.centre.abs() + self.reach

    def times(self, factors: Tensor) -> Zonotope:
        """Each group's, with a matrix (entries, sums). The slack must allow for the rounding of sums."""
        slack = self.slack @ factors.abs() + FLOOR * (1 + self.radii.sum(2, keepdim=True))
        return Zonotope(self.centre @ factors, slack, self.generators @ factors, self.radii)


def interval(z: Zonotope, regions: Regions, error: float) -> Interval:
    """A row for each region, whose step is the first symbols. After an overflow an end may be NaN."""
    fall = rise = z.reach
    if regions.norm is not LINF:
        inputs = regions.centre.shape[1]
        rows = z.generators[:, :inputs].mT
        rest = z.radii[..., inputs:] @ z.generators[:, inputs:].abs() + z.slack
        fall, rise = (regions.rise(sign * rows)[:, None] + rest for sign in (-1, 1))
    spare = error * z.magnitude
    return (z.centre - (fall + spare)).flatten(0, 1), (z.centre + (rise + spare)).flatten(0, 1)


class Zonotopes:
    """The input's entries own the first symbols, unless the regions are points."""

    def __init__(self, regions: Regions, error: float, groups: int, *, each_step: int, most: int) -> None:
        self.regions, self.error, self.groups = regions, error, groups
        self.each_step, self.most = each_step, most
        centre, reach = self._grouped(regions.centre), self._grouped(regions.reach)
        self.inputs = 0 if regions.are_points else centre.shape[2]
        self.radii = reach.nan_to_num(posinf=0.0)[..., : self.inputs]
        self.owners: list[tuple[int, Tensor]] = []
        """For the other symbols, in runs: a variable, and in each group its entries."""
        self.floor = FLOOR * (1 + self.radii.sum(2, keepdim=True))
        units = torch.eye(self.inputs, centre.shape[2], dtype=centre.dtype, device=centre.device)
        slack = reach.where(reach.isinf(), 0.0).add_(centre.abs() + reach, alpha=2 * error)
        self.forms = {0: Zonotope(centre, slack + self.floor, units[None], self.radii)}

    @property
    def symbols(self) -> int:
        return self.radii.shape[2]

    def _grouped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.groups, -1)) if len(rows) > 1 else rows[None]

    def interval(self, variable: int) -> Interval:
        return interval(self.forms[variable], self.regions, self.error)

    def affine(self, variable: int, step: AffineStep, size: int) -> None:
        """T (c + e G + d) = T c + e (T G) + T d, and |T d| <= |T| slack."""
        terms = [(operator, self.forms[source]) for operator, source in step.terms]
        terms.sort(key=lambda term: -term[1].generators.shape[1])
        parts = [(op.apply(z.centre), op.abs.apply(z.slack), op.apply(z.generators)) for op, z in terms]
        if not parts:
            none = self.floor.new_zeros(*self.floor.shape[:2], size)
            parts = [(none, none, none.new_zeros(1, self.inputs, size))]
        centre, slack, generators = parts[0]
        if len(parts) > 1:
            generators = generators.expand(max(len(part[2]) for part in parts), -1, -1).clone()
        for part in parts[1:]:
            centre, slack = centre + part[0], slack + part[1]
            generators[:, : part[2].shape[1]] += part[2]
        slack = slack + self.floor
        if step.bias:
            bias, radius = step.bias
            centre, slack = centre + bias, slack.add_(radius + 2 * self.error * (radius + bias.abs()))
        self.forms[variable] = Zonotope(centre, slack, generators, self.radii[..., : generators.shape[1]])

    def elementwise(self, variable: int, source: int, rule: Rule, lo: Tensor, hi: Tensor) -> Ellipse | None:
        """Raises NoBound."""
        slope, offset, radius = rule.band(lo, hi)
        self._banded(variable, self.forms[source], slope, offset, *self._widest(self._grouped(radius)))
        return None

    def restart(self, variable: int, lo: Tensor, hi: Tensor) -> None:
        """From a box alone."""
        centre = (lo / 2 + hi / 2).nan_to_num(0.0, 0.0, 0.0)
        radius = self._grouped((hi - centre).maximum(centre - lo))
        self.affine(variable, AffineStep(()), lo.shape[1])
        self._banded(variable, self.forms[variable], torch.zeros_like(lo[:1]), centre, *self._widest(radius))

    def widen(self, variable: int, slip: Tensor) -> None:
        z = self.forms[variable]
        self.forms[variable] = replace(z, slack=z.slack + self._grouped(slip) * (1 + 2 * self.error))

    def _widest(self, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entries that get symbols, their radii, and the others'. Slack cannot cancel later."""
        count = max(0, min(self.each_step, self.most - self.symbols))
        chosen = highest(radius.sum(1).nan_to_num(0.0, 0.0), count)
        index = chosen[:, None].expand(-1, radius.shape[1], -1)
        radii = radius.gather(2, index)
        usable = radii.nan_to_num(0.0, 0.0)
        return chosen, usable, radius.scatter(2, index, radii - usable)

    def _banded(
        self,
        variable: int,
        z: Zonotope,
        slope: Tensor,
        offset: Tensor | None,
        chosen: Tensor,
        radii: Tensor,
        rest: Tensor,
    ) -> None:
        """For y = slope z + offset, to within `rest` and, at the chosen entries, `radii` more."""
        old, first, slope = z.generators.shape[1], self.symbols, slope[:, None]
        generators = z.centre.new_empty(self.groups, first + chosen.shape[1], z.centre.shape[2])
        torch.mul(z.generators.expand(self.groups, -1, -1), slope, out=generators[:, :old])
        generators[:, old:] = 0
        generators[:, first:].scatter_(2, chosen.expand(self.groups, -1)[..., None], 1.0)
        self.radii = torch.cat([self.radii, radii], 2)
        self.floor = self.floor + FLOOR * radii.sum(2, keepdim=True)
        self.owners.append((variable, chosen))
        centre, size = z.centre * slope, slope.abs()
        sizes = rest.scatter_add(2, chosen[:, None].expand_as(radii), radii).addcmul_(size, z.magnitude)
        if offset is not None:
            centre, sizes = centre.add_(self._grouped(offset)), sizes.add_(self._grouped(offset).abs())
        slack = rest.addcmul(size, z.slack).add_(sizes, alpha=2 * self.error).add_(self.floor)
        self.forms[variable] = Zonotope(centre, slack, generators, self.radii)
