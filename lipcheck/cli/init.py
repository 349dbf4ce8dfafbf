"""`lipcheck init`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lipcheck
from lipcheck.cli.command import command
from lipcheck.cli.options import ANALYSIS, LOADING, PROBLEM, SEARCH, option
from lipcheck.config import FILE_NAME, ModelJob
from lipcheck.config.values import is_built_in
from lipcheck.errors import UsageError
from lipcheck.files import write_text
from lipcheck.render import Paragraph, ReportPage
from lipcheck.render.facts import title_of
from lipcheck.report import SCHEMA, Report, strict_json

_HEADROOM = 0.1


@command(
    reads_config=False,
    headroom=option(float, "X", f"Set the limits this fraction above the bounds. Default: {_HEADROOM}."),
    output=option(Path, "FILE", f"The config to write. Default: {FILE_NAME}.", "-o", "--output"),
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
)
def init(job: ModelJob) -> ReportPage:
    """Write a starting config, with limits that the model meets."""
    from lipcheck.config.starter import starter_text, starting_limits, starting_ranges  # Imports YAML.

    options = dict(job.options)
    headroom, path = options.pop("headroom", _HEADROOM), options.pop("output", Path(FILE_NAME))
    if not 0 <= headroom < math.inf:
        raise UsageError(f"--headroom must be a finite number, 0 or more, not {headroom}.")
    if path.exists():
        raise UsageError(f"{path} already exists. Edit it, delete it, or write another file with -o.")

    report = lipcheck.estimate(job.model, **options)
    limits = starting_limits(report, headroom)
    ranges = starting_ranges(report, headroom, _held(report, options))
    if ranges and report.gains:
        # Names fix the counts, so that a new input or output cannot go unchecked.
        for side, count in (("input", len(report.gains.min[0])), ("output", len(report.gains.min))):
            options.setdefault(f"{side}_names", list(map(str, range(count))))
    needs_trust = options.pop("trust", False) or not is_built_in(options.get("arch", "chain"))
    options.pop("device", None)  # The machine that runs the gate may have another.
    write_text(path, starter_text(path.parent, {"model": job.model, **options}, limits, ranges))

    listed = " and ".join(f"{name} {limit:g}" for name, limit in limits.items())
    if ranges:
        listed += f", and {sum(map(len, ranges.values()))} limits on slopes and outputs"
    flags = f" --config {path}" * (path != Path(FILE_NAME)) + " --trust" * needs_trust
    return ReportPage(
        title=title_of("init", report.model),
        data={"schema": SCHEMA, "config": str(path), **limits, **strict_json(ranges)},
        summary=[
            Paragraph(f"Wrote {path} with {listed}.", "good"),
            Paragraph(f"Commit it, and run `lipcheck check{flags}` in CI."),
        ],
        notices=report.notices,
    )


def _held(report: Report, options: Mapping[str, Any]) -> set[int]:
    from lipcheck.options.ranges import held_entries  # Imports torch.
    from lipcheck.options.settings import Settings

    return held_entries(Settings.of(**options).input_range, report.input_shapes) if report.gains else set()
