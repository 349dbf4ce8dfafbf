"""Nodes without a rule, and those behind an unknown shape. None of their weights goes unlisted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from onnx import GraphProto, TensorProto, ValueInfoProto

from lipcheck.formats.onnx import listing, operators
from lipcheck.formats.onnx.budget import BudgetedBuilder
from lipcheck.formats.onnx.fallback import SingleNodeModel
from lipcheck.formats.onnx.inputs import declared_dims
from lipcheck.formats.onnx.step import MAKES_LAYERS, Entry, NoRule, Step, values_of
from lipcheck.formats.onnx.structure import all_nodes, subgraphs
from lipcheck.formats.onnx.tensors import is_number
from lipcheck.graph import Const, Value
from lipcheck.ops import Move, Opaque

_UNKNOWN_SHAPE = "the shape of its input is not known"


class Obstacles:
    def __init__(self, b: BudgetedBuilder, graph: GraphProto, symbols: Mapping[str, int]) -> None:
        self.b, self._symbols = b, symbols
        self._declared = {item.name: item for item in (*graph.value_info, *graph.output)}
        self._adds = {
            name: node for node in all_nodes(graph.node) if node.op_type == "Add" for name in node.input
        }

    def unsized(self, label: str, why: NoRule, values: Sequence[Value], dtype: int) -> Entry:
        return Entry(self.b.apply(Opaque(label, why.status, why.reason, (1,)), *values), dtype, sized=False)

    def behind_unknown_shape(
        self, step: Step, entries: Mapping[str, Entry], scope: Mapping[str, Entry]
    ) -> list[Entry]:
        """The results of a node that has a rule, which only record what they depend on."""
        carries = listing.carried_matrix(step)
        may_be_layer = step.key in MAKES_LAYERS and not carries
        if not self._list_layer(step, scope) and may_be_layer:
            self._list_unproved(step, listing.weights_held(step), _UNKNOWN_SHAPE)
        values = values_of(entries.values())
        unsized = next(entry.values[0] for entry in entries.values() if not entry.sized)
        joined = unsized if len(values) == 1 else self.b.apply(Move(_nothing, step.op), *values)
        types = map(step.output_type, range(len(step.node.output)))
        return [Entry(joined, dtype, sized=False, carries=carries) for dtype in types]

    def follow_matrices(self, step: Step) -> str:
        """For a node with a rule and known shapes: the stored matrix that the input picks as its result."""
        varying = [entry for entry in step.entries if entry and entry.values]
        if not varying or not all(entry.sized for entry in varying):
            return ""
        if not (carries := listing.carried_matrix(step)) and step.key in MAKES_LAYERS:
            picked = next((entry.carries for entry in varying if entry.carries), "")
            self._list_unproved(step, picked, "the input decides which of them apply")
        return carries

    def list_weights(
        self, step: Step, scope: Mapping[str, Entry], why: NoRule, results: Iterable[tuple[str, Entry]]
    ) -> None:
        """Of a node without a rule. `results` are those of its subgraphs."""
        has_input = any(entry and entry.values for entry in step.entries)
        if has_input and _has_known_form(step) and self._list_layer(step, scope):
            return
        computed_kernel = step.node.input[1] if step.key in (("", "Conv"), ("", "ConvTranspose")) else ""
        self._list_unproved(step, listing.weights_held(step, results) or computed_kernel, why.reason)

    def _list_layer(self, step: Step, scope: Mapping[str, Entry]) -> bool:
        if step.key in listing.RECURRENT:
            self.b.unplaced += listing.recurrent_layers(step)
            return True
        add = self._adds.get(step.node.output[0])
        added = [scope[name].held for name in add.input if name in scope] if add else []
        layer = listing.stored_layer(step, next((held for held in added if isinstance(held, Const)), None))
        if layer:
            self.b.unplaced.append(layer)
        return layer is not None

    def _list_unproved(self, step: Step, tensor: str, reason: str) -> None:
        if tensor:
            self.b.unplaced.append(listing.unproved_layer(step, tensor, reason))

    def alone(
        self, step: Step, entries: Mapping[str, Entry], opsets: Mapping[str, int]
    ) -> SingleNodeModel | None:
        if not (step.schema and _are_plain(entries)):
            return None
        return SingleNodeModel(
            step.node, entries, opsets if subgraphs(step.node) else {"": 13, step.key[0]: step.version}
        )

    def folded(self, step: Step, lone: SingleNodeModel | None) -> dict[str, Entry] | None:
        return lone.folded(self.b.name) if lone and not lone.free and _is_repeatable(step) else None

    def opaque_results(
        self, step: Step, entries: Mapping[str, Entry], lone: SingleNodeModel | None, why: NoRule
    ) -> dict[str, Entry]:
        values = values_of(entries.values())
        inferred = {item.name: item for item in lone.model.graph.output} if lone else {}
        runs = lone if _is_repeatable(step) and values and not step.key[0] else None
        return {
            name: self._opaque(
                step, why, values, inferred.get(name) or self._declaration(step, name, entries), runs
            )
            for name in filter(None, step.node.output)
        }

    def _declaration(self, step: Step, name: str, entries: Mapping[str, Entry]) -> ValueInfoProto:
        """The file's word on an output's shape is taken only for an operator that ONNX does not define."""
        if step.schema or not _are_plain(entries) or name not in self._declared:
            return ValueInfoProto(name=name)
        self.b.assume(
            "Operators that ONNX does not define are taken to give the shapes that the file declares."
        )
        return self._declared[name]

    def _opaque(
        self, step: Step, why: NoRule, values: list[Value], info: ValueInfoProto, lone: SingleNodeModel | None
    ) -> Entry:
        dims = declared_dims(info, {} if step.schema else self._symbols)
        dtype = info.type.tensor_type.elem_type or TensorProto.FLOAT
        shape = tuple(dim for dim in dims or () if isinstance(dim, int))
        if shape != dims or not is_number(dtype):
            return self.unsized(step.op, why, values, dtype)
        op = Opaque(step.op, why.status, why.reason, shape, partial(lone.run, info.name) if lone else None)
        return Entry(self.b.apply(op, *(lone.free.values() if lone else values)), dtype, origin="no rule")


def _are_plain(entries: Mapping[str, Entry]) -> bool:
    return all(entry.sized and not isinstance(entry.held, list) for entry in entries.values())


def _is_repeatable(step: Step) -> bool:
    return step.op not in {*operators.RANDOM, "Dropout"} and not subgraphs(step.node)


def _has_known_form(step: Step) -> bool:
    try:
        operators.require_known_form(step)
    except NoRule:
        return False
    return step.schema is not None


def _nothing(*inputs: torch.Tensor) -> torch.Tensor:
    return inputs[0].new_zeros(1)
