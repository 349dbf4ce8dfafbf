"""Runs a graph on the samples, for a file that has no Python code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lipcheck.errors import UsageError
from lipcheck.formats import load_model
from lipcheck.formats.model import Model
from lipcheck.graph import Graph, Node, Shape, Value, run_batch
from lipcheck.measurement.problem import known_graph
from lipcheck.ops import Weighted
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.settings import Settings
from lipcheck.profiling.feeding import Feed, feed_for
from lipcheck.profiling.trace import LinearMap, Stacks, Trace

Start = Callable[[Stacks], Mapping[Value, Tensor]]


class GraphSubject:
    def __init__(self, graph: Graph, start: Start, held: set[str], device: str) -> None:
        """`start` gives the graph's inputs from the samples."""
        self.graph, self.start, self.held, self.device = graph, start, held, device
        self.layers = {node: node.op for node in graph.nodes if isinstance(node.op, Weighted)}
        is_double = any(op.weight.tensor.dtype == torch.float64 for op in self.layers.values())
        self.dtype = torch.float64 if is_double or not self.layers else torch.float32
        self.assumptions = [*graph.assumptions]
        self.assumptions += [
            f"The input '{name}' has whole numbers, and is held at each sample's own."
            for name in sorted(held)
        ]
        self.notices: list[str] = []

    def run(self, samples: Stacks, trace: Trace) -> Stacks:
        given = self.start(samples)
        stacks = [
            given[value].to(self.device, self.dtype).reshape(-1, *value.shape) for value in self.graph.inputs
        ]
        pairs = zip(self.graph.inputs, stacks, strict=True)
        stacks = [
            stack if value.name in self.held else trace.vary(value.name, stack) for value, stack in pairs
        ]
        layers: dict[Node, Callable[..., Tensor]] = {
            node: partial(
                trace.through,
                node.name,
                affine=torch.vmap(op.run),
                linear=LinearMap(torch.vmap(op.run_linear)),
            )
            for node, op in self.layers.items()
        }
        outputs = zip(self.graph.outputs, run_batch(self.graph, stacks, layers, whole=True), strict=True)
        return {f"{place}:{value.name}": stack for place, (value, stack) in enumerate(outputs)}


def graph_subject(model: Model, data: Dataset, settings: Settings) -> tuple[GraphSubject, Feed]:
    """The samples are the model's inputs. Those that only fit the part of `--module` go straight to it."""
    graph = known_graph(model, settings)
    if (part := model.request.module) is None:
        start, feed, held = _entry(model, graph, data)
        return GraphSubject(graph, start, held, settings.device), feed
    whole = load_model(model.source.path or model.to_module(), replace(model.request, module=None))
    try:
        before = _up_to(model, whole)
        start, feed, _ = _entry(whole, before, data)
    except UsageError as misfit:
        try:
            start, feed, held = _entry(model, graph, data)
        except UsageError:
            raise misfit from None
        return GraphSubject(graph, start, held, settings.device), feed
    upstream = GraphSubject(before, start, {value.name for value in before.inputs}, settings.device)
    subject = GraphSubject(
        graph,
        lambda samples: dict(
            zip(model.fed.values(), Trace.of(upstream, samples).outputs.values(), strict=True)
        ),
        set(),
        settings.device,
    )
    subject.assumptions.append(f"The slopes of '{part}' are at what the model gives it for each sample.")
    return subject, feed


def _up_to(part: Model, whole: Model) -> Graph:
    """The graph that computes the part's inputs."""
    ends = (
        {**whole.graph.names, **{name: (value,) for name, value in whole.fed.items()}} if whole.graph else {}
    )
    if whole.graph is None or not part.fed or any(len(ends.get(name, ())) != 1 for name in part.fed):
        raise UsageError(
            f"What '{part.request.module}' gets cannot be computed. Give samples of its own inputs."
        )
    return whole.graph.ending_at([ends[name][0] for name in part.fed])


def _entry(model: Model, graph: Graph, data: Dataset) -> tuple[Start, Feed, set[str]]:
    """Tokens are looked up. Real numbers in their place are taken as the embeddings, as in `estimate`."""
    is_whole = {key: not data.read(key, 0, 1).is_floating_point() for key in data.arrays}
    tokens = model.tokens if any(is_whole.get(name) for name in (*model.tokens, "x")) else {}
    stand_ins = {name: torch.zeros(1, *shape, dtype=torch.long) for name, shape in tokens.items()}
    embedded = model.embed(stand_ins) if tokens else {}
    plain = {value.name: value for value in graph.inputs if value not in embedded}
    shapes: dict[str, Shape] = {**tokens, **{name: value.shape for name, value in plain.items()}}

    def start(samples: Stacks) -> Mapping[Value, Tensor]:
        looked_up = model.embed({name: samples[name] for name in tokens}) if tokens else {}
        return {**looked_up, **{value: samples[name] for name, value in plain.items()}}

    return start, feed_for(data, shapes), {name for name in plain if tokens and is_whole.get(name)}
