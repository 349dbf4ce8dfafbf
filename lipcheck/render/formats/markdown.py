"""GitHub-flavoured Markdown, for a job summary or a comment."""

import html
import re
from collections.abc import Iterator, Sequence

from lipcheck.render.document import (
    COMMAND,
    Bar,
    Block,
    Cell,
    Commands,
    Heat,
    Paragraph,
    ReportPage,
    Table,
    printable,
)

_MARKS = {"good": "✅ ", "bad": "❌ ", "warning": "⚠️ "}
_FOLDED_FROM = 25
_MARKUP = re.compile(
    r"[\\`*\[\]|~#$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is no emphasis.
    r"|:(?=//)|(?<=www)\."  # Links that make themselves.
)
_LIST_MARKER = re.compile(r"^(\d+(?=[.)])|(?=[-+=]))")


def write(documents: Sequence[ReportPage]) -> str:
    return "\n\n".join(part for document in documents for part in _parts(document) if part) + "\n"


def _parts(document: ReportPage) -> Iterator[str]:
    yield f"## {_escape(document.title)}"
    yield from map(_block, document.opening)
    yield from (f"> {_sentence(notice)}" for notice in document.notices)
    yield from map(_block, document.details)
    yield "\n".join(f"- {_sentence(name)}: {_escape(value)}" for name, value in document.facts)


def _block(block: Block) -> str:
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Commands):
        return "\n".join(f"    {printable(line)}" for line in block.lines)
    if not isinstance(block, Paragraph):
        return ""
    text = _sentence(block.text)
    return f"{_MARKS[block.tone]}**{text}**" if block.tone in _MARKS else text


def _table(table: Table) -> str:
    rule = [
        "---"
        if index < table.text_columns or any(isinstance(row[index], Bar) for row in table.rows)
        else "--:"
        for index in range(len(table.headers))
    ]
    header, *rows = [[_cell(cell) for cell in row] for row in (table.headers, *table.rows)]
    body = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    if len(rows) < _FOLDED_FROM:
        return f"### {_escape(table.title)}\n\n{body}" if table.title else body
    caption = f"{html.escape(printable(table.title))} ({len(rows)} rows)"
    return f"<details><summary>{caption}</summary>\n\n{body}\n\n</details>"


def _cell(cell: Cell) -> str:
    if isinstance(cell, Paragraph):
        return _MARKS.get(cell.tone, "") + _escape(cell.text)
    if isinstance(cell, Heat):
        return _escape(cell.text)
    return f"{cell.drawn(8)} {_escape(cell.label)}".strip() if isinstance(cell, Bar) else _escape(cell)


def _escape(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _sentence(text: str) -> str:
    parts = COMMAND.split(text.strip())
    marked = "".join(f"`{part}`" if place % 2 else _escape(part) for place, part in enumerate(parts))
    return _LIST_MARKER.sub(r"\1\\", marked)
