"""Looks into the Python objects that a model takes and returns."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves


def attributes_in(whole: Any, seen: set[int] | None = None) -> Iterator[tuple[Any, str, Any]]:
    """The owner, name and value of each, in dataclasses and other objects at any depth. Code is left out."""
    seen = set() if seen is None else seen
    for item in tree_leaves(whole):
        if id(item) not in seen:
            seen.add(id(item))
            for name, value in _attributes(item).items():
                yield item, name, value
                yield from attributes_in(value, seen)


def _attributes(item: Any) -> dict[str, Any]:
    if callable(item) or isinstance(item, Tensor | Enum | ModuleType):
        return {}
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    return {each.name: getattr(item, each.name, None) for each in fields} | getattr(item, "__dict__", {})


def plain_numbers(returned: Any) -> list[float]:
    """The real numbers that are in no tensor."""
    leaves = tree_leaves([returned, *(value for _, _, value in attributes_in(returned))])
    arrays = (
        np.ravel(each) for each in leaves if isinstance(each, float | complex | np.inexact | np.ndarray)
    )
    reals = (part for each in arrays if each.dtype.kind in "fc" for part in (each.real, each.imag))
    return [number for part in reals for number in part.tolist()]


def described(item: Any, around: tuple[int, ...] = ()) -> dict[str, str]:
    """What is no tensor in it, by its path, in words that stay the same from one process to the next."""
    if item is None or isinstance(item, Tensor) or id(item) in around:
        return {}
    if isinstance(item, Mapping):
        parts = dict(item)
    elif isinstance(item, list | tuple):
        parts = dict(enumerate(item))
    elif not (parts := _attributes(item)):
        return {"": _spelt(item)}
    return {
        f"{key}.{path}".rstrip("."): words
        for key, part in parts.items()
        for path, words in described(part, (*around, id(item))).items()
    }


def _spelt(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"sha256:{hashlib.sha256(repr(item.tolist()).encode()).hexdigest()}"
    if isinstance(item, set | frozenset):
        return repr(sorted(map(_spelt, item)))
    words = repr(item)
    return getattr(item, "__qualname__", type(item).__qualname__) if " at 0x" in words else words
