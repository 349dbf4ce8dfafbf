"""The statistics of observed slopes, and their limits: a largest slope, and an earlier profile."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from lipcheck.errors import SettingError
from lipcheck.gate.baseline import baseline_name, read_json
from lipcheck.gate.definition import differences
from lipcheck.observations import PROFILE_SCHEMA, Coverage, Growth, Observation, Profile, SteepSample

SHARE = CONFIDENCE = 0.95
ROUNDING = 1e-5
"""A float32 model whose slope is 1 shows a little more, so this much above a limit does not count."""

_LISTED = 10
_RENEW = "Write a new one with `lipcheck profile --update-baseline`."
_QUANTILES = {"min": 0.0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1.0}
_UNCHANGED = 1e-3

NameOf = Callable[[int], str]


def distribution_of(slopes: Sequence[float]) -> dict[str, float]:
    """Each is one sample's slope."""
    return {
        name: float(np.quantile(slopes, share, method="inverted_cdf")) for name, share in _QUANTILES.items()
    }


def coverage_of(slopes: Sequence[float]) -> Coverage:
    """The k-th largest of n samples covers a share p with confidence P(Binomial(n, 1 - p) >= k)."""
    from scipy.special import bdtrc

    ranks = int((bdtrc(np.arange(len(slopes)), len(slopes), 1 - SHARE) >= CONFIDENCE).sum())
    return Coverage(share=SHARE, confidence=CONFIDENCE, slope=sorted(slopes)[-ranks] if ranks else None)


def steepest_of(slopes: Sequence[float], name_of: NameOf) -> tuple[SteepSample, ...]:
    return tuple(
        SteepSample(index=row, name=name_of(row), slope=slopes[row]) for row in _largest(np.array(slopes))
    )


def _largest(values: np.ndarray) -> list[int]:
    return np.argsort(-values, kind="stable")[:_LISTED].tolist()


def within_slope(slopes: Sequence[float], limit: float, name_of: NameOf) -> Observation:
    return _judged("max-slope", np.array(slopes), limit, limit * (1 + ROUNDING), name_of)


def _judged(name: str, values: np.ndarray, limit: float, allowed: float, name_of: NameOf) -> Observation:
    violations, row = int((~(np.isfinite(values) & (values <= allowed))).sum()), int(values.argmax())
    return Observation(
        name=name,
        limit=limit,
        verdict="violated" if violations else "observed",
        worst=float(values[row]),
        violations=violations,
        sample=name_of(row),
    )


class _SavedStretch(BaseModel):
    name: str
    own: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None


class _SavedSource(BaseModel):
    sha256: str | None = None


class SavedProfile(BaseModel):
    """The part of a profile's JSON that a comparison reads."""

    path: str | None
    slopes: list[Annotated[float, Field(ge=0, strict=True)] | Literal["inf"]]
    layers: list[_SavedStretch]
    data_sha256: str
    input_shapes: dict[str, list[int]]
    options: dict[str, Any]
    model: _SavedSource = _SavedSource()

    @classmethod
    def of(cls, source: Any) -> SavedProfile:
        path = str(source) if isinstance(source, str | Path) else None
        data = read_json(path, _RENEW) if path is not None else getattr(source, "to_dict", lambda: source)()
        if not isinstance(data, Mapping) or data.get("kind") != "profile":
            raise _not_a_profile(
                path, "it is about several models" * (isinstance(data, Mapping) and "reports" in data)
            )
        if data.get("schema") != PROFILE_SCHEMA:
            raise _not_a_profile(
                path, f"its schema is {data.get('schema')!r}, and this release reads {PROFILE_SCHEMA}"
            )
        try:
            return cls.model_validate({**data, "path": path})
        except ValidationError as error:
            raise _not_a_profile(path, f"`{error.errors()[0]['loc'][0]}` is missing or wrong") from error

    def require_comparable(
        self, count: int, digest: str, shapes: Mapping[str, Sequence[int]], options: Mapping[str, Any]
    ) -> None:
        others = list(
            differences(self.options, list(self.input_shapes.values()), options, list(shapes.values()))
        )
        before, now = (each.get("example_inputs") for each in (self.options, options))
        if before != now:
            others.append(
                f"other values in example_inputs ({before or 'none'!s:.200}, now {now or 'none'!s:.200})"
            )
        if (len(self.slopes), self.data_sha256) != (count, digest):
            what = "other samples, in another order or preprocessed otherwise"
            others.append(
                what if len(self.slopes) == count else f"{len(self.slopes):,} samples (now {count:,})"
            )
        if others:
            raise SettingError(
                f"{baseline_name(self.path)} was measured with {' and '.join(others)}, so the slopes cannot "
                "be compared. Use the same again, or replace the baseline with --update-baseline.",
                "baseline",
            )

    def compared(self, profile: Profile, max_growth: float, name_of: NameOf) -> Profile:
        """Each sample may be 1 + max_growth times as steep as it was."""
        before, now = np.array(self.slopes, dtype=float), np.array(profile.slopes)
        with np.errstate(divide="ignore", invalid="ignore"):
            growth = np.where(np.isfinite(now), np.where(now == before, 0.0, now / before - 1), math.inf)
        check = _judged("max-growth", growth, max_growth, (1 + max_growth) * (1 + ROUNDING) - 1, name_of)
        owns = {layer.name: layer.own for layer in self.layers}
        layers = [
            replace(each, growth=each.own / old if each.own and (old := owns.get(each.name)) else None)
            for each in profile.layers
        ]
        grown = [each for each in layers if (each.growth or 0) > 1 + _UNCHANGED]
        spread = distribution_of(growth.tolist())
        return replace(
            profile,
            layers=tuple(layers),
            checks=(*profile.checks, check),
            grew_most=max(grown, key=lambda each: each.growth or 0).name if grown else None,
            baseline=Growth(
                path=self.path,
                sha256=self.model.sha256,
                least=spread["min"],
                median=spread["median"],
                most=spread["max"],
                samples=tuple(
                    SteepSample(
                        index=row, name=name_of(row), slope=float(now[row]), before=float(before[row])
                    )
                    for row in _largest(growth)
                ),
            ),
        )


def _not_a_profile(path: str | None, why: str) -> SettingError:
    return SettingError(
        f"{baseline_name(path)} is not a JSON report of `profile`{f': {why}' if why else ''}. "
        f"Name another file, or delete this one. {_RENEW}",
        "baseline",
    )
