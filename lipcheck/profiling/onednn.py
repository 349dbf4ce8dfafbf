"""Dense layers and convolutions through oneDNN, for the many passes with one weight.

Torch lays a kernel out anew for each call, which is half the time of a deep layer on one sample. And its
dense float32 product is MKL's, which takes twice as long on AMD's processors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.utils.weak import WeakIdKeyDictionary

from lipcheck.profiling.trace import LinearMap

_FEWEST_MULTIPLICATIONS = 2**20
_PLAIN: tuple[Any, ...] = ("none", [], "")
"""No activation is fused."""


class Kernels:
    """Each weight is laid out once, and forgotten with its tensor."""

    def __init__(self) -> None:
        self._maps = WeakIdKeyDictionary()

    def map_for(self, name: str, x: Tensor, weight: Tensor, geometry: dict[str, Any]) -> LinearMap | None:
        """On stacks of x. `geometry` has the keywords of the call. None where torch's own call is as good."""
        is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.layout == torch.strided
        is_x86 = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
        if not (is_plain and is_x86 and x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS):
            return None
        is_convolution = name == "conv2d" and x.dim() == 4 and not isinstance(geometry.get("padding"), str)
        if name != "linear" and not is_convolution:
            return None
        known, key = self._maps.setdefault(weight, {}), repr((x.shape, geometry))
        if key not in known:
            known.clear()
            own = weight.detach().clone()  # A view would keep the weight alive.
            known[key] = _convolution(own, x.shape, **geometry) if is_convolution else _dense(own)
        return known[key]


def _dense(weight: Tensor) -> LinearMap:
    def product(matrix: Tensor, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), matrix, None, *_PLAIN)

    return LinearMap(partial(product, weight), partial(product, weight.T.contiguous()))


def _convolution(
    weight: Tensor,
    shape: Sequence[int],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> LinearMap:
    stride, padding, dilation = (
        list(_pair(each)) * (2 // len(_pair(each))) for each in (stride, padding, dilation)
    )
    spans = zip(shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    steps, left = zip(*(divmod(n + 2 * p - d * (k - 1) - 1, s) for n, k, s, p, d in spans), strict=True)
    forward, backward = (padding, stride, dilation, groups), (padding, left, stride, dilation, groups)
    ops, output = torch.ops.mkldnn, [shape[0], len(weight), *(count + 1 for count in steps)]

    def convolved(kernel: Any, laid_out: Tensor, geometry: Sequence[Any], stack: Tensor) -> Tensor:
        images = stack.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return kernel(images, laid_out, None, *geometry, *_PLAIN).unflatten(0, stack.shape[:2])

    there = ops._reorder_convolution_weight(weight, *forward, list(shape))
    back = ops._reorder_convolution_transpose_weight(weight, *backward, output)
    return LinearMap(
        partial(convolved, ops._convolution_pointwise, there, forward),
        partial(convolved, ops._convolution_transpose_pointwise, back, backward),
    )
