"""Measures every sample, a batch at a time, and keeps a few numbers for each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lipcheck import budget, interrupts
from lipcheck.errors import LipcheckError, ModelError
from lipcheck.measurement.problem import input_scales, names_of, output_units, require_like_sizes
from lipcheck.observations import Stretch
from lipcheck.options.settings import Settings
from lipcheck.profiling.escapes import require_no_escape
from lipcheck.profiling.jacobian import DifferencedJacobian, Jacobian, NoTangent, Units
from lipcheck.profiling.modules import with_copies_if_edited
from lipcheck.profiling.steepest import steepest
from lipcheck.profiling.subjects import Setup
from lipcheck.profiling.trace import Stacks, Trace
from lipcheck.ranks import Job, exchange, run_all


@dataclass(frozen=True)
class _Batch:
    slopes: np.ndarray
    layers: tuple[str, ...]
    lengths: np.ndarray
    """Of the steepest direction, by layer, by before and after, and by sample."""
    is_accurate: bool


@dataclass(frozen=True)
class Observed:
    slopes: tuple[float, ...]
    layers: tuple[Stretch, ...]
    direction: np.ndarray
    """At the steepest sample, with the inputs end to end."""
    is_accurate: bool


def observe(setup: Setup, settings: Settings) -> Observed:
    run, count = _Run(setup, settings), len(setup.data)
    room = budget.PROFILE_ENTRIES if settings.device == "cpu" else budget.PROFILE_GPU_ENTRIES
    size = max(1, min(budget.PROFILE_MOST_SAMPLES, room // run.entries))
    jobs = [
        Job(1.0, partial(run.measure, start, min(count, start + size))) for start in range(0, count, size)
    ]
    batches = [each for job in run_all(f"Slopes, {min(size, count)} at a time", jobs) for each in job]
    _, _, direction = max(exchange(run.best), key=lambda best: best[:2])
    slopes = np.concatenate([batch.slopes for batch in batches])
    return Observed(
        tuple(slopes.tolist()), tuple(_stretches(batches)), direction, all(b.is_accurate for b in batches)
    )


@dataclass
class _Run:
    setup: Setup
    settings: Settings
    takes_stacks: bool = True
    has_tangent: bool = True
    best: tuple[float, int, np.ndarray] = field(default_factory=lambda: (-1.0, 0, np.zeros(0)))

    def __post_init__(self) -> None:
        first = self.setup.first
        self.units = self._units_for(first)
        tensors = [
            *first.inputs.values(),
            *first.outputs.values(),
            *(each.image for each in first.layers.values()),
        ]
        self.entries = sum(tensor.numel() for tensor in tensors) + budget.PROFILE_VECTORS * len(
            self.units.inputs
        )
        is_large = self.entries > budget.PROFILE_LARGE_ENTRIES
        self.risk = budget.PROFILE_RISK_IF_LARGE if is_large else budget.PROFILE_RISK

    def _units_for(self, trace: Trace) -> Units:
        interface, settings = trace.interface, self.settings
        columns = tuple(each for each in interface.inputs if each.name not in trace.embeddings)
        extra = sum(each.size for each in interface.inputs[len(columns) :])
        if (
            trace.casts and columns
        ):  # Names and scales are for the columns, which come ahead of what they look up.
            interface = replace(interface, inputs=columns)
        if not trace.embeddings:  # Beside tokens, names only pick a table's columns.
            names_of(interface, settings)
        if settings.minus_identity:
            require_like_sizes(trace.interface)
        inputs, outputs = (
            scales(interface, settings).to(settings.device) for scales in (input_scales, output_units)
        )
        if trace.casts and columns:
            inputs = torch.cat([inputs, inputs.new_ones(extra)])
        return Units(inputs, outputs, settings.minus_identity or 0.0)

    def measure(self, start: int, stop: int) -> list[_Batch]:
        samples = self.setup.feed(start, stop)
        if self.takes_stacks and stop - start > 1:
            try:
                return [self._batch(samples, start)]
            except (
                Exception
            ):  # Code that branches on its data cannot run under vmap. A true fault comes again.
                self.takes_stacks = False
        return [
            self._alone({k: x[row : row + 1] for k, x in samples.items()}, start + row)
            for row in range(stop - start)
        ]

    def _alone(self, sample: Stacks, row: int) -> _Batch:
        try:
            return with_copies_if_edited(self.setup.subject, partial(self._batch, sample, row))
        except (LipcheckError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ModelError(f"No slope was found at {self.setup.data.name_of(row)}: {cause}.") from error

    def _batch(self, samples: Stacks, start: int) -> _Batch:
        interrupts.raise_if_pending()
        subject, seed = self.setup.subject, self.settings.seed
        trace = Trace.of(subject, samples)
        if not trace.inputs:
            raise ModelError("it looks up no token, and has no real input")
        require_no_escape(trace)
        units = self.units if trace.shapes == self.setup.first.shapes else self._units_for(trace)
        if self.has_tangent:
            try:
                return self._measured(Jacobian(trace, units, seed), start)
            except NoTangent as why:
                # A test that fails may be about these samples alone, and an error is about the model.
                self.has_tangent = why.__cause__ is None
                trace = Trace.of(subject, samples)
        return self._measured(DifferencedJacobian(trace, units, seed), start)

    def _measured(self, jacobian: Jacobian, start: int) -> _Batch:
        found = steepest(jacobian, self.settings.norm, self.risk)
        seen = jacobian.stretches(found.directions, self.settings.norm.order)
        is_finite = jacobian.is_finite & found.slopes.isfinite()
        slopes, top = found.slopes.where(is_finite, math.inf), found.slopes.where(is_finite, -1.0).max(0)
        if (candidate := (top.values.item(), -start - int(top.indices))) > self.best[:2]:
            self.best = (*candidate, _array(found.directions[top.indices]))
        lengths = (
            torch.stack([torch.stack(pair) for pair in seen.values()]) if seen else slopes.new_zeros(0, 2, 1)
        )
        return _Batch(
            _array(slopes), tuple(seen), _array(lengths.where(is_finite, math.nan)), found.is_accurate
        )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().copy()


def _stretches(batches: list[_Batch]) -> Iterator[Stretch]:
    """A model that branches may run a layer for some of the samples only."""
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for name, lengths in zip(batch.layers, batch.lengths, strict=True):
            parts.setdefault(name, []).append(lengths)
    for name, each in parts.items():
        lengths = np.concatenate(each, 1)
        before, after = lengths[:, np.isfinite(lengths).all(0)]
        if len(after):
            moved = (before > 0) & (after > 0)
            own = math.exp(np.log(after[moved] / before[moved]).mean()) if moved.any() else None
            yield Stretch(name=name, median=float(np.median(after)), max=float(after.max()), own=own)
