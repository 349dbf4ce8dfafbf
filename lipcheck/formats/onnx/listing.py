"""Layers that have no place in the graph: their input's shape is unknown, or their node has no rule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, TensorProto

from lipcheck.errors import ModelError
from lipcheck.formats.onnx.padding import with_padding_before
from lipcheck.formats.onnx.step import MAKES_LAYERS, Entry, OnnxNode
from lipcheck.formats.onnx.tensors import REALS, is_integer
from lipcheck.graph import Const, ConvGeometry, StoredLayer
from lipcheck.ops.inner import recurrent_layer, unknown_layer
from lipcheck.ops.matrices import is_matrix

RECURRENT = {("", "RNN"), ("", "GRU"), ("", "LSTM")}

_INDICES = {TensorProto.INT64, TensorProto.BOOL}
_BYTES = {TensorProto.UINT8, TensorProto.INT8}
_FEWEST_FLOATS = 4
_FEWEST_BYTES = 1024
"""A list or a string that is shorter is a setting of its operator, and no packed weight."""


def unproved_layer(step: OnnxNode, tensor: str, reason: str) -> StoredLayer:
    obstacle = (
        f"its {step.op} node holds the weights '{tensor}', and {reason}. Export the model with plain ONNX "
        "layers and fixed shapes, or stop before this node with --until."
    )
    return unknown_layer(step.b.name, obstacle)


def recurrent_layers(step: OnnxNode) -> Iterator[StoredLayer]:
    """W and R of a recurrent node that the graph does not show, each with a matrix for each direction."""
    for role, (name, entry) in zip(("weight_ih", "weight_hh"), _named(step)[1:], strict=False):
        if isinstance(entry.held, Const) and len(entry.held.shape) == 3:
            yield recurrent_layer(step.b.name, role, _finite(step, entry.held))
        elif tensor := matrix_in(name, entry):
            yield unproved_layer(step, tensor, "the input decides which of them apply")


def matrix_in(name: str, entry: Entry, rank: int = 2) -> str:
    """The name of a matrix or kernel that the entry is, or holds. Indices, masks and zeros are none."""
    consts = (each for each in entry.operands if isinstance(each, Const) and entry.dtype not in _INDICES)
    found = (each.source or name for each in consts if len(each.shape) >= rank and each.tensor.any())
    return entry.carries or next(found, "")


def _named(step: OnnxNode) -> list[tuple[str, Entry]]:
    return [(name, entry) for name, entry in zip(step.node.input, step.entries, strict=False) if entry]


def matrix_met(step: OnnxNode) -> str:
    """The name of a constant matrix among the node's inputs, other than a mask."""
    consts = ((name, each) for name, entry in _named(step) if entry.dtype in REALS for each in entry.operands)
    return next((c.source or name for name, c in consts if isinstance(c, Const) and is_matrix(c)), "")


def weights_held(step: OnnxNode, results: Iterable[tuple[str, Entry]] = ()) -> str:
    """A matrix or kernel among the node's inputs, its attributes, or the `results` of its subgraphs."""
    rank = 1 if step.key in MAKES_LAYERS else 2
    inputs = (
        matrix_in(name, entry, 1 if _may_be_packed(step, entry) else rank)
        for name, entry in (*_named(step), *results)
    )
    return next(filter(None, inputs), "") or next(_weights_in_attributes(step), "")


def _may_be_packed(step: OnnxNode, entry: Entry) -> bool:
    """Outside the standard, a vector of bytes can be a quantised matrix, as in MatMulBnb4."""
    is_long = any(math.prod(each.shape) > 1 for each in entry.operands)
    return step.schema is None and entry.dtype in _BYTES and is_long


def _weights_in_attributes(step: OnnxNode) -> Iterator[str]:
    """An operator that ONNX does not define may keep a matrix flat, or packed into bytes."""
    may_be_flat = step.schema is None or "coefficients" in step.given
    for each in step.node.attribute:
        shapes = [t.dims for t in (each.t, each.sparse_tensor, *each.tensors, *each.sparse_tensors)]
        if any(len(dims) >= 2 for dims in shapes) or (may_be_flat and _is_long(each, shapes)):
            yield each.name


def _is_long(attribute: AttributeProto, shapes: Iterable[Iterable[int]]) -> bool:
    numbers = max(len(attribute.floats), *map(math.prod, shapes))
    return numbers >= _FEWEST_FLOATS or attribute.ByteSize() >= _FEWEST_BYTES


def carried_matrix(step: OnnxNode) -> str:
    """The stored matrix that the node's result is made from, if no real activation takes part."""
    reals = [(name, entry) for name, entry in _named(step) if not is_integer(entry.dtype)]
    if any(entry.values and not entry.carries for _, entry in reals):
        return ""
    return next(filter(None, (matrix_in(name, entry) for name, entry in reals)), "")


def stored_layer(step: OnnxNode, added: Const | None) -> StoredLayer | None:
    """The node as a layer, if it is one. `added` is a constant that the next node adds to its output."""
    held = [entry.held if entry else None for entry in step.entries] + [None] * 3
    first, second, bias = (item if isinstance(item, Const) else None for item in held[:3])
    weight, geometry = second, None
    if step.op in ("Conv", "ConvTranspose") and weight and 3 <= len(weight.shape) <= 5:
        rank, transposed = len(weight.shape) - 2, step.op == "ConvTranspose"
        op = f"conv{'_transpose' * transposed}{rank}d"
        strides, dilations = (tuple(step.attr(name) or [1] * rank) for name in ("strides", "dilations"))
        geometry = ConvGeometry(
            strides, ((0, 0),) * rank, dilations, step.attr("group"), transposed=transposed
        )
        geometry = with_padding_before(step, geometry) or geometry
    elif step.op in ("Gemm", "MatMul") and (weight := second or first) and len(weight.shape) == 2:
        op, alpha = "linear", step.attr("alpha", 1.0)
        flipped = not step.attr("transB") if second else step.attr("transA")
        weight = weight.map(lambda w: w.T) if flipped else weight
        weight = weight if alpha == 1 else weight.map(lambda w: w.double() * alpha)
    elif step.op == "Gather" and (weight := first) and len(weight.shape) == 2 and weight.source:
        op = "embedding"
    else:
        return None
    tensor = _finite(step, weight).tensor
    parts = [part for part in (weight, bias, added) if part]
    sources = tuple(part.source for part in parts if part.source) if weight.source else ()
    return StoredLayer(step.b.name, op, weight.shape, lambda: tensor, geometry, sources)


def _finite(step: OnnxNode, weight: Const) -> Const:
    if not weight.tensor.isfinite().all():
        raise ModelError(
            f"'{weight.source or step.b.name}' holds NaN or infinite values, so the model has no bound. "
            "Training may have diverged: use an earlier checkpoint."
        )
    return weight
