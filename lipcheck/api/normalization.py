"""The result of `normalize`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lipcheck.report import SCHEMA, Report, strict_json
from lipcheck.rewrite.rescale import Drift


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """What `normalize` did."""

    target: float
    per_layer: bool
    changed: bool
    """False if the target was met already, and every weight is as it was."""
    needs_tight: bool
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

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data. `before` and `after` have the form of `estimate`'s."""
        names = "target", "per_layer", "changed", "needs_tight", "alpha", "logits", "slope", "notices"
        plain = {name: getattr(self, name) for name in names}
        parts = {
            "output": self.output and str(self.output),
            "drift": self.drift and asdict(self.drift),
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
        }
        return strict_json({"schema": SCHEMA, **plain, **parts})
