"""Measures a model as hard as its limits need, and judges it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lipcheck import deadline
from lipcheck.api.measure import Measurement, measure
from lipcheck.api.settings import Settings
from lipcheck.formats.model import Model
from lipcheck.gate import Limits, could_settle, judge, network_limit
from lipcheck.report import Report
from lipcheck.search.proposer import led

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
    limit, allowed = network_limit(limits, baseline), deadline.remaining()
    measured = first or measure(model, settings, limit=limit, data=data)
    report = judge(measured.report, limits, baseline)
    branches = settings.has_region and (settings.tight or deadline.is_set())
    if first and branches and _is_open(measured, report) and not led(deadline.has_passed):
        again = measure(model, settings, limit=limit, data=data)
        if _is_no_worse(again, measured):
            measured, report = again, judge(again.report, limits, baseline)
    if deadline.is_set():
        # It repeats the first attempt, except for the branching, which takes whatever time there is.
        has_room = led(lambda: deadline.remaining() > allowed * (0.1 if _has_branched(report) else 0.5))
    else:
        has_room = not _has_branched(report)
    if could_settle(report) and _is_open(measured, report) and has_room:
        again = measure(model, settings, refine=True, limit=limit, data=data)
        if _is_no_worse(again, measured):
            network = replace(again.report.network, first_upper=report.network.upper)
            measured, report = again, judge(replace(again.report, network=network), limits, baseline)
    return measured, report


def _is_no_worse(again: Measurement, before: Measurement) -> bool:
    """An attempt that the clock cut short can end above the one before it."""
    new, old = again.report.network, before.report.network
    if not deadline.is_set() or again.findings.interrupted or new.upper is None or old.upper is None:
        return True
    return new.upper <= old.upper * (1 + 1e-6)


def _is_open(measured: Measurement, report: Report) -> bool:
    verdicts = {check.verdict for check in report.checks or ()}
    return "unproved" in verdicts and "violated" not in verdicts and not measured.findings.interrupted


def _has_branched(report: Report) -> bool:
    """Finer layers then do nothing for the network, and its budget would be spent a second time."""
    network = report.network
    is_undecided = any(check.verdict != "pass" and check.layer is None for check in report.checks or ())
    return is_undecided and (network.depends_on_limit or network.gap_reached is not None)
