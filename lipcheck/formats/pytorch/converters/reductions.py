"""Operators on whole vectors: sums, extrema, lengths, sorting and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lipcheck.formats.pytorch.converters.decisions import place_of_extreme
from lipcheck.formats.pytorch.converters.table import Emitter, NoRule, axes_of, converts, real
from lipcheck.formats.pytorch.converters.views import narrow
from lipcheck.ops import (
    Length,
    LogSoftmax,
    LogSumExp,
    MaxPool,
    Operand,
    Resample,
    Softmax,
    Sort,
    Taps,
    activations,
)
from lipcheck.ops.base import count
from lipcheck.ops.vector import PowerLength

Dims = int | Sequence[int] | None

_LONGEST_SCAN = 4096
_HIGHEST_ORDER = 16
"""Higher powers of ordinary numbers leave float32."""


def _reduce(how: str, b: Emitter, x: Operand, dim: Dims = None, keepdim: bool = False) -> Operand:
    return b.reduce(how, x, axes_of(x, dim), keep=keepdim)


converts("sum")(partial(_reduce, "sum"))
converts("mean")(partial(_reduce, "mean"))
converts("amax", "max", when=lambda arguments: "other" not in arguments)(partial(_reduce, "max"))
converts("amin", "min", when=lambda arguments: "other" not in arguments)(partial(_reduce, "min"))


def _with_place(how: str, b: Emitter, x: Operand, dim: int, keepdim: bool) -> list[Operand | None]:
    return [_reduce(how, b, x, dim, keepdim), place_of_extreme(how, b, x, dim, keepdim)]


converts("max.dim")(partial(_with_place, "max"))
converts("min.dim")(partial(_with_place, "min"))


@converts("aminmax")
def aminmax(b: Emitter, x: Operand, dim: Dims, keepdim: bool) -> list[Operand]:
    return [_reduce(how, b, x, dim, keepdim) for how in ("min", "max")]


def _along(kind: Any, b: Emitter, x: Operand, dim: Dims, *_: Any) -> Operand:
    x = x if x.shape else b.reshape(x, (1,))
    return b.reshape(b.apply(kind(axes_of(x, dim)), x), b.shape)


converts("_softmax", "_safe_softmax")(partial(_along, Softmax))
converts("_log_softmax")(partial(_along, LogSoftmax))
converts("logsumexp")(partial(_along, LogSumExp))


@converts("logaddexp")
def logaddexp(b: Emitter, x: Operand, y: Operand) -> Operand:
    pair = b.concat([b.expand(real(each), (1, *b.shape)) for each in (x, y)], 0)
    return _along(LogSumExp, b, pair, 0)


@converts("linalg_vector_norm", "norm")
def norm(b: Emitter, x: Operand, order: float | None = 2, dim: Dims = None, keepdim: bool = False) -> Operand:
    if order in (2, None):
        return _along(Length, b, x, dim)
    how = {1: "sum", math.inf: "max", -math.inf: "min"}.get(order)  # type: ignore[arg-type]
    if how is None and order is not None and 1 < order <= _HIGHEST_ORDER:
        return _along(partial(PowerLength, order=order), b, x, dim)
    if how is None:
        raise NoRule(f"lipcheck has rules for the norms from 1 to {_HIGHEST_ORDER} and infinity, not {order}")
    return _reduce(how, b, b.activation(activations.ABS, x), dim, keepdim)


def _loss(b: Emitter, entries: Operand, reduction: int) -> Operand:
    return _reduce("mean" if reduction == 1 else "sum", b, entries) if reduction else entries


@converts("mse_loss")
def mse_loss(b: Emitter, x: Operand, target: Operand, reduction: int) -> Operand:
    return _loss(b, b.activation(activations.power(2), b.sub(x, target)), reduction)


@converts("binary_cross_entropy_with_logits")
def binary_cross_entropy(
    b: Emitter, x: Operand, target: Operand, weight: Operand | None, positive: Operand | None, reduction: int
) -> Operand:
    """Also a Bernoulli distribution's log_prob."""
    if weight is not None or positive is not None:
        raise NoRule("lipcheck has no rule for its weights")
    entries = b.sub(b.mul(x, b.sub(real(1.0), target)), b.activation(activations.LOG_SIGMOID, x))
    return _loss(b, entries, reduction)


def _deviations(b: Emitter, x: Operand, dim: Dims, correction: float | None) -> tuple[Operand, float]:
    """The entries less their mean, and the degrees of freedom."""
    freedom = count(x.shape, axes_of(x, dim)) - (1 if correction is None else correction)
    if freedom <= 0:
        raise NoRule("it has no degrees of freedom, so its result is not a number")
    return b.sub(x, _reduce("mean", b, x, dim, True)), freedom


@converts("var.correction")
def var(b: Emitter, x: Operand, dim: Dims, correction: float | None, keepdim: bool) -> Operand:
    deviations, freedom = _deviations(b, x, dim, correction)
    squares = b.mul(deviations, deviations)
    if correction == 0:
        return _reduce("mean", b, squares, dim, keepdim)
    return b.div(_reduce("sum", b, squares, dim, keepdim), real(freedom))


@converts("std.correction")
def std(b: Emitter, x: Operand, dim: Dims, correction: float | None, keepdim: bool) -> Operand:
    deviations, freedom = _deviations(b, x, dim, correction)
    return b.div(_along(Length, b, deviations, dim), real(math.sqrt(freedom)))


def _with_mean(
    spread: Any, b: Emitter, x: Operand, dim: Dims, correction: float, keepdim: bool
) -> list[Operand]:
    return [spread(b, x, dim, correction, keepdim), _reduce("mean", b, x, dim, keepdim)]


converts("var_mean.correction")(partial(_with_mean, var))
converts("std_mean.correction")(partial(_with_mean, std))


def _sorted(b: Emitter, x: Operand, dim: int, descending: bool) -> Operand:
    return b.apply(Sort(axes_of(x, dim), descending), x) if x.shape else x


def _first_sorted(
    label: str, b: Emitter, x: Operand, count: int, dim: int, descending: bool
) -> list[Operand]:
    values = narrow(b, _sorted(b, x, dim, descending), dim, 0, count)
    return [values, b.ranking(label, x, dim, count, descending=descending)] if x.shape else [values]


@converts("sort")
def sort(b: Emitter, x: Operand, dim: int, descending: bool, stable: bool | None = None) -> list[Operand]:
    return _first_sorted("sort", b, x, x.shape[dim] if x.shape else 1, dim, descending)


@converts("topk")
def topk(b: Emitter, x: Operand, k: int, dim: int, largest: bool, ordered: bool) -> list[Operand]:
    if not ordered and k > 1:
        raise NoRule("with sorted=False the order of its results can jump")
    return _first_sorted("topk", b, x, k, dim, largest)


@converts("kthvalue")
def kthvalue(b: Emitter, x: Operand, k: int, dim: int, keepdim: bool) -> Operand:
    return b.reshape(narrow(b, _sorted(b, x, dim, False), dim, k - 1, 1), b.shape)


@converts("median")
def median(b: Emitter, x: Operand, dim: int | None = None, keepdim: bool = False) -> Operand:
    if dim is None or not x.shape:
        x, dim = b.reshape(x, (-1,)), 0
    return kthvalue(b, x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _prefixes(x: Operand, dim: int) -> dict[int, Taps]:
    length = x.shape[dim]
    if length > _LONGEST_SCAN:
        raise NoRule(f"lipcheck bounds it along up to {_LONGEST_SCAN} entries, and this axis has {length}")
    return {dim % len(x.shape): Taps.of_matrix(torch.ones(length, length).tril())}


@converts("cumsum")
def cumsum(b: Emitter, x: Operand, dim: int) -> Operand:
    return b.apply(Resample(_prefixes(x, dim), "cumsum"), x) if x.shape else x


@converts("cummax")
def cummax(b: Emitter, x: Operand, dim: int) -> Operand:
    return b.apply(MaxPool(_prefixes(x, dim), "cummax"), x) if x.shape else x
