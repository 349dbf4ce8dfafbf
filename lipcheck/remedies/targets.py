"""What the remedies share: each proves a target as `check` does, before and after its work."""

from contextlib import suppress
from dataclasses import replace

from lipcheck import deadline
from lipcheck.budget import FEW_INPUTS
from lipcheck.errors import ModelError, SettingError
from lipcheck.formats import load_model
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.model import Model
from lipcheck.gate import Limits
from lipcheck.graph import Graph
from lipcheck.measurement.decision import decide
from lipcheck.measurement.measure import Measurement, measure
from lipcheck.measurement.problem import problem_of
from lipcheck.options.samples import Samples
from lipcheck.options.settings import Settings
from lipcheck.report import IN_TRAINING, Report
from lipcheck.rewrite.rescale.drift import Drift, measure_drift
from lipcheck.search.lower import steepest_secant

_GAP = 0.05
_SEARCH_SHARE = 0.25
"""Of the time that is left, as later steps must prove the same again. A gate gets twice that."""


def in_eval_mode(model: Model) -> Model:
    """A module that acts differently in training mode is copied, as the target is met in eval mode alone."""
    if IN_TRAINING not in model.assumptions:
        return model
    return load_model(scaled_module(model.to_module(), {}).eval(), model.request)


def require_time_left() -> None:
    """Before a new model is stored and proved, which cannot be stopped."""
    if deadline.has_passed():
        raise SettingError(
            "--timeout ran out before a new model was proved to meet the target, so nothing was written. "
            "Give a longer one, or none.",
            "timeout",
        )


def bound_of(model: Model, settings: Settings, *, tight: bool, observe: bool = False) -> Measurement:
    """Without branching, and with no limit at which to stop."""
    with deadline.share(_SEARCH_SHARE * (1 if tight else 2)):
        return measure(model, replace(settings, tight=tight, gap=None, gains=False), observe=observe)


def checked(
    model: Model, settings: Settings, limits: Limits, first: Measurement | None = None
) -> tuple[Measurement, Report]:
    """`check` with these settings."""
    with deadline.share(2 * _SEARCH_SHARE):
        return decide(model, settings, limits, None, first=first)


def proof_of(limits: Limits, model: Model, settings: Settings, first: Measurement) -> Measurement | None:
    """By `check`, and then `check --tight` if that may still pass. `first` is the default bound, observed."""
    with deadline.share(_SEARCH_SHARE):
        measured, report = checked(model, first.settings, limits, first)
    network, most = measured.report.network, limits.max_bound
    is_open = not report.passed and network.status == "certified"
    if is_open and most is not None and not (network.lower or 0.0) > most * (1 + limits.tolerance):
        measured, report = checked(model, replace(settings, tight=True), limits)
    return measured if report.passed else None


def branched_bound(model: Model, settings: Settings, known: Measurement, excess: float) -> Measurement | None:
    """A bound by branching, where the known one is over `excess` times the slope and branching is quick."""
    network, box = known.report.network, problem_of(model, settings).box
    is_loose = network.upper is not None and 0 < excess * (network.lower or 0.0) < network.upper
    if settings.any_size or not (is_loose and box.is_finite and (box.hi > box.lo).sum() <= FEW_INPUTS):
        return None
    with deadline.share(_SEARCH_SHARE):
        return measure(model, replace(settings, tight=True, gap=_GAP, gains=False))


def drift_on(
    samples: Samples | None, old: Graph | None, new: Graph | None, alpha: float | None
) -> Drift | None:
    """None without samples, or where a model cannot be run."""
    if samples and old and new:
        with suppress(ModelError):
            return measure_drift(old, new, [samples.x], samples.y, alpha)
    return None


def observed_slope(model: Model, settings: Settings) -> float | None:
    problem = problem_of(model, replace(settings, any_size=False))
    witness = steepest_secant(problem, settings.effort(), thorough=False)
    return witness.slope if witness else None
