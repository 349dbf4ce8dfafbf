"""The names of a model's flattened inputs and outputs, and the entries that a name or a glob chooses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

from lipcheck.errors import SettingError

Side = Literal["input", "output"]

_RESERVED = "/,*?"
_LISTED = 8


@dataclass(frozen=True)
class Names:
    """Of one side of a model. Entries that the user did not name go by their numbers."""

    side: Side
    count: int
    given: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.given is not None and len(self.given) != self.count:
            raise SettingError(
                f"--{self.side}-names has {len(self.given):,} for the model's {self.count:,} {self.side} "
                "entries. Give one name for each, in row-major order.",
                f"{self.side}_names",
            )

    def __getitem__(self, place: int) -> str:
        return self.given[place] if self.given else str(place)

    @cached_property
    def places(self) -> dict[str, int]:
        return {self[place]: place for place in range(self.count)}

    def matching(self, glob: str, *key: str) -> list[int]:
        """Never empty. A name chooses itself alone, even if it has brackets. `key` is the setting's."""
        if glob in self.places:
            return [self.places[glob]]
        if places := [place for name, place in self.places.items() if fnmatchcase(name, glob)]:
            return places
        raise SettingError(
            f"`{glob}` in --{key[0].replace('_', '-')} matches no {self.side}. {self._suggestion(glob)}", *key
        )

    def _suggestion(self, glob: str) -> str:
        if not self.given:
            return f"Without --{self.side}-names, they go by their numbers, from 0 to {self.count - 1}."
        spellings = {name.lower(): name for name in self.given}
        if nearest := get_close_matches(glob.lower(), spellings, n=1):
            return f"Did you mean `{spellings[nearest[0]]}`?"
        return (
            f"The {self.side}s are {', '.join(self.given[:_LISTED])}{' and more' * (self.count > _LISTED)}."
        )


def read_names(given: Any, side: Side) -> tuple[str, ...] | None:
    """From a list, or from text with commas."""
    if given is None:
        return None
    flag, key = f"--{side}-names", f"{side}_names"
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, Iterable) or isinstance(parts, set | frozenset | bytes):
        raise SettingError(f"{flag} takes names in order, as in speed,distance, not {given!r:.60}.", key)
    names = tuple(str(part).strip() for part in parts)
    if not names or not all(names):
        raise SettingError(f"{flag} has an empty name. Give one for each entry, as in speed,distance.", key)
    for name in names:
        if marks := [mark for mark in name if mark in _RESERVED or not mark.isprintable()]:
            raise SettingError(
                f"{flag} has {name!r:.60}, whose {marks[0]!r} would be ambiguous in a limit. "
                f"Choose printable names without any of {' '.join(_RESERVED)}",
                key,
            )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingError(f"{flag} has `{repeated[0]}` twice. Give each entry its own name.", key)
    if side == "input" and set(names) == {"lo", "hi"}:
        raise SettingError(f"{flag} has `lo` and `hi`, which stand for a range's ends. Rename one.", key)
    return names
