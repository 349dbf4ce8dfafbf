"""onnxruntime's fused operators and dynamically quantised layers, spelt out in plain operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from lipcheck.formats.onnx.step import Entry, NoRule, OnnxNode
from lipcheck.formats.onnx.structure import domain_of, reads
from lipcheck.graph import Const

OPSETS = {"": 20}

_DOMAIN = "com.microsoft"
_ACTIVATIONS = {
    "Relu": (), "Sigmoid": (), "Softplus": (), "Softsign": (), "Tanh": (), "HardSwish": (),
    "Elu": ("alpha",), "LeakyRelu": ("alpha",), "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"), "Clip": ("min", "max"),
}  # fmt: skip
_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


class Expansion:
    """Plain nodes, of which the last gives the result. Each method returns the name of a tensor."""

    def __init__(self, step: OnnxNode, *attributes: str) -> None:
        if unknown := sorted(step.given.keys() - set(attributes)):
            raise NoRule(f"there is no rule for the attribute {unknown[0]} of {step.op}")
        self.step = step
        self.nodes: list[NodeProto] = []
        self.scope = {f"input {place}": entry for place, entry in enumerate(step.entries) if entry}

    def input(self, place: int) -> str:
        return f"input {place}" if f"input {place}" in self.scope else ""

    def const(self, const: Const) -> str:
        self.scope[name := f"constant {len(self.scope)}"] = Entry(const, TensorProto.FLOAT)
        return name

    def number(self, value: float) -> str:
        return self.const(Const(torch.tensor(value, dtype=torch.float64)))

    def node(self, op: str, *inputs: str, copied: Sequence[str] = (), **attributes: Any) -> str:
        node = helper.make_node(op, inputs, [f"result {len(self.nodes)}"], **attributes)
        node.attribute.extend(self.step.given[name] for name in copied if name in self.step.given)
        self.nodes.append(node)
        return node.output[0]

    def with_input(self, op: str, x: str, place: int) -> str:
        """x combined with an optional input."""
        return self.node(op, x, self.input(place)) if self.input(place) else x

    def activation(self, x: str, settings: Mapping[str, float]) -> str:
        name = self.step.choice("activation", _ACTIVATIONS)
        if settings.keys() != set(_ACTIVATIONS[name]):
            raise NoRule(f"its settings do not fit the activation {name}")
        if name == "Clip":
            return self.node(name, x, self.number(settings["min"]), self.number(settings["max"]))
        return self.node(name, x, **settings)  # type: ignore[arg-type]


def _fused_gemm(step: OnnxNode) -> Expansion:
    plain, settings = ("alpha", "beta", "transA", "transB"), ("alpha", "beta", "gamma")
    body = Expansion(step, *plain, "activation", *(f"activation_{name}" for name in settings))
    wanted = _ACTIVATIONS[step.choice("activation", _ACTIVATIONS)]
    given = {name: value for name in wanted if (value := step.attr(f"activation_{name}")) is not None}
    body.activation(body.node("Gemm", *map(body.input, range(3)), copied=plain), given)
    return body


def _fused_conv(step: OnnxNode) -> Expansion:
    body = Expansion(step, *_WINDOW, "activation", "activation_params")
    y = body.with_input("Add", body.node("Conv", *map(body.input, range(3)), copied=_WINDOW), 3)
    if "activation" in step.given:
        names = _ACTIVATIONS[step.choice("activation", _ACTIVATIONS)]
        body.activation(y, dict(zip(names, step.attr("activation_params", ()), strict=False)))
    return body


def _fused_matmul(step: OnnxNode) -> Expansion:
    """The factor goes into a constant operand, as it is part of that layer's norm."""
    body = Expansion(step, "alpha", "transA", "transB", "transBatchA", "transBatchB")
    operands = []
    for place, side in enumerate("AB"):
        order, x = list(range(len(step[place].shape))), body.input(place)
        if step.flag(f"transBatch{side}"):
            order = [*order[1:-1], *order[:1], *order[1:][-1:]]
        if step.flag(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        operands.append(x if order == sorted(order) else body.node("Transpose", x, perm=order))
    if (alpha := step.attr("alpha", 1.0)) != 1:
        place = 0 if isinstance(step[0], Const) else 1
        operands[place] = body.node("Mul", operands[place], body.number(alpha))
    body.node("MatMul", *operands)
    return body


def _gelu(step: OnnxNode) -> Expansion:
    body = Expansion(step)
    x = body.with_input("Add", body.input(0), 1)
    body.node("Gelu", x, approximate="tanh" if step.op == "FastGelu" else "none")
    return body


def _quick_gelu(step: OnnxNode) -> Expansion:
    body = Expansion(step, "alpha")
    gate = body.node("Sigmoid", body.node("Mul", body.input(0), body.number(step.attr("alpha", 1.702))))
    body.node("Mul", body.input(0), gate)
    return body


def _real_weight(body: Expansion, zero: int, scale: Tensor, *, is_kernel: bool = False) -> str:
    """Input 2 of the node, less its zero point and times its scale. Each has one entry, or one per output."""
    step = body.step
    weight, offset = step.const(1).tensor.double(), step.tensor(zero) if step.get(zero) else torch.zeros(())
    shape = (-1, *[1] * (weight.dim() - 1)) if is_kernel else (-1,)
    return body.const(Const((weight - offset.double().reshape(shape)) * scale.double().reshape(shape)))


def _centred(body: Expansion, x: str, zero: str) -> str:
    x = body.node("Cast", x, to=TensorProto.FLOAT)
    return body.node("Sub", x, body.node("Cast", zero, to=TensorProto.FLOAT)) if zero else x


def _matmul_integer_to_float(step: OnnxNode) -> Expansion:
    body = Expansion(step)
    x = body.node("Mul", _centred(body, body.input(0), body.input(4)), body.input(2))
    body.with_input("Add", body.node("MatMul", x, _real_weight(body, 5, step.tensor(3))), 6)
    return body


def _dynamic_quantize_matmul(step: OnnxNode) -> Expansion:
    body = Expansion(step)
    levels = body.node("DynamicQuantizeLinear", body.input(0))
    body.nodes[-1].output.extend(["scale", "zero"])
    x = body.node("Mul", _centred(body, levels, "zero"), "scale")
    body.with_input("Add", body.node("MatMul", x, _real_weight(body, 3, step.tensor(2))), 4)
    return body


def _quantized_layer(step: OnnxNode) -> Expansion:
    """For listing it behind an unknown shape. Nothing runs there, so only the weight is exact."""
    body, is_kernel = Expansion(step, *_WINDOW), step.op == "QLinearConv"
    weight = body.node("DequantizeLinear", *map(body.input, (3, 4, 5)), axis=0 if is_kernel else -1)
    x = body.node("Cast", body.input(0), to=TensorProto.FLOAT)
    y = body.node("Conv" if is_kernel else "MatMul", x, weight, copied=_WINDOW)
    body.node("QuantizeLinear", y, body.input(6), body.input(7))
    return body


_BODIES: dict[tuple[str, str], Callable[[OnnxNode], Expansion]] = {
    (_DOMAIN, "FusedGemm"): _fused_gemm,
    (_DOMAIN, "FusedConv"): _fused_conv,
    (_DOMAIN, "FusedMatMul"): _fused_matmul,
    (_DOMAIN, "Gelu"): _gelu,
    (_DOMAIN, "BiasGelu"): _gelu,
    (_DOMAIN, "FastGelu"): _gelu,
    (_DOMAIN, "QuickGelu"): _quick_gelu,
    (_DOMAIN, "MatMulIntegerToFloat"): _matmul_integer_to_float,
    (_DOMAIN, "DynamicQuantizeMatMul"): _dynamic_quantize_matmul,
}


class Fused:
    """Gives the plain form of a node, where it has one."""

    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        self._makers = {name: node for node in nodes for name in node.output}
        self._readers = defaultdict(list)
        for node in nodes:
            for name in reads(node):
                self._readers[name].append(node)

    def body(self, step: OnnxNode, scope: Mapping[str, Entry]) -> Expansion | None:
        if step.key in _BODIES:
            return _BODIES[step.key](step)
        if step.key in (("", "QLinearConv"), ("", "QLinearMatMul")) and not step.entry(0).sized:
            return _quantized_layer(step)
        is_integer_layer = step.key in (("", "MatMulInteger"), ("", "ConvInteger"))
        operands = [entry for entry in step.entries[:2] if entry and entry.values]
        # Integers that the user supplies are measured as they are. Those that the model makes have a scale.
        if is_integer_layer and len(operands) == 1 and operands[0].origin:
            return self._with_scale(step, self._weight_scale(step, scope))
        return None

    def _with_scale(self, step: OnnxNode, scale: Tensor) -> Expansion:
        """The layer with its real weight. The node's own result lacks the scale, so that is divided out."""
        body, is_kernel = Expansion(step, *_WINDOW), step.op == "ConvInteger"
        x = _centred(body, body.input(0), body.input(2))
        weight = _real_weight(body, 3, scale, is_kernel=is_kernel)
        y = body.node("Conv" if is_kernel else "MatMul", x, weight, copied=_WINDOW)
        body.node("Div", y, body.const(Const(scale)))
        return body

    def _weight_scale(self, step: OnnxNode, scope: Mapping[str, Entry]) -> Tensor:
        """The constant s in Cast(layer) * s * (the scale that DynamicQuantizeLinear gave its input)."""
        quantiser, factors = self._makers.get(step.node.input[0]), self._factors_after(step.node.output[0])
        stored = [held for name in factors if (held := self._stored(name, scope))]
        if (
            quantiser
            and quantiser.op_type == "DynamicQuantizeLinear"
            and isinstance(step[1], Const)
            and [name for name in factors if not self._stored(name, scope)] == quantiser.output[1:2]
        ):
            scale = torch.ones((), dtype=torch.float64)
            for const in stored:
                scale = scale * const.tensor
            trailing = len(step[1].shape) - 2 if step.op == "ConvInteger" else 0
            if scale.all() and (scale.numel() == 1 or scale.shape[-1 - trailing :][0] == scale.numel()):
                return scale
        raise NoRule("it works on quantised values, and the scale of its weight cannot be told", "unbounded")

    def _stored(self, name: str, scope: Mapping[str, Entry]) -> Const | None:
        held = scope[name].held if name in scope else None
        return held if isinstance(held, Const) else None

    def _factors_after(self, name: str) -> list[str]:
        """What a tensor is multiplied by, down a chain of casts and products that does not branch."""
        factors = []
        while len(self._readers[name]) == 1 and _is(node := self._readers[name][0], "Cast", "Mul"):
            factors += [leaf for other in node.input if other != name for leaf in self._leaves(other)]
            name = node.output[0]
        return factors

    def _leaves(self, name: str) -> list[str]:
        maker = self._makers.get(name)
        return list(maker.input) if maker and _is(maker, "Mul") else [name]


def _is(node: NodeProto, *operators: str) -> bool:
    return not domain_of(node.domain) and node.op_type in operators
