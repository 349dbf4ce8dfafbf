"""Turns f into alpha f, with alpha chosen so that the stored model's proved bound meets the target."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from lipcheck.graph import Const, Graph
from lipcheck.graph.constants import constants_in
from lipcheck.report import Report, require_bound
from lipcheck.rewrite.rescale.equalization import Equalization, constraints_for
from lipcheck.rewrite.rescale.trial import Rescaled, RescalingGoal, Trial

_LN10 = math.log(10)
_COARSE_ROUNDING = 1e-5
"""Between the relative rounding of float32 and that of float16."""
_TIGHT_MARGIN = 3e-3
"""Tuning follows the rounding of the weights and of the machine, and each trial of it is slow."""
_BRANCHING_MARGIN = 8e-3
"""A gate's branching ends the sooner, the more room its limit leaves."""
_SHORTFALL = 0.01
"""A bound that lands further below the target than this gets one more trial."""


def rescale_network(
    original: Trial, goal: RescalingGoal, *, plain_units: bool, free: tuple[Graph, Graph] | None = None
) -> Rescaled:
    """A target of 1 in plain units also holds each layer of a chain at 1, unless it is exact or tight.

    `free` is the whole graph and its part without --fix, which show the layers that only held inputs feed.
    """
    (whole, part), before = free or (original.model.graph, original.graph), original.report
    assert whole and part
    _require_bound(before)
    room, tight = math.log(goal.target) - _log_upper(before), before.options["tight"]
    if room == math.inf:
        return Rescaled(goal.attempt({}), 1.0)
    equalization = _equalization(whole, part, before)
    holds_layers = goal.target == 1 and plain_units and equalization.is_chain and not (tight or goal.exact)
    margin = _BRANCHING_MARGIN if before.options["gap"] else _TIGHT_MARGIN if tight else 0.0
    return _search(original, goal, equalization, room, 1.0 if holds_layers else math.inf, margin)


def _search(
    original: Trial,
    goal: RescalingGoal,
    equalization: Equalization,
    room: float,
    ceiling: float,
    least_margin: float,
) -> Rescaled:
    """The bound is not quite proportional to alpha, so each trial corrects the last one's `room`."""
    most = math.inf if goal.exact else 0.0
    powers_of_two, may_rise = False, True
    for margin in goal.margins(least_margin):
        asked = min(room - margin, most)
        plan = equalization.plan(asked, math.log(ceiling) - margin, powers_of_two=powers_of_two)
        trial = goal.attempt(plan.factors)
        if not powers_of_two and _rounds_coarsely(original, trial):
            powers_of_two = True
            continue
        _require_bound(trial.report)
        gap = math.log(goal.target) - _log_upper(trial.report)
        if not _meets(trial.report, goal.target) or _largest_layer(trial.report) > ceiling:
            room = min(room, plan.log_alpha + gap)
        elif may_rise and _SHORTFALL < gap < math.inf and asked < min(most, plan.log_alpha + margin):
            room, may_rise = plan.log_alpha + gap, False
        else:
            break
    outcome = Rescaled(trial, plan.alpha)
    if powers_of_two:
        reason = "every factor is a power of two, as any other would round these 16-bit weights"
    elif plan.log_alpha < asked - _SHORTFALL:
        reason = "each layer is also held at or below 1; --exact lifts that"
    else:
        return outcome
    return replace(outcome, notices=(f"The bound ends below the target because {reason}.",))


def _equalization(whole: Graph, part: Graph, report: Report) -> Equalization:
    logs = {layer.name: layer.log10_upper for layer in report.layers}
    log_norms = {node: log * _LN10 for node in part.nodes if (log := logs.get(node.name)) is not None}
    return Equalization(constraints_for(whole, part), log_norms)


def _require_bound(report: Report) -> None:
    require_bound(
        report, "no factor brings it to the target", "--per-layer rescales the layers all the same."
    )


def _log_upper(report: Report) -> float:
    log10 = report.network.log10_upper
    return -math.inf if log10 is None else log10 * _LN10


def _meets(report: Report, target: float) -> bool:
    return report.network.upper is not None and report.network.upper <= target


def _largest_layer(report: Report) -> float:
    return max((layer.upper or 0.0 for layer in report.layers if layer.kind == "linear"), default=0.0)


def _rounds_coarsely(original: Trial, trial: Trial) -> bool:
    """Judged from what was read back, as the code of --arch may hold a half-precision file in float32."""
    before, after = _stored(original.graph), _stored(trial.graph)
    for source in trial.factors.keys() & before.keys() & after.keys():
        old, new = before[source].tensor.double(), after[source].tensor.double() / trial.factors[source]
        if old.shape == new.shape and torch.dist(old, new) > _COARSE_ROUNDING * old.norm():
            return True
    return False


def _stored(graph: Graph | None) -> dict[str, Const]:
    consts = constants_in(graph) if graph else ()
    return {const.source: const for const in consts if const.source}
