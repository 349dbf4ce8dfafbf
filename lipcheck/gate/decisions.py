"""Turns what was decided about a slope, an output or a property into a check, with its advice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lipcheck.gate.advice import tolerance_for
from lipcheck.gate.names import Names
from lipcheck.gate.requirements import EntryLimit
from lipcheck.report import Counterexample, RequirementCheck
from lipcheck.requirements import Decision, Violation

_MOST_LISTED = 256


@dataclass(frozen=True)
class Judge:
    inputs: Names
    outputs: Names
    options: Mapping[str, Any]
    """As a report has them."""
    tolerance: float = 0.0

    def entry(self, entry: EntryLimit, decision: Decision) -> RequirementCheck:
        wanted, verdict, violation = entry.requirement, decision.verdict, decision.violation
        if verdict == "pass" and not (wanted.lo <= decision.least and decision.most <= wanted.hi):
            verdict = "unproved"
        advice = {
            "violated": "The model itself breaks the limit, so no proof can pass. Retrain it, or widen the "
            "limit. If that input cannot occur, leave it out of --input-range.",
            "unproved": self._on_unproved(decision, has_region=self._has_region),
        }.get(verdict)
        if advice and (allowing := _tolerance_for(entry.limit, decision)):
            advice += (
                f" It is missed by no more than rounding can leave: --tolerance {allowing:g} allows that."
            )
        is_private = bool(self.options.get("around"))
        return RequirementCheck(
            name=entry.name,
            limit=entry.limit,
            verdict=verdict,
            min=decision.least,
            max=decision.most,
            advice=advice,
            obstacle=decision.obstacle,
            tolerance=self.tolerance,
            counterexample=self.shown(violation, [wanted.output], is_private=is_private)
            if violation
            else None,
        )

    def whole_property(self, path: str, decision: Decision) -> RequirementCheck:
        advice = {
            "violated": "An input meets all the file's assertions on the model itself, so no proof can pass.",
            "unproved": self._on_unproved(decision, has_region=True),
        }
        return RequirementCheck(
            name=f"property {path}",
            limit=None,
            verdict=decision.verdict,
            advice=advice.get(decision.verdict),
            obstacle=decision.obstacle,
            counterexample=self.shown(decision.violation) if decision.violation else None,
        )

    def shown(
        self, violation: Violation, outputs: Sequence[int] | None = None, *, is_private: bool = False
    ) -> Counterexample:
        """Reports get committed, so they hold no input that lies near a user's sample."""
        if is_private:
            return Counterexample(value=violation.value, inputs_left_out=self.inputs.count, is_private=True)
        inputs = _by_name(violation.inputs, self.inputs, None)
        return Counterexample(
            value=violation.value,
            inputs=inputs,
            outputs=_by_name(violation.outputs, self.outputs, outputs),
            inputs_left_out=self.inputs.count - len(inputs),
        )

    @property
    def _has_region(self) -> bool:
        return bool(self.options.get("input_range") or self.options.get("around"))

    def _on_unproved(self, decision: Decision, *, has_region: bool) -> str:
        region = " Give --input-range if the inputs lie in a box." * (not has_region)
        if decision.obstacle:
            return f"More time would not decide it, as {decision.obstacle.rstrip('.')}.{region}"
        longer = "a longer --timeout" if self.options.get("timeout") else "more time with --timeout SECONDS"
        return (
            f"It may hold, but the search ended with neither a proof nor a violation. Give {longer}.{region}"
        )


def _tolerance_for(limit: tuple[float, float], decision: Decision) -> float | None:
    """That with which the proved ends would pass."""
    ends = (limit[0], limit[0] - decision.least), (limit[1], decision.most - limit[1])
    needed = [tolerance_for(abs(end) + excess, abs(end)) for end, excess in ends if excess > 0]
    return max(filter(None, needed)) if needed and all(needed) else None


def _by_name(
    rows: Sequence[Sequence[float]], names: Names, places: Sequence[int] | None
) -> dict[str, tuple[float, ...]]:
    """Of too many entries, those that move most from one row to the other."""
    if places is None:
        moves = [-abs(a - b) for a, b in zip(rows[0], rows[-1], strict=True)]
        places = sorted(sorted(range(names.count), key=moves.__getitem__)[:_MOST_LISTED])
    return {names[place]: tuple(row[place] for row in rows) for place in places}
