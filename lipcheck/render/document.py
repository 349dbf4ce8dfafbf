"""What a report says, apart from its format. Every string is plain text, which each format escapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Tone = Literal["plain", "good", "bad", "warning", "faint"]

COMMAND = re.compile(r"`(lipcheck [a-z0-9 .+-]+)`")
"""A command in a sentence, which a page may set as code. None of its characters is markup."""

_LOUD = ("good", "bad", "warning")


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Commands:
    """Lines to paste into a shell, so no format may wrap them."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Bar:
    """A table cell with a bar of a length from -1 to 1. A negative one is drawn in a lighter shade."""

    length: float
    label: str = ""

    def drawn(self, cells: int, shades: str = "█░") -> str:
        return shades[self.length < 0] * round(abs(self.length) * cells)


@dataclass(frozen=True)
class Heat:
    """A table cell of a heat map, whose `level` runs from -1 to 1. Formats without colour show the text."""

    level: float
    text: str


Cell = str | Bar | Heat | Paragraph


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns hold words, and the rest figures. The first is the one that wraps."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int = 1


@dataclass(frozen=True)
class Mark:
    """A point of a chart, or an interval if it reaches down to `low`."""

    x: float
    y: float
    label: str
    low: float | None = None
    name: str = ""
    """What the horizontal axis shows in place of x."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A plot, for the formats that can draw. With `logarithmic`, each y is a base-10 logarithm."""

    title: str
    style: Literal["intervals", "line", "steps", "path"]
    """A path is a line whose x are base-10 logarithms."""
    marks: Sequence[Mark]
    x_label: str
    y_label: str
    logarithmic: bool = False
    levels: Sequence[tuple[str, float]] = ()
    """Named horizontal lines."""
    caption: str = ""
    second: Sequence[Mark] = ()
    """Another line or steps, in the same style."""
    names: tuple[str, str] = ("", "")
    """Of the two, for a legend."""


@dataclass(frozen=True)
class Picture:
    """For the formats that can draw."""

    title: str
    png: bytes
    caption: str


@dataclass(frozen=True)
class Case:
    """A JUnit test case. It has failed if `failure` names the kind."""

    name: str
    detail: str
    failure: str | None = None
    skipped: bool = False


Block = Paragraph | Commands | Table | Chart | Picture


@dataclass(frozen=True, kw_only=True)
class ReportPage:
    title: str
    data: Mapping[str, Any]
    """The JSON form."""
    details: Sequence[Block] = ()
    summary: Sequence[Block] = ()
    """The verdict. A terminal shows it last, where the eye is; a page shows it first."""
    facts: Sequence[tuple[str, str]] = ()
    """What was measured and how, for formats that are read away from the command line."""
    notices: Sequence[str] = ()
    """For stderr, and for the same formats."""
    cases: Sequence[Case] = ()

    @property
    def opening(self) -> list[Block]:
        """The summary as a page starts: with its headline."""
        toned = (each for each in self.summary if isinstance(each, Paragraph) and each.tone in _LOUD)
        headline = next(toned, None)
        return sorted(self.summary, key=lambda block: block is not headline)

    @property
    def failed(self) -> bool:
        return any(case.failure for case in self.cases)


def printable(text: str) -> str:
    """Spell out control characters, which could move a cursor, reorder text or break an XML parser."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
