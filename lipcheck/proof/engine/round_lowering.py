"""Turns a graph into a program for l2 balls, whose steps say how far they can stretch one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from operator import itemgetter

import torch

from lipcheck.graph import NoBound, Node
from lipcheck.graph.linear import IDENTITY, Butterfly
from lipcheck.ops import Activation, Constant, Curve, Extremum, Linear, MaxPool, Sort, activations
from lipcheck.ops.lowering import Variable
from lipcheck.proof.engine.lowering import ProgramWriter
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, Stretch
from lipcheck.proof.engine.tensors import FLOOR
from lipcheck.proof.layerwise import Layerwise
from lipcheck.rounding import error_of, float_above


class _RoundWriter(ProgramWriter):
    """Spelt as products or as b + relu(a - b), an operator would count its ball several times.

    So it stays opaque, with its gain, or it orders pairs by way of their sum and difference.
    """

    def spell(self, node: Node, inputs: list[Variable]) -> Variable:
        if not isinstance(node.op, Linear | Activation | Constant | MaxPool | Extremum | Sort):
            result = self.add(None, node.output.shape)
            self.program.opaque[result.step] = node, [x.step for x in inputs]
            return result
        return super().spell(node, inputs)

    def _turned(self, x: Variable, pairs: int, factor: float) -> Variable:
        operator = Butterfly(x.size, pairs * x.size // x.shape[0], factor)
        self.program.gains[operator] = factor * math.sqrt(2) * (1 + error_of(2))
        return self.add(AffineStep([(operator, x.step)]), x.shape)

    def _ordered(self, x: Variable, pairs: int) -> Variable:
        """Turns (a, b, rest) on the first axis into (larger, smaller, rest), by (a + b +- |a - b|) / 2."""
        lanes = torch.ones(x.shape[0], *[1] * (len(x.shape) - 1), dtype=torch.float64)
        lanes[pairs : 2 * pairs] = -1
        return self._turned(
            self.elementwise(activations.leaky_relu(lanes), self._turned(x, pairs, 1.0)), pairs, 0.5
        )

    def largest(self, x: Variable, ramp: Curve = activations.RELU) -> Variable:
        assert ramp is activations.RELU
        x = self.move(lambda x: x.movedim(-1, 0), x)
        while pairs := x.shape[0] // 2:
            x = self.move(lambda x, k=pairs: torch.cat([x[:k], x[2 * k :]]), self._ordered(x, pairs))
        return Variable(x.step, x.shape[1:])

    def sorted(self, x: Variable, *, descending: bool) -> Variable:
        """By odd-even transposition. `order` says which place of the result each row holds."""
        size, x = x.shape[-1], self.move(lambda x: x.movedim(-1, 0), x)
        order = torch.arange(size)
        for start in (turn % 2 for turn in range(size) if turn % 2 + 1 < size):
            left = range(start, size - 1, 2)
            paired = [i + side for side in ((0, 1) if descending else (1, 0)) for i in left]
            wanted = torch.tensor([*paired, *(i for i in range(size) if i not in paired)])
            x = self._ordered(self.move(itemgetter(order.argsort()[wanted]), x), len(left))
            order = wanted
        return self.move(lambda x: x[order.argsort()].movedim(0, -1), x)


def lowered_for_balls(layerwise: Layerwise, fused: Iterable[Layerwise], device: str, work: float) -> Program:
    """`fused` are forms of the same graph, whose nodes' gains are shortcuts."""
    graph = layerwise.graph
    program = _RoundWriter(sum(value.size for value in graph.inputs), device, work).written(graph, None, None)
    if program.obstacles:
        return program
    for variable, step in enumerate(program.steps):
        for operator, source in step.terms if isinstance(step, AffineStep) else ():
            ones = (
                torch.ones(program.sizes[i], dtype=torch.float64, device=device) for i in (source, variable)
            )
            sums = operator.abs.apply(next(ones)).max().sqrt() * operator.abs.adjoint(next(ones)).max().sqrt()
            program.abs_gains[operator] = schur = sums.item() * (1 + program.error) + FLOOR
            program.gains.setdefault(operator, schur)
    for node, gains in {
        node: form.l2[node] for form in (layerwise, *fused) for node in form.graph.nodes
    }.items():
        if not isinstance(gains, NoBound) and {node.output, *node.inputs} <= program.variables.keys():
            sources = (program.variables[value] for value in node.inputs)
            stretch = Stretch(list(zip(sources, map(float_above, gains), strict=True)), node.op.orthogonal)
            _record(program, program.variables[node.output], stretch)
    program.escapes.update(program.opaque)
    return program


def _record(program: Program, variable: int, stretch: Stretch) -> None:
    step, sources = program.steps[variable], [source for source, _ in stretch.gains]
    if (
        not sources
        or max(sources) >= variable
        or (isinstance(step, ElementwiseStep) and sources == [step.source])
    ):
        return
    if isinstance(step, AffineStep) and len(sources) == 1 and [source for _, source in step.terms] == sources:
        operator = step.terms[0][0]
        if operator is not IDENTITY:
            program.gains[operator] = min(program.gains[operator], float(stretch.gains[0][1]))
        return
    program.stretches.setdefault(variable, []).append(stretch)
    is_join = isinstance(step, AffineStep) and [source for _, source in step.terms] == sources
    if not is_join and not all(
        isinstance(each, AffineStep) for each in program.steps[min(sources) + 1 : variable + 1]
    ):
        program.escapes.add(variable)
