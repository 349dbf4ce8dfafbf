"""Lists and replaces the constants that operators hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from lipcheck.graph.op import Op
from lipcheck.graph.structure import Const, Graph

Constants = Mapping[Const, Const]
"""What has taken the place of some of a graph's constants."""

AnyOp = TypeVar("AnyOp", bound=Op)


def constants_of(op: Op) -> Iterator[tuple[str, Const]]:
    """Each constant of an operator, with the name of its field."""
    for name, const in vars(op).items():
        if isinstance(const, Const):
            yield name, const


def uses_in(op: Op) -> Iterator[tuple[Op, str, Const]]:
    """Each constant with its operator and its role, those of the graph that the operator holds included."""
    yield from ((op, role, const) for role, const in constants_of(op))
    for node in getattr(op, op.nested).nodes if op.nested else ():
        yield from uses_in(node.op)


def every_constant(op: Op) -> Iterator[Const]:
    return (const for _, _, const in uses_in(op))


def op_with(op: AnyOp, constants: Constants) -> AnyOp:
    fields: dict[str, Const | Graph] = {
        role: constants[const] for role, const in constants_of(op) if const in constants
    }
    if op.nested and any(const in constants for const in every_constant(op)):
        fields[op.nested] = graph_with(getattr(op, op.nested), constants)
    return replace(op, **fields) if fields else op  # type: ignore[type-var]


def graph_with(graph: Graph, constants: Constants) -> Graph:
    return replace(graph, nodes=tuple(replace(node, op=op_with(node.op, constants)) for node in graph.nodes))


def constants_in(graph: Graph) -> Iterator[Const]:
    return (const for node in graph.nodes for const in every_constant(node.op))
