"""Options that several commands share. Each is None unless given, so that a config can fill it."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lipcheck.config.values import as_number
from lipcheck.errors import UsageError


class Format(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"
    junit = "junit"


class Section(StrEnum):
    """The headings of `--help`, in order. A command's own options come first."""

    own = "Options"
    model = "Reading the model"
    function = "What to bound"
    region = "Over which inputs"
    effort = "How hard to try"
    output = "Settings and output"


def option(kind: Any, metavar: str, help: str, *names: str, under: Section = Section.own) -> Any:
    """An option that takes a value; `list[str]` makes it repeatable."""
    return Annotated[
        kind | None, Option(*names, metavar=metavar, help=help, show_default=False, rich_help_panel=under)
    ]


def fraction(metavar: str, help: str) -> Any:
    """An option that takes a number, or a fraction such as 24/255."""
    return Annotated[
        float | None,
        Option(metavar=metavar, help=help, parser=as_number, show_default=False, rich_help_panel=Section.own),
    ]


def switch(names: str, help: str, *, under: Section = Section.own) -> Any:
    """An option without a value. Name it `--x/--no-x` if a config can turn it on."""
    return Annotated[bool | None, Option(names, help=help, show_default=False, rich_help_panel=under)]


def samples(purpose: str, default: str = "", *, under: Section = Section.own) -> Any:
    forms = "an .npz file, a .csv or .tsv file, or a folder of images"
    return option(Path, "DATA", f"{purpose}: {forms}." + f" Default: {default}." * bool(default), under=under)


def by_name(flags: Sequence[str], flag: str, form: str, default: str | None = None) -> dict[str, str]:
    """The values of a repeated `NAME=VALUE` flag. Without a name, a value is for `default`."""
    values: dict[str, str] = {}
    for each in flags:
        given, _, value = each.rpartition("=")
        name = given.strip() or default
        if not name or not value.strip():
            raise UsageError(f"{flag} takes {form}, not `{each}`.")
        if name in values:
            raise UsageError(f"{flag} sets `{name}` twice. Keep one.")
        values[name] = value.strip()
    return values


_reading, _function, _region, _effort, _output = (
    partial(option, under=section) for section in list(Section)[1:]
)

MODEL = Annotated[
    Path | None,
    Argument(metavar="MODEL", help="A model file. Default: the models of the config.", show_default=False),
]
REQUIRED_MODEL = Annotated[Path | None, Argument(metavar="MODEL", help="A model file.", show_default=False)]
CONFIG = _output(Path, "FILE", "Settings to start from. Default: the nearest lipcheck.yaml.")
FORMAT = Annotated[
    Format | None,
    Option(
        case_sensitive=False,
        help="The report's format. Default: text.",
        show_default=False,
        rich_help_panel=Section.output,
    ),
]
REPORT_FILE = _output(
    Path, "FILE", "Write the report here, in the format that the extension names.", "-o", "--output"
)
DEBUG = Annotated[
    bool, Option("--debug", help="Show the traceback of an error.", rich_help_panel=Section.output)
]
CERTIFICATE = _output(Path, "FILE.npz", "Save the proof, for `lipcheck verify` to replay.")
TOLERANCE = option(float, "X", "Leave a model as it is if it is within this fraction of T. Default: 0.")
STARTS = samples("Start the search for steep slopes from these samples", under=Section.effort)
PREPROCESS = _reading(
    str,
    "SPEC",
    "For images: timm:NAME, torchvision:NAME, or steps such as 'resize=256 crop=224 mean=0.5 std=0.5'. "
    "Default: what --arch declares.",
)

LOADING = {
    "input_shape": _reading(
        list[str], "[NAME=]SHAPE", "With the batch axis, as in 1,3,224,224. Repeat for several inputs."
    ),
    "arch": _reading(
        str,
        "SPEC",
        "The code for a file of weights: pkg.mod:factory, file.py:factory, timm:NAME, torchvision:NAME, "
        "chain, or a chain with its activation, such as chain:relu.",
    ),
    "fix": _reading(
        list[str], "NAME=VALUE", "Hold an input at a number, or at the array in an .npy file. Repeatable."
    ),
    "weights": _reading(str, "KEY", "The state dict to read, where a file holds several, such as model_ema."),
    "table": _reading(
        list[str], "GLOB", "Stored matrices that are only looked up or added, and so no layers. Repeatable."
    ),
    "side": _reading(str, "Wx|xW", "How dense layers apply their stored matrices. Default: bound both."),
    "padding": _reading(
        str, "MODE", "How stored kernels pad: zeros, circular, reflect or replicate. Default: bound all four."
    ),
    "units": _reading(
        str, "raw|normalized", "For an .nnet file: with its header, or the layers behind it, as in VNN-COMP."
    ),
    "trust": switch("--trust", "Allow files that can run code when they are loaded.", under=Section.model),
}
ANALYSIS = {
    "until": _function(str, "NAME", "Bound the map up to this tensor or layer."),
    "norm": _function(str, "2|inf|1", "The norm, on inputs and outputs. Default: 2."),
    "input_names": _function(str, "A,B,...", "A name for each entry of the input. Default: 0, 1, ..."),
    "output_names": _function(str, "A,B,...", "A name for each entry of the output."),
    "input_range": _region(
        list[str],
        "[IN=]LO,HI",
        "Bound over this box only: 0,1, or [0,-5],[1,5] for each entry, an .npz file with lo and hi, or a "
        ".vnnlib property. Repeat as IN=LO,HI to go by name.",
    ),
    "tight": switch("--tight/--no-tight", "Optimise the network's bound. Slower.", under=Section.effort),
    "device": _effort(str, "DEVICE", "cpu, cuda or cuda:N. Default: cpu."),
    "seed": _effort(int, "N", "Seeds the search for steep slopes. Default: 0."),
}
PROBLEM = {
    "module": _function(str, "NAME", "Bound this submodule alone, at the shape that it gets."),
    "minus_identity": _function(float, "S", "Bound x -> f(x) - S x."),
    "input_scale": _function(
        str,
        "A,B,...",
        "Measure dx in these units: one number or fraction, one for each entry, or an .npz file.",
    ),
    "output_scale": _function(str, "A,B,...", "Measure dy in these units."),
    "around": _region(Path, "FILE.npz", "Bound over a ball around the sample x in this file."),
    "within": _region(float, "R", "The radius of that ball, in --norm and in the model's own units."),
    "any_size": switch(
        "--any-size/--no-any-size", "Prove one bound for every image size.", under=Section.region
    ),
}
SEARCH = {
    "gap": _effort(float, "G", "Branch until upper <= (1 + G) * lower, or until a fixed count of work."),
    "timeout": _effort(float, "S", "End the whole run in about this many seconds, in place of that count."),
    "gains": switch(
        "--gains/--no-gains", "Also bound each output's slope in each input.", under=Section.function
    ),
}
