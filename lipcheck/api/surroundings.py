"""What `--fix` and `--module` hide of a model. A rewrite still has to suit it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from lipcheck.errors import LipcheckError, RewriteError
from lipcheck.formats import load_model
from lipcheck.formats.model import Model
from lipcheck.graph import Graph
from lipcheck.ops.assembly import constants_of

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


def require_own_tensors(model: Model, changed: Collection[str]) -> None:
    """With `--module`, raises RewriteError if a layer outside that part uses a tensor that is to change."""
    whole = _read_again(model, None, module=None, input_range=None) if model.request.module else None
    if not (whole and model.graph):
        return
    inside = {name for name, _ in _uses(model.graph)}
    for name, source in _uses(whole[0]):
        if source in changed and name not in inside:
            raise RewriteError(
                f"'{name}' lies outside --module {model.request.module}, and would change with it, as they "
                f"share '{source}'. Give each its own copy, or leave out --module."
            )


def _uses(graph: Graph) -> Iterator[tuple[str, str | None]]:
    """Each layer with each of its stored tensors. All the calls of a module count as one layer."""
    for node in graph.nodes:
        yield from ((node.name.partition("#")[0], const.source) for _, const in constants_of(node.op))
    for layer in graph.unplaced:
        yield from ((layer.name.partition("#")[0], source) for source in layer.sources)
