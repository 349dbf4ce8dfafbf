"""Reads submodules on their own, each at the moment when the model calls it.

So a part has the shapes, the constant arguments and the attributes that it has inside the model, and nothing
else in the model has to be translated.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor

from lipcheck.errors import ModelError, UsageError
from lipcheck.formats.aliases import owner_of, with_ties
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.ends import pruned
from lipcheck.formats.pytorch.inputs import argument_names
from lipcheck.formats.pytorch.invocation import Invocation
from lipcheck.formats.pytorch.passes import Nesting, Passes, passes_of
from lipcheck.formats.pytorch.reading import ModuleGraph, checked, read_nested, settled
from lipcheck.formats.pytorch.scopes import ModuleCall, ties_of
from lipcheck.formats.pytorch.tape import Alias, ImplicitCall, Tape, leaves
from lipcheck.formats.pytorch.translate import TapeTranslation
from lipcheck.graph import Box, Graph
from lipcheck.report import prefixes

_HOLDERS = (nn.Module, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LEAKS = "besides what it returns, the model uses a tensor that it computes. Choose a module around both"
_VARIES = "the model calls it differently from one run to the next"
_UNSURE = "it is called after the input has left torch, so its settings and masks may depend on the input"
_AFTER_ESCAPE = (
    "The model's path depends on its input, and '{}' is bounded as it was called on the path that was taken."
)


@dataclass
class _Submodule:
    calls: list[Tape] = field(default_factory=list)
    """Of the model's first run."""
    repeated: int = 0
    distinct: list[tuple[Tape, ModuleGraph]] = field(default_factory=list)
    fault: str | None = None


def names_of_parts(root: nn.Module, ran: Set[str], used: Set[str], *, escaped: bool) -> tuple[str, ...]:
    """Under each of their names. TorchScript does not show what runs, so all of its modules count.

    So do all that can be called once the input has left torch, as another input may take another path. And so
    do those whose weights are `used` without a call, so that a glob which matches one is refused.
    """
    owners = {prefix for key in with_ties(used, ties_of(root)) for prefix in prefixes(owner_of(key))}
    modules = {
        module
        for path, module in root.named_modules()
        if path in ran
        or isinstance(module, torch.jit.ScriptModule)
        or (escaped and type(module).forward is not nn.Module.forward)
        or (path in owners and type(module) not in _HOLDERS)
    }
    return tuple(
        path for path, module in root.named_modules(remove_duplicate=False) if path and module in modules
    )


def read_parts(
    root: nn.Module, call: Invocation, names: Sequence[str], input_range: Box | None
) -> tuple[dict[str, ModuleGraph], tuple[str, ...]]:
    """The reading of each, and the names of all that could have been asked for."""
    paths = {name: path_of(root, name) for name in names}
    with passes_of(root, read_nested) as passes:
        scout = _PartRecorder(
            root, passes, {path: _Submodule() for path in paths.values()}, input_range, call.holds
        )
        passes.on_entry = scout.visit
        tape = passes.first(call)
        scout.repeating, generator = True, torch.Generator().manual_seed(1)
        passes.first(replace(call, inputs=tuple(each.redrawn(generator) for each in call.inputs)))
        pruned(tape)
        leaking = {step.place.name for step in tape.steps if isinstance(step, Alias) and step.leaks}
        assumptions = tuple(call.assumptions)
        readings = {}
        for name, path in paths.items():
            part = scout.parts[path]
            if not part.distinct and tape.escaped:
                raise UsageError(
                    f"The model's path depends on its input, and the one taken does not reach '{name}'. "
                    "Choose other modules, or bound this one as a model of its own."
                )
            if not part.distinct:
                raise UsageError(
                    f"The model's input does not reach '{name}' through a call of it. Choose a module that "
                    "the model calls, or limit its weights with --max-layer."
                )
            if part.repeated != len(part.calls):
                part.fault = _VARIES
            fault = _LEAKS if path in leaking else part.fault
            reading = _refusal(root, path, part, fault) if fault else _side_by_side(part)
            added = (*reading.graph.assumptions, *assumptions, *[_AFTER_ESCAPE.format(name)] * tape.escaped)
            readings[name] = replace(reading, graph=replace(reading.graph, assumptions=added))
        return readings, names_of_parts(root, passes.ran, passes.keys_in(tape), escaped=tape.escaped)


def path_of(root: nn.Module, name: str) -> str:
    """The first name of a module that has several."""
    modules = dict(root.named_modules(remove_duplicate=False))
    if not name or name not in modules:
        known = [path for path in modules if path]
        nearest = difflib.get_close_matches(name, known, n=3, cutoff=0.4) or known[:3] or ["the whole model"]
        raise UsageError(f"The model has no submodule '{name}'. Try one of: {', '.join(nearest)}.")
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise ModelError(f"'{name}' is TorchScript, whose calls cannot be seen. Use the Python module.")
    return next(path for path, module in modules.items() if module is modules[name])


@dataclass
class _PartRecorder:
    root: nn.Module
    passes: Passes
    parts: dict[str, _Submodule]
    input_range: Box | None
    holds: bool
    repeating: bool = False

    def visit(self, entry: ModuleCall) -> None:
        if entry.path not in self.parts:
            return
        recorder, part = self.passes.recorder, self.parts[entry.path]
        nesting = Nesting([], entry.path, recorder.memory)
        with recorder.suspended():
            call = self._invocation(entry, part)
            settled([call], lambda call: self._read(call, part, nesting))
            for tensor in nesting.left:
                recorder.memory.adopt(tensor)

    def _invocation(self, entry: ModuleCall, part: _Submodule) -> Invocation:
        """After an escape, a tensor that looks constant may not be, so every real one is an input."""
        recorder, module = self.passes.recorder, self.root.get_submodule(entry.path)
        escaped, depends = recorder.tape.escaped, recorder.memory.depends_on_input
        arguments = (
            dict(zip(argument_names(module, len(entry.args)), entry.args, strict=False)) | entry.kwargs
        )
        contents = contents_of("", arguments, depends)
        if any(map(is_functorch_wrapped_tensor, contents.tensors.values())):
            raise ModelError(f"'{entry.path}' is called under torch.vmap. Choose a module around that call.")
        if contents.closed:
            raise ModelError(
                f"'{entry.path}' is given a {contents.closed}, whose tensors cannot be listed. "
                "Choose a module that takes tensors."
            )
        is_followed = (
            isinstance(leaf, Tensor) and (leaf.is_floating_point() or depends(leaf))
            for leaf in leaves(arguments)
        )
        if escaped and not (all(is_followed) and arguments.keys() >= set(argument_names(module, 0))):
            part.fault = _UNSURE
        suffix = f"#{len(part.distinct) + 1}" if part.distinct else ""
        varying: dict[str, Tensor] = {
            name + suffix: tensor
            for name, tensor in contents.tensors.items()
            if depends(tensor) or (escaped and tensor.is_floating_point())
        }
        call = Invocation.of(entry.target, entry.args, entry.kwargs, varying)
        tied = f"'{entry.path}' is given one tensor in several places, and that counts as one input."
        return replace(
            call,
            shared=(*self.root.modules(), *contents.tensors.values()),
            assumptions=(tied,) * (len(call.inputs) < len(varying)),
            holds=self.holds,
        )

    def _read(self, call: Invocation, part: _Submodule, nesting: Nesting) -> None:
        with passes_of(self.root, read_nested, nesting) as passes:
            tape = passes.first(call)
            if not call.inputs:
                if tape.escaped:
                    raise ModelError(
                        f"'{nesting.path}' gets its input by no argument. Choose a module around it."
                    )
            elif self.repeating:
                earlier = part.calls[part.repeated : part.repeated + 1]
                part.repeated += 1
                if not any(each.escaped or _is_same(each, tape) for each in earlier):
                    part.fault = _VARIES
            else:
                part.calls.append(tape)
                # An implicit layer's operator is not compared, so two calls of one may differ unseen.
                solves = any(isinstance(step, ImplicitCall) for step in tape.steps)
                if solves or not any(_is_same(each, tape) for each, _ in part.distinct):
                    part.distinct.append((tape, checked(passes, call, tape, self.input_range)))


def _is_same(a: Tape, b: Tape) -> bool:
    shapes = [[(slot.shape, slot.dtype) for slot in each.inputs.values()] for each in (a, b)]
    return shapes[0] == shapes[1] and pruned(a).compared(pruned(b))[0] is None


def _refusal(root: nn.Module, path: str, part: _Submodule, reason: str) -> ModuleGraph:
    tape, reading = part.distinct[0]
    tape.escape_first("call", reason, path)
    return replace(reading, graph=TapeTranslation(tape, root.get_submodule(path), path).graph)


def _side_by_side(part: _Submodule) -> ModuleGraph:
    """One graph for calls that differ. Its constant is the largest of theirs."""
    first, *others = (reading for _, reading in part.distinct)
    graph = first.graph
    for number, other in enumerate((reading.graph for reading in others), 2):
        graph = Graph(
            inputs=graph.inputs + other.inputs,
            nodes=graph.nodes + tuple(replace(node, name=f"{node.name}#{number}") for node in other.nodes),
            outputs=graph.outputs + other.outputs,
            unplaced=graph.unplaced + other.unplaced,
            assumptions=tuple(dict.fromkeys(graph.assumptions + other.assumptions)),
        )
    return replace(first, graph=graph)
