"""Stored matrices that are combined with activations entry by entry, or picked, and then act as a layer."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from lipcheck.formats.pytorch.schemas import schema_of
from lipcheck.formats.pytorch.scopes import layer_name
from lipcheck.formats.pytorch.tape import Call, Slot, Step, Tape
from lipcheck.graph import Const, StoredLayer
from lipcheck.ops.inner import matrix_layer, unknown_layer

_SCALES, _SHIFTS = {"mul", "div", "addcmul"}, {"add", "sub", "rsub", "lerp", "where"}
_PICKS = {"index", "index_select", "gather", "embedding"}
_COPIES = {"_to_copy", "clone", "_unsafe_view", "cat", "stack", "repeat", "dropout", "neg", "clamp"}
_SUMS = {"sum", "mean", "nansum", "cumsum"}
_PRODUCTS = re.compile(r"mm$|matmul|mv$|^linear$|conv")
_COMBINED = "its weights are first combined with activations, or picked by them. Apply them as a plain layer"


@dataclass(frozen=True)
class _Modulated:
    """What a slot holds of a stored matrix."""

    name: str
    matrix: Const
    spreads: bool
    """Each activation is multiplied by several entries, as in a layer, and not by one, as by a gain."""
    fresh: bool = True
    """Whether the slot is just the product of the matrix and an activation."""


def modulated_layers(tape: Tape) -> Iterator[StoredLayer]:
    held: dict[Slot, _Modulated] = {}
    listed: set[str] = set()
    for step in tape.steps:
        name = schema_of(step.operator).name if isinstance(step, Call) else ""
        read = [held[slot] for slot in step.operands if slot in held]
        if name in _SUMS or _PRODUCTS.search(name):
            for each in read:
                is_new = each.name not in listed
                if is_new and (each.spreads or (name not in _SUMS and _is_weight(step, name, held))):
                    listed.add(each.name)
                    yield _layer(each, summed=name in _SUMS)
            continue
        kept = [replace(each, fresh=False) for each in read if each.spreads or _keeps_entries(step, name)]
        if found := [*_started(step, name), *kept]:
            held |= dict.fromkeys(step.results, max(found, key=lambda each: each.spreads))


def _is_weight(step: Step, name: str, held: dict[Slot, _Modulated]) -> bool:
    """Rotary and added positions mark both sides of a product of activations, and a weight only one."""
    if "weight" in step.arguments:
        return isinstance(weight := step.arguments["weight"], Slot) and weight in held
    return len(step.operands) > 1 and sum(slot in held for slot in step.operands) == 1


def _keeps_entries(step: Step, name: str) -> bool:
    if not isinstance(step, Call):
        return True
    return schema_of(step.operator).is_view or name in _SCALES | _SHIFTS | _PICKS | _COPIES


def _started(step: Step, name: str) -> Iterator[_Modulated]:
    matrix = step.matrix if isinstance(step, Call) else None
    if matrix is None:
        return
    label = layer_name(matrix.source or "") or step.place.name
    if name in _SCALES:
        spreads = all(math.prod(x.shape) < math.prod(step.results[0].shape) for x in step.operands)
        if spreads or not torch.isin(matrix.tensor, matrix.tensor.new_tensor([0, 1])).all():
            yield _Modulated(label, matrix, spreads, fresh=name == "mul")
    elif name in _PICKS or (name in _SHIFTS and _is_like_weight(matrix)):
        yield _Modulated(label, matrix, spreads=False)


def _is_like_weight(matrix: Const) -> bool:
    """Positions and masks are added too, and mostly have a batch axis."""
    return len(matrix.shape) == 2 or matrix.shape[0] > 1


def _layer(each: _Modulated, *, summed: bool) -> StoredLayer:
    """A sum over one axis of W * x applies W or its transpose, or takes a part of that."""
    matrix = each.matrix.map(torch.squeeze)
    if summed and each.fresh and len(matrix.shape) == 2:
        return replace(matrix_layer(each.name, each.name, matrix), oriented=False)
    return unknown_layer(each.name, _COMBINED, "unknown")
