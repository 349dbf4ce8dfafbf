"""The places in a graph where an `Equilibrium` can stand, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch

from lipcheck.errors import SettingError
from lipcheck.graph import Const, Graph, Node, Value
from lipcheck.graph.constants import constants_of
from lipcheck.ops import Activation, Conv, Dense, Diagonal, Weighted
from lipcheck.ops.implicit import MonotoneEquilibrium, Nonlinearity


@dataclass(frozen=True, eq=False)
class Replacement:
    """A chain of nodes from a dense layer to an activation, and the layer that takes its place."""

    nodes: tuple[Node, ...]
    op: MonotoneEquilibrium

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def layers(self) -> list[str]:
        return [node.name for node in self.nodes if node.op.kind == "linear"]

    @property
    def input(self) -> Value:
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def node(self) -> Node:
        return Node(self.name, self.op, (self.input,), self.output)


def survey_layers(graph: Graph, part: Graph | None = None) -> dict[str, Replacement | str]:
    """For each linear layer, the replacement with W = 0 that keeps the function, or why there is none.

    `part` is the graph cut at `--until`. What lies past the cut still counts as a reader of each value.
    """
    part = part or graph
    found = {node.name: _candidate(graph, node) for node in part.nodes if isinstance(node.op, Weighted)}
    for name, each in found.items():
        if isinstance(each, Replacement) and each.output not in part.producers:
            found[name] = "its activation lies past --until"
    return found


def _candidate(graph: Graph, layer: Node) -> Replacement | str:
    if not isinstance(layer.op, Dense) or len(layer.op.weight.shape) != 2:
        return "it is a convolution" if isinstance(layer.op, Conv) else "it has a matrix for each position"
    nodes = [layer]
    while len(nodes) == 1 or _acts_on_features(nodes[-1]):
        if not graph.consumers[nodes[-1].output]:
            return "no activation follows it"
        if not _is_private(graph, nodes[-1].output):
            return "its output is also used before the activation"
        nodes.append(graph.consumers[nodes[-1].output][0])
    last = nodes[-1].op
    if not isinstance(last, Activation):
        return f"{last.label} follows it, and not an activation"
    activation = Nonlinearity.of_curve(last.curve)
    if activation is None:
        return f"an Equilibrium cannot take this {last.label}"
    weight, bias = _folded(layer.op, nodes[1:-1])
    return Replacement(
        tuple(nodes),
        MonotoneEquilibrium(weight, bias, Const(weight.tensor.new_zeros(2 * weight.shape[:1])), activation),
    )


def _is_private(graph: Graph, value: Value) -> bool:
    return len(graph.consumers[value]) == 1 and value not in graph.outputs


def _acts_on_features(node: Node) -> bool:
    """A bias, a scale or a BatchNorm that varies along the last axis only."""
    shapes = [const.shape for _, const in constants_of(node.op)]
    return isinstance(node.op, Diagonal) and all(size == 1 for shape in shapes for size in shape[:-1])


def _folded(layer: Dense, steps: Sequence[Node]) -> tuple[Const, Const]:
    weight = layer.weight.tensor.detach().double()
    bias = layer.bias.tensor.detach().double() if layer.bias else weight.new_zeros(len(weight))
    for step in steps:
        assert isinstance(step.op, Diagonal)
        weight, bias = weight * step.op.slope.reshape(-1, 1), step.op.run(bias).flatten()
    return Const(weight.to(layer.weight.tensor.dtype)), Const(bias.to(layer.weight.tensor.dtype))


def select(found: dict[str, Replacement | str], globs: Sequence[str]) -> list[Replacement]:
    """The candidates that the globs match, in the graph's order. Each glob must match one."""
    candidates = {name: each for name, each in found.items() if isinstance(each, Replacement)}
    chosen: set[str] = set()
    for glob in globs:
        names = [glob] if glob in found else [name for name in found if fnmatchcase(name, glob)]
        if candidates.keys().isdisjoint(names):
            problem = (
                f"'{names[0]}' cannot be replaced: {found[names[0]]}"
                if names
                else f"No linear layer matches '{glob}'"
            )
            listed = ", ".join(list(candidates)[:8]) + ", ..." * (len(candidates) > 8)
            advice = f"The candidates are {listed}." if candidates else "The model has no candidates."
            raise SettingError(f"{problem}. {advice}", "layer")
        chosen.update(names)
    return [each for name, each in candidates.items() if name in chosen]


def collapsed(graph: Graph, chosen: Sequence[Replacement]) -> list[Replacement]:
    """Join each run of candidates that feed only one another. Its weights are zero until it is fitted."""
    runs: dict[Value, Replacement] = {}
    for each in chosen:
        if each.input in runs and _is_private(graph, each.input):
            earlier, weight = runs.pop(each.input), each.op.weight.tensor
            blank = Const(torch.zeros(len(weight), earlier.input.shape[-1], dtype=weight.dtype))
            each = Replacement(earlier.nodes + each.nodes, replace(each.op, weight=blank))
        runs[each.output] = each
    if len(runs) == len(chosen):
        raise SettingError(
            "--collapse needs two chosen layers in a row, each feeding only the next. Widen --layer.",
            "collapse",
        )
    return list(runs.values())


def with_replacements(graph: Graph, replacements: Sequence[Replacement]) -> Graph:
    final = {each.nodes[-1]: each.node for each in replacements}
    return replace(graph, nodes=tuple(final.get(node, node) for node in graph.nodes)).ending_at(graph.outputs)
