"""An affine graph's linear part, written out."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Graph, Node, Site, Value
from lipcheck.ops.base import Linear
from lipcheck.ops.entrywise import Add, Diagonal
from lipcheck.ops.layers import Dense

MOST_ENTRIES = 2**25
UNDERFLOW = 1e-250
"""A rounding of this exceeds whatever underflow takes from a sum of products."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """`sizes` is the same sum of products with every term made positive. It bounds `values`, whose entries
    are within `roundings` roundings of it from the true ones."""

    values: Tensor
    sizes: Tensor
    roundings: int = 0


def acts_on_rows(graph: Graph) -> bool:
    """Whether it does the same to each vector along the last axis, and to each alone."""

    def is_alike(node: Node) -> bool:
        if isinstance(node.op, Diagonal):
            return math.prod(node.op.slope.shape[:-1]) == 1
        return (
            not node.inputs
            or isinstance(node.op, Add)
            or (isinstance(node.op, Dense) and node.op.weight.tensor.dim() == 2)
        )

    leading = {value.shape[:-1] if value.shape else None for value in (*graph.inputs, *graph.outputs)}
    return len(leading) == 1 and None not in leading and all(map(is_alike, graph.nodes))


def written_out(graph: Graph, *, by_rows: bool = False) -> Matrix | None:
    """From the inputs end to end to the outputs, or for one row of each.

    None if it is not affine, or too large. It has gradients for any weights that ask for them.
    """
    if not all(isinstance(node.op, Linear) for node in graph.nodes if node.inputs):
        return None
    if by_rows and len(graph.inputs) == len(graph.outputs) == len(graph.nodes) == 1:
        (node,) = graph.nodes
        if isinstance(node.op, Dense):
            return Matrix(weight := node.op.weight.tensor.to("cpu", torch.float64), weight.abs())
    values = [*graph.inputs, *(node.output for node in graph.nodes)]
    like = {v: replace(v, shape=(*[1] * (len(v.shape) - 1), v.shape[-1])) if by_rows else v for v in values}
    count = sum(like[value].size for value in graph.outputs)
    if count * max(value.size for value in like.values()) > MOST_ENTRIES:
        return None
    roundings = sum(16 + sum(like[v].size for v in (*node.inputs, node.output)) for node in graph.nodes)
    return Matrix(
        _pulled(graph, like, count, absolute=False),
        _pulled(graph, like, count, absolute=True),
        roundings + len(values),
    )


def _pulled(graph: Graph, like: dict[Value, Value], count: int, *, absolute: bool) -> Tensor:
    """All rows at once, by one backward pass."""
    wants_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():

        def zeros(value: Value) -> Tensor:
            return torch.zeros(count, *like[value].shape, dtype=torch.float64, requires_grad=True)

        live = {value: zeros(value) for value in graph.inputs}
        for node in graph.nodes:
            op, shapes = cast(Linear, node.op), tuple(like[value].shape for value in node.inputs)
            if not node.inputs:
                live[node.output] = zeros(node.output)
                continue
            site = Site(shapes, (EVERYTHING,) * len(shapes), like[node.output].shape)
            stack = torch.vmap(partial(op.push_abs, site) if absolute else op.run_linear)(
                *map(live.get, node.inputs)
            )
            live[node.output] = stack.expand(count, *site.output_shape).clone()
        for stack in live.values() if absolute else ():
            stack.register_hook(lambda rows: rows + UNDERFLOW) if stack.requires_grad else None
        pairing = torch.cat([live[value].reshape(count, -1) for value in graph.outputs], 1).diagonal().sum()
        rows = torch.autograd.grad(
            pairing,
            [live[value] for value in graph.inputs],
            create_graph=wants_gradients,
            materialize_grads=True,
        )
    return torch.cat([each.reshape(count, -1) for each in rows], 1)
