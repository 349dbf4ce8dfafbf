"""Rows for the constant matrices that multiply something outside a dense or convolution node.

A matrix that meets an activation is followed through every node, until one shows that it is no layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lipcheck.graph import Const, Graph, Node, StoredLayer, Value, leading_to
from lipcheck.ops.decisions import Comparison, Ranking
from lipcheck.ops.entrywise import Add, Affine, Entrywise, Mul
from lipcheck.ops.inner import Distinct, matrix_layer, unknown_layer
from lipcheck.ops.layers import Dense
from lipcheck.ops.moves import Concat, Copying, Move, Reshape
from lipcheck.ops.normalization import Normalizing, Standardize
from lipcheck.ops.opaque import Constant, Opaque
from lipcheck.ops.pooling import Resample, Sum
from lipcheck.ops.products import MatMul
from lipcheck.ops.vector import LogSoftmax, Softmax

Role = Literal["keeps", "scales", "sums", "multiplies", "projects", "weighs"]
"""What a node does with what it reads. One that `projects` or `weighs` makes new activations of it."""
State = Literal["held", "gain", "factor", "unsized"]
"""A value holds a matrix, has it as an entrywise gain, or is a product with it that a sum would make a layer.

An `unsized` factor counts as a layer unless it turns out to be a rotation or a mask.
"""

_HIDES = -1e4
"""A shift this low only hides entries from a softmax."""
_MOST_TRACED = 2**26
_COMBINED = (
    "a value that holds the weights '{}' multiplies activations. Apply them as a plain layer, or pass a "
    "table through a dense or normalisation layer first"
)


@dataclass(frozen=True, eq=False)
class Unsized(Move):
    """Stands for a node behind an unknown shape."""

    role: Role
    matrix: tuple[str, State] | None
    vector: Const | None
    """One by which it scales its input."""


def long_axes(const: Const) -> list[int]:
    """Counted from the end. An axis along which it is only broadcast is none."""
    return [i for i in range(-len(const.shape), 0) if const.shape[i] > 1 and const.tensor.stride(i)]


def is_matrix(const: Const) -> bool:
    """A mask is none."""
    if len(long_axes(const)) < 2:
        return False
    entries = _compact(const)
    return not (((entries == 0) | (entries == 1)).all() or ((entries == 0) | (entries <= _HIDES)).all())


def _compact(const: Const) -> Tensor:
    axes = long_axes(const)
    return const.tensor[tuple(slice(None) if i in axes else 0 for i in range(-len(const.shape), 0))]


def hidden_layers(graph: Graph, read: Mapping[Value, str]) -> tuple[StoredLayer, ...]:
    """`read` names a stored matrix that went into a value, for the nodes that do not show theirs."""
    spread, seen = _spreading(graph), Distinct()
    layers = (*_products(graph, spread, read), *_stacks(graph, spread), *_followed(graph, spread, read))
    return tuple(filter(None, map(seen.take, layers)))


def _scale(node: Node) -> Const | None:
    return (
        node.op.scale if isinstance(node.op, Affine) and node.op.scale and long_axes(node.op.scale) else None
    )


def _name(const: Const, node: Node, read: Mapping[Value, str]) -> str:
    return const.source or read.get(node.output) or node.name


def _without_bound(name: str) -> StoredLayer:
    return replace(
        unknown_layer(name.removesuffix(".weight"), _COMBINED.format(name), "unknown"), keys=(name,)
    )


def _with_norm(name: str, matrix: Const) -> StoredLayer:
    row = name.removesuffix(".weight")
    return replace(matrix_layer(row, row, matrix), oriented=False, keys=(name,))


def _is_summed(graph: Graph, node: Node, scale: Const) -> bool:
    axes = {axis % len(node.output.shape) for axis in long_axes(scale)}
    readers = [each.op for each in graph.consumers.get(node.output, ())]
    return bool(readers) and all(isinstance(op, Sum) and axes & set(op.axes) for op in readers)


def _is_joined(graph: Graph, node: Node) -> bool:
    """Whether its result goes into a sum or a stack with others."""
    return any(
        isinstance(each.op, Add | Concat)
        or (isinstance(each.op, Reshape | Affine) and not _scale(each) and _is_joined(graph, each))
        for each in graph.consumers.get(node.output, ())
    )


def _is_in_norm(graph: Graph, node: Node) -> bool:
    """Whether it is the gain of a normalisation layer, or the bias behind that gain."""
    before = graph.producers.get(node.inputs[0])
    if before is None or not isinstance(node.op, Affine):
        return False
    if node.op.scale:
        return isinstance(before.op, Standardize)
    return (gain := _scale(before)) is not None and is_matrix(gain) and _is_in_norm(graph, before)


def _spreading(graph: Graph) -> set[Node]:
    """The scales that multiply one activation by several of their entries, as a layer does and no gain."""
    copies: dict[Value, Node] = {}
    for node in graph.nodes:
        is_entrywise = isinstance(node.op, Entrywise) and all(each in copies for each in node.inputs)
        if is_entrywise or (isinstance(node.op, Copying) and not isinstance(node.op, Unsized)):
            copies[node.output] = node
    scales = {
        node: scale
        for node in copies.values()
        if (scale := _scale(node)) and (len(long_axes(scale)) > 1 or _is_joined(graph, node))
    }
    chain = Graph((), leading_to(list(copies.values()), [node.output for node in scales]), ())
    # Each entry carries the number of the activation that it is a copy of.
    numbers: dict[Value, Tensor] = {}
    found, count = set[Node](), 1
    for node in chain.nodes:
        for value in node.inputs:
            if value not in chain.producers and value not in numbers and value.size <= _MOST_TRACED:
                numbers[value] = torch.arange(count, count + value.size).double().reshape(value.shape)
                count += value.size
        if node.output.size <= _MOST_TRACED and all(value in numbers for value in node.inputs):
            own = [numbers[value] for value in node.inputs]
            if isinstance(node.op, Copying):
                own = [node.op.run(*own)]
            numbers[node.output] = own[0] if len(own) == 1 else max(own, key=lambda each: len(each.unique()))
        if node in scales and (node.output not in numbers or _meet(numbers[node.output], scales[node])):
            found.add(node)
        for value in (*chain.released[node], *(() if node.output in chain.consumers else [node.output])):
            numbers.pop(value, None)
    return found


def _meet(numbers: Tensor, scale: Const) -> bool:
    """Whether some number other than 0 stands at two entries of the scale."""
    axes = long_axes(scale)
    rows = numbers.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    distinct, places = rows.reshape(len(rows), -1).unique(return_inverse=True)
    entries = torch.arange(len(rows))[:, None].expand_as(places)
    one = entries.new_zeros(len(distinct)).scatter_(0, places.flatten(), entries.flatten())
    return bool(((one[places] != entries) & (distinct[places] != 0)).any())


def _products(graph: Graph, spread: set[Node], read: Mapping[Value, str]) -> Iterator[StoredLayer]:
    """A sum over one axis of W * x applies W or its transpose, or takes a part of that."""
    for node in graph.nodes:
        if (scale := _scale(node)) and (rank := len(long_axes(scale))) > 1:
            is_summed = _is_summed(graph, node, scale)
            if node in spread:
                is_layer = is_summed or is_matrix(scale)
            else:
                is_layer = is_summed and is_matrix(scale) and not _is_in_norm(graph, node)
            if is_layer and is_summed and rank == 2:
                yield _with_norm(_name(scale, node, read), Const(_compact(scale), scale.source))
            elif is_layer:
                yield _without_bound(_name(scale, node, read))


def _rows_and_columns(graph: Graph, spread: set[Node]) -> Iterator[tuple[Node, Const]]:
    terms: dict[Value, list[tuple[Node, Const]]] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Dense) and op.weight.source:
            yield node, op.weight
        elif (scale := _scale(node)) and (node in spread or _is_summed(graph, node, scale)):
            yield node, scale
        elif isinstance(op, Unsized) and op.vector:
            terms[node.output] = [(node, op.vector)]
        elif isinstance(op, Unsized) and all(value in terms for value in node.inputs):
            own = [term for value in node.inputs for term in terms[value]]
            # Without shapes, two scaled terms cannot be told from a blend of two activations.
            if op.role == "sums" or len(own) > 2:
                yield from own
            terms |= {node.output: own[-2:]} if op.role == "keeps" else {}


def _stacks(graph: Graph, spread: set[Node]) -> Iterator[StoredLayer]:
    """Vectors that act as rows or columns. A file may store each alone, so all of one length count as one."""
    stacks: dict[object, dict[object, tuple[Node, Const]]] = defaultdict(dict)
    for node, vector in _rows_and_columns(graph, spread):
        if len(long_axes(vector)) == 1:
            entries = _compact(vector)
            identity = entries.data_ptr() if vector.source else tuple(entries.tolist())
            stacks[len(entries), isinstance(node.op, Dense) and vector.source][identity] = node, vector
    for stack in stacks.values():
        nodes, vectors = zip(*stack.values(), strict=True)
        source = vectors[0].source if len({each.source for each in vectors}) == 1 else None
        if len(vectors) > 1:
            matrix = torch.stack([_compact(each).double() for each in vectors])
            yield _with_norm(vectors[0].source or nodes[0].name, Const(matrix, source))


def _role(node: Node) -> Role:
    op = node.op
    if isinstance(op, Unsized):
        return op.role
    if isinstance(op, Softmax | LogSoftmax):
        return "weighs"
    if isinstance(op, Normalizing) or op.kind in ("linear", "recurrent", "implicit"):
        return "projects"
    if isinstance(op, Ranking | Comparison) and op.label.lower() != "sign":
        return "weighs"
    if isinstance(op, Opaque) and op.status == "unsupported":
        if not node.output.shape:  # It stands for a branch, and has no result.
            return "projects"
        if op.label == "embedding" or "grid" in op.label.lower():  # These only look up.
            return "keeps"
        return "multiplies" if len(node.inputs) > 1 else "keeps"
    if isinstance(op, Sum | Resample):
        return "sums"
    return "multiplies" if isinstance(op, MatMul) else "scales" if isinstance(op, Mul) else "keeps"


def _started(graph: Graph, node: Node, read: Mapping[Value, str]) -> Iterator[tuple[str, State]]:
    op = node.op
    if isinstance(op, Unsized) and op.matrix:
        yield op.matrix
    elif isinstance(op, Affine):
        parts: Sequence[tuple[Const | None, State]] = ((op.scale, "gain"), (op.shift, "held"))
        for const, state in () if _is_in_norm(graph, node) else parts:
            if const and is_matrix(const):
                yield _name(const, node, read), state
    elif isinstance(op, Constant) and is_matrix(op.const):
        yield _name(op.const, node, read), "held"
    elif node.output in read and op.kind in ("other", "activation") and _role(node) == "keeps":
        yield read[node.output], "held"


def _followed(graph: Graph, spread: set[Node], read: Mapping[Value, str]) -> Iterator[StoredLayer]:
    marks: dict[Value, set[tuple[str, State]]] = defaultdict(set)
    marks |= {value: {(read[value], "held")} for value in graph.inputs if value in read}
    applied, unsized, explained = set[str](), set[str](), set[str]()
    for node in graph.nodes:
        role, sides = _role(node), [marks[value] for value in node.inputs]
        own = set[tuple[str, State]]().union(*sides)
        if role == "multiplies":
            # Rotary tables scale both sides of a product of activations, and a weight only one.
            rotates = sum(map(bool, sides)) > 1
            for name, state in own:
                (explained if rotates and state != "held" else applied).add(name)
        elif role == "weighs":
            explained.update(name for name, _ in own)
        elif role == "sums":
            applied.update(name for name, state in own if state in ("factor", "unsized"))
        elif role == "scales":
            # What both sides hold only scales itself, as in a normalisation that is spelt out.
            shared = set.intersection(*sides)
            own = shared | {(name, "factor" if state == "held" else state) for name, state in own - shared}
        started = set() if node in spread else set(_started(graph, node, read))
        unsized.update(name for name, state in started if state == "unsized")
        marks[node.output] = started | (own if role in ("keeps", "scales", "sums") else set())
    return map(_without_bound, sorted(applied | (unsized - explained)))
