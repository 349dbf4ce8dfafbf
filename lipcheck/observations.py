"""What `profile` saw, and its JSON form. No figure here is a bound."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from lipcheck.report import Source, strict_json

if TYPE_CHECKING:
    import numpy as np

PROFILE_SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """How long the steepest direction has become behind a linear layer. It starts at length 1."""

    name: str
    median: float
    max: float
    own: float | None
    """Its length behind the layer over that before it, as a geometric mean over the samples."""
    growth: float | None = None
    """`own` over the baseline's."""


@dataclass(frozen=True, kw_only=True)
class SteepSample:
    index: int
    name: str
    """A table's row, or an image's file."""
    slope: float
    before: float | None = None
    """The baseline's slope there."""


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """With this confidence, this share of inputs like the samples has at most this slope."""

    share: float
    confidence: float
    slope: float | None
    """None for too few samples."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A limit, and the samples that break it."""

    name: str
    limit: float
    verdict: Literal["observed", "violated"]
    worst: float
    """The largest slope, or for a baseline the largest growth, where 0.05 is 5%."""
    violations: int
    sample: str


@dataclass(frozen=True, kw_only=True)
class Growth:
    """Of each sample's slope since the baseline, where 0.05 is 5%."""

    path: str | None
    sha256: str | None
    least: float
    median: float
    most: float
    samples: tuple[SteepSample, ...]
    """Those that grew most."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """The norm of the model's Jacobian at each sample. A slope that is not finite is infinite here."""

    slopes: tuple[float, ...]
    distribution: Mapping[str, float]
    coverage: Coverage
    steepest: tuple[SteepSample, ...]
    layers: tuple[Stretch, ...]
    model: Source
    data_sha256: str
    input_shapes: Mapping[str, tuple[int, ...]]
    options: Mapping[str, Any]
    accurate: bool = True
    """False where a search found the slopes, so that the Jacobian's norm may be larger."""
    assumptions: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    checks: tuple[Observation, ...] = ()
    baseline: Growth | None = None
    grew_most: str | None = None
    direction: np.ndarray | None = field(default=None, compare=False)
    """The steepest direction at the steepest sample. It shows some of that sample, so JSON leaves it out."""

    @property
    def passed(self) -> bool:
        """Whether there were limits, and no sample breaks one."""
        return {check.verdict for check in self.checks} == {"observed"}

    def __bool__(self) -> bool:
        return not self.checks or self.passed

    def __repr__(self) -> str:
        verdicts = "".join(f"{check.name} {check.verdict}, " for check in self.checks)
        return f"<Profile: {verdicts}{len(self.slopes)} samples, steepest {max(self.slopes)}>"

    def to_dict(self) -> dict[str, Any]:
        data = asdict(replace(self, direction=None))
        del data["direction"]
        return strict_json({"schema": PROFILE_SCHEMA, "kind": "profile", **data})
