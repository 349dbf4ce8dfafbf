"""The matrices that act on something that varies, and have no dense or convolution node of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from lipcheck.errors import ModelError
from lipcheck.graph import Const, Graph, Node, Shape, StoredLayer
from lipcheck.ops.implicit import FixedPointSolution, MonotoneEquilibrium, OdeSolution, QuadraticProgram
from lipcheck.ops.layers import Conv, Weighted
from lipcheck.ops.recurrent import Recurrent
from lipcheck.ops.roots import RootOfSquares

_RECURRENT_KEY = re.compile(r"(?:(.*)\.)?weight_[ih]h(_l\d+)?(_reverse)?")


@dataclass(frozen=True, eq=False, kw_only=True)
class InnerLayer(StoredLayer):
    """It lies inside a recurrent or implicit layer, or only held inputs feed it."""

    inside: str
    """The layer that holds it. A limit on that name covers it."""
    size: Shape | None = None
    """Of the map that a convolution gets, if that is known."""


def matrix_layer(name: str, inside: str, matrix: Const) -> InnerLayer:
    sources = (matrix.source,) if matrix.source else ()
    return InnerLayer(name, "linear", matrix.shape, lambda: matrix.tensor, sources=sources, inside=inside)


def unknown_layer(name: str, obstacle: str, op: str = "linear") -> StoredLayer:
    """Stands for weights of which it is not known how they act, so that a limit on layers is unproved.

    With the op `unknown` it is listed even where the network has a bound.
    """

    def refuse() -> NoReturn:
        raise ModelError(obstacle)

    return StoredLayer(name, op, (1, 1), refuse, obstacle=obstacle)


def as_inner(layer: StoredLayer, **changes: Any) -> InnerLayer:
    fields: dict[str, Any] = {"inside": layer.name, **vars(layer), **changes}
    return InnerLayer(**fields)


def recurrent_layer(name: str, role: str, matrix: Const) -> InnerLayer:
    """A matrix of the recurrent layer `name`, under its key in a state dict where that is known."""
    if key := _RECURRENT_KEY.fullmatch(matrix.source or ""):
        return matrix_layer(key[0], key[1] or name, matrix)
    return matrix_layer(f"{name}.{role}", name, matrix)


def inner_layers(graph: Graph) -> dict[StoredLayer, Node]:
    """Those inside the graph's nodes, each with its node."""
    seen = Distinct()
    return {new: node for node in graph.nodes for layer in _inside(node) if (new := seen.take(layer))}


class Distinct:
    """A cell that runs at every step counts once. Layers that only share a name are numbered."""

    def __init__(self) -> None:
        self._named: dict[str, list[StoredLayer]] = {}

    def take(self, layer: StoredLayer) -> StoredLayer | None:
        earlier = self._named.setdefault(layer.name, [])
        if any(_is_same(layer, each) for each in earlier):
            return None
        earlier.append(layer)
        return layer if len(earlier) == 1 else replace(layer, name=f"{layer.name}#{len(earlier)}")


def _is_same(a: StoredLayer, b: StoredLayer) -> bool:
    if a.obstacle or b.obstacle:
        return a.obstacle == b.obstacle
    places = [(each.geometry, getattr(each, "size", None)) for each in (a, b)]
    return places[0] == places[1] and a.read().equal(b.read())


def _inside(node: Node) -> Iterator[InnerLayer]:
    op, name = node.op, node.name
    if isinstance(op, Recurrent):
        yield recurrent_layer(name, "weight_ih", op.input_weight)
        yield recurrent_layer(name, "weight_hh", op.hidden_weight)
    elif isinstance(op, MonotoneEquilibrium):
        yield matrix_layer(f"{name}.input", name, op.weight)
        yield matrix_layer(f"{name}.recurrent_weight", name, Const(op.recurrent))
    elif isinstance(op, QuadraticProgram):
        matrices = {role: getattr(op.layer, role) for role in "QAG"}
        for role, matrix in matrices.items():
            if matrix is not None and matrix.numel():
                yield matrix_layer(f"{name}.{role}", name, Const(matrix.detach().cpu()))
    elif isinstance(op, FixedPointSolution | OdeSolution):
        for layer in every_layer(op.f):
            yield as_inner(layer, name=f"{name}.{layer.name}", inside=name)


def every_layer(graph: Graph) -> Iterator[StoredLayer]:
    for node in graph.nodes:
        if isinstance(op := node.op, Weighted):
            layer = matrix_layer(node.name, node.name, op.weight)
            bias = (op.bias.source,) if op.bias and op.bias.source and layer.sources else ()
            layer = replace(layer, op=op.label, sources=layer.sources + bias)
            if isinstance(op, Conv):
                layer = replace(layer, geometry=op.geometry, size=node.inputs[0].shape[2:])
            yield layer
        elif isinstance(op, RootOfSquares):
            yield from op.layers
    yield from inner_layers(graph)
    yield from graph.unplaced
