"""A module as torch runs it: with a dtype for each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lipcheck.errors import ConvergenceError, ModelError
from lipcheck.formats.model import Request
from lipcheck.formats.pytorch.containers import contents_of
from lipcheck.formats.pytorch.implicit import LAYERS
from lipcheck.formats.pytorch.inputs import exported_shapes
from lipcheck.formats.pytorch.invocation import Invocation, from_examples, from_shapes
from lipcheck.formats.pytorch.parts import read_parts
from lipcheck.formats.pytorch.passes import Nesting, Passes, passes_of
from lipcheck.formats.pytorch.reading import nested_call, settled
from lipcheck.formats.pytorch.record import shaped_calls
from lipcheck.formats.pytorch.solver_steps import RecordNested
from lipcheck.formats.pytorch.state import preserved, switch_to_eval
from lipcheck.formats.pytorch.translate import TapeTranslation
from lipcheck.graph import Graph, Shape, Value


class TypedRecording:
    """Of the module, or of the submodule that the request names."""

    def __init__(self, module: nn.Module, request: Request, shape: Shape) -> None:
        """`shape` is that of the first input, if the request does not tell it."""
        self.module, self._path = module, request.module or ""
        if request.module is not None:
            calls: Iterable[Invocation] = [_call_of_part(module, request, request.module)]
            self.module = module.get_submodule(request.module)
        elif request.example_inputs is not None:
            calls = from_examples(module, request.example_inputs, request.fix)
        else:
            shapes = request.input_shapes or exported_shapes(module) or [(None, shape)]
            calls = from_shapes(module, shapes, request.fix)
        self.nested: list[TapeTranslation] = []
        """Of the parts of implicit layers."""
        self.call, self.translation = settled(calls, partial(self._record, module))

    def _record(self, root: nn.Module, call: Invocation) -> tuple[Invocation, TapeTranslation]:
        record = self._record_nested
        with _inside(root, self._path, record) if self._path else passes_of(root, record) as passes:
            return call, TapeTranslation(passes.first(call), passes.module, passes.path)

    def _record_nested(self, left: list[Tensor], module: nn.Module, examples: Sequence[Tensor]) -> Graph:
        def attempt(call: Invocation) -> TapeTranslation:
            with passes_of(module, self._record_nested, Nesting(left)) as passes:
                return TapeTranslation(passes.first(call), passes.module, passes.path)

        self.nested.append(part := settled([nested_call(module, examples)], attempt))
        return part.graph

    def tolerance(self, dtype: torch.dtype) -> float:
        layers = (layer for layer in self.module.modules() if isinstance(layer, LAYERS))
        return max((layer.tolerance(dtype) for layer in layers), default=0.0)

    def run(self, stacks: Sequence[Tensor], until: str | None) -> list[list[Tensor]] | None:
        """Each sample's outputs, from a stack of samples for each input that varies.

        None where the samples are embeddings, or `until` names nothing that Python sees.
        """
        if [each.role for each in self.call.inputs if each.role != "held"] != ["real"] * len(stacks):
            return None
        results = []
        solvers = {name: each for name, each in self.module.named_modules() if isinstance(each, LAYERS)}
        with self._watching(until) as seen:
            for sample in map(iter, zip(*stacks, strict=True)):
                tensors = [
                    (next(sample).to(each.tensor) if each.role == "real" else each.tensor).clone()
                    for each in self.call.inputs
                ]
                args, kwargs = self.call.arguments(tensors)
                try:
                    returned = self.call.run(args, kwargs)
                except ConvergenceError as error:
                    raise ModelError(str(error)) from error
                _require_solved(solvers)
                found = seen or [
                    tensor
                    for name, tensor in _tensors(returned).items()
                    if until in (None, name, name.removeprefix("output."))
                ]
                if not found:
                    return None
                results.append([tensor.detach().cpu().double() for tensor in found])
                seen.clear()
        return results

    @contextmanager
    def _watching(self, until: str | None) -> Iterator[list[Tensor]]:
        """In eval mode, with a list that collects what that submodule returns."""
        seen: list[Tensor] = []
        part = dict(self.module.named_modules(prefix=self._path)).get(until or None)
        with ExitStack() as stack:
            for context in (preserved(self.module), torch.no_grad(), torch._C._DisableAutocast()):
                stack.enter_context(context)
            switch_to_eval(self.module)
            if part is not None and not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(
                    part.register_forward_hook(
                        lambda _, __, returned: seen.extend(map(torch.clone, _tensors(returned).values()))
                    )
                )
            yield seen


def typed_values(translation: TapeTranslation) -> list[tuple[Value, torch.dtype]]:
    """Each value with every dtype that it takes, in order."""
    return [(value, slot.dtype) for slot, value in translation.values.items()]


def _call_of_part(root: nn.Module, request: Request, name: str) -> Invocation:
    """As the model first makes it."""
    readings, _ = settled(shaped_calls(root, request), lambda call: read_parts(root, call, [name], None))
    return readings[name].call


@contextmanager
def _inside(root: nn.Module, path: str, record: RecordNested) -> Iterator[Passes]:
    """A nested recording leaves the mode alone, so it is set here."""
    part = root.get_submodule(path)
    first_name = next(name for name, each in root.named_modules() if each is part)
    with preserved(root):
        switch_to_eval(root)
        with passes_of(root, record, Nesting(path=first_name)) as passes:
            yield passes


def _require_solved(solvers: Mapping[str, nn.Module]) -> None:
    """A layer that is not strict only warns, and then returns something else than what was bounded."""
    for name, layer in solvers.items():
        if (converged := getattr(layer, "converged", None)) is not None and not converged.all():
            raise ModelError(
                f"'{name or type(layer).__name__}' stops before its tolerance on this data, so no radius "
                "holds for what it returns. Raise its max_iter or its tol."
            )


def _tensors(returned: Any) -> dict[str, Tensor]:
    found = contents_of("output", returned, lambda _: False).tensors
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}
