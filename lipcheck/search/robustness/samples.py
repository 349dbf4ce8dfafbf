"""Takes the samples through proofs and attacks, the cheapest first, and each only while they are open."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import ModelError
from lipcheck.graph import Node
from lipcheck.proof.cost import multiplications
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.radii import Radii
from lipcheck.ranks import Job, run_all
from lipcheck.search.effort import Effort
from lipcheck.search.robustness.attack import Attack
from lipcheck.search.robustness.local import LocalSearch

_CUT_SHORT = "The time ran out, so some samples have only the global bound's radius, and were not attacked."
_NO_RUNTIME = (
    "No runtime here gives these scores in the stored dtype. The predictions come from lipcheck's own run in "
    "that dtype, and a flip counts only if no rounding can undo it."
)


@dataclass(frozen=True)
class Runtime:
    predict: Callable[[Tensor], Tensor | None]
    """The classes that the model itself gives flat inputs, or None if it cannot be run."""
    emulate: Callable[[Tensor], Tensor]
    """Then, those of its graph in the same dtype."""
    input_dtype: torch.dtype


@dataclass(frozen=True)
class Outcome:
    """One entry for each sample. A radius is 0 where the prediction is wrong."""

    predictions: list[int]
    radii: list[float]
    attack_radii: list[float]
    witnesses: list[Tensor]
    """If they are kept: the inputs that flip a correct sample within the radius, a row for each."""
    notices: list[str]

    @staticmethod
    def joined(parts: Sequence[Outcome]) -> Outcome:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return Outcome(*([each for part in field for each in part] for field in fields))


class Certifier:
    def __init__(
        self, margins: GlobalMargins, runtime: Runtime, effort: Effort, assumptions: tuple[str, ...]
    ) -> None:
        self.classifier, self.margins, self.runtime = margins.classifier, margins, runtime
        self.effort, self.assumptions = effort, assumptions
        graph = self.classifier.graph
        entries = budget.MOST_ATTACKED_RIVALS * (
            graph.inputs[0].size + sum(node.output.size for node in graph.nodes)
        )
        self._most_samples = max(1, min(budget.MOST_SAMPLES, budget.CELL_ENTRIES // entries))

    @property
    def local(self) -> LocalSearch | None:
        return self._local[0]

    @property
    def notices(self) -> tuple[str, ...]:
        return self._local[1]

    @cached_property
    def _local(self) -> tuple[LocalSearch | None, tuple[str, ...]]:
        """Or else a notice that says why there is none."""
        work = budget.DEFAULT_WORK * (budget.TIGHT_RADII if self.effort.tight else 1)
        program = lowered(
            self.classifier.graph, self.effort.device, work, roundoff=self.margins.deviations.roundoff
        )
        if not (obstacles := program.obstacles):
            return LocalSearch(program, self.classifier.problem.norm, self.effort), ()
        more = f", and {len(obstacles) - 1} more" * (len(obstacles) > 1)
        return None, (f"The radii come from the global Lipschitz bound alone, as {obstacles[0]}{more}.",)

    @torch.no_grad()
    def globally(self, x: Tensor, y: Tensor) -> Outcome:
        """With the global bound alone, and no attack."""

        def batch(x: Tensor, y: Tensor) -> Outcome:
            radii, blamed = self.start(x, y)
            predictions, notices = self._predictions(radii)
            return self._outcome(radii, predictions, torch.full_like(radii.proved, math.inf), blamed, notices)

        parts = zip(x.split(self._most_samples), y.split(self._most_samples), strict=True)
        return Outcome.joined(run_all("Bounding margins", [Job(1, partial(batch, *part)) for part in parts]))

    @torch.no_grad()
    def run(self, x: Tensor, y: Tensor, radius: float, *, witnesses: bool) -> Outcome:
        """Under a clock every sample gets its global radius first, so that the searches may stop anywhere."""
        cheap = self.globally(x, y) if deadline.remaining() < math.inf else None
        work = self.local.work if self.local else 10 * sum(map(multiplications, self.classifier.graph.nodes))
        size = int(max(1, min(self._most_samples, budget.SAMPLES_WORK // (work + 1))))

        def batch(rows: slice) -> Outcome:
            if cheap and deadline.has_passed():
                found = cheap.predictions[rows], cheap.radii[rows], cheap.attack_radii[rows]
                return Outcome(*found, [x[:0]] * witnesses, [*dict.fromkeys(cheap.notices), _CUT_SHORT])
            outcome = self._batch(x[rows], y[rows], radius, witnesses, len(x))
            return replace(outcome, notices=outcome.notices + [_CUT_SHORT] * deadline.has_passed())

        jobs = [Job(1, partial(batch, slice(first, first + size))) for first in range(0, len(x), size)]
        return Outcome.joined(run_all("Certifying", jobs))

    def start(self, x: Tensor, y: Tensor, radius: float = 0.0) -> tuple[Radii, list[Node | None]]:
        """With the global bound alone."""
        scores = self.classifier.scores(x)
        by_rival, blamed = self.margins.radii(x, scores, y, radius)
        return Radii(self.classifier, x, y, scores, by_rival), blamed

    def _predictions(self, radii: Radii) -> tuple[Tensor, list[str]]:
        if (predictions := self.runtime.predict(radii.x)) is None:
            return self.runtime.emulate(radii.x).where(radii.proved == 0, radii.y), [_NO_RUNTIME]
        return predictions, []

    def _classes(self, points: Tensor) -> Tensor:
        """The model's own, or without a runtime those that no rounding can change. -1 for none."""
        if (classes := self.runtime.predict(points)) is not None:
            return classes
        scores = self.classifier.scores(points)
        leading = scores.values.argmax(1)
        lost, _ = self.margins.roundoff(points, leading, torch.zeros_like(points[:, 0]))
        leads = (scores.margins(leading) - 2 * scores.drift[:, :1] - lost).scatter(1, leading[:, None], 1.0)
        return leading.where((leads > 0).all(1), -1)

    def _batch(self, x: Tensor, y: Tensor, radius: float, witnesses: bool, count: int) -> Outcome:
        radii, blamed = self.start(x, y, radius)
        predictions, notices = self._predictions(radii)
        correct, exact_radii = predictions == y, self.margins.exact_radii(radii.scores, y)
        attack = Attack(radii, exact_radii, self.runtime.input_dtype, self.effort.seed)

        def undecided() -> Tensor:
            return (correct & (radii.proved < radius) & (attack.distance > radius)).nonzero()[:, 0]

        if correct.any():
            attack.seek(correct.nonzero()[:, 0])
            attack.confirm(self._classes)
        tried, losses = torch.full((2, len(x)), math.nan, dtype=torch.float64)
        if self.local:
            tried[samples := undecided()] = radius
            losses[samples] = self.local.attempt(radii, samples, tried[samples])
        for start in range(budget.ATTACK_STARTS * (budget.TIGHT_RADII if self.effort.tight else 1)):
            attack.press(undecided(), radius, at_random=start > 0)
        attack.confirm(self._classes)
        if self.local:
            self.local.insist(radii, samples := undecided(), radius, losses[samples])
            for sample in undecided()[:, None] if self.effort.tight else ():
                self.local.branch(radii, sample, radius, attack.closest[sample])
            self.local.widen(radii, attack.distance.where(correct, 0.0), tried, losses, count)
        outcome = self._outcome(radii, predictions, attack.distance, blamed, notices)
        return replace(
            outcome, witnesses=[attack.nearest.points[correct & (attack.distance <= radius)]] * witnesses
        )

    def _outcome(
        self, radii: Radii, predictions: Tensor, flips: Tensor, blamed: list[Node | None], notices: list[str]
    ) -> Outcome:
        correct, proved = predictions == radii.y, radii.proved
        if (flips.where(correct, 0.0) < proved).any():
            raise ModelError(
                "The model, as it runs here, changes class inside a proved radius, so it rounds more than "
                "its dtypes explain. Turn off TF32 and any other reduced precision. If none is on, report "
                "this as a bug."
            )
        lost = (correct & (proved == 0)).nonzero()[:, 0].tolist()
        notices = notices + list(dict.fromkeys(_why_no_radius(blamed[row]) for row in lost))
        return Outcome(predictions.tolist(), proved.tolist(), flips.where(correct, 0.0).tolist(), [], notices)


def _why_no_radius(node: Node | None) -> str:
    if node:
        return (
            f"Some correct samples have the radius 0, as the rounding of {node.name} ({node.op.label}) has "
            "no bound there: it can overflow, or has no rule."
        )
    return (
        "Some correct samples have the radius 0, as rounding could take their whole margin. If the last step "
        "saturates, decide by the scores before it, and choose those with --until."
    )
