"""From a module to a Model: choose the inputs, record a pass, translate it and check the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.model import Model, Request
from lipcheck.formats.pytorch.batch import SAMPLES, mixes_samples
from lipcheck.formats.pytorch.inputs import InputMismatch, dense_widths, exported_shapes
from lipcheck.formats.pytorch.invocation import Invocation, from_examples, from_shapes
from lipcheck.formats.pytorch.mode import differs_in_training
from lipcheck.formats.pytorch.parts import names_of_parts, read_parts
from lipcheck.formats.pytorch.passes import passes_of
from lipcheck.formats.pytorch.reading import ModuleGraph, read, read_nested, settled
from lipcheck.formats.pytorch.scopes import ties_of
from lipcheck.formats.pytorch.size_uses import size_uses
from lipcheck.formats.pytorch.state import require_weights
from lipcheck.formats.pytorch.stored import stored_layers
from lipcheck.formats.size_uses import SizeUse
from lipcheck.graph import Graph, Node, Shape
from lipcheck.ops import Dense, Softmax
from lipcheck.ops.base import count
from lipcheck.report import IN_TRAINING, Source

Shapes = Sequence[tuple[str | None, Shape]]

_NEEDS_SHAPE = (
    "The model does not tell its input shape, so each layer is bounded for every size and the product "
    "assumes a chain. Give --input-shape, such as 1,3,224,224, for a proof."
)


def record_module(module: nn.Module, request: Request, source: Source) -> Model:
    """The module in eval mode, which comes back unchanged. Without a shape, only its layers."""
    require_weights(module)
    model = Model(
        source=source, graph=None, ties=ties_of(module), request=request, make_module=lambda: module
    )
    if request.code_only:
        return model
    if request.module is not None:
        return record_parts(model, [request.module])[request.module]
    calls = _calls(module, request)
    if calls is not None:
        reading = settled(calls, lambda call: read(module, call, request.input_range))
    elif guessed := _read_dense_model(module, request):
        reading = guessed
    else:
        return _without_graph(model, module)
    parts = names_of_parts(module, reading.ran, reading.used, escaped=reading.escaped)
    assumptions = _on_the_mode(model, reading.call)
    return replace(model, graph=reading.graph, assumptions=assumptions, notices=reading.notices, parts=parts)


def _on_the_mode(model: Model, call: Invocation | None) -> tuple[str, ...]:
    """A file has no mode to keep."""
    is_live = model.source.path is None
    return (IN_TRAINING,) if is_live and differs_in_training(model.to_module(), call) else ()


def record_parts(model: Model, names: Sequence[str]) -> dict[str, Model]:
    """Each of these submodules alone, all from the same two runs of the model."""
    module, request = model.to_module(), model.request
    calls = shaped_calls(module, request)
    whole, (readings, parts) = settled(
        calls, lambda call: (call, read_parts(module, call, names, request.input_range))
    )
    model = replace(model, assumptions=_on_the_mode(model, whole))
    return {
        name: replace(
            model, graph=each.graph, notices=each.notices, parts=parts, request=replace(request, module=name)
        )
        for name, each in readings.items()
    }


def uses_of_sizes(module: nn.Module, requests: Sequence[Request]) -> list[SizeUse]:
    """`requests` has one for each size at which the module was read, the given one first."""

    def taken(call: Invocation) -> Invocation:
        with passes_of(module, read_nested) as passes:
            passes.taped(call)
        return call

    return size_uses(module, [settled(shaped_calls(module, request), taken) for request in requests])


def shaped_calls(module: nn.Module, request: Request) -> Iterator[Invocation]:
    if (calls := _calls(module, request)) is not None:
        return calls
    guessed = _read_dense_model(module, replace(request, input_range=None))
    if guessed is None:
        raise UsageError("A submodule is bounded at the shape that it gets. Give the model's --input-shape.")
    return from_shapes(module, [(None, guessed.graph.inputs[0].shape)], request.fix)


def _calls(module: nn.Module, request: Request) -> Iterator[Invocation] | None:
    if request.example_inputs is not None:
        return from_examples(module, request.example_inputs, request.fix)
    shapes = request.input_shapes or exported_shapes(module)
    if not shapes or (
        not request.input_shapes and _mixes(module, request, shapes, exported_shapes(module, SAMPLES))
    ):
        return None
    return from_shapes(module, shapes, request.fix)


def _mixes(module: nn.Module, request: Request, one: Shapes, many: Shapes) -> bool:
    """Then the constant depends on the length of the first axis, which only the user knows."""
    if one == many:
        return False
    calls = zip(*(from_shapes(module, shapes, request.fix) for shapes in (one, many)), strict=True)
    return any(mixes_samples(module, *pair) for pair in calls)


def _without_graph(model: Model, module: nn.Module) -> Model:
    if model.request.fix:
        raise UsageError("--fix needs the shapes of the model's other inputs. Give --input-shape.")
    with passes_of(module, read_nested):
        layers = stored_layers(module, tables=model.request.table or ())
    if not layers:
        raise ModelError("The model has no weights that tell its input shape. Give --input-shape.")
    return replace(model, layers=layers, assumptions=_on_the_mode(model, None), notices=(_NEEDS_SHAPE,))


def _read_dense_model(module: nn.Module, request: Request) -> ModuleGraph | None:
    """A model that starts with a dense layer tells its own input shape."""
    if _starts_with_convolution(module):
        return None
    for width in dense_widths(module):
        reading = _read_at_width(module, request, width)
        if reading and _is_dense_first(reading.graph) and not _read_at_width(module, request, width + 1):
            mixes = _mixes(module, request, [(None, (1, width))], [(None, (SAMPLES, width))])
            return None if mixes else reading
    return None


def _read_at_width(module: nn.Module, request: Request, width: int) -> ModuleGraph | None:
    def attempt(call: Invocation) -> ModuleGraph | None:
        takes_tokens = any(each.role == "tokens" for each in call.inputs)
        return None if takes_tokens else read(module, call, request.input_range)

    with suppress(InputMismatch):
        return settled(from_shapes(module, [(None, (1, width))], request.fix), attempt)
    return None


def _starts_with_convolution(module: nn.Module) -> bool:
    return next((tensor.dim() for tensor in module.parameters() if tensor.dim() > 1), 0) > 2


def _is_dense_first(graph: Graph) -> bool:
    """Attention and recurrent cells would also take a sequence, and have another constant there."""
    if any(node.op.kind == "recurrent" or _attends_to_one_token(node) for node in graph.nodes):
        return False
    first = next((node.op for node in graph.nodes if node.op.kind in ("linear", "pool", "implicit")), None)
    return first is not None and (isinstance(first, Dense) or first.kind == "implicit")


def _attends_to_one_token(node: Node) -> bool:
    return isinstance(node.op, Softmax) and count(node.output.shape, node.op.axes) == 1
