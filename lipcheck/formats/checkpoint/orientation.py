"""Whether each stored matrix is applied as W x, as torch does, or as x W."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lipcheck.formats.checkpoint.layouts import Effective
from lipcheck.formats.checkpoint.naming import bias_of, family_of, leaf_of
from lipcheck.graph import Shape

_GPT_MATRIX = re.compile(r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight")


class Orientation(NamedTuple):
    flipped: bool
    """Stored as (in, out)."""
    known: bool
    """Whether the shapes show it, or the user said so. If not, both sides count."""


def flipped_by_bias(key: str, tensors: Mapping[str, Effective]) -> bool | None:
    """Whether the bias fits the weight's second axis. None unless it fits just one of the first two."""
    shape, bias = tensors[key].shape, bias_of(key, tensors)
    if bias is None or shape[0] == shape[1] or tensors[bias].size not in shape[:2]:
        return None
    return tensors[bias].size == shape[1]


def follow_each_other(shapes: Sequence[Shape]) -> bool:
    """Whether each of these (out, in) matrices takes what the one before it gives."""
    return all(before[0] == after[1] for before, after in itertools.pairwise(shapes))


def orientations(
    keys: Sequence[str], tensors: Mapping[str, Effective], *, ordered: bool, side: str | None
) -> dict[str, Orientation]:
    """A matrix whose bias does not show its own goes by `side`, or by the others of its kind in the file."""
    kinds: dict[object, list[str]] = {}
    for key in keys:
        is_gpt = bool(_GPT_MATRIX.fullmatch(key))
        kinds.setdefault(is_gpt if leaf_of(key) == "weight" else family_of(key), []).append(key)
    found: dict[str, Orientation] = {}
    for kind in kinds.values():
        own = {key: flipped for key in kind if (flipped := flipped_by_bias(key, tensors)) is not None}
        common = _common(kind, set(own.values()), [tensors[key].shape for key in kind], ordered)
        common = Orientation(side == "xW", True) if side else common
        found |= {key: Orientation(own[key], True) if key in own else common for key in kind}
    return found


def _common(keys: Sequence[str], shown: set[bool], shapes: Sequence[Shape], ordered: bool) -> Orientation:
    if shown:
        return Orientation(all(shown), len(shown) == 1)
    upright, flipped = follow_each_other(shapes), follow_each_other([shape[::-1] for shape in shapes])
    as_in_torch = all("weight" in leaf_of(key) and not _GPT_MATRIX.fullmatch(key) for key in keys)
    if upright != flipped and not ordered and len(set(map(family_of, keys))) > 1:
        # The names are merely sorted, and the reverse order fits the other reading.
        return Orientation(flipped and not as_in_torch, False)
    # In torch's layout, shapes that follow each other only when flipped may be stored last to first.
    return Orientation(flipped and not upright, upright != flipped and not (flipped and as_in_torch))
