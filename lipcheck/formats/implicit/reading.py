"""From a skeleton to a Graph, and from values of that graph back to the skeleton's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import ModelProto

from lipcheck.errors import ModelError, RewriteError
from lipcheck.formats.implicit.bodies import NodeWriter
from lipcheck.formats.implicit.skeleton import Marker, Skeleton, markers_of
from lipcheck.formats.model import Model, Request
from lipcheck.formats.onnx.document import prepare, reporting_damage
from lipcheck.formats.onnx.inputs import interface_of
from lipcheck.formats.onnx.reader import read_onnx_bytes
from lipcheck.formats.onnx.size_uses import size_uses
from lipcheck.formats.onnx.structure import in_running_order
from lipcheck.formats.onnx.tensors import REALS
from lipcheck.formats.onnx.translate import Translation
from lipcheck.formats.size_uses import SizeUse
from lipcheck.graph import Graph, Node, Value
from lipcheck.ops import Activation, Dense
from lipcheck.ops.implicit import MonotoneEquilibrium
from lipcheck.report import Source

_STAND_IN = "lipcheck stand-in for {}"


def _with_stand_ins(skeleton: Skeleton) -> ModelProto:
    """softsign(U x) has each layer's shape, and onnxruntime can run it to check the reading of the rest."""

    def expand(body: NodeWriter, marker: Marker, layer: MonotoneEquilibrium) -> None:
        product = body.node("MatMul", marker.input, body.weight("U", layer.weight.tensor.T), name=marker.name)
        squashed = body.node("Softsign", product, output=_STAND_IN.format(marker.output))
        body.node("Identity", squashed, output=marker.output)

    return skeleton.expanded(expand)


def _shaped(skeleton: Skeleton, request: Request) -> Request:
    return replace(request, input_shapes=request.input_shapes or skeleton.input_shapes)


def graph_of_skeleton(skeleton: Skeleton, request: Request, source: Source) -> Graph:
    graph = read_skeleton(skeleton, request, source).graph
    assert graph is not None
    return graph


def read_skeleton(skeleton: Skeleton, request: Request, source: Source) -> Model:
    """As any ONNX file is read. The layers' nodes hold the very operators of `skeleton.layers`."""
    name = source.path or "The model"
    with reporting_damage(name):
        data = _with_stand_ins(skeleton).SerializeToString()
    model = read_onnx_bytes(data, _shaped(skeleton, request), source)
    if model.graph is None:
        raise ModelError(f"{name} leaves its input's size open. Give --input-shape.")
    # A stand-in has no recorded module, so no submodule that holds one can be chosen.
    return model if request.module is not None else replace(model, graph=_with_layers(model.graph, skeleton))


def uses_of_sizes(skeleton: Skeleton, requests: Sequence[Request]) -> list[SizeUse]:
    with reporting_damage("The model"):
        document = prepare(_with_stand_ins(skeleton), None)
        return list(size_uses(document, [_shaped(skeleton, request) for request in requests]))


def _with_layers(graph: Graph, skeleton: Skeleton) -> Graph:
    solved: dict[Value, Node] = {}
    names = dict(graph.names)
    for marker in markers_of(skeleton.model):
        (output,) = names.pop(_STAND_IN.format(marker.output), (None,))
        product = _stand_in_product(graph, output, marker)
        assert output is not None
        solved[output] = Node(product.name, skeleton.layers[marker.output], product.inputs, output)
        names = {name: value for name, value in names.items() if not name.startswith(f"{marker.name}/")}
        names = dict.fromkeys(marker.aliases, (output,)) | names | {product.name: (output,)}
    nodes = tuple(solved.get(node.output, node) for node in graph.nodes)
    return replace(graph, nodes=nodes, names=names).ending_at(graph.outputs)


def _stand_in_product(graph: Graph, output: Value | None, marker: Marker) -> Node:
    squashing = graph.producers.get(output) if output else None
    if squashing and isinstance(squashing.op, Activation):
        product = graph.producers.get(squashing.inputs[0])
        if product and isinstance(product.op, Dense) and len(graph.consumers[product.output]) == 1:
            return product
    raise ModelError(
        f"The implicit layer '{marker.name}' does not lie between the model's input and its output, on a "
        "tensor of known shape. Run `lipcheck implicit` on the original again, without that layer."
    )


class Places:
    """A graph of the skeleton whose values can be told by their ONNX names. It is only for finding them."""

    def __init__(self, skeleton: Skeleton, request: Request) -> None:
        with reporting_damage("The model"):
            document = prepare(_with_stand_ins(skeleton), None)
            translation = Translation(document, interface_of(document, _shaped(skeleton, request)))
        self.graph = translation.graph()
        self._scope = translation.scope
        self._nodes = skeleton.model.graph.node

    def marker(self, name: str, x: Value, z: Value, layer: MonotoneEquilibrium) -> Marker:
        """Several tensors can be one value, as Identity and Cast make no node: take the nearest."""
        output = next((each for node in self._nodes for each in node.output if self._is(each, z)), "")
        dtype = self._scope[output].dtype if output else 0
        before = reversed(in_running_order(self._nodes, [output]))
        inputs = (each for node in before for each in node.input if self._is(each, x))
        source = next((each for each in inputs if self._scope[each].dtype == dtype), "")
        if not source or dtype not in REALS:
            raise RewriteError(
                f"'{name}' cannot be cut out of the ONNX graph, which transposes or casts its input on the "
                "way. Leave it out of --layer."
            )
        return Marker(name, source, output, dtype, layer.activation)

    def _is(self, name: str, value: Value) -> bool:
        return name in self._scope and self._scope[name].held is value
