"""A CSV or TSV file with a sample in each row, as spreadsheets and pandas save it."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from lipcheck.errors import SettingError, UsageError
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.data.rows import Row, is_missing, is_number, rows_of

SUFFIXES = (".csv", ".tsv")

_LABELS = ("label", "y")
_LISTED = 8
_FAR = 10
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_table(path: Path, input_names: Sequence[str] | None) -> Dataset:
    table = _Table.of(path, input_names)
    table.require_one_header()
    inputs = table.columns_for(input_names)
    x, rows = table.numbers(inputs)
    if not table.has_header and _are_titles(x[0], x[1:]):
        raise _header_or_sample(path, "has numbers in order that are unlike those below")
    titles = ", ".join(map(table.title, inputs[:_LISTED])) + f" and {len(inputs) - _LISTED:,} more" * (
        len(inputs) > _LISTED
    )
    return Dataset(
        arrays={"x": x},
        name_of=lambda index: f"row {rows[index]}",
        labels=partial(table.labels, inputs),
        advice=f"The table gives the columns {titles}. Choose the model's inputs with --input-names",
        assumptions=(f"The inputs are the table's columns {titles}.",) * table.has_header,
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
        firsts = {mark: next(rows_of(path, mark), None) for mark in "\t;,"}
        is_tabbed = path.suffix.lower() == ".tsv" and not _has_titles(firsts[","])
        marks = (mark for mark, row in firsts.items() if row and len(row[1]) > 1 and mark != ",")
        delimiter = next(marks, "\t" if is_tabbed else ",")
        if (first := firsts[delimiter]) is None:
            raise UsageError(f"{path} is empty. Give a table with a sample in each row.")
        # numpy puts "# " before a header, and pandas calls an index that it has read back "Unnamed: 0".
        cells = [re.sub(r"^# |^Unnamed: \d+(\.\d+)?$", "", cell) for cell in first[1]]
        return _Table(path, delimiter, (first[0], cells), _is_header(path, cells, names))

    @property
    def filled(self) -> int:
        """The first row's width, without what a spreadsheet leaves at its end."""
        return max((place + 1 for place, cell in enumerate(self.first[1]) if cell), default=0)

    def require_one_header(self) -> None:
        for number, cells in islice(rows_of(self.path, self.delimiter), 1, 2) if self.has_header else ():
            if _are_words(cells):
                raise UsageError(
                    f"{self.path} has no number in row {self.first[0]} nor in row {number}. Keep one row of "
                    "column names above the samples, without a title, notes or units."
                )

    def title(self, column: int) -> str:
        name = self.first[1][column] if self.has_header else ""
        return f"{name!r:.40}" if name else str(column + 1)

    def columns_for(self, names: Sequence[str] | None) -> list[int]:
        cells = self.first[1]
        if not self.has_header:
            return list(range(self.filled))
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
        least, totals = self.filled, list[str]()
        width = len(self.first[1]) if self.has_header else least
        for number, cells in rows_of(self.path, self.delimiter):
            if self.has_header and number == self.first[0]:
                continue
            if len(cells) < least or any(cells[width:]):
                raise UsageError(
                    f"{self.path}, row {number}: it has {len(cells)} cells, and the first row has {width}."
                    + " If its decimals have commas, separate the cells with semicolons."
                    * (len(cells) > width)
                )
            values.extend(marks.value(cells[column], number, column) for column in columns)
            rows.append(number)
            if _TOTAL.fullmatch(word := next(filter(None, cells))):
                totals.append(word)
        if not values:
            raise UsageError(f"{self.path} has a header and no inputs below it. Put a sample in each row.")
        if totals.count(word) == 1:  # In the last row alone, so it is no category.
            raise UsageError(
                f"{self.path}, row {rows[-1]}: {word!r} sums up the samples, and is none. Remove it."
            )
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
        value = (
            float(text.replace(",", ".")) if is_number(text) and mark != self.table.delimiter else math.nan
        )
        if math.isfinite(value) and (not mark or mark in self.first):
            self.may_group = self.may_group and (not mark or bool(_THOUSANDS.fullmatch(text)))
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
        if len(self.first) > 1 or (self.first and self.may_group and self._is_out_of_place(*self.first)):
            raise UsageError(
                f"{self.table.path} has {' and '.join(self.first.values())}, so its decimal mark is unclear. "
                "Save it with commas between the cells, decimal points, and no separators for thousands."
            )

    def _is_out_of_place(self, mark: str) -> bool:
        """Semicolons go with decimal commas. Tabs go with points, unless another column shows otherwise."""
        if self.table.delimiter != "\t":
            return self.table.delimiter == ";" and mark == "."
        cells = (cell for _, row in rows_of(self.table.path, "\t") for cell in row)
        return mark == "," or any("," in cell and is_number(cell) for cell in cells)


def _are_words(cells: Sequence[str]) -> bool:
    return not any(map(is_number, cells)) and any(
        re.match(r"(# )?[^\W\d]", cell) and not is_missing(cell) for cell in cells
    )


def _has_titles(row: Row | None) -> bool:
    return row is not None and len(row[1]) > 1 and _are_words(row[1])


def _is_header(path: Path, cells: Sequence[str], names: Sequence[str] | None) -> bool:
    """A first row with words among its numbers is a sample with a bad cell, and is not to be dropped."""
    if names and {name.casefold() for name in names} <= set(map(str.casefold, cells)):
        return True
    numbers = list(filter(is_number, cells))
    if not numbers:
        return not all(map(is_missing, cells))
    counts = numbers == list(map(str, range(len(numbers))))
    if counts and len(numbers) == len(cells):
        raise _header_or_sample(path, "counts from 0")
    return counts and (len(numbers) > 1 or not cells[0])


def _are_titles(first: np.ndarray, rest: np.ndarray) -> bool:
    """Numbers that title columns, such as wavelengths or years, run one way and are unlike those below."""
    steps = np.diff(first)
    if not (len(steps) and len(rest) and ((steps > 0).all() or (steps < 0).all())):
        return False
    is_far = len(rest) > 1 and np.abs(first - rest.mean()).min() > _FAR * np.ptp(rest) > 0
    return bool(is_far or ((first == first.round()).all() and (rest != rest.round()).mean() > 0.5))


def _header_or_sample(path: Path, why: str) -> UsageError:
    return UsageError(
        f"The first row of {path} {why}, so it may be a header or a sample. Put a row of names above a "
        "sample, or name a header's columns with --input-names."
    )
