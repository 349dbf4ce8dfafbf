"""The result of `finetune`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lipcheck.report import Network, Report
from lipcheck.results.base import Result
from lipcheck.training.fitting import Stage

Keep = Literal["outputs", "decisions"]


@dataclass(frozen=True)
class Standing:
    """A model's proved bound, and with labels its figures on the held-out samples."""

    report: Report
    accuracy: float | None = None
    certified_accuracy: float | None = None

    @property
    def network(self) -> Network:
        return self.report.network

    @property
    def upper(self) -> float | None:
        return self.network.upper

    def to_dict(self) -> dict[str, Any]:
        own = {"upper": self.upper, "accuracy": self.accuracy, "certified_accuracy": self.certified_accuracy}
        return own | self.report.to_dict()


@dataclass(frozen=True, kw_only=True)
class Finetuning(Result):
    """What `finetune` did, and what that cost on the held-out samples."""

    target: float
    changed: bool
    """False if the target was met already, and every weight is as it was."""
    needs_tight: bool = True
    """Whether the proof took `tight`, which `check` then needs as well."""
    before: Standing
    after: Standing
    error: float
    """The root mean square change of the outputs, as a share of their spread about their means."""
    agreement: float | None
    """For a classifier, the share of predictions that are unchanged. None without the user's samples."""
    keep: Keep | None
    radius: float | None
    """Of the certified accuracies."""
    held_out: int
    drawn: bool = False
    """Whether the held-out points were drawn from the region, and are not the user's."""
    steps: int
    stages: tuple[Stage, ...]
    """The course of training."""
    slope: float | None
    """The steepest slope that the original shows on the training samples."""
    warning: str | None
    """If that slope is above the target."""
    output: Path | None
    """None if nothing was written."""
    notices: tuple[str, ...]
    module: nn.Module | None = field(repr=False)
    """The trained copy, if a module was given."""
