"""What `estimate` and `check` found, and its JSON form."""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any, Literal

from lipcheck.errors import RewriteError, UsageError
from lipcheck.rounding import power_of_ten

SCHEMA = 1

IN_TRAINING = "The module is in training mode, where it acts differently. The figures are for eval mode."
"""The assumption on which no gate may pass."""

Status = Literal["certified", "unbounded", "unsupported", "weights-only"]
Verdict = Literal["pass", "violated", "unproved"]


@dataclass(frozen=True, kw_only=True)
class Readings:
    """A layer's bound under the kindest and the worst reading that a file of weights leaves open."""

    option: str
    """The one that decides: `padding`, `side` or `table`. A table is no layer, so its `best` is 0."""
    best: float
    worst: float
    """What a gate compares with its limit."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One node, taken alone. `upper` is infinite where it has no constant and None where we have no rule."""

    name: str
    op: str
    kind: str
    lower: float | None
    upper: float | None
    method: str
    log10_upper: float | None = None
    log10_so_far: float | None = None
    """The default bound on the map from the model's input to this layer's output."""
    inside: str | None = None
    """For a matrix that is no step of the graph, the layer that holds it. A limit on that name covers it."""
    aliases: tuple[str, ...] = ()
    """The keys of its weight, and the other names that the model has for it. A limit on one covers it."""
    readings: Readings | None = None

    @property
    def worst_upper(self) -> float | None:
        return self.readings.worst if self.readings else self.upper


@dataclass(frozen=True, kw_only=True)
class Network:
    """The whole model. A certified `upper` too large for a float is infinite, and `log10_upper` holds it."""

    status: Status
    lower: float | None
    upper: float | None
    product: float | None
    reasons: tuple[str, ...] = ()
    log10_upper: float | None = None
    log10_product: float | None = None
    method: str | None = None
    gap_reached: bool | None = None
    """Whether `upper <= (1 + gap) * lower`. None unless a gap was asked for."""
    depends_on_limit: bool = False
    """Whether a gate's limit decided where the search ended. Such a bound cannot serve as a baseline."""
    first_upper: float | None = None
    """Where a near miss made `check` measure again, the bound before that. A baseline takes this one."""


@dataclass(frozen=True, kw_only=True)
class Gains:
    """The slope of each output in each input: a row for each output, a column for each input."""

    lower: tuple[tuple[float, ...], ...]
    upper: tuple[tuple[float, ...], ...]
    """The largest magnitude, observed and proved."""
    min: tuple[tuple[float, ...], ...] = ()
    max: tuple[tuple[float, ...], ...] = ()
    """The proved ends, with their signs. A result that an earlier release pickled has none."""


@dataclass(frozen=True, kw_only=True)
class OutputRanges:
    """The proved ends of each output on the region, in the model's own units."""

    min: tuple[float, ...]
    max: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Source:
    """The file that was measured. A live module has neither path nor hash."""

    path: str | None
    sha256: str | None
    format: str


@dataclass(frozen=True, kw_only=True)
class Counterexample:
    """Where the original model, in its own dtypes, breaks a limit. Entries are in its own units, by name.

    Each has two values for a slope, and otherwise one.
    """

    value: float | None
    """The slope or the output. None for a property."""
    inputs: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    outputs: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    inputs_left_out: int = 0
    is_private: bool = False
    """Whether the entries are left out because they may lie near a user's sample."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """One limit, the bounds that it was compared with, and the verdict."""

    name: str
    limit: float
    verdict: Verdict
    lower: float | None = None
    upper: float | None = None
    advice: str | None = None
    layer: str | None = None
    """None for a limit on the network or on a submodule."""
    module: str | None = None
    """The submodule that `max_module` limits."""
    tolerance: float = 0.0
    """The bounds were compared with `limit * (1 + tolerance)`."""
    log10_limit: float | None = None
    log10_upper: float | None = None
    counterexample: Counterexample | None = None
    """For a violated limit on the network."""


@dataclass(frozen=True, kw_only=True)
class RequirementCheck:
    """A limit on one slope or one output, or a whole property, and the verdict."""

    name: str
    limit: tuple[float, float] | None
    """None for a property."""
    verdict: Verdict
    min: float | None = None
    max: float | None = None
    """The proved ends. The search stops at the verdict, so they need not be close."""
    advice: str | None = None
    obstacle: str | None = None
    """Why more time would not decide it."""
    tolerance: float = 0.0
    """Each end was moved outward by this share of its own size."""
    counterexample: Counterexample | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """A layer's upper bound in the baseline and now. `ratio` is None where either is not finite."""

    name: str
    before: float | None
    after: float | None
    ratio: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How a model differs from its baseline. `layers` holds those that changed, most grown first."""

    path: str | None
    sha256: str | None
    upper: float
    log10_upper: float | None
    max_growth: float
    layers: tuple[Change, ...] = ()
    added: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Bounds for a model and each of its layers."""

    network: Network
    layers: tuple[Layer, ...]
    model: Source
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Under the names that `estimate` takes. `norm` is "2", "1" or "inf", and a large array is a digest."""
    assumptions: tuple[str, ...] = ()
    """What the figures take for granted."""
    notices: tuple[str, ...] = ()
    """What the user could do to get more."""
    checks: tuple[Check | RequirementCheck, ...] | None = None
    baseline: Comparison | None = None
    gains: Gains | None = None
    outputs: OutputRanges | None = None

    @property
    def passed(self) -> bool:
        """Whether there were limits, and every one is proved to hold."""
        return {check.verdict for check in self.checks or ()} == {"pass"}

    @property
    def bound_checks(self) -> tuple[Check, ...]:
        """Those on the constant of the network, a layer or a submodule."""
        return tuple(check for check in self.checks or () if isinstance(check, Check))

    def __bool__(self) -> bool:
        """A report of `check` is true only if it passed, so a bare `assert` is a gate too."""
        return self.checks is None or self.passed

    def __repr__(self) -> str:
        failures = "".join(
            f"{check.name} {check.verdict} (limit {check.limit}, upper {check.upper}), "
            if isinstance(check, Check)
            else f"{check.name} {check.verdict}, "
            for check in self.checks or ()
            if check.verdict != "pass"
        )
        network = self.network
        figures = f"lower {network.lower}, upper {network.upper}, {len(self.layers)} layers"
        return f"<Report: {failures}{network.status}, {figures}>"

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data: infinity is "inf", unknown is None."""
        data = {"schema": SCHEMA, **asdict(self)}
        if self.checks is None:
            del data["checks"], data["baseline"]
        for optional in ("gains", "outputs"):
            if data[optional] is None:
                del data[optional]
        return strict_json(data)


@dataclass(frozen=True, kw_only=True)
class Certification:
    """For each sample, a radius within which its prediction is proved not to change."""

    radius: float
    accuracy: float
    certified_accuracy: float
    """The share of samples that are classified correctly and whose radius is at least `radius`."""
    radii: tuple[float, ...]
    """0 for a sample that is classified wrongly."""
    predictions: tuple[int, ...]
    labels: tuple[int, ...]
    model: Source
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    attacked_accuracy: float | None = None
    """The share that is correct, and that no attack flipped within `radius`. The truth is at most this."""
    attack_radii: tuple[float, ...] = ()
    """How far away an input of another class was found: infinite if none was, and 0 for a wrong sample."""

    def to_dict(self) -> dict[str, Any]:
        return strict_json({"schema": SCHEMA, **asdict(self)})


def prefixes(name: str) -> list[str]:
    """The modules around a dotted name, and then the name."""
    return [name[:end] for end, mark in enumerate(f"{name}.") if mark == "." and end]


def strict_json(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: strict_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict_json(value) for value in data]
    if isinstance(data, float) and not math.isfinite(data):
        return None if math.isnan(data) else str(data)
    return data


def require_eval_mode(assumptions: Collection[str]) -> None:
    if IN_TRAINING in assumptions:
        raise UsageError(
            "The module is in training mode, where it acts differently from eval mode, as BatchNorm and "
            "Dropout do. Bounds are for eval mode: call .eval() on it first."
        )


def require_bound(report: Report, consequence: str, *advice: str) -> None:
    network = report.network
    if network.status != "certified":
        more = f" (and {len(network.reasons) - 1} more)" if len(network.reasons) > 1 else ""
        finding = f"The model is {network.status}, so {consequence}. In the way: {network.reasons[0]}{more}."
        raise RewriteError(" ".join((finding, *report.notices, *advice)))


def missing_flag(report: Report) -> str:
    """The flag that would give a weights-only model its graph."""
    hints = " ".join((*report.network.reasons, *report.notices))
    return "--input-shape" if "--input-shape" in hints and "--arch" not in hints else "--arch"


def magnitude(value: float | None, log10: float | None = None) -> Decimal | None:
    """A report's figure, taken from its logarithm where it is beyond a float's range. NaN is unknown."""
    if value is None or math.isnan(value):
        return None
    out_of_range = value == math.inf or 0 < value < sys.float_info.min
    if out_of_range and log10 is not None and math.isfinite(log10):
        return power_of_ten(log10)
    return Decimal(value)
