"""An ONNX file as a runtime takes it: with a type for each tensor, and constants rounded node by node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from lipcheck.formats.model import Request
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.inputs import interface_of
from lipcheck.formats.onnx.runtime import OLDEST_NEEDED_IR, runner_for
from lipcheck.formats.onnx.step import Entry
from lipcheck.formats.onnx.structure import in_running_order, reads
from lipcheck.formats.onnx.tensors import REALS, from_array, to_array
from lipcheck.formats.onnx.translate import Translation
from lipcheck.graph import Value


class TypedTranslation(Translation):
    def __init__(self, document: Document, request: Request) -> None:
        self._typed: list[tuple[Value, torch.dtype]] = []
        super().__init__(document, interface_of(document, request))

    @property
    def typed(self) -> list[tuple[Value, torch.dtype]]:
        """Each value with every type that it takes, in order."""
        fed = [(value, self.dtype_of(name)) for name, value in self.fed.items()]
        return fed + self._typed

    def dtype_of(self, name: str) -> torch.dtype:
        dtype = self.scope[name].dtype
        return REALS.get(dtype) or from_array(to_array(torch.zeros(()), dtype)).dtype

    def _define(self, frame: Any, node: NodeProto, name: str, entry: Entry) -> None:
        if dtype := REALS.get(entry.dtype):
            self._typed += [(value, dtype) for value in entry.values]
            if not entry.values and not isinstance(entry.held, Value | list):
                entry = replace(entry, held=entry.held.map(lambda tensor: tensor.to(dtype)))
        super()._define(frame, node, name, entry)

    def runner(self, output: Value) -> Callable[[Tensor], Tensor | None] | None:
        """Runs the file's own nodes in onnxruntime, from its one input to that value."""
        names = [name for name, entry in self.scope.items() if entry.held is output]
        names = [name for name in names if self.scope[name].origin != "ZipMap"]
        inputs = {item.name: item for item in self.interface.inputs}
        if not names or len(self.fed) != 1 or not self.fed.keys() <= inputs.keys():
            return None
        (source,), whole = self.fed, self.document.model
        model = ModelProto(ir_version=OLDEST_NEEDED_IR, opset_import=whole.opset_import)
        graph = model.graph
        graph.node.extend(in_running_order(whole.graph.node, names[-1:]))
        graph.output.append(ValueInfoProto(name=names[-1]))
        graph.input.append(helper.make_tensor_value_info(source, inputs[source].dtype, None))
        used = {name for node in graph.node for name in reads(node)}
        held = {name: (tensor, inputs[name].dtype) for name, tensor in self.interface.held.items()}
        for name, (tensor, dtype) in (self.document.weights | held).items():
            if name in used:
                graph.initializer.append(numpy_helper.from_array(to_array(tensor, dtype), name))
        graph.initializer.extend(each for each in whole.graph.initializer if each.name in used - held.keys())
        graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        for node in graph.node:
            node.ClearField("name")  # onnxruntime refuses two nodes of one name.
        run = runner_for(model)

        def run_one(x: Tensor) -> Tensor | None:
            results = run({source: to_array(x, inputs[source].dtype)})
            return from_array(results[0]) if results and not isinstance(results[0], list) else None

        return run_one
