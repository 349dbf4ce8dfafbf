"""What a classifier's target means for its scores, and how many samples `certify` then proves."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from lipcheck.formats.model import Model
from lipcheck.graph import Graph
from lipcheck.measurement.certifier import certifier_of, class_graph
from lipcheck.options.samples import read_samples
from lipcheck.options.settings import Settings
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import bound_layers, gains_in
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for


def bound_of_scores(graph: Graph, scores: Graph, settings: Settings, target: float) -> float:
    """In the model's own units. A last softmax or sigmoid lets the scores be steeper than the target."""
    if settings.output_scale is not None:
        target *= settings.output_scale.max().item()
    if settings.input_scale is not None:
        target /= settings.input_scale.min().item()
    if not (last := tuple(node for node in graph.nodes if node.output not in scores.producers)):
        return target
    tail = Problem(Graph(scores.outputs, last, graph.outputs))
    gains, _ = gains_in(bound_layers(tail, proposer_for(Effort()).choices), settings.norm)
    return target / math.prod(float(gain) for (gain,) in gains.values())


@torch.no_grad()
def certified_accuracy(model: Model, settings: Settings, x: Tensor, labels: Tensor, radius: float) -> float:
    """As `certify` gives it without `--tight`, for those of the settings that it takes."""
    box = settings.input_range
    settings = Settings.of(
        norm=settings.norm.name,
        until=settings.until,
        input_range=box and (box.lo, box.hi),
        device=settings.device,
        seed=settings.seed,
    )
    x = read_samples((x, labels), class_graph(model, settings), labels=True).x
    outcome = certifier_of(model, settings, x, labels).run(
        x.flatten(1), labels, radius, witnesses=False, widens=False
    )
    correct = np.array(outcome.predictions) == labels.numpy()
    return (correct & (np.array(outcome.radii) >= radius)).mean().item()
