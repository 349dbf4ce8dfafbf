"""The names that `--until` takes. Each stands for every result, of every call, of what it names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from lipcheck.formats.pytorch.converters import Emitter
from lipcheck.formats.pytorch.scopes import joined
from lipcheck.formats.pytorch.tape import Alias, CallSite, Tape
from lipcheck.graph import Graph
from lipcheck.ops import Operand

_TORCH_LAYERS = "torch.nn.modules."


class Names:
    def __init__(self, module: nn.Module, path: str, tape: Tape) -> None:
        self.calls: dict[str, list[Sequence[Operand]]] = defaultdict(list)
        self.modules = {step.place.name for step in tape.steps if isinstance(step, Alias)}
        self.hidden = {joined(path, name) for name in _hidden_modules(module)}
        self.by_weight: dict[str, list[Sequence[Operand]]] = defaultdict(list)

    def module_ends(self, name: str, results: Sequence[Operand]) -> None:
        self.calls[name].append(results)

    def step_ends(self, place: CallSite, results: Sequence[Operand]) -> None:
        if place.owns_weight:
            self.by_weight[place.name].append(results[:1])

    def finish(self, emitter: Emitter, outputs: Mapping[str, Operand]) -> Graph:
        for name, output in outputs.items():
            for alias in {name, name.removeprefix("output.")}:
                emitter.alias(alias, output)
        layers = {name: calls for name, calls in self.by_weight.items() if len(calls) > 1}
        named = {name: calls for name, calls in layers.items() if name not in self.modules} | self.calls
        for name, calls in named.items():
            emitter.alias(name, *(result for results in calls for result in results))
            for number, results in enumerate(calls, 1) if len(calls) > 1 else ():
                emitter.alias(f"{name}#{number}", *results)
        graph = emitter.finish(list(outputs.values()))
        # A node can bear the name of a module whose own end is not known.
        barred = (self.modules | self.hidden) - self.calls.keys() - outputs.keys()
        return replace(graph, names={name: ends for name, ends in graph.names.items() if name not in barred})


def _hidden_modules(root: nn.Module) -> Iterator[str]:
    """The modules inside a program, whose calls are not seen, other than torch's own layers.

    Such a layer ends where its weight is used. Any other module may go on from there.
    """
    for path, module in root.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            if not module._c.qualified_name.removeprefix("__torch__.").startswith(_TORCH_LAYERS):  # type: ignore[union-attr]
                yield path
        elif isinstance(module, torch.fx.GraphModule):
            stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
            for name, kind in {entry for stack in stacks for entry in stack.values()}:
                if not (kind if isinstance(kind, str) else f"{kind.__module__}.").startswith(_TORCH_LAYERS):
                    yield joined(path, name)
