"""Each output's slope in each input, and its range, as tables that a page colours into a heat map."""

import math
from collections.abc import Iterator, Sequence

from lipcheck.render.document import Block, Case, Cell, Heat, Paragraph, Table
from lipcheck.render.figures import down, label_of, up
from lipcheck.report import Gains, OutputRanges, Report

_DIGITS = 4
_WIDTH, _FIGURE_WIDTH, _MOST_LABEL_WIDTH = 72, 10, 28
"""Of a table, so that it fits a terminal."""
_MOST_INPUTS, _MOST_OUTPUTS, _MOST_RANGES = 24, 12, 100
_LEGEND = (
    "Each slope is proved to lie between its two ends, so it has one sign only where both have it. "
    '"Size seen" is the largest magnitude observed.'
)


def gain_blocks(report: Report) -> Iterator[Block]:
    if report.gains and report.gains.upper:
        yield from _slope_blocks(report, report.gains)
    if report.outputs and (rows := _range_rows(report, report.outputs)):
        yield Table("Outputs on the region", ("Output", "At least", "At most"), rows)
        if rest := len(report.outputs.min) - len(rows):
            yield Paragraph(f"Not shown: {rest} more outputs. The JSON report has all.", "faint")


def _slope_blocks(report: Report, gains: Gains) -> Iterator[Block]:
    rows, columns = _steepest(gains)
    top = max((gain for row in gains.upper for gain in row if gain < math.inf), default=0.0) or 1.0
    outputs = {i: label_of(report.options, "output", i) for i in rows}
    inputs = {j: label_of(report.options, "input", j) for j in columns}
    room = _WIDTH - min(_MOST_LABEL_WIDTH, max(map(len, outputs.values())) + len(" size seen"))
    for place, shown in enumerate(_side_by_side(inputs, room)):
        body: list[Sequence[Cell]] = []
        for i, name in outputs.items():
            for side, ends, spell in (("at most", gains.max[i], up), ("at least", gains.min[i], down)):
                cells = (
                    Heat(max(-1.0, min(1.0, ends[j] / top)), spell(ends[j], digits=_DIGITS)) for j in shown
                )
                body.append((f"{name} {side}", *cells))
            if any(map(any, gains.lower)):
                seen = (Paragraph(down(gains.lower[i][j], digits=_DIGITS), "faint") for j in shown)
                body.append((f"{name} size seen", *seen))
        title = "" if place else "Gains: the slope of each output in each input"
        yield Table(title, ("Output", *(inputs[j] for j in shown)), body)
    yield Paragraph(_LEGEND, "faint")
    if (len(rows), len(columns)) != (len(gains.upper), len(gains.upper[0])):
        yield Paragraph(
            f"Shown: the steepest {len(rows)} of {len(gains.upper)} outputs, and {len(columns)} of "
            f"{len(gains.upper[0])} inputs. The JSON report has all.",
            "faint",
        )


def _side_by_side(headers: dict[int, str], room: int) -> list[list[int]]:
    """The columns of each table."""
    tables: list[list[int]] = []
    left = 0
    for column, header in headers.items():
        width = 2 + max(len(header), _FIGURE_WIDTH)
        if width > left:
            tables.append([])
            left = room
        tables[-1].append(column)
        left -= width
    return tables


def _range_rows(report: Report, outputs: OutputRanges) -> list[tuple[str, str, str]]:
    ends = zip(outputs.min[:_MOST_RANGES], outputs.max, strict=False)
    return [(label_of(report.options, "output", i), down(lo), up(hi)) for i, (lo, hi) in enumerate(ends)]


def gain_cases(report: Report) -> Iterator[Case]:
    if (gains := report.gains) and gains.upper:
        rows, columns = _steepest(gains)
        for i in rows:
            spans = (
                f"{label_of(report.options, 'input', j)} {down(gains.min[i][j])} to {up(gains.max[i][j])}"
                for j in columns
            )
            yield Case(f"gains {label_of(report.options, 'output', i)}", ", ".join(spans))
    for name, lo, hi in _range_rows(report, report.outputs) if report.outputs else ():
        yield Case(f"output {name}", f"{lo} to {hi}")


def _steepest(gains: Gains) -> tuple[list[int], list[int]]:
    """The rows and columns that there is room for, in their own order."""

    def chosen(peaks: list[float], most: int) -> list[int]:
        return sorted(sorted(range(len(peaks)), key=lambda place: -peaks[place])[:most])

    by_row = [max(row, default=0.0) for row in gains.upper]
    return chosen(by_row, _MOST_OUTPUTS), chosen(list(map(max, zip(*gains.upper, strict=True))), _MOST_INPUTS)
