"""`lipcheck certify`."""

from pathlib import Path

import lipcheck
from lipcheck.cli.command import command, require_options
from lipcheck.cli.options import ANALYSIS, LOADING, PREPROCESS, Section, fraction, option, samples
from lipcheck.config import ModelJob
from lipcheck.render import ReportPage
from lipcheck.render.certify import certification_document


@command(
    shares_work=True,
    data=samples("The samples and their labels"),
    preprocess=PREPROCESS,
    radius=fraction("R", "The size of perturbation at which to report certified accuracy, such as 8/255."),
    **LOADING,
    **ANALYSIS,
    input_scale=option(
        str,
        "A,B,...",
        "What one unit of a radius is in the model's input: one number, or one for each channel or entry.",
        under=Section.function,
    ),
    timeout=option(
        float,
        "S",
        "End the searches after this many seconds. Every sample keeps a true radius.",
        under=Section.effort,
    ),
    witness=option(
        Path, "FILE.npz", "Save the inputs that flip a sample within the radius.", under=Section.output
    ),
)
def certify(job: ModelJob) -> ReportPage:
    """Prove how far each sample is from a change of class."""
    require_options(job, "certify", "data", "radius")
    return certification_document(lipcheck.certify(job.model, **job.options))
