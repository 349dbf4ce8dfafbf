"""Rewrites a graph as a network of affine maps and functions of one variable."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lipcheck.graph import Box, Graph, Node, Shape, Site, Value
from lipcheck.ops import (
    Activation,
    Add,
    Constant,
    Copying,
    Dense,
    Diagonal,
    Extremum,
    Linear,
    MaxPool,
    Mul,
    Reshape,
    activations,
)
from lipcheck.proof.cost import multiplications
from lipcheck.proof.floats.rules import Roundoff
from lipcheck.proof.linear.matrices import IDENTITY, Matrix, dense, diagonal, gather, operator
from lipcheck.proof.linear.network import Map, Network, Nonlinearity
from lipcheck.proof.linear.outlines import function

_MOST_PRODUCTS, _MOST_ENTRIES = 50_000_000, 500_000
_SQUARE = activations.power(2)


def is_affordable(graph: Graph) -> bool:
    sizes = [value.size for value in (*graph.inputs, *(node.output for node in graph.nodes))]
    small = sum(sizes) <= _MOST_ENTRIES and sum(map(multiplications, graph.nodes)) <= _MOST_PRODUCTS
    return small and bool(graph.inputs) and min(sizes) > 0


def lowered(graph: Graph, device: str, roundoff: Roundoff | None = None) -> Network:
    """With `roundoff`, the network stands for every run of the graph in floats."""
    network = Network([sum(value.size for value in graph.inputs)], device)
    for value, part in zip(graph.inputs, network.parts(graph.inputs), strict=True):
        network.variables[value] = network.linear([(part, 0)], value.size) if len(graph.inputs) > 1 else 0
    for node in graph.nodes:
        _lower(network, node)
        if roundoff and not roundoff.is_exact(node):
            _allow_for(roundoff, network, node)
    if roundoff:
        network.roundoff[0] = lambda ranges: roundoff.of_input(Box(*ranges[0]).magnitude)
    return network


def _allow_for(roundoff: Roundoff, network: Network, node: Node) -> None:
    output, variables = node.output, network.variables
    if variables[output] in map(variables.get, node.inputs):
        variables[output] = network.linear([(IDENTITY, variables[output])], output.size)

    def allowance(ranges: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        def box_of(value: Value) -> Box:
            return Box(*(end.cpu().reshape(-1, *value.shape) for end in ranges[variables[value]]))

        lost = roundoff.whole(node, box_of, box_of(output).magnitude).nan_to_num(math.inf, math.inf)
        return lost.reshape(-1, output.size).to(network.device)

    network.roundoff[variables[output]] = allowance


def _lower(network: Network, node: Node) -> None:
    op, shape = node.op, node.output.shape
    site = Site(tuple(value.shape for value in node.inputs), (Box.of(0.0, 0.0),) * len(node.inputs), shape)
    sources = [network.variables[value] for value in node.inputs]
    alike = all(value.shape == shape for value in node.inputs)
    if isinstance(op, Reshape):
        result = sources[0]
    elif isinstance(op, Linear | Constant) and (step := _affine(network, node, site, sources)):
        result = network.add(step, node.output.size)
    elif isinstance(op, Activation):
        result = network.add(Nonlinearity(function(op.curve, shape), sources[0]), node.output.size)
    elif isinstance(op, Extremum) and alike:
        result = _extremum(network, *sources, sign=1.0 if op.label == "max" else -1.0)
    elif isinstance(op, Mul) and alike:
        result = _product(network, *sources)
    elif isinstance(op, MaxPool):
        result = _max_pool(network, op, sources[0], site.shape)
    else:
        network.opaque.append(node)
        result = network.add(None, node.output.size)
    network.variables[node.output] = result


def _affine(network: Network, node: Node, site: Site, sources: Sequence[int]) -> Map | None:
    """The site's boxes hold only 0, so the image is the constant term."""
    at_zero = node.op.image(site)
    if not at_zero.is_finite:
        return None
    bias, doubt = (each.reshape(1, -1).to(network.device) for each in at_zero.centred(node.output.shape))
    terms = [(_matrix(network, node, site, place), source) for place, source in enumerate(sources)]
    return Map(terms, bias, doubt)


def _matrix(network: Network, node: Node, site: Site, place: int) -> Matrix:
    op, source, target, device = node.op, node.inputs[place], node.output, network.device
    assert isinstance(op, Linear)
    if isinstance(op, Dense) and op.weight.shape == (target.size, source.size):
        return dense(op.weight.tensor.to(device, torch.float64))
    if isinstance(op, Add) and source.shape == target.shape:
        return network.scaling(-1.0, target.size) if op.subtract and place else IDENTITY
    if isinstance(op, Diagonal) and source.shape == target.shape:
        slopes = op.slope.expand(target.shape).flatten()
        return IDENTITY if (slopes == 1).all() else diagonal(slopes.to(device))
    if isinstance(op, Copying) and len(node.inputs) == 1 and (index := op.index(source.shape)).min() >= 0:
        return gather(index.flatten().to(device), source.size)

    def alone(fn: Callable[..., Tensor], x: Tensor) -> Tensor:
        return fn(*(x if i == place else x.new_zeros(shape) for i, shape in enumerate(site.shapes)))

    run, run_abs = partial(alone, op.run_linear), partial(alone, partial(op.push_abs, site))
    return operator(run, run_abs, (source.shape, target.shape), multiplications(node), device)


def _extremum(network: Network, a: int, b: int, *, sign: float = 1.0) -> int:
    """max(a, b) = b + relu(a - b), and min(a, b) = b - relu(b - a)."""
    size = network.sizes[a]
    forth, back = network.scaling(sign, size), network.scaling(-sign, size)
    lead = network.linear([(forth, a), (back, b)], size)
    excess = network.add(Nonlinearity(function(activations.RELU, (size,)), lead), size)
    return network.linear([(IDENTITY, b), (forth, excess)], size)


def _product(network: Network, a: int, b: int) -> int:
    """4 a b = (a + b)^2 - (a - b)^2."""
    size, terms = network.sizes[a], []
    for sign in (1.0, -1.0):
        root = network.linear([(IDENTITY, a), (network.scaling(sign, size), b)], size)
        square = network.add(Nonlinearity(function(_SQUARE, (size,)), root), size)
        terms.append((network.scaling(sign / 4, size), square))
    return network.linear(terms, size)


def _max_pool(network: Network, op: MaxPool, source: int, shape: Shape) -> int:
    """Along each axis in turn, as a balanced tree of pairs."""
    for axis, taps in op.axes.items():
        used, size = taps.weight != 0, network.sizes[source]
        index = taps.index.where(used, taps.index.gather(1, used.byte().argmax(1, keepdim=True)))
        picks = [torch.arange(size).reshape(shape).index_select(axis, column) for column in index.T]
        rivals = [
            network.linear([(gather(p.flatten().to(network.device), size), source)], p.numel()) for p in picks
        ]
        while len(rivals) > 1:
            rivals = [*rivals[2:], _extremum(network, *rivals[:2])]
        source, shape = rivals[0], tuple(picks[0].shape)
    return source
