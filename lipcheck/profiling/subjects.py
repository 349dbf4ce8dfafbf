"""Opens a model and its data, and chooses between running its code and running its graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lipcheck.errors import ModelError
from lipcheck.formats import load_model
from lipcheck.formats.model import Model
from lipcheck.formats.pytorch.inputs import parameters_of
from lipcheck.formats.runnable import GraphModule
from lipcheck.measurement.models import ModelLike
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.data.sources import streamed
from lipcheck.options.settings import Settings
from lipcheck.profiling.agreement import CLOSE, agreement, is_linear
from lipcheck.profiling.calls import NOTHING_VARIES, module_subject
from lipcheck.profiling.feeding import Feed
from lipcheck.profiling.graphs import graph_subject
from lipcheck.profiling.harness import harnessed
from lipcheck.profiling.modules import ModuleSubject, UnknownEnd, with_copies_if_edited
from lipcheck.profiling.trace import Subject, Trace

_LEAST_AGREEMENT = 0.9


@dataclass(frozen=True, eq=False)
class Setup:
    model: Model
    data: Dataset
    subject: Subject
    feed: Feed
    first: Trace
    """Of the first sample."""


@contextmanager
def set_up(source: ModelLike, given: Any, settings: Settings) -> Iterator[Setup]:
    model = load_model(source, replace(settings.request, code_only=True))
    module = _code_of(model)
    with ExitStack() as stack:
        data = stack.enter_context(streamed(given, _input_names(model, module)))
        setup = None if module is None else _by_code(stack, model, module, data, settings)
        setup = setup or _by_graph(model, data, settings)
        try:
            with_copies_if_edited(setup.subject, partial(_require_true_gradient, setup))
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ModelError(
                f"Autograd cannot differentiate the model: {cause}. Choose a part with --module or --until."
            ) from error
        yield setup


def _code_of(model: Model) -> nn.Module | None:
    if model.source.format == "onnx":
        return None
    return None if isinstance(module := model.to_module(), GraphModule) else module


def _input_names(model: Model, module: nn.Module | None) -> list[str]:
    if module is None:
        return [*model.declared, *(value.name for value in (model.graph.inputs if model.graph else ()))]
    gathering = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    # A model of transformers takes the labels too, and then returns its loss.
    taken = [
        each
        for each in parameters_of(module)
        if each.name not in ("y", "labels") or each.default is each.empty
    ]
    return [each.name for each in taken if each.kind not in gathering]


def _by_code(
    stack: ExitStack, model: Model, module: nn.Module, data: Dataset, settings: Settings
) -> Setup | None:
    """A graph shows the layers inside TorchScript, and has names for `--until` that are no submodules."""
    is_whole = model.request.module is None
    if is_whole and any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        with suppress(ModelError):
            return _by_graph(model, data, settings)
    harness = stack.enter_context(attempt := ExitStack()).enter_context(harnessed(module, settings.device))
    try:
        return Setup(model, data, *module_subject(harness, data, model.request, settings.until))
    except UnknownEnd:
        if not is_whole:
            raise
        attempt.close()
        return None


def _by_graph(model: Model, data: Dataset, settings: Settings) -> Setup:
    request = replace(model.request, code_only=False)
    if model.graph is None or (model.tokens and not request.input_shapes):
        told = [(None if key == "x" else key, (1, *data.sample_shape(key))) for key in data.arrays]
        shapes = request.input_shapes or (() if request.example_inputs else tuple(told))
        model = load_model(model.source.path or model.to_module(), replace(request, input_shapes=shapes))
    if model.graph is None:
        raise ModelError(" ".join(("The model has no graph to run.", *model.notices)))
    subject, feed = graph_subject(model, data, settings)
    subject.assumptions += model.assumptions
    if not (first := Trace.of(subject, feed(0, 1))).is_connected:
        raise ModelError(NOTHING_VARIES)
    return Setup(model, data, subject, feed, first)


def _require_true_gradient(setup: Setup) -> None:
    """A user's own equilibrium layer detaches its solver and brings its gradient, so that is tried too."""
    subject = setup.subject
    ratio = agreement(setup.first)
    if abs(ratio - 1) > CLOSE and isinstance(subject, ModuleSubject) and subject.tape.detaches:
        subject.reattaches = False
        if abs((other := agreement(setup.first)) - 1) < abs(ratio - 1):
            ratio = other
        else:
            subject.reattaches = True
    if ratio < _LEAST_AGREEMENT:
        raise ModelError(
            f"Autograd sees only {ratio:.0%} of the change in the model's outputs, so its slopes would be "
            "too low. The model may round, leave torch, or define a gradient of its own. Choose a part that "
            "does not with --until or --module."
        )
    if isinstance(subject, ModuleSubject) and not is_linear(setup.first.beside()):
        raise ModelError(
            "The model clips or rescales its gradients, in a hook or a custom function, so autograd's slopes "
            "would be too low. Leave that out in eval mode, or choose a part with --until or --module."
        )
    if ratio > 1 / _LEAST_AGREEMENT:
        subject.assumptions.append(
            f"The slopes are autograd's, which are {ratio:.3g} times a difference quotient."
        )
