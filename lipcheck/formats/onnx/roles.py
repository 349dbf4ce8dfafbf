"""Whether each integer input is looked up as tokens, or measured as real numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from lipcheck.formats.onnx.budget import require_room
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.structure import all_nodes, domain_of, in_running_order, reads
from lipcheck.formats.onnx.tensors import is_integer
from lipcheck.graph import Shape

MOVES_TOKENS = {
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_CHANGES_TOKENS = {"Add", "Clip", "Mod", "Sub", "Where"}
_COUNTS_TOKENS = {"And", "CumSum", "Equal", "GatherElements", "Greater", "Less", "Mul", "Not", "Or"}
"""Position tables are indexed by a count of the tokens that are no padding."""


class Roles:
    """Of the inputs that the user has not fixed, each given with its type and shape."""

    def __init__(self, document: Document, inputs: Mapping[str, tuple[int, Shape]]) -> None:
        self.tokens: dict[str, Tensor] = {}
        """A stand-in for each input of tokens. `guesses.py` sees to it that no bound rests on its values."""
        self.lookups: set[str] = set()
        self._inputs, graph = inputs, document.model.graph
        whole = [name for name, (dtype, _) in inputs.items() if is_integer(dtype)]
        nodes = in_running_order(graph.node, [item.name for item in graph.output]) if whole else []
        for name in whole:
            if self._lookups(nodes, name, set()):
                self.tokens[name] = self._filled(name, 1)
                self.lookups |= self._lookups(nodes, name, _COUNTS_TOKENS)
        self.settings = [name for name in (inputs if self.tokens else whole) if name not in self.tokens]
        """The free inputs that may well be masks, lengths or states."""

    def _filled(self, name: str, value: int) -> Tensor:
        dtype, shape = self._inputs[name]
        require_room(name, math.prod(shape))
        return torch.full(shape, value, dtype=torch.bool if dtype == TensorProto.BOOL else torch.int64)

    def _lookups(self, nodes: list[NodeProto], name: str, also: set[str]) -> set[str]:
        """The outputs of the Gather nodes that pick rows of a constant table by the input."""
        tokens, varying, lookups = {name}, set(self._inputs), set()
        for node in all_nodes(nodes):
            if not varying.isdisjoint(reads(node)):
                varying.update(node.output)
            if tokens.isdisjoint(node.input) or domain_of(node.domain):
                continue
            stays_whole = all(is_integer(each.i) for each in node.attribute if each.name == "to")
            if node.op_type == "Gather" and node.input[0] not in varying:
                lookups.add(node.output[0])
            elif node.op_type in MOVES_TOKENS | _CHANGES_TOKENS | also and stays_whole:
                tokens.update(node.output)
        return lookups
