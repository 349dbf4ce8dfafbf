"""Swapping implicit layers into a saved model or a module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch

from lipcheck.api.conversion import listing_of, new_layer, notices_on
from lipcheck.errors import SettingError, UsageError
from lipcheck.files import File
from lipcheck.formats.model import Request
from lipcheck.measurement.measure import measure
from lipcheck.measurement.models import ModelLike, open_model
from lipcheck.options.keywords import BasicOptions, takes
from lipcheck.options.samples import read_samples
from lipcheck.options.settings import Settings
from lipcheck.remedies.swapping import (
    has_equilibria,
    needs_fit,
    require_spread,
    same_part,
    set_aside,
    whole_and_part,
)
from lipcheck.remedies.targets import drift_on
from lipcheck.results.conversion import Conversion
from lipcheck.rewrite.implicit.candidates import collapsed, select, survey_layers
from lipcheck.rewrite.implicit.distil import distil
from lipcheck.rewrite.implicit.saving import stored
from lipcheck.rewrite.implicit.size import count_parameters
from lipcheck.rewrite.implicit.swap import is_onnx, swapped
from lipcheck.storage.destinations import implicit_destination
from lipcheck.storage.drafts import as_saved, drafted

STEPS = 1000


@takes(BasicOptions)
@torch.inference_mode(False)
@torch.no_grad()
def implicit(
    module_or_path: ModelLike,
    *,
    layer: str | Sequence[str] = (),
    data: Any = None,
    holdout: Any = None,
    collapse: bool = False,
    limit: float | None = None,
    steps: int = STEPS,
    iterations: int | None = None,
    output: File | None = None,
    dry_run: bool = False,
    **options: Unpack[BasicOptions],
) -> Conversion:
    """Replace dense layers and their activations by `Equilibrium` layers, which start as the same function.

    A file is written to NAME.implicit.pt, once the new bytes have been read back and certified. A module is
    left unchanged, and the result's `module` is the new one. The other options are those of `estimate`.

    Args:
        layer: Globs for the layers to replace. Without any, the result only lists the candidates.
        data: Samples on which to fit the new layers to the original's outputs: an .npz with `x`, or an array.
        holdout: The samples, with labels `y` if any, on which to compare. Default: a fifth of `data`.
        collapse: Make one layer of each run of chosen layers. It needs `data`.
        limit: The most that each new layer's proved l2 constant may be.
        steps: The number of steps of the fit.
        iterations: For an .onnx output, how often each layer iterates. Default: as often as its rate asks.
        output: Where to write the new model. An .onnx file has the solvers unrolled.
        dry_run: Report everything, and write nothing.

    Raises:
        LipcheckError: The layers cannot be replaced, or an option is wrong. Nothing has been written.
    """
    _require_numbers(limit, steps=steps, iterations=iterations)
    settings = Settings.of(**options)
    if settings.request.fix:
        raise SettingError(
            "The new model would lose the inputs that --fix holds, so leave it out for `implicit`.",
            "fix",
        )
    model = open_model(module_or_path, settings)
    whole, graph = whole_and_part(model, settings)
    destination, found = implicit_destination(model, output), survey_layers(whole, graph)
    listing = listing_of(model, found)
    globs = [layer] if isinstance(layer, str) else list(layer)
    if not globs and output is None:
        return listing
    if not globs and not (destination and is_onnx(destination) and has_equilibria(whole)):
        raise UsageError("-o needs --layer to say what to replace. Leave both out to list the candidates.")

    chosen = select(found, globs)
    chosen = collapsed(whole, chosen) if collapse else chosen
    samples, compared = (
        None if each is None else read_samples(each, graph, labels=False) for each in (data, holdout)
    )
    if fitted := needs_fit(chosen, limit, samples):
        assert samples is not None
        samples, compared = (samples, compared) if compared else set_aside(samples, settings.seed)
        chosen = distil(graph, chosen, samples.x, limit=limit, steps=steps, seed=settings.seed)
    module = swapped(model, chosen, destination)
    layers = tuple(new_layer(each, limit) for each in chosen)

    with drafted(destination, dry_run) as draft:
        result, counts = stored(
            module,
            draft,
            iterations,
            Request(model.request.input_shapes, example_inputs=model.request.example_inputs),
        )
        result_graph = same_part(result, settings)
        before, after = (measure(each, settings, observe=False).report for each in (model, result))
        if fitted and samples:
            require_spread(graph, result_graph, samples)
        drift = drift_on(compared or samples, graph, result_graph, None)
    written = None if dry_run else destination
    return replace(
        listing,
        layers=layers,
        fitted_on=len(samples.x) if fitted and samples else 0,
        iterations=counts,
        parameters=(count_parameters(graph), count_parameters(result_graph)),
        before=before,
        after=as_saved(after, written),
        drift=drift,
        output=written,
        notices=(
            *model.notices,
            *notices_on(module, bool(samples and chosen) and not fitted, iterations, counts),
        ),
        module=module,
    )


def _require_numbers(limit: float | None, **counts: int | None) -> None:
    is_number = isinstance(limit, int | float) and not isinstance(limit, bool)
    if limit is not None and not (is_number and 0 < limit < math.inf):
        raise SettingError(f"--limit must be a finite number above 0, not {limit!r}.", "limit")
    for (name, count), most in zip(counts.items(), (10_000_000, 10_000), strict=True):
        if count is not None and not (type(count) is int and 1 <= count <= most):
            raise SettingError(f"--{name} must be a whole number from 1 to {most:,}, not {count!r}.", name)
