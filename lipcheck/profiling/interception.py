"""Sees the calls of torch that a module makes, and hands its linear layers and lookups to a trace."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lipcheck.profiling.harness import Harness
from lipcheck.profiling.reattachment import Reattachment, touches_tape, varies
from lipcheck.profiling.tokens import Lookups
from lipcheck.profiling.trace import LinearMap, Map, Trace

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)} | {"convolution"}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm"}
_LEAVE_TORCH = {"numpy", "__array__", "__deepcopy__", "item", "tolist", "__float__", "__int__", "__complex__"}
_FROM_NUMBERS = {"tensor", "as_tensor", "new_tensor"}
_NARROWING = {"half": torch.float16, "bfloat16": torch.bfloat16}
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


def _is_constant(value: object) -> bool:
    return not (isinstance(value, Tensor) and (value.requires_grad or _functorch.maybe_get_level(value) > 0))


class Interception(TorchFunctionMode):
    def __init__(
        self, trace: Trace, harness: Harness, lookups: Lookups, tape: Reattachment, level: int | None
    ) -> None:
        """`level` is that of the vmap over the samples."""
        super().__init__()
        self.trace, self.harness, self.lookups, self.tape, self.level = trace, harness, lookups, tape, level
        self.solvers = 0
        self.carried: dict[int, frozenset[str]] = {}
        """For each turn of `trace.left`, the inputs whose whole numbers it has."""

    def on_stack(self, fn: Map, x: Tensor) -> Tensor:
        if _functorch.maybe_current_level() != self.level:
            raise RuntimeError("it is inside a transform of torch.func")
        return fn(x[None]).squeeze(0) if self.level is None else _OnStack.apply(fn, x)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        with self.lookups.origins.only_if_concerned((*args, *kwargs.values())):
            return func(*args, **kwargs) if self.solvers else self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if touches_tape(func, name, args):
            return self.tape.call(func, name, args, kwargs)
        if self.harness.widened:
            func, args, kwargs = _widened(self.harness.widened, func, name, args, kwargs)
        if name in _LEAVE_TORCH:
            args = (self._leaving(args[0]), *args[1:])
        elif name in _FROM_NUMBERS and args and (name == "new_tensor" or not isinstance(args[-1], Tensor)):
            args = (*args[:-1], tree_map_only(Tensor, self._leaving, args[-1]))
        if not torch.is_grad_enabled() or _functorch.maybe_current_level() != self.level:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _ATTENTION(*args, **kwargs)
        if func is F.batch_norm and not kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        if name == "embedding":
            indices, table = args[:2] if func is F.embedding else args[1::-1]
            return self._looked_up(indices, table, func(*args, **kwargs))
        if func is F.embedding_bag and self.lookups.origins.of(args[0]) and not varies(args[1]):
            return self._bag(*args, **kwargs)
        if name in ("__getitem__", "index_select") and self._takes_rows(*args):
            return self._looked_up(args[-1], args[0], func(*args, **kwargs))
        if name in ("linear", "addmm", *_CONVOLUTIONS, *_PRODUCTS):
            return self._layer(func, name, list(args), dict(kwargs))
        return func(*args, **kwargs)

    def _leaving(self, tensor: Tensor) -> Tensor:
        """Inside a custom function, what leaves is for its own gradient to answer for."""
        carried = self.lookups.origins.values_in(tensor)
        if not (carried or (varies(tensor) and torch.is_grad_enabled())):
            return tensor.detach() if varies(tensor) else tensor
        if self.level is not None:
            raise RuntimeError("a value leaves torch, which is tested a sample at a time")
        self.carried[len(self.trace.left)] = carried
        return self.trace.leave(tensor)

    def _looked_up(self, indices: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        return self.lookups.varied(self._name("embedding", table), indices, table, rows)

    def _takes_rows(self, table: Any, *index: Any) -> bool:
        """As `weight[tokens]` and `weight.index_select(0, tokens)` do."""
        if not (isinstance(table, nn.Parameter) and index and isinstance(index[-1], Tensor)):
            return False
        return index[:-1] in ((), (0,)) and bool(self.lookups.origins.values_in(index[-1]))

    def _bag(self, indices: Tensor, table: Tensor, *, padding_idx: int | None, **options: Any) -> Tensor:
        """A lookup, and then bags of its rows. A row of zeros in front is the padding."""
        rows = F.embedding(indices, table, None, options["max_norm"], options["norm_type"])
        rows = F.pad(self._looked_up(indices, table, rows).flatten(0, -2), (0, 0, 1, 0))
        places = 1 + torch.arange(indices.numel(), device=indices.device).view(indices.shape)
        if padding_idx is not None:
            places, options["padding_idx"] = places * (indices != padding_idx % len(table)), 0
        options.update(max_norm=None, sparse=False, scale_grad_by_freq=False)
        return F.embedding_bag(places, rows, **options)

    def _name(self, operator: str, weight: Tensor) -> str:
        key = self.harness.key_of(weight) if _is_constant(weight) else None
        return self.harness.scopes.place(operator.strip("_").removeprefix("r"), [key] if key else []).name

    def _layer(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        """A product of one tensor that varies with a constant matrix or kernel."""
        factors = (1, 2) if name == "addmm" else (0, 1)
        moving = [place for place, each in enumerate(args) if not _is_constant(each)]
        if len(moving) != 1 or len(args) <= factors[1] or not all(map(_is_constant, kwargs.values())):
            return func(*args, **kwargs)
        (place,) = moving
        if place not in factors or not varies(x := args[place]) or x.is_complex():
            return func(*args, **kwargs)
        if (
            (weight := args[sum(factors) - place]).dim() < 2
            or weight.layout != torch.strided
            or x.layout != torch.strided
        ):
            return func(*args, **kwargs)
        others = [None if at == place else each for at, each in enumerate(args)]
        affine = torch.vmap(partial(_called, func, others, kwargs, place))
        linear = LinearMap(torch.vmap(partial(_called, func, *_without_bias(name, others, kwargs), place)))
        geometry = dict(zip(_GEOMETRY, args[2:], strict=False)) | kwargs
        bias = geometry.pop("bias", None)
        if place == 0 and (quicker := self.harness.kernels.map_for(name, x, weight, geometry)):
            affine, linear = partial(_shifted, quicker.apply, bias, weight.dim() - 2), quicker
        return self.on_stack(
            partial(self.trace.through, self._name(name, weight), affine=affine, linear=linear), x
        )


def _widened(
    dtypes: Collection[torch.dtype], func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
    """The weights have become float32, and so must what is cast to meet them. A view keeps its bits."""
    if _NARROWING.get(name) in dtypes:
        return Tensor.float, args, kwargs
    if name == "view":
        return func, args, kwargs
    return func, *tree_map_only(
        torch.dtype, lambda each: torch.float32 if each in dtypes else each, (args, kwargs)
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
    return y if bias is None else y.add_(bias[..., *[None] * trailing_axes])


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
