"""Turns the nodes of an ONNX graph, one by one, into calls on a Builder."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

from lipcheck.errors import ModelError
from lipcheck.formats.aliases import is_key
from lipcheck.formats.onnx import fused, operators
from lipcheck.formats.onnx.budget import BudgetedBuilder
from lipcheck.formats.onnx.converters.constants import stored_entry
from lipcheck.formats.onnx.converters.einsum import as_dense
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.held_layers import HeldLayers
from lipcheck.formats.onnx.inputs import Interface, OnnxInput
from lipcheck.formats.onnx.listing import carried_matrix, matrix_in, stored_layer
from lipcheck.formats.onnx.lookups import Lookups
from lipcheck.formats.onnx.names import LAYERS, Namer, keys_behind
from lipcheck.formats.onnx.obstacles import Obstacles
from lipcheck.formats.onnx.parts import Groups, Part, TranslatedNode
from lipcheck.formats.onnx.step import CONVERTERS, Entry, NoRule, OnnxNode, Result, values_of
from lipcheck.formats.onnx.structure import all_nodes, in_running_order, opsets_of, reads, subgraphs
from lipcheck.formats.onnx.tensors import REALS, decode_sparse, is_integer, is_number
from lipcheck.graph import Const, Graph, Value
from lipcheck.ops import Opaque, Operand

Scope = MutableMapping[str, Entry]

_MISFITS = (ArithmeticError, LookupError, RuntimeError, ValueError)
_ROUNDS = {"Cast", "CastLike", "DequantizeLinear"}


@dataclass(frozen=True)
class _Frame:
    scope: Scope
    opsets: Mapping[str, int]
    inside_operator: bool = False
    """Whether these nodes spell out one operator of the specification, and so share its name and fate."""


@dataclass(frozen=True)
class UnknownShape:
    """Why a node is read as if the shape of its input were unknown."""

    reason: str
    constants: Collection[str] = ()
    """Those that it reads whose values are not known either."""


class Translation:
    """With `sized` off, no input's shape is taken as known, and the graph's `unplaced` lists every layer.

    `unknown_shapes` has the first output of each node at which the input's shape stops being known.
    """

    def __init__(
        self,
        document: Document,
        interface: Interface,
        *,
        sized: bool = True,
        unknown_shapes: Mapping[str, UnknownShape] | None = None,
    ) -> None:
        self.document, self.interface, self._unknown_shapes = document, interface, unknown_shapes or {}
        self.b = BudgetedBuilder(document.stored_sizes)
        self.coarsest = torch.float32
        """Half precision if the model rounds a constant to it, which its float32 copy would not."""
        self.scope: Scope = {
            n: Entry(Const(t, n), dtype, origin="weight", keys=self._keys(n))
            for n, (t, dtype) in document.weights.items()
        }
        self.fed: dict[str, Value] = {}
        """The ONNX tensors that hold an input of the graph, each in its own shape."""
        self.ran: list[TranslatedNode] = []
        self.branches: dict[str, tuple[NodeProto, bool]] = {}
        """Each If whose condition is a constant, and that condition, by its first output."""
        graph = document.model.graph
        nodes = list(all_nodes(graph.node))
        self._namer, self._fused, self.lookups = Namer(nodes), fused.Fused(nodes), Lookups()
        self.obstacles = Obstacles(self.b, graph, interface.symbols)
        self._held_layers = HeldLayers()
        self._step_names = {self._namer.name(node) for node in nodes}
        self._tensors: dict[str, Value] = {}
        for item in interface.inputs:
            self.scope[item.name] = self._input(item, sized=sized)
        self.outputs = self._run_graph(graph, _Frame(self.scope, document.opsets))

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.ran, self.outputs)

    def graph(self, part: Part | None = None) -> Graph:
        for name, values in self.groups.ends().items():
            tensor = self._tensors.get(name)
            # A node is often named after its first output, and then the name is the node's.
            if tensor in values or (tensor is None and self._is_free(name)):
                self.b.alias(name, *values)
        if part:
            graph = self.b.finish(part.outputs, part.inputs)
            return replace(graph, unplaced=(*part.layers, *graph.unplaced[len(self.b.unplaced) :]))
        return self.b.finish([operand for entry in self.outputs for operand in entry.operands])

    def _keys(self, name: str) -> frozenset[str]:
        return frozenset(filter(is_key, self.document.folded_from.get(name, [name])))

    def _is_free(self, name: str) -> bool:
        """A layer's name ends behind its bias, even if its first node has the same name."""
        return name in self.groups.modules or name not in self._spanning

    @cached_property
    def _spanning(self) -> set[str]:
        return {ran.name for ran in self.ran if ran.name != ran.node.name and len(ran.made) == 1} - {
            ran.name for ran in self.ran if len(ran.made) > 1
        }

    def _input(self, item: OnnxInput, *, sized: bool) -> Entry:
        if item.name in self.interface.held and (sized or not item.is_open):
            entry = Entry(Const(self.interface.held[item.name]), item.dtype)
            self._held_layers.add_input(entry)
            if self.interface.lookups and is_integer(item.dtype):
                self.lookups.add_input(item.name, entry)
            return entry
        value = self.b.input(item.name, item.shape if sized else (1,))
        self.b.begin(item.name)
        if not (sized and is_number(item.dtype)) or item.dims is None:
            reason = self.interface.advice if is_number(item.dtype) else "it is not a tensor of numbers"
            return self.obstacles.unsized("input", NoRule(reason), [value], item.dtype)
        self.b.alias(item.name, value)
        self.fed[item.name] = self._tensors[item.name] = value
        return self._measured(value, item.dtype)

    def _measured(self, value: Operand, dtype: int) -> Entry:
        """An input of the graph. If its length is only a stand-in, nothing after it counts as a proof."""
        if not (advice := self.interface.advice):
            return Entry(value, dtype)
        reason = f"the file leaves the input's size open. {advice}"
        return Entry(self.b.apply(Opaque("input", "unsupported", reason, value.shape), value), dtype)

    def _run_graph(self, graph: GraphProto, frame: _Frame) -> list[Entry]:
        for tensor in graph.initializer:
            entry = stored_entry(self.b, tensor, tensor.name)
            frame.scope[tensor.name] = replace(entry, keys=self._keys(tensor.name))
        for sparse in graph.sparse_initializer:
            self.b.spend(math.prod(sparse.dims))
            frame.scope[sparse.values.name] = Entry(Const(decode_sparse(sparse)), sparse.values.data_type)
        return self._run_nodes(graph.node, [item.name for item in graph.output], frame)

    def _run_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], frame: _Frame) -> list[Entry]:
        for node in in_running_order(nodes, outputs):
            name = self.b.name if frame.inside_operator else self._namer.name(node)
            if not frame.inside_operator and (name != self.b.name or node.op_type in LAYERS):
                self.b.begin(name)
            self._run_node(node, name, frame)
        return [self._lookup(frame, name) for name in outputs]

    def _run_node(self, node: NodeProto, name: str, frame: _Frame) -> None:
        read, listed = {key: self._lookup(frame, key) for key in reads(node)}, len(self.b.unplaced)
        cause = None if frame.inside_operator else self._unknown_shapes.get(node.output[0])
        entries = self._unsized(node, read, cause) if cause else read
        step = OnnxNode(
            self.b, node, operators.schema_of(node, frame.opsets), list(map(entries.get, node.input))
        )
        if not frame.inside_operator:
            self.b.keys = self._namer.keys(step)
        keys = self.b.keys
        try:
            results = self._outputs_of(step, entries, frame)
        except _MISFITS as error:
            shapes = ", ".join(str(o.shape) for entry in entries.values() for o in entry.operands)
            raise ModelError(
                f"Node '{name}' ({node.op_type}) cannot run on inputs of shape {shapes or '()'}: "
                f"{str(error).partition(chr(10))[0]}. Check the input shape, or export the model again."
            ) from error
        for output, entry in results.items():
            self.b.spend(_new_entries(entry, entries.values()))
            if not entry.origin:
                entry = replace(
                    entry, maker=step, keys=frozenset() if entry.values else keys_behind(step, output)
                )
            self.b.spend(len(entry.keys))
            self._define(frame, node, output, entry)
        made = {output: frame.scope[output] for output in results}
        for follower in (self.lookups, self.obstacles, self._held_layers):
            follower.follow(step, made)
        self.b.unplaced[listed:] = [
            replace(each, keys=each.keys or ((each.name,) if each.name in self.document.weights else keys))
            for each in self.b.unplaced[listed:]
        ]
        if not frame.inside_operator and not _is_settled_branch(step):
            self.ran.append(TranslatedNode(node, name, read, made, self.b.unplaced[listed:]))
        elif not frame.inside_operator:
            self.branches[node.output[0]] = node, bool(step.tensor(0).item())

    def _unsized(self, node: NodeProto, entries: dict[str, Entry], cause: UnknownShape) -> dict[str, Entry]:
        why, changed = NoRule(cause.reason), dict(entries)
        is_first = all(entry.sized for entry in entries.values())
        for name, entry in entries.items():
            if entry.values and is_first:
                changed[name] = self.obstacles.unsized(node.op_type, why, entry.values, entry.dtype)
            elif not entry.values and name in cause.constants:
                unknown = self.obstacles.unsized(node.op_type, why, values_of(entries.values()), entry.dtype)
                changed[name] = replace(unknown, carries=matrix_in(name, entry))
        return changed

    def _lookup(self, frame: _Frame, name: str) -> Entry:
        if name not in frame.scope:
            raise ModelError(
                f"The model reads '{name}', which no input, weight or node gives. Export it again."
            )
        return frame.scope[name]

    def _define(self, frame: _Frame, node: NodeProto, name: str, entry: Entry) -> None:
        held = entry.held
        if name in frame.scope and frame.scope is self.scope:
            raise ModelError(f"A node overwrites the input or weight '{name}'. Export the model again.")
        if isinstance(held, Const):
            entry = replace(entry, held=self._settled(held, entry.dtype))
            if node.op_type in _ROUNDS and entry.dtype in REALS:
                self.coarsest = max(self.coarsest, REALS[entry.dtype], key=lambda t: torch.finfo(t).eps)
        # Old exports number their tensors, and a Sequential its layers. The layer keeps the name.
        is_taken = name.isdigit() and name in self._step_names
        if isinstance(held, Value) and not frame.inside_operator and not is_taken:
            self.b.alias(name, held)
            self._tensors[name] = held
        frame.scope[name] = entry if entry.origin else replace(entry, origin=node.op_type)

    def _settled(self, const: Const, dtype: int) -> Const:
        """The builder folds in float64, whatever the type."""
        if dtype == TensorProto.BOOL:
            return Const(const.tensor.bool())
        if is_integer(dtype) and const.tensor.is_floating_point():
            return Const(const.tensor.clamp(-(2.0**62), 2.0**62).long())
        return const if const.source in self.document.stored else Const(const.tensor)

    def _outputs_of(self, step: OnnxNode, entries: dict[str, Entry], frame: _Frame) -> dict[str, Entry]:
        try:
            operators.require_known_form(step)
            results = self._converted(step, entries, frame)
        except NoRule as obstacle:
            return self._without_rule(step, entries, frame, obstacle)
        made, carries = {}, carried_matrix(step) if values_of(entries.values()) else ""
        for place, name in enumerate(step.node.output):
            if name and place < len(results):
                result = results[place]
                if not isinstance(result, Entry):
                    result = Entry(result, step.output_type(place), carries=carries)
                made[name] = result
            elif name:
                why = NoRule(f"there is no rule for output {place + 1} of {step.op}")
                made[name] = self.obstacles.unsized(
                    step.op, why, values_of(entries.values()), step.output_type(place)
                )
        return made

    def _converted(self, step: OnnxNode, entries: dict[str, Entry], frame: _Frame) -> Sequence[Result]:
        converter = CONVERTERS.get(step.key)
        if _is_settled_branch(step):
            branch = step.attr("then_branch" if step.tensor(0).item() else "else_branch")
            return self._run_graph(branch, replace(frame, scope=ChainMap({}, frame.scope)))
        if body := self._fused.body(step, frame.scope):
            return self._run_nodes(body.nodes, body.nodes[-1].output, _Frame(body.scope, fused.OPSETS, True))
        if not all(entry.sized for entry in entries.values()):
            if not (converter or operators.has_definition(step)) or step.op in operators.JUMPS:
                raise operators.why_no_rule(step)
            return self.obstacles.behind_unknown_shape(step, entries, frame.scope)
        # Tokens that a real input steers are no longer the user's own, and their lookup jumps.
        is_lookup = step.key == ("", "Gather") and step.node.output[0] in self.interface.lookups
        if is_lookup and not values_of(entries.values()):
            return [self._embedding(step)]
        if dense := as_dense(step, self.obstacles.products):
            return [dense]
        if converter:
            result = converter(step)
            return result if isinstance(result, tuple) else [result]
        if step.op not in operators.RANDOM and (
            function := operators.definition(step, frame.opsets.get(step.key[0], 0))
        ):
            return self._expanded(step, function)
        raise operators.why_no_rule(step)

    def _embedding(self, step: OnnxNode) -> Entry:
        stored_layer(step, None)  # It refuses a table that is not finite.
        self.fed[step.node.output[0]], result = self.lookups.embedding(step)
        # A table of matrices gives weights, which count as a layer where they are applied.
        carries = matrix_in(step.node.input[0], step.entry(0), 3)
        return replace(self._measured(result, step.entry(0).dtype), carries=carries)

    def _expanded(self, step: OnnxNode, function: FunctionProto) -> list[Entry]:
        scope = {name: entry for name, entry in zip(function.input, step.entries, strict=False) if entry}
        absent = set(function.input) - set(scope)
        for node in all_nodes(function.node):
            node.input[:] = ["" if name in absent else name for name in node.input]
        opsets = opsets_of(function)
        wanted = {
            formal: name for formal, name in zip(function.output, step.node.output, strict=False) if name
        }
        made = dict(
            zip(
                wanted, self._run_nodes(function.node, list(wanted), _Frame(scope, opsets, True)), strict=True
            )
        )
        first = next(iter(made.values()))
        return [made.get(formal, first) for formal in function.output]

    def _without_rule(
        self, step: OnnxNode, entries: dict[str, Entry], frame: _Frame, why: NoRule
    ) -> dict[str, Entry]:
        lone = self.obstacles.alone(step, entries, frame.opsets)
        if folded := self.obstacles.folded(step, lone):
            return folded
        if frame.inside_operator and step.op not in operators.JUMPS:
            raise why
        made = self.obstacles.opaque_results(step, entries, lone, why)
        results = [
            pair
            for graph in subgraphs(step.node)
            for pair in self._run_unsized(graph, frame, next(iter(made.values())))
        ]
        self.obstacles.list_weights(step, frame.scope, why, results)
        return made

    def _run_unsized(self, graph: GraphProto, frame: _Frame, result: Entry) -> list[tuple[str, Entry]]:
        """Runs a loop's body or a branch with no shape known, only for the layers that this lists."""
        unknown = replace(result, sized=False)
        outer = {
            name: replace(frame.scope[name], held=unknown.held, sized=False)
            for node in graph.node
            for name in reads(node)
            if name in frame.scope and frame.scope[name].values
        }
        own = {
            item.name: replace(unknown, dtype=item.type.tensor_type.elem_type or TensorProto.FLOAT)
            for item in graph.input
        }
        entries = self._run_graph(graph, replace(frame, scope=ChainMap(outer | own, frame.scope)))
        return [(item.name, entry) for item, entry in zip(graph.output, entries, strict=True)]


def _is_settled_branch(step: OnnxNode) -> bool:
    condition = step.entries[0] if step.schema and step.op == "If" and step.entries else None
    return condition is not None and isinstance(condition.held, Const)


def _new_entries(made: Entry, given: Iterable[Entry]) -> int:
    """What a node's result adds to memory. A view of one of its inputs adds nothing, unless it repeats it."""
    if isinstance(made.held, list):
        return 8 * len(made.held)
    if isinstance(made.held, Value):
        return 0
    tensor = made.held.tensor
    viewed = [
        entry.held.tensor.numel()
        for entry in given
        if isinstance(entry.held, Const)
        and entry.held.tensor.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    ]
    return max(0, tensor.numel() - max(viewed, default=0))
