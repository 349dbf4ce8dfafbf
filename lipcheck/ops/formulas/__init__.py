"""A function of one variable that is spelt in several entrywise nodes, as one curve."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Box, Const, Graph, Node
from lipcheck.graph.digest import digest_of
from lipcheck.ops import activations
from lipcheck.ops.base import with_rank
from lipcheck.ops.curves import Curve
from lipcheck.ops.decisions import Comparison, Selection
from lipcheck.ops.entrywise import Activation, Add, Affine, Diagonal, Extremum, Mul
from lipcheck.ops.formulas.chain import Chain, Enclosure, shift_of
from lipcheck.ops.formulas.intervals import ZERO
from lipcheck.ops.formulas.subdivision import subdivided
from lipcheck.ops.moves import Expand, Reshape
from lipcheck.ops.opaque import Constant
from lipcheck.ops.roots import RootOfSquares
from lipcheck.ops.sizefree import AnyShift
from lipcheck.ops.spliced import Piece, Spliced


def is_entrywise(node: Node) -> bool:
    """Whether a formula can hold the node. A seam's jump must stay in sight, and `AnyShift` is unknown."""
    op = node.op
    if isinstance(op, RootOfSquares):
        return all(map(is_entrywise, op.total.nodes))
    if isinstance(op, Reshape | AnyShift):
        return type(op) is Reshape and op.shape == node.inputs[0].shape
    kinds = Activation | Add | Comparison | Diagonal | Expand | Extremum | Mul | Selection
    return isinstance(op, kinds) and all(tensor.isfinite().all() for tensor in _tensors_in(node))


def _tensors_in(node: Node) -> list[Tensor]:
    op = node.op
    if isinstance(op, Diagonal):
        return [op.slope, shift_of(op).magnitude]
    tensors = op.sides if isinstance(op, Selection) else [op.threshold] if isinstance(op, Comparison) else []
    return [tensor for tensor in tensors if tensor is not None]


class Formula:
    """Entrywise nodes with one source. Copies are left out, and a step that is repeated is done once."""

    def __init__(self, part: Graph) -> None:
        values, places = [part.inputs[0]], {part.inputs[0]: 0}
        steps: dict[Hashable, int] = {}
        nodes = []
        for node in _spelt_out(part):
            op, read = node.op, tuple(places[value] for value in node.inputs)
            if isinstance(op, Reshape | Expand):
                places[node.output] = read[0]
                continue
            if isinstance(op, Mul) and read[0] == read[1]:
                op, read = Activation(activations.power(2)), read[:1]
            if (step := (op.curve if isinstance(op, Activation) else digest_of(op), read)) not in steps:
                steps[step] = len(values)
                nodes.append(replace(node, op=op, inputs=tuple(values[place] for place in read)))
                values.append(node.output)
            places[node.output] = steps[step]
        self.graph = Graph(part.inputs, tuple(nodes), (values[places[part.outputs[0]]],))
        self.key = (*steps, places[part.outputs[0]])
        """Formulas with equal keys are the same function."""
        self.is_intricate = any(map(is_intricate, part.nodes))
        curves = [node.op.curve for node in nodes if isinstance(node.op, Activation)]
        tensors = [curve.values(Box.of(1.0, 1.0)).lo for curve in curves]
        self.shape = torch.broadcast_shapes(
            *(tensor.shape for tensor in (*tensors, *(each for node in nodes for each in _tensors_in(node))))
        )
        """That of its constants together."""

    def by_chain_rule(self, box: Box) -> Enclosure:
        return Chain(self.graph, self._broadcast(box)).result

    def _broadcast(self, box: Box) -> Box:
        shape = torch.broadcast_shapes(box.lo.shape, self.shape)
        return Box(box.lo.expand(shape), box.hi.expand(shape))

    def pooled(self, box: Box, most: int) -> Box:
        """Past `most` entries, those that have the same constants share one interval."""
        box = self._broadcast(box)
        lengths = with_rank(torch.empty(self.shape, device="meta"), box.lo.dim()).shape
        axes = [axis for axis, length in enumerate(lengths) if length == 1]
        if box.lo.numel() <= most or not axes:
            return box
        return Box(box.lo.amin(axes, keepdim=True), box.hi.amax(axes, keepdim=True))


def _spelt_out(part: Graph) -> Iterator[Node]:
    (x,) = part.inputs
    for node in part.nodes:
        if isinstance(op := node.op, RootOfSquares):
            for value, square in zip(node.inputs, op.total.inputs, strict=True):
                yield Node(node.name, Activation(activations.power(2)), (value,), square)
            yield from op.total.nodes
            node = replace(node, op=Activation(activations.power(0.5)), inputs=op.total.outputs)
        elif isinstance(op, Constant):  # The piece of a switch can hold one.
            node = replace(node, op=Affine(Const(ZERO.lo), op.const), inputs=(x,))
        elif isinstance(op, Activation) and isinstance(op.curve, Spliced) and is_intricate(node):
            node = replace(node, op=Activation(replace(op.curve, parts=tuple(map(_whole, op.curve.parts)))))
        yield node


def is_intricate(node: Node) -> bool:
    """Whether branches meet at the node, or it is a switch with a formula for a piece."""
    if isinstance(node.op, Activation) and isinstance(node.op.curve, Spliced):
        return any(map(_is_formula, node.op.curve.parts))
    return len(node.inputs) > 1


def _is_formula(piece: Piece) -> bool:
    return not piece.slope and sum(not isinstance(n.op, Affine | Constant) for n in piece.formula.nodes) > 1


def _whole(piece: Piece) -> Piece:
    """With its formula as one curve. One that has a pole stays, so that it still reports it."""
    if not _is_formula(piece):
        return piece
    formula, part = Formula(piece.formula), piece.formula
    proved = subdivided(formula.graph, piece.domain, 4 * budget.FORMULA_CELLS)
    op = Activation(Compound.of(formula, piece.domain, proved))
    whole = replace(part, nodes=(replace(part.nodes[-1], op=op, inputs=part.inputs),))
    return replace(piece, formula=whole) if proved.slopes.is_finite else piece


@dataclass(frozen=True, eq=False, kw_only=True)
class Compound(Curve):
    """A formula, with what is proved of it on a region. The chain rule holds on any box besides."""

    formula: Formula
    region: Box
    proved: Enclosure

    @staticmethod
    def of(formula: Formula, region: Box, proved: Enclosure) -> Compound:
        def fn(x: Tensor) -> Tensor:
            return formula.graph.run(x)[0]

        return Compound("formula", fn, (), (), formula=formula, region=region, proved=proved)

    def _on(self, box: Box) -> Enclosure:
        if box is self.region:
            return self.proved
        is_inside = (box.lo >= self.region.lo) & (box.hi <= self.region.hi)
        return self.formula.by_chain_rule(box).within(self.proved.where(is_inside))

    def values(self, box: Box) -> Box:
        return self._on(box).values

    def slopes(self, box: Box) -> Box:
        return self._on(box).slopes
