"""The ways in which `normalize` meets a target, and what it refuses to do to a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lipcheck.errors import ModelError, RewriteError, SettingError
from lipcheck.formats.model import Model
from lipcheck.gate.limits import Limits, linear_layers_matching
from lipcheck.measurement.measure import Measurement
from lipcheck.measurement.problem import graph_of
from lipcheck.options.ranges import input_boxes
from lipcheck.options.samples import Samples
from lipcheck.options.settings import Settings
from lipcheck.remedies.surroundings import (
    at_other_held_values,
    require_own_tensors,
    require_whole_varying,
    without_holds,
)
from lipcheck.remedies.targets import bound_of, branched_bound, checked, proof_of, require_time_left
from lipcheck.report import missing_flag
from lipcheck.rewrite.rescale.drift import random_inputs, require_multiple, require_varying, spread_left_on
from lipcheck.rewrite.rescale.layerwise import rescale_layers
from lipcheck.rewrite.rescale.product import meets_product, rescale_product
from lipcheck.rewrite.rescale.trial import Rescaled, RescalingGoal, Trial
from lipcheck.rewrite.rescale.uniform import rescale_network
from lipcheck.storage.drafts import Storage

_LOOSE, _VERY_LOOSE = 2.0, 20.0
"""How many times the observed slope a bound must be for branching to be tried, with --tight and without."""
_LEAST_ALPHA_IN_PLACE = 1e-4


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

    def layers(self, globs: Sequence[str]) -> tuple[Trial, Rescaled]:
        first = bound_of(self.model, self.settings, tight=False, observe=not self.exact)
        linear_layers_matching(first.report.layers, globs)
        limits = Limits.of(max_layer=dict.fromkeys(globs or ["*"], self.target), tolerance=self.tolerance)
        if not self.exact and (proof := proof_of(limits, self.model, self.settings, first)):
            return self._unchanged(proof, None)
        return self.layers_from(first, globs)

    def layers_from(self, first: Measurement, globs: Sequence[str]) -> tuple[Trial, Rescaled]:
        original, chosen = self._original(first), linear_layers_matching(first.report.layers, globs)
        return original, rescale_layers(original, self._goal(tight=False), chosen)

    def product(self, in_place: bool) -> tuple[Trial, Rescaled]:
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

    def network(self) -> tuple[Trial, Rescaled]:
        model, settings = self.model, self.settings
        limits = Limits.of(max_bound=self.target, tolerance=self.tolerance)
        first = bound_of(model, settings, tight=False, observe=True)
        if not self.exact and (proof := proof_of(limits, model, settings, first)):
            return self._unchanged(proof, 1.0)
        require_plain_function(settings)
        # Scaling a loose bound down to the target would take the outputs far below it.
        if branched := branched_bound(model, settings, first, _LOOSE if settings.tight else _VERY_LOOSE):
            hard, strict = replace(settings, tight=True), Limits.of(max_bound=self.target)
            goal = self._goal_proved_by(lambda stored: checked(stored, hard, strict)[0])
            return self.network_from(branched, goal)
        return self.network_from(bound_of(model, settings, tight=True) if settings.tight else first)

    def network_from(
        self, measured: Measurement, goal: RescalingGoal | None = None
    ) -> tuple[Trial, Rescaled]:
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

    def _unchanged(self, measured: Measurement, alpha: float | None) -> tuple[Trial, Rescaled]:
        stored = self.place.store({})
        options = (
            {**measured.report.options, "tolerance": self.tolerance}
            if self.tolerance
            else measured.report.options
        )
        same = replace(measured, report=replace(measured.report, model=stored.source, options=options))
        notice = "The model already meets the target, so its weights are unchanged."
        return self._original(measured), Rescaled(self._original(same), alpha, (notice,))

    def _goal(self, *, tight: bool) -> RescalingGoal:
        return self._goal_proved_by(lambda stored: bound_of(stored, self.settings, tight=tight))

    def _goal_proved_by(self, prove: Callable[[Model], Measurement]) -> RescalingGoal:
        def attempt(factors: Mapping[str, float]) -> Trial:
            require_time_left()
            stored = self.place.store(factors)
            return Trial(stored, graph_of(stored, self.settings), partial(prove, stored), dict(factors))

        return RescalingGoal(self.target, self.exact, attempt)


def require_unharmed(original: Trial, outcome: Rescaled, samples: Samples | None, settings: Settings) -> None:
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


def faint_outputs(
    original: Trial, outcome: Rescaled, settings: Settings, *, in_place: bool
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
