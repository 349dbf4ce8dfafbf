"""Records one call of a module, translates it, and compares the graph with further runs of the module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from lipcheck.formats.free_inputs import free_notice, require_masks_in_range
from lipcheck.formats.pytorch.folded import folded_layers
from lipcheck.formats.pytorch.gradients import Gradients, WantsGradients
from lipcheck.formats.pytorch.inputs import InputMismatch, argument_names
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.passes import Nesting, Passes, Unrepeatable, passes_of
from lipcheck.formats.pytorch.recorder import WantsTokens
from lipcheck.formats.pytorch.stored import stored_layers
from lipcheck.formats.pytorch.tape import Alias, Call, Escape, Slot, Tape
from lipcheck.formats.pytorch.translate import TapeTranslation
from lipcheck.formats.verify import verify
from lipcheck.graph import Box, Graph, StoredLayer, Value
from lipcheck.graph.constants import constants_of

_T = TypeVar("_T")


@dataclass(frozen=True)
class ModuleGraph:
    graph: Graph
    ran: frozenset[str]
    """The submodules that the input reached."""
    used: set[str]
    """The keys of the stored tensors in use."""
    notices: tuple[str, ...]
    escaped: bool
    """Whether the input left torch, so that it may decide what runs."""
    call: Invocation


def settled(calls: Iterable[Invocation], attempt: Callable[[Invocation], _T]) -> _T:
    """The attempt on the first call that the model takes, once its tokens and its use of autograd show."""
    misfits = []
    for call in calls:
        while True:
            try:
                return attempt(call)
            except WantsTokens as wanted:
                call = call.with_tokens(wanted.place)
            except WantsGradients:
                call = replace(call, gradients=Gradients.OWN)
            except InputMismatch as misfit:
                if not (following := call.gradients and call.gradients.following):
                    misfits.append(misfit)
                    break
                call = replace(call, gradients=following)
    raise misfits[0]


def read(
    module: nn.Module, call: Invocation, input_range: Box | None = None, nesting: Nesting | None = None
) -> ModuleGraph:
    with passes_of(module, read_nested, nesting) as passes:
        return checked(passes, call, passes.first(call), input_range)


def read_nested(left: list[Tensor], module: nn.Module, examples: Sequence[Tensor]) -> Graph:
    """The graph of a part of an implicit layer."""
    return settled(
        [nested_call(module, examples)], lambda call: read(module, call, None, Nesting(left))
    ).graph


def nested_call(module: nn.Module, examples: Sequence[Tensor]) -> Invocation:
    generator = torch.Generator().manual_seed(0)
    fresh = [torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x) for x in examples]
    tensors = dict(zip(argument_names(module, len(fresh)), fresh, strict=False))
    return Invocation.of(module, fresh, {}, tensors)


def checked(passes: Passes, call: Invocation, tape: Tape, input_range: Box | None) -> ModuleGraph:
    """A pass that differs puts an escape on the tape. What comes before that is then compared again."""
    ran, unchecked = frozenset(passes.ran), None
    while unchecked is None:
        translation = TapeTranslation(tape, passes.module, passes.path)
        with suppress(Unrepeatable):
            unchecked = _compare(passes, call, tape, translation, input_range)
    graph = translation.graph
    if call.holds:
        held = folded_layers(passes.folded, passes.module, passes.path)
        graph = replace(graph, unplaced=graph.unplaced + held)
    if tape.escaped:
        graph = replace(graph, unplaced=graph.unplaced + _missing(graph, passes))
    has_tokens = any(each.role == "tokens" for each in call.inputs)
    settings = [each for each in call.inputs if each.role == "real" and (each.is_whole or has_tokens)]
    if has_tokens:
        require_masks_in_range([each.name for each in settings], input_range)
    notices = (*(free_notice(each.name) for each in settings), *_sampling_notices(tape))
    called = (call.gradients.assumption,) if call.gradients else ()
    graph = replace(graph, assumptions=graph.assumptions + call.assumptions + called + unchecked)
    return ModuleGraph(graph, ran, passes.keys_in(tape), notices, tape.escaped, call)


def _compare(
    passes: Passes, call: Invocation, tape: Tape, translation: TapeTranslation, input_range: Box | None
) -> tuple[str, ...]:
    """Every value is compared, as any of them can be where `--until` ends."""
    if tape.steps and isinstance(tape.steps[0], Escape):
        return ()
    graph, generator = translation.whole, torch.Generator().manual_seed(0)
    inner = {value: slot for slot, value in translation.values.items() if value in graph.producers}
    inputs = {translation.values[tape.inputs[each.name]]: each for each in call.inputs if each.role == "real"}

    def admissible(value: Value, x: Tensor) -> Tensor:
        return inputs[value].nearest(x) if value in inputs else x

    def original(*samples: Tensor) -> list[Tensor | None]:
        drawn = dict(zip(graph.inputs, samples, strict=True))
        real = {each.name: drawn[value] for value, each in inputs.items()}
        tensors = [each.varied(real.get(each.name), generator) for each in call.inputs]
        outputs, digests = passes.again(tape, call, tensors, translation.embeddings(samples))
        ends = [None] * len(graph.outputs) if tape.escaped else outputs
        return [*ends, *(digests.get(slot) for slot in inner.values())]

    unchecked = verify(
        graph,
        original,
        dtype=_coarsest(tape),
        admissible=admissible,
        input_range=input_range,
        inner=list(inner),
    )
    return () if tape.escaped else unchecked


def _sampling_notices(tape: Tape) -> tuple[str, ...]:
    """For a model that draws random numbers, as a policy does for its action."""
    random: set[Slot] = set()
    for step in tape.steps:
        if (isinstance(step, Call) and step.random) or not random.isdisjoint(step.operands):
            random.update(step.results)
    outputs = {
        name.removeprefix("output."): slot for name, slot in tape.outputs.items() if isinstance(slot, Slot)
    }
    sampled = [name for name, slot in outputs.items() if slot in random]
    steady = [name for name in outputs if name not in sampled]
    if not sampled or tape.escaped:
        return ()
    ends = [step for step in tape.steps if isinstance(step, Alias) and random.isdisjoint(step.ends)]
    shape = outputs[sampled[0]].shape
    steady += [step.place.name for step in ends if [slot.shape for slot in step.ends] == [shape]][-2:]
    advice = f" For what is deterministic, give {' or '.join(f'--until {name}' for name in steady)}."
    return (f"The output '{sampled[0]}' is sampled, so it has no constant.{advice * bool(steady)}",)


def _missing(graph: Graph, passes: Passes) -> tuple[StoredLayer, ...]:
    """The layers on a branch that was not taken, or behind a value that came back from outside torch."""
    seen = {const.source for node in graph.nodes for _, const in constants_of(node.op)}
    seen.update(*(layer.sources for layer in graph.unplaced))
    layers = stored_layers(passes.module, passes.path)
    return tuple(layer for layer in layers if (layer.sources or (layer.name,))[0] not in seen)


def _coarsest(tape: Tape) -> torch.dtype:
    slots = [*tape.inputs.values(), *(slot for step in tape.steps for slot in step.results)]
    used = {slot.dtype for slot in slots if slot.dtype.is_floating_point} or {torch.float32}
    return max(used, key=lambda each: torch.finfo(each).eps)
