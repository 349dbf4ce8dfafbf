"""A parsed model, made ready to translate: weights decoded, local functions inlined, limits held."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper
from torch import Tensor

from lipcheck.errors import LipcheckError, ModelError, RewriteError
from lipcheck.formats.onnx.functions import inlined
from lipcheck.formats.onnx.storage import DataFiles, is_external, parse
from lipcheck.formats.onnx.structure import all_nodes, inner_tensors, opsets_of
from lipcheck.formats.onnx.tensors import REALS, decode
from lipcheck.ops.assembly import MOST_NODES

_UNTYPED_FIELDS = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}


@dataclass(frozen=True, eq=False)
class Document:
    model: ModelProto
    """Without the initializers that are in `weights`, and with all other data inside it."""
    weights: dict[str, tuple[Tensor, int]]
    """The main graph's real initializers, each with its ONNX type."""
    opsets: dict[str, int]
    stored: set[str]
    """The tensors that the writer can find in the file."""
    stored_sizes: list[int]
    """About how many entries each tensor of the file holds."""
    folded_from: dict[str, list[str]]
    """The tensors that the exporter says it computed a weight from."""

    def read_stored(self, name: str) -> Tensor:
        """The value of a tensor that the writer can change, in its stored shape and dtype."""
        if name in self.weights:
            return self.weights[name][0]
        if name in self.stored:
            for known, tensor in inner_tensors(self.model):
                if known == name and tensor.data_type in REALS:
                    return decode(tensor)
            for node in all_nodes(self.model.graph.node):
                if name in node.output and node.op_type == "Identity" and node.input[0] in self.weights:
                    return self.weights[node.input[0]][0]
                if name in node.output and node.op_type == "Constant":
                    return torch.tensor(helper.get_attribute_value(node.attribute[0]))
        raise RewriteError(f"'{name}' is not a stored tensor of the model, so it cannot be changed.")


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """A damaged file can trip protobuf, onnx, numpy or torch anywhere, and so can a bug of ours."""
    try:
        yield
    except (LipcheckError, MemoryError, OSError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Reading {name} failed ({type(error).__name__}: {cause}). Either the file is damaged or "
            "lipcheck has a bug. If onnxruntime runs the file, report this with the output of --debug; if "
            "not, export or fetch it again."
        ) from error


def parse_model(data: bytes, name: str) -> ModelProto:
    """The way in for every ONNX graph, which holds it to the limits before anything walks over it."""
    model = parse(data, name)
    _require_modest_graph(model)
    _require_text(model)
    _require_one_value_each(model.graph)
    return model


def prepare(original: ModelProto, path: Path | None) -> Document:
    graph, model = original.graph, ModelProto(ir_version=original.ir_version)
    model.opset_import.extend(original.opset_import)
    model.functions.extend(original.functions)
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(model.graph, field).extend(getattr(graph, field))
    weights, files = {}, DataFiles(path)
    for tensor in graph.initializer:
        if tensor.data_type in REALS:
            weights[tensor.name] = (decode(files.with_data(tensor)), tensor.data_type)
        else:
            model.graph.initializer.append(files.with_data(tensor))
    stored = {*weights, *(name for node in all_nodes(graph.node) for name in node.output)}
    sizes = [weight.numel() for weight, _ in weights.values()]
    sizes += [tensor.ByteSize() for tensor in model.graph.initializer]
    for name, tensor in inner_tensors(model):
        if is_external(tensor):
            tensor.CopyFrom(files.with_data(tensor))
        stored.add(name)
        sizes.append(tensor.ByteSize() // 2)
    model = inlined(model, weights) if model.functions else model
    for node in all_nodes(model.graph.node):
        _fill_attribute_types(node)
    folded_from = {
        item.name: re.findall(r"'([^']*)'", note.value)
        for item in (*graph.initializer, *graph.value_info)
        for note in item.metadata_props
        if note.key == "pkg.onnxscript.optimizer.folded_from"
    }
    return Document(model, weights, _opsets(model), stored, sizes, folded_from)


def _opsets(model: ModelProto) -> dict[str, int]:
    opsets = opsets_of(model)
    if model.ir_version < 3:
        opsets.setdefault("", 1)
    if not opsets:
        raise ModelError(
            "The file names no operator set, so it is truncated or damaged. Export or fetch it again."
        )
    if opsets.get("", 0) > defs.onnx_opset_version():
        raise ModelError(
            f"The model uses opset {opsets['']}, and the installed onnx knows {defs.onnx_opset_version()}. "
            "Upgrade onnx, or export with an older opset."
        )
    return opsets


def _fill_attribute_types(node: NodeProto) -> None:
    """Files of IR version 1 leave the type to be told from the field that is set."""
    for attribute in node.attribute:
        if attribute.type == AttributeProto.UNDEFINED:
            for field, _ in attribute.ListFields():
                kind = _UNTYPED_FIELDS.get(field.name, field.name.upper())
                attribute.type = getattr(AttributeProto, kind, attribute.type)


def _require_text(model: ModelProto) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    graph = model.graph
    names: list[str | bytes] = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    for node in all_nodes([*graph.node, *(node for function in model.functions for node in function.node)]):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if damaged := next((name for name in names if isinstance(name, bytes)), None):
        raise ModelError(
            f"The model has the name {damaged!r}, which is not UTF-8 as ONNX requires. Fetch the file again, "
            "or export it with ASCII names."
        )


def _require_one_value_each(graph: GraphProto) -> None:
    """Runtimes differ on which of two weights of one name they use."""
    seen: dict[str, TensorProto] = {}
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        if (first := seen.setdefault(tensor.name, tensor)) is not tensor and first != tensor:
            raise ModelError(f"The model stores two weights named '{tensor.name}'. Export it again.")


def _too_many(what: str) -> ModelError:
    return ModelError(f"The model has more than the limit of {MOST_NODES:,} {what}. Check a part of it.")


def _require_modest_graph(model: ModelProto) -> None:
    graph = model.graph
    if len(graph.node) > MOST_NODES or next(islice(all_nodes(graph.node), MOST_NODES, None), None):
        raise _too_many("nodes")
    if max(len(graph.initializer), len(graph.input), len(graph.output), len(model.functions)) > MOST_NODES:
        raise _too_many("weights, inputs, outputs or functions")
