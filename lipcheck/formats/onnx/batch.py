"""Tells whether an open axis counts samples, by reading the model again with that axis longer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.formats.onnx.step import Entry
from lipcheck.formats.onnx.structure import all_nodes
from lipcheck.formats.onnx.tensors import is_integer
from lipcheck.formats.onnx.translate import Translation, UnknownShape
from lipcheck.graph import Const, Node, Value
from lipcheck.ops import Activation, Conv, Dense, Diagonal, Expand, Opaque
from lipcheck.ops.decisions import Comparison, Decision, Ranking, Selection, Take

_MOST_SAMPLES = 37
_MOST_OTHER_LENGTHS = 4
_ENTRIES = 2**17
"""A small model is read with more samples, to show what starts only at some length."""
_ARITHMETIC = {"Add", "Clip", "Div", "Gemm", "MatMul", "Max", "Min", "Mul", "Pow", "Sub"}
_RESHAPES = {"Constant", "Flatten", "Identity", "If", "Reshape", "Squeeze", "Unsqueeze"}

Marks = dict[Value, Tensor]
"""For each value that can be followed, which of its entries depend on some chosen samples."""


def mixing_nodes(one: Translation, reread: Callable[[int], Translation]) -> dict[str, UnknownShape] | None:
    """The first outputs of the nodes that do not treat each sample as they treat a lone one.

    None if the model takes no second sample.
    """
    entries = sum(value.size for value in (*one.b.inputs, *(node.output for node in one.b.nodes)))
    affordable = min(max(2, _ENTRIES // max(1, entries)), _MOST_SAMPLES)
    # An axis of length 1 broadcasts, and so can hide the one length that the model is meant for.
    spread = {n for node in one.b.nodes if isinstance(node.op, Expand) for n in node.output.shape if n > 3}
    for samples in dict.fromkeys([affordable, 2, 3, *sorted(spread)[:_MOST_OTHER_LENGTHS]]):
        try:
            many = reread(samples)
        except ModelError:
            continue
        return _compared(one, many, samples)
    return None


def _compared(one: Translation, many: Translation, samples: int) -> dict[str, UnknownShape]:
    """Split the samples in two. No entry may depend on both halves, and each sample must reach as many
    entries as a lone one does, through the same constants. Dependence is exact, so no ReLU can hide it."""
    chosen = torch.randperm(samples, generator=torch.Generator().manual_seed(0)) < samples // 2
    pairs = list(zip(one.b.inputs, many.b.inputs, strict=False))
    alone = _followed(
        one, {single: torch.tensor(single.shape != x.shape).expand(single.shape) for single, x in pairs}
    )
    first, second = (
        _followed(many, {x: _of_samples(single, x, half) for single, x in pairs})
        for half in (chosen, ~chosen)
    )

    def keeps_apart(lone: Entry, entry: Entry) -> bool:
        if (lone.sized, len(lone.values)) != (entry.sized, len(entry.values)):
            return False
        return all(
            not (first[value] & second[value]).any()
            and int(first[value].sum()) == int(alone[single].sum()) * (samples // 2)
            and int(second[value].sum()) == int(alone[single].sum()) * (samples - samples // 2)
            for single, value in zip(lone.values, entry.values, strict=True)
            if single in alone and value in first
        )

    runs = {ran.node.output[0]: ran for ran in many.ran}
    reason = f"it does not keep samples apart along the open axis. {one.interface.batch_advice}"
    mixing = {name: UnknownShape(reason, node.input) for name, node in _branches_on_length(one, many).items()}
    for lone in one.ran:
        if not any(entry.values for entry in lone.made.values()):
            continue
        ran = runs.get(name := lone.node.output[0])
        if ran is None:
            continue  # It is in a branch on the batch's size.
        reads = [(lone.read[key], ran.read[key]) for key in lone.read.keys() & ran.read.keys()]
        results = [(lone.made[key], ran.made[key]) for key in lone.made.keys() & ran.made.keys()]
        if (
            not all(keeps_apart(*pair) for pair in results)
            or not all(_same_numbers(*pair, lone.node.op_type) for pair in reads)
            or _slides_along_it(
                lone.read, ran.read, lone.node.input[0] if "Conv" in lone.node.op_type else ""
            )
        ):
            mixing[name] = UnknownShape(reason)
    return mixing


def _branches_on_length(one: Translation, many: Translation) -> dict[str, NodeProto]:
    """Without those that only reshape, as exporters write for `squeeze`."""
    return {
        name: node
        for name, (node, taken) in one.branches.items()
        if many.branches.get(name, (node, taken))[1] != taken
        and any(inner.op_type not in _RESHAPES for inner in all_nodes([node]))
    }


def _same_numbers(lone: Entry, entry: Entry, op: str) -> bool:
    """A constant may be repeated for each sample, but not depend on their number. Shapes and indices may."""
    first, second = lone.held, entry.held
    if not isinstance(first, Const) or not isinstance(second, Const) or first.tensor is second.tensor:
        return True
    if is_integer(lone.dtype) and lone.dtype != TensorProto.BOOL and op not in _ARITHMETIC:
        return True
    if first.shape == second.shape:
        return first.tensor.equal(second.tensor)
    return first.tensor.unique().equal(second.tensor.unique())


def _slides_along_it(lone: Mapping[str, Entry], many: Mapping[str, Entry], image: str) -> bool:
    """Behind an obstacle no sample can be followed, while a convolution is still measured at its size."""
    return bool(image) and lone[image].operands[0].shape[2:] != many[image].operands[0].shape[2:]


def _of_samples(single: Value, x: Value, chosen: Tensor) -> Tensor:
    """The entries of an input that belong to the chosen samples. Without a batch axis, it belongs to none."""
    for axis, (lone, length) in enumerate(zip(single.shape, x.shape, strict=False)):
        if lone != length:
            marks = chosen[torch.arange(length) * len(chosen) // length]
            return marks.reshape(-1, *[1] * (len(x.shape) - axis - 1)).expand(x.shape)
    return torch.zeros(x.shape, dtype=torch.bool)


def _followed(translation: Translation, inputs: Marks) -> Marks:
    marks = dict(inputs)
    generator = torch.Generator().manual_seed(0)
    for node in translation.b.nodes:
        if _can_be_followed(node) and all(value in marks for value in node.inputs):
            marks[node.output] = _through(node, [marks[value] for value in node.inputs], generator)
    return marks


def _can_be_followed(node: Node) -> bool:
    """A decision may yet be rewritten into something with a bound. Any other obstacle stays one."""
    return isinstance(node.op, Decision) or not isinstance(node.op, Opaque)


def _through(node: Node, inputs: list[Tensor], generator: torch.Generator) -> Tensor:
    """NaN spreads through an operator to every entry that it touches. Layers are too dear to run."""
    op, shape = node.op, node.output.shape
    if not inputs:
        return torch.zeros(shape, dtype=torch.bool)
    if isinstance(op, Activation | Diagonal | Comparison | Selection):
        return reduce(torch.logical_or, inputs).expand(shape)
    if isinstance(op, Ranking):
        return inputs[0].any(op.axis, keepdim=True).expand(shape)
    if isinstance(op, Take):
        picked = op.pick(inputs[0], torch.zeros(inputs[1].shape, dtype=torch.int64))
        return picked | inputs[1] if inputs[1].shape == shape else picked
    if isinstance(op, Dense):
        return inputs[0].any(-1, keepdim=True).expand(shape)
    if isinstance(op, Conv):
        return inputs[0].flatten(1).any(1).reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    probes = ((1 + torch.rand(x.shape, generator=generator)).masked_fill_(x, torch.nan) for x in inputs)
    return op.run(*probes).isnan()
