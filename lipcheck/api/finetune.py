"""Training a saved model or a module down to a constant."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Unpack

import torch

from lipcheck import deadline
from lipcheck.api.data import read_arrays
from lipcheck.api.destinations import File, destination_for
from lipcheck.api.finetuning import Finetuning, Keep, Standing
from lipcheck.api.load import ModelLike, open_model
from lipcheck.api.measure import require_writable
from lipcheck.api.options import SearchOptions, takes
from lipcheck.api.problem import graph_of
from lipcheck.api.remedy import bound_of, in_eval_mode
from lipcheck.api.settings import Settings, positive
from lipcheck.api.storage import notices_on_files, storage
from lipcheck.api.training_run import Run
from lipcheck.api.training_task import task_for
from lipcheck.errors import ModelError, RewriteError, SettingError
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.model import Model
from lipcheck.graph import Graph
from lipcheck.report import Report, missing_flag


@takes(SearchOptions)
@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def finetune(
    module_or_path: ModelLike,
    *,
    target: float,
    tolerance: float = 0.0,
    data: Any = None,
    holdout: Any = None,
    steps: int | None = None,
    keep: Keep | None = None,
    radius: float | None = None,
    output: File | None = None,
    in_place: bool = False,
    certificate: File | None = None,
    **options: Unpack[SearchOptions],
) -> Finetuning:
    """Train a model's own weights to keep its outputs while its bound comes down to `target`.

    A file is written to NAME.finetuned.EXT, once the new bytes have been read back and proved as
    `check(..., tight=True)` proves them. A module is left unchanged, and the result's `module` is the trained
    copy. Nothing is trained if that check proves the target already. Other options are those of `check`.

    Args:
        target: The most that the network's bound may be.
        tolerance: As for `check`. A model within it of the target is left as it is.
        data: The inputs to train on: an .npz with `x` and perhaps labels `y`, such a pair, or x alone.
            Without it, they are drawn from `input_range`.
        holdout: The samples for the report, likewise. Default: a tenth of the data, which is not trained on.
        steps: The length of training. Default: from 400 to 3,000, by the model's size.
        keep: "outputs", or a classifier's "decisions". Default: decisions if the data has class labels.
        radius: Of the certified accuracy in the report. Default: an eighth of the distance between classes.
        output: Where to write the new model, in the input's format.
        in_place: Replace the input, in one atomic step.
        certificate: An .npz to write, with the proof of the new model's bound.

    Raises:
        LipcheckError: The target was not reached, it would leave a constant, or an option is wrong.
            Nothing has been written.
    """
    goal, settings = _checked(target, steps, keep), replace(Settings.of(**options), tight=True)
    model, graph = _opened(module_or_path, settings, data)
    require_writable(model, certificate=certificate)
    destination = destination_for(model, output, in_place, label="finetuned")
    module = None if destination else model.to_module()
    asked = {"data": data, "holdout": holdout, "keep": keep, "radius": positive(radius, "radius")}
    task = None if data is None else task_for(model, settings, **asked)
    with storage(model, module, destination, in_place=in_place, dry_run=False) as place:
        with deadline.share(0.5):  # The rest is for training.
            original = bound_of(model, settings, tight=False, observe=True)
            _require_bound(original.report)
            run = Run(model, graph, settings, place, original)
            met, original = run.meets(goal, tolerance, task), run.measured
        if met:
            run.leave_alone()
        else:
            task = task or task_for(model, settings, **asked)
            run.train(task, goal, steps)
            task.require_varying(run.stored, in_place=in_place)
        before = task.standing(model, original.report) if task else Standing(original.report)
        report = run.measured.report
        report = replace(report, model=replace(report.model, path=str(destination) if destination else None))
        after = task.standing(run.stored, report) if task and run.values else replace(before, report=report)
        error, agreement = task.compared(run.stored) if task else (0.0, None)
        notices = [*model.notices, *(task.notices if task else ()), *run.notices]
        notices += notices_on_files(model, place) if run.values else ()
        run.measured.save_certificate(certificate)
    return Finetuning(
        target=goal,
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
        output=None if in_place and not run.values else destination,
        notices=tuple(notices),
        module=None if module is None else scaled_module(module, run.values),
    )


def _checked(target: Any, steps: Any, keep: Any) -> float:
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int) or steps < 1):
        raise SettingError(f"--steps must be a whole number above 0, not {steps!r}.", "steps")
    if keep not in (None, "outputs", "decisions"):
        raise SettingError(f"--keep is outputs or decisions, not {keep!r}.", "keep")
    if (goal := positive(target, "target")) is None:
        raise SettingError("`finetune` needs a target.", "target")
    return goal


def _opened(module_or_path: ModelLike, settings: Settings, data: Any) -> tuple[Model, Graph]:
    """Where the model does not tell the shape of its input, the data does."""
    model = open_model(module_or_path, settings)
    unshaped = not settings.request.input_shapes and not isinstance(module_or_path, Model)
    if model.graph is None and unshaped and data is not None:
        shape = (1, *read_arrays(data, labels=False)[0].shape[1:])
        request = replace(settings.request, input_shapes=((None, shape),))
        model = open_model(module_or_path, replace(settings, request=request))
    model = in_eval_mode(model)
    if (graph := graph_of(model, settings)) is None:
        flag = missing_flag(bound_of(model, settings, tight=False).report)
        raise ModelError(f"The file holds only weights, and training needs the model. Give {flag}.")
    return model, graph


def _require_bound(report: Report) -> None:
    network = report.network
    if network.status != "certified":
        more = f" (and {len(network.reasons) - 1} more)" if len(network.reasons) > 1 else ""
        raise RewriteError(
            f"The model is {network.status}, so there is no bound to train against. "
            f"In the way: {network.reasons[0]}{more}. {' '.join(report.notices)}".rstrip()
        )
