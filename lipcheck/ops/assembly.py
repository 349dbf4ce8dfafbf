"""Collects nodes into a Graph: folds constants, holds the size limits, and gives nodes their names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from lipcheck.errors import ModelError
from lipcheck.graph import Const, Graph, Node, Shape, StoredLayer, Value, leading_to
from lipcheck.graph.box import TINY
from lipcheck.graph.constants import constants_of
from lipcheck.ops.base import Op
from lipcheck.ops.entrywise import Affine, BatchNorm
from lipcheck.ops.matrices import Unsized, hidden_layers
from lipcheck.ops.moves import Copying
from lipcheck.ops.opaque import Constant
from lipcheck.ops.rewrites import rewrite
from lipcheck.ops.rewrites.idioms import recognise_idioms

Operand = Value | Const

MOST_NODES = 200_000
MOST_ENTRIES = 2**31


def require_size(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise ModelError(f"'{name}' would have the shape {tuple(shape)}. Check the input shape.")
    if math.prod(shape) > MOST_ENTRIES:
        raise ModelError(
            f"'{name}' has the shape {tuple(shape)}, past the limit of {MOST_ENTRIES:,} entries in a tensor. "
            "Use a smaller input shape, or check that the file is sound."
        )


class Assembly:
    """Call `begin` for each node of the original, `apply` for what it does, and `finish` at the end."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.unplaced: list[StoredLayer] = []
        self.keys: tuple[str, ...] = ()
        """Those of the nodes that follow."""
        self.matrices: dict[Value, str] = {}
        """For a result of a step that reads a stored matrix, the name of that matrix."""
        self.restated: set[Value] = set()
        """Products with a matrix that a dense node applies as well."""
        self._steps: list[tuple[str, list[Node]]] = [("model", [])]
        self._names: dict[str, tuple[Value, ...]] = {}
        self._assumptions: dict[str, None] = {}
        self._node_count = 0

    @property
    def name(self) -> str:
        return self._steps[-1][0]

    def begin(self, name: str) -> None:
        """Name the nodes that follow. The main one gets the name, the others `name/operator`."""
        self._steps.append((name, []))

    def input(self, name: str, shape: Sequence[int]) -> Value:
        require_size(name, shape)
        self.inputs.append(Value(name, tuple(shape)))
        return self.inputs[-1]

    def alias(self, name: str, *operands: Operand) -> None:
        """Let `--until NAME` stop at these tensors."""
        if values := tuple(operand for operand in operands if isinstance(operand, Value)):
            self._names[name] = values

    def assume(self, assumption: str) -> None:
        self._assumptions[assumption] = None

    def apply(self, op: Op, *operands: Operand) -> Operand:
        """Add a node, or run it now, in float64, if no operand depends on the input."""
        consts = [operand for operand in operands if isinstance(operand, Const)]
        if operands and len(consts) == len(operands):
            require_size(self.name, op.shape_for(*(const.shape for const in consts)))
            return _folded(op, consts)
        return self._node(op, [self.as_value(operand) for operand in operands])

    def as_value(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self._node(Constant(operand), [])

    def _node(self, op: Op, inputs: list[Value]) -> Value:
        self._node_count += 1
        if self._node_count > MOST_NODES:
            raise ModelError(
                f"The model runs more than the limit of {MOST_NODES:,} operators. Check a part of it."
            )
        shape: Shape = tuple(op.shape_for(*(value.shape for value in inputs)))
        require_size(self.name, shape)
        node = Node(self.name, op, tuple(inputs), Value(self.name, shape), self.keys)
        self._steps[-1][1].append(node)
        return node.output

    @property
    def nodes(self) -> list[Node]:
        """Every node so far, as it was applied."""
        return [node for _, nodes in self._steps for node in nodes]

    def finish(self, outputs: Sequence[Operand], inputs: Sequence[Value] | None = None) -> Graph:
        """The graph of everything that leads to the outputs. Raises ModelError on non-finite weights.

        With `inputs`, it starts at those values, which must cut the outputs off from the model's own inputs.
        """
        values = tuple(self.as_value(output) for output in outputs)
        is_whole = inputs is None
        inputs, cut = tuple(self.inputs if inputs is None else inputs), set(inputs or ())
        applied, unique = [node for node in self.nodes if node.output not in cut], _UniqueNames()
        nodes, ends = self._named_nodes(leading_to(applied, values), values, unique)
        for node in nodes:
            if problem := _not_finite(node):
                raise ModelError(problem)
        graph = Graph(inputs, nodes, values, {}, tuple(self.unplaced), tuple(self._assumptions))
        graph = recognise_idioms(graph).ending_at(values)
        # Results that the model drops count, as --until can name them, and so do the bodies of loops.
        known = {node.output for node in nodes} | self.restated
        others = [n for n in applied if n.output not in known and (is_whole or isinstance(n.op, Unsized))]
        hidden = hidden_layers(replace(graph, nodes=(*graph.nodes, *others)), self.matrices)
        graph = replace(graph, unplaced=graph.unplaced + hidden)
        return _with_names(rewrite(graph), ends | self._names, applied, unique)

    def _named_nodes(
        self, needed: Sequence[Node], outputs: Sequence[Value], names: _UniqueNames
    ) -> tuple[tuple[Node, ...], dict[str, tuple[Value, ...]]]:
        """The name of a step ends at every value that leaves it."""
        alive = set(needed)
        steps = [(name, kept) for name, nodes in self._steps if (kept := [n for n in nodes if n in alive])]
        leaving = set(outputs)
        for _, nodes in steps:
            leaving.update({value for node in nodes for value in node.inputs} - {n.output for n in nodes})
        ends: dict[str, tuple[Value, ...]] = {}
        named: dict[Node, str] = {}
        # Layers choose first, so that `fc` is the layer and never a reshape that its module also ran.
        for name, nodes in sorted(steps, key=lambda step: min(map(_rank, step[1]))):
            main = min(nodes, key=_rank)
            base = named[main] = names.take(name)
            named |= {node: names.take(f"{base}/{node.op.label}") for node in nodes if node is not main}
            ends |= {named[node]: (node.output,) for node in nodes}
            ends[base] = tuple(node.output for node in nodes if node.output in leaving)
        return tuple(replace(node, name=named[node]) for _, nodes in steps for node in nodes), ends


def _with_names(
    graph: Graph, names: Mapping[str, tuple[Value, ...]], applied: Sequence[Node], unique: _UniqueNames
) -> Graph:
    """Keeps the nodes of named results that the model drops, so that a name ends at all its results."""
    known, unused = {*graph.inputs, *graph.producers}, []
    others = [node for node in applied if node.output not in known]
    for node in leading_to(others, [value for values in names.values() for value in values]):
        if known.issuperset(node.inputs) and not _not_finite(node):
            known.add(node.output)
            unused.append(replace(node, name=unique.take(node.name)))
    kept = {name: values for name, values in names.items() if known.issuperset(values)}
    return replace(graph, names=kept, unused=tuple(unused))


class _UniqueNames:
    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def take(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.take(f"{name}#{self._uses[name]}")


def _rank(node: Node) -> int:
    return {"linear": 0, "affine": 2, "move": 3}.get(node.op.kind, 1)


def _folded(op: Op, consts: list[Const]) -> Const:
    if isinstance(op, Copying):
        return Const(
            op.run(*(const.tensor for const in consts)), consts[0].source if len(consts) == 1 else None
        )
    return Const(op.run(*(const.tensor.double() for const in consts)))


def _not_finite(node: Node) -> str | None:
    """What to tell the user, if a constant of the node rules out any bound."""
    for role, const in constants_of(node.op):
        if not const.tensor.numel() or not const.tensor.is_floating_point():
            continue
        least, most = map(float, torch.aminmax(const.tensor))
        is_mask = isinstance(node.op, Affine) and role == "shift" and least == -math.inf
        if not (most < math.inf and (is_mask or least > -math.inf)):
            tensor = f"'{const.source}'" if const.source else f"The {role}"
            advice = "Training may have diverged: use an earlier checkpoint."
            if role == "shift" and not const.source:
                advice += " If it is a mask, fill it with a large finite number."
            return (
                f"{tensor} of '{node.name}' holds NaN or infinite values, so the model has no bound. {advice}"
            )
    if isinstance(node.op, BatchNorm) and not node.op.slope.isfinite().all():
        return f"'{node.name}' has a variance plus eps that is not positive. Use an earlier checkpoint."
    if (
        isinstance(op := node.op, BatchNorm)
        and op.gamma
        and ((op.slope.abs() < TINY) & (op.gamma.tensor != 0)).any()
    ):
        return f"'{node.name}' scales by less than {TINY:g}, which float64 cannot bound. Set that scale to 0."
    return None
