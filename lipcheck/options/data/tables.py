"""A CSV or TSV file with a sample in each row, as spreadsheets and pandas save it."""

from __future__ import annotations

import csv
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from lipcheck.errors import SettingError, UsageError
from lipcheck.options.data.dataset import Dataset

SUFFIXES = (".csv", ".tsv")
MOST_BYTES = 2**29

_LABELS = ("label", "y")
_LISTED = 8
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]
"""Its number as a spreadsheet shows it, and its cells."""


def read_table(path: Path, input_names: Sequence[str] | None) -> Dataset:
    table = _Table.of(path, input_names)
    inputs = table.columns_for(input_names)
    x, rows = table.numbers(inputs)
    titles = ", ".join(map(table.title, inputs[:_LISTED])) + ", ..." * (len(inputs) > _LISTED)
    return Dataset(
        arrays={"x": x},
        name_of=lambda index: f"row {rows[index]}",
        labels=partial(table.labels, inputs),
        advice=f"The table gives the columns {titles}. Choose the model's inputs with --input-names",
    )


@dataclass(frozen=True)
class _Table:
    path: Path
    delimiter: str
    first: Row
    has_header: bool

    @staticmethod
    def of(path: Path, names: Sequence[str] | None) -> _Table:
        # A comma may be a decimal mark, so it separates cells only where nothing else does.
        firsts = {mark: next(_rows(path, mark), None) for mark in "\t;,"}
        usual = "\t" if path.suffix.lower() == ".tsv" else ","
        marks = (mark for mark, row in firsts.items() if row and len(row[1]) > 1 and mark != ",")
        delimiter = next(marks, usual)
        if (first := firsts[delimiter]) is None:
            raise UsageError(f"{path} is empty. Give a table with a sample in each row.")
        return _Table(path, delimiter, first, _is_header(path, first[1], names))

    def title(self, column: int) -> str:
        name = self.first[1][column] if self.has_header else ""
        return f"{name!r:.40}" if name else str(column + 1)

    def columns_for(self, names: Sequence[str] | None) -> list[int]:
        cells = self.first[1]
        if not self.has_header:
            return list(range(max(place for place, cell in enumerate(cells) if cell) + 1))
        if names:
            return list(map(self._column, names))
        # A column without a title is an index, or what a spreadsheet leaves at the end of a row.
        others = {"", "label"} | ({"y"} if "x" not in map(str.casefold, cells) else set())
        return [place for place, cell in enumerate(cells) if cell.casefold() not in others]

    def _column(self, name: str) -> int:
        header = self.first[1]
        exact = [place for place, cell in enumerate(header) if cell == name]
        places = exact or [place for place, cell in enumerate(header) if cell.casefold() == name.casefold()]
        if len(places) > 1:
            raise UsageError(f"{self.path} has {len(places)} columns called {name!r}. Rename all but one.")
        if not places:
            nearest = get_close_matches(name, header, n=3) or header[:_LISTED]
            raise SettingError(
                f"{self.path} has no column {name!r}, which --input-names asks for. It has "
                f"{', '.join(f'{cell!r:.40}' for cell in nearest)}.",
                "input_names",
            )
        return places[0]

    def labels(self, inputs: Sequence[int]) -> np.ndarray | None:
        others = {cell.casefold(): place for place, cell in enumerate(self.first[1]) if place not in inputs}
        column = next((others[name] for name in _LABELS if name in others), None)
        return None if column is None else self.numbers([column])[0][:, 0]

    def numbers(self, columns: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        """The columns, in whole numbers if all are written so, and the number of each row."""
        values, rows, marks = array("d"), array("q"), _DecimalMarks(self)
        width = len(self.first[1])
        for number, cells in _rows(self.path, self.delimiter):
            if self.has_header and number == self.first[0]:
                continue
            if len(cells) <= max(columns, default=0) or any(cells[width:]):
                raise UsageError(
                    f"{self.path}, row {number}: it has {len(cells)} cells, and the first row has {width}."
                    + " If its decimals have commas, separate the cells with semicolons."
                    * (len(cells) > width)
                )
            values.extend(marks.value(cells[column], number, column) for column in columns)
            rows.append(number)
        if not values:
            raise UsageError(f"{self.path} has a header and no inputs below it. Put a sample in each row.")
        marks.require_one_reading()
        table = np.frombuffer(values).reshape(len(rows), -1)
        is_whole = not marks.first and np.abs(table).max() < 2**53 and (table == table.round()).all()
        return table.astype(np.int64) if is_whole else table, rows


class _DecimalMarks:
    """Reads cells, and sees to it that one mark stands for the decimal point in all of them."""

    def __init__(self, table: _Table) -> None:
        self.table, self.first, self.may_group = table, dict[str, str](), True

    def value(self, cell: str, row: int, column: int) -> float:
        text = cell.replace("\u2212", "-")
        mark = "," if "," in text else "." if "." in text else ""
        is_number = _NUMBER.fullmatch(text) and mark != self.table.delimiter
        value = float(text.replace(",", ".")) if is_number else math.nan
        if math.isfinite(value) and (not mark or mark in self.first):
            self.may_group = self.may_group and (mark != "," or bool(_THOUSANDS.fullmatch(text)))
            return value
        place = f"row {row}, column {self.table.title(column)}"
        if not math.isfinite(value):
            found = f"{cell!r:.40} is not a finite number" if cell else "the cell is empty"
            raise UsageError(
                f"{self.table.path}, {place}: {found}. Correct it, or leave its column out with "
                "--input-names."
            )
        self.first[mark] = f"{cell!r:.40} in {place}"
        return self.value(cell, row, column)

    def require_one_reading(self) -> None:
        is_unclear = "," in self.first and self.may_group and self.table.delimiter == "\t"
        if len(self.first) > 1 or is_unclear:
            raise UsageError(
                f"{self.table.path} has {' and '.join(self.first.values())}, so its decimal mark is unclear. "
                "Save it with decimal points, and without separators for thousands."
            )


def _is_header(path: Path, cells: Sequence[str], names: Sequence[str] | None) -> bool:
    """A first row with words among its numbers is a sample with a bad cell, and is not to be dropped."""
    if names and {name.casefold() for name in names} <= set(map(str.casefold, cells)):
        return True
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell.replace("\u2212", "-"))]
    if not numbers:
        return True
    counts = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    if counts and len(numbers) == len(cells) > 2:
        raise UsageError(
            f"The first row of {path} counts from 0, so it may be a header or a sample. Give the columns "
            "names, or name these with --input-names."
        )
    return counts and len(numbers) < len(cells)


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    """Without the empty ones."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(
                f"{path} is past the limit of {MOST_BYTES >> 20} MiB for a table. Use a part of it."
            )
        with path.open(encoding="utf-8-sig", newline="") as file:
            first = file.readline()
            # Excel's hint at the delimiter, which it does not show as a row.
            lines = chain([] if re.fullmatch(r"sep=.\s*", first) else [first], file)
            for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
                if any(stripped := [cell.strip() for cell in cells]):
                    yield number, stripped
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not in the encoding UTF-8. Save it again as CSV UTF-8.") from error
    except csv.Error as error:
        raise UsageError(f"{path} is not a table ({error}). Look for a quote that is not closed.") from error
