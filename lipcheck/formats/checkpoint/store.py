"""What every container of tensors offers, whatever its format."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lipcheck.formats.model import Change
from lipcheck.graph import Shape


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a file or a module. Its entries may still be on disk."""

    name: str
    address: Hashable
    """Where it lies in its store. Tied tensors have the same address."""
    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor]
    memory_order: tuple[int, ...] = ()
    """Its axes from the slowest to the fastest, where it may be a transposed view of another tensor."""
    annotated: bool = False
    """Whether its file holds more than tensors, such as numbers or metadata."""

    def as_addressed(self, value: Tensor) -> Tensor:
        """A value of this shape, arranged alike for every tensor that has this address."""
        return value.permute(self.memory_order) if self.memory_order else value

    @property
    def size(self) -> int:
        return math.prod(self.shape)


StateDict = Mapping[str, Stored]

Edits = Mapping[Hashable, Change]
"""For the tensor at each address, a factor, or a new value as `Stored.as_addressed` arranges it."""


class Store(Protocol):
    @property
    def groups(self) -> Mapping[str, StateDict]:
        """Each state dict, under its place in the file: "" for a bare one, else such as "state_dict"."""

    def sha256(self) -> str: ...

    def write(self, edits: Edits, destination: Path) -> None: ...


def is_matrix(stored: Stored) -> bool:
    return len(stored.shape) > 1 and stored.dtype.is_floating_point


def some(keys: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(keys[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)


def in_memory(groups: Mapping[str, Mapping[str, Tensor]], *, annotated: bool = False) -> dict[str, StateDict]:
    """An address is the first (group, key) that shows the same memory, so it survives loading again."""
    addresses: dict[Hashable, Hashable] = {}

    def stored(group: str, key: str, tensor: Tensor) -> Stored:
        address = addresses.setdefault(_memory(tensor), (group, key))
        order = _memory_order(tensor)
        return Stored(key, address, tuple(tensor.shape), tensor.dtype, tensor.detach, order, annotated)

    return {
        group: {key: stored(group, key, tensor) for key, tensor in tensors.items()}
        for group, tensors in groups.items()
    }


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    axes = range(tensor.dim()) if tensor.layout == torch.strided else ()
    return tuple(sorted(axes, key=lambda axis: (-tensor.stride()[axis], -tensor.shape[axis])))


def _memory(tensor: Tensor) -> Hashable:
    """The same for a tensor and its transpose, as in a tied autoencoder."""
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tuple(sorted(zip(tensor.stride(), tensor.shape, strict=True)))
