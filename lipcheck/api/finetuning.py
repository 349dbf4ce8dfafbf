"""Fills in the result of `finetune`."""

from dataclasses import replace
from pathlib import Path

from lipcheck import deadline
from lipcheck.remedies.training.run import TrainingRun
from lipcheck.remedies.training.task import TrainingTask
from lipcheck.report import Report
from lipcheck.results.finetuning import Finetuning, Standing
from lipcheck.storage.drafts import as_saved

_SHARE_OF_ORIGINAL = 0.4
"""Of the time that is left to certify both models."""


def finetuning_of(
    run: TrainingRun, task: TrainingTask | None, target: float, original: Report, destination: Path | None
) -> Finetuning:
    """Before the new model has its name. There is no task where there is neither data nor training."""
    with deadline.share(_SHARE_OF_ORIGINAL if run.values else 1.0):
        before = task.standing(run.model, original) if task else Standing(original)
    report = as_saved(run.measured.report, destination)
    after = task.standing(run.stored, report) if task and run.values else replace(before, report=report)
    error, agreement = task.compared(run.stored) if task else (0.0, None)
    notices = [*run.model.notices, *(task.notices if task else ()), *run.notices]
    notices += run.place.notices() if run.values else ()
    return Finetuning(
        target=target,
        changed=bool(run.values),
        needs_tight=run.measured.settings.tight,
        before=before,
        after=after,
        error=error,
        agreement=agreement,
        keep=task.keep if task else None,
        radius=task.radius if task else None,
        held_out=len(task.held_out.x) if task else 0,
        drawn=bool(task and task.is_drawn),
        steps=run.stages[-1].step if run.stages else 0,
        stages=tuple(run.stages),
        slope=run.slope,
        warning=run.warning,
        output=None,
        notices=tuple(notices),
        module=None,
    )
