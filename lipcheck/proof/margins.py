"""If f_y - f_j has the constant L_yj, class j cannot overtake y within (f_y - f_j - d_yj) / L_yj.

Here d_yj is what the model's own rounding can take off that margin, anywhere in the ball.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.graph import Choices, Node
from lipcheck.ops import Dense
from lipcheck.proof.classifier import Classifier, Scores, as_classes
from lipcheck.proof.ellipsoid.bounds import direction_bounds
from lipcheck.proof.floats.deviations import Deviations
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import L1, L2, LINF
from lipcheck.proof.replay import gains_in, has_l2_gains, upper_bound
from lipcheck.proof.scores import final_layer
from lipcheck.rounding import error_of, float_above, times

_WIDEST = 1e30


class GlobalMargins:
    """Constants that hold on the whole region, for the sorted `labels`. Every node must have gains."""

    def __init__(
        self, classifier: Classifier, layerwise: Layerwise, labels: Tensor, choices: Choices
    ) -> None:
        problem, graph, gains = classifier.problem, classifier.graph, classifier.gains
        outputs, self.norm, self.labels = graph.outputs[0].size, problem.norm, labels
        self.grouped: GlobalMargins | None = None
        """Its radii stay apart to the end, as a search for wider ones can fare worse from a better start."""
        if (grouped := layerwise.grouped) and not (own := gains_in(grouped, self.norm))[1]:
            self.grouped = GlobalMargins(
                replace(classifier, gains=own[0]), grouped, labels, choices.at("grouped")
            )
        layerwise = replace(layerwise, grouped=None)
        whole = upper_bound(problem, layerwise, gains, choices.at("scores"), tuned=False)
        self.layerwise, self.choices = layerwise, choices
        self.classifier, by_parts = classifier, whole.product > budget.LOOSE_PRODUCT * whole.bound
        as_written = replace(layerwise, graph=graph)
        self.deviations = Deviations(
            as_written, classifier.ties.arithmetic, choices.at("roundoff"), by_parts=by_parts
        )
        self.whole = float_above(times(whole.bound, self.norm.dual([1] * min(2, outputs))))
        by_pair = len(labels) * max(2, outputs) * outputs <= budget.MOST_DIRECTION_ENTRIES and has_l2_gains(
            layerwise
        )
        self.head: tuple[Tensor, float] | None = None
        self.pairs: Tensor | None = None
        if (head := final_layer(graph)) and isinstance(head.op, Dense):
            body = replace(layerwise, graph=layerwise.graph.ending_at(head.inputs))
            part = replace(problem, graph=graph.ending_at(head.inputs))
            features = upper_bound(part, body, gains, choices.at("features"), tuned=not by_pair).bound
            rows = as_classes(head.op.weight.tensor.double().T).T
            scale = 2.0 ** math.frexp(rows.abs().max().item())[1]
            self.head = rows / scale, float_above(times(features, scale, 1 + error_of(rows.shape[1] + 8)))
        if by_pair:
            rows = as_classes(torch.eye(outputs, dtype=torch.float64)).T
            found = direction_bounds(
                layerwise, (rows[labels, None] - rows).flatten(0, 1), choices.at("margins"), tuned=True
            )
            # |dx|_2 is at most |dx|_1, and at most sqrt(n) |dx|_inf.
            stretch = math.sqrt(graph.inputs[0].size) * (1 + error_of(2)) if self.norm is LINF else 1.0
            self.pairs = None if found is None else found.cpu().reshape(len(labels), -1) * stretch

    def constants(self, y: Tensor) -> Tensor:
        """Broadcasts to (samples, classes). With a dense head, |(w_y - w_j) . dh| <= |w_y - w_j| |dh|."""
        bounds = torch.tensor(self.whole, dtype=torch.float64)
        if self.head:
            (rows, features), (labels, places) = self.head, y.unique(return_inverse=True)
            dual = 2.0 if self.norm is L2 else math.inf if self.norm is L1 else 1.0
            gaps = torch.cdist(rows[labels], rows, dual, "donot_use_mm_for_euclid_dist") + 1e-150
            bounds = bounds.minimum(gaps[places] * features)
        return bounds if self.pairs is None else bounds.fmin(self.pairs[torch.searchsorted(self.labels, y)])

    def radii(
        self, x: Tensor, scores: Scores, y: Tensor, asked: float = 0.0
    ) -> tuple[Tensor, list[Node | None]]:
        """(samples, classes): within which each class cannot overtake y. Also the node to blame for a 0.

        Roundoff is bounded on a ball, and no radius passes that ball's. The first holds the radius that is
        asked for. Where roundoff costs much, smaller ones are tried.
        """
        ideal = self.exact_radii(scores, y).amin(1).clamp(max=_WIDEST)
        radii = torch.zeros_like(scores.values).scatter(1, y[:, None], math.inf)
        rows = (ideal > 0).nonzero()[:, 0]
        ceiling = ideal
        trial = (budget.FIRST_ROUNDOFF_BALL * ideal).clamp(min=asked)
        blamed: dict[int, Node | None] = {}
        for done in range(budget.ROUNDOFF_TRIALS):
            if not len(rows) or (done and deadline.has_passed()):
                break
            lost, nodes = self.roundoff(x[rows], y[rows], trial[rows])
            blamed |= zip(rows.tolist(), nodes, strict=True)
            part = Scores(scores.values[rows], scores.errors[rows] + lost / 2, scores.drift[rows])
            radii[rows] = radii[rows].maximum(self.exact_radii(part, y[rows]).minimum(trial[rows, None]))
            best = radii.amin(1)
            ceiling = ceiling.where(best >= trial, ceiling.minimum(trial))
            # What was lost falls about as fast as the ball shrinks.
            hope = (ceiling - best).minimum((ideal - best) * (1 - best / trial).where(best < trial, 1.0))
            rows = rows[hope[rows] > budget.WORTH_A_TRIAL * best[rows]]
            trial = ((best + ceiling) / 2).where(best > 0, ceiling / 8)
        is_lost = (radii.amin(1) == 0).tolist()
        return radii, [blamed.get(row) if lost else None for row, lost in enumerate(is_lost)]

    def roundoff(self, x: Tensor, y: Tensor, radius: Tensor) -> tuple[Tensor, list[Node | None]]:
        """(samples, classes): |e_y - e_j| <= min(|e_y| + |e_j|, sqrt(2) |e|), and the lead that ties need."""
        output, blamed = self.deviations.on_balls(self.classifier.problem, x, radius)
        slips = as_classes(output.slip.entries.reshape(len(x), -1))
        in_pairs = (slips.gather(1, y[:, None]) + slips).minimum(1.415 * output.slip.length[:, None])
        return in_pairs + self.classifier.lead(output.box, y), blamed

    def exact_radii(self, scores: Scores, y: Tensor) -> Tensor:
        """(samples, classes), for a model that does not round."""
        at_sample, growth = 2 * scores.drift.T[..., None]
        radii = (scores.margins(y) - at_sample) / (self.constants(y) + growth) * (1 - error_of(4))
        return radii.nan_to_num(0.0, math.inf, 0.0).clamp(min=0).scatter(1, y[:, None], math.inf)
