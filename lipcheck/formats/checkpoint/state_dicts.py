"""The state dicts of a file, and which is the model: the user says, or only one fits."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch

from lipcheck.errors import ModelError, SettingError
from lipcheck.formats.checkpoint.accounting import ADAPTER
from lipcheck.formats.checkpoint.naming import MATRIX, leaf_of, long_axes, without_wrappers
from lipcheck.formats.checkpoint.store import StateDict, Stored, is_matrix, some
from lipcheck.graph import Shape
from lipcheck.ops.assembly import MOST_NODES

TOP = "."
"""For --weights, the tensors that lie under no key."""

_MOMENT = re.compile(r"(max_)?exp_avg(_sq)?|momentum_buffer|square_avg")


def full_name(place: str, key: str) -> str:
    return f"{place}.{key}".strip(".")


def chosen(groups: Mapping[str, StateDict], name: str | None) -> Mapping[str, StateDict]:
    """The state dicts at or under the place `name`, or else the tensors with that prefix, without it."""
    if name is None:
        return groups
    stem = name.strip(".")
    found = {place: state for place, state in groups.items() if f"{place}.".startswith(f"{stem}.")}
    for place, state in groups.items() if stem and not found else ():
        for keyed in (state, without_wrappers(state)):
            names = {full_name(place, key): stored for key, stored in keyed.items()}
            if inner := {n[len(stem) + 1 :]: each for n, each in names.items() if n.startswith(f"{stem}.")}:
                found[stem] = inner
    if not found:
        starts = [place or key.partition(".")[0] for place, key, _ in model_tensors(groups)]
        raise SettingError(
            f"The file has no tensors under '{name}'. For --weights it has {some([*dict.fromkeys(starts)])}.",
            "weights",
        )
    return found


def merged(
    state_dicts: Mapping[str, StateDict], groups: Mapping[str, StateDict]
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The tensors of the state dicts, and the matrices that are in none, each under a name of its own."""
    inside = {
        full_name(place, key) if len(state_dicts) > 1 else key: stored
        for place, state in state_dicts.items()
        for key, stored in state.items()
    }
    read = {stored.address for stored in inside.values()}
    others = [
        (full_name(place, key), stored)
        for place, key, stored in model_tensors(groups)
        if stored.address not in read and long_axes(stored.shape) > 1
    ]
    count = len(inside | dict(others))
    if count < sum(map(len, state_dicts.values())) + len(others):
        raise ModelError(
            "Two tensors in the file have the same full name. Save the model's state dict alone."
        )
    if count > MOST_NODES:
        raise ModelError(f"The file holds more than the limit of {MOST_NODES:,} tensors. Check a part of it.")
    return inside, dict(others)


def state_dicts_in(groups: Mapping[str, StateDict]) -> dict[str, StateDict]:
    """Each once, however often the file holds it."""
    models: dict[Hashable, tuple[str, StateDict]] = {}
    for place, state in groups.items():
        inside_a_layer = "weight" in groups.get(place.rpartition(".")[0], ())
        has_weights = any(_is_weight(key, len(stored.shape)) for key, stored in state.items())
        if inside_a_layer or (has_weights and not is_optimiser_state(place, state)):
            addresses = tuple(stored.address for stored in state.values())
            models.setdefault(addresses, (place, without_wrappers(state)))
    return dict(models.values())


def _is_weight(key: str, rank: int) -> bool:
    leaf = leaf_of(key)
    is_named = leaf != key or leaf == "kernel" or bool(MATRIX.fullmatch(leaf) or ADAPTER.search(leaf))
    return leaf.startswith(("weight", "original")) or (rank > 1 and is_named)


def is_optimiser_state(place: str, state: StateDict) -> bool:
    is_numbered = re.search(r"(^|\.)state\.\d+(\.|$)", place) and not any("weight" in key for key in state)
    return bool(is_numbered) or any(_MOMENT.fullmatch(leaf_of(key)) for key in state if "." not in key)


def model_tensors(groups: Mapping[str, StateDict]) -> Iterator[tuple[str, str, Stored]]:
    """The place, the key and the tensor of all that no optimiser owns."""
    for place, state in groups.items():
        if not is_optimiser_state(place, state):
            yield from ((place, key, stored) for key, stored in state.items())


def splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to take a prefix off a key."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
    return ((key[:start], key[start:]) for start in starts)


def rival_of(model: StateDict, groups: Mapping[str, StateDict]) -> str | None:
    """Where the file has other values for the same model, such as a moving average or a teacher.

    They repeat its keys, or some of them, under another prefix, or its shapes under any keys.
    """
    loaded = {stored.address for stored in model.values()}
    others = [each for each in model_tensors(groups) if each[2].address not in loaded]
    by_prefix: dict[str, dict[str, Stored]] = defaultdict(dict)
    for place, key, stored in others:
        for prefix, rest in splits(key):
            by_prefix[full_name(place, prefix)][rest] = stored
    for name, state in by_prefix.items():
        fitting = [key for key, stored in state.items() if key in model and stored.shape == model[key].shape]
        fits = len(fitting) in (len(state), len(model))
        if fits and not all(_are_equal(state[key], model[key]) for key in fitting):
            return name or TOP
    return _rival_by_shapes(model, groups)


def _rival_by_shapes(model: StateDict, groups: Mapping[str, StateDict]) -> str | None:
    """A part of the file with all the model's matrices, or with some of them and no others."""
    own: dict[Shape, list[Stored]] = defaultdict(list)
    for stored in {each.address: each for each in model.values() if is_matrix(each)}.values():
        own[stored.shape].append(stored)
    loaded = {stored.address for stored in model.values()}
    named = [(f"{full_name(place, key)}.", stored) for place, key, stored in model_tensors(groups)]
    around = {prefix for name, stored in named if stored.address in loaded for prefix, _ in splits(name)}
    parts: dict[str, list[Stored]] = defaultdict(list)
    for name, stored in named:
        if stored.address not in loaded and is_matrix(stored):
            parts[next((prefix for prefix, _ in splits(name) if prefix not in around), name)].append(stored)
    for name, matrices in parts.items():
        spare = Counter(stored.shape for stored in matrices)
        fits = spare.keys() <= own.keys() or all(spare[shape] >= len(alike) for shape, alike in own.items())
        shared = (stored for stored in matrices if stored.shape in own)
        if fits and any(not any(_are_equal(one, other) for other in own[one.shape]) for one in shared):
            return name.removesuffix(".")
    return None


def _are_equal(one: Stored, other: Stored) -> bool:
    tensors = one.read(), other.read()
    is_plain = all(each.layout == torch.strided and not each.is_meta for each in tensors)
    return is_plain and one.dtype == other.dtype and torch.equal(*tensors)
