"""Compare the bound that a certificate gave on replay with the one that it claims."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from lipcheck.descriptions import upgraded
from lipcheck.gate.definition import differences
from lipcheck.gate.verdicts import judge_network
from lipcheck.report import Check, Report, magnitude

_ANEW = "Search again, and save the new proof with --certificate."


def judge_claim(report: Report, upper: float, log10: float, made_for: Mapping[str, Any]) -> Report:
    """A judged report with one more check, the first. `made_for` only explains, and decides nothing."""
    claim = magnitude(upper, log10)
    if claim is not None and claim.is_finite():
        check = judge_network("certificate", report, Decimal(claim), 0.0)
    else:
        check = Check(name="certificate", limit=upper, verdict="unproved", upper=report.network.upper)
    others = " and ".join(
        differences(upgraded(made_for, report.options), made_for.get("input_shapes"), report)
    )
    if others:
        why = f"The certificate was made for {others}. Give the same options, or make a new one."
    elif check.verdict != "pass":
        why = (
            f"The certificate is stale: the model, or the file itself, has changed since it was made. {_ANEW}"
        )
    else:
        why = f"The certificate proves its claim, which is above this limit. {_ANEW}"
    checks = tuple(
        replace(each, advice=why) if each.verdict != "pass" and each.layer is None else each
        for each in (check, *(report.checks or ()))
    )
    notices = (f"The certificate was made for {others}.",) if others else ()
    return replace(report, checks=checks, notices=(*report.notices, *notices))
