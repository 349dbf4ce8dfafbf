"""A gate's limits on slopes and outputs, and its properties: posed for one model, decided, and judged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lipcheck import deadline
from lipcheck.errors import SettingError
from lipcheck.formats import load_model
from lipcheck.formats.model import Model
from lipcheck.formats.vnnlib import Property, read_property
from lipcheck.gate import Limits
from lipcheck.gate.decisions import Judge
from lipcheck.gate.requirements import EntryLimit, on_entries
from lipcheck.graph import Answer, Box
from lipcheck.measurement.problem import known_graph, names_of, needs_graph, problem_of
from lipcheck.measurement.requirements import decide_requirements, require_few_slopes, require_fitting
from lipcheck.options.ranges import held_entries
from lipcheck.options.settings import Settings
from lipcheck.proof.certificate import Certificate
from lipcheck.report import RequirementCheck
from lipcheck.requirements import Decision, Violation

_NOT_BEGUN = Decision(verdict="unproved")


@dataclass
class Outcome:
    checks: list[RequirementCheck] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    answers: dict[str, Answer] = field(default_factory=dict)
    """For the certificate."""
    interrupted: bool = False


@dataclass(frozen=True, eq=False)
class Demands:
    model: Model
    settings: Settings
    limits: Limits
    entries: Sequence[EntryLimit] = ()
    properties: Mapping[str, Property] = field(default_factory=dict)

    @staticmethod
    def of(model: Model, settings: Settings, limits: Limits) -> Demands:
        """Raises whatever is wrong with them, and searches for nothing."""
        if not limits.has_requirements:
            return Demands(model, settings, limits)
        option = limits.ranges[0].option if limits.ranges else "property"
        if model.graph is None:
            raise needs_graph(option)
        if settings.any_size:
            raise SettingError(
                f"--{option.replace('_', '-')} is about inputs of one size, so it cannot go with --any-size. "
                "Leave one out.",
                option,
            )
        problem_of(model, settings)
        graph = known_graph(model, settings)
        if any(each.option != "output_range" for each in limits.ranges):
            require_few_slopes(graph)
        held = held_entries(settings.input_range, {value.name: value.shape for value in graph.inputs})
        entries = on_entries(limits.ranges, *names_of(graph, settings), held, limits.tolerance)
        properties = {path: read_property(Path(path).expanduser()) for path in limits.properties}
        for each in properties.values():
            require_fitting(model, settings, each)
            if model.source.format == "nnet":  # Its reader refuses a region that may be in either units.
                load_model(model, replace(model.request, input_range=Box(each.lo.amin(0), each.hi.amax(0))))
        return Demands(model, settings, limits, entries, properties)

    def decided(self, *, replaying: Certificate | None = None, interrupted: bool = False) -> Outcome:
        """The entries together, and then each property. Each leaves its unused time to the rest."""
        outcome, parts = Outcome(interrupted=interrupted), bool(self.entries) + len(self.properties)
        if not parts:
            return outcome
        names = names_of(known_graph(self.model, self.settings), self.settings)
        judge = Judge(*names, self.settings.to_options(self.model.request), self.limits.tolerance)

        def decisions(entries: Sequence[EntryLimit], prop: Property | None, left: int) -> list[Decision]:
            if outcome.interrupted:
                return [_NOT_BEGUN] * (len(entries) or 1)
            wanted = [entry.requirement for entry in entries]
            own = f"{prop.digest:.16}/" if prop else ""
            with deadline.share(1 / left):
                saved = replaying and _under(own, replaying)
                found = decide_requirements(self.model, self.settings, wanted, prop, replaying=saved)
            prefix = own * (len(self.properties) > 1)
            outcome.answers |= {prefix + path: answer for path, answer in found.answers.items()}
            outcome.interrupted = found.interrupted
            made = [found.of_property] if found.of_property else list(found.decisions)
            outcome.violations += [each.violation for each in made if each.violation]
            return made

        if self.entries:
            pairs = zip(self.entries, decisions(self.entries, None, parts), strict=True)
            outcome.checks += [judge.entry(*pair) for pair in pairs]
        for done, (path, prop) in enumerate(self.properties.items()):
            (decision,) = decisions((), prop, len(self.properties) - done)
            outcome.checks.append(judge.whole_property(path, decision))
        return outcome


def _under(prefix: str, saved: Certificate) -> Certificate:
    """Several properties would ask at the same places, so each then has its answers under its digest."""
    own = {path.removeprefix(prefix): each for path, each in saved.answers.items() if path.startswith(prefix)}
    return replace(saved, answers=own) if own else saved
