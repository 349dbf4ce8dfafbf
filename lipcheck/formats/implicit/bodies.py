"""Writes the plain ONNX nodes that take the place of one layer, in the opset of the model round them."""

from __future__ import annotations

from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from lipcheck.formats.onnx.tensors import to_array
from lipcheck.ops.implicit import Nonlinearity

_PLAIN = {
    "relu": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softsign": "Softsign",
    "identity": "Identity",
}


class NodeWriter:
    """Each method returns the name of the tensor that it made. `taken` gains those names."""

    def __init__(self, layer: str, dtype: int, opset: int, taken: set[str]) -> None:
        self.layer, self.dtype, self.opset, self._taken = layer, dtype, opset, taken
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name = f"_{name}"
        self._taken.add(name)
        return name

    def weight(self, role: str, tensor: Tensor) -> str:
        name = self.fresh(f"{self.layer}.{role}")
        self.weights.append(numpy_helper.from_array(to_array(tensor.detach().contiguous(), self.dtype), name))
        return name

    def node(self, op: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        own = self.fresh(f"{self.layer}/{op}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(op, inputs, [output or own], name or own, **attributes))
        return output or own

    def broadcast(self, op: str, x: str, constant: str) -> str:
        return self.node(op, x, constant, broadcast=1 if self.opset < 7 else None)

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.broadcast("Mul", x, self._scalar(factor))

    def _scalar(self, value: float) -> str:
        return self.weight(f"scalar_{len(self.weights)}", torch.tensor(value, dtype=torch.float64))

    def activate(self, activation: Nonlinearity, y: str) -> str:
        match activation.name, activation.settings:
            case "leaky_relu", (slope,):
                return self.node("LeakyRelu", y, alpha=slope)
            case "elu", (alpha,):
                return self.node("Elu", y, alpha=alpha)
            case "softplus", (beta,):
                return self.times(self.node("Softplus", self.times(y, beta)), 1 / beta)
            case "relu6", _:
                return self._clip(y, 0.0, 6.0)
            case "hardtanh", (low, high):
                return self._clip(y, low, high)
        return self.node(_PLAIN[activation.name], y)

    def _clip(self, y: str, low: float, high: float) -> str:
        if self.opset < 11:
            return self.node("Clip", y, min=low, max=high)
        return self.node("Clip", y, self._scalar(low), self._scalar(high))

    def reflect(self, activation: Nonlinearity, y: str) -> str:
        """2 act(y) - y, as one operator where ONNX has one, since that is bounded more tightly."""
        match activation.name, activation.settings:
            case "relu", _:
                return self.node("Abs", y)
            case "leaky_relu", (slope,):
                return self.node("LeakyRelu", y, alpha=2 * slope - 1)
            case "identity", _:
                return y
        return self.node("Sub", self.times(self.activate(activation, y), 2), y)
