"""Rich tables and plain sentences, for a terminal or a log."""

import re
from collections.abc import Sequence
from io import StringIO
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lipcheck.render.document import Bar, Cell, Commands, Heat, Paragraph, ReportPage, Table, printable
from lipcheck.render.facts import INPUT

_STYLES = {"plain": "", "good": "bold green", "bad": "bold red", "warning": "bold yellow", "faint": "dim"}
_BAR_CELLS = 8
_NARROWEST = 72
_NARROWEST_NAME = 16


def write(documents: Sequence[ReportPage], screen: TextIO | None) -> str:
    console = Console(file=screen) if screen else Console(file=StringIO(), width=80, color_system=None)
    # Rich cuts what does not fit, and half a figure is a wrong figure.
    console.width = max(console.width, _NARROWEST)
    with console.capture() as capture:
        for document in documents:
            _print_document(console, document)
    return "\n".join(line.rstrip() for line in capture.get().split("\n")).rstrip() + "\n"


def _print_document(console: Console, document: ReportPage) -> None:
    console.print(Text(printable(document.title), "bold"), soft_wrap=True)
    if shapes := [value for name, value in document.facts if name == INPUT]:
        console.print(Text(printable(f"{INPUT} {', '.join(shapes)}"), _STYLES["faint"]))
    after_paragraph = False
    for block in (*document.details, *document.summary):
        if isinstance(block, Table):
            console.line()
            if block.title:
                console.print(Text(printable(block.title), "bold"))
            console.print(_table(block, console))
            after_paragraph = False
        elif isinstance(block, Commands):
            for line in block.lines:
                console.print(Text(f"  {printable(line)}"), soft_wrap=True)
        elif isinstance(block, Paragraph):
            if not after_paragraph or block.tone not in ("plain", "faint"):
                console.line()
            console.print(Text(printable(block.text), _STYLES[block.tone]))
            after_paragraph = True
    console.line()


def _table(table: Table, console: Console) -> RichTable:
    plain = console.options.ascii_only
    headers, *rows = [[_cell(cell, plain) for cell in row] for row in (table.headers, *table.rows)]
    columns = list(zip(headers, *rows, strict=True))
    others = sum(2 + max(cell.cell_len for cell in column) for column in columns[1:])
    room = max(console.width - others, _NARROWEST_NAME)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        words = index < table.text_columns or any(isinstance(row[index], Bar) for row in table.rows)
        drawn.add_column(header, justify="left" if words else "right", overflow="fold")
    for name, *figures in rows:
        drawn.add_row(Text(_fold(name.plain, room)), *figures)
    return drawn


def _cell(cell: Cell, ascii_only: bool) -> Text:
    if isinstance(cell, Bar):
        return Text(f"{cell.label:>4} {cell.drawn(_BAR_CELLS, '#-' if ascii_only else '█░')}")
    if isinstance(cell, Paragraph):
        return Text(printable(cell.text), _STYLES[cell.tone])
    return Text(printable(cell.text if isinstance(cell, Heat) else cell))


def _fold(name: str, width: int) -> str:
    """Break a long name at its separators and indent the rest, so that nothing of it is lost."""
    lines = [""]
    for part in re.split(r"(?=[./:; ])", name):
        if lines[-1].strip() and cell_len(lines[-1] + part) > width:
            lines.append("  ")
        lines[-1] += part
    return "\n".join(lines)
