"""Compare a report's bounds with the limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING

from lipcheck.gate.advice import advise, caveats, require_no_doubt
from lipcheck.gate.limits import Limits
from lipcheck.report import Check, Comparison, Layer, Network, Report, Verdict, magnitude
from lipcheck.rounding import error_of, float_above, log10_above, ratio, times, total

if TYPE_CHECKING:
    from lipcheck.gate.baseline import Baseline

_GAIN_PER_LAYER = Decimal("1.01")
"""A finer certificate seldom takes more than this off a bound for every input size."""


def judge(report: Report, limits: Limits, baseline: Baseline | None = None) -> Report:
    """The report with a check for each limit on the network and its layers."""
    comparison = baseline.compare(report, limits.max_growth or 0.0) if baseline else None
    checks = tuple(
        replace(check, advice=advise(check, report, baseline))
        for check in _checks(report, limits, comparison)
    )
    require_no_doubt(checks, report)
    return replace(
        report,
        checks=checks,
        baseline=comparison,
        options={**report.options, "tolerance": limits.tolerance},
        notices=(*report.notices, *caveats(report, limits, baseline)),
    )


def judge_module(name: str, report: Report, limit: float, tolerance: float) -> Check:
    """`report` is about that submodule alone."""
    check = replace(judge_network(f"max-module {name}", report, Decimal(limit), tolerance), module=name)
    return replace(check, advice=advise(check, report, None))


def network_limit(limits: Limits, baseline: Baseline | None) -> float | None:
    """The strictest limit on the network, for a search that may end once it is decided."""
    candidates = [] if limits.max_bound is None else [limits.max_bound]
    if baseline:
        candidates.append(baseline.bound() * (1 + (limits.max_growth or 0.0)) * (1 - error_of(2)))
    strictest = min(candidates, default=math.inf)
    widened = strictest * (1 + limits.tolerance) * (1 - error_of(2)) if limits.tolerance else strictest
    return widened if widened < math.inf else None


def could_settle(report: Report) -> bool:
    """Whether finer certificates for the layers, which are slow, may turn a failed gate into a pass."""
    failed = [check for check in report.bound_checks if check.verdict != "pass"]
    return bool(failed) and all(
        check.verdict == "unproved" and _is_in_reach(check, report) for check in failed
    )


def _is_in_reach(check: Check, report: Report) -> bool:
    """No certificate takes a layer below its observed slope."""
    upper, limit = _proved(check.upper, check.log10_upper), magnitude(check.limit, check.log10_limit)
    layers = [layer for layer in report.layers if check.layer in (None, layer.name)]
    room = [ratio(layer.upper, layer.lower) for layer in layers if layer.lower and layer.upper]
    reach = times(_GAIN_PER_LAYER ** len(layers), *room)
    return upper is not None and bool(limit) and upper <= times(limit or 0, 1 + check.tolerance, reach)


def judge_network(name: str, report: Report, limit: Decimal, tolerance: float) -> Check:
    network = report.network
    if network.status != "certified" and _proved(network.upper, network.log10_upper) is not None:
        network = replace(network, upper=None, log10_upper=None)
    return _check(name, network, limit, tolerance)


def _checks(report: Report, limits: Limits, comparison: Comparison | None) -> Iterator[Check]:
    if limits.max_bound is not None:
        yield judge_network("max-bound", report, Decimal(limits.max_bound), limits.tolerance)
    if comparison:
        allowed = times(
            magnitude(comparison.upper, comparison.log10_upper) or 0, total([1, comparison.max_growth])
        )
        yield judge_network("max-growth", report, allowed, limits.tolerance)
    for layer, limit in limits.on_layers(report.layers):
        if readings := layer.readings:  # A violation must be one under every reading, and so must a pass.
            lower = None if readings.option == "table" else layer.lower
            layer = replace(layer, lower=lower, upper=readings.worst, log10_upper=log10_above(readings.worst))
        yield _check(f"max-layer {layer.name}", layer, Decimal(limit), limits.tolerance)


def _check(name: str, subject: Network | Layer, limit: Decimal, tolerance: float) -> Check:
    return Check(
        name=name,
        limit=float_above(limit),
        verdict=_verdict(subject, times(limit, total([1, tolerance])) if tolerance else limit),
        lower=subject.lower,
        upper=subject.upper,
        layer=subject.name if isinstance(subject, Layer) else None,
        tolerance=tolerance,
        log10_limit=log10_above(limit),
        log10_upper=subject.log10_upper,
    )


def _verdict(subject: Network | Layer, allowed: Decimal) -> Verdict:
    lower, upper = magnitude(subject.lower), _proved(subject.upper, subject.log10_upper)
    if lower is not None and lower > allowed:
        return "violated"
    return "pass" if upper is not None and upper <= allowed else "unproved"


def _proved(upper: float | None, log10: float | None) -> Decimal | None:
    bound = magnitude(upper, log10)
    return bound if bound is not None and bound.is_finite() else None
