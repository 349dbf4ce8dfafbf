"""Reads a model again at other sizes, so that `--any-size` can see what follows the size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torch import Tensor
from torch.utils._pytree import tree_map_only

from lipcheck.errors import LipcheckError, SettingError
from lipcheck.formats import load_model
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import Model, Request
from lipcheck.formats.runnable import GraphModule
from lipcheck.formats.size_uses import SizeUse
from lipcheck.graph import Graph, Shape
from lipcheck.ops import Opaque
from lipcheck.ops.assumed import Assumed
from lipcheck.proof.problem import Problem
from lipcheck.proof.sizes.readings import SizeReadings, is_abridged
from lipcheck.proof.sizes.rules import size_free_ranges

Resize = Callable[[int, int], int]
"""From a spatial axis and its length to its new length."""

_LONGEST, _MOST_ACTIVATIONS = 1024, 4_000_000
"""The largest reading has about this length or this many, unless twice the given size has more."""
_MOST_SMALL = 2


def at_other_sizes(model: Model) -> Iterator[Model]:
    """Sizes at which the model does not run are passed over: it has no constant there."""
    graph = model.graph
    assert graph is not None
    if all(len(value.shape) < 3 for value in graph.inputs):
        raise SettingError(
            "--any-size needs an input of the shape (batch, channels, *size), and this model has none. "
            "Leave it out.",
            "any_size",
        )
    smallest = islice(_readings(model, graph, _shrinkings(graph)), _MOST_SMALL)
    found = [*_readings(model, graph, _resizings(graph)), *smallest]
    others = {other: reading for other, reading in found if not is_abridged(reading, graph)}
    readings = SizeReadings(graph, list(others.values()))
    if len(readings.twins) == len(graph.nodes):
        uses = _uses_of_sizes(model, [each.request for each in (model, *dict(found))])
        if not uses:
            yield from others
            return
        use = max(uses, key=lambda each: each.steers)
        if use.steers or not _shows_an_obstacle(readings):
            raise SettingError(
                f"{use.place} {use.what}, so no one bound is proved for every size. Leave out --any-size, "
                "and check each size that you use with --input-shape.",
                "any_size",
            )
    # The report will name the node in the way. No --until may end before it, as that would hide the rest.
    for other, reading in others.items():
        yield replace(other, graph=replace(reading, names=dict.fromkeys(graph.names, ())))


def _shows_an_obstacle(readings: SizeReadings) -> bool:
    problem = Problem(readings.graph, any_size=True, resized=tuple(readings.others))
    nodes = size_free_ranges(problem).graph.nodes if readings.others else ()
    return any(isinstance(node.op, Opaque) for node in nodes)


def _uses_of_sizes(model: Model, requests: Sequence[Request]) -> list[SizeUse]:
    if model.source.format == "onnx" and model.source.path:
        from lipcheck.formats.onnx.reader import uses_of_sizes

        return uses_of_sizes(Path(model.source.path), requests)
    assert model.graph is not None
    if any(isinstance(node.op, Assumed) for node in model.graph.nodes):
        return []  # A chain of stored layers has no code.
    module = model.to_module()
    if hasattr(module, VERSION_KEY):
        from lipcheck.formats.implicit import reading, state

        return reading.uses_of_sizes(state.skeleton_of(module.state_dict(), "The model"), requests)
    from lipcheck.formats.pytorch import record

    return [] if isinstance(module, GraphModule) else record.uses_of_sizes(module, requests)


def _readings(model: Model, graph: Graph, resizings: Iterable[Resize]) -> Iterator[tuple[Model, Graph]]:
    for resize in resizings:
        with suppress(LipcheckError):
            other = load_model(model, _resized_request(model.request, graph, resize))
            if not other.graph or _shapes(other.graph) == _shapes(graph):
                continue
            yield other, other.graph


def _shapes(graph: Graph) -> list[Shape]:
    return [value.shape for value in graph.inputs]


def _resized_request(request: Request, graph: Graph, resize: Resize) -> Request:
    def resized_example(x: Tensor) -> Tensor:
        return x.new_zeros(_resized(tuple(x.shape), resize)) if x.dim() > 2 else x

    if request.example_inputs is not None:
        return replace(request, example_inputs=tree_map_only(Tensor, resized_example, request.example_inputs))
    # The graph of a submodule does not tell the shapes that the model around it takes.
    shapes = request.input_shapes if request.module else tuple((None, value.shape) for value in graph.inputs)
    return replace(request, input_shapes=tuple((name, _resized(shape, resize)) for name, shape in shapes))


def _resized(shape: Shape, resize: Resize) -> Shape:
    return (*shape[:2], *map(resize, range(len(shape)), shape[2:]))


def _resizings(graph: Graph) -> list[Resize]:
    """Larger and no longer square, odd, and smaller."""
    rank = max(len(value.shape) for value in graph.inputs) - 2
    activations = sum(value.size for value in (*graph.inputs, *(node.output for node in graph.nodes)))
    longest = max(length for value in graph.inputs for length in value.shape[2:])
    factor = max(2, min(_LONGEST // longest, math.floor((_MOST_ACTIVATIONS / activations) ** (1 / rank))))
    return [
        lambda axis, length: length * factor,
        lambda axis, length: length * (2 if axis else 3),
        lambda axis, length: length + 1 + 2 * axis,
        lambda axis, length: max(min(2, length), length // 2),
    ]


def _shrinkings(graph: Graph) -> Iterator[Resize]:
    """From the smallest size up. There a crop is cut short, and entries counted from both ends coincide."""

    def to(most: int) -> Resize:
        return lambda axis, length: min(length, most)

    longest = max(length for value in graph.inputs for length in value.shape[2:])
    lengths = (1, 2, 3, *(2**power for power in range(2, longest.bit_length())))
    return (to(length) for length in lengths if length < max(2, longest // 2))


def size_assumption(graph: Graph, resized: tuple[Graph, ...]) -> str:
    sizes = [
        ", ".join("x".join(map(str, x.shape[2:])) for x in g.inputs if x.shape[2:]) for g in (graph, *resized)
    ]
    if not resized:
        return (
            f"The model runs at {sizes[0]} alone. The bound is for its operators and constants at any size."
        )
    return (
        f"The model runs the same operators with the same constants at every size, as at {'; '.join(sizes)}."
    )
