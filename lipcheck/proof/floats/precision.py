"""What one rounding can lose, and what is assumed of a runtime."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lipcheck.graph import Value
from lipcheck.graph.arithmetic import Arithmetic
from lipcheck.rounding import UNIT

LIBRARY_ULPS = 8
_SINGLE = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Precision:
    """Rounding x loses at most unit |x| + tiny, as long as |x| <= largest.

    Each unit includes float64's, so that a bound also covers lipcheck's own run of the graph.
    """

    unit: float
    tiny: float
    largest: float

    @staticmethod
    def of(*dtypes: torch.dtype) -> Precision:
        """A rounding to each in turn. Kernels may flush subnormal numbers to 0, except float16's."""
        limits = [torch.finfo(dtype) for dtype in dtypes]
        return Precision(
            math.expm1(sum(math.log1p(each.eps / 2 + UNIT) for each in limits)),
            sum(each.tiny * (each.eps if each.dtype == "float16" else 1) for each in limits),
            min((each.max for each in limits), default=math.inf),
        )

    @property
    def working(self) -> Precision:
        """Of the sums and functions inside one operator: float32, or the dtype if that is wider."""
        return self if self.unit <= _SINGLE.eps else Precision.of(torch.float32)

    @property
    def library(self) -> float:
        """A function such as exp or tanh is within this times max(1, its size), before the last rounding."""
        return 2 * LIBRARY_ULPS * self.working.unit

    def gamma(self, count: Tensor | float) -> Tensor:
        """n u / (1 - n u): a sum of n products, in any order, errs by this times the sum of their sizes."""
        share = torch.as_tensor(count, dtype=torch.float64) * self.working.unit
        return share / (1 - share).clamp(min=0)

    def rounding(self, size: Tensor) -> Tensor:
        return (self.unit * size + self.tiny).where(size <= self.largest, math.inf)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and wide.itemsize >= 4)


def casts(arithmetic: Arithmetic, value: Value, readers: Iterable[torch.dtype] = ()) -> Precision | None:
    """The roundings that a value may meet once it is computed, on its way to nodes of those dtypes."""
    own, *later = arithmetic.of(value)
    narrower = [dtype for dtype in dict.fromkeys((*later, *readers)) if not holds(dtype, own)]
    return Precision.of(*narrower) if narrower else None


def assumption(arithmetic: Arithmetic) -> str:
    names = " and ".join(str(dtype).removeprefix("torch.") for dtype in arithmetic.default)
    return (
        f"The model runs in {names}, operator by operator, and rounds to nearest. Sums are kept in "
        "float32 or wider, with no TF32, Winograd or FFT shortcut, and library functions are good to "
        f"{LIBRARY_ULPS} ulps."
    )
