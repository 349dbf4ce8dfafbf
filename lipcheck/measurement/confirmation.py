"""Shows a slope above the network's limit on the original model, in its own dtypes.

The search works in float64, and its secant is often too short for float32 to tell its ends apart. So this
tries secants of many lengths along the same line.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.formats.model import Model
from lipcheck.formats.native import native_run
from lipcheck.graph import run_flat
from lipcheck.measurement.problem import (
    in_model_units,
    input_scales,
    input_units,
    known_graph,
    model_box,
    output_units,
    problem_of,
)
from lipcheck.options.settings import Settings
from lipcheck.requirements import Violation
from lipcheck.search.lower.domain import Domain, size
from lipcheck.search.lower.work import pass_work
from lipcheck.search.proposer import led
from lipcheck.search.witness import Witness

_REACHES = sorted((2.0**-power for power in range(-8, 27)), key=lambda reach: abs(math.log2(reach) + 10))
"""As shares of the room that there is, from the likeliest. One above 1 serves where the region is open."""
_OFFSETS = (0.0, 0.5, -0.5, 0.25, -0.25, 1.0, -1.0, 0.4, -0.4, 0.1, -0.1)
"""From the witness to a secant's middle, in lengths of that secant. A kink may lie on either side."""
_BATCH_WORK, _MOST_WORK, _FEWEST = 1e8, 2e11, 8
_ROUNDINGS = 8
"""A pair is preferred whose excess is more than so many roundings of its outputs, as runtimes differ."""


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def steep_pair(model: Model, settings: Settings, witness: Witness, limit: float) -> Violation | None:
    """Two inputs of the region that are steeper than the limit, both in float64 and as the model runs."""
    return led(partial(_SecantLadder(model, replace(settings, any_size=False)).best, witness, limit))


class _SecantLadder:
    """A batch of pairs has the shape (2, pairs, inputs)."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.settings, self.graph = settings, known_graph(model, settings)
        self.domain = Domain(problem_of(model, settings), "cpu", settings.seed)
        self.native = native_run(model, self.graph, settings.until)
        self.box, self.units = model_box(self.graph, settings), input_units(self.graph, settings)
        self.scales = input_scales(self.graph, settings), output_units(self.graph, settings)

    def best(self, witness: Witness, limit: float) -> Violation | None:
        found, margin = None, -math.inf
        precision = torch.finfo(self.native.running.arithmetic.default[0]).eps
        for pairs in map(self._runnable, self._batches(witness)):
            if not pairs.numel():
                continue
            outputs = self.native(pairs.flatten(0, 1)).unflatten(0, (2, -1))
            slopes = self._slopes(pairs, outputs)
            steep = (slopes > limit) & slopes.isfinite()
            if not steep.any():
                continue
            pairs, outputs, slopes = pairs[:, steep], outputs[:, steep], slopes[steep]
            exact = self._exact_slopes(pairs, witness)
            noise = _ROUNDINGS * precision * self._size(outputs[0] / self.scales[1]) / self._runs(pairs)
            margins = (slopes.minimum(exact) - (slopes - exact).abs() - noise).where(exact > limit, -math.inf)
            place = int(margins.nan_to_num(-math.inf, neginf=-math.inf).argmax())
            if margins[place] > margin:
                margin = margins[place].item()
                ends = (tuple(map(tuple, each[:, place].tolist())) for each in (pairs, outputs))
                found = Violation(inputs=next(ends), outputs=next(ends), value=slopes[place].item())
            if margin > limit:
                break
        return found

    def _batches(self, witness: Witness) -> Iterator[Tensor]:
        """In the problem's units. The witness itself comes first."""
        yield torch.stack([witness.first, witness.second])[:, None]
        middle, direction = witness.first.lerp(witness.second, 0.5), witness.first - witness.second
        work = pass_work(self.graph) + 100 * len(middle)
        rungs = [(reach, offset) for offset in _OFFSETS for reach in _REACHES]
        if (count := max(_FEWEST, int(_MOST_WORK / work))) < len(_REACHES):
            rungs = rungs[::3]  # Few, and so far apart.
        batches = middle.new_tensor(rungs[:count]).split(max(1, min(len(_REACHES), int(_BATCH_WORK / work))))
        for batch, _ in zip(batches, deadline.paced(len(batches), fewest=_FEWEST), strict=False):
            reaches, offsets = batch.split(1, 1)
            middles, directions = (each.expand(len(batch), -1) for each in (middle, direction))
            first, second = self.domain.ends(middles, directions, reaches)
            yield torch.stack(self.domain.ends(middles + offsets * (first - second), directions, reaches))

    def _runnable(self, pairs: Tensor) -> Tensor:
        """As inputs of the model, without those that rounding has joined, or taken out of the region."""
        lo, hi = self.box.lo, self.box.hi
        pairs = self.native.rounded(in_model_units(pairs, self.graph, self.settings), lo, hi)
        # An entry that is held at a value which its dtype lacks is at the nearest one in both inputs.
        clamped, moves = pairs.clamp(lo, hi), pairs[0] != pairs[1]
        inside = self.domain.contains(clamped.flatten(0, 1) / self.units).view(2, -1).all(0)
        return pairs[:, inside & moves.any(1) & ~((pairs != clamped).any(0) & moves).any(1)]

    def _exact_slopes(self, pairs: Tensor, witness: Witness) -> Tensor:
        """A graph that is too large for float64 has a witness in float32, which needs no second run."""
        if torch.equal(pairs / self.units, torch.stack([witness.first, witness.second])[:, None]):
            return pairs.new_tensor([witness.slope])
        return self._slopes(pairs, run_flat(self.graph, pairs.flatten(0, 1)).unflatten(0, (2, -1)))

    def _slopes(self, pairs: Tensor, outputs: Tensor) -> Tensor:
        rises = outputs[0] - outputs[1]
        if share := self.settings.minus_identity:
            rises = rises - share * (pairs[0] - pairs[1])
        return self._size(rises / self.scales[1]) / self._runs(pairs)

    def _runs(self, pairs: Tensor) -> Tensor:
        return self._size((pairs[0] - pairs[1]) / self.scales[0])

    def _size(self, rows: Tensor) -> Tensor:
        return size(rows, self.settings.norm)
