"""Tells tables, whose rows are looked up, from dense layers. A name alone never does."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from lipcheck.errors import SettingError
from lipcheck.formats.checkpoint.accounting import is_additive, is_named_as_mask, may_be_layer
from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.checkpoint.naming import bias_of, is_bias, leaf_of
from lipcheck.formats.checkpoint.orientation import orientations
from lipcheck.formats.checkpoint.store import some

_TABLE = re.compile(
    r"(^|_)emb|embed|^(wte|wpe|shared|lut|lookup|relative_attention_bias|w_pos|\w+_(tokens?|table))$"
)
_NOT_A_TABLE = re.compile(r"proj|out|head|linear|fc|dense|mlp|(^|_)to_|emb\w*2[a-z]|mapping|unemb")


def declared_tables(tensors: Mapping[str, Effective], globs: Iterable[str]) -> set[str]:
    """The keys that --table names, with or without their `.weight`."""
    declared = set()
    for glob in globs:
        names = ((key, name) for key in tensors for name in (key, key.removesuffix(".weight")))
        if not (found := {key for key, name in names if name == glob or fnmatchcase(name, glob)}):
            matrices = [key for key, tensor in tensors.items() if tensor.shape[1:]]
            raise SettingError(f"--table {glob} matches no tensor. The file has {some(matrices)}.", "table")
        declared |= found
    return declared


def is_named_as_table(key: str, tensors: Mapping[str, Effective]) -> bool:
    parts = [part.lower() for part in key.split(".") if not part.isdigit() and part != "weight"]
    name = parts[-1] if parts else ""
    return bool(not bias_of(key, tensors) and _TABLE.search(name) and not _NOT_A_TABLE.search(name))


def may_be_table(key: str, tensors: Mapping[str, Effective], is_outside: bool) -> bool:
    """For a matrix under no weight's name: whether at worst it is a dense layer, on either side."""
    tensor = tensors[key]
    if len(tensor.shape) != 2 or tensor.size < 2 or not tensor.dtype.is_floating_point:
        return False
    if not may_be_layer(key, tensors):
        return 1 in tensor.shape and not (is_bias(key) or is_named_as_mask(key))
    return is_outside or is_additive(key, tensor) or is_named_as_mask(key)


def shown_tables(
    named: Collection[str],
    ops: Mapping[str, str],
    tensors: Mapping[str, Effective],
    side: str | None,
    ordered: bool,
    rows_listed: Collection[int],
) -> Iterator[str]:
    """Those of the matrices `named` as tables that the file shows to be tables.

    Either a config lists the count of rows, or a layer takes those rows while, as a dense layer, the matrix
    could neither feed a layer, even joined to other features, nor follow one. A file that is not `ordered`
    never shows that, and drops a tied head.
    """
    dense = [key for key, op in ops.items() if op == "linear" and key not in named]
    # Among layers stored as (in, out), a first dense layer has the very shape of a table.
    flipped = any(each.flipped for each in orientations(dense, tensors, ordered=ordered, side=side).values())
    layers = [
        (place, tensors[key].shape[0 if "transpose" in op else 1])
        for place, (key, op) in enumerate(ops.items())
        if key not in named and not flipped
    ]
    for own, key in enumerate(ops):
        if key in named and leaf_of(key) == "weight":
            rows, width = tensors[key].shape
            is_read = any(taken % width == 0 for _, taken in layers)
            is_apart = ordered and all(taken < rows and place > own for place, taken in layers)
            if rows in rows_listed or (is_read and is_apart):
                yield key
