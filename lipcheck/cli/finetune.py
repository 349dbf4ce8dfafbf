"""`lipcheck finetune`."""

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
    fraction,
    option,
    samples,
    switch,
)
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.finetune import finetuning_document


@command(
    target=option(float, "T", "The most that the network's bound may be."),
    tolerance=TOLERANCE,
    data=samples("Train on these samples, and any labels", "draw from the range"),
    holdout=samples("Report on these samples", "a tenth of the data"),
    preprocess=PREPROCESS,
    steps=option(int, "N", "The length of training. Default: by the model's size."),
    keep=option(str, "outputs|decisions", "What training keeps. Default: decisions if y has labels."),
    radius=fraction("R", "With labels, train for certified accuracy at this radius, and report it."),
    output=option(Path, "FILE", "The new model. Default: NAME.finetuned.EXT.", "-o", "--output"),
    in_place=switch("--in-place/--no-in-place", "Replace the model, in one atomic step."),
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
    certificate=CERTIFICATE,
)
def finetune(job: ModelJob) -> ReportPage:
    """Train a model until it is proved to meet a target, keeping its outputs."""
    require_options(job, "finetune", "target")
    return finetuning_document(lipcheck.finetune(job.model, **job.options))
