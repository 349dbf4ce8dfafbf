"""`lipcheck verify`."""

from pathlib import Path

import lipcheck
from lipcheck.cli.check import LIMITS
from lipcheck.cli.command import command, require_options
from lipcheck.cli.options import ANALYSIS, LOADING, PROBLEM, SEARCH, option
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.report import report_document

_FOR_CHECK = ("tight", "gap", "timeout")
"""The config that made a certificate serves its replay too, without a notice about these."""


@command(
    reads_certificate=True,
    certificate=option(Path, "FILE.npz", "The proof that estimate, check, normalize or finetune saved."),
    **LIMITS,
    **LOADING,
    **ANALYSIS,
    **PROBLEM,
    **SEARCH,
)
def verify(job: ModelJob) -> ReportPage:
    """Replay a saved proof, with no search."""
    require_options(job, "verify", "certificate")
    options = {
        name: value
        for name, value in job.options.items()
        if not (name in _FOR_CHECK and job.place_of((name,)))
    }
    return report_document(lipcheck.verify(job.model, **options), "verify")
