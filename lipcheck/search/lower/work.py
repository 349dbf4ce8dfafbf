"""What a search pays for running a graph, in multiplications."""

from __future__ import annotations

import torch

from lipcheck.graph import Graph, Node
from lipcheck.ops import Conv
from lipcheck.ops.implicit.nested import Contraction, OdeSolution
from lipcheck.ops.implicit.quadratic import QuadraticProgram
from lipcheck.proof.cost import multiplications

_ENTRY_COST = 30
_NODE_COST = 500_000
_CONV_COST, _UNFOLDING_COST = 50_000, 10
"""A convolution in float64 takes its samples one by one, and copies the input for each tap. 3-d is slower."""
_ITERATIONS = 100
"""Of a usual solver, for a value and its gradient."""
_ITERATION_NODES, _ITERATION_ENTRY_COST = 2, 200
"""A solver's own arithmetic in each of them."""


def pass_work(graph: Graph) -> int:
    """For each sample of a batch."""
    return sum(_work(node) + _ENTRY_COST * node.output.size for node in graph.nodes) + 1


def overhead(graph: Graph) -> int:
    """For a batch, however small."""
    return _NODE_COST * sum(map(_calls, graph.nodes))


def has_solver(graph: Graph) -> bool:
    return any(node.op.kind == "implicit" for node in graph.nodes)


def pass_dtype(graph: Graph) -> torch.dtype:
    """For passes that only steer."""
    return torch.float64 if pass_work(graph) < 1e7 or has_solver(graph) else torch.float32


def _work(node: Node) -> int:
    op, size = node.op, node.output.size
    if op.kind == "recurrent":
        return 8 * size * max(node.output.shape[-1], node.inputs[0].shape[-1])
    if isinstance(op, Conv):
        unfolded = multiplications(node) // max(1, node.output.shape[1])
        slowness = 3 if len(node.output.shape) > 4 else 1
        return multiplications(node) + slowness * (_UNFOLDING_COST * unfolded + _CONV_COST)
    if op.kind != "implicit":
        return multiplications(node)
    if isinstance(op, Contraction | OdeSolution):
        step = pass_work(op.f)
    elif isinstance(op, QuadraticProgram):
        # Each sample factors a matrix of the inequalities, in about one iteration out of ten.
        rows = 0 if op.layer.G is None else len(op.layer.G)
        step = (size + rows) ** 2 + rows**3 // 10
    else:
        step = size * node.output.shape[-1]
    return _ITERATIONS * (step + _ITERATION_ENTRY_COST * size)


def _calls(node: Node) -> int:
    op = node.op
    if op.kind == "implicit":
        inner = sum(map(_calls, op.f.nodes)) if isinstance(op, Contraction | OdeSolution) else 0
        return _ITERATIONS * (inner + _ITERATION_NODES) * (4 if isinstance(op, QuadraticProgram) else 1)
    return 10 * node.output.shape[0] if op.kind == "recurrent" and node.output.shape else 1
