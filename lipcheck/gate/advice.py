"""What would settle a failed check, and what a pass does not mean."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lipcheck.errors import UsageError
from lipcheck.gate.limits import Limits
from lipcheck.report import Check, Report, missing_flag

if TYPE_CHECKING:
    from lipcheck.gate.baseline import Baseline

_ROUNDING = 1e-3
"""An excess below this is what storing exact weights in float32 or float16 leaves."""
_OF_THE_NETWORK = ("until", "input_range", "around", "input_scale", "output_scale", "minus_identity")


def tolerance_for(upper: float | None, limit: float) -> float | None:
    """The power of ten that lets a bound pass, if only rounding keeps it from that."""
    excess = upper / limit - 1 if upper and 0 < limit < math.inf else math.inf
    return 10.0 ** math.ceil(math.log10(max(excess * 1.001, 1e-6))) if 0 <= excess < _ROUNDING else None


def advise(check: Check, report: Report, baseline: Baseline | None) -> str | None:
    if check.verdict == "pass":
        return None
    if tolerance := tolerance_for(check.upper, check.limit):
        return (
            "The bound is over the limit by no more than rounding can leave. "
            f"If that is acceptable, allow it with --tolerance {tolerance:g}."
        )
    if check.layer is not None:
        return _on_layer(check, report)
    if check.module is not None:
        return _on_module(check, report)
    if report.network.status != "certified" and check.verdict == "unproved":
        return _on_obstacle(report)
    if check.name == "max-growth" and baseline:
        return _on_growth(report, baseline)
    return _on_network(check, report)


def on_unconfirmed(check: Check) -> str:
    """For a slope above the limit that only the search's float64 shows."""
    tolerance = tolerance_for(check.upper, check.limit)
    return (
        "In exact arithmetic a slope above the limit was observed, so no proof can pass. But no two inputs "
        "were found that show it on the model in its own dtype, whose rounding may hide it. "
    ) + (
        f"--tolerance {tolerance:g} allows it." if tolerance else "Raise the limit, or bring the model down."
    )


def require_no_doubt(checks: Sequence[Check], report: Report) -> None:
    """A gate that passes under one reading of a file and fails under another has no verdict."""
    failed = [check for check in checks if check.verdict != "pass"]
    questions = [_question(check, report) for check in failed]
    if failed and all(questions):
        more = f" and {len(failed) - 1} more" * (len(failed) > 1)
        raise UsageError(f"{failed[0].name}{more}: {questions[0]}")


def _question(check: Check, report: Report) -> str | None:
    readings = next((layer.readings for layer in report.layers if layer.name == check.layer), None)
    if readings is None or not readings.best <= check.limit * (1 + check.tolerance) < readings.worst:
        return None
    asked = {
        "padding": "how the kernels pad. Give --padding zeros, as in torch, or your model's mode",
        "side": "whether a layer is W x or x W. Give --side Wx or --side xW",
        "table": f"whether this is a layer. If it is only looked up or added, give --table {check.layer}",
    }[readings.option]
    return f"The limit holds under one reading only, and the file does not tell {asked}."


def _on_layer(check: Check, report: Report) -> str:
    if question := _question(check, report):
        return question
    rescale = "normalize --per-layer, which changes the function"
    if check.verdict == "violated":
        return f"A slope above the limit was observed. Retrain, raise the limit, or use {rescale}."
    if check.upper is None:
        return "The weight that this layer really uses is not known. The notices say why, and what to do."
    if report.network.status == "weights-only":
        return (
            "Without a graph, the bound has to hold at every input size and stride. "
            f"Give {missing_flag(report)} for a closer one, or use {rescale}."
        )
    return f"The limit lies between the layer's bounds. Raise it to the upper one, or use {rescale}."


def _on_obstacle(report: Report) -> str:
    if report.network.status == "weights-only":
        return (
            f"Weights alone prove nothing about the network. Give {missing_flag(report)}, or use --max-layer."
        )
    if report.network.status == "unbounded" and not report.options.get("input_range"):
        return (
            "The model has no finite bound over all inputs. Give --input-range if its inputs lie in a box, "
            "or stop before the operator in the way with --until."
        )
    return "An operator has no bound. Stop before it with --until, or limit the layers with --max-layer."


def _on_growth(report: Report, baseline: Baseline) -> str:
    if baseline.options.tight and not report.options.get("tight"):
        return "The baseline was measured with --tight and this run without. Add --tight."
    if baseline.options.gap and not report.options.get("gap"):
        return "The baseline was measured with --gap and this run without. Add --gap."
    return "The bound grew by more than is allowed. If that is intended, accept it with --update-baseline."


def _on_module(check: Check, report: Report) -> str:
    if check.verdict == "violated":
        return "A slope above the limit was observed. Retrain, or raise the limit."
    if report.network.status != "certified":
        return f"Taken alone, over all its inputs, it is {report.network.status}: {report.network.reasons[0]}"
    closer = "Raise the limit" if report.options.get("tight") else "Try --tight, or raise the limit"
    return f"The limit may hold, but the proof does not reach it. {closer}."


def _on_network(check: Check, report: Report) -> str:
    remedies = (
        "raise the limit, or bring the model down to it: finetune keeps its outputs, given --data or a "
        f"region, and normalize{' --per-layer' * bool(report.options.get('minus_identity'))} shrinks them."
    )
    if check.verdict == "violated":
        return f"A slope above the limit was observed, so no proof can pass. You can {remedies}"
    options = report.options
    if not options.get("tight"):
        closer = "Try --tight"
    elif options.get("input_range") or options.get("around"):
        closer = f"Narrow the region, or give {'a longer' if options.get('timeout') else 'it a'} --timeout"
    else:
        closer = "Give --input-range if the inputs lie in a box"
    return f"The limit may hold, but the proof does not reach it. {closer}. Or {remedies}"


def caveats(report: Report, limits: Limits, baseline: Baseline | None) -> Iterator[str]:
    if limits.max_layer and report.network.status == "weights-only":
        yield (
            "A pass of --max-layer proves a limit for each listed weight as a linear map. It says nothing of "
            "the network: not of skips, normalisation, or any scaling that the model's code applies."
        )
    if (limits.max_growth or 0) >= 1:
        yield f"--max-growth is a fraction, so this run allows a growth of {limits.max_growth:.0%}."
    for name in ("tight", "gap"):
        if baseline and report.options.get(name) and not getattr(baseline.options, name):
            yield f"A baseline made without --{name} hides growth here. Renew it with --update-baseline."
    if limits.max_module and (given := [name for name in _OF_THE_NETWORK if report.options.get(name)]):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        yield f"--max-module takes each submodule alone, over all its inputs. Only the network has {flags}."
