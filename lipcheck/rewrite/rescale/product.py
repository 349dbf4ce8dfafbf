"""Brings the product of the layers' norms to a target, where no graph tells how the layers are joined."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lipcheck.errors import RewriteError
from lipcheck.report import Report, missing_flag
from lipcheck.rewrite.rescale.layerwise import sources_of, with_factors
from lipcheck.rewrite.rescale.trial import Rescaled, RescalingGoal, Trial

_LN10 = math.log(10)


def meets_product(report: Report, target: float) -> bool:
    return report.network.product is not None and report.network.product <= target


def rescale_product(original: Trial, goal: RescalingGoal) -> Rescaled:
    """Each layer's output takes its factor, bias included, which changes the function."""
    layers = [layer for layer in original.report.layers if layer.kind == "linear"]
    if unknown := [layer.name for layer in layers if layer.upper is None or layer.upper == math.inf]:
        raise RewriteError(
            f"'{unknown[0]}' has no bound, so the layers have no product to bring to the target. Give "
            f"{missing_flag(original.report)}, or choose layers with --per-layer and --layer."
        )
    if not all(layer.upper for layer in layers):
        return Rescaled(goal.attempt({}), 1.0)
    logs = {layer.name: math.log(layer.upper or 0.0) for layer in layers}
    sources, room = sources_of(original.model), math.log(goal.target) - sum(logs.values())
    for margin in goal.margins():
        trial = goal.attempt(with_factors({}, _shares(logs, room - margin), sources))
        if meets_product(trial.report, goal.target):
            break
        room -= margin + (trial.report.network.log10_product or 0.0) * _LN10 - math.log(goal.target)
    return Rescaled(trial)


def _shares(logs: Mapping[str, float], room: float) -> dict[str, float]:
    """Factors whose product is exp(room). The largest layers come down to one level, and the others stay."""
    if room >= 0:
        return dict.fromkeys(logs, math.exp(room / len(logs)))
    level, total = math.inf, room
    for count, log in enumerate(sorted(logs.values(), reverse=True), 1):
        if log <= level < math.inf:
            break
        total += log
        level = total / count
    return {name: math.exp(level - log) for name, log in logs.items() if log > level}
