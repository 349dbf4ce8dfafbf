"""Which tensors the joint ellipsoid holds as a plan is written, and the steps that change that."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lipcheck.graph import Graph, Shape, Value
from lipcheck.ops import Affine, Box, Reshape
from lipcheck.proof.ellipsoid.pullback import Link, layer_rank
from lipcheck.proof.ellipsoid.spaces import FLAT, Pitch, Space, product, quotient
from lipcheck.proof.ellipsoid.steps import Enclose, Map, PlanStep, Share
from lipcheck.rounding import error_of


@dataclass(frozen=True)
class Seat:
    """How a tensor lies in the joint."""

    spacing: Pitch = ()
    """Grid points between its entries: a stride waits until every live tensor has taken it."""
    clean: bool = True
    """Whether the torus holds zeros around its entries, as zero padding needs."""
    mixed: bool = False
    """Whether a weight matrix is waiting to be applied to it."""


class Joint:
    """Linear nodes wait in `links` until something else needs X. A tensor not in `live` is a ball."""

    def __init__(self, graph: Graph) -> None:
        self.steps: list[PlanStep] = []
        self.uses = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
        self.live: dict[Value, Seat] = {}
        self.space = FLAT
        self.leaving: Space | None = None
        self.held: list[Value] = []
        self.balls: list[Value] = []
        self.links: list[Link] = []
        self._ranks = set(map(layer_rank, graph.nodes))

    def rank_of(self, value: Value) -> int:
        """How many of its last axes look spatial."""
        if value in self.live and self.space.torus:
            return self.space.rank
        return len(value.shape) - 2 if len(value.shape) - 2 in self._ranks else 0

    def channels_of(self, value: Value) -> Shape:
        rank = self.rank_of(value)
        return (value.shape[-rank - 1], *[1] * rank) if value.shape else ()

    def use(self, value: Value) -> None:
        self.uses[value] -= 1
        if not self.uses[value]:
            self.live.pop(value, None)

    def admit(self, ball: Value, place: Seat) -> None:
        self.balls.append(ball)
        self.live[ball] = place
        self.make_room(ball, place.spacing)

    def link(self, link: Link, place: Seat) -> None:
        self.links.append(link)
        self.live[link.node.output] = place
        self.make_room(link.node.output, place.spacing)
        for value in link.node.inputs:
            self.use(value)

    def make_room(self, value: Value, spacing: Pitch, overhang: Pitch | None = None) -> None:
        if (torus := self.space.torus) and not torus.covering:
            size = self.space.size(value)
            padded = tuple(map(sum, zip(size, overhang, strict=True))) if overhang else size
            torus.extent = tuple(map(max, torus.extent, product(product(padded, spacing), self.space.pitch)))

    def settle(self, first: Sequence[Value] = ()) -> None:
        """Apply the waiting nodes. `first`, each used once more, lead the joint and are not in `live`."""
        stride = tuple(map(math.gcd, *(place.spacing for place in self.live.values()), self._no_stride()))
        for value in first:
            self.use(value)
        results = [*first, *self.live]
        if not self._is_settled(results, stride):
            parts = (tuple(self.held), tuple(self.balls), tuple(self.links), tuple(results))
            self.steps.append(Map(self.space, *parts, stride, self.leaving))
        if torus := self.space.torus:
            torus.pitch = product(self.space.pitch, stride)
            self.space = Space(torus, torus.pitch)
        self.live = {v: Seat(quotient(p.spacing, stride), p.clean) for v, p in self.live.items()}
        self.held, self.balls, self.links, self.leaving = list(self.live), [], [], None

    def _no_stride(self) -> Pitch:
        return (0,) * self.space.rank

    def _is_settled(self, results: list[Value], stride: Pitch) -> bool:
        if self.balls or self.leaving or math.prod(stride) > 1:
            return False
        ops = [link.node.op for link in self.links]
        renames = all(isinstance(op, Reshape) or (isinstance(op, Affine) and not op.scale) for op in ops)
        return (results == self.held and not ops) or (renames and len(results) == len(self.held) == 1)

    def _width(self) -> int:
        return sum(map(self.space.width, self.held))

    def activate(self, x: Value, slopes: Box, y: Value, *, masked: bool) -> None:
        """With `masked`, slope 0 is allowed too, so that y can be taken as 0 around its entries."""
        space, spacing = self.space, self.live[x].spacing
        lo, hi = -space.largest(-slopes.lo, x), space.largest(slopes.hi, x)
        if masked:
            lo, hi = lo.clamp(max=0), hi.clamp(min=0)
        centre = (lo / 2 + hi / 2).where(lo < hi, lo)
        radius = torch.maximum(hi - centre, centre - lo) * (1 + error_of(1))
        self.settle([x])
        self.held.insert(0, y)
        place = Seat(quotient(product(spacing, space.pitch), self.space.pitch), masked)
        self.live = {y: place, **self.live}
        self.steps.append(Enclose(self.space, self._width(), torch.arange(len(lo)), centre, radius))

    def enclose(self, values: Sequence[Value], shape: Shape, into: Value) -> None:
        """Use each of `values` once, to make one ball whose free entries have `shape`."""
        free = torch.arange(math.prod(shape)).reshape(shape)
        groups = torch.cat([self.space.largest(free, value) for value in values])
        self.settle(values)
        self.steps.append(Enclose(self.space, len(groups) + self._width(), groups, into=into, shape=shape))
        if not self.live:
            self.space = FLAT

    def park(self, values: Sequence[Value]) -> None:
        """Move tensors out of the joint, each to a ball with a free entry for each channel."""
        for value in sorted(values, key=lambda value: math.prod(self.live[value].spacing)):
            uses, self.uses[value] = self.uses[value], 1
            self.enclose([value], self.channels_of(value), value)
            self.uses[value] = uses

    def park_all_but(self, kept: Sequence[Value]) -> None:
        self.park([value for value in self.live if value not in kept])

    def take_ball(self, value: Value, shape: Shape = ()) -> Value:
        """Use a tensor once, as a ball that the caller may consume."""
        copy = replace(value)
        if value in self.live:
            self.enclose([value], shape, copy)
            return copy
        self.use(value)
        if not self.uses[value]:
            return value
        self.steps.append(Share(value, copy))
        return copy
