"""What the operators of `FixedPoint` and `Equilibrium` share: an equation, and the rule for its loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipcheck.graph import Graph, Shape
from lipcheck.graph.constants import every_constant
from lipcheck.ops.base import Site
from lipcheck.ops.implicit.loop import Loop
from lipcheck.ops.implicit.monotone import System, absolute_reach, dense_system, system_by_frequency
from lipcheck.ops.implicit.solved import Solved

_ROUGH_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Written:
    """A loop, whose matrices are made when they are first needed."""

    loop: Loop

    @cached_property
    def by_frequency(self) -> System | None:
        return system_by_frequency(self.loop)

    @cached_property
    def dense(self) -> System | None:
        return dense_system(self.loop)

    def systems(self) -> Iterator[System]:
        """The cheaper first."""
        yield from filter(None, [self.by_frequency])
        yield from filter(None, [self.dense])

    @cached_property
    def reach(self) -> Tensor | None:
        """Bounds |dz| by |dx| entry by entry: on the last axis if it has that size, or else on all."""
        is_plain = not self.loop.readout.nodes and len(self.loop.states) == 1
        return absolute_reach(self.dense) if is_plain and not self.by_frequency and self.dense else None


class Looped(Solved):
    """The z with z = f(z, x)."""

    def equation(self, shape: Shape) -> Graph:
        """f, for an x of this shape."""
        raise NotImplementedError

    @cached_property
    def _written(self) -> dict[Shape, Written | None]:
        return {}

    def written(self, shape: Shape) -> Written | None:
        """None unless f is made of affine steps and activations of z."""
        if shape not in self._written:
            loop = Loop.of(self.equation(shape))
            self._written[shape] = Written(loop) if loop else None
        return self._written[shape]

    @cached_property
    def is_trained(self) -> bool:
        return any(const.tensor.requires_grad for const in every_constant(self))

    def solved_in(self, dtype: torch.dtype) -> torch.dtype:
        """A pass in float32 with gradients only steers a search."""
        return dtype if dtype == torch.float32 and torch.is_grad_enabled() else torch.float64

    def tolerance(self, dtype: torch.dtype) -> float | None:
        return _ROUGH_TOLERANCE if self.is_trained or dtype == torch.float32 else None

    def for_stacks(self) -> Callable[[Tensor], Tensor] | None:
        """Only the layer's own backward pass gives the gradients of its weights."""
        return self._solve_or_refuse if self.is_trained else None

    def run(self, *inputs: Tensor) -> Tensor:
        return self._solve_or_refuse(inputs[0][None])[0] if self.is_trained else super().run(*inputs)

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor | None:
        if (written := self.written(site.shape)) is None or (reach := written.reach) is None:
            return None
        return (radii[0].expand(site.shape).reshape(-1, reach.shape[1]) @ reach.T).reshape(site.output_shape)

    def pull_abs(self, site: Site, weight: Tensor) -> Sequence[Tensor] | None:
        if (written := self.written(site.shape)) is None or (reach := written.reach) is None:
            return None
        return [(weight.expand(site.output_shape).reshape(-1, len(reach)) @ reach).reshape(site.shape)]
