"""Refuses weights that mean nothing without a scale. Scales are laid out in too many ways to guess."""

import re
from collections.abc import Collection, Hashable, Mapping

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.naming import MATRIX, leaf_of, sibling
from lipcheck.formats.checkpoint.state_dicts import full_name, model_tensors
from lipcheck.formats.checkpoint.store import StateDict, Stored, some

_PACKED = re.compile(r"_packed_params|qweight|weight_packed|weight_scale(_inv)?|_?flat_param\w*")
_OF_A_LAYER = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def require_floats(groups: Mapping[str, StateDict]) -> None:
    for state in groups.values():
        for key, stored in state.items():
            is_packed = stored.size > 1 and stored.dtype.itemsize < 8 and "weight" in leaf_of(key)
            whole = (len(stored.shape) > 1 or is_packed) and not stored.dtype.is_floating_point
            if (whole and MATRIX.fullmatch(leaf_of(key))) or _PACKED.fullmatch(leaf_of(key)):
                raise ModelError(
                    f"'{key}' ({stored.dtype}) belongs to a quantised, packed, integer or complex layer, "
                    "which lipcheck cannot measure. Use the model's real floating-point weights."
                )


def is_float8(stored: Stored) -> bool:
    return stored.dtype.is_floating_point and stored.dtype.itemsize == 1 and len(stored.shape) > 1


def of_plain_layers(groups: Mapping[str, StateDict]) -> set[Hashable]:
    """The addresses of float8 matrices, and of the modules that have both a weight and a bias."""
    return {
        stored.address
        for state in groups.values()
        for key, stored in state.items()
        if is_float8(stored)
        or (leaf_of(key) in _OF_A_LAYER and {sibling(key, "weight"), sibling(key, "bias")} <= state.keys())
    }


def require_no_scale(
    narrow: Collection[Stored], groups: Mapping[str, StateDict], explained: Collection[Hashable]
) -> None:
    """Weights of a `narrow` type stand as they are only if nothing else in the file could scale them."""
    if (weight := next(iter(narrow), None)) is None:
        return
    strays = [full_name(at, key) for at, key, each in model_tensors(groups) if each.address not in explained]
    if strays or any(each.annotated for each in narrow):
        raise ModelError(
            f"'{weight.name}' is stored as {weight.dtype}, and {some(strays) or 'the metadata'} could hold "
            "its scale. Multiply any scales in, and save the weights in 16 bits or more."
        )
