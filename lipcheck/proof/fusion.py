"""Bounds a run of linear operators as the one operator that it is: |B A| can be far below |B| |A|."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, partial, reduce
from typing import cast

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Choices, Const, Graph, NoBound, Node, Unproved
from lipcheck.graph.box import TINY, exact
from lipcheck.ops import Dense, Diagonal, Linear, Op, Reshape, Site, Weighted
from lipcheck.ops.base import transposed, with_rank
from lipcheck.ops.vector import length
from lipcheck.proof.cost import multiplications
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import L2, product_bound
from lipcheck.proof.runs import candidate_runs, linearised
from lipcheck.ranks import Job, run_all
from lipcheck.rounding import Number, error_of, times, total


@dataclass(frozen=True, eq=False)
class Folded(Op):
    """A layer with the per-channel scales before and after it, such as BatchNorm, moved into its weight."""

    layer: Weighted
    before: tuple[Tensor, ...]
    after: tuple[Tensor, ...]
    kind = "linear"
    label = "fused"

    def _scaled(self) -> Weighted:
        inputs, outputs = (reduce(torch.mul, scales, exact([1.0])) for scales in (self.before, self.after))
        return self.layer.rescaled(inputs, outputs)

    def _allow_for_rounding(self, site: Site, gain: Number) -> Decimal:
        margins = [self.layer.rescaling_margin(site)] * (len(self.before) + len(self.after))
        return times(gain, *margins)

    def gains(self, site: Site) -> Sequence[Number]:
        return [self._allow_for_rounding(site, *self._scaled().gains(site))]

    def weighted_gains(self, site: Site, weight: Tensor) -> Sequence[Number] | None:
        gains = self._scaled().weighted_gains(site, weight)
        return gains and [self._allow_for_rounding(site, *gains)]


@dataclass(frozen=True, eq=False)
class Explicit(Linear):
    """A small run, multiplied out. The computed matrix M is off by at most E = error * |A_k| ... |A_1|."""

    part: Graph
    site_of: Callable[[Node], Site]
    kind = "linear"
    label = "fused"

    def _matrix(self, step: Callable[[Node, list[Tensor]], Tensor]) -> Tensor:
        (source,), (result,) = self.part.inputs, self.part.outputs

        def apply(x: Tensor) -> Tensor:
            live = {source: x.reshape(source.shape)}
            for node in self.part.nodes:
                live[node.output] = step(node, [live[value] for value in node.inputs])
            return live[result].flatten()

        if source.size <= result.size:
            return torch.vmap(apply)(torch.eye(source.size, dtype=torch.float64)).T
        rows = torch.eye(result.size, dtype=torch.float64)
        return transposed(torch.vmap(apply), [(result.size, source.size)], rows)[0]

    @cached_property
    def matrices(self) -> tuple[Tensor, Tensor]:
        """M and E. Raises OverflowError where floats cannot hold them."""
        matrix = self._matrix(lambda node, xs: cast(Linear, node.op).run_linear(*xs))
        sizes = self._matrix(lambda node, xs: cast(Linear, node.op).push_abs(self.site_of(node), *xs))
        terms = sum(8 + node.inputs[0].size + node.output.size for node in self.part.nodes)
        if not sizes.isfinite().all():
            raise OverflowError
        return matrix, sizes * error_of(2 * terms) + TINY

    def _gain(self, site: Site, rows: Tensor) -> Decimal:
        matrix, errors = self.matrices
        flat = replace(site, shapes=((matrix.shape[1],),), output_shape=(len(matrix),))
        (gain,) = Dense(Const(matrix * rows[:, None]), None).gains(flat)
        return total([gain, 2 * length(errors, (0, 1)).item()])

    def gains(self, site: Site) -> Sequence[Number]:
        return [self._gain(site, exact([1.0]))]

    def weighted_gains(self, site: Site, weight: Tensor) -> Sequence[Number]:
        return [self._gain(site, weight.expand(site.output_shape).flatten().sqrt())]

    def push_abs(self, site: Site, *radii: Tensor) -> Tensor:
        matrix, errors = self.matrices
        return ((matrix.abs() + errors) @ radii[0].flatten()).reshape(site.output_shape)


def is_small(run: Graph) -> bool:
    columns = min(run.inputs[0].size, run.outputs[0].size)
    widest = max(value.size for value in (*run.inputs, *(node.output for node in run.nodes)))
    products = sum(map(multiplications, run.nodes)) + columns * widest
    return 0 < columns * widest <= budget.FUSED_ENTRIES and columns * products <= budget.FUSED_PRODUCTS


def _stretches(node: Node) -> bool:
    """Whether the node treats some directions unlike others. Fusing gains nothing unless two do."""
    op = node.op
    return not (isinstance(op, Reshape) or (isinstance(op, Diagonal) and op.slope.numel() == 1))


def _stays_in_range(run: Graph) -> bool:
    """Whether the factors are so moderate that none of their products can vanish and then matter."""
    factors = [
        op.weight.tensor if isinstance(op, Weighted) else op.slope
        for node in run.nodes
        if isinstance(op := node.op, Weighted | Diagonal)
    ]
    peaks = [max(map(abs, map(float, torch.aminmax(factor)))) for factor in factors if factor.numel()]
    return sum(abs(math.log10(peak)) for peak in peaks if peak) < 100


def channel_scale(node: Node, axis: int) -> Tensor | None:
    slope = with_rank(cast(Diagonal, node.op).slope, len(node.output.shape))
    return slope.flatten() if slope.numel() == slope.shape[axis] else None


def _folded(run: Graph) -> Folded | None:
    layers = [(place, node.op) for place, node in enumerate(run.nodes) if isinstance(node.op, Weighted)]
    diagonals = [node for node in run.nodes if isinstance(node.op, Diagonal)]
    if len(layers) != 1 or len(diagonals) != len(run.nodes) - 1:
        return None
    ((place, layer),) = layers
    scales = [channel_scale(node, layer.channel_axis) for node in diagonals]
    known = [scale for scale in scales if scale is not None]
    return Folded(layer, tuple(known[:place]), tuple(known[place:])) if len(known) == len(scales) else None


def _multiplied(run: Graph) -> Op | None:
    """Two dense layers in a row, as in a low-rank factorisation, at any number of positions."""
    layers = [node.op for node in run.nodes if isinstance(node.op, Dense) and len(node.op.weight.shape) == 2]
    shifts = [node for node in run.nodes if isinstance(node.op, Diagonal) and node.op.label == "shift"]
    if len(layers) != 2 or len(layers) + len(shifts) != len(run.nodes):
        return None
    return Product(layers[0].weight.tensor, layers[1].weight.tensor)


@dataclass(frozen=True, eq=False)
class Product(Op):
    """B A, computed to within error * |B|_F |A|_F."""

    first: Tensor
    second: Tensor
    kind = "linear"
    label = "fused"

    def gains(self, site: Site) -> Sequence[Number]:
        first, second = self.first.double(), self.second.double()
        sizes = [length(matrix, (0, 1)).item() for matrix in (first, second)]
        (gain,) = Dense(Const(second @ first), None).gains(site)
        return [total([gain, times(error_of(2 * len(first)), *sizes), TINY])]


def _fused_op(run: Graph, layerwise: Layerwise, *, l2: bool) -> Op | None:
    if sum(map(_stretches, run.nodes)) < 2:
        return None
    op = (_folded(run) or _multiplied(run)) if l2 else None
    if op is None and is_small(run):
        op = Explicit(run, layerwise.site)
    return op if op and _stays_in_range(run) else None


def fuse(layerwise: Layerwise, *, l2: bool) -> tuple[Layerwise, dict[Node, Graph]]:
    """A graph with the same differences and fewer nodes, and the run behind each new node.

    The new graph is for bounds only: it drops constant terms, and need not run. The runs have no gains yet.
    """
    layerwise = linearised(layerwise)
    graph = layerwise.graph
    order = {node: place for place, node in enumerate(graph.nodes)}
    absorbed: set[Node] = set()
    nodes, runs = [], {}
    for node in reversed(graph.nodes):
        if node in absorbed:
            continue
        for run in candidate_runs(graph, node, order):
            if op := _fused_op(run, layerwise, l2=l2):
                absorbed.update(run.nodes)
                node = Node(node.name, op, run.inputs, node.output)
                runs[node] = run
                break
        nodes.append(node)
    gains = {**layerwise.l2, **dict.fromkeys(runs, NoBound("unsupported", "its l2 gain was not asked for"))}
    return replace(layerwise, graph=replace(graph, nodes=tuple(reversed(nodes))), l2=gains), runs


def fused_l2(
    layerwise: Layerwise, choices: Choices, *, shared: bool, known: Layerwise | None = None
) -> Layerwise:
    """With `shared`, the ranks of a job divide the runs among them. `known` has some runs' gains."""
    fused, runs = fuse(layerwise, l2=True)

    def gain(place: int, node: Node) -> Decimal:
        apart = product_bound(runs[node], fused.gains, L2, runs[node].inputs)
        if known and (same := known.graph.producers.get(node.output)) and same.inputs == node.inputs:
            return min(apart, *known.gains(same))
        with suppress(OverflowError, Unproved):
            return min(apart, Decimal(node.op.gains(fused.site(node, choices.at(place)))[0]))
        return apart

    jobs = [
        Job(sum(map(multiplications, run.nodes)), partial(gain, place, node))
        for place, (node, run) in enumerate(runs.items())
    ]
    gains = run_all("Fusing linear runs", jobs) if shared else [job.run() for job in jobs]
    return replace(fused, l2={**fused.l2, **{node: [g] for node, g in zip(runs, gains, strict=True)}})
