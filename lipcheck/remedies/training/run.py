"""One run of training on a model, whose every result is stored, read back and proved."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from dataclasses import replace

import torch

from lipcheck.errors import RewriteError
from lipcheck.formats.checkpoint.store import some
from lipcheck.formats.model import Model
from lipcheck.gate import Limits
from lipcheck.graph import Const, Graph
from lipcheck.measurement.measure import Measurement
from lipcheck.measurement.problem import graph_of, problem_of
from lipcheck.options.settings import Settings
from lipcheck.proof.cost import multiplications
from lipcheck.remedies.surroundings import used_outside
from lipcheck.remedies.targets import bound_of, proof_of, require_time_left
from lipcheck.remedies.training.task import TrainingTask
from lipcheck.storage.drafts import Storage
from lipcheck.training.bound import LogBound
from lipcheck.training.fitting import Fitting, Stage
from lipcheck.training.layout import Layout, Values, find_layout
from lipcheck.training.trainer import Trainer
from lipcheck.training.weights import Weights, trainable_names, untrained_layers

_SLOW_TO_TIGHTEN = 1e7
"""Multiplications in one run of the model."""


class TrainingRun:
    """Holds the model that was stored last, and its proof."""

    def __init__(
        self, model: Model, graph: Graph, settings: Settings, place: Storage, original: Measurement
    ) -> None:
        self.model, self.graph, self.settings, self.place = model, graph, settings, place
        self.stored, self.measured = model, original
        self.values: Values = {}
        self.stages: list[Stage] = []
        self.notices: list[str] = []
        self.slope: float | None = None
        self.warning: str | None = None

    def excess(self, target: float) -> float:
        """log(bound / target). Its sign is that of the comparison which a gate makes."""
        network = self.measured.report.network
        if network.status != "certified" or network.upper is None:
            return math.inf
        log10 = -math.inf if network.log10_upper is None else network.log10_upper
        excess = log10 * math.log(10) - math.log(target)
        return min(excess, 0.0) if network.upper <= target else max(excess, 1e-12)

    def meets(self, target: float, tolerance: float, task: TrainingTask | None) -> bool:
        """By `check --tight`. A slope above the target on the samples spares that."""
        if task and self.excess(target) > 0:
            self.slope = task.slope()
        limits = Limits.of(max_bound=target, tolerance=tolerance)
        may_hold = (self.slope or 0.0) <= target * (1 + tolerance)
        if may_hold and (proof := proof_of(limits, self.model, self.settings, self.measured)):
            self.measured = proof
            return True
        if sum(map(multiplications, self.graph.nodes)) < _SLOW_TO_TIGHTEN:
            self.measured = bound_of(self.model, self.settings, tight=True)
        return False

    def leave_alone(self) -> None:
        self.stored = self.place.store({})
        report = replace(self.measured.report, model=self.stored.source)
        self.measured = replace(self.measured, report=report)

    def train(self, task: TrainingTask, target: float, steps: int | None) -> None:
        require_time_left()
        self._warn_of_slope(task, target)
        seed = self.settings.seed
        bound = LogBound(problem_of(self.model, self.settings), seed).to(self.settings.device)
        layout = layout_for(self.model, self.graph, self.settings, self.place, bound.loops.followed)
        if untrained := untrained_layers(self.graph, layout)[0]:
            self.notices.append(
                f"The weights of {some(untrained)} were not trained: only those that dense, convolution and "
                "monotone equilibrium layers take straight from stored float tensors of their own are."
            )

        def prove(values: Values) -> float:
            require_time_left()
            self.values, self.stored = values, self.place.store(values)
            if not layout.describes(self.graph, values, graph_of(self.stored, self.settings)):
                raise RewriteError(
                    "The stored model does not read back as the trained one. Save the model in a wider "
                    "dtype, or export it to ONNX."
                )
            self.measured = bound_of(self.stored, self.settings, tight=True)
            return self.excess(target)

        objective = task.objective(target)
        with torch.enable_grad():
            trainer = Trainer(Weights(self.graph, layout, objective.points), bound, objective, seed)
            fitting = Fitting(trainer, target, steps or trainer.default_steps, self.stages)
            fitting.run(self.excess(target), prove)
        if self.settings.until or self.model.request.module:
            self.notices.append(
                "Only the chosen part was trained and compared. Test the whole model before use."
            )

    def _warn_of_slope(self, task: TrainingTask, target: float) -> None:
        self.slope = task.slope() if self.slope is None else self.slope
        if self.slope > target:
            cost = (
                "The logits will shrink" if task.keep == "decisions" else "Those outputs will have to change"
            )
            where = "on the data" if task.has_data else "in the region"
            self.warning = (
                f"The target {target:g} is below a slope of {self.slope:.4g} that the model shows {where}, "
                f"so no model within it has the same outputs there. {cost}."
            )
            logging.getLogger("lipcheck").warning(self.warning)


def layout_for(
    model: Model, graph: Graph, settings: Settings, place: Storage, in_loops: Collection[Const] = ()
) -> Layout:
    def read_back(values: Values) -> Graph | None:
        return graph_of(place.store(values), settings)

    place.store({})  # A format that cannot be written says so here, and not once for each probe.
    outside = used_outside(model, graph)  # No error that is measured would show their change.
    names = [name for name in trainable_names(graph, in_loops) if name not in outside]
    layout = find_layout(graph, names, model.stored, read_back)
    untrained, count = untrained_layers(graph, layout)
    if len(untrained) == count:
        raise RewriteError(
            "No dense or convolution layer has a stored float weight of its own that can be rewritten, "
            "so there is nothing to train. Save plain, untied weights, with any spectral_norm baked in."
        )
    return layout
