"""Follows sizes through the code of TorchScript, whose calls cannot be watched."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from lipcheck.formats.size_uses import BRANCHES, CUTS, STEPS, SizeUse, is_out_of_reach

_READS = {"size", "numel", "stride"}
_SMOOTH = {
    "NumToTensor", "Int", "Float", "ScalarImplicit", "ListConstruct", "ListUnpack", "TupleConstruct",
    "TupleUnpack", "TupleIndex", "__getitem__", "slice", "list", "append", "add", "sub", "mul", "neg",
    "unchecked_cast",
}  # fmt: skip
_LISTS_PARTS = {"split", "unbind", "chunk", "tensor_split"}


def script_uses(root: nn.Module, longest: int) -> Iterator[SizeUse]:
    """No axis is known to be fixed, so every length counts. `longest` is that of the largest reading."""
    if not isinstance(root, torch.jit.ScriptModule):
        for child in root.children():
            yield from script_uses(child, longest)
    elif hasattr(root, "forward"):
        graph = root.inlined_graph
        # Freezing drops the branches that the module's settings rule out.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            graph = torch._C._freeze_module(root._c, [], False, False)._get_method("forward").graph  # type: ignore[attr-defined]
        sized: dict[int, bool] = {}
        for _ in range(2):  # A loop hands values back to its start.
            found = list(_visit(graph, sized, longest))
        yield from (SizeUse("The TorchScript code", what, steers=True) for what in found)


def _visit(block: Any, sized: dict[int, bool], longest: int) -> Iterator[str]:
    """`sized` has each value that comes from a size, and whether it was rounded or compared on the way."""
    for node in block.nodes():
        kind, inputs = node.kind().partition("::")[2].removesuffix("_"), list(node.inputs())
        kind = "__getitem__" if kind == "__getitem_" else kind
        read = [sized[value.unique()] for value in inputs if value.unique() in sized]
        takes_map = any(
            _is_tensor(value) and value.unique() not in sized and not _is_constant(value) for value in inputs
        )
        ends = list(node.outputs())
        if kind in ("If", "Loop"):
            yield from _branch(node, sized, longest)
        elif kind in _READS or (kind == "len" and (takes_map or _lists_parts(inputs[0]))):
            sized |= {value.unique(): False for value in ends}
        elif read and kind != "len" and not takes_map and not _takes_a_shape(kind):
            jumps = any(read) or kind not in _SMOOTH or (kind == "Int" and str(inputs[0].type()) == "float")
            sized |= {value.unique(): jumps for value in ends + inputs[:1] * (kind == "append")}
        elif any(read) and kind != "len":
            yield STEPS
        elif kind == "slice" and takes_map and inputs[1].toIValue() not in (0, 1):
            bounds = (value.toIValue() for value in inputs[2:])
            yield from (CUTS for bound in bounds if bound and is_out_of_reach(bound, [longest]))


def _branch(node: Any, sized: dict[int, bool], longest: int) -> Iterator[str]:
    inputs, blocks = list(node.inputs()), list(node.blocks())
    steered = any(value.unique() in sized for value in inputs[:2])
    if node.kind() == "prim::Loop":
        (body,) = blocks
        for before, inside, after in zip(inputs[1:], body.inputs(), body.outputs(), strict=True):
            if before.unique() in sized or after.unique() in sized:
                sized[inside.unique()] = sized.get(before.unique(), False) or sized.get(after.unique(), False)
        steered |= next(body.outputs()).unique() in sized
    for block in blocks:
        yield from _visit(block, sized, longest)
        for inside, result in zip([*block.outputs()][::-1], [*node.outputs()][::-1], strict=False):
            if inside.unique() in sized:
                sized[result.unique()] = sized.get(result.unique(), False) or sized[inside.unique()]
    raises = any(each.kind() == "prim::RaiseException" for block in blocks for each in block.nodes())
    if steered and not (raises and node.kind() == "prim::If"):
        sized |= {value.unique(): True for value in node.outputs()}
        works = (value for block in blocks for each in block.nodes() for value in each.outputs())
        if any(map(_is_tensor, (*node.outputs(), *works))):
            yield BRANCHES


def _is_tensor(value: Any) -> bool:
    return "Tensor" in str(value.type()) or value.type().kind() == "TensorType"


def _is_constant(value: Any) -> bool:
    return value.node().kind() == "prim::Constant"


def _lists_parts(value: Any) -> bool:
    return value.node().kind().removeprefix("aten::") in _LISTS_PARTS


def _takes_a_shape(kind: str) -> bool:
    return kind in ("zeros", "ones", "empty", "full")
