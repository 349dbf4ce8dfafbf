"""An earlier JSON report, and how a model differs from it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lipcheck.descriptions import upgraded
from lipcheck.errors import SettingError
from lipcheck.gate.definition import differences
from lipcheck.report import SCHEMA, Change, Comparison, Report, magnitude

MAX_BYTES = 64 * 1024 * 1024

_RENEW = "Write a new one with `lipcheck check --update-baseline`."
_UNCHANGED = 5e-5

Upper = Annotated[float, Field(ge=0, strict=True)] | Literal["inf"] | None


class _SavedNetwork(BaseModel):
    status: str
    upper: Upper
    log10_upper: Annotated[float, Field(allow_inf_nan=False)] | None = None
    depends_on_limit: bool = False
    first_upper: Upper = None


class _SavedLayer(BaseModel):
    name: str
    upper: Upper


class _SavedOptions(BaseModel):
    """A key that is missing has its default."""

    model_config = ConfigDict(extra="allow")

    norm: str | int = 2
    tight: bool = False
    gap: float | None = None


class _SavedSource(BaseModel):
    path: str | None = None
    sha256: str | None = None


class Baseline(BaseModel):
    """The part of a report that a comparison reads. The rest may change between releases."""

    path: str | None
    network: _SavedNetwork
    layers: list[_SavedLayer]
    input_shapes: dict[str, list[int]]
    options: _SavedOptions
    model: _SavedSource = _SavedSource()

    @classmethod
    def of(cls, source: str | Path | Report | Mapping[str, Any]) -> Baseline:
        path = None if isinstance(source, Report | Mapping) else str(source)
        data = (
            read_json(path, _RENEW)
            if path is not None
            else source.to_dict()
            if isinstance(source, Report)
            else source
        )
        if not isinstance(data, Mapping) or "schema" not in data:
            raise _not_a_report(path, "it has no `schema`")
        if data.get("kind") == "profile":
            raise _not_a_report(path, "it is a profile, which observes slopes and proves no bound")
        if data["schema"] != SCHEMA:
            raise _not_a_report(path, f"its schema is {data['schema']!r}, and this release reads {SCHEMA}")
        if "reports" in data:
            raise _not_a_report(path, "it is about several models")
        try:
            return cls.model_validate({**data, "path": path})
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"])).split(".constrained")[0]
            raise _not_a_report(path, f"`{key}` is missing or wrong") from error

    def bound(self) -> float:
        """The network's upper bound, which is infinite only where `log10_upper` holds it."""
        upper = _number(self.network.upper)
        proved = magnitude(upper, self.network.log10_upper)
        if self.network.status != "certified" or upper is None or proved is None or not proved.is_finite():
            raise SettingError(
                f"{baseline_name(self.path)} has no proved bound to grow from (its status is "
                f"{self.network.status}). Make it from a model that is certified, or limit the layers with "
                "--max-layer.",
                "baseline",
            )
        if self.network.depends_on_limit:
            raise SettingError(
                f"{baseline_name(self.path)} is the report of a check that ended its search at its limit, so "
                f"its bound says little about the model. {_RENEW}",
                "baseline",
            )
        first = _number(self.network.first_upper)
        return first if first is not None and first < math.inf else upper

    def compare(self, report: Report, max_growth: float) -> Comparison:
        if report.network.status != "weights-only":  # That has no shapes, and cannot pass anyway.
            self._require_same_constant(report)
        before = {layer.name: _number(layer.upper) for layer in self.layers}
        after = {layer.name: layer.upper for layer in report.layers}
        changes = [_change(name, before[name], upper) for name, upper in after.items() if name in before]
        return Comparison(
            path=self.path,
            sha256=self.model.sha256,
            upper=self.bound(),
            log10_upper=self.network.log10_upper,
            max_growth=max_growth,
            layers=tuple(sorted(filter(_is_visible, changes), key=_severity, reverse=True)),
            added=tuple(name for name in after if name not in before),
            gone=tuple(name for name in before if name not in after),
        )

    def _require_same_constant(self, report: Report) -> None:
        options = upgraded(self.options.model_dump(), report.options)
        before, now = (list(each.input_shapes.values()) for each in (self, report))
        if others := list(differences(options, before, report.options, now)):
            raise SettingError(
                f"{baseline_name(self.path)} was measured with {' and '.join(others)}, so the bounds cannot "
                "be compared. Use the same again, or replace the baseline with --update-baseline.",
                "baseline",
            )


def read_json(path: str, renew: str) -> Any:
    """`renew` says how to write a new baseline."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingError(
            f"Cannot read the baseline {path}: {error.strerror}. {renew}", "baseline"
        ) from error
    why = f"it is larger than {MAX_BYTES >> 20} MiB"
    if len(content) <= MAX_BYTES:
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            why = "it is not valid JSON" + (
                f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            )
    raise SettingError(
        f"{baseline_name(path)} is not a JSON report: {why}. Name another file, or delete this one. {renew}",
        "baseline",
    )


def _not_a_report(path: str | None, why: str) -> SettingError:
    return SettingError(
        f"{baseline_name(path)} is not a JSON report of `estimate` or `check`: {why}. Name another file, or "
        f"delete this one. {_RENEW}",
        "baseline",
    )


def baseline_name(path: str | None) -> str:
    return f"The baseline {path}" if path else "The baseline"


def _number(upper: float | str | None) -> float | None:
    return None if upper is None else float(upper)


def _change(name: str, before: float | None, after: float | None) -> Change:
    ratio = after / before if before and after is not None and max(before, after) < math.inf else None
    return Change(name=name, before=before, after=after, ratio=ratio)


def _is_visible(change: Change) -> bool:
    return change.before != change.after if change.ratio is None else abs(change.ratio - 1) >= _UNCHANGED


def _severity(change: Change) -> float:
    if change.ratio is not None:
        return change.ratio
    return 0.0 if change.before in (None, math.inf) else math.inf
