"""Where a report goes, and in which format."""

import sys
from collections.abc import Sequence
from pathlib import Path

from lipcheck.files import write_text
from lipcheck.render import ReportPage, render

_EXTENSIONS = {
    ".json": "json",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".xml": "junit",
    ".txt": "text",
}
_STDOUT = (None, Path("-"), Path("/dev/stdout"))


def format_for(destination: Path | None) -> str | None:
    return _EXTENSIONS.get(destination.suffix.lower()) if destination else None


def write_report(documents: Sequence[ReportPage], format: str, destination: Path | None) -> None:
    if destination is None or destination in _STDOUT:
        _print(documents, format)
    elif destination.exists() and not destination.is_file():  # A pipe or a device cannot be replaced.
        destination.write_text(render(documents, format), encoding="utf-8")
    else:
        write_text(destination, render(documents, format))


def _print(documents: Sequence[ReportPage], format: str) -> None:
    text = render(documents, format, screen=sys.stdout)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding if format == "text" else "utf-8", "replace"))
    sys.stdout.flush()
