"""What `finetune` is to keep of a model, on which samples, and how the result is judged."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lipcheck.errors import LipcheckError, ModelError, RewriteError, SettingError, UsageError
from lipcheck.formats.model import Model
from lipcheck.graph import Graph, run_flat, split_inputs
from lipcheck.measurement.problem import input_units, known_graph, output_units, problem_of
from lipcheck.options.ranges import input_boxes
from lipcheck.options.samples import Samples, require_classes
from lipcheck.options.settings import Settings
from lipcheck.proof.paths import L2, LINF
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.ranges import value_ranges
from lipcheck.proof.scores import up_to_scores
from lipcheck.remedies.surroundings import require_whole_varying
from lipcheck.remedies.training.robustness import bound_of_scores, certified_accuracy
from lipcheck.remedies.training.samples import drawn_rows, read_rows, split
from lipcheck.report import Report
from lipcheck.results.finetuning import Keep, Standing
from lipcheck.rewrite.rescale.drift import spread_left
from lipcheck.search.effort import Effort
from lipcheck.search.searches import proposer_for
from lipcheck.training.evidence import class_distance, slope_on_samples
from lipcheck.training.margins import widen_margins
from lipcheck.training.objective import TrainingLoss, keep_decisions, keep_outputs, two_sided, variance_of

_LARGEST_ERROR_OF_TARGETS = 0.5
"""Real-valued y are the model's targets only if its squared error is below this share of their variance."""
_LEAST_SPREAD, _LEAST_SPREAD_IN_PLACE, _LEAST_SPREAD_OF_SCORES = 0.02, 0.1, 1e-3
"""As shares of the original's. Scores may shrink far more than outputs, as only their order counts."""
_WATCHED, _RUN_WHOLE = 1000, 64


def task_for(
    model: Model, settings: Settings, *, data: Any, holdout: Any, keep: Keep | None, radius: float | None
) -> TrainingTask:
    training, held_out = rows_for(model, settings, data, holdout)
    return TrainingTask(
        model, settings, training, held_out, data is not None, data is None and holdout is None, keep, radius
    )


def rows_for(model: Model, settings: Settings, data: Any, holdout: Any) -> tuple[Samples, Samples]:
    """Those to train on, and those to hold out."""
    plain = replace(settings, input_scale=None, output_scale=None, minus_identity=None, any_size=False)
    problem, random = problem_of(model, plain), torch.Generator().manual_seed(settings.seed)
    graph = known_graph(model, settings)
    rows = drawn_rows(problem, random) if data is None else read_rows(data, graph).shuffled(random)
    return split(rows) if holdout is None else (rows, read_rows(holdout, graph))


@dataclass(eq=False)
class TrainingTask:
    model: Model
    settings: Settings
    training: Samples
    held_out: Samples
    has_data: bool
    is_drawn: bool
    """Whether the held-out samples were drawn from the region, and are not the user's."""
    asked_keep: Keep | None
    asked_radius: float | None
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.graph = known_graph(self.model, self.settings)
        self.points = self.training.x.to(self.settings.device, torch.float32)
        self.scores_graph = self._scores_graph(self.model)
        self.labels, self.held_out_labels = self._labels(self.training), self._labels(self.held_out)
        self.keep = self._chosen_keep()
        self.radius = self._radius()

    def _run(self, graph: Graph, points: Tensor) -> Tensor:
        outputs = run_flat(graph, points.to(self.points))
        if not outputs.isfinite().all():
            raise UsageError(
                "The model's outputs are not finite on some samples. Leave those out of the data."
            )
        return outputs

    def _scores_graph(self, model: Model) -> Graph | None:
        """Up to the class scores, if the outputs could be those."""
        graph = known_graph(model, self.settings)
        if len(graph.outputs) != 1 or graph.outputs[0].size not in (1, *graph.outputs[0].shape):
            return None
        choices, samples = proposer_for(Effort()).choices, split_inputs(graph, self.training.x[:64])[0]
        with suppress(ModelError, ValueError):
            return up_to_scores(
                graph, lambda: value_ranges(Problem(graph), choices).boxes[graph.outputs[0]], samples
            )
        return None

    @cached_property
    def _scores(self) -> Tensor:
        assert self.scores_graph
        return self._run(self.scores_graph, self.points)

    def _labels(self, rows: Samples) -> Tensor | None:
        """y, if it holds a class number or a one-hot row for each sample."""
        y = rows.y
        if y is None or self.scores_graph is None or not torch.equal(y, y.round()):
            return None
        size = self.graph.outputs[0].size
        if y.shape[1] == size > 1 and y.min() == 0 and (y.sum(1) == 1).all():
            y = y.argmax(1, keepdim=True)
        if y.shape[1] != 1 or (size == 1 and not 0 <= y.min() <= y.max() <= 1):
            return None
        labels = y.flatten().long()
        if self.settings.until or self.model.request.module:  # A hidden layer is a vector too.
            right = self._predictions(self.model, rows) == labels
            return (
                labels if right.double().mean() > (1 + labels.abs().bincount().max() / len(y)) / 2 else None
            )
        require_classes(y, max(2, size))
        return labels

    def _predictions(self, model: Model, rows: Samples) -> Tensor:
        graph = self.scores_graph if model is self.model else self._scores_graph(model)
        return two_sided(self._run(graph or known_graph(model, self.settings), rows.x)).argmax(1).cpu()

    def _chosen_keep(self) -> Keep:
        if self.asked_keep == "decisions" and self.scores_graph is None:
            raise SettingError(
                "--keep decisions needs one vector of class scores. Choose it with --until, or keep outputs.",
                "keep",
            )
        if self.asked_keep:
            return self.asked_keep
        # Labels that the model fits no better than a constant does are about something else.
        given = ((self.training, self.labels), (self.held_out, self.held_out_labels))
        fitted = (
            (self._predictions(self.model, rows) == labels).sum() > labels.abs().bincount().max()
            for rows, labels in given
            if labels is not None
        )
        return "decisions" if any(fitted) else "outputs"

    def _classes(self) -> Tensor:
        return two_sided(self._scores).argmax(1).cpu() if self.labels is None else self.labels

    @property
    def _has_margins(self) -> bool:
        """Whether training is for a radius. The default radius only serves the report."""
        return self.keep == "decisions" and self.labels is not None and self.asked_radius is not None

    def _radius(self) -> float | None:
        if self.held_out_labels is None:
            if self.asked_radius:
                effect = "there is no certified accuracy" if self._has_margins else "--radius was not used"
                self.notices.append(f"The held-out samples have no class labels, so {effect}.")
            return None
        if self.asked_radius:
            return self.asked_radius
        distance = class_distance(self.training.x, self._classes(), L2)
        entries = self.training.x.shape[1] if self.settings.norm is LINF else 1
        return distance and float(f"{distance / 8 / math.sqrt(entries):.2g}")

    def slope(self) -> float:
        points = self.training.x / input_units(self.graph, self.settings)
        with torch.enable_grad():
            random = torch.Generator().manual_seed(self.settings.seed)
            return slope_on_samples(
                problem_of(self.model, replace(self.settings, any_size=False)), points, random
            )

    def objective(self, target: float) -> TrainingLoss:
        settings = self.settings
        if self._has_margins:
            return self._margins(target)
        if self.keep == "decisions" and self.scores_graph:
            units = 1.0 if settings.input_scale is None else input_units(self.graph, settings)
            shared = 1.0 if settings.output_scale is None else settings.output_scale.mean().item()
            if (
                settings.input_scale is not None
                and (settings.input_scale == settings.input_scale.min()).all()
            ):
                shared /= settings.input_scale.min().item()
            distance = class_distance(self.training.x / units, self._classes(), settings.norm) or math.inf
            labels = None if self.labels is None else self.labels.to(settings.device)
            return keep_decisions(
                self.scores_graph, self.points, self._scores, labels, target * shared * distance
            )
        outputs = self._run(self.graph, self.points)
        units = 1.0 if settings.output_scale is None else output_units(self.graph, settings).to(outputs)
        return keep_outputs(self.graph, self.points, self._with_targets(outputs), units)

    def _margins(self, target: float) -> TrainingLoss:
        graph, settings = self.scores_graph, self.settings
        assert graph and self.labels is not None and self.asked_radius
        return widen_margins(
            graph,
            self.points,
            self._scores,
            self.labels.to(settings.device),
            radius=self.asked_radius,
            norm=settings.norm,
            box=Problem(graph, Region(input_boxes(settings.input_range, graph))).box,
            bound=bound_of_scores(self.graph, graph, settings, target),
        )

    def _with_targets(self, outputs: Tensor) -> Tensor:
        if (y := self.training.y) is None or self.labels is not None:
            return outputs
        y = y.to(outputs)
        if y.shape == outputs.shape and (
            y - outputs
        ).square().mean() < _LARGEST_ERROR_OF_TARGETS * variance_of(y):
            return (y + outputs) / 2
        self.notices.append(
            "y holds neither class labels nor values near the model's outputs, so it was not used."
        )
        return outputs

    def require_varying(self, model: Model, *, in_place: bool) -> None:
        """Raises RewriteError if the target has left little more than a constant."""
        rows = self.training[torch.arange(min(len(self.training.x), _WATCHED))]
        decisions = self.keep == "decisions"
        graphs = (self._scores_graph(each) if decisions else None for each in (self.model, model))
        old, new = (
            self._run(graph or known_graph(each, self.settings), rows.x)
            for graph, each in zip(graphs, (self.model, model), strict=True)
        )
        left = spread_left(old, new)
        if decisions:
            was, now = (two_sided(scores).argmax(1) for scores in (old, new))
            usual = was.bincount().max()
            if left < _LEAST_SPREAD_OF_SCORES or (was == now).sum() <= usual < len(was):
                remedy = "a smaller --radius" if self._has_margins else "a higher target"
                raise RewriteError(
                    "At this target the scores barely depend on the input, so the model would be little "
                    f"more than a constant. Choose {remedy}, or give more --steps."
                )
        elif left < (_LEAST_SPREAD_IN_PLACE if in_place else _LEAST_SPREAD):
            raise RewriteError(
                f"At this target the outputs keep {100 * left:.2g}% of their spread, so the model would be "
                "little more than a constant. Choose a higher target. For a classifier give --keep "
                "decisions, and to scale the outputs down use `lipcheck normalize`."
            )
        require_whole_varying(self.model, model, [rows.x[:_RUN_WHOLE]], self.settings.seed)

    def compared(self, model: Model) -> tuple[float, float | None]:
        """The error and the agreement of a new model."""
        old, new = (
            self._run(known_graph(each, self.settings), self.held_out.x) for each in (self.model, model)
        )
        error = ((new - old).double().square().mean() / variance_of(old)).sqrt().item()
        if self.is_drawn or (self.keep != "decisions" and self.held_out_labels is None):
            return error, None
        same = self._predictions(model, self.held_out) == self._predictions(self.model, self.held_out)
        return error, same.double().mean().item()

    def standing(self, model: Model, report: Report) -> Standing:
        if (labels := self.held_out_labels) is None:
            return Standing(report)
        accuracy = (self._predictions(model, self.held_out) == labels).double().mean().item()
        if self.radius is None:
            return Standing(report, accuracy)
        try:
            certified = certified_accuracy(model, self.settings, self.held_out.x, labels, self.radius)
        except LipcheckError as error:
            if (notice := f"There is no certified accuracy: {error}") not in self.notices:
                self.notices.append(notice)
            return Standing(report, accuracy)
        return Standing(report, accuracy, certified)
