"""Spectral rescaling of a saved model or a module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch

from lipcheck.api.normalization import normalization_of
from lipcheck.errors import SettingError
from lipcheck.files import File
from lipcheck.formats.checkpoint.scaling import scaled_module
from lipcheck.measurement.measure import require_writable
from lipcheck.measurement.models import ModelLike, open_model
from lipcheck.measurement.problem import graph_of
from lipcheck.options.keywords import SearchOptions, takes
from lipcheck.options.samples import read_samples
from lipcheck.options.settings import Settings
from lipcheck.remedies.rescaling import Rescaling, faint_outputs, require_unharmed
from lipcheck.remedies.targets import in_eval_mode
from lipcheck.results.normalization import Normalization
from lipcheck.storage.destinations import destination_for
from lipcheck.storage.drafts import as_saved, storage


@takes(SearchOptions)
@torch.inference_mode(False)
@torch.no_grad()
def normalize(
    module_or_path: ModelLike,
    *,
    target: float,
    per_layer: bool = False,
    layer: str | Sequence[str] = (),
    exact: bool = False,
    tolerance: float = 0.0,
    data: Any = None,
    output: File | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    certificate: File | None = None,
    **options: Unpack[SearchOptions],
) -> Normalization:
    """Turn a model f into alpha f, with alpha chosen so that its proved bound is at most `target`.

    A file is written to NAME.normalized.EXT, once the new bytes have been read back and certified. A module
    is left unchanged, and the result's `module` is the rescaled copy. Nothing is rescaled if
    `check(..., tight=True)` proves the target already. Other options are those of `check`.

    Args:
        target: The most that the network's bound may be, or with `per_layer` each layer's. For a model
            without a graph, the product of its layers.
        per_layer: Scale each linear layer's output by target / sigma instead, which changes the function.
        layer: With `per_layer`, only the layers that match these globs.
        exact: End at the target: scale up what is below it, and at a target of 1 let layers pass 1.
        tolerance: As for `check`. A model within it of the target is left as it is.
        data: The samples on which to compare outputs and accuracy: an .npz with `x` and `y`, or such a pair.
        output: Where to write the new model, in the input's format.
        in_place: Replace the input, in one atomic step.
        dry_run: Report everything, and write nothing.
        certificate: An .npz to write, with the proof of the new model's bound.

    Raises:
        LipcheckError: No rescaling meets the target, or an option is wrong. Nothing has been written.
    """
    if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target < math.inf:
        raise SettingError(f"--target must be a finite number above 0, not {target!r}.", "target")
    settings, globs = Settings.of(**options), [layer] if isinstance(layer, str) else list(layer)
    if globs and not per_layer:
        raise SettingError(
            "--layer chooses the layers that --per-layer rescales. Add that, or leave it out.", "layer"
        )
    if dry_run and certificate is not None:
        raise SettingError("--dry-run writes nothing, so leave out --certificate.", "dry_run")
    model = in_eval_mode(open_model(module_or_path, settings))
    require_writable(model, certificate=certificate)
    destination, graph = destination_for("normalize", model, output, in_place), graph_of(model, settings)
    samples = read_samples(data, graph, labels=False) if graph and data is not None else None
    module = None if destination else model.to_module()
    with storage(model, destination, in_place=in_place, dry_run=dry_run) as place:
        job = Rescaling(model, settings, float(target), exact, place, tolerance)
        if per_layer:
            original, outcome = job.layers(globs)
        else:
            original, outcome = job.network() if graph else job.product(in_place)
        trial = outcome.trial
        if trial.factors:
            require_unharmed(original, outcome, samples, settings)
        faint = faint_outputs(original, outcome, settings, in_place=in_place)
        result = normalization_of(job, original, outcome, samples, per_layer=per_layer)
        notices = [*result.notices]
        if result.drift is None and data is not None:
            notices.append("The model cannot be run, so --data was not used.")
        notices += (*outcome.notices, *faint, *trial.measured.save_certificate(certificate))
        notices += place.notices() if trial.factors and not dry_run else ()
    return replace(
        result,
        after=as_saved(result.after, None if dry_run else destination),
        output=None if dry_run or (in_place and not trial.factors) else destination,
        notices=tuple(notices),
        module=None if module is None else scaled_module(module, trial.factors),
    )
