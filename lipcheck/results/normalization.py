"""The result of `normalize`."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from lipcheck.report import Report
from lipcheck.results.base import Result
from lipcheck.rewrite.rescale.drift import Drift


@dataclass(frozen=True, kw_only=True)
class Normalization(Result):
    """What `normalize` did."""

    target: float
    per_layer: bool
    changed: bool
    """False if the target was met already, and every weight is as it was."""
    needs_tight: bool = False
    """Whether the proof took `tight`, which `check` then needs as well."""
    alpha: float | None
    """The new function is alpha times the old one. None where it is no multiple of it."""
    logits: bool
    """Whether alpha scales the logits of a final softmax, sigmoid or tanh, and not the outputs."""
    before: Report
    after: Report
    drift: Drift | None
    """On the user's data. None without any, or where the model cannot be run."""
    slope: float | None = None
    """The steepest slope observed in the new model. None where it is unchanged, or cannot be run."""
    output: Path | None
    """None if nothing was written."""
    notices: tuple[str, ...]
    module: nn.Module | None = field(repr=False)
    """The rescaled copy, if a module was given."""
