"""A model as it runs in its stored dtypes, which claims about its predictions must hold for.

A `Model` keeps only the real function, so this reads it once more and follows the dtypes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck.errors import RewriteError
from lipcheck.formats.implicit import VERSION_KEY
from lipcheck.formats.model import Model
from lipcheck.formats.runnable import GraphModule
from lipcheck.graph import Graph, Node, Shape, Value, run_flat
from lipcheck.graph.arithmetic import Arithmetic, Spelling
from lipcheck.graph.batch import split_inputs
from lipcheck.graph.constants import constants_in
from lipcheck.ops import Affine, Constant, Opaque, Weighted
from lipcheck.ops.base import largest

Run = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True, eq=False)
class Running:
    graph: Graph
    arithmetic: Arithmetic
    input_dtypes: tuple[torch.dtype, ...]
    run: Run = lambda _: None
    """The model's own flat outputs for a stack of inputs, or None where no runtime here can give them."""

    @property
    def input_dtype(self) -> torch.dtype:
        return self.input_dtypes[0]

    def emulate(self, samples: Tensor) -> Tensor:
        """The graph's outputs in the coarsest dtype, as `to_module` would give them."""
        dtype = next((each for each in self.arithmetic.default if each.itemsize > 1), torch.bfloat16)
        return run_flat(self.graph, samples.flatten(1).to(dtype)).double()


def as_it_runs(model: Model, graph: Graph, until: str | None) -> Running:
    """`graph` is the model's, cut at `until`."""
    if any(isinstance(node.op, Opaque) for node in graph.nodes):
        return _by_its_constants(model, graph)  # It has no bound, which the caller reports.
    return read_with_dtypes(model, graph, until)


def read_with_dtypes(model: Model, graph: Graph, until: str | None) -> Running:
    """`as_it_runs`, also for a model without a bound."""
    if model.source.format == "onnx":
        return _from_onnx(model, graph, until)
    module = model.to_module()
    if hasattr(module, VERSION_KEY) or (isinstance(module, GraphModule) and module.graph is model.graph):
        return _by_its_constants(model, graph)
    from lipcheck.formats.pytorch.running import TypedRecording, typed_values

    recording = TypedRecording(module, model.request, graph.inputs[0].shape)
    translation = recording.translation
    running = _typed(graph, translation.graph, until, translation.emitter.nodes, typed_values(translation))
    arithmetic = replace(running.arithmetic, tolerance=recording.tolerance(running.arithmetic.default[0]))
    for part in recording.nested:
        inner = _typed(part.graph, part.graph, None, part.emitter.nodes, typed_values(part)).arithmetic
        # Where the second reading was not taken, its values are unknown and only the default serves.
        default = _coarsest_first([*arithmetic.default, *inner.default]) if running.graph is graph else None
        arithmetic = replace(
            arithmetic,
            default=default or arithmetic.default,
            dtypes={
                **arithmetic.dtypes,
                **{n.output: inner.default for n in part.graph.nodes},
                **inner.dtypes,
            },
            spellings={**arithmetic.spellings, **inner.spellings},
        )

    def run(samples: Tensor) -> Tensor | None:
        return _laid_flat(recording.run(split_inputs(graph, samples.flatten(1)), until), graph)

    return replace(running, arithmetic=arithmetic, run=run)


def _from_onnx(model: Model, graph: Graph, until: str | None) -> Running:
    from lipcheck.formats.onnx.running import TypedTranslation

    # The file may be gone by now, and the model's reader of stored tensors still holds its document.
    translation = TypedTranslation(model.stored.__self__, model.request)  # type: ignore[attr-defined]
    again = translation.graph(translation.part)
    running = _typed(graph, again, until, translation.b.nodes, translation.typed)
    run_one = translation.runner(running.graph)

    def run(samples: Tensor) -> Tensor | None:
        stacks = split_inputs(graph, samples.flatten(1))
        return _laid_flat([run_one(*sample) or [] for sample in zip(*stacks, strict=True)], graph)

    return replace(running, run=run)


def _laid_flat(results: Sequence[Sequence[Tensor]] | None, graph: Graph) -> Tensor | None:
    """A row for each sample. None unless a runtime's results are the graph's outputs."""
    sizes = [value.size for value in graph.outputs]
    if not results or any([y.numel() for y in outputs] != sizes for outputs in results):
        return None
    return torch.stack([torch.cat([y.double().flatten() for y in outputs]) for outputs in results])


def _by_its_constants(model: Model, graph: Graph) -> Running:
    """For a file of matrices, or a rewritten model. `to_module` runs its graph in a single dtype."""
    dtypes = []
    for const in constants_in(graph):
        dtypes.append(const.tensor.dtype)
        with suppress(RewriteError, KeyError):
            dtypes += [model.stored(const.source).dtype] if const.source else []
    floats = _coarsest_first(dtypes)
    dtype = next((each for each in floats if each.itemsize > 1), torch.float32)
    tolerance = 0.0
    if any(node.op.kind == "implicit" for node in graph.nodes):
        from lipcheck.nn.solvers import default_tolerance

        tolerance = default_tolerance(dtype)
    running = Running(graph, Arithmetic((dtype,), tolerance=tolerance), (dtype,) * len(graph.inputs))
    return replace(running, run=running.emulate)


def _coarsest_first(dtypes: Iterable[torch.dtype]) -> tuple[torch.dtype, ...]:
    floats = {dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    return tuple(sorted(floats, key=lambda dtype: -torch.finfo(dtype).eps)) or (torch.float32,)


def _typed(
    checked: Graph,
    graph: Graph,
    until: str | None,
    applied: Sequence[Node],
    typed: Sequence[tuple[Value, torch.dtype]],
) -> Running:
    """`graph` is the second reading, and `applied` has its nodes as they were before any was rewritten."""
    default = _coarsest_first(dtype for _, dtype in typed)
    graph = graph.ending_at(graph.names.get(until, ())) if until else graph
    if _interface(graph) != _interface(checked):
        return Running(checked, Arithmetic(default), default[:1] * len(checked.inputs))
    dtypes: dict[Value, tuple[torch.dtype, ...]] = {}
    for value, dtype in typed:
        if (dtype.is_floating_point or dtype.is_complex) and dtype.to_real() not in dtypes.get(value, ()):
            dtypes[value] = (*dtypes.get(value, ()), dtype.to_real())
    # The inner steps of one operator go by the dtype of its result.
    for node in reversed(applied):
        for value in node.inputs if node.output in dtypes else ():
            dtypes.setdefault(value, dtypes[node.output][:1])
    spellings, written = {}, {node.output: node for node in applied}
    for node in graph.nodes:
        first = written.get(node.output)
        if first and (first.op is not node.op or first.inputs != node.inputs):
            steps, sources = _steps_behind(written, node.output, graph)
            spellings[node.output] = _spelling(steps, sources)
            inner = [
                dtype for step in steps for v in (*step.inputs, step.output) for dtype in dtypes.get(v, ())
            ]
            dtypes[node.output] = _coarsest_first(inner or default)
    first_types = dict(reversed(typed))
    given = tuple(first_types.get(value, default[0]) for value in graph.inputs)
    return Running(graph, Arithmetic(default, dtypes, spellings), given)


def _interface(graph: Graph) -> list[list[Shape]]:
    return [[value.shape for value in values] for values in (graph.inputs, graph.outputs)]


def _steps_behind(written: dict[Value, Node], value: Value, graph: Graph) -> tuple[list[Node], list[Value]]:
    """The nodes that the model runs for a value, back to the values that the graph has too."""
    steps, sources, seen = [written[value]], [], {value}
    for step in steps:
        for each in step.inputs:
            if each not in seen:
                seen.add(each)
                if each in graph.producers or each not in written:
                    sources.append(each)
                else:
                    steps.append(written[each])
    return steps, sources


def _spelling(steps: Sequence[Node], sources: Sequence[Value]) -> Spelling:
    factors, terms = [], []
    for op in (step.op for step in steps):
        if isinstance(op, Weighted):
            factors.append(largest(op.weight.tensor.double().abs().flatten(1).sum(1)))
            terms.append(op.bias)
        elif isinstance(op, Affine):
            factors.append(largest(op.slope.abs()))
            terms.append(op.shift)
        elif isinstance(op, Constant):
            terms.append(op.const)
    return Spelling(
        tuple(sources),
        sum(step.op.kind != "move" for step in steps),
        math.prod(max(1.0, factor) for factor in factors),
        sum(largest(term.tensor.double().abs()) for term in terms if term),
    )
