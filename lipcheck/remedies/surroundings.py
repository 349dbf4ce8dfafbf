"""What `--fix`, `--until` and `--module` hide of a model. A rewrite still has to suit it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from lipcheck.errors import LipcheckError, ModelError, RewriteError
from lipcheck.formats import load_model
from lipcheck.formats.model import Model
from lipcheck.graph import Graph, Node
from lipcheck.graph.constants import every_constant
from lipcheck.rewrite.rescale.drift import random_inputs, require_varying

_SHIFT = 0.75


def _read_again(model: Model, until: str | None, **changes: Any) -> tuple[Graph, Graph] | None:
    """The whole graph and its part up to `until`. None where the model cannot be read that way."""
    try:
        graph = load_model(model.source.path or model.to_module(), replace(model.request, **changes)).graph
    except LipcheckError:
        return None
    if graph is None or (until and until not in graph.names):
        return None
    return graph, graph.ending_at(graph.names[until]) if until else graph


def without_holds(model: Model, until: str | None) -> tuple[Graph, Graph] | None:
    """The graph and its part with the held inputs set free, if there are any and it can be read so."""
    free = _read_again(model, until, fix=(), input_range=None) if model.request.fix else None
    return free if free and model.graph and len(free[0].inputs) > len(model.graph.inputs) else None


def at_other_held_values(old: Model, new: Model, until: str | None) -> Iterator[tuple[Graph, Graph]]:
    """Both models, with one held input moved at a time. A state that is held at 0 hides its own layer."""
    held = old.request.fix
    for moved, _ in held:
        fix = tuple((name, value + _SHIFT * (name == moved)) for name, value in held)
        if (before := _read_again(old, until, fix=fix)) and (after := _read_again(new, until, fix=fix)):
            yield before[1], after[1]


def _whole(model: Model) -> Graph | None:
    if not model.request.module:
        return model.graph
    again = _read_again(model, None, module=None, input_range=None)
    return again[0] if again else None


def require_whole_varying(old: Model, new: Model, inputs: Sequence[Tensor], seed: int) -> None:
    """Raises RewriteError if the model's own outputs are left constant. `inputs` are the measured part's."""
    if (before := _whole(old)) and (after := _whole(new)):
        with suppress(ModelError):
            require_varying(before, after, random_inputs(before, {}, seed) if old.request.module else inputs)


def used_outside(model: Model, part: Graph) -> dict[str, str]:
    """The stored tensors that layers outside the measured part use, each with one such layer."""
    whole = _whole(model) or model.graph or part
    inside = {_layer_of(node) for node in part.nodes}
    tables = {
        source: each.name for each in whole.unplaced if each.kind == "embedding" for source in each.sources
    }
    return tables | {
        const.source: node.name
        for node in whole.nodes
        if _layer_of(node) not in inside
        for const in every_constant(node.op)
        if const.source
    }


def _layer_of(node: Node) -> str:
    """All the calls of a module count as one layer."""
    return node.name.partition("#")[0]


def require_own_tensors(model: Model, changed: Collection[str]) -> None:
    """With `--module`, raises RewriteError if a layer outside that part uses a tensor that is to change."""
    outside = used_outside(model, model.graph) if model.request.module and model.graph else {}
    if shared := sorted(outside.keys() & changed):
        raise RewriteError(
            f"'{outside[shared[0]]}' lies outside --module {model.request.module}, and would change with it, "
            f"as they share '{shared[0]}'. Give each its own copy, or leave out --module."
        )
