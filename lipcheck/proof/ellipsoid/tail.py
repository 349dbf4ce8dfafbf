"""An ellipsoid on the last layers alone, for a model that cannot afford one on all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal

import torch

from lipcheck.graph import Choices, Graph, Value
from lipcheck.graph.choices import entry
from lipcheck.proof.ellipsoid.bounds import ellipsoid_bound
from lipcheck.proof.layerwise import Layerwise
from lipcheck.rounding import hypot, times


@dataclass(frozen=True, eq=False)
class Tail:
    """Asks for the place of its `first` node. No answer skips the method."""

    layerwise: Layerwise


def tail_of(layerwise: Layerwise, first: int) -> Layerwise:
    """The nodes from that place on. Its inputs are all the earlier values that they or the outputs need."""
    nodes, outputs = layerwise.graph.nodes[first:], layerwise.graph.outputs
    made, read = {node.output for node in nodes}, [value for node in nodes for value in node.inputs]
    inputs = dict.fromkeys(value for value in (*read, *outputs) if value not in made)
    return replace(layerwise, graph=Graph(tuple(inputs), nodes, outputs))


def tail_bound(
    layerwise: Layerwise, so_far: Mapping[Value, Decimal], choices: Choices, known: Decimal
) -> Decimal | None:
    """|dy| <= L sqrt(sum of |dv|^2) over the tail's inputs v, and |dv| <= so_far[v] |dx|. Raises Unproved."""
    tail = tail_of(layerwise, int(entry(choices.ask(Tail(layerwise)), "first", (), torch.int64)))
    bound = ellipsoid_bound(tail, choices, known)
    return bound and times(bound, hypot(so_far[value] for value in tail.graph.inputs))
