"""An ONNX file as a runtime takes it: with a type for each tensor, and constants rounded node by node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from lipcheck.formats.model import Request
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.inputs import interface_of
from lipcheck.formats.onnx.parts import Part
from lipcheck.formats.onnx.runtime import OLDEST_NEEDED_IR, runner_for
from lipcheck.formats.onnx.step import Entry
from lipcheck.formats.onnx.structure import in_running_order, reads
from lipcheck.formats.onnx.tensors import REALS, from_array, to_array
from lipcheck.formats.onnx.translate import Translation
from lipcheck.graph import Const, Graph, Value


class TypedTranslation(Translation):
    def __init__(self, document: Document, request: Request) -> None:
        self._typed: list[tuple[Value, torch.dtype]] = []
        self._module = request.module
        super().__init__(document, interface_of(document, request))

    @property
    def typed(self) -> list[tuple[Value, torch.dtype]]:
        """Each value with every type that it takes, in order."""
        fed = {**(self.part.fed if self.part else {}), **self.fed}
        return [(v, self.dtype_of(name)) for name, v in fed.items() if name in self.scope] + self._typed

    def dtype_of(self, name: str) -> torch.dtype:
        dtype = self.scope[name].dtype
        return REALS.get(dtype) or from_array(to_array(torch.zeros(()), dtype)).dtype

    def _define(self, frame: Any, node: NodeProto, name: str, entry: Entry) -> None:
        if dtype := REALS.get(entry.dtype):
            self._typed += [(value, dtype) for value in entry.values]
            if not entry.values and not isinstance(entry.held, Value | list):
                ran = None if entry.held.source else self._ran(frame.scope, node, name)
                held = entry.held.map(lambda tensor: tensor.to(dtype) if ran is None else ran.to(dtype))
                entry = replace(entry, held=held)
        super()._define(frame, node, name, entry)

    def _ran(self, scope: Mapping[str, Entry], node: NodeProto, name: str) -> Tensor | None:
        """A node on constants alone, by onnxruntime. Its sums are not the exact ones, rounded once."""
        given = {each: scope[each] for each in node.input if each in scope}
        model = ModelProto(ir_version=OLDEST_NEEDED_IR, opset_import=self.document.model.opset_import)
        for each, entry in given.items():
            if not isinstance(entry.held, Const):
                return None
            model.graph.initializer.append(
                numpy_helper.from_array(to_array(entry.held.tensor, entry.dtype), each)
            )
        model.graph.node.append(node)
        model.graph.output.append(ValueInfoProto(name=name))
        results = runner_for(model)({}) if given else None
        return from_array(results[0]) if results else None

    @cached_property
    def part(self) -> Part | None:
        """The submodule that the request names."""
        return None if self._module is None else self.groups.part(self._module, self.fed)

    def runner(self, graph: Graph) -> Callable[..., list[Tensor] | None]:
        """Runs the file's own nodes in onnxruntime, between the ends of a graph of this reading.

        It gives None where onnxruntime cannot.
        """
        named = {
            entry.held: name
            for name, entry in self.scope.items()
            if isinstance(entry.held, Value) and entry.origin != "ZipMap"
        }
        if not named.keys() >= set(graph.outputs):
            return lambda *_: None
        fed = {name: value for name, value in (self.part or self).fed.items() if name in self.scope}
        wanted = list(dict.fromkeys(named[value] for value in graph.outputs))
        model = self._between(fed, wanted)
        run, needed = runner_for(model), [item.name for item in model.graph.input]

        def run_one(*inputs: Tensor) -> list[Tensor] | None:
            given, feeds = dict(zip(graph.inputs, inputs, strict=True)), {}
            for name in needed:
                entry = self.scope[name]
                feeds[name] = to_array(given[fed[name]].reshape(entry.values[0].shape), entry.dtype)
            results = run(feeds)
            if not results or any(isinstance(each, list) for each in results):
                return None
            return [from_array(results[wanted.index(named[value])]) for value in graph.outputs]

        return run_one

    def _between(self, fed: Collection[str], wanted: Sequence[str]) -> ModelProto:
        whole = self.document.model
        model = ModelProto(ir_version=OLDEST_NEEDED_IR, opset_import=whole.opset_import)
        graph, nodes = model.graph, [n for n in whole.graph.node if not any(name in fed for name in n.output)]
        graph.node.extend(in_running_order(nodes, wanted))
        graph.output.extend(ValueInfoProto(name=name) for name in wanted)
        used = {name for node in graph.node for name in reads(node)}.union(wanted)
        graph.input.extend(
            helper.make_tensor_value_info(name, self.scope[name].dtype, None) for name in fed if name in used
        )
        # A part of the model may read the shape of an input before it.
        held = {
            item.name: (self.interface.held.get(item.name, torch.zeros(item.shape)), item.dtype)
            for item in self.interface.inputs
            if item.name not in fed
        }
        for name, (tensor, dtype) in (self.document.weights | held).items():
            if name in used:
                graph.initializer.append(numpy_helper.from_array(to_array(tensor, dtype), name))
        graph.initializer.extend(each for each in whole.graph.initializer if each.name in used - held.keys())
        graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        for node in graph.node:
            node.ClearField("name")  # onnxruntime refuses two nodes of one name.
        return model
