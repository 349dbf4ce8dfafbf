"""Whether a graph's outputs are the model's, and are numbers, on the whole region.

A range alone does not show that: a last tanh bounds a NaN, and the trace of one branch of an `if`.
"""

from lipcheck.graph import Choices, NoBound, Node
from lipcheck.ops import Activation, Linear, MatMul, Mul, Sum
from lipcheck.ops.decisions import Comparison, Ranking, Selection
from lipcheck.proof.masks import adds_infinity
from lipcheck.proof.problem import Problem
from lipcheck.proof.ranges import Ranges
from lipcheck.proof.replay import bound_layers

_TOTAL = Linear | Mul | MatMul | Comparison | Selection | Ranking


def require_defined(problem: Problem, ranges: Ranges, choices: Choices) -> None:
    """An operator with a gain is defined, and so are a few without one. Raises NoBound."""
    nodes = problem.graph.nodes
    solved = bound_layers(problem, choices) if any(node.op.kind == "implicit" for node in nodes) else None
    for place, node in enumerate(nodes):
        try:
            if adds_infinity(node):
                raise NoBound("unsupported", "it adds a constant that is not finite")
            if isinstance(node.op, Sum) and node.op.mean and node.output.size and not node.inputs[0].size:
                raise NoBound("unsupported", "it is the mean of no entries")
            if solved and node.op.kind == "implicit":
                solved.gains(node)
            elif isinstance(node.op, Activation):
                node.op.slopes(ranges.site(node))
            elif not (isinstance(node.op, _TOTAL) or node.op.kind == "recurrent"):
                node.op.gains(ranges.site(node, choices.at("nodes", place)))
        except NoBound as obstacle:
            raise in_the_way(node, obstacle) from None


def in_the_way(node: Node, obstacle: NoBound) -> NoBound:
    return NoBound(obstacle.status, f"{node.name} ({node.op.label}) is in the way: {obstacle.reason}")
