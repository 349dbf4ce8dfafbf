"""Poses the question of radii for a classifier, as it runs in its stored dtypes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import ModelError, SettingError, UsageError
from lipcheck.formats.model import Model
from lipcheck.formats.running import Run, as_it_runs
from lipcheck.graph import Graph, Shape
from lipcheck.graph.box import exact
from lipcheck.measurement.problem import common_and_own_scales, graph_of, input_units, subset_of
from lipcheck.options.ranges import input_boxes
from lipcheck.options.settings import Settings
from lipcheck.proof.classifier import Classifier
from lipcheck.proof.floats.ties import Ties
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.ranges import value_ranges
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.proof.scores import scoring_of
from lipcheck.proof.transforms import with_input_units
from lipcheck.search.robustness.block import Runtime
from lipcheck.search.robustness.samples import Certifier
from lipcheck.search.searches import proposer_for


def class_graph(model: Model, settings: Settings) -> Graph:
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


def _require_one_reading(scale: Tensor | None, shape: Shape) -> None:
    """A list may be for the channels or for the last axis, and the radii differ between the two."""
    if scale is None or len(shape) < 3 or not scale.shape == shape[1:2] == shape[-1:]:
        return
    if (scale != scale[0]).any():
        by_channel = (shape[1], *[1] * (len(shape) - 2))
        raise SettingError(
            f"--input-scale fits both the channels and the last axis of an input of shape {shape}. Give one "
            f"number for each entry, or an array of shape {by_channel} for the channels or {(1, shape[-1])} "
            "for the last axis.",
            "input_scale",
        )


def certifier_of(model: Model, settings: Settings, x: Tensor, y: Tensor) -> Certifier:
    """For samples in the shape of the model's input."""
    effort, running = settings.effort(), as_it_runs(model, class_graph(model, settings), settings.until)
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
    _require_one_reading(settings.input_scale, scored.inputs[0].shape)
    scale, scales = common_and_own_scales(scored, settings)
    if scales:
        problem = Problem(*with_input_units(scored, region, scales), settings.norm, subset=problem.subset)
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
        partial(classes_by, running.run),
        partial(classes_by, running.emulate),
        running.input_dtype,
        input_units(scored, settings) if scales else exact(1.0),
        scale,
    )
    grace = min(budget.MOST_RADII_GRACE, max(budget.GRACE, budget.RADII_GRACE * (settings.timeout or 0.0)))
    return Certifier(margins, runtime, effort, (*scoring.assumptions, *margins.deviations.assumptions), grace)
