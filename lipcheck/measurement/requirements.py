"""Decides limits on slopes and outputs, and properties. Only a replay gives a pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from lipcheck import deadline, interrupts
from lipcheck.errors import SettingError
from lipcheck.formats.model import Model
from lipcheck.formats.native import native_run
from lipcheck.graph import Answer, Box, Choices, Graph, NoBound, split_inputs
from lipcheck.measurement.problem import (
    graph_of,
    input_scales,
    input_units,
    known_graph,
    needs_graph,
    output_units,
    problem_of,
)
from lipcheck.ops import Activation
from lipcheck.ops.implicit.patience import briefly
from lipcheck.ops.shifted import Shifted
from lipcheck.options.arrays import shapes_of
from lipcheck.options.ranges import require_declared
from lipcheck.options.settings import Settings
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.defined import in_the_way
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.questions.cases import Cases
from lipcheck.proof.questions.gains import SlopeSplits, slope_bounds
from lipcheck.proof.questions.outputs import CaseSplits, depth_bounds
from lipcheck.proof.replay import bound_layers, gains_in, upper_bound
from lipcheck.report import OutputRanges
from lipcheck.requirements import Decision, Requirement, Violation
from lipcheck.search.pilot import Pilot
from lipcheck.search.proposer import led
from lipcheck.search.questions.cases import case_tree
from lipcheck.search.questions.entries import slope_tree
from lipcheck.search.questions.limits import Confirm, Gap, Limits
from lipcheck.search.violations import UNCONFIRMED, Original

if TYPE_CHECKING:
    from lipcheck.formats.vnnlib import Property

MOST_SLOPES = 2**22
_BELOW_ZERO = -math.ulp(0.0)


@dataclass(frozen=True)
class Decided:
    decisions: tuple[Decision, ...]
    of_property: Decision | None
    answers: Mapping[str, Answer]
    """Their part of the certificate."""
    interrupted: bool


def require_few_slopes(graph: Graph) -> None:
    entries = math.prod(sum(value.size for value in end) for end in (graph.inputs, graph.outputs))
    if entries > MOST_SLOPES:
        raise SettingError(
            f"Limits on slopes need at most {MOST_SLOPES:,} inputs times outputs, and the model has "
            f"{entries:,}. Hold inputs with --fix, or choose outputs with --until.",
            "slope_range",
        )


def require_fitting(model: Model, settings: Settings, prop: Property) -> None:
    if (graph := graph_of(model, settings)) is None:
        raise needs_graph("property")
    for what, count, values in (
        ("inputs", prop.lo.shape[1], graph.inputs),
        ("outputs", prop.outputs, graph.outputs),
    ):
        if count != (size := sum(value.size for value in values)):
            raise SettingError(
                f"The property has {count:,} {what}, and the model has {size:,}, in the shape "
                f"{shapes_of(values)}. Give the property that belongs to this model.",
                "property",
            )
    require_declared(prop.declared, graph, "property")


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@briefly()
def decide_requirements(
    model: Model,
    settings: Settings,
    requirements: Sequence[Requirement],
    prop: Property | None,
    *,
    replaying: Certificate | None = None,
) -> Decided:
    """With a certificate, nothing is searched for."""
    interrupts.raise_if_pending()
    run, decisions = _Run(model, settings, replaying), dict[Requirement, Decision]()
    distinct = list(dict.fromkeys(requirements))
    kinds = [
        (decide, own)
        for decide, is_slope in ((run.outputs, False), (run.slopes, True))
        if (own := [each for each in distinct if (each.input is not None) == is_slope])
    ]
    for done, (decide, own) in enumerate(kinds):
        with deadline.share(1 / (len(kinds) + bool(prop) - done)):
            decisions |= zip(own, decide(own), strict=True)
    of_property = run.of_property(prop) if prop else None
    if run.interrupted:
        interrupts.heed()
    return Decided(tuple(decisions[each] for each in requirements), of_property, run.answers, run.interrupted)


def output_ranges(
    model: Model, settings: Settings, replaying: Certificate | None
) -> tuple[OutputRanges | None, Decided]:
    """For `gains` on a region. With a gap, the two ends share that much of its size or range."""
    run = _Run(model, settings, replaying)
    cases = run.ends

    def tree(asked: CaseSplits, pilot: Pilot) -> Answer:
        if not settings.gap:
            return {}
        known = led(lambda: asked.known)
        aims = _OutputGap(known, torch.full_like(known, -math.inf), settings.gap)
        return case_tree(asked, pilot, aims, torch.arange(len(cases)), for_figures=True)

    try:
        least, most = run.depths(run.plain, cases, run.choices("output gains", run.plain, tree)).view(-1, 2).T
        found = OutputRanges(min=tuple((0.0 - least).tolist()), max=tuple((most + 0.0).tolist()))
    except NoBound:
        found = None
    return found, Decided((), None, run.answers, run.interrupted)


class _OutputGap(Gap):
    @property
    def sizes(self) -> Tensor:
        ends = self.seen.view(-1, 2)
        return ends.amax(1).minimum(ends.sum(1)).repeat_interleave(2) / 2


class _Run:
    def __init__(self, model: Model, settings: Settings, replaying: Certificate | None) -> None:
        self.model, self.settings, self.replaying = model, settings, replaying
        self.graph, self.pilots = known_graph(model, settings), list[Pilot]()
        self.width = sum(value.size for value in self.graph.outputs)
        self.native = cache(partial(native_run, model, self.graph, settings.until))

    @property
    def answers(self) -> dict[str, Answer]:
        for pilot in self.pilots:
            pilot.gather()
        return {path: answer for pilot in self.pilots for path, answer in pilot.answers.items()}

    @property
    def interrupted(self) -> bool:
        return any(pilot.notes.get("interrupted") for pilot in self.pilots)

    @cached_property
    def plain(self) -> Problem:
        """In the model's own units."""
        return problem_of(self.model, replace(self.settings, input_scale=None, output_scale=None))

    @cached_property
    def ends(self) -> Cases:
        return Cases.of_ends(self.plain.box.lo, self.plain.box.hi, self.width)

    def choices(self, place: str, problem: Problem, tree: Callable[..., Answer]) -> Choices:
        if self.replaying:
            return self.replaying.choices(self.settings.device).at(place)
        effort = replace(self.settings.effort(observe=False), gap=None, gains=False)
        self.pilots.append(pilot := Pilot(problem, effort))

        def answer(path: str, question: object) -> Answer:
            if not isinstance(question, SlopeSplits | CaseSplits):
                return pilot(path, question)
            pilot.answers[path] = {} if self.interrupted else tree(question, pilot)
            return pilot.answers[path]

        return Choices(answer, effort.device, place)

    def depths(self, problem: Problem, cases: Cases, choices: Choices) -> Tensor:
        """The step that marks a missing bias may lie past the cut of `until`. Raises NoBound."""
        nodes = self.model.graph.nodes if self.model.graph else ()
        if any(isinstance(node.op, Activation) and isinstance(node.op.curve, Shifted) for node in nodes):
            raise NoBound("unsupported", "the file lacks biases")
        if self.model.request.arch == "chain":
            raise NoBound("unsupported", "a chain's steps are not known")
        return depth_bounds(problem, cases, choices)

    def original(self, problem: Problem, run: Callable[[Tensor], Tensor]) -> Original:
        return Original(problem, lambda *given: self.native().rounded(*given), run)

    def function(self, x: Tensor) -> Tensor:
        """What the limits are about, by the model itself."""
        share = self.settings.minus_identity
        return self.native()(x) - share * x if share else self.native()(x)

    def outputs(self, requirements: Sequence[Requirement]) -> list[Decision]:
        cases, original = self.ends, self.original(self.plain, self.function)

        def confirm(place: int, limit: float, x: Tensor) -> Violation | None:
            found = original.in_case(x[None], cases[torch.tensor([place])], limit, is_strict=True)
            return found and replace(found, value=found.outputs[0][place // 2])

        places = [(2 * each.output, 2 * each.output + 1) for each in requirements]
        limits = _limits(len(cases), requirements, places, confirm)
        choices = self.choices("outputs", self.plain, partial(_decisive_tree, limits, True))
        return _decisions(partial(self.depths, self.plain, cases, choices), requirements, places, limits)

    def slopes(self, requirements: Sequence[Requirement]) -> list[Decision]:
        problem, original = problem_of(self.model, self.settings), self.original(self.plain, self.function)
        inputs = len(problem.box.lo)
        entries = inputs * self.width
        steps, sizes = input_units(self.graph, self.settings), output_units(self.graph, self.settings)
        scales = input_scales(self.graph, self.settings)

        def confirm(place: int, limit: float, x: Tensor) -> Violation | None:
            (output, axis), sign = divmod(place % entries, inputs), 1 if place >= entries else -1
            unit = (sizes[output] / scales[axis]).item()
            if (found := original.on_slope(x * steps, output, axis, sign, limit * unit)) is None:
                return None
            rise, run = (
                ends[1][k] - ends[0][k] for ends, k in ((found.outputs, output), (found.inputs, axis))
            )
            return replace(found, value=rise / run / unit)

        places = [(k := each.output * inputs + (each.input or 0), k + entries) for each in requirements]
        limits = _limits(2 * entries, requirements, places, confirm)
        tree = partial(slope_tree, limits=limits)
        choices = self.choices("slopes", problem, tree)

        def bounds() -> Tensor:
            layerwise = bound_layers(problem, choices)
            gains, obstacles = gains_in(layerwise, problem.norm)
            for node, why in obstacles.items():
                unknown = torch.full((2, self.width, inputs), math.inf, dtype=torch.float64)
                choices.at("tree").ask(SlopeSplits(problem, partial(_raise, why), unknown))
                raise in_the_way(node, why)
            known = upper_bound(
                problem, layerwise, gains, choices, tuned=self.settings.tight or bool(self.replaying)
            ).bound
            return slope_bounds(problem, layerwise, known, choices.at("tree")).flatten()

        return _decisions(bounds, requirements, places, limits)

    def of_property(self, prop: Property) -> Decision:
        graph = self.graph
        cases = Cases(prop.lo, prop.hi, prop.index, prop.weights, prop.constants, prop.is_strict)
        reads_inputs = bool((prop.index >= self.width).any())
        hull = zip(*(split_inputs(graph, end) for end in (prop.lo.amin(0), prop.hi.amax(0))), strict=True)
        region = Region({value: Box(*ends) for value, ends in zip(graph.inputs, hull, strict=True)})
        problem = Problem(replace(graph, outputs=(*graph.outputs, *graph.inputs * reads_inputs)), region)
        original = self.original(problem, lambda x: torch.cat([self.native()(x), x], 1))

        def confirm(place: int, limit: float, x: Tensor) -> Violation | None:
            found = original.in_case(x[None], cases[torch.tensor([place])], 0.0, is_strict=False)
            return found and replace(found, outputs=(found.outputs[0][: self.width],))

        limits = Limits(len(cases), [(case, _BELOW_ZERO, 0) for case in range(len(cases))], confirm)
        choices = self.choices("property", problem, partial(_decisive_tree, limits, False))
        try:
            holds = bool((self.depths(problem, cases, choices) < 0).all())
        except NoBound as obstacle:
            holds, limits.obstacle = False, obstacle.reason
        return _decision(holds, limits, 0)


def _raise(obstacle: NoBound, *_: object) -> NoReturn:
    raise obstacle


def _limits(
    quantities: int, requirements: Sequence[Requirement], places: Sequence[tuple[int, int]], confirm: Confirm
) -> Limits:
    """Each requirement has the place of minus its figure, and of the figure."""
    ends = [
        (place, level, owner)
        for owner, (each, pair) in enumerate(zip(requirements, places, strict=True))
        for place, level in zip(pair, (-each.lo, each.hi), strict=True)
    ]
    return Limits(quantities, ends, confirm)


def _decisive_tree(limits: Limits, for_figures: bool, asked: CaseSplits, pilot: Pilot) -> Answer:
    limits.take(led(lambda: asked.known))
    chosen = limits.is_open.nonzero()[:, 0]
    return case_tree(asked, pilot, limits, chosen, for_figures=for_figures) if len(chosen) else {}


def _decisions(
    bounds: Callable[[], Tensor],
    requirements: Sequence[Requirement],
    places: Sequence[tuple[int, int]],
    limits: Limits,
) -> list[Decision]:
    try:
        proved = bounds()
    except NoBound as obstacle:
        limits.obstacle = obstacle.reason
        return [_decision(False, limits, owner) for owner in range(len(requirements))]
    ends = [(0.0 - proved[below].item(), proved[above].item() + 0.0) for below, above in places]
    return [
        replace(_decision(each.lo <= least and most <= each.hi, limits, owner), least=least, most=most)
        for owner, (each, (least, most)) in enumerate(zip(requirements, ends, strict=True))
    ]


def _decision(holds: bool, limits: Limits, owner: int) -> Decision:
    if violation := limits.violations.get(owner):
        return Decision(verdict="violated", violation=violation)
    if holds:
        return Decision(verdict="pass")
    return Decision(
        verdict="unproved", obstacle=limits.obstacle or (UNCONFIRMED if limits.is_doubted(owner) else None)
    )
