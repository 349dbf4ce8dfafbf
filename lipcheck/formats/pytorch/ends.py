"""Where a module ends: at all that it returns, and at whatever else it computes that the model uses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lipcheck.formats.pytorch.schemas import schema_of
from lipcheck.formats.pytorch.tape import Alias, Call, Escape, Gather, Lookup, Slot, Tape, TapeStep


def pruned(tape: Tape) -> Tape:
    """Without the steps that lead to no output, no escape and no end of a module that the model uses.

    It also fills in `Alias.leaks`.
    """
    outputs = [slot for slot in tape.outputs.values() if isinstance(slot, Slot)]
    steps, needed = _leading_to(tape.steps, outputs)
    _find_leaks(tape.steps, steps, outputs)
    used = {
        alias.place.name
        for index, alias in enumerate(tape.steps)
        if isinstance(alias, Alias)
        and not (needed.isdisjoint(alias.ends) and steps.isdisjoint(tape.steps[alias.start : index]))
    }
    aliases = [step for step in tape.steps if isinstance(step, Alias) and step.place.name in used]
    steps, _ = _leading_to(tape.steps, outputs + [slot for alias in aliases for slot in alias.ends])
    steps.update(aliases)
    return Tape(tape.inputs, [step for step in tape.steps if step in steps], tape.outputs)


def _leading_to(steps: Sequence[TapeStep], ends: Sequence[Slot]) -> tuple[set[TapeStep], set[Slot]]:
    kept, needed = set[TapeStep](), set(ends)
    for step in reversed(steps):
        if isinstance(step, Escape | Lookup) or not needed.isdisjoint(step.results):
            needed.update(step.operands)
            kept.add(step)
    return kept, needed


def _find_leaks(steps: Sequence[TapeStep], alive: set[TapeStep], outputs: Sequence[Slot]) -> None:
    """A module can hand a value on through an attribute, a hook, or an edit of its argument."""
    last_read = {slot: index for index, step in enumerate(steps) if step in alive for slot in step.operands}
    last_read |= dict.fromkeys(outputs, len(steps))
    # When each slot's numbers were computed, and the slots that it is a mere rearrangement of.
    made: dict[Slot, int] = {}
    bases: dict[Slot, frozenset[Slot]] = {}

    def bases_of(slots: Sequence[Slot]) -> frozenset[Slot]:
        return frozenset[Slot]().union(*(bases.get(slot, [slot]) for slot in slots))

    for index, step in enumerate(steps):
        is_view = isinstance(step, Gather) or (isinstance(step, Call) and schema_of(step.operator).is_view)
        operands = step.operands if is_view else []
        for slot in step.results:
            made[slot] = max((made.get(each, -1) for each in operands), default=index)
            if operands and math.prod(slot.shape) == sum(math.prod(each.shape) for each in operands):
                bases[slot] = bases_of(operands)
        if isinstance(step, Alias):
            covered, step.leaks[:] = set(bases_of(step.operands)), []
            for slot in (slot for inner in steps[step.start : index] for slot in inner.results):
                is_read = last_read.get(slot, -1) > index and made[slot] >= step.start and not slot.tokens
                if is_read and not covered.issuperset(bases_of([slot])):
                    covered.update(bases_of([slot]))
                    step.leaks.append(slot)
