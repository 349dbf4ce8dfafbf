"""Finds the way in which a module takes the data: its shapes, and which whole numbers are tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.model import Request
from lipcheck.formats.pytorch.inputs import Input, exported_shapes, working_tensor
from lipcheck.formats.pytorch.invocation import Invocation, from_examples, from_shapes
from lipcheck.formats.pytorch.parts import path_of
from lipcheck.formats.pytorch.state import preserved, switch_to_eval
from lipcheck.graph import Shape
from lipcheck.options.data.dataset import Dataset
from lipcheck.profiling.feeding import Feed, feed_for
from lipcheck.profiling.harness import Harness
from lipcheck.profiling.modules import ModuleSubject, with_copies_if_edited
from lipcheck.profiling.tokens import UsedAsNumbers
from lipcheck.profiling.trace import Stacks, Trace, as_rows
from lipcheck.report import IN_TRAINING

NOTHING_VARIES = (
    "No output of the model depends on a real input or an embedding through autograd, so there is no slope. "
    "If it ends in a choice, such as an argmax, stop before that with --until."
)
_ROWS = 1024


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
        make = partial(ModuleSubject, harness, part=part, until=until, masks=_masks(call, data))
        for typed in _typings(call, sample, working_tensor(harness.root), request.example_inputs is not None):
            try:
                subject, trace = _settled(make, typed, sample, _declared(call, data))
                return subject, feed, trace
            except ModelError as fault:
                faults.append(fault)
    # A reading that ran says more than one that did not.
    if ran := [each for each in faults if each.__cause__ is None]:
        raise ran[0]
    # A reading in the wrong dtype hides the true fault.
    first = min(faults, key=lambda each: "type" in str(each))
    raise ModelError(f"{first} {data.advice}, or give --input-shape.") from first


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


def _masks(call: Invocation, data: Dataset) -> set[str]:
    """Arrays of their own, of the integers 0 and 1 in every sample, beside another input."""

    def is_binary(key: str) -> bool:
        pieces = (data.read(key, start, start + _ROWS) for start in range(0, len(data), _ROWS))
        return all(((rows == 0) | (rows == 1)).all() for rows in pieces)

    free = [each for each in call.inputs if each.role != "held"]
    return set(filter(is_binary, _declared(call, data))) if len(free) > 1 else set()


def _declared(call: Invocation, data: Dataset) -> set[str]:
    """The inputs that have an array of integers to themselves."""
    names = {each.name for each in call.inputs if each.role != "held"}
    own = names if names <= data.arrays.keys() else set()
    return {name for name in own if not data.read(name, 0, 1).is_floating_point()}


def _settled(
    make: Callable[[Invocation], ModuleSubject], call: Invocation, sample: Stacks, declared: set[str]
) -> tuple[ModuleSubject, Trace]:
    """Whole numbers that the model computes with are real inputs, whether a table spells 30 or 30.0."""
    subject = make(call)

    def with_real(names: Collection[str]) -> tuple[ModuleSubject, Trace]:
        like = working_tensor(subject.harness.root)
        inputs = [replace(x, given=x.tensor.to(like)) if x.name in names else x for x in call.inputs]
        return _settled(make, replace(call, inputs=tuple(inputs)), sample, declared)

    whole = {each.name for each in subject.free if each.is_whole}
    try:
        trace = _tried(subject, sample)
    except UsedAsNumbers as error:
        with suppress(ModelError):
            if names := whole.intersection(error.names):
                return with_real(names)
        raise
    with suppress(ModelError):
        if names := (subject.numbers & whole) - declared:
            return with_real(names)
    return subject, trace


def _tried(subject: ModuleSubject, sample: Stacks) -> Trace:
    state = torch.get_rng_state()
    trace = _run_somehow(subject, sample)
    subject.is_random = not state.equal(torch.get_rng_state())
    again = Trace.of(subject, sample)
    trace = Trace.of(subject, sample) if subject.is_random else trace
    if not again.is_connected:
        raise ModelError(NOTHING_VARIES)
    if not _is_same(trace, again):
        raise ModelError(
            "The model gives other outputs when it is called again, so it keeps a state, and has no one "
            "slope at a sample. Pass the state as an input, or choose a part with --module or --until."
        )
    if subject.tape.differentiates and not (subject.reattaches and _is_as_written(subject, again)):
        raise ModelError(
            "The model takes a gradient in a way that cannot itself be differentiated. Take it with "
            "torch.autograd.grad, or choose a part without it with --module or --until."
        )
    if subject.is_random:
        subject.assumptions.append("The model draws random numbers. Every sample gets the same ones.")
    return again


def _is_as_written(subject: ModuleSubject, trace: Trace) -> bool:
    """A path that is reattached may change the gradient that the model takes, and with it the outputs."""
    subject.reattaches = False
    try:
        return _is_same(trace, trace.beside())
    finally:
        subject.reattaches = True


def _run_somehow(subject: ModuleSubject, sample: Stacks) -> Trace:
    """Code that was not written for autograd may not run with its paths reattached."""
    try:
        return with_copies_if_edited(subject, partial(Trace.of, subject, sample))
    except ModelError as error:
        if not subject.tape.detaches or isinstance(error, UsedAsNumbers):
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
