"""One run of a model on a stack of samples: what varies, what comes out, and the linear layers between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    subject: Subject
    samples: Stacks
    offsets: Stacks = field(default_factory=dict)
    """Added to the inputs."""
    swaps: Mapping[int, Tensor] = field(default_factory=dict)
    """By their turn, what leaves torch in place of the true values."""
    casts: list[Tensor] = field(default_factory=list)
    """The categories that were cast from real inputs. An offset must not turn them into others."""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: Stacks = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    embeddings: list[str] = field(default_factory=list)
    """The inputs that are rows of a table."""
    optional: set[str] = field(default_factory=set)
    """The inputs that only count if something depends on them."""
    left: list[Tensor] = field(default_factory=list)
    """What depends on the samples and has left torch, as by `.item()`."""
    left_tokens: list[int] = field(default_factory=list)
    plain: list[float] = field(default_factory=list)
    """The outputs that are no tensors, if something has left."""
    _calls: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(subject: Subject, samples: Stacks) -> Trace:
        return Trace(subject, samples)._run()

    def beside(self, move: Tensor | None = None, swaps: Mapping[int, Tensor] | None = None) -> Trace:
        """Another run on these samples. `move` has a row for each."""
        offsets = {} if move is None else dict(zip(self.inputs, as_stacks(move, self.inputs), strict=True))
        casts = list(self.casts) if self.embeddings else []
        return Trace(self.subject, self.samples, offsets, swaps or {}, casts)._run()

    def _run(self) -> Trace:
        self.outputs = self.subject.run(self.samples, self)
        if optional := self.optional & self.inputs.keys():
            used = _leaves_behind([*self.outputs.values(), *self.left])
            self.inputs = {
                name: x for name, x in self.inputs.items() if name not in optional or id(x) in used
            }
        return self

    def vary(self, name: str, stack: Tensor) -> Tensor:
        """Make an input of it. The model gets a copy, which it may edit."""
        offset = self.offsets.get(name := self._unique(name, "input"))
        shift = offset if offset is not None and offset.shape == stack.shape else 0
        self.inputs[name] = (stack.detach() + shift).requires_grad_()
        return self.inputs[name].clone()

    def embed(self, name: str, rows: Tensor) -> Tensor:
        varied = self.vary(name, rows)
        self.embeddings.append(next(reversed(self.inputs)))
        return varied

    def cast(self, whole: Tensor) -> Tensor:
        self._calls["cast"] += 1
        if (turn := self._calls["cast"] - 1) == len(self.casts):
            self.casts.append(whole.clone())
        return self.casts[turn].clone() if self.casts[turn].shape == whole.shape else whole

    def leave(self, tensor: Tensor) -> Tensor:
        swap = self.swaps.get(len(self.left))
        self.left.append(tensor.clone())
        return tensor.detach() if swap is None or swap.shape != tensor.shape else swap.detach().clone()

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


def _leaves_behind(ends: Iterable[Tensor]) -> set[int]:
    pending: list[Any] = [each.grad_fn for each in ends]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def as_rows(stacks: Stacks | Sequence[Tensor]) -> Tensor:
    """A float64 row for each sample, with the tensors end to end."""
    parts = stacks.values() if isinstance(stacks, Mapping) else stacks
    return torch.cat([part.detach().reshape(len(part), -1).double() for part in parts], 1)


def as_stacks(rows: Tensor, like: Stacks) -> list[Tensor]:
    parts = rows.split([stack[0].numel() for stack in like.values()], 1)
    return [part.reshape(stack.shape).to(stack) for part, stack in zip(parts, like.values(), strict=True)]
