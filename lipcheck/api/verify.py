"""Replays a saved proof."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from lipcheck.api.check import BaselineLike, baseline_of
from lipcheck.files import File
from lipcheck.gate import Limits, judge
from lipcheck.gate.claims import judge_claim
from lipcheck.measurement.demands import Demands
from lipcheck.measurement.measure import measure
from lipcheck.measurement.models import ModelLike, open_model
from lipcheck.measurement.problem import needs_graph
from lipcheck.options.keywords import SearchOptions, takes
from lipcheck.options.settings import Settings
from lipcheck.proof.certificate import Certificate
from lipcheck.report import Report, require_eval_mode

SEARCHES = ("tight", "gap", "timeout")


@takes(SearchOptions)
def verify(
    module_or_path: ModelLike,
    *,
    certificate: File,
    max_bound: float | None = None,
    max_layer: float | Mapping[str, float] | None = None,
    baseline: BaselineLike | None = None,
    max_growth: float | None = None,
    slope_range: Mapping[str, tuple[float, float]] | None = None,
    increasing: str | Sequence[str] | None = None,
    decreasing: str | Sequence[str] | None = None,
    output_range: Mapping[str, tuple[float, float]] | None = None,
    property: File | Sequence[File] | None = None,
    tolerance: float = 0.0,
    **options: Unpack[SearchOptions],
) -> Report:
    """Replay a certificate on a model, with no search. It has `passed` if its claim and every limit hold.

    The options say what is to be proved, as for `check`. The file only supplies free numbers, and every range
    and bound is computed again from the model. The options that steer a search have no effect.

    Args:
        certificate: The .npz that `estimate`, `check`, `normalize` or `finetune` wrote.

    Raises:
        LipcheckError: The model or the certificate cannot be read, or an option is wrong.
    """
    limits = Limits.of(
        max_bound=max_bound,
        max_layer=max_layer,
        max_growth=max_growth,
        tolerance=tolerance,
        slope_range=slope_range,
        increasing=increasing,
        decreasing=decreasing,
        output_range=output_range,
        property=property,
        has_baseline=baseline is not None,
        required=False,
    )
    settings, saved = Settings.of(**options), Certificate.load(certificate)
    earlier = None if baseline is None else baseline_of(baseline)
    model = open_model(module_or_path, settings)
    require_eval_mode(model.assumptions)
    if model.graph is None:
        raise needs_graph("certificate")
    replaying = replace(settings, tight=False, gap=None, timeout=None)
    demands = Demands.of(model, replaying, limits)
    report = measure(model, replaying, observe=False, replaying=saved).report
    report = replace(
        report,
        network=replace(report.network, depends_on_limit=saved.made_for.get("depends_on_limit") is True),
    )
    if report.network.status != "certified":
        # The ways round an obstacle are no help with a proof that does not fit.
        report = replace(report, notices=model.notices)
    if unused := [f"--{name}" for name in SEARCHES if name in settings.given]:
        notice = f"`verify` searches for nothing, so it has no use for {' and '.join(unused)}."
        report = replace(report, notices=(*report.notices, notice))
    report, outcome = judge(report, limits, earlier), demands.decided(replaying=saved)
    if outcome.interrupted:
        raise KeyboardInterrupt
    report = replace(report, checks=(*(report.checks or ()), *outcome.checks))
    return judge_claim(report, saved.upper, saved.log10_upper, saved.made_for)
