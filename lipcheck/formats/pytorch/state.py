"""Everything that a forward pass can change besides the contents of tensors, noted and put back."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lipcheck.errors import ModelError
from lipcheck.formats.pytorch.constants import Constants
from lipcheck.nn.edits import Editable

_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


def require_weights(module: nn.Module) -> None:
    for key, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ModelError(
                f"'{key}' has no values yet, as it is lazy or on the meta device. "
                "Load the model's weights first."
            )


def switch_to_eval(module: nn.Module) -> None:
    # An exported program refuses the call: its mode was fixed when it was exported.
    with suppress(NotImplementedError):
        module.eval()


@contextmanager
def preserved(module: nn.Module) -> Iterator[Constants]:
    """Undo on leaving what was done to the attributes, hooks, flags and tensors, and to global state."""
    for part in module.modules():
        if isinstance(part, Editable):
            part.take_edits()
    containers = [(each, each.copy()) for part in module.modules() for each in _containers(part)]
    tensors = [(tensor, tensor.data) for tensor in [*module.parameters(), *module.buffers()]]
    scripted = [(owner, name, owner.getattr(name)) for _, owner, name in script_attributes(module)]
    gpus = {tensor.device.index for tensor, _ in tensors if tensor.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    constants, validates = Constants(module), Distribution._validate_args
    gradients = [(each, each.grad) for each in module.parameters() if each.is_leaf]
    try:
        for parameter, gradient in gradients:
            if gradient is not None:  # A pass that calls backward() adds to it in place.
                parameter.grad = gradient.clone()
        with torch.random.fork_rng(devices=gpus):
            yield constants
    finally:
        constants.undo_edits()
        for container, contents in containers:
            _refill(container, contents)
        for tensor, data in tensors:
            tensor.data = data
        for parameter, gradient in gradients:
            parameter.grad = gradient
        Distribution._validate_args = validates
        for owner, name, value in scripted:
            owner.setattr(name, value)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _containers(module: nn.Module) -> list[_Container]:
    attributes = vars(module)
    return [
        attributes,
        *(each for each in attributes.values() if isinstance(each, dict | list | set | deque)),
    ]


def _refill(container: Any, contents: Any) -> None:
    if container or contents:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def script_attributes(root: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """TorchScript keeps its attributes out of Python's sight."""
    for path, module in root.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            owner: Any = module._c
            for name, value in torch._C._jit_debug_module_iterators(owner)["named_attributes"]:  # type: ignore[attr-defined]
                if isinstance(value, Tensor | int | float | list | dict | None):
                    yield path, owner, name


def outside_randomness() -> tuple[Any, ...]:
    """Changes whenever Python's or numpy's global generator is used."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position  # type: ignore[arg-type]
