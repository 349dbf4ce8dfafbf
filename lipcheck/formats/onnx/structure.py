"""Walks over ONNX graphs and their subgraphs, and puts their nodes in an order that can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from lipcheck.errors import ModelError


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in owner.opset_import}


def _graphs(attribute: AttributeProto) -> list[GraphProto]:
    return [*attribute.graphs, attribute.g] if attribute.HasField("g") else attribute.graphs[:]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute for graph in _graphs(attribute)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def inner_tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every tensor except the main graph's dense initializers, under the name by which nodes read it.

    The name is empty where scaling the tensor would not scale just that one value of the model.
    """
    yield from _tensors_of_nodes(model.graph.node)
    unnamed = _parts(model.graph.sparse_initializer)
    for function in model.functions:
        unnamed += [tensor for _, tensor in _tensors_of_nodes(function.node)]
        for default in function.attribute_proto:
            unnamed += [tensor for _, tensor in _tensors_of_nodes([], [default])]
    yield from (("", tensor) for tensor in unnamed)


def _tensors_of_nodes(
    nodes: Iterable[NodeProto], attributes: Iterable[AttributeProto] = ()
) -> Iterator[tuple[str, TensorProto]]:
    named = [("", attribute) for attribute in attributes]
    for node in nodes:
        name = node.output[0] if node.op_type == "Constant" and node.output else ""
        named += [(name, attribute) for attribute in node.attribute]
    for name, attribute in named:
        if attribute.HasField("t"):
            yield name, attribute.t
        sparse = [*attribute.sparse_tensors, *[attribute.sparse_tensor] * attribute.HasField("sparse_tensor")]
        for graph in _graphs(attribute):
            yield from ((tensor.name, tensor) for tensor in graph.initializer)
            yield from _tensors_of_nodes(graph.node)
            sparse += graph.sparse_initializer
        yield from (("", tensor) for tensor in (*attribute.tensors, *_parts(sparse)))


def _parts(sparse: Iterable[SparseTensorProto]) -> list[TensorProto]:
    return [part for tensor in sparse for part in (tensor.values, tensor.indices)]


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, then the outer tensors that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [
            *(name for inner in graph.node for name in reads(inner)),
            *(item.name for item in graph.output),
        ]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def in_running_order(nodes: Sequence[NodeProto], wanted: Iterable[str]) -> list[NodeProto]:
    """The nodes that lead to the wanted tensors, in the file's order if that order can run."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, place) != place:
                raise ModelError(f"Two nodes write '{name}', which ONNX forbids. Export the model again.")
    needs: dict[int, list[int]] = {}
    pending = [makers[name] for name in wanted if name in makers]
    while pending:
        if (place := pending.pop()) not in needs:
            needs[place] = [makers[name] for name in reads(nodes[place]) if name in makers]
            pending += needs[place]
    if all(earlier < place for place, before in needs.items() for earlier in before):
        return [nodes[place] for place in sorted(needs)]
    try:
        return [nodes[place] for place in TopologicalSorter(dict(sorted(needs.items()))).static_order()]
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise ModelError(
            f"The graph has a cycle through '{node.name or node.output[0]}', so it cannot run. "
            "Export the model again."
        ) from error
