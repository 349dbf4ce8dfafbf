"""Fourier transforms, and linear operators on complex tensors, which have a last axis of 2 in a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from lipcheck.formats.pytorch.converters.table import Converter, Emitter, NoRule, converts, real
from lipcheck.formats.pytorch.tape import leaves, mapped
from lipcheck.graph import Const, Value
from lipcheck.ops import Length, Operand
from lipcheck.ops.fourier import Fourier

_ON_EACH_PART = {
    "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "clone", "expand", "permute", "t",
    "transpose", "slice", "select", "flip", "roll", "repeat", "index", "index_select", "split", "cat",
    "stack", "split_with_sizes", "unbind", "neg", "sum", "mean", "copy", "_to_copy",
}  # fmt: skip
_MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot"}
_NO_RULE = "lipcheck has no rule for it on complex numbers"

Parts = tuple[Operand, Operand | None]
"""The real part, and the imaginary part if there is one."""


def convert_complex(
    name: str, on_reals: Converter | None, b: Emitter, *args: Any, **kwargs: Any
) -> list[Operand]:
    """For an operator with a complex operand or result. `on_reals` is its converter for real tensors."""
    if name in _OWN:
        return [_OWN[name](b, *args, **kwargs)]
    if on_reals is None or not all(slot.dtype.is_complex for slot in b.results):
        raise NoRule(_NO_RULE)
    if name in _MATRIX_PRODUCTS and any(isinstance(each, Const) for each in args):
        return [_dense(b, *args)]
    if name == "mul" or name in _MATRIX_PRODUCTS:
        return [_product(b, partial(on_reals, b), *args)]
    if name in ("add", "sub") and not isinstance(kwargs.get("alpha"), complex):
        args = tuple(Const(torch.tensor(a, dtype=torch.complex128)) if _is_number(a) else a for a in args)
    elif name not in _ON_EACH_PART and not (name in ("pad", "constant_pad_nd") and not args[-1]):
        raise NoRule(_NO_RULE)
    # After the first argument of a copy come its indices and sizes.
    count = 2 if name in ("add", "sub", "copy") else 1
    results = [
        leaves(on_reals(b, *mapped(partial(_part, b, place), args[:count]), *args[count:], **kwargs))
        for place in (0, 1)
    ]
    return [_joined(b, *parts) for parts in zip(*results, strict=True)]


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex)


def _parts(b: Emitter, x: Operand | complex) -> Parts:
    if isinstance(x, complex):
        return real(x.real), real(x.imag)
    if isinstance(x, Const) and x.tensor.is_complex():
        tensor = x.tensor.resolve_conj()
        return Const(tensor.real), Const(tensor.imag)
    if isinstance(x, Value) and b.dtypes[x].is_complex:
        first, second = (b.move("part", partial(torch.select, dim=-1, index=place), x) for place in (0, 1))
        return first, second
    return real(x), None


def _part(b: Emitter, place: int, x: Operand) -> Operand:
    return _parts(b, x)[place] or Const(torch.zeros(x.shape, dtype=torch.float64))


def _joined(b: Emitter, *parts: Operand) -> Operand:
    return b.move("complex", lambda *each: torch.stack(torch.broadcast_tensors(*each), -1), *parts)


def _product(b: Emitter, times: Callable[[Operand, Operand], Operand], left: Any, right: Any) -> Operand:
    (p, q), (r, s) = _parts(b, left), _parts(b, right)
    if q and s:
        return _joined(b, b.sub(times(p, r), times(q, s)), b.add(times(p, s), times(q, r)))
    if not (q or s):
        raise NoRule(_NO_RULE)
    return _joined(b, times(p, r), times(q or p, s or r))


def _dense(b: Emitter, left: Operand, right: Operand) -> Operand:
    """One real layer with a 2 x 2 block for each weight. Its halves, taken apart, have smaller norms."""
    if isinstance(right, Const):
        x, weight = left, right.tensor if right.tensor.dim() > 1 else right.tensor[:, None]
    else:
        assert isinstance(left, Const)
        x, weight = right, (left.tensor if left.tensor.dim() > 1 else left.tensor[None]).mT
    if turned := x is right and len(x.shape) > 2:
        x = _swap_rows_and_columns(b, x)
    re, im = weight.resolve_conj().real, weight.resolve_conj().imag
    blocks = torch.stack([torch.stack([re, im], -1), torch.stack([-im, re], -1)], -3)
    y = b.matmul(b.reshape(x, (*x.shape[:-2], -1)), Const(blocks.flatten(-2).flatten(-3, -2)))
    y = b.reshape(y, (*y.shape[:-1], -1, 2))
    return b.reshape(_swap_rows_and_columns(b, y) if turned else y, (*b.shape, 2))


def _swap_rows_and_columns(b: Emitter, x: Operand) -> Operand:
    return b.permute(x, [*range(len(x.shape) - 3), -2, -3, -1])


def _quotient(b: Emitter, x: Operand, y: Any, rounding_mode: str | None = None) -> Operand:
    if isinstance(y, Value) or rounding_mode:
        raise NoRule(_NO_RULE)
    inverse = (
        Const(1 / y.tensor.to(torch.promote_types(y.tensor.dtype, torch.float64)))
        if isinstance(y, Const)
        else 1 / y
    )
    return _product(b, b.mul, x, inverse)


@converts("_conj")
def _conjugate(b: Emitter, x: Operand) -> Operand:
    return b.mul(x, Const(torch.tensor([1.0, -1.0])))


def _modulus(b: Emitter, x: Operand) -> Operand:
    return b.reshape(b.apply(Length((len(x.shape) - 1,)), x), b.shape)


def _transform(
    b: Emitter, x: Operand, dim: Sequence[int], normalization: int, shape: Sequence[int], **form: Any
) -> Operand:
    """Torch divides by 1, by the root of the signal's size, or by that size."""
    axes = tuple(axis % len(shape) for axis in dim)
    size = tuple(shape[axis] for axis in axes)
    return b.apply(Fourier(axes, size, scale=math.prod(size) ** (-normalization / 2), **form), x)


def _real_forward(b: Emitter, x: Operand, dim: Sequence[int], normalization: int, onesided: bool) -> Operand:
    return _transform(b, x, dim, normalization, x.shape, inverse=False, signal="real", half=onesided)


def _real_inverse(b: Emitter, x: Operand, dim: Sequence[int], normalization: int, last_size: int) -> Operand:
    if x.shape[:-1][dim[-1]] != last_size // 2 + 1:
        raise NoRule("its spectrum does not fit the size of its result")
    return _transform(b, x, dim, normalization, b.shape, inverse=True, signal="real", half=True)


def _either_way(b: Emitter, x: Operand, dim: Sequence[int], normalization: int, forward: bool) -> Operand:
    if not dim:
        return x
    return _transform(b, x, dim, normalization, b.shape, inverse=not forward, signal="complex", half=False)


_OWN: dict[str, Converter] = {
    "_fft_r2c": _real_forward,
    "_fft_c2r": _real_inverse,
    "_fft_c2c": _either_way,
    "complex": _joined,
    "div": _quotient,
    "abs": _modulus,
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
    "conj_physical": _conjugate,
}
