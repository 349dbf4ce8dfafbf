"""Follows the input through memory, so that views, `.data` and in-place edits count as they really act.

Everything is keyed on storages and never on tensors: whatever tensor reads a storage that the input has
reached is known to depend on the input, however that tensor was made.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lipcheck.formats.pytorch.constants import Constants, storage_of
from lipcheck.formats.pytorch.tape import CallSite, Gather, Slot, TapeStep
from lipcheck.graph import Const, Shape


@dataclass(frozen=True)
class StorageLayout:
    """Where a tensor's entries lie in its storage."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    negated: bool = False

    @staticmethod
    def of(tensor: Tensor) -> StorageLayout:
        offset = int(tensor.storage_offset())
        return StorageLayout(
            tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.is_neg() or tensor.is_conj()
        )

    @property
    def end(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1 if math.prod(self.shape) else 0

    @property
    def is_dense(self) -> bool:
        """Whether it takes each place of one stretch of memory exactly once."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    @property
    def is_row_major(self) -> bool:
        strides = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        return self.is_dense and strides == sorted(strides, reverse=True)

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)


@dataclass
class _Writes:
    writes: list[tuple[StorageLayout, Slot | Const]]
    views: dict[StorageLayout, Slot] = field(default_factory=dict)
    """What has been read since the last write."""


class Memory:
    def __init__(self, constants: Constants, steps: list[TapeStep], place: Callable[[str], CallSite]) -> None:
        self._constants, self._steps, self._place = constants, steps, place
        self._regions: WeakKeyDictionary[UntypedStorage, _Writes] = WeakKeyDictionary()
        self.outer: Memory | None = None
        """That of the model, while one of its parts is recorded."""
        self.trespassed = False
        """Whether the part has touched what depends on the model's input there."""

    def _region(self, tensor: Tensor) -> _Writes | None:
        storage = storage_of(tensor)
        self.trespassed |= self.outer is not None and self.outer.depends_on_input(tensor)
        return None if storage is None else self._regions.get(storage)

    def depends_on_input(self, tensor: Tensor) -> bool:
        return self._region(tensor) is not None

    def is_patched(self, tensor: Tensor) -> bool:
        """Whether its storage was written part by part."""
        region = self._region(tensor)
        return region is not None and len(region.writes) > 1

    def read(self, tensor: Tensor) -> Slot | Const:
        region = self._region(tensor)
        if region is None:
            return self._constants.read(tensor)
        layout = StorageLayout.of(tensor)
        if layout not in region.views:
            (_, first), *later = region.writes
            written = [contents for _, contents in region.writes if isinstance(contents, Slot)]
            tokens = all(slot.tokens for slot in written)
            whole = first if isinstance(first, Slot) and not later else Slot((), tensor.dtype, tokens)
            slot = region.views[layout] = Slot(layout.shape, tensor.dtype, whole.tokens, whole.copy_of)
            arguments = (layout, *region.writes)
            self._steps.append(Gather(place=self._place("view"), arguments=arguments, results=(slot,)))
        return region.views[layout]

    def bind(self, tensor: Tensor, slot: Slot) -> None:
        """Note an operator's result: new memory, or a view of what is known."""
        layout = StorageLayout.of(tensor)
        region = self._regions.setdefault(tensor.untyped_storage(), _Writes([(layout, slot)]))
        region.views.setdefault(layout, slot)

    def adopt(self, tensor: Tensor) -> Slot:
        """Take a fresh tensor to depend on the input."""
        slot = Slot(tuple(tensor.shape), tensor.dtype)
        self.bind(tensor, slot)
        return slot

    def survivors(self) -> list[Tensor]:
        """The memory that the input has reached, that is still in use and that will not be put back."""
        return [
            torch.empty(0, dtype=region.writes[0][0].dtype, device=storage.device).set_(storage)
            for storage, region in list(self._regions.items())
            if not self._constants.will_restore(storage)
        ]

    def prepare_write(self, tensor: Tensor) -> None:
        """Call before an edit that depends on the input, to keep the constants that lie around it."""
        if not self.depends_on_input(tensor) and not _fills_storage(tensor):
            flat = tensor.new_empty(0).set_(tensor.untyped_storage())
            around = Const(flat.clone())
            self._regions[tensor.untyped_storage()] = _Writes([(StorageLayout.of(flat), around)])

    def write(self, tensor: Tensor, slot: Slot) -> None:
        layout, region = StorageLayout.of(tensor), self._region(tensor)
        earlier = [] if region is None or _fills_storage(tensor) else region.writes
        kept = [write for write in earlier if write[0] != layout]
        self._regions[tensor.untyped_storage()] = _Writes([*kept, (layout, slot)], {layout: slot})


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and StorageLayout.of(tensor).is_dense
