"""Checks what an untrusted pickle built, before any of its methods is called.

Allowed classes can still be put together to misbehave: a layer as a hook, a class in place of `forward`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.formats.checkpoint.pickles.allowed import TRANSFORMER_ACTIVATIONS, WEIGHT_HOOKS
from lipcheck.formats.checkpoint.pickles.scan import MOST_DEPTH, PastLimit
from lipcheck.ops.assembly import MOST_NODES

MOST_UNSTORED_ENTRIES = 2**24


class UnsafePickle(Exception):
    """The message completes "The file ..."."""


def vet(payload: Any) -> None:
    """Raises UnsafePickle or PastLimit."""
    seen: set[tuple[int, bool]] = set()
    pending, modules = [(payload, 0, False)], []
    while pending:
        item, depth, in_module = pending.pop()
        if isinstance(item, str | int | float | None) or (id(item), in_module) in seen:
            continue
        seen.add((id(item), in_module))
        if depth > MOST_DEPTH:
            raise PastLimit(f"nests its data more than {MOST_DEPTH} deep")
        _check(item, in_module)
        if isinstance(item, nn.Module):
            modules.append(item)
            in_module = True
        pending += [(part, depth + 1, in_module) for part in _parts(item)]
    sizes: dict[int, int] = {}
    for module in modules:
        _size(module, sizes, 0)


def _attributes(item: Any) -> dict[str, Any]:
    return {} if isinstance(item, type) else getattr(item, "__dict__", {})


def _parts(item: Any) -> Iterator[Any]:
    yield from _attributes(item).values()
    if isinstance(item, dict):
        yield from dict.keys(item)
        yield from dict.values(item)
    elif isinstance(item, list | tuple | set):
        yield from item


def _check(item: Any, in_module: bool) -> None:
    owner = type(item).__name__
    for name, value in _attributes(item).items():
        if callable(getattr(type(item), name, None)) or (name == "_compiled_call_impl" and value):
            raise UnsafePickle(f"replaces the method {name} of a {owner}")
        if name.endswith("_hooks") and isinstance(item, nn.Module):
            _require_weight_hooks(value.values(), owner)
        elif name == "hook" and isinstance(item, WEIGHT_HOOKS):
            _require_weight_hooks([value], owner)
    if isinstance(item, Tensor):
        _check_tensor(item)
    elif in_module and callable(item) and not _belongs_in_module(item):
        raise UnsafePickle(f"keeps the callable {getattr(item, '__name__', owner)} inside a module")


def _belongs_in_module(item: Any) -> bool:
    """Recurrent layers make weak references to their weights as they load."""
    known = isinstance(item, (nn.Module, *WEIGHT_HOOKS)) or item in TRANSFORMER_ACTIVATIONS
    return known or type(item).__name__ == "ReferenceType"


def _require_weight_hooks(hooks: Iterable[Any], owner: str) -> None:
    for hook in hooks:
        if type(hook) not in WEIGHT_HOOKS:
            raise UnsafePickle(f"has {getattr(hook, '__name__', type(hook).__name__)} as a hook of a {owner}")


def _check_tensor(tensor: Tensor) -> None:
    if tensor._backward_hooks:
        raise UnsafePickle("has a hook on a tensor")
    stored = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0
    if tensor.numel() > max(stored // tensor.element_size(), MOST_UNSTORED_ENTRIES):
        raise PastLimit(f"declares a tensor of shape {tuple(tensor.shape)} without storing its entries")


def _size(module: nn.Module, sizes: dict[int, int], depth: int) -> int:
    """The modules in a tree, a shared one counted at each place. A cycle shows as endless depth."""
    if depth > MOST_DEPTH:
        raise PastLimit(f"has modules that contain themselves, or nest more than {MOST_DEPTH} deep")
    if id(module) not in sizes:
        children = [child for child in module._modules.values() if child is not None]
        sizes[id(module)] = 1 + sum(_size(child, sizes, depth + 1) for child in children)
    if sizes[id(module)] > MOST_NODES:
        raise PastLimit(f"has more than {MOST_NODES:,} modules")
    return sizes[id(module)]
