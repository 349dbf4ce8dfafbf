"""Loads a file's weights into the architecture that the user names. Every key must match."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lipcheck.errors import ModelError, SettingError, UsageError
from lipcheck.formats.checkpoint.factories import Factory, factory_for, import_folders
from lipcheck.formats.checkpoint.layouts import effective_tensors
from lipcheck.formats.checkpoint.naming import leaf_of, without_wrappers
from lipcheck.formats.checkpoint.quantised import is_float8, require_no_scale
from lipcheck.formats.checkpoint.scaling import edits_for
from lipcheck.formats.checkpoint.state_dicts import TOP, chosen, full_name, rival_of, splits
from lipcheck.formats.checkpoint.store import Edits, StateDict, in_memory, some
from lipcheck.formats.checkpoint.user_code import running_user_code
from lipcheck.formats.model import Change
from lipcheck.ops.assembly import require_size


@dataclass(frozen=True)
class BuiltModule:
    module: nn.Module
    state: StateDict
    """The file's tensors, under the module's keys."""
    assumptions: tuple[str, ...]

    def edits(self, changes: Mapping[str, Change]) -> Edits:
        """Tensors that the module ties are changed under each of their keys."""
        (own,) = in_memory({"": self.module.state_dict()}).values()
        tensors, stored = effective_tensors(own), effective_tensors(self.state)
        ties = defaultdict(list)
        for name in tensors.keys() & stored.keys():
            ties[tensors[name].lever or name].append(name)
        spread: dict[str, Change] = {}
        for name, change in changes.items():
            tied = ties[tensors[name].lever or name] if name in tensors else []
            spread |= {key: _as_seen_by(key, name, change, own) for key in tied or [name]}
        return edits_for(spread, stored)


def _as_seen_by(key: str, tied: str, change: Change, own: StateDict) -> Change:
    """One of two tied tensors may be the other's transpose."""
    if not (isinstance(change, torch.Tensor) and key != tied and key in own and tied in own):
        return change
    order = own[key].memory_order
    return own[tied].as_addressed(change).movedim(tuple(range(len(order))), order)


def build(spec: str, file: Mapping[str, StateDict], path: Path, choice: str | None) -> BuiltModule:
    """`choice` is that of --weights."""
    groups = {place: without_wrappers(state) for place, state in chosen(file, choice).items()}
    advice = "It must name a function or class that builds the model with no arguments."
    with running_user_code(f"--arch {spec}", advice, *import_folders(spec, path)):
        factory = factory_for(spec, [key for state in groups.values() for key in state])
        options = {"num_classes": _last_width(groups)} if "num_classes" in factory.required else {}
        module = _built(factory, spec, options)
        place, state = _best_match(module.state_dict(), groups)
        if resized := _sizes_from(state, module, factory.options):
            module = _built(factory, spec, options | resized)
        _load(module, state, f"{path} does not fit --arch {spec}")
    loaded = {stored.address for stored in state.values()}
    if (choice is None or choice.strip(".") != place) and (rival := rival_of(state, groups)):
        raise SettingError(
            f"{path} holds weights for --arch {spec} under both '{place or TOP}' and '{rival}', and does not "
            f"tell which are served. Choose with --weights, as in --weights {place or TOP}.",
            "weights",
        )
    floats = {key for key, tensor in module.state_dict().items() if tensor.is_floating_point()}
    cast = [each for key, each in state.items() if key in floats and not each.dtype.is_floating_point]
    require_no_scale([*cast, *filter(is_float8, state.values())], file, loaded)
    addresses = {group: {stored.address for stored in tensors.values()} for group, tensors in groups.items()}
    others = [
        full_name(group, key)
        for group, tensors in groups.items()
        for key, stored in tensors.items()
        if stored.address not in loaded
        and (("weight" in key and len(stored.shape) > 1) or not loaded.isdisjoint(addresses[group]))
    ]
    left_out = (
        f"The weights under '{place}' are measured. Others, such as '{others[0]}', are not." if others else ""
    )
    return BuiltModule(module, state, (left_out,) if left_out else ())


def _built(factory: Factory, spec: str, options: Mapping[str, int]) -> nn.Module:
    module = factory.build(**options)
    if not isinstance(module, nn.Module):
        raise UsageError(f"--arch {spec} gave a {type(module).__name__}. It must return an nn.Module.")
    return module.module if isinstance(module, nn.DataParallel) else module


def _last_width(groups: Mapping[str, StateDict]) -> int:
    weights = [s for state in groups.values() for key, s in state.items() if "weight" in key and s.shape[1:]]
    return weights[-1].shape[0] if weights else 1


def _best_match(own: Mapping[str, torch.Tensor], groups: Mapping[str, StateDict]) -> tuple[str, StateDict]:
    """The state dict, and the prefix in it, that has the most of these keys. Lightning adds such a prefix."""
    shapes = {key: None if nn.parameter.is_lazy(t) else tuple(t.shape) for key, t in own.items()}
    matches: Counter[tuple[str, str]] = Counter()
    fits: Counter[tuple[str, str]] = Counter()
    for place, state in groups.items():
        matches[place, ""] = 0
        for key, stored in state.items():
            matches.update((place, prefix) for prefix, rest in splits(key) if rest in shapes)
            fits.update((place, prefix) for prefix, rest in splits(key) if shapes.get(rest) == stored.shape)

    def rank(candidate: tuple[str, str]) -> tuple[int, int, int]:
        return matches[candidate], fits[candidate], -len(full_name(*candidate))

    place, prefix = max(matches, key=rank)
    state = {key.removeprefix(prefix): each for key, each in groups[place].items() if key.startswith(prefix)}
    return full_name(place, prefix), state


def _sizes_from(state: StateDict, module: nn.Module, options: Collection[str]) -> dict[str, int]:
    """The class count and the input channels, where the file's differ and the factory takes them."""
    shapes = [
        (tuple(tensor.shape), state[key].shape)
        for key, tensor in module.state_dict().items()
        if key in state and not nn.parameter.is_lazy(tensor) and tensor.dim() == len(state[key].shape) > 1
    ]
    heads = [("num_classes", stored[0]) for own, stored in shapes if own[0] != stored[0]]
    stems = [("in_chans", stored[1]) for own, stored in shapes if own[1] != stored[1] and len(own) > 2]
    return {name: size for name, size in heads[-1:] + stems[:1] if name in options}


def _load(module: nn.Module, state: StateDict, subject: str) -> None:
    own = module.state_dict()
    misshapen = [
        f"{key} is {state[key].shape} in the file and {tuple(tensor.shape)} in the code"
        for key, tensor in own.items()
        if key in state and not nn.parameter.is_lazy(tensor) and tuple(tensor.shape) != state[key].shape
        if tensor.numel() != 1 or state[key].size != 1
    ]
    for key, stored in state.items():
        require_size(key, stored.shape)
    _widen(module, state)
    tensors: Any = OrderedDict((key, stored.read()) for key, stored in state.items())
    # Some layers refuse a state dict without their version. spectral_norm tells its own from the keys.
    versions = getattr(own, "_metadata", {})
    tensors._metadata = {name: {"version": each.get("version")} for name, each in versions.items()}
    if misshapen:
        missing = [key for key in own if key not in state]
        unexpected = [key for key in state if key not in own]
    else:
        missing, unexpected = module.load_state_dict(tensors, strict=False)
        missing = _untied(missing, module, state)
    problems = {
        "of another shape": misshapen,
        "missing from the file": missing,
        "not in the code": unexpected,
    }
    if found := [f"{what}: {some(keys)}" for what, keys in problems.items() if keys]:
        raise ModelError(
            f"{subject}. Keys {'; '.join(found)}. Name the architecture that was trained, with the same "
            "sizes, or leave out --arch to see the stored layers."
        )


def _untied(missing: list[str], module: nn.Module, state: StateDict) -> list[str]:
    """safetensors keeps one key for a tied tensor, and eval mode never reads BatchNorm's counter."""
    (own,) = in_memory({"": module.state_dict() if missing else {}}).values()
    filled = {stored.address for key, stored in own.items() if key in state}
    return [
        key
        for key in missing
        if leaf_of(key) != "num_batches_tracked" and not (key in own and own[key].address in filled)
    ]


def _widen(module: nn.Module, state: StateDict) -> None:
    """Loading rounds to the module's dtype, so that must hold every stored value.

    A scalar is widened alone, as it does not decide the dtype in which the model computes.
    """
    floats = {
        k: each for k, each in state.items() if each.dtype.is_floating_point and each.dtype.itemsize > 1
    }
    stored = {each.dtype for each in floats.values() if each.shape}
    own = {each.dtype for each in module.parameters() if each.is_floating_point() and each.dim()}
    if own and own != {widest := reduce(torch.promote_types, stored | own)}:
        module.to(widest)
    for key, tensor in (*module.named_parameters(), *module.named_buffers()):
        if key in floats and tensor.is_floating_point() and not (own and tensor.dim()):
            tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, floats[key].dtype))
