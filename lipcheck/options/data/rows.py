"""Splits a CSV or TSV file into rows of cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from lipcheck.errors import UsageError

MOST_BYTES = 2**29

_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+\u2212]?\d+)?", re.ASCII)
_MISSING = re.compile(r"[-+]?(nan|inf)|#?n/?a|null|", re.IGNORECASE)

Row = tuple[int, list[str]]
"""Its number as a spreadsheet shows it, and its cells."""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def rows_of(path: Path, delimiter: str) -> Iterator[Row]:
    """Without the empty ones."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(
                f"{path} is past the limit of {MOST_BYTES >> 20} MiB for a table. Use a part of it."
            )
        with path.open(encoding="utf-8-sig", newline="") as file:
            first = file.readline()
            # Excel's hint at the delimiter, which it does not show as a row.
            yield from _split(
                path, chain([] if re.fullmatch(r"sep=.\s*", first) else [first], file), delimiter
            )
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not in the encoding UTF-8. Save it again as CSV UTF-8.") from error
    except csv.Error as error:
        raise UsageError(f"{path} is not a table ({error}). Look for a quote that is not closed.") from error


def _split(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    taken, width = list[str](), 0

    def take(line: str) -> str:
        taken.append(line)
        return line

    for number, cells in enumerate(
        csv.reader(map(take, lines), delimiter=delimiter, skipinitialspace=True), 1
    ):
        if any(stripped := [cell.strip() for cell in cells]):
            if len(taken) > 1 and _swallows_rows(taken, delimiter, width or len(cells), is_first=not width):
                raise UsageError(
                    f"{path}, row {number}: a quote opens a cell that takes in the rows below it. Remove the "
                    "quote, or if the cell does have several lines, its line breaks."
                )
            width = width or len(cells)
            yield number, stripped
        taken.clear()


def _swallows_rows(lines: Sequence[str], delimiter: str, width: int, *, is_first: bool) -> bool:
    """A true cell of several lines is closed where it ends, and no two of its lines are rows themselves."""
    if width == 1:  # The delimiter may be another one.
        return False
    try:
        whole = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    places = [place for place, cell in enumerate(whole[:width]) if is_number(cell.strip())]

    def is_row(cells: Sequence[str]) -> bool:
        fits = len(cells) >= width and all(is_number(cells[at]) or is_missing(cells[at]) for at in places)
        return fits and any(map(is_number, cells))

    split = ([cell.strip().strip('"') for cell in line.split(delimiter)] for line in lines)
    return is_first + sum(map(is_row, split)) > 1
