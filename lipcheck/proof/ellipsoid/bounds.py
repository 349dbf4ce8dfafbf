"""The ellipsoid's bounds: the best that any of a few attempts proves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from decimal import Decimal
from functools import cache, reduce

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph.box import TINY
from lipcheck.graph.choices import Choices, Unproved, entry
from lipcheck.proof.ellipsoid.check import check_plan
from lipcheck.proof.ellipsoid.interpreter import Block
from lipcheck.proof.ellipsoid.planner import Capacity, plan_for
from lipcheck.proof.ellipsoid.sectors import SectorGraph
from lipcheck.proof.ellipsoid.steps import Plan
from lipcheck.proof.layerwise import Layerwise
from lipcheck.rounding import error_of, float_above, root


@dataclass(frozen=True, eq=False)
class Attempt:
    """Asks for the `limits` of a plan, in the order of their fields. No answer ends the attempts."""

    number: int
    layerwise: Layerwise
    plan_within: Callable[[Capacity], Plan | None]
    any_size: bool
    tuned: bool
    """Whether a long search is wanted here, if at all."""
    known: Decimal | None
    """The best bound of other methods, or None when directions are bounded."""


def ellipsoid_bound(
    layerwise: Layerwise, choices: Choices, known: Decimal, *, tuned: bool = False, any_size: bool = False
) -> Decimal | None:
    """For a graph in which every node has l2 gains."""
    blocks = _proved(layerwise, choices, tuned, known, None, any_size)
    return min((root(block.peak) for block in blocks), default=None)


def direction_bounds(
    layerwise: Layerwise, directions: Tensor, choices: Choices, *, tuned: bool
) -> Tensor | None:
    """For each row d, a bound on the Lipschitz constant of d . f, with the outputs laid end to end."""
    if not directions.any():
        return None
    blocks = [*_proved(layerwise, choices.at("ellipsoid"), False, None, directions)]
    blocks += _proved(layerwise, choices.at("tuned"), True, None, directions) if tuned else ()
    return reduce(torch.minimum, map(_roots, blocks)) if blocks else None


def _roots(block: Block) -> Tensor:
    return block.tensor.cpu().sqrt() * (float_above(root(block.scale)) * (1 + error_of(3))) + TINY


def _proved(
    layerwise: Layerwise,
    choices: Choices,
    tuned: bool,
    known: Decimal | None,
    directions: Tensor | None,
    any_size: bool = False,
) -> Iterator[Block]:
    sectors = cache(lambda: SectorGraph(layerwise, choices.at("explicit")))
    plan_within = cache(lambda limits: plan_for(sectors(), limits, directions))
    for number in range(budget.ELLIPSOID_ATTEMPTS):
        if not (
            answer := choices.at(number).ask(Attempt(number, layerwise, plan_within, any_size, tuned, known))
        ):
            return
        with suppress(Unproved):
            limits = Capacity(*entry(answer, "limits", (4,), torch.int64).clamp(min=0).tolist())
            fits = all(map(operator.le, astuple(limits), budget.ELLIPSOID_WIDEST))
            plan = (
                plan_within(limits)
                if fits and limits.resolution in (budget.ELLIPSOID_RESOLUTIONS if any_size else [0])
                else None
            )
            if plan and plan.total_work <= budget.ELLIPSOID_MOST_WORK:
                yield check_plan(plan, choices.at(number))
