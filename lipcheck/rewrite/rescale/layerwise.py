"""Scales the output of each chosen linear layer by target / sigma, which changes the function."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from lipcheck.errors import RewriteError
from lipcheck.formats.model import Model
from lipcheck.graph import Const, Graph, Node
from lipcheck.graph.constants import constants_in
from lipcheck.ops import Affine
from lipcheck.ops.inner import inner_layers
from lipcheck.report import Report
from lipcheck.rewrite.rescale.trial import Rescaled, RescalingGoal, Trial

_VISIBLE_CHANGE = 1e-3
_LIFTS_ALLOWED = 2
_MOST_ALLOWANCE = 0.01


def rescale_layers(original: Trial, goal: RescalingGoal, chosen: Collection[str]) -> Rescaled:
    """`chosen` names layers of kind `linear`. A shared tensor takes the least of their factors."""
    sources = sources_of(original.model)
    _require_bounds(original.report, chosen)
    norms = _norms(original.report, chosen)
    pending = {name: norm for name, norm in norms.items() if norm > goal.target or (goal.exact and norm)}
    factors: dict[str, float] = {}
    lift = 0.0
    for least in goal.margins():
        # Each trial rewrites the whole checkpoint, so the next one allows for the worst rounding seen.
        margin = max(least, min(_LIFTS_ALLOWED * lift, _MOST_ALLOWANCE))
        aim = goal.target * math.exp(-margin)
        factors = with_factors(factors, {name: aim / norm for name, norm in pending.items()}, sources)
        trial = goal.attempt(factors)
        pending = {name: norm for name, norm in _norms(trial.report, chosen).items() if norm > goal.target}
        if not pending:
            break
        lift = margin + math.log(max(pending.values()) / goal.target)
    return Rescaled(trial, notices=(*_tied(original, trial, chosen), *_on_padding(trial.report, chosen)))


def _on_padding(report: Report, chosen: Collection[str]) -> tuple[str, ...]:
    is_open = any(each.name in chosen and each.worst_upper != each.upper for each in report.layers)
    return (
        "The kernels meet the target however they pad. With --padding zeros, here and in `lipcheck check`, "
        "they need to shrink less.",
    ) * is_open


def _require_bounds(report: Report, chosen: Collection[str]) -> None:
    for layer in report.layers:
        if layer.name in chosen and layer.upper is None:
            raise RewriteError(
                f"'{layer.name}' has no bound, so no factor brings it to the target. `lipcheck estimate` "
                "says why. Give the model's code with --arch, or choose the other layers with --layer."
            )


def _norms(report: Report, chosen: Collection[str]) -> dict[str, float]:
    """What a gate compares with its limit: the bound under the worst reading that the file leaves open."""
    uppers = {layer.name: layer.worst_upper for layer in report.layers if layer.name in chosen}
    return {name: math.inf if upper is None else upper for name, upper in uppers.items()}


def with_factors(
    factors: Mapping[str, float], by_layer: Mapping[str, float], sources: Mapping[str, tuple[str, ...]]
) -> dict[str, float]:
    """The stored tensors' factors, once the output of each named layer is also multiplied by its own."""
    corrected: dict[str, float] = {}
    for name, factor in by_layer.items():
        if not sources.get(name):
            raise RewriteError(
                f"The weight of '{name}' is computed, and no stored tensor scales it. "
                "Store it as a plain weight, or choose the other layers with --layer."
            )
        for source in sources[name]:
            corrected[source] = min(corrected.get(source, math.inf), factors.get(source, 1.0) * factor)
    return {**factors, **corrected}


def sources_of(model: Model) -> dict[str, tuple[str, ...]]:
    """For each layer, the stored tensors that scale its output; none if its weight is not stored."""
    graph = model.graph
    stored = (*graph.unplaced, *inner_layers(graph)) if graph else model.layers
    sources = {layer.name: layer.sources for layer in stored}
    if graph is None:
        return sources
    parts = {node: _weight_and_bias(graph, node) for node in graph.nodes if node.op.kind == "linear"}
    uses = Counter(const.source for const in constants_in(graph))
    pairs = Counter(parts.values())
    for node, (weight, bias) in parts.items():
        # Exporters merge equal tensors, so a bias may also serve a node that is not being scaled.
        own_bias = (bias,) if bias and uses[bias] == pairs[weight, bias] else ()
        sources[node.name] = (weight, *own_bias) if weight else ()
    return sources


def _weight_and_bias(graph: Graph, node: Node) -> tuple[str | None, str | None]:
    weight: Const = node.op.weight  # type: ignore[attr-defined]
    bias: Const | None = node.op.bias  # type: ignore[attr-defined]
    match [reader.op for reader in graph.consumers[node.output]]:
        case [Affine(scale=None, shift=shift)] if bias is None:
            bias = shift
    return weight.source, bias.source if bias else None


def _tied(original: Trial, trial: Trial, chosen: Collection[str]) -> tuple[str, ...]:
    before = {layer.name: layer.upper for layer in original.report.layers}
    tied = [
        layer.name
        for layer in trial.report.layers
        if layer.kind in ("linear", "embedding") and layer.name not in chosen
        if not math.isclose(layer.upper or 0.0, before.get(layer.name) or 0.0, rel_tol=_VISIBLE_CHANGE)
    ]
    return (
        (f"These share a weight with a rescaled layer, and changed with it: {', '.join(tied)}.",)
        if tied
        else ()
    )
