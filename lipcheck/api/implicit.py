"""Swapping implicit layers into a saved model or a module."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import nn

from lipcheck.api.conversion import Conversion, NewLayer, candidates_of
from lipcheck.api.data import Samples, read_samples
from lipcheck.api.destinations import implicit_destination
from lipcheck.api.load import ModelLike, open_model
from lipcheck.api.measure import measure
from lipcheck.api.options import BasicOptions, takes
from lipcheck.api.problem import graph_of
from lipcheck.api.settings import Settings
from lipcheck.api.storage import drafted
from lipcheck.errors import ModelError, RewriteError, SettingError, UsageError
from lipcheck.formats.implicit.module import ImplicitModel
from lipcheck.formats.model import Model, Request
from lipcheck.graph import Graph, run_flat
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.rewrite.implicit import (
    Replacement,
    collapsed,
    count_parameters,
    distil,
    is_onnx,
    select,
    survey_layers,
    swapped,
)
from lipcheck.rewrite.implicit.distil import proved_gain
from lipcheck.rewrite.implicit.saving import stored
from lipcheck.rewrite.rescale import Drift, measure_drift
from lipcheck.rewrite.rescale.drift import spread_left

STEPS = 1000
_SET_ASIDE = 5
"""One sample in this many is kept out of the fit, to compare on."""
_LEAST_SPREAD = 0.02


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
    output: str | os.PathLike[str] | None = None,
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
    _require_plain_inputs(settings)
    model = open_model(module_or_path, settings)
    whole, graph = _graphs(model, settings)
    destination, found = implicit_destination(model, output), survey_layers(whole, graph)
    listing = Conversion(model=model.source, candidates=candidates_of(found), notices=model.notices)
    globs = [layer] if isinstance(layer, str) else list(layer)
    if not globs and output is None:
        return listing
    if not globs and not (destination and is_onnx(destination) and _equilibria(whole)):
        raise UsageError("-o needs --layer to say what to replace. Leave both out to list the candidates.")

    chosen = select(found, globs)
    chosen = collapsed(whole, chosen) if collapse else chosen
    samples, compared = (_samples(each, graph) for each in (data, holdout))
    if fitted := _needs_fit(chosen, limit, samples):
        assert samples is not None
        samples, compared = (samples, compared) if compared else _set_aside(samples, settings.seed)
        chosen = distil(graph, chosen, samples.x, limit=limit, steps=steps, seed=settings.seed)
    module = swapped(model, chosen, destination)
    layers = tuple(_new_layer(each, limit) for each in chosen)

    with drafted(destination, dry_run) as draft:
        result, counts = stored(
            module,
            draft,
            iterations,
            Request(model.request.input_shapes, example_inputs=model.request.example_inputs),
        )
        result_graph = _same_part(result, settings)
        before, after = (measure(each, settings, observe=False).report for each in (model, result))
        if fitted and samples:
            _require_varying(graph, result_graph, samples)
        drift = _drift(graph, result_graph, compared or samples)
    written = None if dry_run else destination
    return replace(
        listing,
        layers=layers,
        fitted_on=len(samples.x) if fitted and samples else 0,
        iterations=counts,
        parameters=(count_parameters(graph), count_parameters(result_graph)),
        before=before,
        after=replace(after, model=replace(after.model, path=written and str(written))),
        drift=drift,
        output=written,
        notices=(
            *model.notices,
            *_notices(module, bool(samples and chosen) and not fitted, iterations, counts),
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


def _require_plain_inputs(settings: Settings) -> None:
    if settings.request.fix:
        raise SettingError(
            "The new model would lose the inputs that --fix holds, so leave it out for `implicit`.",
            "fix",
        )


def _graphs(model: Model, settings: Settings) -> tuple[Graph, Graph]:
    """The whole graph, and its part up to `--until`."""
    if model.graph is None or model.request.arch == "chain":
        raise UsageError(
            "Swapping layers needs the model's graph, and only its weights are known. Give --arch with the "
            "code for a file of weights, and --input-shape where the model does not tell it."
        )
    return model.graph, graph_of(model, settings) or model.graph


def _equilibria(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if isinstance(node.op, MonotoneEquilibrium)]


def _samples(data: Any, graph: Graph) -> Samples | None:
    return None if data is None else read_samples(data, graph, labels=False)


def _needs_fit(chosen: Sequence[Replacement], limit: float | None, samples: Samples | None) -> bool:
    """Otherwise W = 0 gives the original's outputs exactly, and no step could come nearer."""
    for each in chosen:
        if len(each.layers) > 1:
            problem, key = "--collapse changes the function", "collapse"
        elif limit is not None and (upper := proved_gain(each.op)) > limit:
            problem, key = (
                f"'{each.name}' has the bound {upper:.5g}, above --limit",
                "limit",
            )
        else:
            continue
        if samples is None:
            raise SettingError(f"{problem}, so the new layers must be fitted. Add --data FILE.npz.", key)
        return True
    return False


def _set_aside(samples: Samples, seed: int) -> tuple[Samples, Samples]:
    if len(samples.x) < _SET_ASIDE:
        raise SettingError(
            f"--data has {len(samples.x)} samples, and at least {_SET_ASIDE} are needed to fit on some and "
            "compare on others. Give more, or add --holdout.",
            "data",
        )
    order = torch.randperm(len(samples.x), generator=torch.Generator().manual_seed(seed))
    held, rest = (
        Samples(samples.x[part], None if samples.y is None else samples.y[part])
        for part in order.tensor_split([len(order) // _SET_ASIDE])
    )
    return rest, held


def _new_layer(replacement: Replacement, limit: float | None) -> NewLayer:
    op = replacement.op
    upper = proved_gain(op)
    if limit is not None and not upper <= limit:
        raise RewriteError(f"'{replacement.name}' cannot be held at {limit:g} in its dtype. Raise --limit.")
    return NewLayer(
        name=replacement.name,
        replaces=tuple(replacement.layers),
        in_features=op.weight.shape[1],
        out_features=op.weight.shape[0],
        activation=op.activation.name,
        upper=upper,
    )


def _same_part(result: Model, settings: Settings) -> Graph:
    assert result.graph is not None
    if settings.until and settings.until not in result.graph.names:
        raise SettingError(
            f"'{settings.until}' has another name in the new model's ONNX graph, so the two cannot be "
            "compared up to it. Give --until the name of a module.",
            "until",
        )
    return graph_of(result, settings) or result.graph


def _require_varying(before: Graph, after: Graph, samples: Samples) -> None:
    left = spread_left(*(run_flat(graph, samples.x.reshape(len(samples.x), -1)) for graph in (before, after)))
    if left < _LEAST_SPREAD:
        raise RewriteError(
            f"After the fit the outputs keep {100 * left:.2g}% of their spread, so the model would be little "
            "more than a constant. Raise --limit, or give more --steps."
        )


def _drift(before: Graph, after: Graph, samples: Samples | None) -> Drift | None:
    if samples:
        with suppress(ModelError):
            return measure_drift(before, after, [samples.x], samples.y, None)
    return None


def _notices(
    module: nn.Module, unfitted: bool, iterations: int | None, counts: Mapping[str, int] | None
) -> Iterator[str]:
    if unfitted:
        yield (
            "With W = 0 the new layers give the original's outputs, so the data was only compared on. "
            "--collapse, or a --limit below a layer's bound, gives the fit something to do."
        )
    if iterations and counts is None:
        yield "--iterations applies to an .onnx output only. This model solves to a tolerance."
    if counts is None and isinstance(module, ImplicitModel):
        yield "The result holds a graph, in which the implicit layers train and the other weights are fixed."
