"""Nodes whose bound would rest on a value that the reader made up: a stand-in length, or stand-in tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import NodeProto

from lipcheck.formats.onnx.parts import TranslatedNode
from lipcheck.formats.onnx.step import MAKES_LAYERS
from lipcheck.formats.onnx.structure import all_nodes, domain_of, in_running_order, reads
from lipcheck.formats.onnx.translate import Translation, UnknownShape

_SIZES = ("Shape", "Size")
_SHAPED_BY_VALUES = {"Compress", "ConstantOfShape", "NonZero", "Range", "Unique"}
_SHAPED_BY_ARGUMENTS = {"Expand", "Pad", "Reshape", "Slice", "Split", "Tile", "TopK"}
_FROM_TOKENS = (
    "it uses the tokens other than through an embedding, as a padding mask does. Export the model with that "
    "mask as an input of its own, and hold it with --fix"
)


def nodes_of_unknown_shape(translation: Translation) -> dict[str, UnknownShape]:
    """By their first outputs."""
    return dict((*_by_stand_in_tokens(translation), *_by_stand_in_lengths(translation)))


def _by_stand_in_lengths(translation: Translation) -> Iterator[tuple[str, UnknownShape]]:
    """A convolution's norm grows with the length, and a matrix or a branch may be chosen by it."""
    interface = translation.interface
    if not (interface.advice and interface.lookups):
        return
    reason = f"the file leaves the input's size open. {interface.advice}"
    made_up = _constants_from(translation, [i.name for i in interface.inputs if i.is_open], sizes=True)
    for ran in _active(translation):
        weights = made_up.intersection(ran.node.input) if _is_layer(ran.node) else set()
        if weights or "Conv" in ran.node.op_type:
            yield ran.node.output[0], UnknownShape(reason, weights)
    for name, (node, _) in translation.branches.items():
        if node.input[0] in made_up and any(map(_is_layer, all_nodes([node]))):
            yield name, UnknownShape(reason, node.input)


def _by_stand_in_tokens(translation: Translation) -> Iterator[tuple[str, UnknownShape]]:
    if not (tokens := translation.interface.tokens):
        return
    made_up = _constants_from(translation, tokens, sizes=False)
    for ran in _active(translation):
        if constants := made_up.intersection(ran.read):
            yield ran.node.output[0], UnknownShape(_FROM_TOKENS, constants)
    for name, (node, _) in translation.branches.items():
        if node.input[0] in made_up:
            yield name, UnknownShape(_FROM_TOKENS, node.input)


def _constants_from(translation: Translation, inputs: Iterable[str], *, sizes: bool) -> set[str]:
    """The constants that are computed from these inputs' values, and with `sizes`, from any shape."""
    graph = translation.document.model.graph
    varying = {
        name for ran in translation.ran for name, entry in {**ran.read, **ran.made}.items() if entry.values
    }
    found, misshapen = set(inputs) - varying, set[str]()
    for node in all_nodes(in_running_order(graph.node, [item.name for item in graph.output])):
        if node.op_type in _SIZES:
            is_made_up = node.input[0] in misshapen or (
                sizes and any(node.input[0] in s for s in (varying, found))
            )
        else:
            is_made_up = not found.isdisjoint(reads(node))
            shaping = node.input[1:] if node.op_type in _SHAPED_BY_ARGUMENTS else ()
            shaping = node.input if node.op_type in _SHAPED_BY_VALUES else shaping
            if not (found.isdisjoint(shaping) and misshapen.isdisjoint(reads(node))):
                misshapen.update(node.output)
        if is_made_up:
            found.update(set(node.output) - varying)
    return found


def _active(translation: Translation) -> list[TranslatedNode]:
    return [ran for ran in translation.ran if any(entry.values for entry in ran.read.values())]


def _is_layer(node: NodeProto) -> bool:
    """An operator outside the standard may be a fused one."""
    return bool(domain_of(node.domain)) or ("", node.op_type) in MAKES_LAYERS
