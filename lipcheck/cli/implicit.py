"""`lipcheck implicit`."""

from pathlib import Path

import lipcheck
from lipcheck.cli.command import command
from lipcheck.cli.options import ANALYSIS, LOADING, PREPROCESS, option, samples, switch
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.implicit import conversion_document


@command(
    layer=option(list[str], "GLOB", "The layers to replace. Repeatable. Without it, list the candidates."),
    data=samples("Fit the new layers to the original's outputs on these samples"),
    holdout=samples("Compare on these samples", "a fifth of --data"),
    preprocess=PREPROCESS,
    collapse=switch("--collapse/--no-collapse", "Make one layer of each run of chosen layers. Needs --data."),
    limit=option(float, "L", "The most that each new layer's proved l2 constant may be."),
    steps=option(int, "N", "The number of steps of the fit. Default: 1000."),
    iterations=option(int, "N", "For an .onnx output, how often each layer iterates. Default: by its rate."),
    output=option(Path, "FILE", "The new model, .pt or .onnx. Default: NAME.implicit.pt.", "-o", "--output"),
    dry_run=switch("--dry-run/--no-dry-run", "Report everything, and write nothing."),
    **LOADING,
    **ANALYSIS,
)
def implicit(job: ModelJob) -> ReportPage:
    """Replace dense layers by implicit layers with proved bounds."""
    return conversion_document(lipcheck.implicit(job.model, **job.options))
