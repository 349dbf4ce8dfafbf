"""Turns a graph into a program for l2 balls, whose steps say how far they can stretch one."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from lipcheck.graph import NoBound, Node
from lipcheck.graph.linear import IDENTITY, Butterfly
from lipcheck.ops import Activation, Curve, Extremum, Linear, MaxPool, Sort, activations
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
        if not isinstance(node.op, Linear | Activation | MaxPool | Extremum | Sort):
            result = self.add(None, node.output.shape)
            self.program.opaque[result.step] = node, [x.step for x in inputs]
            return result
        return super().spell(node, inputs)

    def _turned(self, x: Variable, factor: float) -> Variable:
        self.program.gains[operator := Butterfly(x.size, factor)] = factor * math.sqrt(2) * (1 + error_of(2))
        return self.add(AffineStep([(operator, x.step)]), x.shape)

    def _ordered(self, pairs: Variable) -> Variable:
        """Along a first axis of two, the larger and then the smaller: (a + b +- |a - b|) / 2."""
        lanes = torch.tensor([1.0, -1.0], dtype=torch.float64).view(2, *[1] * (len(pairs.shape) - 1))
        return self._turned(self.elementwise(activations.leaky_relu(lanes), self._turned(pairs, 1.0)), 0.5)

    def largest(self, x: Variable, ramp: Curve = activations.RELU) -> Variable:
        if ramp is not activations.RELU or x.shape[-1] % 2:
            return super().largest(x, ramp)
        ordered = self._ordered(self.move(lambda x: torch.stack(x.chunk(2, -1)), x))
        return self.largest(self.move(lambda x: x[0], ordered))

    def sorted(self, x: Variable, *, descending: bool) -> Variable:
        if x.shape[-1] != 2:
            return super().sorted(x, descending=descending)
        ordered = self._ordered(self.move(lambda x: x.movedim(-1, 0), x))
        return self.move(lambda x: (x if descending else x.flip(0)).movedim(0, -1), ordered)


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
