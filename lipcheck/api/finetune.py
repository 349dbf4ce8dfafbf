"""Training a saved model or a module down to a constant."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Unpack

import torch

from lipcheck import deadline
from lipcheck.api.finetuning import finetuning_of
from lipcheck.errors import ModelError, SettingError
from lipcheck.files import File
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.formats.model import Model
from lipcheck.graph import Graph
from lipcheck.measurement.measure import require_writable
from lipcheck.measurement.models import ModelLike, open_for_samples
from lipcheck.measurement.problem import graph_of
from lipcheck.options.keywords import SearchOptions, takes
from lipcheck.options.settings import Settings, positive
from lipcheck.remedies.targets import bound_of, in_eval_mode
from lipcheck.remedies.training.run import TrainingRun
from lipcheck.remedies.training.task import task_for
from lipcheck.report import missing_flag, require_bound
from lipcheck.results.finetuning import Finetuning, Keep
from lipcheck.storage.destinations import destination_for
from lipcheck.storage.drafts import storage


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
        radius: With labels, train a classifier to be certified at this radius, and report that share.
            Without it, the report takes an eighth of the distance between classes.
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
    destination = destination_for("finetune", model, output, in_place)
    module = None if destination else model.to_module()
    asked = {"data": data, "holdout": holdout, "keep": keep, "radius": positive(radius, "radius")}
    task = None if data is None else task_for(model, settings, **asked)
    with storage(model, destination, in_place=in_place, dry_run=False) as place:
        with deadline.share(0.5):  # The rest is for training.
            original = bound_of(model, settings, tight=False, observe=True)
            require_bound(original.report, "there is no bound to train against")
            run = TrainingRun(model, graph, settings, place, original)
            met, original = run.meets(goal, tolerance, task), run.measured
        if met:
            run.leave_alone()
        else:
            task = task or task_for(model, settings, **asked)
            run.train(task, goal, steps)
            task.require_varying(run.stored, in_place=in_place)
        result = finetuning_of(run, task, goal, original.report, destination)
        run.measured.save_certificate(certificate)
    return replace(
        result,
        output=None if in_place and not run.values else destination,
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
    model = in_eval_mode(open_for_samples(module_or_path, settings, data))
    if (graph := graph_of(model, settings)) is None:
        flag = missing_flag(bound_of(model, settings, tight=False).report)
        raise ModelError(f"The file holds only weights, and training needs the model. Give {flag}.")
    return model, graph
