"""The result of `implicit`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lipcheck.report import Report, Source
from lipcheck.results.base import Result
from lipcheck.rewrite.rescale.drift import Drift


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A linear layer of the original. It can be replaced unless it has an `obstacle`."""

    name: str
    in_features: int | None = None
    out_features: int | None = None
    activation: str | None = None
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class NewLayer:
    name: str
    replaces: tuple[str, ...]
    in_features: int
    out_features: int
    activation: str
    upper: float
    """The proved l2 constant of its exact solution."""


@dataclass(frozen=True, kw_only=True)
class Conversion(Result):
    """What `implicit` did. A listing has only `candidates`. `before` and `after` hold no lower bounds."""

    model: Source
    candidates: tuple[Candidate, ...]
    layers: tuple[NewLayer, ...] = ()
    fitted_on: int = 0
    """The number of samples in the fit, which are never those of `drift`. With 0, every new W is 0."""
    iterations: Mapping[str, int] | None = None
    """For an ONNX output, those of each implicit layer."""
    parameters: tuple[int, int] | None = None
    """Before and after."""
    before: Report | None = None
    after: Report | None = None
    drift: Drift | None = None
    """On the user's samples. None without any, or where the model cannot be run."""
    output: Path | None = None
    """None if nothing was written."""
    notices: tuple[str, ...] = ()
    module: nn.Module | None = field(default=None, repr=False)
    """The new model, with solvers that run to their tolerance."""

    def to_dict(self) -> dict[str, Any]:
        counts = self.parameters and {"before": self.parameters[0], "after": self.parameters[1]}
        return super().to_dict() | {"parameters": counts}
