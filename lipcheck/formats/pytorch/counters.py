"""The numbers that a module keeps between calls. One that changes could steer a later call."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lipcheck.formats.pytorch.scopes import joined
from lipcheck.formats.pytorch.state import script_attributes


class WriteOnlyNumber:
    """Stands in for a number. It can be added to and not read, so a pass that succeeds does not use it."""

    def __add__(self, other: object) -> WriteOnlyNumber:
        return self if isinstance(other, int | float | WriteOnlyNumber) else self._read()

    def _read(self, *_: Any) -> NoReturn:
        raise TypeError("a counter was read")

    __radd__ = __sub__ = __add__
    __bool__ = __eq__ = __hash__ = __repr__ = _read


class Counters:
    """`used` holds the keys of the stored tensors that reached Python or the tape."""

    def __init__(self, module: nn.Module, path: str, used: Set[str]) -> None:
        self.module, self.path, self.used = module, path, used
        self.before = self._figures()

    def changed(self) -> list[str]:
        now = self._figures()
        return [key for key, before in self.before.items() if now.get(key, before) != before]

    def blind(self) -> None:
        """Put a WriteOnlyNumber in place of each plain number that has changed."""
        changed = set(self.changed())
        for key, holder, place in list(self._numbers()):
            if key in changed:
                holder[place] = WriteOnlyNumber()

    def is_plain(self, key: str) -> bool:
        """Whether it is a Python number. One that a pass sets afresh drops its stand-in, and is harmless."""
        return any(key == each for each, _, _ in self._numbers())

    def _numbers(self) -> Iterator[tuple[str, Any, Any]]:
        """Attributes, and the entries of attributes that are dicts or lists."""
        for path, module in self.module.named_modules(prefix=self.path):
            for name, value in vars(module).items():
                if isinstance(value, int | float):
                    yield joined(path, name), vars(module), name
                elif isinstance(value, dict | list):
                    for place, entry in value.items() if isinstance(value, dict) else enumerate(value):
                        if isinstance(entry, int | float):
                            yield f"{joined(path, name)}[{place!r}]", value, place

    def _figures(self) -> dict[str, str]:
        figures = {key: holder[place] for key, holder, place in self._numbers()}
        for path, owner, name in script_attributes(self.module):
            if isinstance(value := owner.getattr(name), int | float):
                figures[joined(joined(self.path, path), name)] = value
        for path, module in self.module.named_modules(prefix=self.path):
            for name, value in [*vars(module).items(), *module._buffers.items()]:
                if isinstance(value, Tensor) and joined(path, name) in self.used:
                    figures[joined(path, name)] = value.sum(dtype=torch.float64).item()
        return {key: repr(value) for key, value in figures.items()}
