"""Turns a graph into a plan. Each node is carried flat, carried by frequency, or left to its scalar rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from decimal import Decimal

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Node, Value
from lipcheck.graph.box import exact
from lipcheck.ops import Affine, Box, Diagonal, Linear, Weighted
from lipcheck.ops.stencil import Stencil
from lipcheck.proof.ellipsoid.joint import Joint, Seat
from lipcheck.proof.ellipsoid.pullback import (
    FLAT_OPS,
    Link,
    acts_on_channels,
    amplified,
    layer_rank,
    stencil_of,
)
from lipcheck.proof.ellipsoid.sectors import SectorGraph, UncertainSlope
from lipcheck.proof.ellipsoid.spaces import FLAT, Pitch, Space, Torus, product
from lipcheck.proof.ellipsoid.steps import Combine, Map, Plan, Pool, Project, Rescale
from lipcheck.rounding import float_above


@dataclass(frozen=True)
class Capacity:
    width: int
    """The most coordinates in the joint."""
    entries: int
    """The most entries in the joint, or in a matrix that multiplies it, over all frequencies."""
    unrolled: int
    """The most entries in a feature map, or in a batch of rows, that is followed entry by entry."""
    resolution: int = 0
    """For a bound at every size, the grid's points for each step that a filter reaches. Otherwise 0."""


def plan_for(sectors: SectorGraph, limits: Capacity, directions: Tensor | None = None) -> Plan | None:
    """None if it would only repeat the scalar rules, or if the outputs reach no flat joint to project."""
    planner = _Planner(sectors, limits)
    for node in sectors.graph.nodes:
        if node not in planner.done:
            planner.take(node)
    result = planner.finish() if directions is None else planner.project(directions)
    steps = tuple(planner.joint.steps)
    if result is None or not any(isinstance(step, Map) for step in steps):
        return None
    return Plan(sectors.graph.inputs, steps, result)


class _Planner:
    def __init__(self, sectors: SectorGraph, limits: Capacity) -> None:
        self.sectors, self.graph, self.limits = sectors, sectors.graph, limits
        self.joint = Joint(sectors.graph)
        self.done: set[Node] = set()
        self.padded = bool(limits.resolution) or any(_pads(node) for node in self.graph.nodes)

    def take(self, node: Node) -> None:
        op, joint = node.op, self.joint
        self.done.add(node)
        if not node.inputs or not all(value.size for value in (*node.inputs, node.output)):
            self._by_gains(node)
        elif isinstance(op, UncertainSlope):
            self._sector(node, op.slopes)
        elif isinstance(op, Diagonal):
            alone = node.inputs[0] not in joint.live and joint.uses[node.inputs[0]] == 1
            if alone or self._varies_by_position(node) or not self._carry(node):
                self._sector(node, op.slopes())
        elif not (self._carry(node) if isinstance(op, FLAT_OPS) else self._by_channel(node)):
            self._by_gains(node)

    def finish(self) -> Value:
        joint, outputs = self.joint, self.graph.outputs
        together = [value for value in outputs if value in joint.live]
        balls = [joint.take_ball(value) for value in outputs if value not in together]
        if together:
            balls.append(Value("outputs", ()))
            joint.enclose(together, (), balls[-1])
        result = Value("bound", ())
        joint.steps.append(Combine(tuple(balls), (Decimal(1),) * len(balls), True, result))
        return result

    def project(self, directions: Tensor) -> Value | None:
        joint, outputs = self.joint, self.graph.outputs
        if joint.space.torus or not all(value in joint.live for value in outputs):
            return None
        joint.settle(outputs)
        result = Value("bounds", (len(directions),))
        joint.steps.append(Project(directions, result))
        return result

    def _varies_by_position(self, node: Node) -> bool:
        """On a large feature map, such a scale is cheaper as a slope interval for each channel."""
        joint = self.joint
        large = node.inputs[0] in joint.live and node.output.size > self.limits.unrolled
        return large and joint.space.torus is not None and not acts_on_channels(node, joint.space)

    def _by_gains(self, node: Node) -> None:
        balls = tuple(self.joint.take_ball(self._aligned(value)) for value in node.inputs)
        gains = tuple(self.sectors.gains(node))
        self.joint.steps.append(Combine(balls, gains, node.op.orthogonal, node.output))

    def _by_channel(self, node: Node) -> bool:
        """Where the scalar rule holds in each channel, the ball keeps one free entry for each."""
        joint, x = self.joint, node.inputs[0]
        if x not in joint.live or (gain := node.op.channel_gain(x.shape, joint.rank_of(x))) is None:
            return False
        ball = joint.take_ball(self._aligned(x), joint.channels_of(x))
        joint.steps.append(Rescale(ball, exact(float_above(gain)), node.output))
        return True

    def _sector(self, node: Node, slopes: Box) -> None:
        joint, (x,) = self.joint, node.inputs
        if x not in joint.live and joint.uses[x] > 1:
            copy = Node(node.name, Affine(), (x,), replace(x))
            joint.uses[copy.output] = 1
            x = copy.output if self._carry(copy) else x
        if x in joint.live:
            masked = self.padded and joint.space.rank > 0
            joint.activate(self._aligned(x), slopes, node.output, masked=masked)
        else:
            joint.steps.append(Rescale(joint.take_ball(x), slopes.magnitude, node.output))

    def _aligned(self, x: Value) -> Value:
        """Lets the grid take x's stride. Finer tensors take strides of their own early, or are parked."""
        joint = self.joint

        def finer() -> list[Value]:
            spacing = joint.live[x].spacing
            return [v for v, place in joint.live.items() if any(map(int.__mod__, place.spacing, spacing))]

        if x in joint.live and joint.space.rank:
            for node in [node for value in finer() for node in self.graph.consumers[value]]:
                stencil = None if node in self.done else stencil_of(node, joint.space.rank)
                if stencil and math.prod(stencil.stride) > 1 and self._can_link_now(node, stencil):
                    self.done.add(node)
                    self._link_by_frequency(node, stencil)
            joint.park(finer())
        return x

    def _can_link_now(self, node: Node, stencil: Stencil) -> bool:
        space, x = self.joint.space, node.inputs[0]
        pads = any(stencil.overhang(space.size(x), space.size(node.output)))
        return (self.joint.live[x].clean or not pads) and self._fits(node, space, list(self.joint.live))

    def _carry(self, node: Node) -> bool:
        joint, size = self.joint, node.output.size
        if self.limits.resolution:
            return self._at_any_size(node)
        on_torus = joint.space.torus is not None and any(value in joint.live for value in node.inputs)
        if on_torus and self._pool(node):
            return True
        if isinstance(node.op, Weighted):
            positions = size // node.output.shape[node.op.channel_axis]
            if positions > 1 and size > self.limits.unrolled:
                return self._by_frequency(node)
        elif on_torus or (size > self.limits.unrolled and joint.rank_of(node.output)):
            return self._by_frequency(node) or self._flat(node)
        return self._flat(node) or self._by_frequency(node)

    def _at_any_size(self, node: Node) -> bool:
        """With a mask before every filter, the proof's condition is convex in the symbols, for fixed D.

        Each mask and activation has 0 among its slopes, so its term is convex in its input, which is affine
        in one symbol. The condition then passes from the grid to every frequency, and so to every size.
        """
        if any(len(value.shape) > 2 for value in (*node.inputs, node.output)):
            return layer_rank(node) != 0 and self._by_frequency(node)
        self.joint.park_all_but([] if self.joint.space.torus else list(self.joint.live))
        return self._flat(node)

    def _covering(self, rank: int) -> tuple[Pitch, Pitch]:
        """How far any filter reaches along each axis, and the points of a grid that covers such filters."""
        convolutions = [node for node in self.graph.nodes if layer_rank(node)]
        offsets = [stencil.offsets for node in convolutions if (stencil := stencil_of(node, rank))]
        reach = torch.cat([torch.zeros(1, rank, dtype=torch.long), *offsets]).abs().amax(0).tolist()
        return tuple(reach), tuple(max(1, self.limits.resolution * far) for far in reach)

    def _positions(self, space: Space, value: Value) -> int:
        return space.fibre_count if self.limits.resolution else math.prod(space.size(value))

    def _width_after(self, nodes: list[Node], others: list[Value], space: Space) -> int:
        """The width of the joint if it held `others` and the results of `nodes`."""
        read = [value for node in nodes for value in node.inputs]
        values = {*others, *read, *(node.output for node in nodes)}
        return sum(space.width(value) for value in values if self.joint.uses[value] > read.count(value))

    def _fits(self, node: Node, space: Space, others: list[Value]) -> bool:
        def entries(width: int, value: Value) -> int:
            return width**2 * self._positions(space, value)

        width = self._width_after([node], others, space)
        before = sum(map(space.width, set(node.inputs)))
        finest = max((node.output, *others), key=lambda value: math.prod(space.size(value)))
        coarsest = node.output if stencil_of(node, space.rank) else finest
        largest = max(entries(width, coarsest), entries(before, node.inputs[0]))
        return max(width, before) <= self.limits.width and largest <= self.limits.entries

    def _funnel(self, node: Node) -> list[Node] | None:
        """The node, and whichever others must run with it so that no wide tensor is left in the joint."""
        nodes, wide = [node], [v for v in (*node.inputs, node.output) if v.size > self.limits.width]
        for value in wide:
            readers = [n for n in self.graph.consumers[value] if n not in self.done and n is not node]
            simple = all(isinstance(n.op, FLAT_OPS) and len(n.inputs) == 1 for n in readers)
            if (
                value in self.graph.outputs
                or not simple
                or len(nodes) + len(readers) > budget.ELLIPSOID_LONGEST_FUNNEL
            ):
                return None
            nodes += [reader for reader in readers if reader not in nodes]
            wide += [reader.output for reader in readers if reader.output.size > self.limits.width]
        unrollable = all(n.output.size <= self.limits.unrolled or not _slides(n) for n in nodes)
        return nodes if unrollable and all(n.output.size for n in nodes) else None

    def _flat(self, node: Node) -> bool:
        joint, nodes = self.joint, self._funnel(node)
        if nodes is None:
            return False
        largest = max(value.size for each in nodes for value in (*each.inputs, each.output))
        width = self._width_after(nodes, [], FLAT)
        if width > self.limits.width or 4 * width * largest > self.limits.entries:
            return False
        wide = largest > self.limits.width
        if joint.space.torus:
            self._leave_torus(node)
        elif wide or self._width_after(nodes, list(joint.live), FLAT) > self.limits.width:
            joint.park_all_but(node.inputs)
        for each in nodes:
            if not wide:
                self._unmix(each)
            for value in each.inputs:
                if value not in joint.live:
                    joint.admit(value, Seat())
            self.done.add(each)
            joint.link(Link(each), Seat(mixed=self._mixes(each)))
        if wide:
            joint.settle()
        return True

    def _mixes(self, node: Node) -> bool:
        return isinstance(node.op, Weighted) or any(self.joint.live[value].mixed for value in node.inputs)

    def _unmix(self, node: Node) -> None:
        """The rounding margin follows |A| |B|, which outgrows A B, so weights are applied one by one."""
        place = self.joint.live.get(node.inputs[0])
        if isinstance(node.op, Weighted) and place and place.mixed:
            self.joint.settle()

    def _leave_torus(self, node: Node) -> None:
        """Keeps one input of the node, whose entries become flat coordinates in the next map."""
        joint, space = self.joint, self.joint.space
        single = space.torus and space.rank and math.prod(space.torus.batch) == 1
        joint.park_all_but([value for value in node.inputs if value in joint.live and single][:1])
        if joint.live:
            joint.settle()
            joint.leaving, joint.space, joint.live = joint.space, FLAT, dict.fromkeys(joint.live, Seat())

    def _pool(self, node: Node) -> bool:
        """A sum or mean over all positions needs no matrix."""
        joint, space, op, x = self.joint, self.joint.space, node.op, node.inputs[0]
        if not isinstance(op, Linear) or not space.rank or joint.uses[x] > 1:
            return False
        divisor = op.divisor(x.shape, set(range(len(x.shape) - space.rank, len(x.shape))))
        if divisor is None or node.output.size != space.width(x):
            return False
        joint.park_all_but([x])
        joint.settle()
        joint.steps.append(Pool(joint.space, space.size(x), divisor))
        joint.use(x)
        joint.space, joint.held, joint.live = FLAT, [node.output], {node.output: Seat()}
        return True

    def _by_frequency(self, node: Node) -> bool:
        joint, x = self.joint, node.inputs[0]
        known = [value for value in node.inputs if value in joint.live]
        if (rank := layer_rank(node)) is None:
            rank = joint.rank_of(known[0] if known else x)
        rank = len(x.shape) - 2 if self.limits.resolution else rank
        if len(x.shape) <= rank:
            return False
        fresh = Space(Torus(x.shape[: -rank - 1], (1,) * rank, (1,) * rank), (1,) * rank)
        stencil = stencil_of(node, rank)
        if self.limits.resolution:
            reach, points = self._covering(rank)
            fresh = Space(Torus(x.shape[: -rank - 1], points, fresh.pitch, covering=True), fresh.pitch)
            stencil = stencil and amplified(stencil, reach, points)
        if not (stencil or acts_on_channels(node, fresh)) or not self._fits(node, fresh, []):
            return False
        peers = self._peers(x, fresh)
        if not peers or len({joint.live[value].spacing for value in known}) > 1:
            joint.park_all_but([])
        elif not self._fits(node, fresh, list(joint.live)):
            joint.park_all_but(node.inputs)
        if not joint.live:
            joint.space = fresh
        peers = [value for value in (*known, *peers) if value in joint.live]
        spacing = joint.live[peers[0]].spacing if peers else fresh.pitch
        for value in node.inputs:
            if value not in joint.live:
                joint.admit(value, Seat(spacing))
        self._unmix(node)
        self._link_by_frequency(node, stencil)
        return True

    def _peers(self, x: Value, like: Space) -> list[Value]:
        """The tensors of x's size in the joint, if that is on a torus of the same kind."""
        space = self.joint.space
        if (
            not space.torus
            or not like.torus
            or (space.rank, space.torus.batch) != (like.rank, like.torus.batch)
        ):
            return []
        return [value for value in self.joint.live if space.size(value) == space.size(x)]

    def _link_by_frequency(self, node: Node, stencil: Stencil | None) -> None:
        joint, x = self.joint, node.inputs[0]
        if stencil is None:
            clean = all(joint.live[value].clean for value in node.inputs)
            joint.link(Link(node), Seat(joint.live[x].spacing, clean, self._mixes(node)))
            return
        overhang = stencil.overhang(joint.space.size(x), joint.space.size(node.output))
        if (any(overhang) or (self.limits.resolution and stencil.offsets.any())) and not joint.live[x].clean:
            uses, joint.uses[x] = joint.uses[x], 1
            joint.activate(x, Box.of(1.0, 1.0), x, masked=True)
            joint.uses[x] = uses
        place = joint.live[x]
        joint.make_room(x, place.spacing, overhang)
        pointwise = not stencil.offsets.any() and joint.space.size(x) == joint.space.size(node.output)
        clean = place.clean and pointwise and math.prod(stencil.stride) == 1
        link = Link(node, stencil, place.spacing)
        joint.link(link, Seat(product(place.spacing, stencil.stride), clean, self._mixes(node)))


def _slides(node: Node) -> bool:
    """Whether the node applies one weight at many positions."""
    return isinstance(node.op, Weighted) and node.output.size > node.output.shape[node.op.channel_axis]


def _pads(node: Node) -> bool:
    if not node.inputs:
        return False
    before, after = node.inputs[0].shape[2:], node.output.shape[2:]
    stencil = stencil_of(node, len(before))
    return stencil is not None and any(stencil.overhang(before, after))
