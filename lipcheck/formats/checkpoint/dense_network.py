"""Stored dense layers with named activations between them, as a graph that runs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.checkpoint.chain import const_of, require_one_chain
from lipcheck.formats.checkpoint.layers import StoredWeights
from lipcheck.formats.checkpoint.layouts import COMPUTED_ERROR
from lipcheck.formats.checkpoint.naming import bias_of, family_of, long_axes
from lipcheck.formats.checkpoint.orientation import follow_each_other
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.model import Request
from lipcheck.graph import Const, StoredLayer
from lipcheck.ops import Builder, Curve, Operand, Softmax, activations
from lipcheck.ops.shifted import Shifted
from lipcheck.ops.undecided import EitherSide

AfterLayer = Curve | Softmax | None
"""What follows a dense layer. None is nothing."""

STEPS: dict[str, AfterLayer] = {
    "relu": activations.RELU, "tanh": activations.TANH, "sigmoid": activations.SIGMOID,
    "gelu": activations.GELU, "silu": activations.SILU, "swish": activations.SILU, "mish": activations.MISH,
    "selu": activations.SELU, "softplus": activations.softplus(), "softsign": activations.SOFTSIGN,
    "hardswish": activations.HARDSWISH, "hardtanh": activations.clip(-1.0, 1.0, "hardtanh"),
    "relu6": activations.clip(0.0, 6.0, "relu6"), "abs": activations.ABS, "sin": activations.SIN,
    "elu": activations.elu(), "linear": None, "identity": None,
}  # fmt: skip
_WITH_PARAMETER: dict[str, tuple[Callable[[float], Curve], float]] = {
    "leaky_relu": (activations.leaky_relu, 0.01),
    "leakyrelu": (activations.leaky_relu, 0.01),
    "elu": (activations.elu, 1.0),
}
_IDENTITY = Curve("bias", lambda x: x, (), (1.0,))
_MOST_FAMILIES = 7
_ADVICE = "Name the model's code with --arch, or use --arch chain, which needs no activation."
_OFFSETS = (
    "What --table names may be added anywhere, so the bound holds for every such offset. No slope can be "
    "observed, no range narrows it, and a rewrite leaves those tensors for you to scale."
)
_NO_BIASES = (
    "The file has no bias for {}, so the bound holds for every bias. No slope can be observed, no "
    "range narrows it there, and a rewrite leaves those biases for you to scale."
)


class DenseLayer(NamedTuple):
    name: str
    weight: Const
    """(out, in)"""
    bias: Const | None
    """None where it is not known."""
    either_side: bool
    has_offset: bool
    """Whether a tensor that `--table` names may be added here."""


def step_named_by(arch: str) -> AfterLayer:
    """From `chain:NAME` or `chain:NAME:PARAMETER`."""
    name, _, parameter = arch.lower().partition(":")[2].partition(":")
    if name in _WITH_PARAMETER and re.fullmatch(r"(-?[0-9]{0,9}\.?[0-9]{1,20})?", parameter):
        make, default = _WITH_PARAMETER[name]
        return make(float(parameter or default))
    if name in STEPS and not parameter:
        return STEPS[name]
    raise UsageError(
        f"--arch {arch} names no known activation. After `chain:`, give one of {', '.join(STEPS)}, "
        "leaky_relu, or with a number, leaky_relu:0.2 or elu:0.5."
    )


def links_of(weights: StoredWeights, request: Request, *, ordered: bool) -> list[DenseLayer]:
    """The layers in the order in which they run. `ordered` says that the file keeps one."""
    require_one_chain(weights, request)
    weights = replace(weights, layers={k: v for k, v in weights.layers.items() if k not in weights.declared})
    if not weights.layers:
        raise ModelError("--table leaves no dense layer to chain. Name fewer tensors with it.")
    for layer in weights.layers.values():
        if len(layer.shape) != 2 or layer.error > COMPUTED_ERROR:
            raise ModelError(f"'{layer.name}' is no plain dense layer, so the chain cannot run. {_ADVICE}")
    keys = _in_order(weights, ordered=ordered)
    unknown = [key for key in keys if not weights.layers[key].oriented]
    shapes = [weights.layers[key].shape[:: -1 if key in unknown else 1] for key in keys]
    # Where nothing fixes the order, the transposed layers fit in the reverse one.
    has_order = ordered or len(set(map(family_of, keys))) == 1
    both_fit = follow_each_other(shapes) or not has_order
    return [
        _link(key, weights, key in unknown and _has_two_sides(weights.layers[key], both_fit)) for key in keys
    ]


def _has_two_sides(layer: StoredLayer, both_fit: bool) -> bool:
    """`both_fit` says that the chain's shapes fit with its layers transposed."""
    if layer.shape[0] != layer.shape[1]:
        return both_fit
    weight = layer.read()
    return not weight.equal(weight.T)


def _in_order(weights: StoredWeights, *, ordered: bool) -> list[str]:
    """In a file without an order, numbers sort the names that are otherwise alike, and shapes the rest."""
    families: dict[str, list[str]] = {}
    for key in weights.layers:
        families.setdefault("" if ordered else family_of(key), []).append(key)
    orders = itertools.permutations(families.values()) if len(families) <= _MOST_FAMILIES else iter(())
    joined = (list(itertools.chain(*order)) for order in orders)
    fitting = [keys for keys in joined if follow_each_other([weights.layers[key].shape for key in keys])]
    if len(fitting) == 1:
        return fitting[0]
    listed = some([f"{layer.name} {layer.shape}" for layer in weights.layers.values()])
    problem = "fit in several orders, and the file keeps none" if fitting else "do not follow each other"
    raise ModelError(f"The layers {listed} {problem}. {_ADVICE}")


def _link(key: str, weights: StoredWeights, either_side: bool) -> DenseLayer:
    layer, bias = weights.layers[key], const_of(bias_of(key, weights.tensors), weights)
    if bias and (long_axes(bias.shape) > 1 or bias.tensor.numel() != layer.shape[0]):
        raise ModelError(
            f"'{bias.source}' has the shape {bias.shape}, and its layer has {layer.shape[0]} outputs. "
            "Save the model again."
        )
    weight = Const(layer.read(), layer.sources[0])
    return DenseLayer(
        layer.name, weight, bias and bias.map(lambda b: b.flatten()), either_side, bool(weights.declared)
    )


def input_of(builder: Builder, links: Sequence[DenseLayer], request: Request) -> Operand:
    """A sample may have any shape with as many entries as the first layer takes."""
    width = links[0].weight.shape[1]
    name, shape = request.input_shapes[0] if request.input_shapes else (None, (1, width))
    sample = shape if shape == (width,) else shape[1:]
    if math.prod(sample) != width:
        raise UsageError(
            f"The network takes {width} inputs, not a batch of shape {shape}. Leave the shape out."
        )
    builder.begin("flatten")
    return builder.reshape(builder.input(name or "input", (1, *sample)), (1, width))


def through(
    builder: Builder, x: Operand, links: Sequence[DenseLayer], steps: Sequence[AfterLayer]
) -> Operand:
    """Each layer, and the step after it."""
    if missing := [link.name for link in links if link.bias is None]:
        builder.assume(_NO_BIASES.format(some(missing)))
    if any(link.has_offset for link in links):
        builder.assume(_OFFSETS)
    hidden = False
    for link, step in zip(links, steps, strict=True):
        builder.begin(link.name)
        if link.either_side:
            shape = (1, link.weight.shape[0])
            x = builder.apply(EitherSide(shape, link.weight, link.bias, "linear", COMPUTED_ERROR), x)
        else:
            x = builder.dense(x, link.weight, link.bias)
        builder.begin(f"after {link.name}")
        # Past the last layer a bias changes no slope, and only has to keep the outputs unknown.
        if (link.bias is None or link.has_offset) and not (hidden and step is None and link is links[-1]):
            x = builder.activation(Shifted.of(step if isinstance(step, Curve) else _IDENTITY), x)
            hidden = True
        elif isinstance(step, Curve):
            x = builder.activation(step, x)
        if isinstance(step, Softmax):
            x = builder.apply(step, x)
    return x
