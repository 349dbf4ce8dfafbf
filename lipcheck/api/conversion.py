"""The result of `implicit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lipcheck.report import SCHEMA, Report, Source, strict_json
from lipcheck.rewrite.implicit import Replacement
from lipcheck.rewrite.rescale import Drift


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
class Conversion:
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
        """The result as strict JSON data. `before` and `after` have the form of `estimate`'s."""
        plain = {name: getattr(self, name) for name in ("fitted_on", "iterations", "notices")}
        parts = {
            "model": asdict(self.model),
            "candidates": [asdict(each) for each in self.candidates],
            "layers": [asdict(each) for each in self.layers],
            "output": self.output and str(self.output),
            "parameters": self.parameters and dict(zip(("before", "after"), self.parameters, strict=True)),
            "drift": self.drift and asdict(self.drift),
            "before": self.before and self.before.to_dict(),
            "after": self.after and self.after.to_dict(),
        }
        return strict_json({"schema": SCHEMA, **parts, **plain})


def candidates_of(found: Mapping[str, Replacement | str]) -> tuple[Candidate, ...]:
    return tuple(
        Candidate(name=name, obstacle=each)
        if isinstance(each, str)
        else Candidate(
            name=name,
            in_features=each.op.weight.shape[1],
            out_features=each.op.weight.shape[0],
            activation=each.op.activation.name,
        )
        for name, each in found.items()
    )
