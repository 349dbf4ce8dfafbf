"""One page that needs nothing else: no script, no font, no request."""

from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from lipcheck.render.document import (
    COMMAND,
    Bar,
    Commands,
    Heat,
    Paragraph,
    Picture,
    ReportPage,
    Table,
    printable,
)
from lipcheck.render.formats.plot import Plot


def write(documents: Sequence[ReportPage]) -> str:
    environment = Environment(
        loader=PackageLoader("lipcheck.render.formats", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests |= {
        "paragraph": lambda block: isinstance(block, Paragraph),
        "commands": lambda block: isinstance(block, Commands),
        "table": lambda block: isinstance(block, Table),
        "picture": lambda block: isinstance(block, Picture),
        "bar": lambda cell: isinstance(cell, Bar),
        "heat": lambda cell: isinstance(cell, Heat),
    }
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    return environment.get_template("page.html").render(documents=documents, Plot=Plot, COMMAND=COMMAND)


def _finalize(value: object) -> object:
    if isinstance(value, float):
        return round(value, 1)
    return printable(value) if type(value) is str else value
