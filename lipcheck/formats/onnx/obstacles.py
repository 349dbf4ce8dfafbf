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
from lipcheck.formats.onnx.step import MAKES_LAYERS, Entry, NoRule, OnnxNode, values_of
from lipcheck.formats.onnx.structure import all_nodes, subgraphs
from lipcheck.formats.onnx.tensors import REALS, is_number
from lipcheck.graph import Const, Value
from lipcheck.ops import Opaque, Operand
from lipcheck.ops.matrices import Role, State, Unsized, long_axes

_UNKNOWN_SHAPE = "the shape of its input is not known"


class Obstacles:
    def __init__(self, b: BudgetedBuilder, graph: GraphProto, symbols: Mapping[str, int]) -> None:
        self.b, self._symbols = b, symbols
        self._declared = {item.name: item for item in (*graph.value_info, *graph.output)}
        self.products: dict[Entry, tuple[Value, Const]] = {}
        """The factors of each product of an activation and a stored matrix."""
        self._adds = {
            name: node for node in all_nodes(graph.node) if node.op_type == "Add" for name in node.input
        }

    def unsized(self, label: str, why: NoRule, values: Sequence[Value], dtype: int) -> Entry:
        return Entry(self.b.apply(Opaque(label, why.status, why.reason, (1,)), *values), dtype, sized=False)

    def behind_unknown_shape(
        self, step: OnnxNode, entries: Mapping[str, Entry], scope: Mapping[str, Entry]
    ) -> list[Entry]:
        """The results of a node that has a rule, which only record what they depend on."""
        carries = listing.carried_matrix(step)
        may_be_layer = step.key in MAKES_LAYERS and not carries
        if not self._list_layer(step, scope) and may_be_layer:
            self._list_unproved(step, listing.weights_held(step), _UNKNOWN_SHAPE)
        role, values = _role(step), values_of(entries.values())
        joined: Operand = next(entry.values[0] for entry in entries.values() if not entry.sized)
        matrix = None if carries else _matrix(step, role)
        if len(values) > 1 or role != "keeps" or matrix:
            consts = (each.held for each in entries.values() if role == "scales" and not carries)
            vector = next((c for c in consts if isinstance(c, Const) and len(long_axes(c)) == 1), None)
            joined = self.b.apply(Unsized(_nothing, step.op, role, matrix, vector), *values)
        types = map(step.output_type, range(len(step.node.output)))
        return [Entry(joined, dtype, sized=False, carries=carries) for dtype in types]

    def follow(self, step: OnnxNode, made: Mapping[str, Entry]) -> None:
        """Tells the builder which results a stored matrix went into."""
        reals = [entry for entry in made.values() if entry.values and entry.dtype in REALS and entry.sized]
        if not reals or step.key in MAKES_LAYERS:
            return
        for entry in reals:
            is_picked = entry.carries and not any(
                each and each.values and each.carries for each in step.entries
            )
            if name := entry.carries if is_picked else listing.matrix_met(step):
                self.b.matrices |= dict.fromkeys(entry.values, name)
        if step.op == "Mul" and "axis" not in step.given:
            x, const = sorted(step.operands, key=lambda each: isinstance(each, Const))
            if isinstance(x, Value) and isinstance(const, Const) and len(long_axes(const)) > 1:
                self.products[reals[0]] = x, const

    def list_weights(
        self, step: OnnxNode, scope: Mapping[str, Entry], why: NoRule, results: Iterable[tuple[str, Entry]]
    ) -> None:
        """Of a node without a rule. `results` are those of its subgraphs."""
        has_input = any(entry and entry.values for entry in step.entries)
        if has_input and _has_known_form(step) and self._list_layer(step, scope):
            return
        computed_kernel = step.node.input[1] if step.key in (("", "Conv"), ("", "ConvTranspose")) else ""
        self._list_unproved(step, listing.weights_held(step, results) or computed_kernel, why.reason)

    def _list_layer(self, step: OnnxNode, scope: Mapping[str, Entry]) -> bool:
        if step.key in listing.RECURRENT:
            self.b.unplaced += listing.recurrent_layers(step)
            return True
        add = self._adds.get(step.node.output[0])
        added = [scope[name].held for name in add.input if name in scope] if add else []
        layer = listing.stored_layer(step, next((held for held in added if isinstance(held, Const)), None))
        if layer:
            self.b.unplaced.append(layer)
        return layer is not None

    def _list_unproved(self, step: OnnxNode, tensor: str, reason: str) -> None:
        if tensor:
            self.b.unplaced.append(listing.unproved_layer(step, tensor, reason))

    def alone(
        self, step: OnnxNode, entries: Mapping[str, Entry], opsets: Mapping[str, int]
    ) -> SingleNodeModel | None:
        if not (step.schema and _are_plain(entries)):
            return None
        return SingleNodeModel(
            step.node, entries, opsets if subgraphs(step.node) else {"": 13, step.key[0]: step.version}
        )

    def folded(self, step: OnnxNode, lone: SingleNodeModel | None) -> dict[str, Entry] | None:
        return lone.folded(self.b.name) if lone and not lone.free and _is_repeatable(step) else None

    def opaque_results(
        self, step: OnnxNode, entries: Mapping[str, Entry], lone: SingleNodeModel | None, why: NoRule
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

    def _declaration(self, step: OnnxNode, name: str, entries: Mapping[str, Entry]) -> ValueInfoProto:
        """The file's word on an output's shape is taken only for an operator that ONNX does not define."""
        if step.schema or not _are_plain(entries) or name not in self._declared:
            return ValueInfoProto(name=name)
        self.b.assume(
            "Operators that ONNX does not define are taken to give the shapes that the file declares."
        )
        return self._declared[name]

    def _opaque(
        self,
        step: OnnxNode,
        why: NoRule,
        values: list[Value],
        info: ValueInfoProto,
        lone: SingleNodeModel | None,
    ) -> Entry:
        dims = declared_dims(info, {} if step.schema else self._symbols)
        dtype = info.type.tensor_type.elem_type or TensorProto.FLOAT
        shape = tuple(dim for dim in dims or () if isinstance(dim, int))
        if shape != dims or not is_number(dtype):
            return self.unsized(step.op, why, values, dtype)
        op = Opaque(step.op, why.status, why.reason, shape, partial(lone.run, info.name) if lone else None)
        return Entry(self.b.apply(op, *(lone.free.values() if lone else values)), dtype, origin="no rule")


def _role(step: OnnxNode) -> Role:
    if step.op in ("Softmax", "LogSoftmax"):
        return "weighs"
    if step.key in MAKES_LAYERS:
        factors = step.entries if step.op == "Einsum" else step.entries[:2]
        return "multiplies" if sum(bool(each and each.values) for each in factors) > 1 else "projects"
    is_norm = step.op.endswith("Normalization") and step.op != "BatchNormalization"
    if is_norm or step.key in listing.RECURRENT or step.op in ("Shape", "Size"):
        return "projects"
    if step.op == "Attention":
        return "multiplies"
    if step.op in ("ReduceSum", "ReduceMean", "CumSum") or step.op.endswith("AveragePool"):
        return "sums"
    return "scales" if step.op in ("Mul", "Div") else "keeps"


def _matrix(step: OnnxNode, role: Role) -> tuple[str, State] | None:
    """The stored matrix that meets an activation in this node."""
    if role not in ("keeps", "scales"):
        return None
    fixed, carried = listing.matrix_met(step), next((e.carries for e in step.entries if e and e.carries), "")
    if role == "scales" or step.op == "RotaryEmbedding":
        return (fixed, "unsized") if fixed else (carried, "factor") if carried else None
    return (fixed or carried, "held") if fixed or carried else None


def _are_plain(entries: Mapping[str, Entry]) -> bool:
    return all(entry.sized and not isinstance(entry.held, list) for entry in entries.values())


def _is_repeatable(step: OnnxNode) -> bool:
    return step.op not in {*operators.RANDOM, "Dropout"} and not subgraphs(step.node)


def _has_known_form(step: OnnxNode) -> bool:
    try:
        operators.require_known_form(step)
    except NoRule:
        return False
    return step.schema is not None


def _nothing(*inputs: torch.Tensor) -> torch.Tensor:
    return inputs[0].new_zeros(1)
