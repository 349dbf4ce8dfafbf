"""The tensors of a pass that do not depend on the input: where they come from, and how edits are undone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from lipcheck.graph import Const

# Scaling the first argument of these by c > 0 scales the result by c.
_PROPORTIONAL = {
    "to", "_to_copy", "type_as", "clone", "contiguous", "reshape", "flatten", "_unsafe_view", "repeat",
    "tile", "flip", "roll", "neg", "abs", "div", "index", "index_select", "embedding", "tril", "triu", "sum",
    "mean",
}  # fmt: skip
HELD = "a held input"
"""Stands among the stored tensors that a constant was computed from."""


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def plain(tensor: Tensor) -> Tensor:
    """On the CPU, and fit for autograd, which refuses what was made under `torch.inference_mode`."""
    return tensor.data.to("cpu", copy=tensor.is_inference())


@dataclass(frozen=True)
class Origin:
    source: str | None = None
    """The stored tensor that the constant is proportional to."""
    uses: frozenset[str] = frozenset()
    """Every stored tensor that it was computed from."""


class Constants:
    """Lends constants to tapes without copying them, and copies only when their memory is about to change."""

    def __init__(self, module: nn.Module) -> None:
        self._origins: WeakKeyDictionary[UntypedStorage, list[tuple[range, Origin]]] = WeakKeyDictionary()
        self._lent: WeakKeyDictionary[UntypedStorage, list[Tensor]] = WeakKeyDictionary()
        self._temporary: WeakSet[UntypedStorage] = WeakSet()
        self._originals: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._uses: WeakKeyDictionary[Const, frozenset[str]] = WeakKeyDictionary()
        for path, part in module.named_modules():
            for name, value in vars(part).items():
                if isinstance(value, Tensor):
                    self._note(value, Origin(None, frozenset([f"{path}.{name}".lstrip(".")])))
        # Later labels win, so that tied tensors go by their first key.
        for key, tensor in reversed([*module.named_parameters(), *module.named_buffers()]):
            self.label(tensor, key)

    def label(self, tensor: Tensor, key: str) -> None:
        self._note(tensor, Origin(key, frozenset([key])))

    def hold(self, tensor: Tensor) -> None:
        self._note(tensor, Origin(None, frozenset([HELD])))

    def _note(self, tensor: Tensor, origin: Origin) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._origins.setdefault(storage, []).append((_span(tensor), origin))

    def origin(self, tensor: Tensor) -> Origin:
        """Several stored tensors can lie side by side in one storage."""
        storage = storage_of(tensor)
        known = () if storage is None else self._origins.get(storage, ())
        if known and (span := _span(tensor)):
            for held, origin in reversed(known):
                if span[0] in held and span[-1] in held:
                    return origin
        return Origin()

    def read(self, tensor: Tensor) -> Const:
        storage = storage_of(tensor)
        if storage is None:
            const = Const(tensor.detach().to_dense().cpu())
            self._uses[const] = frozenset(["a sparse tensor"])
            return const
        lent = plain(tensor)
        self._lent.setdefault(storage, []).append(lent)
        origin = self.origin(tensor)
        const = Const(lent, origin.source)
        self._uses[const] = origin.uses
        return const

    def uses_of(self, const: Const) -> frozenset[str]:
        return self._uses.get(const, frozenset())

    def computed(self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Note the results of an operator on constants. Views and edits share their operand's storage."""
        origin = _derived(name, [self.origin(operand) for operand in operands])
        shared = [storage_of(operand) for operand in operands]
        for result in results:
            storage = storage_of(result)
            if storage is not None and not any(storage is other for other in shared):
                self._temporary.add(storage)
                self._note(result, origin)

    def edited(self, name: str, operands: Sequence[Tensor], tensor: Tensor) -> None:
        origin = _derived(name, [self.origin(operand) for operand in operands])
        self._note(tensor, Origin(None, origin.uses))

    def protect(self, tensor: Tensor) -> None:
        """Call before the tensor is written to."""
        storage = storage_of(tensor)
        if storage is not None:
            self._recall(storage)
            if storage not in self._temporary and storage not in self._originals:
                self._originals[storage] = storage.clone()

    def will_restore(self, storage: UntypedStorage) -> bool:
        return storage in self._originals

    def _recall(self, storage: UntypedStorage) -> None:
        for lent in self._lent.pop(storage, ()):
            lent.data = lent.clone()

    def recall_all(self) -> None:
        """Give the tapes copies of their own, ahead of edits that will not be announced."""
        for storage in list(self._lent):
            self._recall(storage)

    def undo_edits(self) -> None:
        for storage, original in list(self._originals.items()):
            self._recall(storage)
            if storage.nbytes() != original.nbytes():
                storage.resize_(original.nbytes())
            storage.copy_(original)


def _span(tensor: Tensor) -> range:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return range(start, start + reach + 1 if tensor.numel() else start)


def _derived(name: str, origins: Sequence[Origin]) -> Origin:
    uses = frozenset[str]().union(*(origin.uses for origin in origins))
    candidates = origins if name == "mul" else origins[:1] if name in _PROPORTIONAL else []
    for candidate in candidates:
        if candidate.source and sum(candidate.source in origin.uses for origin in origins) == 1:
            return Origin(candidate.source, uses)
    return Origin(None, uses)
