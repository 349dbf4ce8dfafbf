"""Follows which tensors derive from a model's tokens, whatever values those have in one run."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import _functorch
from torch.utils._pytree import tree_map_only

from lipcheck.formats.pytorch.constants import storage_of
from lipcheck.formats.pytorch.dispatch import EagerDispatchMode

_SHAPE_ONLY = re.compile(r"new_|\w+_like$")
_PICKS = re.compile(r"_*(unsafe_)?(index|gather|take|scatter|embedding|nll_loss|ctc_loss|pack_padded)")
"""Their whole numbers only say which entries to take."""
_MASKS = {"sign", "argmax", "argmin"}
_MOVES = {"_to_copy", "clone", "index", "index_select", "flip", "roll", "repeat", "cat"}
_KEEPS_CODES = _MOVES | {"gather", "round", "floor", "clamp", "abs", "nan_to_num", "add", "sub"}
"""What may lie between a column of real numbers and its cast to a category."""


@dataclass(frozen=True, eq=False)
class Origin:
    inputs: frozenset[str]
    values: frozenset[str]
    """The inputs whose numbers it carries. A mask, and a position that is counted on one, carry none."""
    labels: Callable[[], Tensor]
    """For each entry of its storage. Entries with one label are equal at every input."""
    is_real: bool = False
    """Of a real input, some of whose columns may yet be cast to tokens."""


def unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


class Origins(EagerDispatchMode):
    """Below vmap and TorchScript, and by storage, so that views and edits in place need no rule."""

    def __init__(self, on_cast: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.numbers = set[str]()
        """The inputs whose whole numbers have entered a sum or a product with something that varies."""
        self._known, self._serials, self._on_cast = dict[UntypedStorage | None, Origin](), count(), on_cast

    def start_at(self, name: str, tensor: Tensor, *, is_mask: bool) -> None:
        names, plain = frozenset([name]), unwrapped(tensor)
        self._known[storage_of(plain)] = Origin(
            names, frozenset() if is_mask else names, self._unique(plain), tensor.is_floating_point()
        )

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(storage_of(unwrapped(tensor)), None)

    def of(self, tensor: Tensor) -> Origin | None:
        """Only where it is from whole numbers."""
        origin = self._find(unwrapped(tensor))
        return None if origin is None or origin.is_real else origin

    def values_in(self, tensor: Tensor) -> frozenset[str]:
        return origin.values if (origin := self.of(tensor)) else frozenset()

    def labels_of(self, tensor: Tensor) -> list[int]:
        """In one sample. Those of a stack went the same way."""
        labels = _laid_out(self._known[storage_of(plain := unwrapped(tensor))], plain)
        one = labels if plain is tensor else labels.select(_functorch.maybe_get_bdim(tensor), 0)
        return one.flatten().tolist()

    def only_if_concerned(self, arguments: Sequence[Any]) -> AbstractContextManager[Any]:
        """Most calls have no such tensor, and need not pay for a mode."""
        if not self._known or any(self._find(unwrapped(each)) for each in _tensors(arguments)):
            return nullcontext()
        return torch._C._DisableTorchDispatch()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func._opname
        if func.is_view:
            return result
        given = _tensors((*args, *(kwargs or {}).values()))
        known = {id(each): origin for each in given if (origin := self._find(each))}
        if not known or _SHAPE_ONLY.match(name):
            return result
        if all(origin.is_real for origin in known.values()):
            if name not in _KEEPS_CODES or result.dtype == torch.bool:
                return result
            result = result if result.is_floating_point() else self._on_cast(result)
        elif any(each.requires_grad for each in given) and any(
            map(Tensor.is_floating_point, _tensors(result))
        ):
            used = (each for each in given if each.is_floating_point() or not _PICKS.match(name))
            self.numbers.update(*map(self.values_in, used))
            return result
        elif _PICKS.match(name) and id(args[0]) not in known and _is_uniform(func, args[0]):
            return result
        for place, each in enumerate(_tensors(result)):
            self._derive(each, place, func, args, kwargs or {}, known)
        return result

    def _find(self, plain: Tensor) -> Origin | None:
        origin = self._known.get(storage_of(plain))
        return origin if origin and (origin.is_real or not plain.requires_grad) else None

    def _derive(
        self, result: Tensor, place: int, func: Any, args: Any, kwargs: Any, known: Mapping[int, Origin]
    ) -> None:
        storage, is_edit = storage_of(result), func._schema.is_mutable
        if storage in self._known and not is_edit:
            return
        is_mask = result.dtype == torch.bool or func._opname in _MASKS
        self._known[storage] = Origin(
            frozenset().union(*(each.inputs for each in known.values())),
            frozenset().union(*(each.values for each in known.values() if not is_mask)),
            self._unique(result)
            if is_edit
            else cache(partial(_labels, result, place, func, args, kwargs, known)),
            result.is_floating_point() and all(each.is_real for each in known.values()),
        )

    def _unique(self, tensor: Tensor) -> Callable[[], Tensor]:
        return cache(partial(_counted, tensor, ("unique", next(self._serials))))


def _tensors(nest: Any) -> list[Tensor]:
    """Several times as quick as pytree, which matters at every call."""
    if isinstance(nest, list | tuple):
        return [tensor for each in nest for tensor in _tensors(each)]
    return [nest] if isinstance(nest, Tensor) else []


def _is_uniform(func: Any, table: Tensor) -> bool:
    """What is picked from one number, as default token types are, depends on no index."""
    is_read = func._opname in ("gather", "index", "index_select") and not table.is_floating_point()
    return is_read and len(table.unique()) == 1


def _laid_out(origin: Origin, tensor: Tensor) -> Tensor:
    return origin.labels().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _counted(tensor: Tensor, recipe: object) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.arange(length, device=tensor.device) + (hash(repr(recipe)) >> 1)


def _labels(
    result: Tensor, place: int, func: Any, args: Any, kwargs: Any, known: Mapping[int, Origin]
) -> Tensor:
    """Entries that are only moved keep their labels. Others get the same ones from the same computation."""
    labelled = tree_map_only(
        Tensor, lambda x: _laid_out(known[id(x)], x) if id(x) in known else x, (args, kwargs)
    )
    labels = _counted(result, (func, place, tree_map_only(Tensor, Tensor.tolist, labelled)))
    if func._opname in _MOVES and known.keys() == set(map(id, _tensors(args[0]))):
        moved = labelled[0][0] if func._opname == "_to_copy" else func(*labelled[0], **labelled[1])
        labels.as_strided(result.shape, result.stride(), result.storage_offset()).copy_(moved)
    return labels
