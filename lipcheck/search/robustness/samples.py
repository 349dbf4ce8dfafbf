"""Takes all the samples through each proof and attack in turn, the cheapest first."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.errors import ModelError
from lipcheck.graph import Node
from lipcheck.progress import announce
from lipcheck.proof.classifier import Scores
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.round_lowering import lowered_for_balls
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.paths import LINF
from lipcheck.proof.radii import Radii
from lipcheck.proof.replay import fusions, has_l2_gains
from lipcheck.ranks import Job, rank_count, run_all
from lipcheck.rounding import error_of, float_above, times
from lipcheck.search.effort import Effort
from lipcheck.search.robustness.attack import Attack
from lipcheck.search.robustness.local import LocalSearch
from lipcheck.search.robustness.rounds import RoundSearch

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


class Certifier:
    def __init__(
        self,
        margins: GlobalMargins,
        runtime: Runtime,
        effort: Effort,
        assumptions: tuple[str, ...],
        grace: float,
    ) -> None:
        """The global radii get `grace` seconds, whatever the clock says."""
        self.classifier, self.margins, self.runtime = margins.classifier, margins, runtime
        self.effort, self.assumptions, graph = effort, assumptions, margins.classifier.graph
        self.factor = budget.TIGHT_RADII if effort.tight else 1
        self.batch = max(
            1, budget.PASS_ENTRIES // sum(v.size for v in (*graph.inputs, *(n.output for n in graph.nodes)))
        )
        self.notices: tuple[str, ...] = ()
        self.grace = grace

    @cached_property
    def rounds(self) -> RoundSearch | None:
        layerwise = self.margins.layerwise
        iterates = any(node.op.kind in ("implicit", "recurrent") for node in layerwise.graph.nodes)
        if self.classifier.problem.norm is LINF or iterates or not has_l2_gains(layerwise):
            return None
        fused = fusions(layerwise, self.margins.choices.at("balls"), shared=False).values()
        program = lowered_for_balls(layerwise, fused, self.effort.device, self.factor * budget.DUAL_WORK)
        return None if program.obstacles else RoundSearch(program, self.margins, tight=self.effort.tight)

    @cached_property
    def local(self) -> LocalSearch | None:
        work, roundoff = budget.DEFAULT_WORK * self.factor, self.margins.deviations.roundoff
        program = lowered(self.classifier.graph, self.effort.device, work, roundoff=roundoff)
        if not (obstacles := program.obstacles):
            return LocalSearch(program, self.classifier.problem.norm, self.effort)
        if not self.rounds:
            more = f", and {len(obstacles) - 1} more" * (len(obstacles) > 1)
            self.notices = (
                f"The radii come from the global Lipschitz bound alone, as {obstacles[0]}{more}.",
            )
        return None

    @torch.no_grad()
    def run(self, x: Tensor, y: Tensor, radius: float, *, witnesses: bool, widens: bool = True) -> Outcome:
        """For flat samples in the model's units. Without `widens`, no work goes into other radii.

        Blocks do not depend on the ranks, and so no result does.
        """
        size = max(
            1,
            min(
                budget.MOST_SAMPLES,
                budget.SAMPLES_ENTRIES // (x.shape[1] + self.classifier.graph.outputs[0].size),
            ),
        )
        blocks, ranks = list(zip(x.split(size), y.split(size), strict=True)), rank_count()
        shares = [
            partial(self._share, blocks[own::ranks], radius, witnesses, len(x) * widens)
            for own in range(ranks)
        ]
        found = run_all("Certifying", [Job(1, share) for share in shares]) if ranks > 1 else [shares[0]()]
        return Outcome.joined([found[k % ranks][k // ranks] for k in range(len(blocks))])

    def _share(
        self, parts: Sequence[tuple[Tensor, Tensor]], radius: float, witnesses: bool, count: int
    ) -> list[Outcome]:
        """`count` samples share the work of widening."""
        blocks = [Block(self, x, y, radius) for x, y in parts]
        samples, certified, grace = (
            sum(len(x) for x, _ in parts),
            [0] * len(parts),
            time.monotonic() + self.grace,
        )

        def is_late() -> bool:
            return deadline.has_passed() and time.monotonic() > grace

        stages: dict[str, Callable[[Block], Iterator[None]]] = {
            "Bounding margins": lambda block: block.start(is_late),
            "Proving on balls": Block.by_dual,
            "Attacking": Block.attack_quickly,
            "Proving by lines": Block.by_lines,
            "Attacking within the radius": Block.attack_further,
            "Tuning lines": Block.by_tuned_lines,
            "Branching": Block.by_branching,
            "Widening radii": lambda block: block.widen(count) if count else iter(()),
        }
        for turn, (task, stage) in enumerate(stages.items()):
            for done, block in enumerate(blocks):
                for _ in () if turn and deadline.has_passed() else stage(block):
                    certified[done] = block.certified
                    announce(task, done, len(blocks), f"{sum(certified) / samples:.1%} certified")
        return [block.outcome(witnesses) for block in blocks]

    def classes(self, points: Tensor) -> Tensor:
        """The model's own, or without a runtime those that no rounding can change. -1 for none."""
        if (classes := self.runtime.predict(self.runtime.in_model_units(points))) is not None:
            return classes
        scores = self.classifier.scores(points)
        leading = scores.values.argmax(1)
        lost, _ = self.margins.roundoff(points, leading, torch.zeros_like(points[:, 0]))
        leads = (scores.margins(leading) - 2 * scores.drift[:, :1] - lost).scatter(1, leading[:, None], 1.0)
        return leading.where((leads > 0).all(1), -1)


class Block:
    """Some samples, and what is known of them. Each stage yields after a batch, and may be left out."""

    radii: Radii
    attack: Attack

    def __init__(self, certifier: Certifier, x: Tensor, y: Tensor, radius: float) -> None:
        self.certifier, self.x, self.y, self.asked = certifier, x, y, radius
        self.radius = float_above(times(radius, certifier.runtime.scale))
        self.blamed: list[Node | None] = []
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
        self.notices, self.predictions = (
            [_NO_RUNTIME] * (own is None),
            runtime.emulate(self.x) if own is None else own,
        )
        self.correct, parts, x = (
            self.predictions == self.y,
            [],
            self.x / runtime.units if runtime.units.dim() else self.x,
        )
        if is_late():
            return
        for some, labels in zip(x.split(certifier.batch), self.y.split(certifier.batch), strict=True):
            scores = certifier.classifier.scores(some)
            by_rival, blamed = certifier.margins.radii(some, scores, labels, self.radius)
            parts.append((scores, by_rival))
            self.blamed += blamed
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

    def _local(self, most_work: float) -> LocalSearch | None:
        """Beside the dual, lines are worth much work only where the layers' norms overstate the network."""
        certifier, flips = self.certifier, self.attack.distance
        shares = (self.attack.exact_radii.amin(1) / flips)[self.correct & flips.isfinite()]
        is_loose = not certifier.rounds or not len(shares) or shares.median() < budget.LOOSE_RADII
        local = certifier.local
        return local if local and (is_loose or local.cost <= most_work) else None

    def by_lines(self) -> Iterator[None]:
        if len(samples := self.undecided) and (local := self._local(budget.LINES_WORK)):
            for some in samples.split(local.between_reports):
                self.tried[some] = self.radius
                self.losses[some] = local.attempt(self.radii, some, self.tried[some])
                yield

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
        if local := self._local(budget.WIDENING_LINES_WORK):
            local.widen(self.radii, ceiling, self.tried, self.losses, count)
            yield

    def outcome(self, witnesses: bool) -> Outcome:
        correct, runtime, notices = (
            self.correct,
            self.certifier.runtime,
            self.notices + [_CUT_SHORT] * deadline.has_passed(),
        )
        proved, flips, points = torch.zeros_like(self.tried), torch.full_like(self.tried, math.inf), self.x
        if self.blamed:
            proved, flips, points = self.radii.proved, self.attack.distance, self.attack.nearest.points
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
            proved, flips = (
                lower.clamp(min=self.asked).where(proved >= self.radius, lower),
                flips / runtime.scale,
            )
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
