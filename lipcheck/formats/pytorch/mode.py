"""Tells whether a live module, in the mode that it is in, does anything else than in eval mode."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.formats.pytorch.ends import pruned
from lipcheck.formats.pytorch.gradients import WantsGradients
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.passes import passes_of
from lipcheck.formats.pytorch.reading import read_nested
from lipcheck.formats.pytorch.stored import stored_layers
from lipcheck.formats.pytorch.tape import Call, Escape, Tape, TapeStep, same_tensor


def differs_in_training(module: nn.Module, call: Invocation | None) -> bool:
    """By the steps, constants and results of one call. Without a call, by the weights that it would use."""
    if not any(getattr(part, "training", False) for part in module.modules()):
        return False
    try:
        (tape, results), (other, others) = (_observed(module, call, as_it_is) for as_it_is in (False, True))
    except (ModelError, WantsGradients):  # In training: BatchNorm on a lone sample, or a gradient penalty.
        return True
    return (
        tape.compared(other)[0] is not None
        or _escapes(tape) != _escapes(other)
        or len(results) != len(others)
        or not all(map(same_tensor, results, others))
    )


def _observed(module: nn.Module, call: Invocation | None, as_it_is: bool) -> tuple[Tape, list[Tensor]]:
    with passes_of(module, read_nested, as_it_is=as_it_is) as passes:
        if call is None:
            return Tape(), [layer.read().clone() for layer in stored_layers(module) if not layer.obstacle]
        tape, results = passes.taped(call)
        tape = pruned(tape)
        return replace(tape, steps=list(map(_without_idle_switch, tape.steps))), [y.clone() for y in results]


def _escapes(tape: Tape) -> list[str]:
    return [step.label for step in tape.steps if isinstance(step, Escape)]


def _without_idle_switch(step: TapeStep) -> TapeStep:
    """Dropout and recurrent layers are told the mode, which only matters if they draw random numbers."""
    if isinstance(step, Call) and not step.random and "train" in step.arguments:
        return replace(step, arguments=step.arguments | {"train": False})
    return step
