"""Carries each value forward as its centre plus a sum of ellipsoids.

Linear bounds let every neuron take its worst case at once. But the neurons of a layer move together within
an ellipsoid, and so do the errors of the lines that stand in for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph.box import TINY
from lipcheck.proof.linear.matrices import length, take
from lipcheck.proof.linear.network import Map
from lipcheck.proof.linear.regions import Regions
from lipcheck.proof.paths import LINF

_SQUARINGS = 3


@dataclass(frozen=True, eq=False)
class Form:
    """centre + sum of e_k generator_k + d, with |d| <= slack. Missing generators are 0."""

    generators: Tensor
    """(regions, symbols, entries)."""
    slack: Tensor
    slips: Tensor | None = None
    """More generators, each with |e_k| <= 1. They keep the signs that slack loses in each layer."""

    def padded(self, symbols: int) -> Tensor:
        return _padded(self.generators, symbols)

    @property
    def whole_slack(self) -> Tensor:
        return self.slack if self.slips is None else self.slack + self.slips.abs().sum(1)


def _padded(generators: Tensor, symbols: int) -> Tensor:
    missing = symbols - generators.shape[1]
    return torch.nn.functional.pad(generators, (0, 0, 0, missing)) if missing else generators


class Ellipsoids:
    """The first block of symbols is the input's step. Each other has |e|_2 <= 1 and |e| <= limit."""

    def __init__(self, regions: Regions, error: float) -> None:
        self.regions, self.error = regions, error
        centre = regions.centre
        units = torch.eye(centre.shape[1], dtype=centre.dtype, device=centre.device)
        self.forms = {0: Form(units[None], torch.zeros_like(centre))}
        self.limits = [regions.reach]
        self.floor = torch.zeros_like(regions.radius)
        """Within t times the radius, each block of errors has |e|_2 <= t + floor."""
        self.slips = 0

    @property
    def symbols(self) -> int:
        return sum(limit.shape[1] for limit in self.limits)

    def _blocks(self, generators: Tensor) -> list[Tensor]:
        padded = Form(generators, generators).padded(self.symbols)
        return list(padded.split([limit.shape[1] for limit in self.limits], 1))

    def rounded_slack(self, form: Form) -> Tensor:
        """With room for rounding the generators, each of which counts at most |e_k| times."""
        limits = torch.cat(self.limits, 1)[:, None, : form.generators.shape[1]]
        sizes = form.generators.abs()
        spread = limits[:, 0] @ sizes[0] if len(sizes) == 1 else (limits @ sizes)[:, 0]
        return form.slack + self.error * (spread if form.slips is None else spread + form.whole_slack)

    def with_slack_as_slips(self, form: Form) -> Form:
        earlier = form.slack.new_zeros(len(form.slack), 0, form.slack.shape[1])
        slips = [_padded(earlier if form.slips is None else form.slips, self.slips), form.slack.diag_embed()]
        self.slips += form.slack.shape[1]
        return Form(form.generators, torch.zeros_like(form.slack), torch.cat(slips, 1))

    def reach(self, form: Form) -> tuple[Tensor, Tensor]:
        """How far each entry can fall below its centre, and rise above it."""
        first, *others = (block.mT for block in self._blocks(form.generators))
        rest = form.whole_slack
        for block, limit in zip(others, self.limits[1:], strict=True):
            rest = rest + length(block).minimum((block.abs() * limit[:, None]).sum(-1))
        rise = self.regions.rise(first)
        fall = rise if self.regions.is_whole_ball else self.regions.rise(-first)
        return (fall + rest) * (1 + self.error), (rise + rest) * (1 + self.error)

    def share_of_radius(self, form: Form, room: Tensor) -> Tensor:
        """The local Lipschitz bound: within this share of a ball's radius, no entry moves by its `room`."""
        if self.regions.norm is LINF and not self.regions.is_whole_ball:
            return torch.zeros_like(room)  # The ellipsoid around a clipped cube does not shrink with it.
        first, *others = (block.mT for block in self._blocks(form.generators))
        spread = (self.regions.in_ball(first) + sum(map(length, others))) * (1 + self.error)
        return (room - form.slack * (1 + self.error)) / spread * (1 - self.error) - 2 * self.floor

    def mapped(self, step: Map, doubt: Tensor) -> Form:
        """`doubt` covers the rounding of the centre."""
        forms = [(matrix, self.forms[source]) for matrix, source in step.terms]
        symbols = max((form.generators.shape[1] for _, form in forms), default=1)
        terms = [matrix.push(form.padded(symbols)) for matrix, form in forms]
        slack = sum(matrix.push_abs(self.rounded_slack(form)) for matrix, form in forms)
        generators = sum(terms[1:], terms[0]) if terms else torch.zeros_like(doubt[:1, None])
        slips = [
            matrix.push(_padded(form.slips, self.slips)) for matrix, form in forms if form.slips is not None
        ]
        return Form(
            generators, (slack + doubt) * (1 + self.error) + TINY, sum(slips[1:], slips[0]) if slips else None
        )

    def bent(
        self,
        form: Form,
        centre: Tensor,
        anchor: Tensor,
        secants: Sequence[Tensor],
        box: Sequence[Tensor],
        columns: Tensor,
    ) -> tuple[Form, Tensor]:
        """The form of f(x) - f(centre), and weights w on the columns with |w (x - anchor)|_2 <= 1.

        With the secants through the anchor in m +- s, that is m (x - centre) + r, and |r| <= s |x - anchor|.
        """
        least, most = secants
        slope, spread = least / 2 + most / 2, (most - least) / 2 + self.error * (least.abs() + most.abs())
        width = (box[1] - anchor).maximum(anchor - box[0]) * (1 + self.error)
        weights = self._enclosed(form, columns, take(spread / width, columns).sqrt(), (centre - anchor).abs())
        loose, sizes = (
            take(spread * width, columns),
            (take(spread, columns) / weights * (1 + self.error)).nan_to_num(0.0, 0.0),
        )
        fresh = centre.new_zeros(*columns.shape, centre.shape[1]).scatter_(
            2, columns[..., None], sizes[..., None]
        )
        generators = torch.cat([form.padded(self.symbols) * slope[:, None], fresh], 1)
        slack = slope.abs() * (self.rounded_slack(form))
        slack = slack + (spread * width).scatter(1, columns, loose.where(sizes == 0, 0.0))
        self.limits.append((loose / sizes * (1 + self.error) + TINY).nan_to_num(1.0).clamp(max=1))
        slips = None if form.slips is None else form.slips * slope[:, None]
        return Form(generators, slack * (1 + self.error) + TINY, slips), weights

    def _enclosed(self, form: Form, columns: Tensor, weights: Tensor, offset: Tensor) -> Tensor:
        """The weights, scaled so that the form plus or minus `offset` has at most the length 1.

        For shares p that sum to 1, |sum of G_j' e_j| is at most the norm of the G_j / sqrt(p_j), stacked.
        """
        weights = weights.nan_to_num(0.0, 0.0)
        blocks = self._blocks(take(form.generators, columns) * weights[:, None])
        blocks[0] = blocks[0] * self.regions.axes[..., None]
        shares = torch.stack(
            [length(_gram(block[..., :: 1 + block.shape[2] // 64]).flatten(1)).sqrt() for block in blocks]
        )
        stack = torch.cat(
            [
                block * (shares.sum(0) / share).sqrt()[:, None, None]
                for block, share in zip(blocks, shares, strict=True)
            ],
            1,
        )
        error = self.error * sum(stack.shape[1:])
        fixed = length(take(form.whole_slack + offset, columns) * weights)
        largest = (_top_eigenvalue(_gram(stack), error).sqrt() + fixed) * (1 + error)
        self.floor = self.floor + (fixed / largest).nan_to_num(0.0)[:, None] + error
        return (weights / largest[:, None]).nan_to_num(0.0, 0.0)


def _gram(matrix: Tensor) -> Tensor:
    return matrix @ matrix.mT if matrix.shape[1] < matrix.shape[2] else matrix.mT @ matrix


def _top_eigenvalue(gram: Tensor, error: float) -> Tensor:
    """|M|^2 = |M' M| <= |M' M|_F, closer with each squaring. Rounding moves it by error |M|_F^2."""
    sizes = []
    for _ in range(_SQUARINGS):
        sizes.append(length(gram.flatten(1)))
        gram = gram / sizes[-1][:, None, None]
        gram = gram.mT @ gram
    top = length(gram.flatten(1))
    for size in reversed(sizes):
        top = ((top + error).sqrt() + error) * size
    return top
