"""Results as text, JSON, Markdown, HTML and JUnit XML. A result becomes a `ReportPage`, and that a format."""

import json
from collections.abc import Sequence
from importlib import import_module
from typing import TextIO

from lipcheck.render.document import Commands, Paragraph, ReportPage, printable
from lipcheck.report import SCHEMA

__all__ = ["Commands", "Paragraph", "ReportPage", "printable", "render"]


def render(documents: Sequence[ReportPage], format: str, *, screen: TextIO | None = None) -> str:
    """One report on all the documents. Text takes its width, colours and characters from `screen`."""
    if format == "json":
        reports = [document.data for document in documents]
        data = reports[0] if len(reports) == 1 else {"schema": SCHEMA, "reports": reports}
        return json.dumps(data, indent=2, allow_nan=False) + "\n"
    writer = import_module(f"lipcheck.render.formats.{format}")  # Rich and Jinja are slow to import.
    return writer.write(documents, screen) if format == "text" else writer.write(documents)
