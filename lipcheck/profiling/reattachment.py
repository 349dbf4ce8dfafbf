"""Keeps on autograd's tape what a model takes off it, as its outputs move all the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lipcheck.profiling.origins import unwrapped

_DERIVATIVES = {"grad", "backward"}
_NAMES = {"detach", "detach_", "_set_grad_enabled", "requires_grad_", "retain_grad", *_DERIVATIVES}
_DATA: Any = Tensor.data
_REQUIRE = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def varies(value: object) -> bool:
    """Whether it depends on the input through autograd. The stored tensors need no gradient."""
    return isinstance(value, Tensor) and unwrapped(value).requires_grad


def touches_tape(func: Any, name: str, args: Sequence[Any]) -> bool:
    is_copy = func is torch.tensor and bool(args) and isinstance(args[0], Tensor)
    return is_copy or name in _NAMES or func in (_DATA.__get__, _DATA.__set__, _REQUIRE)


class Reattachment:
    """Of one run. If it is off, it only notes what the model does."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on, self.detaches, self.differentiates = is_on, False, False
        self._leaves: dict[int, Tensor] = {}
        """What the model takes for leaves, and may read the `.grad` of."""

    def call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        marks = name in ("requires_grad_", "retain_grad") or func == _REQUIRE
        if marks:
            self._leaves[id(args[0])] = args[0]
        is_cut = torch.is_grad_enabled() and (name in ("_set_grad_enabled", *_DERIVATIVES) or varies(args[0]))
        self.detaches |= is_cut
        self.differentiates |= is_cut and name in _DERIVATIVES
        if not (is_cut and self.is_on):
            return func(*args, **kwargs)
        if name in _DERIVATIVES:
            with ExitStack() as hooks:
                for each in self._leaves.values() if name == "backward" else ():
                    if not each.is_leaf:
                        hooks.enter_context(each.register_hook(partial(_accumulate, each)))
                return func(*args, **{**kwargs, "create_graph": True, "retain_graph": True})
        if name == "_set_grad_enabled":
            return None
        if func is torch.tensor:
            return args[0].to(kwargs.get("device"), kwargs.get("dtype"), copy=True)
        if func == _DATA.__set__:
            return args[0].copy_(args[1]) if args[0].shape == args[1].shape else func(*args)
        return args[0] if marks else args[0].view_as(args[0])

    def release(self, inputs: Iterable[Tensor]) -> None:
        """A taped `.grad` and its tensor would keep each other alive."""
        leaves, self._leaves = self._leaves, {}
        for each in (*leaves.values(), *inputs) if self.differentiates else ():
            each.grad = None


def _accumulate(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient
