"""What a search pays for running a graph, in multiplications."""

from __future__ import annotations

import torch

from lipcheck import budget
from lipcheck.graph import Graph, Node
from lipcheck.ops import Conv
from lipcheck.ops.implicit import FixedPointSolution, OdeSolution
from lipcheck.ops.implicit.quadratic import QuadraticProgram
from lipcheck.proof.cost import multiplications


def pass_work(graph: Graph) -> int:
    """For each sample of a batch."""
    return sum(_work(node) + budget.RUN_ENTRY_WORK * node.output.size for node in graph.nodes) + 1


def overhead(graph: Graph) -> int:
    """For a batch, however small."""
    return budget.RUN_NODE_WORK * sum(map(_calls, graph.nodes))


def has_solver(graph: Graph) -> bool:
    return any(node.op.kind == "implicit" for node in graph.nodes)


def pass_dtype(graph: Graph) -> torch.dtype:
    """For passes that only steer."""
    return torch.float64 if pass_work(graph) < (1e9 if has_solver(graph) else 1e7) else torch.float32


def _work(node: Node) -> int:
    op, size = node.op, node.output.size
    if op.kind == "recurrent":
        return 8 * size * max(node.output.shape[-1], node.inputs[0].shape[-1])
    if isinstance(op, Conv):
        unfolded = multiplications(node) // max(1, node.output.shape[1])
        slowness = 3 if len(node.output.shape) > 4 else 1
        return multiplications(node) + slowness * (budget.UNFOLDING_WORK * unfolded + budget.RUN_CONV_WORK)
    if op.kind != "implicit":
        return multiplications(node)
    if isinstance(op, FixedPointSolution | OdeSolution):
        step = pass_work(op.f)
    elif isinstance(op, QuadraticProgram):
        # Each sample factors a matrix of the inequalities, in about one iteration out of ten.
        rows = 0 if op.layer.G is None else len(op.layer.G)
        step = (size + rows) ** 2 + rows**3 // 10
    else:
        step = size * node.output.shape[-1]
    return budget.SOLVER_ITERATIONS * (step + budget.ITERATION_ENTRY_WORK * size)


def _calls(node: Node) -> int:
    op = node.op
    if op.kind == "implicit":
        inner = sum(map(_calls, op.f.nodes)) if isinstance(op, FixedPointSolution | OdeSolution) else 0
        return (
            budget.SOLVER_ITERATIONS
            * (inner + budget.ITERATION_NODES)
            * (4 if isinstance(op, QuadraticProgram) else 1)
        )
    return 10 * node.output.shape[0] if op.kind == "recurrent" and node.output.shape else 1
