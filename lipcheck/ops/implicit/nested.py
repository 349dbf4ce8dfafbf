"""Operators that hold their f as a graph, and that of `lipcheck.nn.NeuralODE`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count

import torch
from torch import Tensor, nn

from lipcheck.graph import Graph, run_batch
from lipcheck.nn.ode import NeuralODE
from lipcheck.ops.base import NoBound, Site
from lipcheck.ops.implicit.expansion import bounded_apart, expansion_rate
from lipcheck.ops.implicit.held_time import at_one_time
from lipcheck.ops.implicit.patience import allow
from lipcheck.ops.implicit.solved import Solved
from lipcheck.rounding import Number, exp, times

_LARGEST_EXPONENT = Decimal(10**15)
_COARSE_STEPS = 12


class Stacked(nn.Module):
    """A graph that takes inputs stacked along a new first axis."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.calls = graph, count(1)

    def forward(self, *batches: Tensor) -> Tensor:
        allow(next(self.calls))
        return run_batch(self.graph, batches)[0]


class _StackedField(Stacked):
    def forward(self, t: Tensor, z: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(*(z, t.expand(len(z)))[: len(self.graph.inputs)])


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, as a function of its input at `varying` alone, wherever the others are held."""

    graph: Graph
    varying: int


class Nested(Solved):
    """Whoever walks the graph bounds these `bodies` first, and puts the results in `Site.body_bounds`."""

    f: Graph
    nested = "f"

    @property
    def bodies(self) -> Mapping[object, Body]:
        raise NotImplementedError


def body_bound(bounds: Mapping[object, Decimal | NoBound], key: object) -> Decimal:
    if isinstance(bound := bounds[key], NoBound):
        raise bound
    return bound


@dataclass(frozen=True, eq=False)
class OdeSolution(Nested):
    """z(t1) for dz/dt = f. If dz' df <= mu |dz|^2 everywhere, |dz(t)| <= exp(mu t) |dz(0)| for t >= 0.

    The graph takes z, and then the time if it uses that: mu is then proved for every time. Running backwards
    is running -f forwards.
    """

    f: Graph
    t1: float
    resolution: float = NeuralODE.resolution
    label = "neural_ode"
    precision = 1e-6

    def run(self, *inputs: Tensor) -> Tensor:
        """Gradients only steer searches, so they use fixed Runge-Kutta steps, which no kink can slow."""
        if not torch.is_grad_enabled():
            return super().run(*inputs)
        (z,), step = inputs, self.t1 / _COARSE_STEPS

        def rate(time: float, z: Tensor) -> Tensor:
            return self.f.run(*(z, z.new_full((), time))[: len(self.f.inputs)])[0]

        for done in range(_COARSE_STEPS):
            rates = [rate(done * step, z)]
            for share in (0.5, 0.5, 1.0):
                rates.append(rate((done + share) * step, z + share * step * rates[-1]))
            z = z + step / 6 * (rates[0] + 2 * rates[1] + 2 * rates[2] + rates[3])
        return z

    def run_error(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """The integrator's tolerance is absolute as well as relative."""
        return super().run_error(output) + self.precision

    def solve(self, batch: Tensor) -> Tensor:
        field = _StackedField(self.f)
        return NeuralODE(field, t1=self.t1, tol=self.precision / 1000, resolution=self.resolution)(batch)

    @property
    def bodies(self) -> Mapping[object, Body]:
        f = at_one_time(self.f)
        return {value: Body(f.ending_at([value]), 0) for value in bounded_apart(self.f)}

    def gains(self, site: Site) -> Sequence[Number]:
        if not self.t1:
            return [1.0]
        bounds = {value: body_bound(site.body_bounds, value) for value in bounded_apart(self.f)}
        exponent = times(expansion_rate(self.f, 1 if self.t1 > 0 else -1, bounds, site.choices), abs(self.t1))
        if exponent > _LARGEST_EXPONENT:
            raise NoBound("unsupported", f"its bound, exp({exponent:.3e}), is too large to hold")
        return [exp(max(exponent, -_LARGEST_EXPONENT))]
