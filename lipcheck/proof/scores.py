"""Finds the scores by which a classifier decides: their argmax, or the sign of a single one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from lipcheck.errors import ModelError
from lipcheck.graph import Graph, Node, Value
from lipcheck.ops import Activation, Affine, Box, Dense, LogSoftmax, Reshape, Softmax, activations
from lipcheck.ops.base import count
from lipcheck.ops.builder import number
from lipcheck.ops.decisions import Seam
from lipcheck.ops.moves import Copying

_RANGE_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Scoring:
    graph: Graph
    """Ends at the scores."""
    last_steps: tuple[Node, ...] = ()
    """From the scores to the model's output. They keep the order of the classes."""
    threshold: float = 0.0
    """Above which the model's output means class 1, if it has only one."""

    @staticmethod
    def at(value: Value, graph: Graph, threshold: float = 0.0) -> Scoring:
        scores = graph.ending_at([value])
        return Scoring(scores, tuple(n for n in graph.nodes if n.output not in scores.producers), threshold)

    @property
    def assumptions(self) -> tuple[str, ...]:
        is_single = self.graph.outputs[0].size == 1
        return (f"The single output means class 1 where it is above {self.threshold:g}.",) * is_single

    def classes(self, outputs: Tensor) -> Tensor:
        """For the model's outputs, a row for each sample. A tie goes to the first class, and NaN to none."""
        chosen = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > self.threshold).long()
        return chosen.where(~outputs.isnan().any(1), -1)


def up_to_scores(graph: Graph, output_range: Callable[[], Box], x: Tensor) -> Graph:
    return scoring_of(graph, output_range, x).graph


def scoring_of(graph: Graph, output_range: Callable[[], Box], x: Tensor) -> Scoring:
    """Set a final softmax, sigmoid or tanh apart: it keeps the order, and would only flatten the margins.

    `output_range` holds the graph's output for every input, and `x` are the samples.
    """
    (value,) = graph.outputs
    if value.size == 1:
        return _signed(graph, output_range, x)
    while (node := graph.producers.get(value)) and _keeps_order(node):
        (value,) = node.inputs
    return Scoring.at(value, graph)


def _keeps_order(node: Node) -> bool:
    if isinstance(node.op, Softmax | LogSoftmax):
        return count(node.output.shape, node.op.axes) == node.output.size
    if isinstance(node.op, Activation):
        return node.op.curve in (activations.SIGMOID, activations.TANH)
    return type(node.op) is Reshape


def _passes_one_entry(node: Node) -> bool:
    sizes = [value.size for value in node.inputs]
    if not isinstance(node.op, Copying) or isinstance(node.op, Seam) or sizes != [1]:
        return False
    return node.op.index(node.inputs[0].shape).item() == 0


def final_layer(graph: Graph) -> Node | None:
    """The dense layer that gives the scores, up to a shift."""
    (value,) = graph.outputs
    while node := graph.producers.get(value):
        if (
            isinstance(node.op, Dense)
            and len(node.op.weight.shape) == 2
            and node.op.weight.shape[0] == value.size
        ):
            return node
        if not (isinstance(node.op, Reshape) or (isinstance(node.op, Affine) and node.op.scale is None)):
            break
        (value,) = node.inputs
    return None


def _ends_in_logit(graph: Graph) -> bool:
    """A dense layer gives a logit, unless it only adds up probabilities."""
    head = final_layer(graph)
    before = head and graph.producers.get(head.inputs[0])
    return head is not None and not (before and isinstance(before.op, Softmax))


def _signed(graph: Graph, output_range: Callable[[], Box], x: Tensor) -> Scoring:
    """A single score is compared with 0, and a probability with 1/2."""
    (output,) = (value,) = graph.outputs
    while (node := graph.producers.get(value)) and _passes_one_entry(node):
        (value,) = node.inputs
    curve = node.op.curve if node and isinstance(node.op, Activation) else None
    if node and curve == activations.SIGMOID:
        return Scoring.at(node.inputs[0], graph, 0.5)
    if _ends_in_logit(graph.ending_at([value])):
        return Scoring(graph)
    box = output_range()
    lo, hi = box.lo.item(), box.hi.item()
    if lo >= -_RANGE_ROUNDING and 0.5 < hi <= 1 + _RANGE_ROUNDING:
        centred = Node("threshold", Affine(shift=number(-0.5)), (output,), Value("threshold", output.shape))
        return Scoring(replace(graph, nodes=(*graph.nodes, centred), outputs=(centred.output,)), (), 0.5)
    if lo >= -_RANGE_ROUNDING or hi <= _RANGE_ROUNDING:
        raise _undecided(output, "never changes sign and is no probability")
    if node and curve == activations.TANH:
        return Scoring.at(node.inputs[0], graph)
    if hi - lo < math.inf and all(0 <= graph.run(sample)[0].item() <= 1 for sample in x):
        raise _undecided(output, "looks like a probability on this data, but is not proved to be one")
    return Scoring(graph)


def _undecided(output: Value, why: str) -> ModelError:
    return ModelError(
        f"The single output '{output.name}' {why}, so it does not tell the class. "
        "Choose the logits with --until, or subtract its threshold in the model."
    )
