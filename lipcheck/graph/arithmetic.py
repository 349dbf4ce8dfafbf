"""The floats in which a model runs. Its graph says only what it computes in real arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from lipcheck.graph.structure import Value


@dataclass(frozen=True)
class Spelling:
    """The steps that the model takes for a value that the graph gets by another formula.

    They start at `sources`. `scale` is the product of their factors above 1, and `offset` the sum of their
    constant terms.
    """

    sources: tuple[Value, ...]
    steps: int
    scale: float
    offset: float


@dataclass(frozen=True, eq=False)
class Arithmetic:
    default: tuple[torch.dtype, ...]
    """For a value that `dtypes` does not list, with the coarsest first."""
    dtypes: Mapping[Value, tuple[torch.dtype, ...]] = field(default_factory=dict)
    """The dtype in which each value is computed, and then those to which it is cast."""
    spellings: Mapping[Value, Spelling] = field(default_factory=dict)
    tolerance: float = 0.0
    """The loosest at which a solver of the model stops."""

    def of(self, value: Value) -> tuple[torch.dtype, ...]:
        return self.dtypes.get(value, self.default)
