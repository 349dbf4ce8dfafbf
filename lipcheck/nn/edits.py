"""Notices edits of a computed weight, such as `nn.init` makes. Torch would drop them without a word."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor

from lipcheck.errors import UsageError

_MOST_LENT = 4
"""An initialiser may read the weight again, for its shape, before it writes to what it read first."""


class Editable(nn.Module):
    """A parametrization that takes edits of its result."""

    def take_edits(self) -> None:
        raise NotImplementedError


class Edits:
    """Remembers the weights that were handed out between forward passes, and what they held."""

    def __init__(self) -> None:
        self.depth = 0
        self.lent: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_MOST_LENT)

    def __getstate__(self) -> dict[str, Any]:
        """A tensor on the tape cannot be copied."""
        lent = [(each.detach(), before, _leaf(stored)) for each, before, stored in self.lent]
        return {"depth": 0, "lent": deque(lent, maxlen=_MOST_LENT)}

    def enter(self, *_: Any) -> None:
        self.depth += 1

    def leave(self, *_: Any) -> None:
        self.depth = max(0, self.depth - 1)

    def lend(self, computed: Tensor, stored: Tensor) -> None:
        if not self.depth and not is_functorch_wrapped_tensor(computed):
            self.lent.append((computed, computed.detach().clone(), stored))

    def apply(self) -> Tensor | None:
        """Write the latest edit into the stored weight, and return that. None if nothing was edited."""
        edited = [(each, stored) for each, before, stored in self.lent if _differs(each.detach(), before)]
        if edited or self.depth:
            self.lent.clear()
        if not edited:
            return None
        computed, stored = edited[-1]
        if not isinstance(stored, nn.Parameter):
            raise UsageError(
                "A constrained weight was edited, but another parametrization computes it, so the edit is "
                "lost. Initialise the layer before you call constrain."
            )
        stored.data.copy_(computed.detach())
        return stored


def unhook(module: nn.Module, in_use: Collection[Edits] = ()) -> None:
    """The hooks of a constraint that is baked in would keep a pickle from loading without trust."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key, hook in list(hooks.items()):
            if isinstance(owner := getattr(hook, "__self__", None), Edits) and owner not in in_use:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach()


def _differs(a: Tensor, b: Tensor) -> bool:
    return not a.equal(b) and not a.nan_to_num().equal(b.nan_to_num())
