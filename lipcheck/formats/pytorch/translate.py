"""Turns a tape into a Graph. Whatever has no converter, or escaped the recording, becomes an Opaque node."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.errors import ModelError
from lipcheck.formats.pytorch.borrowed import runner_for
from lipcheck.formats.pytorch.converters import DECISIONS, Emitter, NoRule, convert_complex, converter_for
from lipcheck.formats.pytorch.converters.views import gather
from lipcheck.formats.pytorch.ends import pruned
from lipcheck.formats.pytorch.names import Names
from lipcheck.formats.pytorch.schemas import schema_of
from lipcheck.formats.pytorch.tape import (
    Alias,
    Call,
    CallSite,
    Escape,
    Gather,
    ImplicitCall,
    Lookup,
    MissingResults,
    Slot,
    Tape,
    TapeStep,
    leaves,
    mapped,
)
from lipcheck.formats.pytorch.tokens import Tokens
from lipcheck.graph import Const, Graph, Value
from lipcheck.ops import Opaque, Operand
from lipcheck.ops.inner import unknown_layer

_JUMPS = {
    "sign", "sgn", "round", "floor", "ceil", "trunc", "frac", "heaviside", "hardshrink", "threshold",
    "softplus", "floor_divide", "remainder", "fmod", "copysign", "fake_quantize_per_tensor_affine_cachemask",
    "fake_quantize_per_channel_affine_cachemask", "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "softplus_backward", "elu_backward", "hardtanh_backward", "hardsigmoid_backward", "hardswish_backward",
    "softshrink_backward", "_prelu_kernel_backward",
}  # fmt: skip
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_COPIES = {"clone", "copy", "_unsafe_view", "fill", "zero"}
_RANDOM = "it draws random numbers: pass training=False, or call eval() before tracing or exporting"
_UNRULED = "its weights go into {}, for which lipcheck has no rule. Write it with dense or convolution layers"
_FROM_TOKENS = "it uses the tokens other than through an embedding"

_signature = cache(inspect.signature)


class TapeTranslation:
    def __init__(self, tape: Tape, module: nn.Module, path: str = "") -> None:
        """`module` is the one that was recorded, and `path` its own."""
        self.tape, self.emitter, self.place = pruned(tape), Emitter(), CallSite("")
        self.tokens, self.names = Tokens(self.emitter, tape.inputs), Names(module, path, tape)
        self.known: dict[Slot, Operand] = {
            slot: self.emitter.input(name, slot.shape)
            for name, slot in tape.inputs.items()
            if not slot.tokens
        }
        self.values = {slot: each for slot, each in self.known.items() if isinstance(each, Value)}
        """Each slot's value as it was made, before it was made to depend on an escape."""
        self.last_escape: Operand | None = None
        """The node of the latest escape. Whatever is computed after an escape is made to depend on one."""
        self.tainted: set[Operand] = set()
        self.escapes: set[tuple[str, str]] = set()
        self.deciding: dict[Slot, list[Slot]] = {}
        """For each mask or index, and whatever comes from those alone, the real tensors behind it."""
        self.weighted: dict[Operand, str] = {}
        """The results of the operators that apply stored weights, each with its layer's name."""
        self.graph = self._finish()

    @property
    def whole(self) -> Graph:
        """The graph with the nodes that only names lead to, for running it."""
        return replace(self.graph, nodes=self.graph.nodes + self.graph.unused, unused=())

    def embeddings(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """The result of each lookup of tokens, for these inputs of the graph."""
        return self.tokens.embeddings(dict(zip(self.graph.inputs, inputs, strict=True)))

    def _finish(self) -> Graph:
        for step in self.tape.steps:
            self._take(step)
        self.emitter.begin("output")
        outputs = {name: self._operand(output) for name, output in self.tape.outputs.items()}
        if self.last_escape is not None:
            outputs = {name: self._after_escape(each) for name, each in outputs.items()} or {
                "output": self.last_escape
            }
        if not outputs:
            raise ModelError("The model returns no real tensor. Wrap it in a module that returns one.")
        graph = self.names.finish(self.emitter, outputs)
        unruled = {
            self.weighted[node.output]: node
            for node in graph.nodes
            if node.output in self.weighted
            and isinstance(node.op, Opaque)
            and node.op.status == "unsupported"
        }
        layers = tuple(
            replace(unknown_layer(name, _UNRULED.format(node.op.label)), keys=node.keys)
            for name, node in unruled.items()
        )
        return replace(graph, unplaced=(*graph.unplaced, *layers))

    def _take(self, step: TapeStep) -> None:
        if step.results and all(slot.tokens for slot in step.results):
            self.tokens.follow(step)
        elif isinstance(step, Alias):
            self.names.module_ends(step.place.name, [self._operand(slot) for slot in step.ends])
        elif isinstance(step, Escape):
            self._escape(step)
        else:
            # A lookup does not read its tokens as numbers.
            operands = [] if isinstance(step, Lookup) else step.operands
            arguments = step.arguments if isinstance(step, Lookup) else mapped(self._operand, step.arguments)
            if step.place != self.place or not step.place.visit:
                self.emitter.begin(step.place.name)
            self.place, self.emitter.results = step.place, step.results
            self.emitter.dtypes = {self.known[slot]: slot.dtype for slot in operands}
            self.emitter.keys = step.keys if isinstance(step, Call) else ()
            results = self._results(step, arguments)
            self.known.update(zip(step.results, results, strict=True))
            made = zip(step.results, results, strict=True)
            self.values |= {slot: each for slot, each in made if isinstance(each, Value)}
            if isinstance(step, Call) and step.has_weights:
                self.weighted |= dict.fromkeys(results, step.place.name)
            if isinstance(step, Call) and step.matrix:
                self.emitter.matrices |= {each: step.matrix for each in results if isinstance(each, Value)}
            self.names.step_ends(step.place, results)
            decided = bool(operands) and all(slot in self.deciding for slot in operands)
            discrete = [slot for slot in step.results if decided or not slot.dtype.is_floating_point]
            self.deciding |= dict.fromkeys(discrete, self._real_operands(step))
            if self.last_escape is not None and not self.tainted.isdisjoint(leaves(_operands(arguments))):
                self.tainted.update(results)

    def _real_operands(self, step: TapeStep) -> list[Slot]:
        """The comparison that steers a branch is part of the branch, and no obstacle of its own."""
        return list({real: None for slot in step.operands for real in self.deciding.get(slot, [slot])})

    def _results(self, step: TapeStep, arguments: Any) -> list[Operand]:
        if isinstance(step, Lookup):
            try:
                return [self.tokens.embed(*arguments)]
            except NoRule as refusal:
                return [self._unknown("embedding", str(refusal), step.results[0].shape, [])]
        if isinstance(step, MissingResults):
            return [self._unknown("output", step.reason, (), [])]
        if isinstance(step, ImplicitCall):
            self.emitter.assume(step.assumption)
            self.emitter.unplaced += step.unread
            return [self.emitter.apply(step.op, self.emitter.as_value(arguments[0]))]
        if isinstance(step, Gather):
            return [gather(self.emitter, *arguments)]
        assert isinstance(step, Call)
        return self._call(step, arguments)

    def _operand(self, leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        if leaf not in self.known:
            self.known[leaf] = self._unknown("tokens", _FROM_TOKENS, leaf.shape, [])
        if self.last_escape is not None and self.known[leaf] not in self.tainted:
            self.emitter.begin("unrecorded")
            self.known[leaf], self.place = self._after_escape(self.known[leaf]), CallSite("")
        return self.known[leaf]

    def _after_escape(self, operand: Operand) -> Operand:
        assert self.last_escape is not None
        tainted = self.emitter.move(
            "unrecorded", lambda x, _: x, self.emitter.as_value(operand), self.last_escape
        )
        self.tainted.add(tainted)
        return tainted

    def _unknown(self, label: str, reason: str, shape: tuple[int, ...], operands: list[Operand]) -> Operand:
        """A node with no bound that cannot run. It reads the inputs, so it never passes for constant."""
        values = [each for each in operands if isinstance(each, Value)] + self.emitter.inputs
        return self.emitter.apply(Opaque(label, "unsupported", reason, shape), *dict.fromkeys(values))

    def _escape(self, step: Escape) -> None:
        if (step.place.name, step.reason) not in self.escapes:
            self.escapes.add((step.place.name, step.reason))
            operands = [self.known[slot] for slot in self._real_operands(step) if slot in self.known]
            self.emitter.begin(step.place.name)
            earlier = [] if self.last_escape is None else [self.last_escape]
            self.last_escape = self._unknown(step.label, step.reason, (), operands + earlier)
            self.place = CallSite("")

    def _call(self, call: Call, arguments: dict[str, Any]) -> list[Operand]:
        name = schema_of(call.operator).name
        if call.random:
            return [self._unknown(name, _RANDOM, slot.shape, _operands(arguments)) for slot in call.results]
        if any(slot.dtype.is_complex for slot in (*call.operands, *call.results)):
            return self._complex_call(call, arguments)
        try:
            converted, reason = self._convert(call, arguments), None
        except NoRule as refusal:
            converted, reason = [], str(refusal)
        results = []
        for index, slot in enumerate(call.results):
            result = converted[index] if index < len(converted) else None
            fits = result is not None and result.shape == slot.shape
            results.append(result if result and fits else self._opaque(call, arguments, index, reason))
        return results

    def _complex_call(self, call: Call, arguments: dict[str, Any]) -> list[Operand]:
        """A complex tensor has a last axis of 2 in the graph."""
        schema = schema_of(call.operator)
        shapes = [(*slot.shape, 2) if slot.dtype.is_complex else slot.shape for slot in call.results]
        args, kwargs = schema.split(arguments)
        kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT | schema.outs}
        try:
            on_reals = converter_for(schema, arguments)
            results = convert_complex(schema.name, on_reals, self.emitter, *args, **kwargs)
            if [result.shape for result in results] != shapes:
                raise NoRule("lipcheck has no rule for this form of it")
        except NoRule as refusal:
            return [self._unknown(schema.name, str(refusal), shape, _operands(arguments)) for shape in shapes]
        return results

    def _convert(self, call: Call, arguments: dict[str, Any]) -> list[Operand | None]:
        schema = schema_of(call.operator)
        converter = converter_for(schema, arguments)
        if converter is None:
            return []
        dtypes = {slot.dtype for slot in (*call.operands, call.results[0])}
        copies = (schema.is_view or schema.name in _COPIES) and len(dtypes) == 1
        if not (call.results[0].dtype.is_floating_point or copies or schema.name in DECISIONS):
            return []
        args, kwargs = schema.split(arguments)
        kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT | schema.outs}
        try:
            _signature(converter).bind(self.emitter, *args, **kwargs)
        except TypeError:
            raise NoRule(f"lipcheck has no rule for its form '{schema.overload}'") from None
        converted = converter(self.emitter, *args, **kwargs)
        return list(converted) if isinstance(converted, list | tuple) else [converted]

    def _opaque(self, call: Call, arguments: dict[str, Any], index: int, reason: str | None) -> Operand:
        name, slot = schema_of(call.operator).name, call.results[index]
        values = [each for each in _operands(arguments) if isinstance(each, Value)]
        run = runner_for(call, arguments, index)
        if not values:
            return Const(run())
        if reason is None and (
            name in _JUMPS or not slot.dtype.is_floating_point or "rounding_mode" in arguments
        ):
            return self.emitter.jump(name, run, slot.shape, *values)
        opaque = Opaque(name, "unsupported", reason or "lipcheck has no rule for it", slot.shape, run)
        quantised = any(leaf.dtype in (torch.qint8, torch.quint8) for leaf in call.operands)
        return self.emitter.apply(replace(opaque, fn=None) if quantised else opaque, *values)


def _operands(arguments: Any) -> list[Operand]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, Value | Const)]
