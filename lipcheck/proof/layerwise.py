"""Each node's l2 gains, on the ranges of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial

from lipcheck.graph import Choices, Graph, NoBound, Node, Unproved
from lipcheck.ops import Weighted
from lipcheck.ops.implicit import Body, Nested
from lipcheck.proof.cost import multiplications
from lipcheck.proof.masks import masks_behind_nan
from lipcheck.proof.nearby import near_output
from lipcheck.proof.ranges import Ranges
from lipcheck.ranks import Job, run_all
from lipcheck.spectral import Bound

BodyBounder = Callable[[Body, Choices], Decimal]

UNPROVED = "the certificate does not prove a bound for it"


@dataclass(frozen=True, eq=False)
class ProvedNorm:
    """The proved norm of a dense or convolution layer, and the place of its free numbers."""

    bound: Bound | None
    path: str


@dataclass(frozen=True, eq=False)
class Layerwise(Ranges):
    l2: Mapping[Node, Sequence[Decimal] | NoBound]
    norms: Mapping[Node, ProvedNorm] = field(default_factory=dict)
    grouped: Layerwise | None = field(default=None, kw_only=True)
    """The same function, with each formula in one variable as one activation."""

    def gains(self, node: Node) -> Sequence[Decimal]:
        """Raises NoBound."""
        if isinstance(known := self.l2[node], NoBound):
            raise known
        return known

    def extended_to(self, graph: Graph, choices: Choices) -> Layerwise:
        """For a graph in which plain nodes stand for some of these. Shared values keep their ranges."""
        boxes, gains = dict(self.boxes), dict(self.l2)
        extended = Layerwise(graph, boxes, gains)
        for place, node in enumerate(graph.nodes):
            if node not in gains:
                site = extended.site(node, choices.at(place))
                boxes.setdefault(node.output, node.op.image(site))
                gains[node] = [Decimal(gain) for gain in node.op.gains(site)]
        return extended


def bound_nodes(ranges: Ranges, choices: Choices, bound_body: BodyBounder, *, shared: bool) -> Layerwise:
    """With `shared`, the ranks of a job divide the layers among them."""
    norms = _layer_norms(ranges, choices, shared)
    l2: dict[Node, Sequence[Decimal] | NoBound] = {}
    ranges = replace(ranges, near=(near := dict(ranges.near)))
    for place, node in enumerate(ranges.graph.nodes):
        if node not in norms:
            l2[node] = l2_gains(ranges, node, choices.at(place), bound_body)
        elif bound := norms[node].bound:
            l2[node] = [Decimal(bound.upper)]
        else:
            l2[node] = NoBound("unsupported", UNPROVED)
        if ball := near_output(node, near, l2[node]):
            near[node.output] = ball
    l2 |= dict.fromkeys(masks_behind_nan(ranges), NoBound("unsupported", "its infinity makes an output NaN"))
    return Layerwise(ranges.graph, ranges.boxes, l2, norms, near=near)


def l2_gains(
    ranges: Ranges, node: Node, choices: Choices, bound_body: BodyBounder
) -> Sequence[Decimal] | NoBound:
    site, bodies = ranges.site(node, choices), node.op.bodies if isinstance(node.op, Nested) else {}
    bounds: dict[object, Decimal | NoBound] = {}
    for place, (key, body) in enumerate(bodies.items()):
        try:
            bounds[key] = bound_body(body, choices.at("body", place))
        except NoBound as obstacle:
            bounds[key] = obstacle
    try:
        return [Decimal(gain) for gain in node.op.gains(replace(site, body_bounds=bounds))]
    except NoBound as obstacle:
        return obstacle
    except Unproved:
        return NoBound("unsupported", UNPROVED)


def _layer_norms(ranges: Ranges, choices: Choices, shared: bool) -> dict[Node, ProvedNorm]:
    """Once for each weight and input size."""

    def prove(node: Node, op: Weighted, own: Choices) -> ProvedNorm:
        try:
            return ProvedNorm(op.norm(ranges.site(node, own)), own.path)
        except Unproved:
            return ProvedNorm(None, own.path)

    jobs: dict[object, Job[ProvedNorm]] = {}
    keys = {}
    for place, node in enumerate(ranges.graph.nodes):
        if isinstance(op := node.op, Weighted):
            weight, geometry = op.weight.tensor, getattr(op, "geometry", None)
            size = node.inputs[0].shape[2:] if geometry else ()
            keys[node] = (weight.data_ptr(), weight.dtype, weight.shape, weight.stride(), geometry, size)
            cost = (multiplications(node) if geometry else math.prod(weight.shape)) * min(weight.shape[:2])
            jobs.setdefault(keys[node], Job(cost, partial(prove, node, op, choices.at(place))))
    found = run_all("Measuring layers", list(jobs.values())) if shared else [j.run() for j in jobs.values()]
    norms = dict(zip(jobs, found, strict=True))
    return {node: norms[key] for node, key in keys.items()}
