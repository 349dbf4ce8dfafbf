"""The stages of proof and attack on one block of samples, and what comes of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import ModelError
from lipcheck.graph import Node
from lipcheck.proof.classifier import Scores
from lipcheck.proof.radii import Radii
from lipcheck.rounding import error_of, float_above, times
from lipcheck.search.robustness.attack import Attack
from lipcheck.search.robustness.local import LocalSearch

if TYPE_CHECKING:
    from lipcheck.search.robustness.samples import Certifier

_CUT_SHORT = "The time ran out, so some samples had not had every proof and attack. Each radius still holds."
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
    units: Tensor
    """What one unit of each of the problem's inputs is in the model's, or a scalar 1."""
    scale: float
    """What one unit of a reported radius is in the problem's."""

    def in_model_units(self, points: Tensor) -> Tensor:
        """A point that the dtype held before it was divided is found again."""
        if not self.units.dim():
            return points
        points = points * self.units
        return points.to(self.input_dtype).double() if self.input_dtype.is_floating_point else points.round()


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


class Block:
    """Some samples, and what is known of them. Each stage yields after a batch, and may be left out."""

    radii: Radii
    attack: Attack

    def __init__(self, certifier: Certifier, x: Tensor, y: Tensor, radius: float) -> None:
        self.certifier, self.x, self.y, self.asked = certifier, x, y, radius
        self.radius = float_above(times(radius, certifier.runtime.scale))
        self.blamed: list[Node | None] = []
        self.by_groups: list[Tensor] = []
        self.tried, self.losses = torch.full((2, len(x)), math.nan, dtype=torch.float64)

    @property
    def certified(self) -> int:
        return int((self.correct & (self.radii.proved >= self.radius)).sum()) if self.blamed else 0

    @property
    def undecided(self) -> Tensor:
        is_open = (self.radii.proved < self.radius) & (self.attack.distance > self.radius)
        return (self.correct & is_open).nonzero()[:, 0]

    def start(self, is_late: Callable[[], bool]) -> Iterator[None]:
        """Predictions, which no clock cuts, and the global bound's radii."""
        certifier, runtime = self.certifier, self.certifier.runtime
        own = runtime.predict(self.x)
        self.notices = [_NO_RUNTIME] * (own is None)
        self.predictions = runtime.emulate(self.x) if own is None else own
        self.correct = self.predictions == self.y
        parts = []
        x = self.x / runtime.units if runtime.units.dim() else self.x
        if is_late():
            return
        batch = certifier.classifier.batch
        for some, labels in zip(x.split(batch), self.y.split(batch), strict=True):
            scores = certifier.classifier.scores(some)
            by_rival, blamed = certifier.margins.radii(some, scores, labels, self.radius)
            parts.append((scores, by_rival))
            self.blamed += blamed
            if grouped := certifier.margins.grouped:
                self.by_groups.append(grouped.radii(some, scores, labels, self.radius)[0].amin(1))
        scores, by_rival = Scores.joined([each for each, _ in parts]), torch.cat([each for _, each in parts])
        self.radii = Radii(certifier.classifier, x, self.y, scores, by_rival)
        if own is None:
            self.predictions = self.predictions.where(self.radii.proved == 0, self.y)
            self.correct = self.predictions == self.y
        exact_radii = certifier.margins.exact_radii(scores, self.y)
        self.attack = Attack(
            self.radii, exact_radii, runtime.input_dtype, runtime.units, certifier.effort.seed
        )
        yield

    def by_dual(self) -> Iterator[None]:
        if len(samples := self.undecided) and (rounds := self.certifier.rounds):
            yield from rounds.attempt(self.radii, samples, self.radius)

    def attack_quickly(self) -> Iterator[None]:
        yield from self.attack.seek(self.correct.nonzero()[:, 0])
        self.attack.confirm(self.certifier.classes)

    @cached_property
    def _is_loose(self) -> bool:
        """Whether the dual falls far short on a few samples, as where the layers' norms say little."""
        rounds, flips = self.certifier.rounds, self.attack.distance
        probes = (self.correct & flips.isfinite()).nonzero()[: budget.PROBES, 0]
        if not rounds or not len(probes):
            return True
        list(rounds.widen(self.radii, probes, flips, self.radius))
        return bool((self.radii.proved / flips)[probes].median() < budget.LOOSE_RADII)

    def _local(self, most_work: float) -> LocalSearch | None:
        """Lines that cost more than that are tried only where the dual is of little use."""
        local = self.certifier.local
        return local if local and (local.cost <= most_work or self._is_loose) else None

    def by_lines(self) -> Iterator[None]:
        if len(samples := self.undecided) and (local := self._local(budget.LINES_WORK)):
            before, is_dear = self.radii.proved, self.certifier.rounds and local.cost > budget.LINES_WORK
            for some in samples.split(local.between_reports):
                self.tried[some] = self.radius
                self.losses[some] = local.attempt(self.radii, some, self.tried[some])
                yield
                has_gained = (self.radii.proved > (1 + budget.WORTH_A_TRIAL) * before).any()
                if is_dear and not has_gained and self.tried.isfinite().sum() >= budget.LINES_PATIENCE:
                    self._is_loose = False  # Lines do no better here.
                    return

    def attack_further(self) -> Iterator[None]:
        for start in range(budget.ATTACK_STARTS * self.certifier.factor):
            yield from self.attack.press(self.undecided, self.radius, at_random=start > 0)
        self.attack.confirm(self.certifier.classes)

    def by_tuned_lines(self) -> Iterator[None]:
        if len(samples := self.undecided) and (local := self._local(budget.LINES_WORK)):
            for some in samples.split(local.between_reports):
                local.insist(self.radii, some, self.radius, self.losses[some])
                yield

    def by_branching(self) -> Iterator[None]:
        certifier = self.certifier
        for search in (certifier.rounds, self._local(budget.LINES_WORK)) if certifier.effort.tight else ():
            for sample in self.undecided[:, None] if search else ():
                assert search
                search.branch(self.radii, sample, self.radius, self.attack.closest[sample])
                yield

    def widen(self, count: int) -> Iterator[None]:
        ceiling = self.attack.distance.where(self.correct, 0.0)
        if rounds := self.certifier.rounds:
            yield from rounds.widen(self.radii, self.correct.nonzero()[:, 0], ceiling, self.radius)
        local = self._local(budget.WIDENING_LINES_WORK)
        if local and not (rounds and local.work > budget.MOST_WIDENING_WORK * self.certifier.factor):
            local.widen(self.radii, ceiling, self.tried, self.losses, count)
            yield

    def outcome(self, witnesses: bool) -> Outcome:
        correct = self.correct
        runtime = self.certifier.runtime
        notices = self.notices + [_CUT_SHORT] * deadline.has_passed()
        proved, flips, points = torch.zeros_like(self.tried), torch.full_like(self.tried, math.inf), self.x
        if self.blamed:
            proved, flips, points = self.radii.proved, self.attack.distance, self.attack.nearest.points
            if self.by_groups:
                proved = proved.maximum(torch.cat(self.by_groups).where(correct, 0.0))
            lost = (correct & (proved == 0)).nonzero()[:, 0].tolist()
            notices += dict.fromkeys(_why_no_radius(self.blamed[row]) for row in lost)
        if ((flips := flips.where(correct, 0.0)) < proved).any():
            raise ModelError(
                "The model, as it runs here, changes class inside a proved radius, so it rounds more than "
                "its dtypes explain. Turn off TF32 and any other reduced precision. If none is on, report "
                "this as a bug."
            )
        if runtime.scale != 1:
            lower = proved / runtime.scale * (1 - error_of(1))
            proved = lower.clamp(min=self.asked).where(proved >= self.radius, lower)
            flips = flips / runtime.scale
        kept = [runtime.in_model_units(points[correct & (flips <= self.asked)])] if witnesses else []
        return Outcome(self.predictions.tolist(), proved.tolist(), flips.tolist(), kept, notices)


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
