"""The trained tensors, in coordinates where one learning rate suits every model and every scale of input.

A neuron whose incoming weights are multiplied by c, and its outgoing ones by 1 / c, does what it did. Steps
are sized as if each neuron had been balanced in that way. A step of a weight also moves the layer's bias, so
that the mean of its output stays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor, nn

from lipcheck.graph import Const, Graph, Node, Op, Value, run_batch, split_inputs
from lipcheck.graph.constants import Constants, uses_in
from lipcheck.ops import Activation, Affine, BatchNorm, Conv, Recurrent, Weighted
from lipcheck.ops.implicit import MonotoneEquilibrium, Solved
from lipcheck.training.layout import Layout, Placement
from lipcheck.training.unrolled import Unrolled

_FLOOR = 1e-4
"""A channel counts as at least this share of its layer's mean."""
_FEEDBACK = 0.05
"""Of the entries of a matrix whose rows have length 1. Larger steps end as noise that slows the solver."""


def _offset(op: Op) -> Const | None:
    if isinstance(op, Weighted):
        return op.bias
    return op.shift if isinstance(op, Affine) else op.beta if isinstance(op, BatchNorm) else None


def trainable_names(graph: Graph, in_loops: Collection[Const]) -> list[str]:
    """The stored tensors that serve only as weights of dense and convolution layers, and as offsets.

    Scales such as BatchNorm's stay: the weights next to them can do whatever they could. In an implicit layer
    only `in_loops` count, as the bound follows no others.
    """
    usable: dict[str, bool] = {}
    for node in graph.nodes:
        for op, _, const in uses_in(node.op):
            if const.source:
                fits = isinstance(op, Weighted | MonotoneEquilibrium) or const is _offset(op)
                is_reached = const in in_loops or not isinstance(node.op, Solved)
                usable[const.source] = usable.get(const.source, True) and fits and is_reached
    return [name for name, fits in usable.items() if fits]


def untrained_layers(graph: Graph, layout: Layout) -> tuple[list[str], int]:
    """The names of the layers whose weights stay as they are, and the number of all layers."""
    layers = [node for node in graph.nodes if isinstance(node.op, Weighted | Recurrent | Solved)]
    return [node.name for node in layers if not _is_trained(node.op, layout)], len(layers)


def _is_trained(op: Op, layout: Layout) -> bool:
    """With all the weights that it holds."""
    weights = [const for _, role, const in uses_in(op) if role in ("weight", "feedback")]
    return bool(weights) and all(const in layout.placements for const in weights)


@dataclass(frozen=True)
class _Centring:
    weight: Placement
    bias: Placement
    means: Tensor
    """The mean input of each weight."""


class Weights(nn.Module):
    """Each stored tensor is `origins` + `units` * `moves`.

    On top of that, exp(`stretches`) multiplies the weights of the last layers, and those of all layers.
    """

    def __init__(self, graph: Graph, layout: Layout, like: Tensor) -> None:
        super().__init__()
        self.unrolled, self.layout = Unrolled(graph, layout.placements), layout
        self.graph = self.unrolled.graph
        self.origins = {name: tensor.to(like) for name, tensor in layout.stored.items()}
        self.units = {name: torch.zeros_like(tensor) for name, tensor in self.origins.items()}
        self.moves = nn.ParameterList(map(torch.zeros_like, self.origins.values()))
        self.centrings: list[_Centring] = []
        self.layers = [
            n for n in self.graph.nodes if isinstance(n.op, Weighted) and _is_trained(n.op, layout)
        ]
        self.stretches = like.new_zeros(2).requires_grad_()
        self.stretched = {_weight_name(node): like.new_tensor([0.0, 1.0]) for node in self.layers}
        self.stretched |= {_weight_name(node): like.new_ones(2) for node in self._last_layers()}
        for name in self.unrolled.fed_back:  # A loop's bound may fall or rise with its W, and without limit.
            self.stretched.pop(name, None)

    def values(self) -> dict[str, Tensor]:
        changes = {name: self.units[name] * move for name, move in zip(self.origins, self.moves, strict=True)}
        for name, shares in self.stretched.items():
            changes[name] = (
                changes[name] + (self.origins[name] + changes[name]) * (shares @ self.stretches).expm1()
            )
        for each in self.centrings:
            drift = (each.weight.constant(changes[each.weight.source]) * each.means).flatten(1).sum(1)
            bias = changes[each.bias.source]
            changes[each.bias.source] = bias - each.bias.in_stored(drift, bias)
        return {name: origin + changes[name] for name, origin in self.origins.items()}

    def constants(self) -> Constants:
        return self.layout.constants(self.values())

    @torch.no_grad()
    def settle(self) -> None:
        self.origins = self.values()
        for move in (*self.moves, self.stretches):
            move.zero_()

    def _last_layers(self) -> list[Node]:
        """The trained layers that feed no other."""
        feeding: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if node in self.layers or node.output in feeding:
                feeding.update(node.inputs)
        return [node for node in self.layers if node.output not in feeding]

    def adapt(self, points: Tensor, random: torch.Generator) -> None:
        """Size the steps anew, from the present weights and some samples."""
        self.settle()
        with torch.no_grad():
            current = self.unrolled.with_constants(self.constants())
        offsets = [node for node in self.graph.nodes if _offset(node.op) in self.layout.placements]
        real = _watched(current, [*self.layers, *offsets], points)[0]
        units = defaultdict(list)
        found = (
            self._weight_units(current, points, random),
            _offset_units(offsets, real),
            self._feedback_units(),
        )
        for const, unit in chain(*found):
            place = self.layout.placements[const]
            origin = self.origins[place.source]
            units[place.source].append(place.in_stored(unit.to(origin), origin).abs())
        for name, sizes in units.items():
            least = torch.stack([unit.where(unit > 0, torch.inf) for unit in sizes]).amin(0)
            self.units[name] = least.nan_to_num(0, 0, 0)
        self.centrings = [each for node in self.layers if (each := self._centring(node, real[node][0]))]

    def _weight_units(
        self, current: Graph, points: Tensor, random: torch.Generator
    ) -> Iterator[tuple[Const, Tensor]]:
        """Without the activations, a channel that is off on these samples still shows its weights."""
        linear = [replace(n, op=Affine()) if isinstance(n.op, Activation) else n for n in current.nodes]
        seen, outputs = _watched(
            replace(current, nodes=tuple(linear)), self.layers, points.double().requires_grad_()
        )
        probe = sum((y * torch.randn(y.shape, generator=random).to(y)).sum() for y in outputs)
        ends = [tensor for node in self.layers for tensor in seen[node]]
        slopes = iter(torch.autograd.grad(probe, ends, materialize_grads=True))  # type: ignore[arg-type]
        fed: set[Value] = set()
        for node in self.graph.nodes:
            if isinstance(node.op, Weighted) or not fed.isdisjoint(node.inputs):
                fed.add(node.output)
        for node in self.layers:
            op = current.producers[node.output].op
            assert isinstance(op, Weighted) and isinstance(node.op, Weighted)
            (x, y), by_x, by_y = seen[node], _sizes(next(slopes), op), _sizes(next(slopes), op)
            columns = (by_x / _sizes(x - x.mean(0), op)).sqrt() if node.inputs[0] in fed else by_x
            pattern = _ones_like(op).scaled_weight(columns, (_sizes(y - y.mean(0), op) / by_y).sqrt())
            yield node.op.weight, pattern * (op.weight.tensor / pattern).square().mean().sqrt()

    def _feedback_units(self) -> Iterator[tuple[Const, Tensor]]:
        """A swapped layer's starts at 0, and so cannot give its own scale."""
        for op in (node.op for node in self.graph.nodes):
            if isinstance(op, MonotoneEquilibrium) and op.feedback in self.layout.placements:
                yield op.feedback, torch.full(op.feedback.shape, _FEEDBACK / op.feedback.shape[0] ** 0.5)

    def _centring(self, node: Node, x: Tensor) -> _Centring | None:
        op, readers = node.op, self.graph.consumers[node.output]
        assert isinstance(op, Weighted)
        shifted = len(readers) == 1 and isinstance(readers[0].op, Affine) and not readers[0].op.scale
        bias = op.bias or (_offset(readers[0].op) if shifted else None)
        plain = not op.geometry.transposed if isinstance(op, Conv) else len(op.weight.shape) == 2
        if not (
            plain and bias in self.layout.placements and bias and bias.tensor.numel() == op.weight.shape[0]
        ):
            return None
        means = _ones_like(op, x).scaled_weight(_by_channel(x, op).mean(0), x.new_ones(1)).to(x)
        return _Centring(self.layout.placements[op.weight], self.layout.placements[bias], means)


def _weight_name(node: Node) -> str:
    assert isinstance(node.op, Weighted) and node.op.weight.source
    return node.op.weight.source


def _ones_like(op: Weighted, like: Tensor | None = None) -> Weighted:
    device = (op.weight.tensor if like is None else like).device
    return replace(op, weight=Const(torch.ones(op.weight.shape, device=device)))


def _by_channel(stack: Tensor, op: Weighted) -> Tensor:
    axis = op.channel_axis + (op.channel_axis >= 0)
    return stack.detach().movedim(axis, -1).reshape(-1, stack.shape[axis])


def _sizes(stack: Tensor, op: Weighted) -> Tensor:
    sizes = _by_channel(stack, op).square().mean(0).sqrt().nan_to_num(0, 0, 0)
    return sizes + (_FLOOR * sizes.mean() if sizes.any() else 1.0)


def _offset_units(
    nodes: list[Node], seen: dict[Node, tuple[Tensor, Tensor]]
) -> Iterator[tuple[Const, Tensor]]:
    """An offset moves in units of the spread of the values that it is added to."""
    for node in nodes:
        const, variance = _offset(node.op), seen[node][1].double().var(0, correction=0)
        assert const
        if isinstance(node.op, Weighted):
            variance = _by_channel(variance[None], node.op).mean(0)
        else:
            variance = variance.sum_to_size(const.shape) * (const.tensor.numel() / variance.numel())
        yield const, variance.sqrt()


def _watched(
    graph: Graph, nodes: list[Node], points: Tensor
) -> tuple[dict[Node, tuple[Tensor, Tensor]], list[Tensor]]:
    """The inputs and outputs of the nodes that stand where `nodes` did, and the outputs of the graph."""
    seen = {}

    def watcher(node: Node, op: Op) -> Callable[[Tensor], Tensor]:
        def run(x: Tensor) -> Tensor:
            x = x.view_as(x)  # So that its gradient is this layer's alone.
            seen[node] = x, torch.vmap(op.run)(x)
            return seen[node][1]

        return run

    layers = {(twin := graph.producers[node.output]): watcher(node, twin.op) for node in nodes}
    return seen, run_batch(graph, split_inputs(graph, points), layers)
