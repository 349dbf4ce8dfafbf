"""Puts explicit nodes in the place of each loop for which there is a multiplier."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from lipcheck.graph import Choices, Graph, Node, Unproved
from lipcheck.graph.choices import entry
from lipcheck.ops.implicit.loop import Loop
from lipcheck.ops.implicit.looped import Looped
from lipcheck.ops.implicit.monotone import System, checked_multiplier
from lipcheck.ops.implicit.scattering import (
    Scattering,
    can_scatter,
    dense_scattering,
    diagonal_scattering,
    scattered,
)

Scatter = Callable[[Graph, Node, System, Choices], Scattering]


@dataclass(frozen=True, eq=False)
class JointMultiplier:
    """Asks for the `multiplier` of a dense loop that suits the graph around it."""

    graph: Graph
    node: Node
    system: System


def scatterable(node: Node) -> Iterator[tuple[int, Loop, System]]:
    """Each with its place among the node's systems."""
    written = node.op.written(node.inputs[0].shape) if isinstance(node.op, Looped) else None
    for place, system in enumerate(written.systems()) if written else ():
        if written and can_scatter(written.loop, system):
            yield place, written.loop, system


def proved_scattering(graph: Graph, node: Node, system: System, choices: Choices) -> Scattering:
    """Raises Unproved."""
    if system.axis == 1:
        return diagonal_scattering(system, *checked_multiplier(system, choices))
    multiplier = entry(choices.ask(JointMultiplier(graph, node, system)), "multiplier", (len(system.lo),))
    return dense_scattering(system, multiplier)


def with_loops_scattered(graph: Graph, choices: Choices, scatter: Scatter) -> Graph:
    def explicit(place: int, node: Node) -> list[Node]:
        for number, loop, system in scatterable(node):
            with suppress(Unproved):
                return scattered(
                    node, loop, system.axis, scatter(graph, node, system, choices.at(place, number))
                )
        return [node]

    nodes = tuple(new for place, node in enumerate(graph.nodes) for new in explicit(place, node))
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=nodes)
