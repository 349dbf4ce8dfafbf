"""Measures a model as hard as its limits need, and judges it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lipcheck import deadline
from lipcheck.formats.model import Model
from lipcheck.gate import Limits, could_settle, judge, network_limit
from lipcheck.gate.advice import on_unconfirmed
from lipcheck.gate.decisions import Judge
from lipcheck.measurement.confirmation import steep_pair
from lipcheck.measurement.measure import Measurement, measure
from lipcheck.measurement.problem import known_graph, names_of
from lipcheck.options.settings import Settings
from lipcheck.report import Check, Report
from lipcheck.requirements import Violation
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
    if not limits.has_bounds and not settings.given & {"tight", "gap", "gains"}:
        with deadline.within(0 if deadline.is_set() else None):  # Spare time would only tighten the figures.
            measured = measure(model, settings, observe=False)
        return measured, judge(measured.report, limits, baseline)
    limit, allowed = network_limit(limits, baseline), deadline.remaining()
    measured = first or measure(model, settings, limit=limit, data=data)
    report = judge(measured.report, limits, baseline)

    def attempt(*, refine: bool) -> tuple[Measurement, Report]:
        again = measure(model, settings, refine=refine, limit=limit, data=data)
        network = replace(again.report.network, first_upper=report.network.upper if refine else None)
        judged = judge(replace(again.report, network=network), limits, baseline)
        # One that the clock cut short can end above the attempt before it.
        is_worse = deadline.is_set() and (network.upper or 0.0) > (report.network.upper or 0.0)
        return (measured, report) if is_worse and _is_open(again, judged) else (again, judged)

    branches = limit is not None and settings.has_region and (settings.tight or deadline.is_set())
    if first and branches and _is_open(measured, report) and not led(deadline.has_passed):
        measured, report = attempt(refine=False)
    if could_settle(report) and _is_open(measured, report) and led(lambda: _has_means(report, allowed)):
        measured, report = attempt(refine=True)
    return measured, report


def with_slopes_confirmed(
    model: Model, measured: Measurement, report: Report, *, is_private: bool
) -> tuple[Report, list[Violation]]:
    """A limit on the network stays violated only if the original model shows that, in its own dtypes."""
    checks, violations, settings = list(report.checks or ()), [], measured.settings
    for place, check in enumerate(checks):
        if not isinstance(check, Check) or check.verdict != "violated" or check.layer is not None:
            continue
        witness, limit = measured.findings.witness, check.limit * (1 + check.tolerance)
        if found := witness and steep_pair(model, settings, witness, limit):
            shown = Judge(*names_of(known_graph(model, settings), settings), report.options).shown
            checks[place] = replace(check, counterexample=shown(found, is_private=is_private))
            violations.append(found)
        else:
            checks[place] = replace(check, verdict="unproved", advice=on_unconfirmed(check))
    return replace(report, checks=tuple(checks)), violations


def _has_means(report: Report, allowed: float) -> bool:
    """For another attempt. It takes longer than the first, but its branching takes only what is left."""
    if not deadline.is_set():
        return not _has_branched(report)
    return deadline.remaining() > allowed * (0.1 if _has_branched(report) else 0.5)


def _is_open(measured: Measurement, report: Report) -> bool:
    verdicts = {check.verdict for check in report.checks or ()}
    return "unproved" in verdicts and "violated" not in verdicts and not measured.findings.interrupted


def _has_branched(report: Report) -> bool:
    """Finer layers then do nothing for the network, and its budget would be spent a second time."""
    network = report.network
    is_undecided = any(check.verdict != "pass" and check.layer is None for check in report.bound_checks)
    return is_undecided and (network.depends_on_limit or network.gap_reached is not None)
