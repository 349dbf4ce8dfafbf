"""Certified radii and accuracy of a classifier."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from lipcheck import deadline
from lipcheck.api.data import read_samples, read_stored
from lipcheck.api.load import ModelLike, open_model
from lipcheck.api.measure import File, require_writable
from lipcheck.api.options import BasicOptions, takes
from lipcheck.api.problem import assumptions_of, graph_of, subset_of
from lipcheck.api.ranges import input_boxes
from lipcheck.api.settings import Settings
from lipcheck.errors import ModelError, UsageError
from lipcheck.files import staged
from lipcheck.formats.model import Model
from lipcheck.formats.running import Run, as_it_runs
from lipcheck.graph import Graph
from lipcheck.proof.classifier import Classifier
from lipcheck.proof.floats.ties import Ties
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.ranges import value_ranges
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.proof.scores import scoring_of
from lipcheck.ranks import rank
from lipcheck.report import Certification, require_eval_mode
from lipcheck.search.robustness.samples import Certifier, Runtime
from lipcheck.search.searches import proposer_for


class CertifyOptions(BasicOptions, total=False):
    timeout: float | None


@takes(CertifyOptions)
def certify(
    module_or_path: ModelLike,
    *,
    data: Any,
    radius: float,
    witness: File | None = None,
    **options: Unpack[CertifyOptions],
) -> Certification:
    """For each sample, find a radius within which no change of the input can change the predicted class.

    Radii, predictions and flips are those of the model as it runs in its stored dtypes.

    Args:
        data: An .npz with inputs `x` and class numbers `y`, or an (x, y) pair.
        radius: The radius at which to count the certified and the attacked accuracy.
        witness: An .npz to write, with an input `x` for each correct sample that was flipped within the
            radius, and `index`, its row in the data.
        input_range: If given, the samples must lie in the box, and proofs and attacks stay inside it.
        tight: Tune the bounds, and split neurons for the samples that are still undecided.
        timeout: End the searches after this many seconds. Samples that they did not reach keep the radius
            that the global bound gives.

    The other arguments are those of `estimate`. Without `input_shape`, x tells it.

    Raises:
        LipcheckError: The model has no bound, or the data does not fit it.
    """
    if not 0 <= radius < math.inf:
        raise UsageError(f"The radius must be a finite number from 0 up, not {radius!r}.")
    settings, arrays = Settings.of(**options), read_stored(data, labels=True)
    model = open_model(module_or_path, settings)
    if model.graph is None and options.get("input_shape") is None and not isinstance(module_or_path, Model):
        options["input_shape"] = (1, *arrays[0].shape[1:])
        model = open_model(module_or_path, Settings.of(**options))
    require_eval_mode(model.assumptions)
    require_writable(model, witness=witness)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _certify(model, settings, arrays, float(radius), witness)


def _class_graph(model: Model, settings: Settings) -> Graph:
    graph = graph_of(model, settings)
    if graph is None:
        raise ModelError(
            "The file holds only weights, and certifying needs the model. Give its code with --arch."
        )
    if len(graph.outputs) != 1 or sum(length > 1 for length in graph.outputs[0].shape) > 1:
        shapes = ", ".join(f"'{value.name}' {value.shape}" for value in graph.outputs)
        raise ModelError(
            f"Certifying needs one vector of class scores, and the model gives {shapes}. Choose with --until."
        )
    return graph


def certifier_of(model: Model, settings: Settings, x: Tensor, y: Tensor) -> Certifier:
    """For samples in the shape of the model's input."""
    effort, running = settings.effort(), as_it_runs(model, _class_graph(model, settings), settings.until)
    choices, graph = proposer_for(effort).choices, running.graph
    if not running.input_dtype.is_floating_point and not torch.equal(x.to(running.input_dtype).double(), x):
        raise UsageError(
            f"The model takes {running.input_dtype}, which cannot hold the data. Store x in that type."
        )
    scoring = scoring_of(graph, lambda: value_ranges(Problem(graph), choices).boxes[graph.outputs[0]], x)
    scored = scoring.graph
    region = Region(input_boxes(settings.input_range, scored))
    problem = Problem(scored, region, settings.norm, subset=subset_of(scored, region, settings))
    outside = ((x.flatten(1) < problem.box.lo) | (x.flatten(1) > problem.box.hi)).any(1)
    if outside.any():
        raise UsageError(
            f"Sample {int(outside.nonzero()[0])} lies outside the input range. Widen it to hold the data."
        )
    layerwise = bound_layers(problem, choices)
    gains, obstacles = gains_in(layerwise, settings.norm)
    if obstacles:
        reasons = "; ".join(f"{node.name} ({node.op.label}): {why.reason}" for node, why in obstacles.items())
        raise ModelError(
            f"The model has no bound, so nothing can be certified. {reasons}. Try --input-range or --until."
        )
    classifier = Classifier(problem, gains, settings.device, Ties(scoring.last_steps, running.arithmetic))

    def classes_by(run: Run, points: Tensor) -> Any:
        outputs = run(points.reshape(-1, *graph.inputs[0].shape))
        return None if outputs is None else scoring.classes(outputs.reshape(len(points), -1))

    with deadline.within(deadline.remaining() / 3):  # The rest is for the samples.
        margins = GlobalMargins(classifier, layerwise, y.unique(), choices)
    runtime = Runtime(
        partial(classes_by, running.run), partial(classes_by, running.emulate), running.input_dtype
    )
    return Certifier(margins, runtime, effort, (*scoring.assumptions, *margins.deviations.assumptions))


@torch.no_grad()
def share_proved_globally(model: Model, settings: Settings, arrays: Any, radius: float) -> float:
    """The certified accuracy by the global margin bound alone, which costs a few forward passes a sample."""
    graph = _class_graph(model, settings)
    samples = read_samples(arrays, graph, labels=True)
    assert samples.y is not None
    outcome = certifier_of(model, settings, samples.x, samples.y).globally(samples.x.flatten(1), samples.y)
    correct = np.array(outcome.predictions) == samples.y.numpy()
    return (correct & (np.array(outcome.radii) >= radius)).mean().item()


def _certify(
    model: Model, settings: Settings, arrays: Any, radius: float, witness: File | None
) -> Certification:
    graph = _class_graph(model, settings)
    samples = read_samples(arrays, graph, labels=True)
    assert samples.y is not None
    certifier = certifier_of(model, settings, samples.x, samples.y)
    outcome = certifier.run(samples.x.flatten(1), samples.y, radius, witnesses=witness is not None)
    correct = np.array(outcome.predictions) == samples.y.numpy()
    flipped = correct & (np.array(outcome.attack_radii) <= radius)
    if witness is not None and rank() == 0:
        with staged(Path(witness).expanduser()) as draft, draft.open("wb") as file:
            x = torch.cat(outcome.witnesses).reshape(-1, *arrays[0].shape[1:])
            np.savez(file, x=x, index=np.flatnonzero(flipped))
    return Certification(
        radius=radius,
        accuracy=correct.mean().item(),
        certified_accuracy=(correct & (np.array(outcome.radii) >= radius)).mean().item(),
        attacked_accuracy=(correct & ~flipped).mean().item(),
        radii=tuple(outcome.radii),
        attack_radii=tuple(outcome.attack_radii),
        predictions=tuple(outcome.predictions),
        labels=tuple(samples.y.tolist()),
        model=model.source,
        input_shapes={value.name: value.shape for value in graph.inputs},
        options=settings.to_options(model.request),
        assumptions=(*assumptions_of(model, settings), *certifier.assumptions),
        notices=(*model.notices, *certifier.notices, *dict.fromkeys(outcome.notices)),
    )
