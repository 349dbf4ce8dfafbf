"""Chooses the neurons to split, until every case is proved or the work runs out."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.proof.linear.matrices import ENTRY_WORK
from lipcheck.proof.linear.outlines import Outline
from lipcheck.proof.linear.splits import Cover
from lipcheck.search.linear.slopes import Free, tune

_FIRST_STEPS, _STEPS = 20, 10
_MOST_ENTRIES = 2**20
_STEP_WORK, _NEURON_WORK = 5e7, 150 * ENTRY_WORK
"""What a step of tuning costs however few the cases, and for each neuron of each."""
_FREE_SIDE = 0.2
"""How much a gap counts on the side where the slope can be tuned."""


def branch(cover: Cover, work: float) -> float:
    """Breadth first, with each case starting from its parent's slopes. Gives the work that is left."""
    neurons, free, steps = sum(cover.widths), None, _FIRST_STEPS
    ends, each_case = cover.last[:1], 3 * sum(cover.whole.network.works) + _NEURON_WORK * neurons
    while (
        neurons
        and not deadline.has_passed()
        and len(cover) * neurons <= _MOST_ENTRIES
        and (work := work - steps * (len(cover) * each_case + _STEP_WORK)) > 0
    ):
        relaxation, sides = cover.relaxation, (cover.last < ends).double() - (cover.first > 0).double()
        by_step = dict(zip(relaxation.envelopes, sides.split(cover.widths, 1), strict=True))
        tuned = tune(relaxation, cover.objective, steps, enough=cover.level, start=free, sides=by_step)
        kept = cover.prove(tuned.answer)
        if not len(cover):
            break
        found = [_losses(each.outline, tuned.coefficients.get(i)) for i, each in relaxation.envelopes.items()]
        losses, vertices = (torch.cat(parts, 1)[kept] for parts in zip(*found, strict=True))
        worst, neuron = losses.max(1)
        if not (worst > 0).all():
            break
        vertex = vertices.maximum(cover.first).minimum(cover.last).gather(1, neuron[:, None])[:, 0]
        cover.split(neuron, vertex)
        free, steps = _doubled(tuned.free, kept), _STEPS
    return work


def _losses(outline: Outline, c: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each case and neuron, roughly what its lines lose, and the vertex furthest from the chord."""
    x, y = outline.x[:, 0], (outline.low + outline.high)[:, 0] / 2
    heights = (y - y[0] - (y[-1] - y[0]) * (x - x[0]) / (x[-1] - x[0])).nan_to_num(0.0, 0.0, 0.0)
    height, vertex = heights.abs().max(0)
    if c is None:
        return torch.zeros_like(height), vertex
    gaps = c[0] * heights.gather(0, vertex[None])[0] * (height > 1e-9 * y.abs().amax(0))
    return gaps.maximum(-_FREE_SIDE * gaps), vertex


def _doubled(free: Free, kept: Tensor) -> Free:
    return {
        i: [tensor.detach()[:, kept].repeat(1, 2, 1) for tensor in tensors] for i, tensors in free.items()
    }
