"""A forward pass that takes gradients itself, which has to be recorded above autograd."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.formats.pytorch.tape import tensors_in

_SPELT_OUT = {"SiluBackward0": torch.ops.aten.silu_backward, "MishBackward0": torch.ops.aten.mish_backward}


class WantsGradients(Exception):
    """The pass ran below autograd, where its gradients are missing or zero."""


class Gradients(Enum):
    """How such a model is called. The first way in which it runs is taken."""

    OWN = "under no_grad"
    ENABLED = "with gradients enabled"
    OF_INPUTS = "on inputs that require gradients"

    @property
    def following(self) -> Gradients | None:
        return dict(zip(Gradients, list(Gradients)[1:], strict=False)).get(self)

    @property
    def assumption(self) -> str:
        return f"The model takes gradients itself, and the bound is for a call {self.value}."


def uses_autograd(func: Any, arguments: Any) -> bool:
    """Whether the call takes a derivative, or would go on autograd's tape for more than a parameter.

    The second matters as `torch.func` and `torch.autograd.functional` give zeros for what is not on it.
    """
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward, torch._make_dual):
        return True
    if not torch.is_grad_enabled():
        return False
    tracked = (each for each in tensors_in(arguments) if each.requires_grad)
    return any(not isinstance(each if each._base is None else each._base, nn.Parameter) for each in tracked)


def keep_slope_whole(result: Any) -> None:
    """Under create_graph, torch spells two slopes out in products that have no constant.

    A hook writes the same numbers over them by the single operator. Autograd's own tape stays as it is.
    """
    node: Any = result.grad_fn if isinstance(result, Tensor) and torch.is_grad_enabled() else None
    if node is not None and node.name() in _SPELT_OUT and not node.metadata.get(__name__):
        node.metadata[__name__] = node.register_hook(_overwrite_slope)


def _overwrite_slope(results: Any, gradients: Any) -> None:
    node = torch._C._current_autograd_node()
    if torch.is_grad_enabled() and results[0] is not None:
        with torch.no_grad():
            results[0].copy_(_SPELT_OUT[node.name()](gradients[0], node._saved_self))  # type: ignore[attr-defined]
