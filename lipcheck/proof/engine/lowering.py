"""Turns a graph into a program. Each operator spells itself, and one that cannot keeps only its range."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Box, Graph, NoBound, Node, Shape, Site, Value
from lipcheck.graph.linear import IDENTITY, IndexMap
from lipcheck.ops import Curve, Linear
from lipcheck.ops.lowering import Lowering, Variable
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program, Step
from lipcheck.proof.engine.rules import function
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.floats.rules import Roundoff

_ZERO = Box.of(0.0, 0.0)


class _OverBudget(Exception):
    pass


class ProgramWriter(Lowering):
    def __init__(self, inputs: int, device: str, work: float) -> None:
        super().__init__()
        self.program, self.left = Program([inputs], device), work / budget.FEWEST_PASSES

    def require(self, work: float) -> None:
        if work > self.left:
            raise _OverBudget

    def add(self, step: Step, shape: Shape) -> Variable:
        variable = self.program.add(step, math.prod(shape))
        self.program.shapes[variable] = shape
        self.left -= self.program.works[variable] + budget.STEP_WORK
        self.require(0)
        return Variable(variable, shape)

    def _bias(self, box: Box | None, shape: Shape) -> Interval | None:
        if box is None:
            return None
        if not box.is_finite:
            raise NoBound("unsupported", "adds a constant that is not finite")
        centre, radius = (each.reshape(1, -1).to(self.program.device) for each in box.centred(shape))
        return centre, radius

    def affine(self, op: Linear, *inputs: Variable) -> Variable:
        shapes = tuple(x.shape for x in inputs)
        shape = tuple(op.shape_for(*shapes))
        self.require(op.multiplications(shapes, shape) + budget.ENTRY_WORK * math.prod(shape))
        site = Site(shapes, (_ZERO,) * len(inputs), shape)
        operators, bias = op.operators(site, self.program.device), self._bias(op.constant_term(site), shape)
        terms = [(operator, x.step) for operator, x in zip(operators, inputs, strict=True) if x.size]
        if bias is None and [operator for operator, _ in terms] == [IDENTITY]:
            return Variable(terms[0][1], shape)
        return self.add(AffineStep(terms, bias), shape)

    def elementwise(self, curve: Curve, x: Variable) -> Variable:
        return self.add(ElementwiseStep(function(curve, x.shape, self.program.device), x.step), x.shape)

    def constant(self, tensor: Tensor) -> Variable:
        shape = tuple(tensor.shape)
        return self.add(AffineStep((), self._bias(Box.of(tensor, tensor), shape)), shape)

    def at_most(self, x: Variable, ceiling: float) -> Variable:
        self.program.ceilings[x.step] = ceiling
        return x

    def inputs(self, values: Sequence[Value], box: Box | None) -> None:
        program, total = self.program, sum(value.size for value in values)
        self.require(budget.ENTRY_WORK * total)
        is_free = torch.ones(total, dtype=torch.bool) if box is None else box.lo < box.hi
        index = (is_free.cumsum(0) - 1).where(is_free, program.sizes[0]).to(program.device)
        fixed = torch.zeros(total) if box is None else box.lo.where(~is_free, 0.0)
        for value, start in zip(
            values, accumulate((value.size for value in values), initial=0), strict=False
        ):
            held, own = (each[start : start + value.size] for each in (fixed, index))
            if value.size == total == program.sizes[0]:
                program.variables[value] = 0
            elif value.size:
                bias = self._bias(Box.of(held, held) if held.any() else None, (value.size,))
                step = AffineStep([(IndexMap(own, program.sizes[0]), 0)], bias)
                program.variables[value] = self.add(step, value.shape).step

    def spell(self, node: Node, inputs: list[Variable]) -> Variable:
        return node.op.lower(self, *inputs)

    def written(self, graph: Graph, box: Box | None, roundoff: Roundoff | None) -> Program:
        program = self.program
        if not program.sizes[0]:
            program.obstacles.append("no entry of the input is free")
            return program
        try:
            self.inputs(graph.inputs, box)
            for node in graph.nodes:
                if node.output.size:
                    self.node(node, roundoff)
            program.output = self.output(graph.outputs)
        except _OverBudget:
            program.obstacles.append("the model is too large for the work that is allowed")
        if roundoff:
            program.roundoff[0] = lambda ranges: roundoff.of_input(Box(*ranges[0]).magnitude)
        return program

    def node(self, node: Node, roundoff: Roundoff | None) -> None:
        program, first = self.program, len(self.program.steps)
        inputs = [Variable(program.variables[x] if x.size else 0, x.shape) for x in node.inputs]
        try:
            result = self.spell(node, inputs)
        except NoBound as obstacle:
            program.obstacles.append(f"'{node.name}' ({node.op.label}) {obstacle.reason}")
            result = self.add(None, node.output.shape)
        if node.op.is_monotone and result.step >= first:
            program.monotone[result.step] = [x.step for x in inputs]
        if roundoff and not roundoff.is_exact(node):
            # Roundoff belongs to this node alone, so it needs a variable that nothing else stands on.
            if result.step < first:
                result = self.add(AffineStep([(IDENTITY, result.step)]), result.shape)
            program.roundoff[result.step] = lambda ranges: _slip(roundoff, program, node, ranges)
        program.variables[node.output] = result.step

    def output(self, values: Sequence[Value]) -> int:
        parts = [Variable(self.program.variables[value], (value.size,)) for value in values if value.size]
        if not parts:
            self.program.obstacles.append("the output is empty")
        return (
            (self.move(lambda *ys: torch.cat(ys), *parts) if len(parts) > 1 else parts[0]).step
            if parts
            else 0
        )


def lowered(
    graph: Graph, device: str, work: float, *, box: Box | None = None, roundoff: Roundoff | None = None
) -> Program:
    """As much of the graph as `work` can take through a few times. The output is the outputs end to end.

    The input is the graph's inputs end to end, less the entries that `box` holds at one value. With
    `roundoff`, the program stands for every run of the graph in floats.
    """
    free = sum(value.size for value in graph.inputs) if box is None else int((box.lo < box.hi).sum())
    return ProgramWriter(free, device, work).written(graph, box, roundoff)


def _slip(roundoff: Roundoff, program: Program, node: Node, ranges: Mapping[int, Interval]) -> Tensor:
    def box_of(value: Value) -> Box:
        if not value.size:
            return Box(*torch.zeros(2, len(ranges[0][0]), *value.shape, dtype=torch.float64))
        return Box(*(end.cpu().reshape(-1, *value.shape) for end in ranges[program.variables[value]]))

    lost = roundoff.whole(node, box_of, box_of(node.output).magnitude).nan_to_num(math.inf, math.inf)
    return lost.reshape(-1, node.output.size).to(program.device)
