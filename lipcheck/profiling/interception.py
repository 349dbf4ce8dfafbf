"""Sees the calls of torch that a module makes, and hands its linear layers and lookups to a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lipcheck.formats.pytorch.scopes import Scopes
from lipcheck.profiling.onednn import Kernels
from lipcheck.profiling.trace import LinearMap, Map, Trace

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)} | {"convolution"}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm"}
_LEAVE_TORCH = {"numpy", "__array__", "__deepcopy__"}
_GEOMETRY = ("bias", "stride", "padding", "dilation", "groups")

# Attention is one call to a mode, unless it takes itself to be alone.
_ATTENTION = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class _OnStack(torch.autograd.Function):
    """Under `torch.vmap`, calls a function on all the samples at once."""

    @staticmethod
    def forward(fn: Map, x: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple, fn: Map, x: Tensor) -> tuple[Tensor, int]:
        return fn(x.movedim(axes[1], 0)), 0


def varies(value: object) -> bool:
    """Whether it depends on the input through autograd. The stored tensors need no gradient."""
    while isinstance(value, Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        value = _functorch.get_unwrapped(value)
    return isinstance(value, Tensor) and value.requires_grad


def _is_constant(value: object) -> bool:
    return not (isinstance(value, Tensor) and (value.requires_grad or _functorch.maybe_get_level(value) > 0))


class Interception(TorchFunctionMode):
    def __init__(
        self,
        trace: Trace,
        scopes: Scopes,
        kernels: Kernels,
        key_of: Callable[[Tensor], str | None],
        on_lookup: Callable[[str, Tensor, Tensor, Tensor], Tensor],
        *,
        level: int | None,
        reattaches: bool,
    ) -> None:
        """`level` is that of the vmap over the samples. To reattach is to ignore `detach` and `no_grad`."""
        super().__init__()
        self.trace, self.scopes, self.key_of, self.on_lookup = trace, scopes, key_of, on_lookup
        self.kernels, self.level, self.reattaches = kernels, level, reattaches
        self.solvers, self.detaches = 0, False

    def on_stack(self, fn: Map, x: Tensor) -> Tensor:
        if _functorch.maybe_current_level() != self.level:
            raise RuntimeError("it is inside a transform of torch.func")
        return fn(x[None]).squeeze(0) if self.level is None else _OnStack.apply(fn, x)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if self.solvers:
            return func(*args, **kwargs)
        if name in ("detach", "detach_", "_set_grad_enabled", "grad") or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return self._reattached(func, name, args, kwargs)
        if name in _LEAVE_TORCH and varies(args[0]):
            args = (args[0].detach(), *args[1:])
        if not torch.is_grad_enabled() or _functorch.maybe_current_level() != self.level:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _ATTENTION(*args, **kwargs)
        if func is F.batch_norm and not kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        if name == "embedding":
            indices, table = args[:2] if func is F.embedding else args[1::-1]
            return self.on_lookup(self._name(name, table), indices, table, func(*args, **kwargs))
        if name in ("linear", "addmm", *_CONVOLUTIONS, *_PRODUCTS):
            return self._layer(func, name, list(args), dict(kwargs))
        return func(*args, **kwargs)

    def _reattached(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_cut = torch.is_grad_enabled() and (name in ("_set_grad_enabled", "grad") or varies(args[0]))
        self.detaches |= is_cut
        if not (is_cut and self.reattaches):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return func(*args, **{**kwargs, "create_graph": True, "retain_graph": True})
        return None if name == "_set_grad_enabled" else args[0].view_as(args[0])

    def _name(self, operator: str, weight: Tensor) -> str:
        key = self.key_of(weight) if _is_constant(weight) else None
        return self.scopes.place(operator.strip("_").removeprefix("r"), [key] if key else []).name

    def _layer(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        """A product of one tensor that varies with a constant matrix or kernel."""
        factors = (1, 2) if name == "addmm" else (0, 1)
        moving = [place for place, each in enumerate(args) if not _is_constant(each)]
        if len(moving) != 1 or len(args) <= factors[1] or not all(map(_is_constant, kwargs.values())):
            return func(*args, **kwargs)
        (place,) = moving
        if place not in factors or not varies(x := args[place]) or x.is_complex():
            return func(*args, **kwargs)
        if (weight := args[sum(factors) - place]).dim() < 2:
            return func(*args, **kwargs)
        others = [None if at == place else each for at, each in enumerate(args)]
        affine = torch.vmap(partial(_called, func, others, kwargs, place))
        linear = LinearMap(torch.vmap(partial(_called, func, *_without_bias(name, others, kwargs), place)))
        geometry = dict(zip(_GEOMETRY, args[2:], strict=False)) | kwargs
        bias = geometry.pop("bias", None)
        if place == 0 and (quicker := self.kernels.map_for(name, x, weight, geometry)):
            affine, linear = partial(_shifted, quicker.apply, bias, weight.dim() - 2), quicker
        return self.on_stack(
            partial(self.trace.through, self._name(name, weight), affine=affine, linear=linear), x
        )


def _called(func: Any, args: list[Any], kwargs: dict[str, Any], place: int, x: Tensor) -> Tensor:
    return func(*args[:place], x, *args[place + 1 :], **kwargs)


def _without_bias(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    if name == "addmm":
        return args, kwargs | {"beta": 0}
    bare = [None if place == 2 else each for place, each in enumerate(args)]
    return bare, {key: value for key, value in kwargs.items() if key != "bias"}


def _shifted(linear: Map, bias: Tensor | None, trailing_axes: int, stack: Tensor) -> Tensor:
    y = linear(stack).contiguous()
    return y if bias is None else y.add_(bias.view(-1, *[1] * trailing_axes))


def _batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    **_: Any,
) -> Tensor:
    """As a factor and a shift, whose second backward pass is one multiplication."""
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * factor
    spread = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(spread), x, factor.view(spread))
