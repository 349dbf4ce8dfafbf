"""Lower bounds on linear functions of a program's output on l2 balls, with no matrix and one adjoint pass.

It keeps c . dv - m |dv|^2 / 2 for each variable v, and takes both back to the input. An affine step turns c
by its adjoint, and hands m to the variables whose balls bound its own. At an elementwise step, with
e = f(z + d) - f(z) and slopes of at most L, any g and any l >= m L^2 give

    c . e - m |e|^2 / 2  >=  g . d - l |d|^2 / 2  +  sum of least (c e - g d + (l d^2 - m e^2) / 2),

with one small problem for each neuron. Without the terms in m this is close to SDP-CROWN (Chiu et al. 2025).
With them, what a neuron that is off takes from a ball is no longer left for the later layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lipcheck.proof.engine.program import AffineStep, Program
from lipcheck.proof.engine.spheres import Spheres
from lipcheck.proof.engine.tensors import FLOOR, Interval

Free = Callable[[int], tuple[Tensor, Tensor, Tensor]]
"""For a variable: a slope for each entry, with g = c slope; a log of l; and a share of c to keep."""


@dataclass(eq=False)
class Dual:
    """A row for each region. Within t <= 1 times the radius, the function falls by at most `fall(t)`."""

    fixed: Tensor
    linear: Tensor
    square: Tensor
    at_input: Tensor
    """Its part is not in `linear`, as the box around the ball may bound it better."""
    steps: dict[int, tuple[Tensor, Tensor, Tensor, Tensor]] = field(default_factory=dict)
    """c, g, l and m at each elementwise step."""

    def fall(self, rise: Tensor, share: Tensor | float = 1.0) -> Tensor:
        """`rise` bounds minus the input's part, on the whole region."""
        return self.fixed + share * (self.linear + rise + share * self.square)

    def share_within(self, room: Tensor, rise: Tensor) -> Tensor:
        """The t at which the fall takes the room. `rise` must be that of the whole ball."""
        room, linear = (room - self.fixed).clamp(min=0), self.linear + rise
        return (2 * room / (linear + (linear.square() + 4 * self.square * room).sqrt())).nan_to_num(0.0, 0.0)


def free_widths(program: Program) -> list[int]:
    """A row of free numbers has a slope for each of the program's neurons, and then two for each step."""
    return [*(program.sizes[i] for i in program.spans), 2 * len(program.steps)]


def read_from(program: Program, rows: Tensor | Sequence[Tensor]) -> Free:
    """The rows are whole, or split by `free_widths`."""
    *slopes, rest = rows.split(free_widths(program), 1) if isinstance(rows, Tensor) else rows
    own, pairs = dict(zip(program.spans, slopes, strict=True)), rest.split(1, 1)
    return lambda variable: (own.get(variable, rest), pairs[2 * variable], pairs[2 * variable + 1])


def dual(spheres: Spheres, c: Tensor, free: Free, limits: Mapping[int, Interval] | None = None) -> Dual:
    """For c . d(output). In float64 it allows for its own rounding, and any other dtype is for a search."""
    program, radii, is_proof = spheres.program, spheres.radii, c.dtype == torch.float64
    error, floor, zero = program.error, FLOOR if is_proof else 1e-20, torch.zeros_like(radii[0])
    pending, penalties = {program.output: c}, defaultdict[int, Tensor](lambda: zero)
    found, sizes = Dual(zero, zero, zero, c), zero

    def length(rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1, keepdim=True) + floor

    def hand_back(variable: int, m: Tensor) -> None:
        for source, factor in spheres.routes[variable]:
            penalties[source] = penalties[source] + m * factor

    for variable in range(len(program.steps) - 1, 0, -1):
        step, m, radius = program.steps[variable], penalties.pop(variable, None), radii[variable]
        if m is not None and (
            variable in spheres.shortcuts or variable not in spheres.segments or variable not in pending
        ):
            hand_back(variable, m)
            m = None
        if variable not in pending:
            continue
        c, pulled = pending.pop(variable), list[tuple[int, Tensor]]()
        slopes, log, kept = free(variable)
        is_followed = isinstance(step, AffineStep) or variable in spheres.slips
        if variable in program.escapes or not is_followed:
            # The ball alone bounds any share of c.
            kept = kept.clamp(0, 1) * is_followed
            found.linear, c = found.linear + (1 - kept + error) * length(c) * radius, c * kept
        size = length(c.detach())
        if isinstance(step, AffineStep):
            pulled = [(source, (each if is_proof else each.single).adjoint(c)) for each, source in step.terms]
            sizes = sizes + sum(
                (size * program.abs_gains[each] + floor) * radii[source] for each, source in step.terms
            )
        elif step and is_followed:
            segments, m, before = spheres.segments[variable], zero if m is None else m, radii[step.source]
            steepest = segments.steepest
            weight = (
                m * steepest.square() * (1 + 1e-6)
                + log.clamp(-40, 40).exp() * size * (steepest + floor) / before
                + floor
            )
            g, slip = c * slopes, spheres.slips[variable]
            d, e, least = segments.lowest(c, g, weight, m, limits[variable] if limits else None)
            total = least.sum(1, keepdim=True)
            if g.requires_grad:
                terms = torch.linalg.vecdot(c, e)[:, None] - torch.linalg.vecdot(g, d)[:, None]
                terms = terms + (weight * length(d).square() - m * length(e).square()) / 2
                total = total + (terms - terms.detach())
            found.fixed = found.fixed - total + slip * (size + m * (radius + slip))
            if is_proof:
                wide = 4 * length(segments.segments[-1].end - segments.segments[0].start) + slip / (
                    steepest + 1
                )
                sizes = sizes + wide * (size * steepest + length(g) + weight * wide)
            pulled, penalties[step.source] = [(step.source, g)], penalties[step.source] + weight
            found.steps[variable] = c.detach(), g.detach(), weight.detach(), m.detach()
        elif is_followed:
            expansion, (source,) = spheres.expansions[variable], program.opaque[variable][1]
            pulled = [(source, expansion.adjoint(c))]
            penalties[source] = penalties[source] + 2 * expansion.bend(c)
            found.fixed = found.fixed + size * spheres.slips[variable]
        for source, g in pulled:
            pending[source] = pending[source] + g if source in pending else g
    found.at_input = pending.get(0, 0 * spheres.regions.centre)
    found.square, found.linear = (
        penalties[0] * radii[0].square() / 2 * (1 + error),
        found.linear * (1 + error),
    )
    found.fixed = found.fixed + error * (sizes + found.fixed.detach().abs()) if is_proof else found.fixed
    return found
