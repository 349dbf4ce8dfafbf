"""A classifier's scores, and how far the real model's can be from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipcheck import budget
from lipcheck.graph import Box, Graph, Node, Value, run_batch, run_flat, split_inputs
from lipcheck.ops.decisions import Seam
from lipcheck.proof.floats.ties import Ties
from lipcheck.proof.paths import along_paths
from lipcheck.proof.problem import Problem
from lipcheck.rounding import float_above

_SCORE_ERROR = 1e-9
"""Taken off every margin, relative to the largest score, for the rounding of the float64 forward pass."""


@dataclass(frozen=True)
class Scores:
    values: Tensor
    """(samples, classes) in float64."""
    errors: Tensor
    """(samples, 1): how far each may be from the exact graph's."""
    drift: Tensor
    """(samples, 2): within r of a sample, the model is within drift[0] + r drift[1] of the graph."""

    @staticmethod
    def joined(parts: Sequence[Scores]) -> Scores:
        return Scores(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def margins(self, labels: Tensor) -> Tensor:
        """At most the graph's f_y - f_j."""
        return self.values.gather(1, labels[:, None]) - self.values - 2 * self.errors


def as_classes(outputs: Tensor) -> Tensor:
    """A single output z stands for the scores (0, z)."""
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


@dataclass(frozen=True, eq=False)
class Classifier:
    problem: Problem
    gains: Mapping[Node, Sequence[Decimal]]
    device: str
    ties: Ties

    @property
    def graph(self) -> Graph:
        return self.problem.graph

    @cached_property
    def batch(self) -> int:
        """How many points go through the graph at once."""
        values = (*self.graph.inputs, *(node.output for node in self.graph.nodes))
        return max(1, budget.PASS_ENTRIES // sum(value.size for value in values))

    def lead(self, scores: Box, y: Tensor) -> Tensor:
        """(samples, classes): by how much y must lead each class, if the computed scores lie in the box."""
        lo, hi = (as_classes(end.reshape(len(y), -1).cpu()) for end in (scores.lo, scores.hi))
        return self.ties.lead(Box(lo.gather(1, y[:, None]), hi.gather(1, y[:, None])), Box(lo, hi))

    def scores(self, x: Tensor) -> Scores:
        """A solver's error need not shrink with its output, so the later gains carry it to the scores."""
        graph, errors, x = self.graph, x.new_zeros(len(x), 1), x.to(self.device)

        def charge(row: int, node: Node, output: Tensor) -> None:
            if node.op.kind == "implicit":
                error = vector_norm(node.op.run_error(output), self.problem.norm.order).item()
                errors[row] += self._onward[node.output][graph.outputs[0]] * error

        if any(node.op.kind == "implicit" for node in graph.nodes):
            samples = enumerate(split_inputs(graph, x)[0])
            values = torch.stack(
                [graph.run(each, watch=partial(charge, i))[0].flatten() for i, each in samples]
            )
        else:
            values = run_flat(graph, x)
        precision = max([_SCORE_ERROR, *(node.op.precision for node in graph.nodes)])
        errors += precision * values.abs().amax(1, keepdim=True).cpu()
        return Scores(as_classes(values.cpu()), errors, self._drift(x))

    @cached_property
    def _onward(self) -> dict[Value, dict[Value, float]]:
        """How strongly a change of the input, or of an inexact node's result, reaches each value."""
        inexact = [n.output for n in self.graph.nodes if n.op.kind == "implicit" or isinstance(n.op, Seam)]
        # The gains may be those of a grouped graph, which knows nothing of the values inside a group.
        bounded = replace(self.graph, nodes=tuple(self.gains))
        reach = partial(along_paths, bounded, self.gains.__getitem__, self.problem.norm)
        unknown = dict.fromkeys(self.graph.producers, math.inf)
        return {
            start: unknown | {value: float_above(gain) for value, gain in reach([start]).items()}
            for start in (*self.graph.inputs, *inexact)
        }

    def _drift(self, x: Tensor) -> Tensor:
        """Each seam's jump grows with some earlier values, and so with the radius and with earlier jumps."""
        graph, jumps = self.graph, dict[Value, Tensor]()
        seams = {node.output: node.op for node in graph.nodes if isinstance(node.op, Seam)}
        watched = tuple({value: None for seam in seams.values() for value, _ in seam.gaps})
        runs = run_batch(replace(graph, outputs=watched), split_inputs(graph, x)) if watched else []
        sizes = [vector_norm(run.reshape(len(x), -1), self.problem.norm.order, 1).cpu() for run in runs]
        none = torch.zeros(len(x), 2, dtype=torch.float64)

        def drift(value: Value) -> Tensor:
            return sum((jump * self._onward[seam][value] for seam, jump in jumps.items()), none)

        for output, seam in seams.items():
            jump = none + torch.tensor([seam.offset, 0.0], dtype=torch.float64)
            for value, gap in seam.gaps:
                size, slope = sizes[watched.index(value)], self._onward[graph.inputs[0]][value]
                jump = jump + gap * (torch.stack([size, torch.full_like(size, slope)], 1) + drift(value))
            jumps[output] = jump * (1 + _SCORE_ERROR)
        return drift(graph.outputs[0])
