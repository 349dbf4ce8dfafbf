"""Tell whether a user's f(z, x) is activation(W z + injection), which has faster solvers than a black box."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lipcheck.nn.reads import Reads, version
from lipcheck.nn.solvers.problems import Map

_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
_SUMS = {torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__}
_ACTIVATIONS = {
    *(getattr(home, name) for home in (torch, Tensor, functional) for name in ("tanh", "sigmoid", "relu")),
    *(getattr(functional, name) for name in ("softplus", "leaky_relu", "elu", "gelu", "silu", "hardtanh")),
}


@dataclass(frozen=True)
class Parts:
    """The pieces of activation(W z + injection). The tensors are still on the caller's tape."""

    weight: Tensor
    injection: Tensor
    activation: Map
    reads: Reads

    def hide_code(self, earlier: "Parts") -> bool:
        """Whether f has code that Python cannot watch, which may use z. Its results are new in each call."""
        return bool(self.reads.found.keys() - earlier.reads.found.keys() - earlier.reads.made.keys())


def watch(f: Map, z: Tensor, product: Tensor) -> tuple[Tensor, Parts | None]:
    """f(z), and the parts of f if it has that form. `product` is W z, so that f need not compute it.

    The parts are right for z = 0. Only Python is watched, so a solution found from them must be put to f.
    """
    with _StateTrail(z, product) as watcher:
        image = f(z)
    if watcher.weight is None:
        return image, None
    if not watcher.ends_in(image) or image.shape != z.shape:
        # The skipped product left W off the tape, but the caller must still learn that W wants a gradient.
        wanted = image.requires_grad or (watcher.taping and watcher.weight.requires_grad)
        return image.detach().requires_grad_(wanted), None
    injection = image if watcher.injection is None else watcher.injection
    return image, Parts(watcher.weight, injection, watcher.activation, watcher)


class _StateTrail(Reads):
    """Follows the state through one product, some sums and one activation. Any other use ends the trail."""

    def __init__(self, z: Tensor, product: Tensor) -> None:
        super().__init__()
        self.made[id(z)] = z
        self.trail, self.product, self.version = [z], product, version(z)
        self.latest: Tensor | None = z
        self.weight: Tensor | None = None
        self.injection: Tensor | None = None
        self.activation: Map = lambda value: value
        self.taping = torch.is_grad_enabled()  # differs inside a custom Function, whose gradient is its own

    def ends_in(self, tensor: Tensor) -> bool:
        return tensor is self.latest and version(tensor) == self.version

    def call(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        operands = [each for arg in (*args, *kwargs.values()) for each in _items(arg)]
        touched = [each for each in operands if any(each is step for step in self.trail)]
        if not touched or self.latest is None:
            return func(*args, **kwargs)
        follows = len(touched) == 1 and self.ends_in(touched[0]) and torch.is_grad_enabled() == self.taping
        self.latest = self._follow(func, args, kwargs) if follows and self.injection is None else None
        if self.latest is None:
            return func(*args, **kwargs)
        self.trail.append(self.latest)
        self.version = version(self.latest)
        return self.latest

    def _follow(self, func: Callable, args: tuple, kwargs: dict) -> Tensor | None:
        if self.weight is None:
            return None if kwargs or args[0] is not self.latest else self._product(func, *args)
        if func in _SUMS and not kwargs:
            return func(*args)
        if func in _ACTIVATIONS and args and "out" not in kwargs:
            settings = args[1:]
            self.injection = args[0].clone()  # the activation may work in place
            self.activation = lambda value: func(value, *settings, **kwargs)
            return func(*args, **kwargs)
        return None

    def _product(self, func: Callable, z: Tensor, *rest: Any) -> Tensor | None:
        if func is not functional.linear and func not in _PRODUCTS:
            return None
        matrix, bias = rest[0], rest[1] if len(rest) > 1 else None
        if matrix.shape != z.shape[-1:] * 2 or matrix.dtype != z.dtype or matrix.layout != torch.strided:
            return None
        self.weight = matrix if func is functional.linear else matrix.T
        return self.product.clone() if bias is None else self.product + bias


def _items(argument: Any) -> list | tuple:
    return argument if isinstance(argument, list | tuple) else [argument]
