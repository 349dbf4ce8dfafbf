"""Knows which module is running, and names each step after it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lipcheck.formats.pytorch.tape import CallSite

_WEIGHT_SUFFIX = re.compile(r"(^|[._])(weight|running_mean)$|(^|\.)weight_ih(_l0)?$")
_WEIGHTED = re.compile(r"linear|conv|mm$|matmul|mv$|norm|embedding|prelu|lstm|gru|rnn")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def layer_name(key: str) -> str:
    """The layer that a stored weight stands for: `fc` for `fc.weight`."""
    return _WEIGHT_SUFFIX.sub("", key)


def ties_of(root: nn.Module) -> dict[str, tuple[str, ...]]:
    """A saved program has an object for each name of a shared tensor, so those are told by their memory."""
    names: dict[object, list[str]] = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        names[id(module)].append(path)
        for name, each in (*module._parameters.items(), *module._buffers.items()):
            if type(each) in (Tensor, nn.Parameter) and each is not None and each.layout == torch.strided:
                names[each.data_ptr() or id(each), each.numel()].append(joined(path, name))
    return {name: tuple(group) for group in names.values() if len(group) > 1 for name in group}


def hooked_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that spectral_norm, weight_norm and pruning hooks compute before each call."""
    for name, value in vars(module).items():
        stored = {f"{name}_orig", f"{name}_v"}
        if isinstance(value, Tensor) and not stored.isdisjoint(module._parameters):
            yield name, value


def is_torch_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own layers, or a subclass that holds no further layers."""
    if any(name != "parametrizations" for name, _ in module.named_children()):
        return False
    homes = (kind.__module__ for kind in type(module).__mro__ if kind is not nn.Module)
    return any(home.startswith("torch.nn.modules.") for home in homes)


@dataclass(frozen=True)
class ModuleCall:
    """The start of a call of a module. `target` is the module, or its `forward` where that is called."""

    path: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class _CallFrame:
    place: CallSite
    start: int = 0
    in_forward: bool = False


class TrackedForward(partial):
    """A module's `forward`, wrapped so that a call which passes the hooks by is seen too."""


class Scopes:
    def __init__(
        self,
        is_on: Callable[[], bool],
        enter: Callable[[ModuleCall], int],
        leave: Callable[[str, int, Any], None],
    ) -> None:
        """`leave` gets the module's path, what `enter` returned, and the module's output."""
        self._is_on, self._on_entry, self._on_leaving = is_on, enter, leave
        self._stack = [_CallFrame(CallSite(""))]
        self._visits = count(1)
        self._called = ""

    @contextmanager
    def inside(self, operator: str) -> Iterator[None]:
        """The parts of an operator go by the name that the user called."""
        outer = self._called
        self._called = outer or operator
        try:
            yield
        finally:
            self._called = outer

    def place(self, operator: str, sources: Sequence[str] = ()) -> CallSite:
        """The running layer; else the owner of the weight in use; else the module and the operator."""
        running = self._stack[-1].place
        if running.visit:
            return running
        weights = sorted(sources, key=lambda key: (not _WEIGHT_SUFFIX.search(key), key.endswith("bias")))
        if weights and _WEIGHTED.search(operator) and (owner := layer_name(weights[0])):
            return CallSite(owner, owns_weight=True)
        return CallSite(joined(running.name, (self._called or operator).lstrip("_")))

    def follow(self, modules: Iterable[tuple[str, nn.Module]], label: Callable[[Tensor, str], None]) -> None:
        """Hook every module, around its own hooks. TorchScript modules take no hooks."""
        for path, module in modules:
            if isinstance(module, torch.jit.ScriptModule) or "parametrizations" in path.split("."):
                continue
            if path:
                is_layer = is_torch_layer(module)
                enter = partial(self._enter, path, is_layer)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(partial(self._leave, path), always_call=True)
                forward = TrackedForward(self._forward, path, is_layer, module, module.forward)
                vars(module)["forward"] = update_wrapper(forward, module.forward, updated=())
            if any(hooked_weights(module)):
                module.register_forward_pre_hook(partial(_label_hooked, path, label))
            if parametrize.is_parametrized(module):
                for name, chain in module.get_submodule("parametrizations").named_children():
                    chain.register_forward_hook(partial(_label_result, joined(path, name), label))

    def _enter(self, path: str, is_layer: bool, target: Any, args: Any, kwargs: Any) -> None:
        if self._is_on():
            frame = _CallFrame(CallSite(path, next(self._visits) if is_layer else 0))
            self._stack.append(frame)
            frame.start = self._on_entry(ModuleCall(path, target, args, kwargs))

    def _leave(self, path: str, _: Any, __: Any, output: Any) -> None:
        if self._is_on():
            self._on_leaving(path, self._stack[-1].start, output)
            self._stack.pop()

    def _forward(
        self, path: str, is_layer: bool, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_on():
            return forward(*args, **kwargs)
        frame, output = self._stack[-1], None
        direct = frame.place.name != path or frame.in_forward
        try:
            if direct:
                self._enter(path, is_layer, lambda *a, **k: module.forward(*a, **k), args, kwargs)
            self._stack[-1].in_forward = True
            output = forward(*args, **kwargs)
        finally:
            if direct:
                self._leave(path, module, args, output)
        return output


def _label_hooked(path: str, label: Callable[[Tensor, str], None], module: nn.Module, _: Any) -> None:
    for name, tensor in hooked_weights(module):
        label(tensor, joined(path, name))


def _label_result(key: str, label: Callable[[Tensor, str], None], _: Any, __: Any, tensor: Tensor) -> None:
    label(tensor, key)
