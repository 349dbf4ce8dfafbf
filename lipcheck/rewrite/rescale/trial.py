"""What both ways of rescaling are asked for, and how they try their factors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from lipcheck.errors import RewriteError
from lipcheck.formats.model import Model
from lipcheck.graph import Graph
from lipcheck.report import Report

_FIRST_MARGIN = 2e-5
_MOST_TRIALS = 10


class Measured(Protocol):
    @property
    def report(self) -> Report: ...

    def save_certificate(self, path: str | os.PathLike[str] | None) -> tuple[str, ...]: ...


@dataclass(frozen=True, eq=False)
class Trial:
    """A model as it was read back. `graph` is the part of it that is measured."""

    model: Model
    graph: Graph | None
    certify: Callable[[], Measured]
    factors: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def measured(self) -> Measured:
        return self.certify()

    @property
    def report(self) -> Report:
        return self.measured.report


@dataclass(frozen=True)
class RescalingGoal:
    target: float
    exact: bool
    """Whether to scale up what is below the target."""
    attempt: Callable[[Mapping[str, float]], Trial]
    """Stores the original with these factors, and reads it back. Each call replaces the last one's result."""

    def margins(self, least: float = 0.0) -> Iterator[float]:
        """How far below the target to aim, in logarithms. Rounding to the stored dtype can lift a norm."""
        yield from (max(least, _FIRST_MARGIN * 4**trial) for trial in range(_MOST_TRIALS))
        raise RewriteError(
            f"After {_MOST_TRIALS} trials the stored model is still not proved to meet {self.target:g}. "
            "Choose a nearer target, or save the model in a wider dtype."
        )


@dataclass(frozen=True)
class Rescaled:
    """The last trial, which meets the goal. `alpha` is None where the function is no multiple."""

    trial: Trial
    alpha: float | None = None
    notices: tuple[str, ...] = ()
