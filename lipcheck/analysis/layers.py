"""The figures of each layer taken alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from lipcheck.graph import Choices, Graph, Node, Op, StoredLayer, Unproved, Value
from lipcheck.ops import Affine, Conv, Diagonal, Weighted
from lipcheck.ops.base import largest
from lipcheck.ops.inner import InnerLayer, inner_layers
from lipcheck.ops.sizefree import SizeFreeConv
from lipcheck.proof.cost import multiplications
from lipcheck.proof.paths import L2, LINF, Norm
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import Proof, bound_layers, gains_in
from lipcheck.proof.sizes.readings import hides_layers
from lipcheck.proof.stored import absolute_sum, replay_layer, under_padding
from lipcheck.ranks import Job, run_all
from lipcheck.report import Layer, Readings
from lipcheck.rounding import Number, float_above, log10_above
from lipcheck.search.absolute import observed_gain
from lipcheck.search.effort import Effort
from lipcheck.search.norms.observed import observed_conv, observed_dense, observed_size_free
from lipcheck.search.proposer import Proposer
from lipcheck.spectral import conv_norm


def _layer(name: str, op: str, kind: str, lower: float | None, upper: Number, method: str) -> Layer:
    figures = {"lower": lower, "upper": float_above(upper), "log10_upper": log10_above(upper)}
    return Layer(name=name, op=op, kind=kind, method=method, **figures)  # type: ignore[arg-type]


def observed_norms(proof: Proof, norm: Norm, proposer: Proposer) -> dict[Node, float]:
    """A lower bound for each dense, convolution and diagonal layer that has an upper one."""
    layerwise = proof.layerwise
    layers = {node: found for node, found in layerwise.norms.items() if node in proof.gains}

    def observe(node: Node) -> float:
        op, path = node.op, layers[node].path
        assert isinstance(op, Weighted)
        if norm is not L2:
            return observed_gain(layerwise, node, norm)
        if isinstance(op, SizeFreeConv):  # Its own proof says nothing of where to look at this size.
            own, size = Proposer(proposer.effort), node.inputs[0].shape[2:]
            conv_norm(op.weight.tensor, op.geometry, size, own.choices.at(path))
            return observed_conv(op.weight.tensor, op.geometry, size, own, path)
        if isinstance(op, Conv):
            return observed_conv(op.weight.tensor, op.geometry, node.inputs[0].shape[2:], proposer, path)
        return observed_dense(op.weight.tensor, proposer, path)

    jobs = {found.path: Job(multiplications(node), partial(observe, node)) for node, found in layers.items()}
    slopes = dict(zip(jobs, run_all("Observing layers", list(jobs.values())), strict=True))
    diagonals = {node: op for node in proof.gains if isinstance(op := node.op, Diagonal)}
    scales = {node: largest(op.slope.abs()) * (1 - op.error) for node, op in diagonals.items()}
    return scales | {node: slopes[found.path] for node, found in layers.items()}


def node_rows(proof: Proof, norm: Norm, observed: Mapping[Node, float]) -> dict[Node, Layer]:
    """A row for each node that can change a distance, and after it one for each matrix inside it.

    The row of such a matrix is under a node of its own, which ends where the layer around it does.
    """
    graph, own = proof.layerwise.graph, dict(_own_rows(proof, norm, observed))
    ends = {layer: node.output for layer, node in inner_layers(graph).items()}
    if not proof.obstacles:  # With one, every layer that has no place is listed anyway.
        ends |= {layer: graph.outputs[0] for layer in graph.unplaced if isinstance(layer, InnerLayer)}
    # The network's bound does not rest on these rows, so a certificate holds no numbers for them.
    proposer = Proposer(Effort())
    inner = stored_rows(list(ends), norm, proposer.choices, proposer) if ends else []
    rows = own | {Node(row.name, Op(), (), end): row for row, end in zip(inner, ends.values(), strict=True)}
    places = {node.output: place for place, node in enumerate(graph.nodes)}
    return {node: rows[node] for node in sorted(rows, key=lambda node: places.get(node.output, 0))}


def with_padding(rows: Mapping[Node, Layer], problem: Problem, effort: Effort) -> dict[Node, Layer]:
    """A file does not show whether padding is a layer's own, so the larger of the two norms counts."""
    padded: dict[str, Layer] = {}
    for node in problem.graph.nodes:
        if isinstance(op := node.op, Conv) and op.padded:
            shape, amounts = node.inputs[0].shape, (0, 0, *map(sum, op.padded.padding))
            x = Value(
                node.name, tuple(length - amount for length, amount in zip(shape, amounts, strict=True))
            )
            whole = replace(node, op=replace(op, geometry=op.padded, padded=None), inputs=(x,))
            alone = Problem(
                Graph((x,), (whole,), (node.output,)), norm=problem.norm, any_size=problem.any_size
            )
            proposer = Proposer(effort)
            layerwise = bound_layers(alone, proposer.choices)
            proof = Proof(layerwise, *gains_in(layerwise, problem.norm), None)
            observed = observed_norms(proof, problem.norm, proposer) if effort.observe else {}
            padded |= {row.name: row for _, row in _own_rows(proof, problem.norm, observed)}

    def size(row: Layer) -> float:
        return math.inf if row.upper is None else row.upper

    return {node: max(row, padded.get(row.name, row), key=size) for node, row in rows.items()}


def _own_rows(proof: Proof, norm: Norm, observed: Mapping[Node, float]) -> Iterator[tuple[Node, Layer]]:
    for node in proof.layerwise.graph.nodes:
        op = node.op
        if obstacle := proof.obstacles.get(node):
            limit = math.inf if obstacle.status == "unbounded" else None
            kind = "linear" if hides_layers(op) else op.kind
            yield (
                node,
                Layer(
                    name=node.name, op=op.label, kind=kind, lower=None, upper=limit, method=obstacle.status
                ),
            )
            continue
        upper, method = norm.node_bound(node, proof.gains[node]), "rule"
        if (op.kind == "move" and upper in (0, 1)) or (isinstance(op, Affine) and op.scale is None):
            continue
        if found := proof.layerwise.norms.get(node):
            method = found.bound.method if found.bound and norm is L2 else "absolute sums"
        yield node, _layer(node.name, op.label, op.kind, observed.get(node), upper, method)


def _observed_stored(
    layer: StoredLayer, weight: Tensor, norm: Norm, proposer: Proposer, path: str
) -> float | None:
    if layer.op.startswith("conv"):
        return observed_size_free(weight, layer.geometry, proposer, path) if norm is L2 else None
    if norm is L2:
        return observed_dense(weight, proposer, path)
    top, error = absolute_sum(layer, weight, norm)
    return top * (1 - error) if layer.oriented else None


def _readings(layer: StoredLayer, upper: float | None, norm: Norm) -> Readings | None:
    """`upper` is for zero padding, for a dense layer, and for the worse of its two sides."""
    if upper is None or isinstance(layer, InnerLayer):
        return None
    if layer.in_doubt == "table":
        return Readings(option="table", best=0.0, worst=upper)
    if layer.in_doubt == "padding" and layer.geometry and norm is not LINF:
        return Readings(option="padding", best=upper, worst=under_padding(upper, layer.geometry, norm))
    if layer.op == "linear" and not layer.oriented and norm is not L2:
        weight = layer.read()
        sums = [absolute_sum(replace(layer, oriented=True), side, norm)[0] for side in (weight, weight.T)]
        return Readings(option="side", best=min(sums), worst=upper)
    return None


def stored_rows(
    layers: Sequence[StoredLayer], norm: Norm, choices: Choices, observer: Proposer | None
) -> list[Layer]:
    """Bounds that hold at every input size, unless a layer tells its own. One weight is read at a time."""

    def measure(layer: StoredLayer, own: Choices) -> Layer:
        row = alone(replace(layer, geometry=None) if layer.in_doubt == "padding" else layer, own)
        inside = layer.inside if isinstance(layer, InnerLayer) else None
        return replace(row, inside=inside, readings=_readings(layer, row.upper, norm))

    def alone(layer: StoredLayer, own: Choices) -> Layer:
        unknown = Layer(
            name=layer.name, op=layer.op, kind=layer.kind, lower=None, upper=None, method="unsupported"
        )
        if layer.obstacle:
            return unknown
        weight, lower = layer.read().to(choices.device), None
        size = layer.size if isinstance(layer, InnerLayer) and norm is L2 else None
        try:
            if size and layer.geometry:
                bound = conv_norm(weight, layer.geometry, size, own)
            else:
                bound = replay_layer(layer, weight, norm, own)
        except Unproved:
            return unknown
        if observer and size and layer.geometry:
            lower = observed_conv(weight, layer.geometry, size, observer, own.path)
        elif observer and (slope := _observed_stored(layer, weight, norm, observer, own.path)) is not None:
            lower = slope * (1 - layer.error)
        return _layer(layer.name, layer.op, layer.kind, lower, bound.upper, bound.method)

    jobs = [
        Job(math.prod(layer.shape) * min(layer.shape[:2]), partial(measure, layer, choices.at(place)))
        for place, layer in enumerate(layers)
    ]
    return run_all("Measuring layers", jobs)
