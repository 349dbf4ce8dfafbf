"""Dense and convolution layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lipcheck.formats.onnx import probes
from lipcheck.formats.onnx.converters.arithmetic import require_no_wrapping
from lipcheck.formats.onnx.padding import with_padding_before
from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.graph import Const, ConvGeometry
from lipcheck.ops import Operand
from lipcheck.ops.builder import number

Padding = tuple[tuple[int, int], ...]

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


@converts("MatMul", layer=True)
def matmul(step: OnnxNode) -> Operand:
    require_no_wrapping(step)
    return step.b.matmul(step[0], step[1])


@converts("Gemm", layer=True)
def gemm(step: OnnxNode) -> Operand:
    b, x, weight, bias = step.b, step[0], step[1], step.get(2)
    alpha, beta = step.attr("alpha"), step.attr("beta")
    x = b.swap_last(x) if step.attr("transA") and step.rank > 1 else x
    weight = b.swap_last(weight) if step.attr("transB") else weight
    if len(weight.shape) != 2:
        raise ValueError("its second input is not a matrix")
    if step.rank > 2 and step.version < 7 and x.shape[-1] != weight.shape[0]:
        # Early exporters leave it to Gemm to flatten each sample.
        x = b.reshape(x, (x.shape[0], -1))
    bias = _times(step, bias, beta) if bias and beta else None
    if isinstance(weight, Const) and (bias is None or isinstance(bias, Const)):
        return b.dense(x, _const_times(weight, alpha).map(lambda w: w.T), bias)
    if isinstance(x, Const):
        product = b.matmul(_const_times(x, alpha), weight)
    else:
        product = b.matmul(x, _times(step, weight, alpha))
    return b.add(product, bias) if bias else product


def _const_times(const: Const, factor: float) -> Const:
    return const if factor == 1 else const.map(lambda tensor: tensor.double() * factor)


def _times(step: OnnxNode, x: Operand, factor: float) -> Operand:
    if isinstance(x, Const):
        return _const_times(x, factor)
    return x if factor == 1 else step.b.mul(x, number(factor))


def per_axis(step: OnnxNode, name: str, rank: int, default: int = 1) -> tuple[int, ...]:
    amounts = tuple(step.attr(name) or [default] * rank)
    if len(amounts) != rank or min(amounts) < default:
        raise ValueError(f"its {name} are {list(amounts)}")
    return amounts


def _split(total: int, *, more_after: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if more_after else (total - total // 2, total // 2)


def _explicit_padding(step: OnnxNode, rank: int) -> Padding:
    pads = per_axis(step, "pads", 2 * rank, 0)
    if any(pads) and step.attr("auto_pad") == "VALID":
        raise NoRule("it has both pads and auto_pad")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _same_totals(step: OnnxNode, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
    """The padding that gives ceil(size / stride) outputs. A wide stride can make it negative."""
    rank = len(size)
    axes = zip(size, kernel, per_axis(step, "strides", rank), per_axis(step, "dilations", rank), strict=True)
    return [(-(-n // s) - 1) * s + (k - 1) * d + 1 - n for n, k, s, d in axes]


def window_padding(step: OnnxNode, size: Sequence[int], kernel: Sequence[int]) -> Padding:
    mode = step.choice("auto_pad", _AUTO_PADS)
    if not mode.startswith("SAME"):
        return _explicit_padding(step, len(size))
    totals = _same_totals(step, size, kernel)
    return tuple(_split(max(0, total), more_after=mode == "SAME_UPPER") for total in totals)


def from_first_window(step: OnnxNode, x: Operand, kernel: Sequence[int]) -> Operand:
    """x without the leading entries that SAME skips where its windows do not need them all."""
    mode = step.choice("auto_pad", _AUTO_PADS)
    if not mode.startswith("SAME"):
        return x
    op = "Conv" if step.op.endswith(("Conv", "Integer")) else step.op
    skipped = [probes.skipped_by_same(op, mode, -total) for total in _same_totals(step, x.shape[2:], kernel)]
    if any(skipped):
        step.b.assume(probes.AS_RUNTIME.format(step.b.name))
    return step.b.pad(x, [(0, 0), (0, 0), *((-amount, 0) for amount in skipped)], "constant")


def _transposed_padding(
    step: OnnxNode, size: Sequence[int], kernel: Sequence[int], whole: ConvGeometry
) -> Padding:
    """What to crop from the whole result, to get `output_shape`, or size times stride for SAME."""
    mode, rank = step.choice("auto_pad", _AUTO_PADS), len(size)
    wanted = (step.attr("output_shape") or [])[-rank:]
    if not wanted and not mode.startswith("SAME"):
        return _explicit_padding(step, rank)
    full = whole.output_size(size, kernel)
    if not wanted:
        same = [n * stride for n, stride in zip(size, whole.stride, strict=True)]
        wanted = list(map(min, same, full))
        if wanted != same:
            step.b.assume(probes.AS_RUNTIME.format(step.b.name))
    totals = [have - want for have, want in zip(full, wanted, strict=True)]
    return tuple(
        (0, total) if total < 0 else _split(total, more_after=mode == "SAME_UPPER") for total in totals
    )


def convolve(step: OnnxNode, x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    if not isinstance(weight, Const):
        raise NoRule("its kernel is not a constant")
    size, kernel, rank, groups = x.shape[2:], weight.shape[2:], len(weight.shape) - 2, step.attr("group")
    if rank > 3:
        raise NoRule("there is no rule for more than three spatial axes")
    if (
        len(size) != rank
        or tuple(step.attr("kernel_shape") or kernel) != kernel
        or groups < 1
        or weight.shape[0] % groups
    ):
        raise ValueError("its kernel, groups and input do not fit together")
    strides, dilations = per_axis(step, "strides", rank), per_axis(step, "dilations", rank)
    if step.op == "ConvTranspose":
        extra = per_axis(step, "output_padding", rank, 0)
        whole = ConvGeometry(strides, ((0, 0),) * rank, dilations, groups, "zeros", True, extra)
        geometry = replace(whole, padding=_transposed_padding(step, size, kernel, whole))
        step.require_room(whole.output_size(size, kernel))
    else:
        geometry = ConvGeometry(strides, window_padding(step, size, kernel), dilations, groups)
        x = from_first_window(step, x, kernel)
        step.require_room([n + sum(pad) for n, pad in zip(size, geometry.padding, strict=True)])
    padded = with_padding_before(step, geometry)
    y = step.b.conv(x, weight, bias if isinstance(bias, Const) else None, geometry, padded)
    if bias and bias.shape != y.shape[1:2]:
        raise ValueError("its bias does not have one entry for each channel")
    return (
        y
        if bias is None or isinstance(bias, Const)
        else step.b.add(y, step.b.reshape(bias, (-1, *[1] * rank)))
    )


@converts("Conv", "ConvTranspose", layer=True)
def conv(step: OnnxNode) -> Operand:
    return convolve(step, step[0], step[1], step.get(2))
