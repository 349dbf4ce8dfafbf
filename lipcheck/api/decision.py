"""Measures a model as hard as its limits need, and judges it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lipcheck.api.measure import Measurement, measure
from lipcheck.api.settings import Settings
from lipcheck.formats.model import Model
from lipcheck.gate import Limits, could_settle, judge, network_limit
from lipcheck.report import Report

if TYPE_CHECKING:
    from lipcheck.gate.baseline import Baseline


def decide(
    model: Model,
    settings: Settings,
    limits: Limits,
    baseline: Baseline | None,
    data: Any = None,
    first: Measurement | None = None,
) -> tuple[Measurement, Report]:
    """Each attempt costs more than the last, and is made only if it may turn a failure into a pass."""
    limit = network_limit(limits, baseline)
    measured = first or measure(model, settings, limit=limit, data=data)
    report = judge(measured.report, limits, baseline)
    if first and settings.tight and settings.has_region and _is_open(measured, report):
        measured = measure(model, settings, limit=limit, data=data)
        report = judge(measured.report, limits, baseline)
    if could_settle(report) and _is_open(measured, report) and not _has_branched(report):
        before, measured = report.network, measure(model, settings, refine=True, limit=limit, data=data)
        network = replace(measured.report.network, first_upper=before.upper)
        report = judge(replace(measured.report, network=network), limits, baseline)
    return measured, report


def _is_open(measured: Measurement, report: Report) -> bool:
    verdicts = {check.verdict for check in report.checks or ()}
    return "unproved" in verdicts and "violated" not in verdicts and not measured.findings.interrupted


def _has_branched(report: Report) -> bool:
    """Finer layers then do nothing for the network, and its budget would be spent a second time."""
    network = report.network
    is_undecided = any(check.verdict != "pass" and check.layer is None for check in report.checks or ())
    return is_undecided and (network.depends_on_limit or network.gap_reached is not None)
