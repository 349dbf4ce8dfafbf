"""Follows what a file computes from shapes, by the constants that its readings at several sizes fold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from onnx import NodeProto

from lipcheck.formats.model import Request
from lipcheck.formats.onnx.document import Document
from lipcheck.formats.onnx.inputs import interface_of
from lipcheck.formats.onnx.parts import TranslatedNode
from lipcheck.formats.onnx.roles import MOVES_TOKENS
from lipcheck.formats.onnx.step import Entry
from lipcheck.formats.onnx.translate import Translation
from lipcheck.formats.size_uses import BRANCHES, CUTS, STEPS, SizeUse, enlarges_by_a_fraction, is_out_of_reach
from lipcheck.graph import Const

_KEEPS = MOVES_TOKENS - {"Cast"} | {"Add", "ConstantOfShape", "Mul", "Neg", "Shape", "Size", "Sub", "Where"}
_ROUNDS = {"Cast", "CastLike", "Ceil", "Div", "Floor", "ReduceProd", "Round"}
"""Harmless where the readings show how the result follows the size."""


def size_uses(document: Document, requests: Sequence[Request]) -> Iterator[SizeUse]:
    """`requests` has one for each reading, the one at the given size first."""
    first, *others = (Translation(document, interface_of(document, request)).ran for request in requests)
    twins = [{ran.node.output[0]: ran for ran in other} for other in others]
    from_shapes: set[str] = set()
    for ran in first:
        node = ran.node
        runs = [ran, *(twin[node.output[0]] for twin in twins if node.output[0] in twin)]
        if node.op_type in ("Shape", "Size") or (not _is_active(ran) and from_shapes.intersection(ran.read)):
            from_shapes.update(ran.made)
        # A file that fixes its size does not show which of the numbers that it takes from shapes would grow.
        sized = [name for name in ran.read if name in from_shapes and (not twins or _differs(runs, name))]
        if node.op_type == "Slice" and _is_active(ran) and _cuts_beyond(runs):
            yield SizeUse(f"The node '{ran.name}'", CUTS)
        elif node.op_type in ("Resize", "Upsample") and enlarges_by_a_fraction(_scales(ran)):
            yield SizeUse(f"The node '{ran.name}'", STEPS)
        elif sized and not _is_active(ran) and not _is_shown(runs, sized, alone=not twins):
            what = STEPS if node.op_type in _ROUNDS else BRANCHES
            yield SizeUse(f"The node '{ran.name}'", what, steers=True)


def _is_active(ran: TranslatedNode) -> bool:
    return any(entry.values for entry in ran.made.values())


def _numbers(entry: Entry) -> torch.Tensor:
    return torch.cat([each.tensor.double().flatten() for each in entry.operands if isinstance(each, Const)])


def _scales(ran: TranslatedNode) -> list[float]:
    """Its sizes are whole, and a region of interest lies in [0, 1], so those can be among them."""
    given = [number for each in ran.node.attribute for number in (each.f, *each.floats)]
    read = [ran.read[name] for name in ran.node.input[1:] if name and not ran.read[name].values]
    return given + [number for entry in read for number in _numbers(entry).tolist()]


def _differs(runs: Sequence[TranslatedNode], name: str) -> bool:
    first, *others = (_numbers({**ran.read, **ran.made}[name]) for ran in runs)
    return not all(map(first.equal, others))


def _is_shown(runs: Sequence[TranslatedNode], sized: Sequence[str], *, alone: bool) -> bool:
    node, read = runs[0].node, runs[0].read
    if node.op_type in _KEEPS:
        return True
    if node.op_type in _ROUNDS:
        return alone or _differs(runs, node.output[0]) or _is_ratio(node, sized)
    if node.op_type != "Equal":
        # What is done at each place of a constant map shows in the readings. A count of its places does not.
        is_map = all(len(read[name].operands[0].shape) > 1 for name in sized) and "Cum" not in node.op_type
        return is_map and (alone or _differs(runs, node.output[0]))
    # Exporters look for the -1 that stands for a length to keep, and compare lengths that are always equal.
    fixed = [_numbers(entry) for name, entry in read.items() if name not in sized or alone]
    same = all(_numbers(ran.made[node.output[0]]).all() for ran in runs) and len(sized) == 2 and not alone
    return same or any(bool((numbers < 1).all()) for numbers in fixed)


def _is_ratio(node: NodeProto, sized: Sequence[str]) -> bool:
    return node.op_type == "Div" and len(sized) == 2


def _cuts_beyond(runs: Sequence[TranslatedNode]) -> bool:
    node = runs[0].node
    given = {each.name: list(each.ints) for each in node.attribute}
    for role, name in zip(("starts", "ends", "axes", "steps"), node.input[1:], strict=False):
        if name and (runs[0].read[name].values or _differs(runs, name)):
            given[role] = []
        elif name:
            given[role] = [int(number) for number in _numbers(runs[0].read[name])]
    shapes = [ran.read[node.input[0]].operands[0].shape for ran in runs]
    for role in ("starts", "ends", "steps"):
        for axis, bound in zip(given.get("axes") or range(len(shapes[0])), given.get(role, ()), strict=False):
            lengths = [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]
            if len(set(lengths)) > 1 and is_out_of_reach(bound, lengths):
                return True
    return False
