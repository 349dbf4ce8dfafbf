"""What is to be proved: the constant of which function, over which inputs, in which norm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck.graph import EVERYTHING, Box, Graph, Value
from lipcheck.graph.box import exact
from lipcheck.proof.paths import L2, Norm

if TYPE_CHECKING:
    from lipcheck.formats.polytopes import Polytopes


@dataclass(frozen=True, eq=False)
class Ball:
    """|x - centre| <= radius, with the inputs laid end to end in float64."""

    centre: Tensor
    radius: float
    norm: Norm


@dataclass(frozen=True, eq=False)
class Region:
    """A convex set of inputs: those in the boxes, and in the ball if there is one.

    An input without a box is free. The boxes lie in the ball's bounding box, so a rule may ignore the ball.
    """

    boxes: Mapping[Value, Box] = field(default_factory=dict)
    ball: Ball | None = None
    is_private: bool = False
    """It lies around a user's sample, so no place in it may be stored."""


@dataclass(frozen=True, eq=False)
class Subset:
    """The inputs of a property, where the region is only their hull. They are in the model's own units."""

    members: Polytopes
    units: Tensor
    """What one unit of each of the problem's inputs is in the model's."""
    hull: Box


@dataclass(frozen=True, eq=False)
class Problem:
    """The units, a part of the model and a multiple of the identity are already nodes of `graph`."""

    graph: Graph
    region: Region = field(default_factory=Region)
    norm: Norm = L2
    any_size: bool = False
    """Whether the bound must hold at every size of the spatial axes."""
    resized: tuple[Graph, ...] = ()
    """With `any_size`, the same function as it was read at other sizes."""
    subset: Subset | None = None
    """No proof reads it. A slope counts only between points that it `admits`."""

    def admits(self, points: Tensor) -> Tensor:
        """For each row that lies in the region, whether it is an input that was asked about."""
        if (subset := self.subset) is None:
            return torch.ones(len(points), dtype=torch.bool, device=points.device)
        inputs = (points.detach().cpu() * subset.units).clamp(subset.hull.lo, subset.hull.hi)
        return subset.members.contains(inputs).to(points.device)

    @cached_property
    def box(self) -> Box:
        """The region's boxes, with the inputs laid end to end."""
        boxes = [(self.region.boxes.get(value, EVERYTHING), value.shape) for value in self.graph.inputs]
        ends = [
            torch.stack([box.lo.expand(shape).flatten(), box.hi.expand(shape).flatten()])
            for box, shape in boxes
        ]
        return Box(*torch.cat([exact([]).expand(2, 0), *ends], 1))
