"""Finds the layers in a state dict. A matrix is a layer, is explained, or is listed without a bound."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.accounting import (
    is_norm,
    may_be_layer,
    obstacles,
)
from lipcheck.formats.checkpoint.layouts import Effective, effective_tensors
from lipcheck.formats.checkpoint.naming import (
    MATRIX,
    UNNAMED,
    bias_of,
    leaf_of,
    long_axes,
)
from lipcheck.formats.checkpoint.orientation import Orientation, flipped_by_bias, orientations
from lipcheck.formats.checkpoint.padding import worst_geometry
from lipcheck.formats.checkpoint.quantised import is_float8, of_plain_layers, require_floats, require_no_scale
from lipcheck.formats.checkpoint.state_dicts import chosen, merged, state_dicts_in
from lipcheck.formats.checkpoint.store import StateDict
from lipcheck.formats.checkpoint.tables import declared_tables, is_named_as_table, may_be_table, shown_tables
from lipcheck.formats.model import Request
from lipcheck.graph import StoredLayer
from lipcheck.ops.assembly import require_size

_VECTORS = ("weight", "bias", "running_mean", "running_var")
_UNKNOWN = (
    "its name and shape do not tell how the model uses it. Name the model's code with --arch, or if it "
    "multiplies nothing, leave it out with --table."
)


@dataclass(frozen=True)
class StoredWeights:
    """What a file without a graph holds."""

    tensors: Mapping[str, Effective]
    layers: Mapping[str, StoredLayer]
    """Under the names of their weights."""
    orientations: Mapping[str, Orientation]
    """How each dense layer was stored. `layers` has them all as (out, in)."""
    state_dicts: tuple[str, ...]
    unlisted: tuple[str, ...]
    """Matrices that are no layers: position tables, masks, class tokens."""
    declared: Collection[str]
    """The tensors that --table names."""
    undecided: tuple[str, ...]
    """Matrices that may be tables, and count as dense layers."""


def weights_of(
    file: Mapping[str, StateDict],
    request: Request,
    *,
    any_name: bool = False,
    ordered: bool = True,
    rows_listed: Collection[int] = (),
) -> StoredWeights:
    """With `any_name`, the format has no conventions, and every matrix but a bias is a dense layer.

    `ordered` says that the file keeps the order of its tensors, and `rows_listed` are the sizes of tables
    that its config gives.
    """
    groups = chosen(file, request.weights)
    state_dicts = dict(groups) if any_name else state_dicts_in(groups)
    inside, outside = merged(state_dicts, groups)
    require_floats(groups)
    stored = inside | outside
    tensors = effective_tensors(stored)
    declared = declared_tables(tensors, request.table or ())
    if narrow := list(filter(is_float8, stored.values())):
        named = {stored[key].address for key in declared if key in stored}
        require_no_scale(narrow, file, named | of_plain_layers(file))
    rest = {key: tensor for key, tensor in tensors.items() if key not in declared}
    ops, bare = _operators(rest, outside, any_name=any_name)
    doubtful = [key for key, op in ops.items() if op == "linear" and is_named_as_table(key, tensors)]
    tables = list(shown_tables(doubtful, ops, tensors, request.side, ordered, rows_listed))
    tables += [key for key in declared if leaf_of(key) == "weight" and len(tensors[key].shape) == 2]
    ops |= dict.fromkeys(tables, "embedding")
    dense = [key for key, op in ops.items() if op == "linear"]
    oriented = orientations(dense, tensors, ordered=ordered, side=request.side)
    # A matrix that lies in no state dict is part of no module.
    owned = {key: tensor for key, tensor in rest.items() if key not in outside}
    in_the_way = obstacles({key for key, op in ops.items() if op != "embedding"}, owned)
    in_the_way |= _unnamed_scales(dense, rest, request)
    oriented |= {key: Orientation(False, False) for key in bare}
    ops |= dict.fromkeys(bare, "linear")
    listed = {key: tensor for key, tensor in tensors.items() if key in rest or key in ops}
    layers = _layers(listed, ops, oriented, in_the_way, request.padding)
    unlisted = [
        key
        for key, tensor in rest.items()
        if key not in layers and long_axes(tensor.shape) > 1
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex
    ]
    undecided = [key for key in layers if key in bare or (key in doubtful and key not in tables)]
    padded = [key for key, layer in layers.items() if layer.geometry and not request.padding]
    layers |= {key: replace(layers[key], in_doubt="padding") for key in padded}
    layers |= {key: replace(layers[key], in_doubt="table") for key in undecided}
    return StoredWeights(
        tensors, layers, oriented, tuple(state_dicts), tuple(unlisted), declared, tuple(undecided)
    )


def _operators(
    tensors: Mapping[str, Effective], outside: Collection[str], *, any_name: bool
) -> tuple[dict[str, str], list[str]]:
    """The operator of each tensor that is named as a weight, and the other matrices that count as dense."""
    biases = {bias_of(key, tensors) for key in tensors}
    keys = [key for key in tensors if key not in biases]
    ops = {key: op for key in keys if (op := _operator(key, tensors, any_name))}
    return ops, [key for key in keys if key not in ops and may_be_table(key, tensors, key in outside)]


def _unnamed_scales(
    keys: Collection[str], tensors: Mapping[str, Effective], request: Request
) -> dict[str, str]:
    """The vector after an unnamed matrix may be a scale. Up to 1, reading it as the bias is the worse."""
    if request.side or request.arch not in (None, "chain"):
        return {}
    return {
        key: f"the unnamed vector {bias} may be a scale. If it is the bias, give --side Wx or --side xW."
        for key in filter(UNNAMED.fullmatch, keys)
        if (bias := bias_of(key, tensors)) and tensors[bias].double().abs().max() > 1
    }


def _operator(key: str, tensors: Mapping[str, Effective], any_name: bool) -> str | None:
    weight, leaf = tensors[key], leaf_of(key)
    rank = len(weight.shape)
    if not (2 <= rank <= 5 and weight.size and weight.dtype.is_floating_point) or is_norm(key, tensors):
        return None
    if rank > 2:
        return (
            f"conv{'_transpose' * bool(flipped_by_bias(key, tensors))}{rank - 2}d"
            if leaf == "weight"
            else None
        )
    is_matrix = (
        MATRIX.fullmatch(leaf) or bias_of(key, tensors) or (any_name and leaf == key and weight.size > 1)
    )
    return "linear" if is_matrix else None


def _layers(
    tensors: Mapping[str, Effective],
    ops: Mapping[str, str],
    oriented: Mapping[str, Orientation],
    in_the_way: Mapping[str, str],
    padding: str | None,
) -> dict[str, StoredLayer]:
    canonical: dict[object, str] = {}
    names = {key: canonical.setdefault(tensor.lever or key, key) for key, tensor in tensors.items()}
    layers = {}
    for key, weight in tensors.items():
        name, flip = key.removesuffix(".weight"), key in oriented and oriented[key].flipped
        if key in ops:
            require_size(key, weight.shape)
            own = () if key in in_the_way else (key, bias_of(key, tensors))
            layers[key] = StoredLayer(
                name=name,
                op=ops[key],
                shape=weight.shape[::-1] if flip else weight.shape,
                read=_reader(key, weight, flip),
                geometry=worst_geometry(ops[key], weight.shape, padding),
                sources=tuple(names[each] for each in own if each),
                error=weight.error(),
                obstacle=in_the_way.get(key),
                oriented=oriented[key].known if key in oriented else ops[key] == "embedding",
            )
        elif may_be_layer(key, tensors):
            layers[key] = StoredLayer(
                name, "unknown", weight.shape, _reader(key, weight, flip), obstacle=_UNKNOWN
            )
        elif leaf_of(key) in _VECTORS and len(weight.shape) == 1 and weight.read:
            weight.read()  # refuses NaN
    return layers


def _reader(key: str, weight: Effective, flip: bool) -> Callable[[], Tensor]:
    if (read := weight.read) is None:
        raise ModelError(
            f"'{key}' is computed by a parametrization that the file does not describe, so the stored tensor "
            "is not the weight. Name the model's code with --arch, or save the model with plain weights."
        )
    return (lambda: torch.t(read())) if flip else read
