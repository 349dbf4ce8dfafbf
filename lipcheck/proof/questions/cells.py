"""What holds inside a cell: the part of a problem's region where the input and the neurons keep to limits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipcheck import budget
from lipcheck.graph import NoBound
from lipcheck.graph.linear import DenseMatrix, IndexMap
from lipcheck.ops.base import finite
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.program import AffineStep, ElementwiseStep, Program
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.rules import Hinge, Relu
from lipcheck.proof.engine.tensors import FLOOR, Interval, magnitude
from lipcheck.proof.engine.zonotopes import Zonotope
from lipcheck.proof.paths import LINF
from lipcheck.proof.problem import Ball, Problem

_MOST_PROJECTIVE_INPUTS = 32
"""Stored trees number their roots by this."""


@dataclass(frozen=True, eq=False)
class CellRanges:
    lo: Tensor
    hi: Tensor
    """(cells, variables): their ranges."""
    is_cut: Tensor
    """Which of them the tree has limited."""
    is_empty: Tensor
    values: list[Zonotope]
    """(t, x) and each elementwise step's source, if they were followed. (t, x) own the first symbols."""
    output: Zonotope | None = None
    """With those, unless the space is for slopes."""


class SplitSpace:
    """What a tree splits, end to end: a factor t on every bias, the free inputs, and the neurons.

    t is 1 unless the space is projective. Then x stands for the input x / t, where homogeneous steps have the
    same slopes. Any input is x / t for a point (t, x) on the surface of the unit cube, which bounds a region
    without a range. Without biases t can be 0, which leaves out the origin, where every pattern is feasible.
    """

    def __init__(
        self, problem: Problem, program: Program, neurons: list[Interval], *, for_slopes: bool
    ) -> None:
        """Raises NoBound where a neuron has no finite slopes on its range."""
        _require_slopes(problem, program, neurons)
        box, ball, one = problem.box, problem.region.ball, torch.ones(1, dtype=torch.float64)
        self.free = (box.lo < box.hi).nonzero()[:, 0]
        lo, hi = (torch.cat([one, end[self.free]]).to(program.device) for end in (box.lo, box.hi))
        self.ball, self.for_slopes = None, for_slopes
        if ball and ball.norm is not LINF:
            self.ball = Ball(torch.cat([one, ball.centre[self.free]]).to(lo), ball.radius, ball.norm)
        is_homogeneous = all(isinstance(step.rule, Hinge | Relu) for step in program.neurons.values())
        can_project = for_slopes and is_homogeneous and len(self.free) <= _MOST_PROJECTIVE_INPUTS
        has_biases = can_project and _has_hidden_biases(program)
        holds_origin = bool(((lo <= 0) & (hi >= 0))[1:].all()) and not (
            self.ball and self.ball.centre[1:].norm(self.ball.norm.order) > self.ball.radius
        )
        is_bounded = (hi - lo).isfinite().all()
        self.is_projective = can_project and (not is_bounded or (holds_origin and not has_biases))
        if self.is_projective:
            self.ball, lo, hi = None, lo.sign().clamp(max=0), hi.sign().clamp(min=0)
            hi[0] = float(has_biases)
            neurons = [(torch.full_like(a, -torch.inf), torch.full_like(a, torch.inf)) for a, _ in neurons]
        self.lo, self.hi = (
            torch.cat([end, *(each[side][0] for each in neurons)]) for side, end in enumerate((lo, hi))
        )
        self.program = _with_factor(program, on_biases=self.is_projective)
        self.inputs, *self.layers = self.program.spans.values()
        self.rules = [step.rule for step in self.program.neurons.values()]

    @cached_property
    def roots(self) -> Interval:
        """The whole region, or the faces of the cube."""
        if not self.is_projective:
            return self.lo[None], self.hi[None]
        ends = torch.stack([self.lo, self.hi])[:, self.inputs]
        side, variable = ends.nonzero(as_tuple=True)
        lo, hi = (
            end.expand(len(side), -1).scatter(1, variable[:, None], ends[side, variable, None])
            for end in (self.lo, self.hi)
        )
        return lo, hi

    @cached_property
    def follows_values(self) -> bool:
        is_bounded = bool((self.hi - self.lo)[self.inputs].isfinite().all())
        return is_bounded and len(self.free) * sum(self.program.works) <= budget.CELL_WORK

    @cached_property
    def affords_backward(self) -> bool:
        return self.follows_values and self.program.backward_work <= budget.CELL_WORK

    def slopes(self, lo: Tensor, hi: Tensor) -> list[Interval]:
        """Each elementwise step's, for a row of the variables' ranges in each cell.

        Those of an empty cell can lie anywhere, even past a pole.
        """
        lo, hi = lo.clamp(self.lo, self.hi), hi.clamp(self.lo, self.hi)
        return [
            rule.slopes(lo[:, span], hi[:, span]) for rule, span in zip(self.rules, self.layers, strict=True)
        ]

    def regions(self, lo: Tensor, hi: Tensor) -> Regions:
        boxes, ball = Regions.boxes(lo[:, self.inputs], hi[:, self.inputs]), self.ball
        return boxes.in_one_ball(ball.centre, ball.radius, ball.norm) if ball else boxes

    def enclose(self, lo: Tensor, hi: Tensor, backward: Tensor | None = None) -> CellRanges:
        """Narrow the limits by a zonotope, and by lines in the cells that `backward` (cells, 1) marks."""
        program, is_cut = self.program, (lo > self.lo) | (hi < self.hi)
        is_empty, lo = (lo > hi).any(1), lo.minimum(self.hi)
        hi = hi.maximum(lo)
        if not self.follows_values:
            return CellRanges(lo, hi, is_cut, is_empty, [])
        limits = {i: (lo[:, span], hi[:, span]) for i, span in program.spans.items()}
        work = math.inf if backward is not None and self.affords_backward and backward.any() else 0.0
        allowed = Budget(symbols=budget.VALUE_SYMBOLS, backward=work, only=backward)
        found = Propagation(program, self.regions(lo, hi), allowed, limits=limits)
        found.advance(max(program.spans) if self.for_slopes else None)
        sources = [step.source for step in program.neurons.values()]
        if ball := self.ball:
            distances = (ball.centre.clamp(*limits[0]) - ball.centre).norm(ball.norm.order, 1)
            is_empty |= (distances * (1 - program.error) > ball.radius + FLOOR) & distances.isfinite()
        lo, hi = (
            torch.cat([limits[0][side], *(found.ranges[i][side] for i in sources)], 1) for side in (0, 1)
        )
        assert found.forward
        values = [found.forward.forms[i] for i in (0, *sources)]
        output = found.forward.forms.get(program.output)
        return CellRanges(
            lo, hi, is_cut, is_empty | found.is_empty, values, None if self.for_slopes else output
        )


def whole_program(problem: Problem, device: str) -> Program:
    """Raises NoBound."""
    if problem.any_size:
        raise NoBound("unsupported", "it needs one size of input")
    program = lowered(problem.graph, device, budget.TIGHT_WORK, box=problem.box)
    if program.obstacles:
        raise NoBound("unsupported", program.obstacles[0])
    return program


def _require_slopes(problem: Problem, program: Program, neurons: list[Interval]) -> None:
    for (variable, step), ends in zip(program.neurons.items(), neurons, strict=True):
        try:
            finite(magnitude(*step.rule.slopes(*ends)))
        except NoBound as obstacle:
            node = next(n for n in problem.graph.nodes if program.variables.get(n.output, 0) >= variable)
            reason = f"'{node.name}' ({node.op.label}) needs a narrower range of inputs"
            raise NoBound(obstacle.status, reason) from None


def _has_hidden_biases(program: Program) -> bool:
    hidden = (program.steps[i] for neuron in program.neurons for i in program.behind(neuron))
    return any(isinstance(step, AffineStep) and step.bias for step in hidden)


def _with_factor(original: Program, *, on_biases: bool) -> Program:
    """The same steps, of (t, x). The radius of a bias stays a constant, as |t| <= 1."""
    inputs = original.sizes[0]
    program = Program([1 + inputs], original.device, output=original.output + 1)
    index = torch.arange(1 + inputs, device=original.device)
    program.add(AffineStep([(IndexMap(index[1:], 1 + inputs), 0)]), inputs)
    for step, size in zip(original.steps[1:], original.sizes[1:], strict=True):
        if isinstance(step, AffineStep):
            terms, bias = [(operator, source + 1) for operator, source in step.terms], step.bias
            if bias and on_biases:
                terms.append((DenseMatrix(bias[0].T * (index == 0)), 0))
                bias = torch.zeros_like(bias[0]), bias[1]
            program.add(AffineStep(terms, bias), size)
        elif step:
            program.add(ElementwiseStep(step.rule, step.source + 1), size)
    return program
