"""Runs a graph on many inputs at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lipcheck.graph.structure import Graph, Node

CHUNK_ENTRIES = 2**22

Layers = Mapping[Node, Callable[..., Tensor]]


def run_batch(
    graph: Graph, stacks: Sequence[Tensor], layers: Layers | None = None, *, whole: bool = False
) -> list[Tensor]:
    """Inputs and outputs have a new first axis, which is taken in chunks unless `whole`.

    `layers` stand in for some nodes, and get stacks.
    """
    if whole:
        return _run_chunk(graph, stacks, layers or {})
    largest = max(value.size for value in (*graph.inputs, *(node.output for node in graph.nodes)))
    chunks = zip(*(stack.split(max(1, CHUNK_ENTRIES // max(1, largest))) for stack in stacks), strict=True)
    results = [_run_chunk(graph, chunk, layers or {}) for chunk in chunks]
    return results[0] if len(results) == 1 else [torch.cat(parts) for parts in zip(*results, strict=True)]


def run_flat(graph: Graph, points: Tensor) -> Tensor:
    """One row for each sample, with the inputs laid end to end, and the outputs likewise."""
    outputs = zip(run_batch(graph, split_inputs(graph, points)), graph.outputs, strict=True)
    return torch.cat([stack.reshape(len(points), value.size) for stack, value in outputs], 1)


def split_inputs(graph: Graph, points: Tensor) -> list[Tensor]:
    """The graph's inputs, from a last axis on which they lie end to end."""
    parts = zip(points.split([value.size for value in graph.inputs], -1), graph.inputs, strict=True)
    return [part.reshape((*points.shape[:-1], *value.shape)) for part, value in parts]


def _run_chunk(graph: Graph, stacks: Sequence[Tensor], layers: Layers) -> list[Tensor]:
    """Entering vmap costs more than most nodes, so it is entered once for each stretch that allows it."""
    live = dict(zip(graph.inputs, stacks, strict=True))
    for stretch in _stretches(graph, layers):
        inputs, first = [live[value] for value in stretch.inputs], stretch.nodes[0]
        if first in layers:
            results: Sequence[Tensor] = [layers[first](*(live[value] for value in first.inputs))]
        elif not inputs:
            results = [y.to(stacks[0]).expand(len(stacks[0]), *y.shape) for y in stretch.run()]
        elif _is_borrowed(first) or len(stacks[0]) == 1:
            results = list(map(torch.stack, zip(*map(stretch.run, *inputs), strict=True)))
        else:
            results = _run_stacks(stretch, inputs)
        live |= zip(stretch.outputs, results, strict=True)
    return [live[value] for value in graph.outputs]


def _run_stacks(graph: Graph, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
    """On a small dense network, vmap would double the time."""
    runs = [run for node in graph.nodes if (run := node.op.for_stacks())]
    if len(runs) < len(graph.nodes):
        return torch.vmap(graph.run)(*stacks)
    live = dict(zip(graph.inputs, stacks, strict=True))
    for node, run in zip(graph.nodes, runs, strict=True):
        live[node.output] = run(live[node.inputs[0]])
        for value in graph.released[node]:
            del live[value]
    return [live[value] for value in graph.outputs]


def _is_borrowed(node: Node) -> bool:
    """Implementations that are not our own need not support vmap."""
    return node.op.kind == "other"


def _solves_stacks(node: Node) -> bool:
    return node.op.kind == "implicit" and node.op.for_stacks() is not None


def _stretches(graph: Graph, layers: Layers) -> Iterator[Graph]:
    apart = [
        place
        for place, node in enumerate(graph.nodes)
        if node in layers or _is_borrowed(node) or _solves_stacks(node)
    ]
    if not apart:
        yield from [graph] if graph.nodes else []
        return
    cuts = sorted({0, len(graph.nodes), *apart, *(place + 1 for place in apart)})
    yield from map(partial(_between, graph), cuts, cuts[1:])


def _between(graph: Graph, start: int, stop: int) -> Graph:
    nodes = graph.nodes[start:stop]
    inside, made = set(nodes), [node.output for node in nodes]
    inputs = dict.fromkeys(v for node in nodes for v in node.inputs if graph.producers.get(v) not in inside)
    outputs = [v for v in made if v in graph.outputs or not inside.issuperset(graph.consumers[v])]
    return Graph(tuple(inputs), nodes, tuple(outputs))
