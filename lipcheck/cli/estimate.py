"""`lipcheck estimate`."""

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
)
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.report import report_document


@command(
    shares_work=True,
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
    data=STARTS,
    preprocess=PREPROCESS,
    witness=option(
        Path, "FILE.npz", "Save the inputs at which the steepest slope was seen.", under=Section.output
    ),
    certificate=CERTIFICATE,
)
def estimate(job: ModelJob) -> ReportPage:
    """Bound each layer and the whole network."""
    return report_document(lipcheck.estimate(job.model, **job.options))
