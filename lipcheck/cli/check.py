"""`lipcheck check`."""

from pathlib import Path

import lipcheck
from lipcheck.cli.command import command
from lipcheck.cli.options import (
    ANALYSIS,
    CERTIFICATE,
    LOADING,
    PREPROCESS,
    PROBLEM,
    SEARCH,
    STARTS,
    Section,
    option,
    switch,
)
from lipcheck.config import ModelJob
from lipcheck.gate.limits import DEFAULT_GROWTH
from lipcheck.render import ReportPage
from lipcheck.render.report import report_document

LIMITS = {
    "max_bound": option(float, "X", "The limit on the whole network."),
    "max_layer": option(
        list[str],
        "[GLOB=]X",
        "The limit on every dense and convolution layer, or on those named. Repeatable.",
    ),
    "baseline": option(Path, "REPORT.json", "An earlier JSON report, to limit growth against."),
    "max_growth": option(float, "X", f"Allow 1 + X times the baseline's bound. Default: {DEFAULT_GROWTH}."),
    "slope_range": option(
        list[str], "OUT/IN=LO,HI", "Limits on an output's slope in an input. Globs and inf work. Repeatable."
    ),
    "increasing": option(list[str], "[OUT/]IN", "No output may fall as this input rises. Repeatable."),
    "decreasing": option(list[str], "[OUT/]IN", "No output may rise as this input rises. Repeatable."),
    "output_range": option(list[str], "OUT=LO,HI", "Limits on an output. Repeatable."),
    "property": option(list[str], "FILE.vnnlib", "No input may meet all this file's assertions. Repeatable."),
    "tolerance": option(float, "X", "Widen each limit by this fraction, for rounding. Default: 0."),
}


@command(
    shares_work=True,
    **LIMITS,
    max_module=option(list[str], "GLOB=X", "The limit on each submodule that matches, alone. Repeatable."),
    update_baseline=switch("--update-baseline", "Write the baseline anew, if the other limits hold."),
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
    data=STARTS,
    preprocess=PREPROCESS,
    witness=option(Path, "FILE.npz", "Save the first inputs that break a limit.", under=Section.output),
    certificate=CERTIFICATE,
)
def check(job: ModelJob) -> ReportPage:
    """Exit 0 only if every limit is proved to hold."""
    return report_document(lipcheck.check(job.model, **job.options))
