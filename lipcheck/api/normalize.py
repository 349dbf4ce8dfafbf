"""Spectral rescaling of a saved model or a module."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import torch

from lipcheck.api.data import Samples, read_samples
from lipcheck.api.destinations import File, destination_for
from lipcheck.api.load import ModelLike, open_model
from lipcheck.api.measure import Measurement, require_writable
from lipcheck.api.normalization import Normalization
from lipcheck.api.options import SearchOptions, takes
from lipcheck.api.problem import graph_of, problem_of
from lipcheck.api.ranges import input_boxes
from lipcheck.api.remedy import (
    bound_of,
    branched_bound,
    checked,
    checked_hard,
    in_eval_mode,
    require_time_left,
)
from lipcheck.api.settings import Settings
from lipcheck.api.storage import Storage, notices_on_files, storage
from lipcheck.api.surroundings import (
    at_other_held_values,
    require_own_tensors,
    require_whole_varying,
    without_holds,
)
from lipcheck.errors import ModelError, RewriteError, SettingError
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.model import Model
from lipcheck.gate.limits import Limits, linear_layers_matching
from lipcheck.report import missing_flag
from lipcheck.rewrite.rescale import (
    Drift,
    Goal,
    Outcome,
    Trial,
    measure_drift,
    meets_product,
    random_inputs,
    require_multiple,
    require_varying,
    rescale_layers,
    rescale_network,
    rescale_product,
    scales_logits,
    spread_left_on,
)
from lipcheck.search.lower import steepest_secant

_LOOSE, _VERY_LOOSE = 2.0, 20.0
"""How many times the observed slope a bound must be for branching to be tried, with --tight and without."""
_LEAST_ALPHA_IN_PLACE = 1e-4


@takes(SearchOptions)
@torch.inference_mode(False)
@torch.no_grad()
def normalize(
    module_or_path: ModelLike,
    *,
    target: float,
    per_layer: bool = False,
    layer: str | Sequence[str] = (),
    exact: bool = False,
    tolerance: float = 0.0,
    data: Any = None,
    output: str | os.PathLike[str] | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    certificate: File | None = None,
    **options: Unpack[SearchOptions],
) -> Normalization:
    """Turn a model f into alpha f, with alpha chosen so that its proved bound is at most `target`.

    A file is written to NAME.normalized.EXT, once the new bytes have been read back and certified. A module
    is left unchanged, and the result's `module` is the rescaled copy. Nothing is rescaled if
    `check(..., tight=True)` proves the target already. Other options are those of `check`.

    Args:
        target: The most that the network's bound may be, or with `per_layer` each layer's. For a model
            without a graph, the product of its layers.
        per_layer: Scale each linear layer's output by target / sigma instead, which changes the function.
        layer: With `per_layer`, only the layers that match these globs.
        exact: End at the target: scale up what is below it, and at a target of 1 let layers pass 1.
        tolerance: As for `check`. A model within it of the target is left as it is.
        data: The samples on which to compare outputs and accuracy: an .npz with `x` and `y`, or such a pair.
        output: Where to write the new model, in the input's format.
        in_place: Replace the input, in one atomic step.
        dry_run: Report everything, and write nothing.
        certificate: An .npz to write, with the proof of the new model's bound.

    Raises:
        LipcheckError: No rescaling meets the target, or an option is wrong. Nothing has been written.
    """
    if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target < math.inf:
        raise SettingError(f"--target must be a finite number above 0, not {target!r}.", "target")
    settings, globs = Settings.of(**options), [layer] if isinstance(layer, str) else list(layer)
    _require_compatible(globs, per_layer=per_layer, saves_nothing=dry_run and certificate is not None)
    model = in_eval_mode(open_model(module_or_path, settings))
    require_writable(model, certificate=certificate)
    destination, graph = destination_for(model, output, in_place), graph_of(model, settings)
    samples = read_samples(data, graph, labels=False) if graph and data is not None else None
    module = None if destination else model.to_module()
    with storage(model, module, destination, in_place=in_place, dry_run=dry_run) as place:
        job = Rescaling(model, settings, float(target), exact, place, tolerance)
        if per_layer:
            original, outcome = job.layers(globs)
        else:
            original, outcome = job.network() if graph else job.product(in_place)
        trial = outcome.trial
        if trial.factors:
            require_unharmed(original, outcome, samples, settings)
        faint = _faint_outputs(original, outcome, settings, in_place=in_place)
        drift, slope = _drift(original, outcome, samples), _observed_slope(trial, settings)
        unsaved = trial.measured.save_certificate(certificate)
        on_files = [*notices_on_files(model, place)] if trial.factors and not dry_run else []
    after = trial.report
    needs_tight = bool(graph and not per_layer and after.options["tight"])
    return Normalization(
        target=job.target,
        per_layer=per_layer,
        changed=bool(trial.factors),
        needs_tight=needs_tight,
        alpha=outcome.alpha,
        logits=bool(outcome.alpha and graph and scales_logits(graph)),
        before=original.report,
        after=replace(
            after, model=replace(after.model, path=str(destination) if destination and not dry_run else None)
        ),
        drift=drift,
        slope=slope,
        output=None if dry_run or (in_place and not trial.factors) else destination,
        notices=(
            *model.notices,
            *_notices(needs_tight, unused_data=drift is None and data is not None),
            *outcome.notices,
            *faint,
            *unsaved,
            *on_files,
        ),
        module=None if module is None else scaled_module(module, trial.factors),
    )


def _require_compatible(globs: Sequence[str], *, per_layer: bool, saves_nothing: bool) -> None:
    if globs and not per_layer:
        raise SettingError(
            "--layer chooses the layers that --per-layer rescales. Add that, or leave it out.", "layer"
        )
    if saves_nothing:
        raise SettingError("--dry-run writes nothing, so leave out --certificate.", "dry_run")


def require_plain_function(settings: Settings) -> None:
    if settings.minus_identity:
        raise SettingError(
            "`normalize` multiplies f by a factor, which does not do the same to f(x) - S x. "
            "`lipcheck finetune` takes --minus-identity.",
            "minus_identity",
        )


@dataclass(frozen=True)
class Rescaling:
    """Each way of rescaling returns the original as it was measured, and the outcome."""

    model: Model
    settings: Settings
    target: float
    exact: bool
    place: Storage
    tolerance: float = 0.0

    def layers(self, globs: Sequence[str]) -> tuple[Trial, Outcome]:
        first = bound_of(self.model, self.settings, tight=False, observe=not self.exact)
        linear_layers_matching(first.report.layers, globs)
        limits = Limits.of(max_layer=dict.fromkeys(globs or ["*"], self.target), tolerance=self.tolerance)
        if not self.exact and (verdict := checked_hard(self.model, self.settings, limits, first)).passed:
            return self._unchanged(verdict.measured, None)
        return self.layers_from(first, globs)

    def layers_from(self, first: Measurement, globs: Sequence[str]) -> tuple[Trial, Outcome]:
        original, chosen = self._original(first), linear_layers_matching(first.report.layers, globs)
        return original, rescale_layers(original, self._goal(tight=False), chosen)

    def product(self, in_place: bool) -> tuple[Trial, Outcome]:
        first = bound_of(self.model, self.settings, tight=False)
        linear_layers_matching(first.report.layers, ())
        if meets_product(first.report, self.target) and not self.exact:
            return self._unchanged(first, 1.0)
        if in_place:
            raise SettingError(
                "The model has no graph, so nothing shows that it still works once rescaled, and it is not "
                f"replaced. Write a new file with -o, or give {missing_flag(first.report)}.",
                "in_place",
            )
        original = self._original(first)
        return original, rescale_product(original, self._goal(tight=False))

    def network(self) -> tuple[Trial, Outcome]:
        model, settings = self.model, self.settings
        limits = Limits.of(max_bound=self.target, tolerance=self.tolerance)
        first = bound_of(model, settings, tight=False, observe=True)
        if not self.exact and (verdict := checked_hard(model, settings, limits, first)).passed:
            return self._unchanged(verdict.measured, 1.0)
        require_plain_function(settings)
        # Scaling a loose bound down to the target would take the outputs far below it.
        if branched := branched_bound(model, settings, first, _LOOSE if settings.tight else _VERY_LOOSE):
            hard, strict = replace(settings, tight=True), Limits.of(max_bound=self.target)
            goal = self._goal_proved_by(lambda stored: checked(stored, hard, strict).measured)
            return self.network_from(branched, goal)
        return self.network_from(bound_of(model, settings, tight=True) if settings.tight else first)

    def network_from(self, measured: Measurement, goal: Goal | None = None) -> tuple[Trial, Outcome]:
        original, settings = self._original(measured), self.settings
        plain_units = settings.input_scale is None and settings.output_scale is None
        goal = goal or self._goal(tight=settings.tight)
        rescale = partial(rescale_network, original, goal, plain_units=plain_units)
        if free := without_holds(self.model, settings.until):
            with suppress(RewriteError):  # A setting that is freed may be in the way of every factor.
                return original, rescale(free=free)
        return original, rescale()

    def _original(self, measured: Measurement) -> Trial:
        return Trial(self.model, measured.graph, lambda: measured)

    def _unchanged(self, measured: Measurement, alpha: float | None) -> tuple[Trial, Outcome]:
        stored = self.place.store({})
        options = (
            {**measured.report.options, "tolerance": self.tolerance}
            if self.tolerance
            else measured.report.options
        )
        same = replace(measured, report=replace(measured.report, model=stored.source, options=options))
        notice = "The model already meets the target, so its weights are unchanged."
        return self._original(measured), Outcome(self._original(same), alpha, (notice,))

    def _goal(self, *, tight: bool) -> Goal:
        return self._goal_proved_by(lambda stored: bound_of(stored, self.settings, tight=tight))

    def _goal_proved_by(self, prove: Callable[[Model], Measurement]) -> Goal:
        def attempt(factors: Mapping[str, float]) -> Trial:
            require_time_left()
            stored = self.place.store(factors)
            return Trial(stored, graph_of(stored, self.settings), partial(prove, stored), dict(factors))

        return Goal(self.target, self.exact, attempt)


def require_unharmed(original: Trial, outcome: Outcome, samples: Samples | None, settings: Settings) -> None:
    before, after, alpha = original.graph, outcome.trial.graph, outcome.alpha
    if before is None or after is None:
        return
    require_own_tensors(original.model, outcome.trial.factors)
    boxes = input_boxes(settings.input_range, before)
    # A single sample cannot show that the outputs have become alike.
    inputs = [samples.x] if samples and len(samples.x) > 1 else random_inputs(before, boxes, settings.seed)
    with suppress(ModelError):
        if alpha is None:
            require_varying(before, after, inputs)
        else:
            require_multiple(before, after, inputs, alpha)
            for old, new in at_other_held_values(original.model, outcome.trial.model, settings.until):
                require_multiple(old, new, inputs, alpha)
    if settings.until or original.model.request.module:
        require_whole_varying(original.model, outcome.trial.model, inputs, settings.seed)


def _faint_outputs(
    original: Trial, outcome: Outcome, settings: Settings, *, in_place: bool
) -> tuple[str, ...]:
    """Refuses in place. Otherwise it gives a notice, where the report has no alpha to tell."""
    subject, factor = (
        ("outputs", outcome.alpha) if outcome.alpha else _shrinkage(original, outcome.trial, settings)
    )
    if not factor < _LEAST_ALPHA_IN_PLACE:
        return ()
    finding = f"The {subject} would be multiplied by {factor:.2g}, which leaves next to nothing"
    if in_place:
        raise RewriteError(f"{finding}, so the model is not replaced. Write a new file with -o.")
    return () if outcome.alpha else (f"{finding}. Test the new model before use.",)


def _shrinkage(old: Trial, new: Trial, settings: Settings) -> tuple[str, float]:
    if new.factors and old.graph and new.graph:
        with suppress(ModelError):
            inputs = random_inputs(old.graph, input_boxes(settings.input_range, old.graph), settings.seed)
            return "spread of the outputs", spread_left_on(old.graph, new.graph, inputs)
    before = {layer.name: layer.upper for layer in old.report.layers}
    ratios = (each.upper / was for each in new.report.layers if each.upper and (was := before.get(each.name)))
    return "product of the layers", math.prod(ratios)


def _observed_slope(trial: Trial, settings: Settings) -> float | None:
    if trial.graph is None or not trial.factors:
        return None
    problem = problem_of(trial.model, replace(settings, any_size=False))
    witness = steepest_secant(problem, settings.effort(), thorough=False)
    return witness.slope if witness else None


def _drift(original: Trial, outcome: Outcome, samples: Samples | None) -> Drift | None:
    if samples and original.graph and outcome.trial.graph:
        with suppress(ModelError):
            return measure_drift(original.graph, outcome.trial.graph, [samples.x], samples.y, outcome.alpha)
    return None


def _notices(needs_tight: bool, *, unused_data: bool) -> Iterator[str]:
    if needs_tight:
        yield "The proof needs --tight, so give that to `lipcheck check` as well."
    if unused_data:
        yield "The model cannot be run, so --data was not used."
