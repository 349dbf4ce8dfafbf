"""One run of a model on a stack of samples: what varies, what comes out, and the linear layers between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from lipcheck.graph import Graph, Shape, Value

Map = Callable[[Tensor], Tensor]
Stacks = Mapping[str, Tensor]
"""Tensors by name, each with a new first axis that counts samples."""


class Subject(Protocol):
    """What is profiled. `run` tells the trace of each input and layer, and gives the outputs."""

    assumptions: list[str]
    notices: list[str]

    def run(self, samples: Stacks, trace: Trace) -> Stacks: ...


@dataclass(frozen=True, eq=False)
class LinearMap:
    """On stacks. Without an `adjoint`, autograd finds it."""

    apply: Map
    adjoint: Map | None = None


@dataclass(eq=False)
class Layer:
    """One call of y = W x + b. Autograd's own tangent pass would also multiply out the gradient of W."""

    linear: LinearMap
    point: Tensor
    image: Tensor
    watch: Callable[[Tensor, Tensor], None] | None = None

    def value(self, _: Tensor) -> Tensor:
        return self.image

    def tangent(self, dx: Tensor) -> Tensor:
        dy = self.linear.apply(dx)
        if self.watch:
            self.watch(dx, dy)
        return dy

    def adjoint(self, cotangent: Tensor) -> Tensor:
        if self.linear.adjoint:
            return self.linear.adjoint(cotangent)
        return torch.autograd.grad(self.image, self.point, cotangent, retain_graph=True)[0]


class _Transposable(torch.autograd.Function):
    """`now(x)`, whose backward pass is `back`, whose own is `forth`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, now: Map, back: Map, forth: Map) -> Tensor:
        ctx.maps = back, forth
        return now(x).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        back, forth = ctx.maps
        return _Transposable.apply(cotangent, back, forth, back), None, None, None


@dataclass(eq=False)
class Trace:
    offsets: Sequence[Tensor] = ()
    """Added to the inputs, in their order."""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: Stacks = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    _calls: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(subject: Subject, samples: Stacks, offsets: Sequence[Tensor] = ()) -> Trace:
        trace = Trace(offsets)
        trace.outputs = subject.run(samples, trace)
        return trace

    def vary(self, name: str, stack: Tensor) -> Tensor:
        """Make an input of it. The model gets a copy, which it may edit."""
        offset = self.offsets[len(self.inputs)] if len(self.inputs) < len(self.offsets) else 0
        leaf = (stack.detach() + offset).requires_grad_()
        self.inputs[self._unique(name, "input")] = leaf
        return leaf.clone()

    def through(self, name: str, stack: Tensor, affine: Map, linear: LinearMap) -> Tensor:
        if not stack.requires_grad:
            return affine(stack)
        point = stack.detach().clone().requires_grad_(not linear.adjoint)
        layer = self.layers[self._unique(name, "layer")] = Layer(linear, point, affine(point))
        return _Transposable.apply(stack, layer.value, layer.adjoint, layer.tangent)

    def _unique(self, name: str, kind: str) -> str:
        self._calls[kind + name] += 1
        return name if (call := self._calls[kind + name]) == 1 else f"{name}#{call}"

    @property
    def is_connected(self) -> bool:
        return bool(self.inputs) and any(output.requires_grad for output in self.outputs.values())

    @property
    def shapes(self) -> list[list[Shape]]:
        return [
            [tuple(stack.shape[1:]) for stack in stacks.values()] for stacks in (self.inputs, self.outputs)
        ]

    @property
    def interface(self) -> Graph:
        """Without nodes: enough to fit scales and names to."""
        inputs, outputs = (
            tuple(Value(name, tuple(stack.shape[1:])) for name, stack in stacks.items())
            for stacks in (self.inputs, self.outputs)
        )
        return Graph(inputs, (), outputs)


def as_rows(stacks: Stacks | Sequence[Tensor]) -> Tensor:
    """A float64 row for each sample, with the tensors end to end."""
    parts = stacks.values() if isinstance(stacks, Mapping) else stacks
    return torch.cat([part.detach().reshape(len(part), -1).double() for part in parts], 1)


def as_stacks(rows: Tensor, like: Stacks) -> list[Tensor]:
    parts = rows.split([stack[0].numel() for stack in like.values()], 1)
    return [part.reshape(stack.shape).to(stack) for part, stack in zip(parts, like.values(), strict=True)]
