"""Readable, stable names for nodes: the PyTorch module path wherever the file lets it be recovered."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnx import NodeProto

from lipcheck.formats.onnx.step import OnnxNode

LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
SCOPES = "pkg.torch.onnx.name_scopes"
LATER_CALL = re.compile(r"_\d+$")

_PARAMETER = re.compile(
    r"(.+?)(?:\.parametrizations)?\.(?:weight|bias)(?:_quantized|_[ih]h_l\d+|\.original\d?)?"
)


class Namer:
    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        paths = {path for node in nodes if (path := _scope(node))}
        self._containers = {path[:end] for path in paths for end, mark in enumerate(path) if mark == "."}
        self._computed = {name for node in nodes if node.op_type != "Identity" for name in node.output}
        self._added_to = {
            name: node
            for node in nodes
            if node.op_type == "Add" and len(node.input) == 2
            for name in node.input
        }

    def name(self, node: NodeProto) -> str:
        scope, owner = _scope(node), self._owner(node)
        if scope and scope not in self._containers and (node.metadata_props or not owner):
            return scope
        if owner:
            return owner
        if scope:
            return f"{scope}/{node.name.rpartition('/')[2] or node.op_type}"
        output = next(filter(None, node.output), "")
        return node.name.removeprefix("/") or (f"{node.op_type}_{output}" if output.isdigit() else output)

    def keys(self, step: OnnxNode) -> tuple[str, ...]:
        """Those of the node's matrices, and the one that the submodule which ran it would have for them."""
        if step.op in ("RNN", "GRU", "LSTM"):  # Each of their matrices has a row of its own.
            return ()
        entries = [entry for entry in step.entries if entry]
        matrices = (entry for entry in entries if any(len(each.shape) > 1 for each in entry.operands))
        keys = {key for entry in matrices for key in entry.keys}
        modules = [_scope(step.node), None if keys else self._owner(step.node)]
        if step.op.startswith("Conv") and modules[0] and not keys:
            # The older exporter numbers a later call, which may be at another size.
            modules.append(LATER_CALL.sub("", modules[0]))
        return tuple(sorted(keys | {f"{module}.weight" for module in modules if module}))

    def _owner(self, node: NodeProto) -> str | None:
        """The module whose parameter the node reads. A MatMul's weight loses its name; its bias keeps it."""
        names = list(node.input)
        if node.op_type == "MatMul" and node.output and (bias := self._added_to.get(node.output[0])):
            names += bias.input
        matches = (_PARAMETER.fullmatch(name) for name in names if name not in self._computed)
        return next((match[1] for match in matches if match), None)


def keys_behind(step: OnnxNode, output: str) -> frozenset[str]:
    """For a constant result. The older exporter stores equal weights once, and names each copy."""
    if step.op == "Identity" and _PARAMETER.fullmatch(output):
        return frozenset([output])
    entries = step.entries[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(step.op)]
    return frozenset[str]().union(*(entry.keys for entry in entries if entry))


def _scope(node: NodeProto) -> str | None:
    # A layer with a BatchNorm folded into it is recorded as that BatchNorm. Its weight has the better name.
    if node.op_type in LAYERS and "BatchNorm" in note_of(node, "pkg.torch.onnx.class_hierarchy"):
        return None
    return "".join((modules_of(node) or ())[-1:])


def note_of(node: NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")


def modules_of(node: NodeProto) -> tuple[str, ...] | None:
    """The submodules that were running the node, outermost first, if one of PyTorch's exporters says."""
    if scopes := note_of(node, SCOPES):
        return tuple(filter(None, re.findall(r"'([^']*)'", scopes)[:-1]))
    if not node.name.startswith("/"):
        return None
    # The older exporter repeats a container's name in its numbered children: /layer1/layer1.0/conv1/Conv.
    parts: list[str] = []
    paths = []
    for part in node.name.split("/")[1:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
        paths.append(".".join(parts))
    return tuple(paths)
