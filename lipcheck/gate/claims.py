"""Compare the bound that a certificate gave on replay with the one that it claims."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from lipcheck.descriptions import upgraded
from lipcheck.gate.definition import differences
from lipcheck.gate.verdicts import judge_network
from lipcheck.report import Check, Report, RequirementCheck, magnitude

_STALE = "The certificate is stale: the model, or the file itself, has changed since it was made."
_ANEW = "Search again, and save the new proof with --certificate."


def judge_claim(report: Report, upper: float, log10: float, made_for: Mapping[str, Any]) -> Report:
    """A judged report with one more check, the first. `made_for` only explains, and decides nothing.

    A proof of requirements may claim nothing of the network. Then they alone are judged, if there are any.
    """
    claim, checks = magnitude(upper, log10), list(report.checks or ())
    is_stale = False
    if claim is not None and claim.is_finite():
        checks.insert(0, judge_network("certificate", report, Decimal(claim), 0.0))
        is_stale = checks[0].verdict != "pass"
    elif not any(isinstance(each, RequirementCheck) for each in checks):
        checks.insert(
            0, Check(name="certificate", limit=upper, verdict="unproved", upper=report.network.upper)
        )
    shapes = list(report.input_shapes.values())
    others = " and ".join(
        differences(upgraded(made_for, report.options), made_for.get("input_shapes"), report.options, shapes)
    )

    def why(check: Check | RequirementCheck) -> str:
        if others:
            return f"The certificate was made for {others}. Give the same options, or make a new one."
        if is_stale:
            return f"{_STALE} {_ANEW}"
        if isinstance(check, RequirementCheck):
            return f"The certificate holds no proof of this for this model. {_ANEW}"
        if claim is None or not claim.is_finite():
            return "The certificate claims no bound for the network. Give the limits that it was made for."
        return f"The certificate proves its claim, which is above this limit. {_ANEW}"

    advised = tuple(
        each if each.verdict == "pass" or getattr(each, "layer", None) else replace(each, advice=why(each))
        for each in checks
    )
    notices = (f"The certificate was made for {others}.",) if others else ()
    return replace(report, checks=advised, notices=(*report.notices, *notices))
