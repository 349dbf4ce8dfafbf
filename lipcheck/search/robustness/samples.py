"""Takes all the samples through each proof and attack in turn, the cheapest first."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from lipcheck import budget, deadline
from lipcheck.progress import announce
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.round_lowering import lowered_for_balls
from lipcheck.proof.margins import GlobalMargins
from lipcheck.proof.paths import LINF
from lipcheck.proof.replay import fusions, has_l2_gains
from lipcheck.ranks import Job, rank_count, run_all
from lipcheck.search.effort import Effort
from lipcheck.search.robustness.block import Block, Outcome, Runtime
from lipcheck.search.robustness.local import LocalSearch
from lipcheck.search.robustness.rounds import RoundSearch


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
        self.effort, self.assumptions = effort, assumptions
        self.factor = budget.TIGHT_RADII if effort.tight else 1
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
        samples = sum(len(x) for x, _ in parts)
        certified = [0] * len(parts)
        grace = time.monotonic() + self.grace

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
