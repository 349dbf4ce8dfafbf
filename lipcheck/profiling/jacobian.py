"""The Jacobian at each sample of a stack, as products with a row for each sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipcheck.profiling.trace import Trace, as_rows, as_stacks
from lipcheck.search.norms.lanczos import noise

_ADJOINT_TOLERANCE = 1e-3
_ABOVE_ROUNDING = 100

Stretches = dict[str, tuple[Tensor, Tensor]]
"""For each layer, the length of a direction before and after it."""


class NoTangent(Exception):
    """The model's backward pass cannot itself be differentiated."""


@dataclass(frozen=True, eq=False)
class Units:
    """The map is (J - shift I) with dx / inputs and dy / outputs."""

    inputs: Tensor
    outputs: Tensor
    shift: float = 0.0


class Jacobian:
    """The model runs once. J' u is its backward pass, and J v the backward pass of that in u."""

    is_exact = True

    def __init__(self, trace: Trace, units: Units, seed: int) -> None:
        self.trace, self.units, self.seed = trace, units, seed
        self.count = len(next(iter(trace.inputs.values())))
        self.start = self.random(len(units.outputs))
        self._cotangents = as_stacks(self.start / units.outputs, trace.outputs)
        self._gradients = self._first_pass()
        self._pulled = as_rows(self._gradients)
        self.is_finite = self._pulled.isfinite().all(1) & ~as_rows(trace.outputs).isnan().any(1)

    def random(self, size: int, draw: int = 0) -> Tensor:
        """The same unit vector for every sample, so that a result does not depend on its batch."""
        row = noise((size,), self.seed + draw, self.units.inputs)
        return (row / row.norm()).expand(self.count, size)

    def adjoint(self, u: Tensor) -> Tensor:
        raw = u / self.units.outputs
        pulled = (
            self._pulled if u is self.start else as_rows(self._backward(as_stacks(raw, self.trace.outputs)))
        )
        return self.units.inputs * (pulled - self.units.shift * raw if self.units.shift else pulled)

    def tangent(self, v: Tensor) -> Tensor:
        raw = v * self.units.inputs
        pushed = self._push(raw)
        return (pushed - self.units.shift * raw if self.units.shift else pushed) / self.units.outputs

    def stretches(self, v: Tensor, order: float) -> Stretches:
        seen: Stretches = {}

        def note(name: str, before: Tensor, after: Tensor) -> None:
            seen[name] = _lengths(before, order), _lengths(after, order)

        for name, layer in self.trace.layers.items():
            layer.watch = partial(note, name)
        if self.trace.layers:
            self._push(v * self.units.inputs, watched=True)
        return {name: seen[name] for name in self.trace.layers if name in seen}

    def _backward(self, cotangents: Sequence[Tensor], *, taped: bool = False) -> Sequence[Tensor]:
        return gradients(
            list(self.trace.outputs.values()), list(self.trace.inputs.values()), cotangents, taped
        )

    def _first_pass(self) -> Sequence[Tensor]:
        try:
            return self._backward([each.requires_grad_() for each in self._cotangents], taped=True)
        except Exception as error:  # A custom backward pass can raise anything.
            raise NoTangent from error

    def _push(self, dx: Tensor, *, watched: bool = False) -> Tensor:
        """A backward pass that leaves the tape gives a wrong J v, so u' (J v) = (J' u)' v is tested."""
        try:
            pushed = as_rows(gradients(self._gradients, self._cotangents, as_stacks(dx, self.trace.inputs)))
        except Exception as error:
            raise NoTangent from error
        u = self.start / self.units.outputs
        mismatch = ((u * pushed).sum(1) - (self._pulled * dx).sum(1)).abs()
        sizes = (self._pulled * self.units.inputs).norm(dim=1) * (dx / self.units.inputs).norm(dim=1)
        if not (mismatch <= _ADJOINT_TOLERANCE * sizes)[self.is_finite & dx.isfinite().all(1)].all():
            raise NoTangent
        return pushed


class DifferencedJacobian(Jacobian):
    """J v by central differences. They only steer: a slope is the length of an exact J' u."""

    is_exact = False

    def __init__(self, trace: Trace, units: Units, seed: int) -> None:
        super().__init__(trace, units, seed)
        share = 10 * max(torch.finfo(each.dtype).eps for each in trace.inputs.values()) ** 0.6
        self._reach = share * typical_sizes(as_rows(trace.inputs)).norm(dim=1, keepdim=True)

    def _first_pass(self) -> Sequence[Tensor]:
        return self._backward(self._cotangents)

    def _push(self, dx: Tensor, *, watched: bool = False) -> Tensor:
        steps = (self._reach / dx.norm(dim=1, keepdim=True)).nan_to_num(1.0, 1.0)
        ahead, behind = (self.trace.beside((sign * steps * dx).nan_to_num(0.0, 0.0, 0.0)) for sign in (1, -1))
        for name in ahead.layers.keys() & behind.layers.keys() & self.trace.layers.keys() if watched else ():
            change = (ahead.layers[name].point - behind.layers[name].point).detach()
            self.trace.layers[name].tangent(
                change / (2 * steps).view(-1, *[1] * (change.dim() - 1)).to(change)
            )
        return (as_rows(ahead.outputs) - as_rows(behind.outputs)).nan_to_num(0.0, 0.0, 0.0) / (2 * steps)


def _lengths(stack: Tensor, order: float) -> Tensor:
    """Widened only if a square may have left the dtype's range."""
    axes = tuple(range(1, stack.dim()))
    lengths = vector_norm(stack, order, axes).double()
    return lengths if (lengths.log10().abs() < 12).all() else vector_norm(stack.double(), order, axes)


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor], taped: bool = False
) -> Sequence[Tensor]:
    """Zero where nothing connects them."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, inputs))
    ends, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(
        ends, inputs, weights, retain_graph=True, create_graph=taped, materialize_grads=True
    )


def rounding_of(trace: Trace) -> float:
    """The share of an output that a change must pass to be more than rounding."""
    return _ABOVE_ROUNDING * max(torch.finfo(each.dtype).eps for each in trace.outputs.values())


def typical_sizes(x: Tensor) -> Tensor:
    """For each entry, a length against which a step is small."""
    spread = x.square().mean(1, keepdim=True).sqrt()
    return x.abs() + 0.1 * spread.where(spread > 0, 1.0)
