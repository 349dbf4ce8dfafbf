"""`lipcheck normalize`."""

from pathlib import Path

import lipcheck
from lipcheck.cli.command import command, require_options
from lipcheck.cli.options import (
    ANALYSIS,
    CERTIFICATE,
    LOADING,
    PREPROCESS,
    PROBLEM,
    SEARCH,
    TOLERANCE,
    option,
    samples,
    switch,
)
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.normalize import normalization_document


@command(
    target=option(float, "T", "The most that the network's bound may be, or with --per-layer each layer's."),
    per_layer=switch(
        "--per-layer/--no-per-layer", "Rescale each layer on its own. This changes the function."
    ),
    layer=option(list[str], "GLOB", "With --per-layer, only the layers that match. Repeatable."),
    exact=switch("--exact/--no-exact", "End at the target, also where that means scaling up."),
    tolerance=TOLERANCE,
    data=samples("Compare outputs and accuracy on these samples"),
    preprocess=PREPROCESS,
    output=option(Path, "FILE", "The new model. Default: NAME.normalized.EXT.", "-o", "--output"),
    in_place=switch("--in-place/--no-in-place", "Replace the model, in one atomic step."),
    dry_run=switch("--dry-run/--no-dry-run", "Report everything, and write nothing."),
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
    certificate=CERTIFICATE,
)
def normalize(job: ModelJob) -> ReportPage:
    """Rescale a model so that it is proved to meet a target."""
    require_options(job, "normalize", "target")
    return normalization_document(lipcheck.normalize(job.model, **job.options))
