"""An ONNX model in which marker nodes stand for `Equilibrium` layers, whose weights are kept beside it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from lipcheck.errors import RewriteError
from lipcheck.formats.implicit.bodies import NodeWriter
from lipcheck.formats.model import Request
from lipcheck.formats.onnx.document import parse_model, reporting_damage
from lipcheck.formats.onnx.functions import inlined
from lipcheck.formats.onnx.storage import MOST_BYTES, DataFiles, is_external, read_bytes
from lipcheck.formats.onnx.structure import all_nodes, domain_of, in_running_order, inner_tensors, reads
from lipcheck.ops.implicit import MonotoneEquilibrium, Nonlinearity

DOMAIN, OPERATOR = "lipcheck", "Equilibrium"
_SHAPES_KEY = "lipcheck.input_shapes"


@dataclass(frozen=True)
class Marker:
    """What the file says of one layer, apart from its weights."""

    name: str
    input: str
    output: str
    dtype: int
    activation: Nonlinearity
    aliases: tuple[str, ...] = ()
    """Other names by which `--until` knew the output."""

    @staticmethod
    def of(node: NodeProto) -> Marker:
        given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        facts = json.loads(given["layer"])
        activation = Nonlinearity.of(facts["activation"], tuple(map(float, facts["settings"])))
        if activation is None:
            raise ValueError(f"'{facts['name']}' has an activation that an Equilibrium does not take")
        (x,), (z,) = node.input, node.output
        return Marker(str(facts["name"]), x, z, facts["dtype"], activation, tuple(map(str, facts["aliases"])))

    def facts(self) -> str:
        """JSON, as ONNX's own float attributes would round the settings."""
        activation = {"activation": self.activation.name, "settings": self.activation.settings}
        return json.dumps({"name": self.name, "dtype": self.dtype, "aliases": self.aliases, **activation})

    def node(self) -> NodeProto:
        return helper.make_node(OPERATOR, [self.input], [self.output], domain=DOMAIN, layer=self.facts())


def is_marker(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OPERATOR)


def markers_of(model: ModelProto) -> list[Marker]:
    return [Marker.of(node) for node in model.graph.node if is_marker(node)]


@dataclass(frozen=True, eq=False)
class Skeleton:
    model: ModelProto
    layers: Mapping[str, MonotoneEquilibrium]
    """Under the names of their markers' outputs."""

    @staticmethod
    def of_file(path: Path) -> Skeleton:
        """A plain ONNX file, with its external data and its local functions drawn in."""
        with reporting_damage(str(path)):
            return Skeleton(_whole(parse_model(read_bytes(path), str(path)), path), {})

    @property
    def input_shapes(self) -> tuple:
        """The shapes that the user gave for the original, so that they need not be given again."""
        stored = {entry.key: entry.value for entry in self.model.metadata_props}.get(_SHAPES_KEY, "[]")
        return tuple((name, tuple(map(int, shape))) for name, shape in json.loads(stored))

    def with_layers(self, added: Sequence[tuple[Marker, MonotoneEquilibrium]], request: Request) -> Skeleton:
        """Each marker takes over its output, and what only led to that is dropped."""
        model, taken = _copy(self.model), {marker.output: marker for marker, _ in added}
        nodes = []
        for node in model.graph.node:
            marker = taken.get(node.output[0]) if node.output else None
            nodes.append(marker.node() if marker else node)
        _set_nodes(model.graph, nodes)
        _set_shapes(model, request.input_shapes or self.input_shapes)
        layers = {**self.layers, **{marker.output: layer for marker, layer in added}}
        return Skeleton(model, {marker.output: layers[marker.output] for marker in markers_of(model)})

    def expanded(self, expand: Callable[[NodeWriter, Marker, MonotoneEquilibrium], None]) -> ModelProto:
        """A plain ONNX model, with the nodes that `expand` writes in place of each marker."""
        model, nodes = _copy(self.model), []
        opset = next((each.version for each in model.opset_import if not domain_of(each.domain)), 1)
        taken = {name for node in all_nodes(model.graph.node) for name in (*node.input, *node.output)}
        for node in model.graph.node:
            if not is_marker(node):
                nodes.append(node)
                continue
            marker = Marker.of(node)
            body = NodeWriter(marker.name, marker.dtype, opset, taken)
            expand(body, marker, self.layers[marker.output])
            nodes += body.nodes
            _add_weights(model, body.weights)
        _set_nodes(model.graph, nodes)
        _number_namesakes(model.graph)
        _set_shapes(model, ())
        _keep(model.opset_import, lambda each: each.domain != DOMAIN)
        return model


def _whole(model: ModelProto, path: Path) -> ModelProto:
    size, files = 0, DataFiles(path)
    for tensor in [*model.graph.initializer, *(tensor for _, tensor in inner_tensors(model))]:
        if is_external(tensor):
            tensor.CopyFrom(files.with_data(tensor))
        size += tensor.ByteSize()
        if size > 0.99 * MOST_BYTES:
            raise RewriteError(
                f"The weights of {path} are past the limit of 2 GiB for a model with implicit layers. "
                "Swap the layers of a part of it."
            )
    return inlined(model, ()) if model.functions else model


def _copy(model: ModelProto) -> ModelProto:
    duplicate = ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def _keep(field: Any, wanted: Callable[..., bool]) -> None:
    for place in reversed(range(len(field))):
        if not wanted(field[place]):
            del field[place]


def _set_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    outputs = [item.name for item in graph.output]
    needed = GraphProto(node=in_running_order(nodes, outputs)).node
    graph.ClearField("node")
    graph.node.extend(needed)
    used = {*outputs, *(name for node in needed for name in reads(node))}
    unused = {tensor.name for tensor in graph.initializer} - used
    _keep(graph.initializer, lambda tensor: tensor.name in used)
    _keep(graph.input, lambda item: item.name not in unused)
    _keep(graph.value_info, lambda item: item.name in used)


def _number_namesakes(graph: GraphProto) -> None:
    """onnxruntime refuses two nodes of one name."""
    uses: Counter[str] = Counter()
    for node in graph.node:
        uses[node.name] += 1
        if node.name and uses[node.name] > 1:
            node.name += f"#{uses[node.name]}"


def _set_shapes(model: ModelProto, shapes: tuple) -> None:
    _keep(model.metadata_props, lambda entry: entry.key != _SHAPES_KEY)
    if shapes:
        model.metadata_props.add(key=_SHAPES_KEY, value=json.dumps(shapes))


def _add_weights(model: ModelProto, weights: Iterable[TensorProto]) -> None:
    for tensor in weights:
        model.graph.initializer.append(tensor)
        if model.ir_version < 4:  # which wants every initializer among the inputs
            model.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
