"""Finds the way in which a module takes the data: its shapes, and which whole numbers are tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.free_inputs import free_notice
from lipcheck.formats.model import Request
from lipcheck.formats.pytorch.inputs import Input, exported_shapes, working_tensor
from lipcheck.formats.pytorch.invocation import Invocation, from_examples, from_shapes
from lipcheck.formats.pytorch.parts import path_of
from lipcheck.formats.pytorch.state import preserved, switch_to_eval
from lipcheck.graph import Shape
from lipcheck.options.data.dataset import Dataset
from lipcheck.profiling.feeding import Feed, feed_for
from lipcheck.profiling.modules import Harness, Lookup, ModuleSubject
from lipcheck.profiling.trace import Stacks, Trace, as_rows
from lipcheck.report import IN_TRAINING

NOTHING_VARIES = (
    "No output of the model depends on a real input or an embedding through autograd, so there is no slope. "
    "If it ends in a choice, such as an argmax, stop before that with --until."
)


def module_subject(
    harness: Harness, data: Dataset, request: Request, until: str | None
) -> tuple[ModuleSubject, Feed, Trace]:
    """With its run on the first sample. Samples that only the part of `--module` takes go straight to it."""
    root = harness.root
    part = None if request.module is None else path_of(root, request.module)
    until = (
        path_of(root, until) if until and until in dict(root.named_modules(remove_duplicate=False)) else until
    )
    modes = {each: each.training for each in root.modules() if hasattr(each, "training")}
    switch_to_eval(root)
    try:
        subject, feed, trace = _first_that_runs(harness, root, data, request, part, until)
    except (ModelError, UsageError) as misfit:
        if part is None:
            raise
        try:
            return _first_that_runs(harness, root.get_submodule(part), data, Request(), None, until)
        except (ModelError, UsageError):
            raise misfit from None
    if part:
        subject.assumptions.append(f"The slopes of '{part}' are at what the model gives it for each sample.")
    if any(modes.values()) and _differs_in(modes, subject, feed(0, 1), trace):
        subject.assumptions.append(IN_TRAINING)
    return subject, feed, trace


def _first_that_runs(
    harness: Harness, target: nn.Module, data: Dataset, request: Request, part: str | None, until: str | None
) -> tuple[ModuleSubject, Feed, Trace]:
    faults: list[ModelError | UsageError] = []
    for call in _calls(target, data, request):
        feed = feed_for(data, {each.name: each.shape for each in call.inputs if each.role != "held"})
        sample = feed(0, 1)
        for typed in _typings(call, sample, working_tensor(harness.root), request.example_inputs is not None):
            subject = ModuleSubject(harness, typed, part, until)
            try:
                return subject, feed, _tried(subject, sample)
            except ModelError as fault:
                faults.append(fault)
    # A reading that ran says more than one that did not.
    if ran := [each for each in faults if each.__cause__ is None]:
        raise ran[0]
    raise ModelError(f"{faults[0]} {data.advice}, or give --input-shape.") from faults[0]


def _calls(module: nn.Module, data: Dataset, request: Request) -> Iterator[Invocation]:
    if request.example_inputs is not None:
        yield from from_examples(module, request.example_inputs, request.fix)
        return
    told = tuple(request.input_shapes or exported_shapes(module))
    if list(data.arrays) != ["x"]:
        own = [(key, (1, *data.sample_shape(key))) for key in data.arrays if key not in dict(told)]
        yield from from_shapes(module, told if None in dict(told) else (*told, *own), request.fix)
    elif dict(told).keys() - dict(request.fix).keys():
        yield from from_shapes(module, told, request.fix)
    else:
        for shape in _readings(data.sample_shape("x")):
            yield from from_shapes(module, ((None, shape), *told), request.fix)


def _readings(shape: Shape) -> list[Shape]:
    """As stored; flat, for a dense model; and a grey image with its channel."""
    return list(
        dict.fromkeys([(1, *(shape or (1,))), (1, math.prod(shape)), *[(1, 1, *shape)] * (len(shape) == 2)])
    )


def _typings(call: Invocation, sample: Stacks, like: Tensor, is_typed: bool) -> Iterator[Invocation]:
    """Whole numbers may be tokens, masks or plain values, and a table does not tell."""

    def typed(each: Input, reading: str) -> Input:
        given = each.tensor if is_typed or each.role == "held" else sample[each.name][0]
        is_whole = not given.is_floating_point() and given.dtype != torch.uint8
        if each.role == "held" or reading == "stored":
            dtype = given.dtype if is_whole else like.dtype
        else:
            dtype = torch.long if reading == "whole" and given.long().to(given).equal(given) else like.dtype
        return replace(each, given=given.to(like.device, dtype).reshape(each.shape))

    readings = [
        tuple(typed(each, reading) for each in call.inputs) for reading in ("stored", "real", "whole")
    ]
    for inputs in {tuple(each.tensor.dtype for each in inputs): inputs for inputs in readings}.values():
        yield replace(call, inputs=inputs)


def _tried(subject: ModuleSubject, sample: Stacks) -> Trace:
    state = torch.get_rng_state()
    trace = _run_somehow(subject, sample)
    free = [each for each in subject.call.inputs if each.role != "held"]
    subject.is_random = not state.equal(torch.get_rng_state())
    tokens = _find_embeddings(subject, sample, free) if subject.lookups else set()
    again = Trace.of(subject, sample)
    trace = Trace.of(subject, sample) if tokens or subject.is_random else trace
    if not again.is_connected:
        raise ModelError(NOTHING_VARIES)
    if not _is_same(trace, again):
        raise ModelError(
            "The model gives other outputs when it is called again, so it keeps a state, and has no one "
            "slope at a sample. Pass the state as an input, or choose a part with --module or --until."
        )
    if subject.is_random:
        subject.assumptions.append("The model draws random numbers. Every sample gets the same ones.")
    if tokens and not subject.part:
        names = dict.fromkeys(subject.lookups[turn][0] for turn in subject.embeddings)
        subject.assumptions += [
            f"Tokens are integers, so the slopes are from the embeddings that '{name}' gives."
            for name in names
        ]
        subject.notices += [free_notice(each.name) for each in free if not each.is_whole]
    subject.assumptions += [
        f"The input '{each.name}' has whole numbers, and is held at each sample's own."
        for each in free
        if each.is_whole and each.name not in tokens
    ]
    return again


def _run_somehow(subject: ModuleSubject, sample: Stacks) -> Trace:
    """Code that was not written for autograd may not run with its paths reattached."""
    try:
        return Trace.of(subject, sample)
    except ModelError:
        if not subject.mode.detaches:
            raise
    subject.reattaches = False
    return Trace.of(subject, sample)


def _is_same(first: Trace, second: Trace) -> bool:
    if first.shapes[1] != second.shapes[1]:
        return False
    a, b = (as_rows(each.outputs).nan_to_num(0.0, 0.0, 0.0) for each in (first, second))
    return bool((a - b).norm() <= 1e-5 * a.norm())


def _differs_in(
    modes: Mapping[nn.Module, bool], subject: ModuleSubject, sample: Stacks, trace: Trace
) -> bool:
    with preserved(subject.harness.root), suppress(ModelError):  # BatchNorm takes no lone sample in training.
        for buffer in subject.harness.root.buffers():
            buffer.data = buffer.data.clone()
        for module, training in modes.items():
            module.training = training
        return not _is_same(trace, Trace.of(subject, sample))
    return True


def _find_embeddings(subject: ModuleSubject, sample: Stacks, free: list[Input]) -> set[str]:
    """Tells the subject which lookups follow the inputs of whole numbers, and gives the inputs that some do.

    Other tokens are tried for each input in turn: zeros, and random ones no larger than the sample's.
    """
    runs, tokens = [subject.lookups], set()
    generator = torch.Generator().manual_seed(0)
    for each in (each for each in free if each.is_whole):
        given = sample[each.name]
        drawn = torch.randint(max(2, int(given.max()) + 1), given.shape, generator=generator).to(given)
        for other in (0 * given, drawn, torch.ones_like(given)):
            with suppress(ModelError):
                if not other.equal(given):
                    Trace.of(subject, {**sample, each.name: other})
                    runs += [subject.lookups] * (len(subject.lookups) == len(runs[0]))
                    tokens |= {each.name} if not all(map(_is_alike, runs[0], subject.lookups)) else set()
    moving = [
        turn for turn, first in enumerate(runs[0]) if not all(_is_alike(first, run[turn]) for run in runs)
    ]
    subject.embeddings = {
        turn: next(other for other in moving if all(_is_alike(run[turn], run[other]) for run in runs))
        for turn in moving
    }
    return tokens


def _is_alike(first: Lookup, second: Lookup) -> bool:
    same_table = first[2] is second[2] or (first[2].shape == second[2].shape and first[2].equal(second[2]))
    return same_table and first[1].flatten().equal(second[1].flatten())
