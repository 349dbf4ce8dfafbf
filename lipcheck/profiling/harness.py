"""Sets a module up to be differentiated, and puts it back."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction

from lipcheck.formats.pytorch.constants import storage_of
from lipcheck.formats.pytorch.implicit import LAYERS
from lipcheck.formats.pytorch.scopes import Scopes
from lipcheck.formats.pytorch.state import preserved
from lipcheck.profiling.onednn import Kernels

if TYPE_CHECKING:
    from lipcheck.profiling.modules import ModuleSubject


class Harness:
    """A module that is set up to be differentiated, with the hooks through which a subject follows it."""

    def __init__(self, root: nn.Module, widened: set[torch.dtype]) -> None:
        """`widened` has the dtypes of its tensors that float32 stands in for."""
        self.widened = widened
        self.has_tables = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in root.modules())
        self.root, self.active, self.kernels = root, list["ModuleSubject"](), Kernels()
        stored = reversed([*root.named_parameters(), *root.named_buffers()])
        self._keys = {_address(tensor): key for key, tensor in stored}
        self.scopes = Scopes(lambda: bool(self.active), lambda _: 0, self._leave)
        self.scopes.follow(root.named_modules(), self._label)
        for layer in (each for each in root.modules() if isinstance(each, LAYERS)):
            layer.register_forward_pre_hook(partial(self._count_solvers, 1))
            layer.register_forward_hook(partial(self._count_solvers, -1), always_call=True)

    def key_of(self, weight: Tensor) -> str | None:
        return self._keys.get(_address(weight))

    def _label(self, tensor: Tensor, key: str) -> None:
        self._keys[_address(tensor)] = key

    def _leave(self, path: str, _: int, returned: Any) -> None:
        self.active[-1].note_end(path, returned)

    def _count_solvers(self, step: int, *_: Any) -> None:
        """An implicit layer has its own gradient, and its solver's steps are no layers."""
        if self.active:
            self.active[-1].mode.solvers += step


def _address(tensor: Tensor) -> int:
    return 0 if (storage := storage_of(tensor)) is None else storage.data_ptr()


@contextmanager
def harnessed(root: nn.Module, device: str) -> Iterator[Harness]:
    """With copies of its tensors, in float32 at least and without gradients. Nothing stays changed."""
    with ExitStack() as stack:
        stack.enter_context(preserved(root))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused kernels have no second backward pass.
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device != "cpu":
            has_cells = any(isinstance(each, nn.RNNBase) for each in root.modules())
            stack.enter_context(torch.backends.cudnn.flags(enabled=not has_cells, allow_tf32=False))
        # A reentrant checkpoint hides its code from `autograd.grad`, and only saves memory.
        CheckpointFunction.apply = _unchecked  # type: ignore[method-assign, assignment]
        stack.callback(delattr, CheckpointFunction, "apply")
        stored = (*root.parameters(), *root.buffers())
        widened = {tensor.dtype for tensor in stored} & {torch.float16, torch.bfloat16}
        for tensor in stored:
            if tensor.requires_grad and tensor.is_leaf:
                stack.callback(tensor.requires_grad_)
                tensor.requires_grad_(False)
            dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None
            tensor.data = tensor.data.to(device, dtype, copy=True)
        yield Harness(root, widened)


def _unchecked(run: Callable[..., Any], _: bool, *args: Any) -> Any:
    return run(*args)
