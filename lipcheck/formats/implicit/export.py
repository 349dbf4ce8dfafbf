"""Turns a module into a skeleton, so that it can be stored without the code of its classes."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lipcheck.errors import LipcheckError, RewriteError
from lipcheck.formats.implicit.skeleton import DOMAIN, OPERATOR, Marker, Skeleton, markers_of
from lipcheck.formats.model import Request
from lipcheck.formats.onnx.document import parse_model
from lipcheck.formats.onnx.tensors import REALS
from lipcheck.formats.pytorch.inputs import Input, call_with, inputs_for, working_tensor
from lipcheck.graph import Graph
from lipcheck.ops.implicit import MonotoneEquilibrium, Solved

OPSET = 18
_TYPES = {dtype: code for code, dtype in REALS.items()}


def export_skeleton(module: nn.Module, graph: Graph, request: Request) -> Skeleton:
    """`graph` is the module's own. The module comes back unchanged."""
    layers, inputs = _equilibria(graph), _inputs(module, graph, request)
    try:
        with ExitStack() as undo:
            _prepare_torch(undo)
            _prepare_module(module, layers, undo)
            model = _traced(module, inputs, len(graph.outputs))
    except LipcheckError:
        raise
    except Exception as error:  # the module's own code runs here
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise RewriteError(
            f"The result must hold the model's graph, and torch cannot export that ({cause}). Export the "
            "model to ONNX yourself, and run `lipcheck implicit` on that file."
        ) from error
    # A layer that runs twice becomes two, so that each marker has parameters of its own.
    return Skeleton(model, {marker.output: replace(layers[marker.name]) for marker in markers_of(model)})


def _equilibria(graph: Graph) -> dict[str, MonotoneEquilibrium]:
    for node in graph.nodes:
        if isinstance(node.op, Solved) and not isinstance(node.op, MonotoneEquilibrium):
            raise RewriteError(
                f"'{node.name}' ({node.op.label}) has no ONNX form, which this result needs. A model that is "
                "built from torch.nn and lipcheck.nn classes alone can keep it, in a .pt file."
            )
    return {node.name: node.op for node in graph.nodes if isinstance(node.op, MonotoneEquilibrium)}


def _inputs(module: nn.Module, graph: Graph, request: Request) -> list[Input]:
    """The graph of a token model starts behind its embeddings, and so lacks the inputs that are integers."""
    inputs = inputs_for(module, request.input_shapes or [(None, value.shape) for value in graph.inputs])
    real = {(value.name, value.shape) for value in graph.inputs}
    if not any(layer.kind == "embedding" for layer in graph.unplaced):
        return inputs
    return [each if (each.name, each.shape) in real else replace(each, role="tokens") for each in inputs]


class _Positional(nn.Module):
    """The exporter passes inputs by position, makes tensors of default arguments, and calls `train`.

    The children keep their paths, and so the nodes their names.
    """

    def __init__(self, module: nn.Module, inputs: Sequence[Input]) -> None:
        super().__init__()
        self._modules, self._parameters, self._buffers = module._modules, module._parameters, module._buffers
        self.call = partial(call_with, module, inputs)
        self.training = False

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(tensors)


def _traced(module: nn.Module, inputs: Sequence[Input], outputs: int) -> ModelProto:
    """By tracing, which also takes TorchScript and needs no further package. The caller checks the result."""
    generator, like, stream = torch.Generator().manual_seed(0), working_tensor(module), io.BytesIO()
    names = [f"output{place or ''}" for place in range(outputs)]
    batched = all(len(each.shape) > 1 and each.shape[0] == 1 for each in inputs)
    torch.onnx.export(
        module if isinstance(module, torch.jit.ScriptModule) else _Positional(module, inputs),
        tuple(each.example(like, generator) for each in inputs),
        stream,  # type: ignore[arg-type]
        input_names=[each.name for each in inputs],
        output_names=names,
        dynamic_axes={each.name: {0: "batch"} for each in inputs} if batched else None,
        opset_version=OPSET,
        do_constant_folding=False,
        autograd_inlining=False,
        dynamo=False,
    )
    return parse_model(stream.getvalue(), "The exported model")


def _override(entries: dict[str, Any], key: str, value: object, undo: ExitStack) -> None:
    if key in entries:
        undo.callback(entries.update, {key: entries[key]})
    else:
        undo.callback(entries.pop, key)
    entries[key] = value


def _prepare_torch(undo: ExitStack) -> None:
    undo.enter_context(warnings.catch_warnings(action="ignore"))
    # When it fails, the exporter prints its whole trace on stdout, and it overrides the switch for that.
    _override(vars(torch._C), "_jit_onnx_log", lambda *_: None, undo)
    # Fused transformer layers have no ONNX form.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


def _prepare_module(module: nn.Module, layers: dict[str, MonotoneEquilibrium], undo: ExitStack) -> None:
    """Eval mode, plain weights in place of parametrizations, and a marker for each `Equilibrium`."""
    for each in module.modules():
        undo.callback(setattr, each, "training", getattr(each, "training", False))
        each.training = False
    for path, each in list(module.named_modules()):
        if parametrize.is_parametrized(each):
            chains = each.get_submodule("parametrizations")._modules
            for name, weight in [(name, getattr(each, name)) for name in chains]:
                _override(chains, name, _Computed(weight), undo)
        if (name := path or MonotoneEquilibrium.label) in layers:
            forward = partial(_marked, name, layers[name], layers[name].weight.shape[0])
            _override(vars(each), "forward", forward, undo)


class _Computed(nn.Module):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.original = nn.Parameter(tensor.detach().clone())

    def forward(self) -> Tensor:
        return self.original


def _marked(name: str, layer: MonotoneEquilibrium, width: int, x: Tensor) -> Tensor:
    return _Marked.apply(x, width, Marker(name, "", "", _TYPES[x.dtype], layer.activation).facts())


class _Marked(torch.autograd.Function):
    """Is exported as one marker node. Only the shape of its result counts."""

    @staticmethod
    def forward(_context: Any, x: Tensor, width: int, _facts: str) -> Tensor:
        return x @ x.new_zeros(int(x.shape[-1]), width)

    @staticmethod
    def symbolic(graph: Any, x: Any, width: int, facts: str) -> Any:
        sizes = x.type().varyingSizes()
        z = graph.op(f"{DOMAIN}::{OPERATOR}", x, layer_s=facts)
        return z.setType(x.type().with_sizes([*sizes[:-1], width])) if sizes else z
