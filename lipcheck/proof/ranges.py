"""The range of every value of a graph, on a region of inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from lipcheck import budget
from lipcheck.graph import EVERYTHING, Box, Choices, Graph, Node, Site, Value
from lipcheck.graph.choices import NO_CHOICES
from lipcheck.graph.op import Near
from lipcheck.proof.engine.lowering import lowered
from lipcheck.proof.engine.program import AffineStep, Program
from lipcheck.proof.engine.propagation import Budget, Propagation
from lipcheck.proof.engine.regions import Regions
from lipcheck.proof.engine.tensors import Interval
from lipcheck.proof.methods import allowance
from lipcheck.proof.nearby import near_inputs
from lipcheck.proof.paths import LINF
from lipcheck.proof.problem import Problem


@dataclass(frozen=True, eq=False)
class Ranges:
    graph: Graph
    boxes: Mapping[Value, Box]
    near: Mapping[Value, Near] = field(default_factory=dict, kw_only=True)

    def site(self, node: Node, choices: Choices = NO_CHOICES) -> Site:
        shapes = tuple(value.shape for value in node.inputs)
        near = self.near.get(node.inputs[0]) if node.inputs else None
        return Site(
            shapes, tuple(self.boxes[value] for value in node.inputs), node.output.shape, choices, near=near
        )


def value_ranges(problem: Problem, choices: Choices) -> Ranges:
    """By each operator's own rule and, as far as the work reaches, by the engine. Each aids the other."""
    graph = problem.graph
    boxes = {value: problem.region.boxes.get(value, EVERYTHING) for value in graph.inputs}
    ranges, found = Ranges(graph, boxes, near=near_inputs(graph, problem.region.ball)), None
    if any(box.is_finite for box in boxes.values()):
        work = allowance(choices)
        program = lowered(graph, choices.device, work, box=problem.box)
        if program.variables:
            regions = _regions(problem, choices.device)
            allowed = Budget(
                backward=work,
                ellipsoids=0.0 if regions.norm is LINF else work,
                zonotopes=budget.ZONOTOPE_SHARE * work,
                choices=choices.at("slopes"),
            )
            found = Propagation(program, regions, allowed)
    for node in graph.nodes:
        if found and node.output in found.program.variables:
            _narrow_inputs(found, node, boxes)
        boxes[node.output] = node.op.image(ranges.site(node))
        if found and node.output in found.program.variables:
            _learn(found, node.output, boxes[node.output])
            if node.output in graph.outputs:
                found.narrow(found.program.variables[node.output], backward=False)
            boxes[node.output] = _within(found, node.output, boxes[node.output])
    return ranges


def neuron_ranges(problem: Problem, ranges: Ranges, program: Program, work: float) -> list[Interval]:
    """Of each elementwise step's source. Only those that lie inside an operator are not yet known."""
    is_inner = not set(program.variables.values()).issuperset(s.source for s in program.neurons.values())
    allowed = Budget(backward=work * (is_inner and problem.box.is_finite))
    found = Propagation(program, _regions(problem, program.device), allowed)
    for value in program.variables:
        _learn(found, value, ranges.boxes[value])
    return [found.ranges[step.source] for step in program.neurons.values()]


def input_ends(problem: Problem, device: str) -> Interval:
    """Of the entries that are free."""
    free = problem.box.lo < problem.box.hi
    return problem.box.lo[free][None].to(device), problem.box.hi[free][None].to(device)


def _regions(problem: Problem, device: str) -> Regions:
    free, ball, (lo, hi) = problem.box.lo < problem.box.hi, problem.region.ball, input_ends(problem, device)
    if ball is None or ball.norm is LINF:
        return Regions.boxes(lo, hi)
    return Regions.balls(ball.centre[free][None].to(lo), lo.new_full((1,), ball.radius), ball.norm, lo, hi)


def _learn(found: Propagation, value: Value, box: Box) -> None:
    ends = (end.expand(value.shape).reshape(1, -1).to(found.program.device) for end in (box.lo, box.hi))
    found.learn(found.program.variables[value], *ends)


def _within(found: Propagation, value: Value, box: Box) -> Box:
    return box.within(*(end.reshape(value.shape) for end in found.ranges[found.program.variables[value]]))


def _narrow_inputs(found: Propagation, node: Node, boxes: dict[Value, Box]) -> None:
    """An affine node's rules do not depend on them."""
    program, last = found.program, found.program.variables[node.output]
    steps, inputs = program.steps[found.done + 1 : last + 1], [value for value in node.inputs if value.size]
    if all(isinstance(step, AffineStep) for step in steps):
        return
    for value in inputs:
        variable = program.variables[value]
        found.advance(variable).narrow(variable, backward=not node.op.is_settled_by_signs)
    found.advance(last)
    for value in inputs:
        boxes[value] = _within(found, value, boxes[value])
