"""`lipcheck.nn.FixedPoint` as an operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from torch import Tensor

from lipcheck.graph import Choices, Graph, Shape, Unproved
from lipcheck.nn.fixed_point import FixedPoint
from lipcheck.ops.base import NoBound, Site
from lipcheck.ops.implicit.looped import Looped, Written
from lipcheck.ops.implicit.monotone import System, from_drive_alone, loop_gain
from lipcheck.ops.implicit.nested import Body, Nested, Stacked, body_bound
from lipcheck.ops.implicit.patience import solver_for
from lipcheck.rounding import Number, float_above, hypot, ratio, times, total

Bounds = Mapping[object, Decimal | NoBound]


@dataclass(frozen=True, eq=False)
class FixedPointSolution(Looped, Nested):
    """z = f(z, x), by the better of two rules.

    If f has constant a < 1 in z and b in x, z is unique and |dz| <= b |dx| / (1 - a). If f is a loop,
    `monotone` bounds its activations, of which z is an affine function. A spectral radius below 1, or a
    solver that converges, proves nothing.
    """

    f: Graph
    label = "fixed_point"

    def shape_for(self, *shapes: Shape) -> Shape:
        return self.f.inputs[0].shape

    def equation(self, shape: Shape) -> Graph:
        return self.f

    def solve(self, batch: Tensor) -> Tensor:
        f, state = Stacked(self.f), self.f.inputs[0]
        solver = solver_for(state.size, is_loop=self._loop is not None)
        layer = FixedPoint(lambda z, _: f(z, batch), solver=solver, tol=self.tolerance(batch.dtype))  # type: ignore[arg-type]
        return layer(batch.new_zeros(len(batch), *state.shape))

    @property
    def _loop(self) -> Written | None:
        return self.written(self.f.inputs[1].shape)

    @property
    def bodies(self) -> Mapping[object, Body]:
        bodies: dict[object, Body] = {"z": Body(self.f, 0), "x": Body(self.f, 1)}
        if written := self._loop:
            if any(system.drive is None for system in islice(written.systems(), 1)):
                bodies["drive"] = Body(written.loop.drive, 0)
            if (readout := written.loop.readout).nodes:
                bodies |= {place: Body(readout, place) for place in range(len(readout.inputs))}
        return bodies

    def gains(self, site: Site) -> Sequence[Number]:
        bounds, found = site.body_bounds, list[Decimal]()
        if (room := _room(bounds)) is not None:
            found.append(ratio(body_bound(bounds, "x"), room))
        for system, choices in self._systems(site.choices):
            with suppress(Unproved):
                gain = times(loop_gain(system, choices), 1 if system.drive else body_bound(bounds, "drive"))
                found.append(
                    total([times(self._readout(bounds), gain), body_bound(bounds, 0) if 0 in bounds else 0])
                )
                break
        if not found:
            raise NoBound("unsupported", f"not proved well-posed: {self._why_not(bounds)}")
        return [min(found)]

    def residual_gain(self, bounds: Bounds, choices: Choices) -> Decimal:
        """An s with |z - z*| <= s |f(z) - z| for every z, and the same for f(z). Raises Unproved.

        In a loop the residual acts as a drive. `entry` bounds its way from z to the activations.
        """
        if (room := _room(bounds)) is not None:
            return ratio(1, room)
        for system, own in self._systems(choices):
            with suppress(Unproved):
                gain = loop_gain(from_drive_alone(system), own)
                return total([1, times(self._readout(bounds), gain, body_bound(bounds, "entry"))])
        raise Unproved

    def _systems(self, choices: Choices) -> Iterator[tuple[System, Choices]]:
        for place, system in enumerate(self._loop.systems() if self._loop else ()):
            yield system, choices.at("loop", place)

    def _readout(self, bounds: Bounds) -> Decimal:
        places = [key for key in bounds if isinstance(key, int) and key]
        return hypot(body_bound(bounds, place) for place in places) if places else Decimal(1)

    def _why_not(self, bounds: Bounds) -> str:
        if isinstance(rate := bounds["z"], NoBound):
            return f"f has no proved constant in z ({rate.reason})"
        why = f"f's bound in z is {float_above(rate):.5g}, which is not below 1, and "
        if self._loop is None:
            return why + "it does more to z than affine steps and activations"
        return why + (
            "no multiplier shows it to be monotone"
            if any(self._loop.systems())
            else "its loop is too large to write out"
        )


def _room(bounds: Bounds) -> Decimal | None:
    """At most 1 - a, for a contraction."""
    rate = bounds["z"]
    return None if isinstance(rate, NoBound) or not rate < 1 else total([rate, -1]).copy_negate()
