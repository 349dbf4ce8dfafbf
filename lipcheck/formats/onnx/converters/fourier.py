"""The discrete Fourier transform. The last axis holds a real part, and an imaginary part if there is one."""

from __future__ import annotations

from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.ops import Operand
from lipcheck.ops.fourier import Fourier


@converts("DFT")
def transform(step: OnnxNode) -> Operand:
    x, b, inverse, half = step[0], step.b, step.flag("inverse"), step.flag("onesided")
    (given,) = step.numbers(2, "axis") or [1 if step.version < 20 else -2]
    axis, is_real = step.axis(given), x.shape[-1] == 1
    if axis == step.rank - 1 or x.shape[-1] not in (1, 2) or (half and is_real == inverse):
        raise NoRule("there is no rule for this form of DFT")
    to_real = inverse and half
    (size,) = step.numbers(1) or [2 * x.shape[axis] - 2 if to_real else x.shape[axis]]
    if size < 1:
        raise ValueError("its length is not positive")
    step.require_room((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    padding = [(0, 0)] * step.rank
    padding[axis] = (0, (size // 2 + 1 if to_real else size) - x.shape[axis])
    if is_real and inverse:
        padding[-1], is_real = (0, 1), False
    x = b.pad(x, padding, "constant")
    op = Fourier(
        (axis,),
        (size,),
        inverse,
        "real" if is_real or to_real else "complex",
        half,
        1 / size if inverse else 1.0,
    )
    y = b.apply(op, b.reshape(x, x.shape[:-1]) if is_real else x)
    return b.reshape(y, (*y.shape, 1)) if to_real else y
