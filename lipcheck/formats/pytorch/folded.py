"""Layers that only held inputs feed. Their results are constants, so the graph does not show them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from lipcheck.formats.pytorch.constants import HELD, Constants
from lipcheck.formats.pytorch.schemas import Schema
from lipcheck.formats.pytorch.scopes import Scopes
from lipcheck.formats.pytorch.stored import stored_layers
from lipcheck.formats.pytorch.tape import tensors_in
from lipcheck.graph import Const, StoredLayer
from lipcheck.ops.inner import Distinct, as_inner, matrix_layer, unknown_layer

_RECURRENT = re.compile(r"lstm|gru|rnn")
_LAYERS = re.compile(rf"^(bi)?linear$|^_?conv(olution|\dd|_trans)|{_RECURRENT.pattern}")
_PRODUCTS = re.compile(r"mm$|matmul|mv$|einsum|dot$|inner|solve")
"""A parametrization multiplies stored matrices too, so these count only on what comes from a held tensor."""


@dataclass(frozen=True)
class FoldedCall:
    """A call that applies stored weights to a constant."""

    name: str
    operator: str
    weights: list[Const]


def folded_call(
    schema: Schema, arguments: dict[str, Any], constants: Constants, scopes: Scopes
) -> FoldedCall | None:
    is_layer = bool(_LAYERS.search(schema.name))
    if not is_layer and not _PRODUCTS.search(schema.name) and not _spreads(schema, arguments, constants):
        return None
    uses = [(tensor, constants.origin(tensor).uses) for tensor in tensors_in(arguments)]
    if not is_layer and not any(HELD in own for _, own in uses):
        return None
    operands = uses[1:] if is_layer or schema.name.startswith(("add", "badd")) else uses
    weights = [
        constants.read(tensor) for tensor, own in operands if tensor.dim() > 1 and own and HELD not in own
    ]
    place = scopes.place(schema.name, [weight.source for weight in weights if weight.source])
    return FoldedCall(place.name, schema.name, weights)


def _spreads(schema: Schema, arguments: dict[str, Any], constants: Constants) -> bool:
    """Whether each held entry is multiplied by several of a matrix, as in a layer spelt with a sum."""
    tensors = tensors_in(arguments)
    if schema.name != "mul" or len(tensors) != 2:
        return False
    held, matrix = sorted(tensors, key=lambda tensor: HELD not in constants.origin(tensor).uses)
    is_spread = 1 < held.numel() < math.prod(np.broadcast_shapes(held.shape, matrix.shape))
    return is_spread and matrix.dim() == 2 and min(matrix.shape) > 1


def folded_layers(calls: Sequence[FoldedCall], module: nn.Module, path: str) -> tuple[StoredLayer, ...]:
    """A convolution is taken from its module, which may pad the input first."""
    has_kernels = any("conv" in call.operator for call in calls)
    stored = (
        {each.sources[0]: each for each in stored_layers(module, path) if each.sources} if has_kernels else {}
    )
    seen = Distinct()
    layers = (_layer(call, each, stored.get(each.source or "")) for call in calls for each in call.weights)
    return tuple(filter(None, map(seen.take, layers)))


def _layer(call: FoldedCall, weight: Const, stored: StoredLayer | None) -> StoredLayer:
    name = (weight.source or call.name) if _RECURRENT.search(call.operator) else call.name
    if len(weight.shape) == 2:
        layer = matrix_layer(name, call.name, weight)
        return replace(layer, oriented=bool(_LAYERS.search(call.operator)))
    if stored and stored.geometry and not stored.obstacle and stored.read().equal(weight.tensor):
        return as_inner(stored, name=name)
    return unknown_layer(
        name, f"only held inputs feed its {call.operator}. Leave them out of --fix", "unknown"
    )
