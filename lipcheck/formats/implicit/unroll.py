"""Exports each layer as a fixed number of its iterations. That is another function, with another bound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from torch.linalg import matrix_norm

from lipcheck.formats.implicit.bodies import NodeWriter
from lipcheck.formats.implicit.skeleton import Marker, Skeleton, markers_of
from lipcheck.ops.implicit import MonotoneEquilibrium

ERROR = 1e-4


def _count(layer: MonotoneEquilibrium, asked: int | None) -> int:
    """By default the fewest that are sure to shrink the first error to ERROR times itself. W = 0 has none."""
    if not layer.contraction.any():
        return 0
    return asked or math.ceil(math.log(ERROR) / math.log(matrix_norm(layer.contraction, 2)))


def write_unrolled(skeleton: Skeleton, iterations: int | None, destination: Path) -> Mapping[str, int]:
    """Returns each layer's number of iterations."""
    counts = {
        marker: _count(skeleton.layers[marker.output], iterations) for marker in markers_of(skeleton.model)
    }
    model = skeleton.expanded(lambda body, marker, layer: _iterate(body, marker, layer, counts[marker]))
    destination.write_bytes(model.SerializeToString())
    return {marker.name: count for marker, count in counts.items()}


def _iterate(body: NodeWriter, marker: Marker, layer: MonotoneEquilibrium, count: int) -> None:
    """y = C (2 act(y) - y) + (I + C)(U x + b), as in `lipcheck.nn.equilibrium.respond`, and z = act(y)."""
    weight, contraction = layer.weight.tensor.double(), layer.contraction
    y = body.node(
        "MatMul", marker.input, body.weight("U", (weight + contraction @ weight).T), name=marker.name
    )
    if layer.bias:
        bias = layer.bias.tensor.double()
        y = body.broadcast("Add", y, body.weight("b", bias + contraction @ bias))
    injection, feedback = y, body.weight("C", contraction.T)
    for _ in range(count):
        y = body.node("Add", body.node("MatMul", body.reflect(layer.activation, y), feedback), injection)
    z = body.activate(layer.activation, y)
    for alias in marker.aliases:
        z = body.node("Identity", z, output=body.fresh(alias))
    body.node("Identity", z, output=marker.output)
