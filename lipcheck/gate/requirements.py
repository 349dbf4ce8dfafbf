"""Limits on slopes and outputs as users write them, and the entries of a model that they cover."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lipcheck.config.values import as_interval
from lipcheck.errors import SettingError
from lipcheck.gate.names import Names
from lipcheck.requirements import Requirement

MOST_ENTRIES = 65_536


@dataclass(frozen=True)
class RangeLimit:
    """`key` is as it was given: `OUT` for an output, and `OUT/IN` or, for a sign, `IN` for a slope."""

    option: str
    key: str
    lo: float
    hi: float

    @property
    def flag(self) -> str:
        return f"--{self.option.replace('_', '-')}"

    def error(self, message: str) -> SettingError:
        return SettingError(f"{self.flag} `{self.key}` {message}", self.option, self.key)


@dataclass(frozen=True)
class EntryLimit:
    """What one check is about. The requirement has the ends of `limit`, widened by the tolerance."""

    name: str
    limit: tuple[float, float]
    requirement: Requirement


def read_ranges(given: Any, option: str) -> Iterator[RangeLimit]:
    """Of `slope_range` or `output_range`."""
    example = "brake/speed" if option == "slope_range" else "brake"
    if given is not None and not isinstance(given, Mapping):
        raise SettingError(
            f"`{option}` maps names to pairs, as in {{'{example}': (0, 1)}}, not {given!r:.60}.", option
        )
    for key, ends in (given or {}).items():
        try:
            limit = RangeLimit(option, str(key), *as_interval(ends))
        except ValueError as error:
            raise RangeLimit(option, str(key), 0, 0).error(f"{error}.") from error
        if (limit.lo, limit.hi) == (-math.inf, math.inf):
            raise limit.error("allows everything, so it would check nothing. Give at least one finite end.")
        if limit.key.count("/") != example.count("/"):
            form = "OUTPUT/INPUT" if "/" in example else "an output's name"
            raise limit.error(f"is not {form}, as in {example}=0,1.")
        yield limit


def read_signs(given: Any, option: str) -> Iterator[RangeLimit]:
    """Of `increasing` or `decreasing`."""
    if isinstance(given, Mapping | bool):
        raise SettingError(f"`{option}` takes an input's name or a list of them, not {given!r:.60}.", option)
    ends = (0.0, math.inf) if option == "increasing" else (-math.inf, 0.0)
    for key in dict.fromkeys(map(str, _listed(given))):
        yield RangeLimit(option, key, *ends)


def read_paths(given: Any) -> tuple[str, ...]:
    """Of `property`."""
    paths = _listed(given)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise SettingError(f"`property` takes the path of a .vnnlib file, not {given!r:.60}.", "property")
    return tuple(dict.fromkeys(map(os.fspath, paths)))


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def on_entries(
    limits: Sequence[RangeLimit], inputs: Names, outputs: Names, held: Collection[int], tolerance: float
) -> list[EntryLimit]:
    """In the order given. `held` has the inputs that the region keeps at one value."""
    entries: list[EntryLimit] = []
    for limit in limits:
        rows, columns = _covered(limit, inputs, outputs)
        if all(column in held for column in columns):
            raise limit.error(
                "is about an input that --input-range holds at one value, so it would check nothing. "
                "Give that input a range."
            )
        if len(entries) + len(rows) * len(columns) > MOST_ENTRIES:
            raise limit.error(f"brings the gate past {MOST_ENTRIES:,} checks. Choose a narrower glob.")
        lo, hi = _widened(limit.lo, -tolerance), _widened(limit.hi, tolerance)
        entries += [
            EntryLimit(
                f"{limit.flag[2:]} {outputs[row]}{'' if column is None else f'/{inputs[column]}'}",
                (limit.lo, limit.hi),
                Requirement(output=row, input=column, lo=lo, hi=hi),
            )
            for row in rows
            for column in columns
        ]
    return entries


def _covered(limit: RangeLimit, inputs: Names, outputs: Names) -> tuple[list[int], Sequence[int | None]]:
    key = limit.option, limit.key
    if limit.option == "output_range":
        return outputs.matching(limit.key.strip(), *key), [None]
    output, slash, input = (part.strip() for part in limit.key.rpartition("/"))
    return outputs.matching(output if slash else "*", *key), inputs.matching(input, *key)


def _widened(end: float, share: float) -> float:
    """By a share of its own size at most, so 0 stays where it is."""
    return math.nextafter(end + share * abs(end), end) if math.isfinite(end) else end
