"""Constants, values, nodes, and the graph that they form."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from lipcheck.graph.box import Shape
from lipcheck.graph.geometry import ConvGeometry
from lipcheck.graph.op import Op


@dataclass(frozen=True, eq=False)
class Const:
    """A tensor that does not depend on the input."""

    tensor: Tensor
    source: str | None = None
    """The stored tensor that this one is proportional to: scaling that by c > 0 scales this by c."""

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    def map(self, linear: Callable[[Tensor], Tensor]) -> Const:
        """Transpose, reshape, cast or scale the tensor, which keeps it proportional to its source."""
        return Const(linear(self.tensor), self.source)


@dataclass(frozen=True, eq=False)
class Value:
    """A real tensor that depends on the input. The shape is static and includes any batch axis."""

    name: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: Op
    inputs: tuple[Value, ...]
    output: Value
    keys: tuple[str, ...] = ()
    """The keys, as in a state dict, of whatever its matrix or kernel comes from."""


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """A layer whose weight is known but whose place in the computation is not."""

    name: str
    op: str
    """`linear` (out, in), `conv1d` to `conv3d`, `conv_transpose1d` to `3d`, `embedding`, or `unknown`."""
    shape: Shape
    read: Callable[[], Tensor]
    """Returns the effective weight. It is called late, so that large checkpoints stream."""
    geometry: ConvGeometry | None = None
    sources: tuple[str, ...] = ()
    """The stored tensors to scale by c so that the layer's output, bias included, is scaled by c."""
    error: float = 0.0
    """Where `read` computes the weight from parts, at least the relative error that leaves in its norm."""
    obstacle: str | None = None
    """Why the weight that the layer really uses is not known, and what to do. Then the layer has no bound."""
    oriented: bool = True
    """False where a dense layer may as well be (in, out), so that both readings count."""
    in_doubt: Literal["padding", "table"] | None = None
    """What else its file leaves open. With `padding`, the geometry is the worst that fits."""
    keys: tuple[str, ...] = ()
    """As for a node."""

    @property
    def kind(self) -> str:
        return "embedding" if self.op == "embedding" else "linear"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order they run. Every node leads to an output."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    names: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The tensor, node and module names at which a user may cut the graph, each with all its results."""
    unplaced: tuple[StoredLayer, ...] = ()
    """Embedding tables, and layers behind a node whose output shape is unknown. Listed, never composed."""
    assumptions: tuple[str, ...] = ()
    unused: tuple[Node, ...] = ()
    """Nodes that lead to a named result and to no output. Only `ending_at` reads them."""

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each time they read it."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    @cached_property
    def released(self) -> dict[Node, list[Value]]:
        """The values that nothing needs once each node has run."""
        finished = defaultdict(list)
        for value, readers in self.consumers.items():
            if readers and value not in self.outputs:
                finished[readers[-1]].append(value)
        return finished

    def run(self, *inputs: Tensor, watch: Callable[[Node, Tensor], None] | None = None) -> tuple[Tensor, ...]:
        """Evaluate in the dtype and on the device of the inputs. Works under autograd and `torch.vmap`."""
        live = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            result = node.op.run(*(live[value] for value in node.inputs))
            live[node.output] = result if node.inputs or not inputs else result.to(inputs[0])
            if watch:
                watch(node, live[node.output])
            for value in self.released[node]:
                del live[value]
        return tuple(live[value] for value in self.outputs)

    def ending_at(self, outputs: Sequence[Value]) -> Graph:
        nodes = leading_to((*self.nodes, *self.unused), outputs)
        kept = {*self.inputs, *(node.output for node in nodes)}
        names = {name: values for name, values in self.names.items() if kept.issuperset(values)}
        return replace(self, nodes=nodes, outputs=tuple(outputs), names=names, unused=())


def leading_to(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[Node, ...]:
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))
