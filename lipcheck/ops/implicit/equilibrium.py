"""`lipcheck.nn.Equilibrium` as an operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from lipcheck.graph import Const, Graph, Node, Shape, Value
from lipcheck.graph.box import EVERYTHING, Box
from lipcheck.nn.equilibrium import Equilibrium, contraction_of, recurrent_weight, respond
from lipcheck.ops.base import Site
from lipcheck.ops.entrywise import Activation, Add
from lipcheck.ops.implicit.looped import Looped
from lipcheck.ops.implicit.monotone import loop_gain
from lipcheck.ops.implicit.nonlinearity import Nonlinearity
from lipcheck.ops.layers import Dense
from lipcheck.rounding import Number
from lipcheck.spectral import dense_norm


@dataclass(frozen=True, eq=False)
class MonotoneEquilibrium(Looped):
    """z = act(W z + U x + b) on the last axis, where `weight` is U and W is computed from `feedback`.

    It is a loop, and `monotone` has its rule.
    As with every parametrized weight, W is what its formula gives in float64.
    """

    weight: Const
    bias: Const | None
    feedback: Const
    activation: Nonlinearity
    label = "equilibrium"

    @property
    def homogeneous(self) -> bool:
        """Whether scaling U and b by c > 0 scales z by c."""
        return self.activation.curve.homogeneous

    @cached_property
    def contraction(self) -> Tensor:
        return contraction_of(self.feedback.tensor.double().cpu())

    @cached_property
    def recurrent(self) -> Tensor:
        return (
            recurrent_weight(self.contraction)
            if self.is_trained or self.contraction.any()
            else self.contraction
        )

    def module(self) -> Equilibrium:
        """A trainable layer with copies of these weights."""
        weight = self.weight.tensor
        with torch.random.fork_rng(devices=[]):
            layer = Equilibrium(weight.shape[1], len(weight), activation=self.activation.module())
        layer.input.weight = _parameter(self.weight)
        layer.input.bias = _parameter(self.bias or Const(weight.new_zeros(len(weight))))
        layer.feedback = _parameter(self.feedback)
        return layer.eval()

    @cached_property
    def _solver(self) -> Equilibrium:
        """Only its activation and its settings are used."""
        with torch.random.fork_rng(devices=[]):
            return Equilibrium(1, 1, activation=self.activation.module())

    def shape_for(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.weight.shape[0])

    def solve(self, batch: Tensor) -> Tensor:
        drive = batch @ self.weight.tensor.to(batch).T + (self.bias.tensor.to(batch) if self.bias else 0)
        self._solver.tol = self.tolerance(batch.dtype)
        return respond(self._solver, drive, self.contraction.to(batch))

    def equation(self, shape: Shape) -> Graph:
        x, (z, fed, drive, total, image) = (
            Value("x", shape),
            (Value("z", self.shape_for(shape)) for _ in range(5)),
        )
        nodes = (
            Node("recurrent_weight", Dense(Const(self.recurrent), None), (z,), fed),
            Node("input", Dense(self.weight, self.bias), (x,), drive),
            Node("add", Add(), (fed, drive), total),
            Node("activation", Activation(self.activation.curve), (total,), image),
        )
        return Graph((z, x), nodes, (image,))

    def gains(self, site: Site) -> Sequence[Number]:
        """Where W is 0 it is a dense layer and an activation, and has their bound."""
        written = self.written(site.shape)
        assert written
        if self.feedback.tensor.any() and self.weight.tensor.any():
            assert written.dense and written.dense.drive  # A lone dense layer is written out at any size.
            return [loop_gain(written.dense, site.choices)]
        steepest = written.loop.neurons[0].slopes.hi  # A power of two, so that the product is exact.
        return [dense_norm(steepest * self.weight.tensor.double().cpu(), site.choices.at("input")).upper]

    def image(self, site: Site) -> Box:
        return self.activation.curve.values(EVERYTHING)


def with_explicit_layers(graph: Graph) -> Graph:
    """Each layer whose W is 0 as the dense layer and the activation that it then equals. Values are kept."""

    def explicit(node: Node) -> list[Node]:
        if not isinstance(op := node.op, MonotoneEquilibrium) or op.feedback.tensor.any():
            return [node]
        drive = Value(node.name, node.output.shape)
        return [
            Node(node.name, Dense(op.weight, op.bias), node.inputs, drive),
            Node(node.name, Activation(op.activation.curve), (drive,), node.output),
        ]

    nodes = tuple(new for node in graph.nodes for new in explicit(node))
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=nodes)


def _parameter(const: Const) -> nn.Parameter:
    return nn.Parameter(const.tensor.detach().clone(memory_format=torch.contiguous_format))
