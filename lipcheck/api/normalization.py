"""Fills in the result of `normalize`."""

from lipcheck.options.samples import Samples
from lipcheck.remedies.rescaling import Rescaling
from lipcheck.remedies.targets import drift_on, observed_slope
from lipcheck.results.normalization import Normalization
from lipcheck.rewrite.rescale.homogeneity import scales_logits
from lipcheck.rewrite.rescale.trial import Rescaled, Trial


def normalization_of(
    job: Rescaling, original: Trial, outcome: Rescaled, samples: Samples | None, *, per_layer: bool
) -> Normalization:
    """Before the new model has its name."""
    trial, graph = outcome.trial, original.graph
    needs_tight = bool(graph and not per_layer and trial.report.options["tight"])
    notice = "The proof needs --tight, so give that to `lipcheck check` as well."
    return Normalization(
        target=job.target,
        per_layer=per_layer,
        changed=bool(trial.factors),
        needs_tight=needs_tight,
        alpha=outcome.alpha,
        logits=bool(outcome.alpha and graph and scales_logits(graph)),
        before=original.report,
        after=trial.report,
        drift=drift_on(samples, graph, trial.graph, outcome.alpha),
        slope=observed_slope(trial.model, job.settings) if trial.graph and trial.factors else None,
        output=None,
        notices=(*job.model.notices, *[notice] * needs_tight),
        module=None,
    )
